"""Reading and writing the files of a run's folder. docs/run-folder.md describes their format."""

import csv
import json
import re
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import utils
from runtime.datasets import Catalog, ImageList
from runtime.presets import Settings
from utils import UserError

FORMAT = 5  # the version of these files. loading/migration.py reads the earlier ones.


def as_json(content: Any, indent: int | None = None) -> str:
    """Encode as JSON. It has no -inf, the score of a cell that is ruled out, so that is null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT} | content
    if utils.is_main():
        path.parent.mkdir(parents=True, exist_ok=True)
        utils.write_atomically(path, as_json(content, 1).encode())
    return content


def write_history(folder: Path, history: list[dict[str, Any]]) -> None:
    lines = "".join(as_json(line) + "\n" for line in history)
    utils.write_atomically(folder / "history.jsonl", lines.encode())


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()]


def load_tensors(path: Path) -> Any:
    """Load a PyTorch file onto the CPU. It may hold only tensors and plain data, and no code."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(path):  # torch.load verifies no checksums. Some files have none.
                with zipfile.ZipFile(path) as archive:
                    if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                        raise zipfile.BadZipFile
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise anything
            asked = str(error).partition("GLOBAL ")[2].split(" ")[0]
            why = f"it asks for {asked}, which is not allowed" if asked else "it is damaged"
            raise UserError(f"cannot load {path} as a PyTorch file: {why}") from None


def write_splits(folder: Path, catalog: Catalog) -> None:
    rows = [["split", "image", "label", "class", "group", "digest", "linked_to"]]
    for split, images in catalog.splits.items():
        for name, label, group in zip(images.names, images.labels, images.groups, strict=True):
            digest, link = images.digests.get(name, ""), images.links.get(name, "")
            rows.append([split, name, str(label), catalog.classes[label], group, digest, link])
    utils.write_csv(folder / "splits.csv", rows, "utf-8-sig")


def _read_splits(path: Path, facts: dict[str, Any], needed: set[str]) -> Catalog:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = [[x.removeprefix("'") for x in row] for row in csv.reader(file) if row][1:]
    is_whole = needed <= {row[0] for row in rows} and len(set(map(len, rows))) == 1
    if not (is_whole and all(map(_is_as_written, rows))):
        raise UserError(
            f"{path} is not as the run wrote it: restore it or, if the data is as it was, delete it"
        )
    split_of_row, names, numbers, _, groups, digests, *links = np.array(rows, object).T
    images = ImageList(names, numbers.astype(int), groups)
    images.digests = {name: x for name, x in zip(names, digests, strict=True) if x}
    images.links = {name: x for column in links for name, x in zip(names, column, strict=True) if x}
    splits = {split: images.subset(split_of_row == split) for split in dict.fromkeys(split_of_row)}
    return Catalog(facts["spec"]["classes"], splits, **facts)


def _is_as_written(row: list[str]) -> bool:
    """Check a row of splits.csv. A spreadsheet may change delimiters, or round a digest."""
    if len(row) not in (6, 7):  # the last column is optional
        return False
    split, _, label, _, _, digest, *_ = row
    hexadecimal = re.fullmatch("([0-9a-f]{16})?", digest)
    return split in ("train", "val", "test") and label.isdecimal() and bool(hexadecimal)


class Run:
    """What a run has written. `path` is its folder, or a checkpoint that may lie anywhere."""

    def __init__(self, path: Path) -> None:
        self.file = path / "checkpoint.pt" if path.is_dir() else path
        self.folder = self.file.parent

    @cached_property
    def config(self) -> Settings:
        """The content of config.json, or {} if evnas wrote none here."""
        path = self.folder / "config.json"
        there = path.is_file() and self.file.name == "checkpoint.pt"
        content = utils.read_json(path) if there else None
        return content if isinstance(content, dict) and "script" in content else {}

    @cached_property
    def checkpoint(self) -> Any:
        return of_known_format(load_tensors(self.file), self.file)

    def splits(self, flags: Any) -> Catalog | None:
        """Return the run's list of images by split, or None if it has none.

        Only a run of an early release needs `flags`, to find its data set and draw the splits
        again.
        """
        path, facts = self.folder / "splits.csv", self.config.get("splits")
        needed = {"train"} if self.config.get("train_on_all") else {"train", "test"}
        return _read_splits(path, facts, needed) if facts and path.exists() else None


def of_known_format(content: Any, path: Path) -> Any:
    if isinstance(content, dict) and content.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UserError(f"{path} was written by a newer evnas (format {content['format']})")
    return content
