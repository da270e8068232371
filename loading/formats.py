"""Reads text, CSV files and pickles as other programs save them, without running any code."""

import csv
import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

import utils
from utils import UserError

Line = tuple[int, list[str]]  # its number, and its fields
INDEX_COLUMNS = ("", "index", "idx", "unnamed: 0", "#")  # row numbers, as pandas adds them
_FORMULA = r"[=+\-@\t\r]"  # text that begins so is saved with a ' in front: see utils.write_csv
# What pickled numpy values ask for, under numpy 1's names and numpy 2's.
NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.multiarray.{name}": example.__reduce__()[0]
    for core in ("core", "_core")
    for name, example in (("scalar", np.float64()), ("_reconstruct", np.empty(0)))
}


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_csv(path: Path) -> list[Line]:
    """Return the lines that are not empty, each as its number and its fields."""
    text = read_text(path)
    lines = text.splitlines()
    # A spreadsheet's delimiter follows its locale. It is the one that most lines have.
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines[:100]))
    if delimiter not in text:  # a list, as Caffe reads it
        delimiter = " "
    if declared := re.match(r'"?sep=(.)"?[,;\t]*$', lines[0] if lines else "", re.IGNORECASE):
        delimiter, text = declared[1], text[len(lines[0]) :]
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows, start = [], 1
        for fields in reader:
            rows.append((start, [*map(_text, fields)]))
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}") from None
    return [(number, fields) for number, fields in rows if any(fields)]


def _text(field: str) -> str:
    return re.sub(rf"^'(?={_FORMULA})", "", field.strip())


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a table with a column for every key that any row has."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    utils.write_csv(path, [names, *([row.get(name, "") for name in names] for row in rows)])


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
