"""Writing files atomically, and reading them without running any code."""

import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from runtime import UserError, messages

FORMAT = 1  # of config.json, checkpoint.pt and result.json


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT} | content
    if messages.is_main():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(content, indent=1).encode())
    return content


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def check_format(content: dict[str, Any], path: Path) -> None:
    if not isinstance(content.get("format", 0), int):
        raise UserError(f"{path} has been edited: its format must be a whole number")
    if content.get("format", 0) > FORMAT:
        raise UserError(f"{path} was written by a newer evnas (format {content['format']})")


def load_tensors(path: Path) -> Any:
    """A torch file's content, on the CPU. It may hold only tensors and plain data."""
    with path.open("rb") as file:
        try:
            _verify_checksums(path)
            # Some trainers store their best accuracy as a numpy scalar.
            numbers = [type(np.dtype(kind)) for kind in ("f4", "f8", "i8")]
            scalars = [(target, name) for name, target in NUMPY_GLOBALS.items() if "scalar" in name]
            with torch.serialization.safe_globals([np.dtype, *numbers, *scalars]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise anything
            asked = str(error).partition("GLOBAL ")[2].split(" ")[0]
            why = f"it asks for {asked}, which is not allowed" if asked else "it is damaged"
            raise UserError(f"cannot load {path} as a PyTorch file: {why}") from None


def _verify_checksums(path: Path) -> None:
    """torch.load does not. Files from before torch 1.6, or saved without them, have none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile


# What pickled numpy values ask for, under numpy 1's names and numpy 2's.
NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.multiarray.{name}": example.__reduce__()[0]
    for core in ("core", "_core")
    for name, example in (("scalar", np.float64()), ("_reconstruct", np.empty(0)))
}


def unpickle(file: IO[bytes], path: Path, allowed: Mapping[str, Any]) -> Any:
    """Read a pickle that may refer to nothing but `allowed`, a map from 'module.name'."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise UserError(f"{path} asks for {module}.{name}, which is not allowed")
            return allowed[f"{module}.{name}"]

    try:
        return Restricted(file, encoding="latin1").load()
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged or not a pickle ({error})") from None


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()]
