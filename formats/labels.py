"""Images whose classes stand in a table: Kaggle's train.csv, or a labels.csv."""

import itertools
import os
import re
from pathlib import Path

import formats
from formats import tables, tree
from runtime import UserError

_LABEL_COLUMNS = """label labels class classid classname category target y
    species breed diagnosis""".split()
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")
_Row = tuple[str, str, str, str]  # where it stands, the image's path, its split and its label


def _key(name: str) -> str:
    """Spreadsheets drop a number's leading zeros, and Windows turns the slashes."""
    name = tree.text(name).replace("\\", "/").removeprefix("./")
    return re.sub(r"^0+(?=\d+$)", "", name)


class _Images:
    """The images under a folder, by each name that a table might give them."""

    def __init__(self, root: tree.Folder) -> None:
        self.root = root
        self.split: dict[str, str | None] = dict.fromkeys(root.images)
        for folder in root.filled:
            self.split |= dict.fromkeys(folder.images, formats.split_of(folder.name))
        self.named: dict[str, list[str]] = {}
        for path in root.images:
            parts = (root.name, *Path(path).relative_to(root.path).parts)
            for start in range(len(parts)):
                name = "/".join(parts[start:])
                for form in name, os.path.splitext(name)[0]:
                    self.named.setdefault(_key(form), []).append(path)

    def find(self, name: str, split: str, where: str) -> str:
        found = self.named.get(_key(name), [])
        found = [path for path in found if self.split[path] == split] or found
        if not found:
            raise UserError(f"{where} names {name!r}, which is no image under {self.root.path}")
        if len(found) > 1:
            raise UserError(f"{where}: {name!r} may be {found[0]} or {found[1]}; give its path")
        return found[0]


def _image_column(
    path: Path, header: list[str], rows: list[list[str]], images: _Images
) -> int | None:
    """The one that names the most images. Row numbers may look like names, so they come last."""

    def merit(n: int) -> tuple[bool, int, bool]:
        names = {_key(row[n]) for row in rows} & images.named.keys()
        numbers = all(name.isdecimal() for name in names)
        return not numbers, len(names), header[n] not in tables.INDEX_COLUMNS

    first, *others = sorted(range(len(header)), key=merit, reverse=True)
    if not merit(first)[1]:
        return None
    for other in others:
        differ = any(row[first] != row[other] for row in rows)
        if merit(other) == merit(first) and not merit(first)[0] and differ:
            raise UserError(
                f"{path}: both {header[first]} and {header[other]} could name the images; "
                "write the names with their extensions"
            )
    return first


def _label_column(path: Path, header: list[str], image_column: int, known: set[str]) -> int | None:
    """`known` gathers the names of those found, which a test table's must then have."""
    skipped = (*tables.INDEX_COLUMNS, *_SPLIT_COLUMNS)
    others = {n: re.sub(r"[\W_]", "", x) for n, x in enumerate(header) if x not in skipped}
    others.pop(image_column, None)
    usual = [n for n, name in others.items() if name in (*_LABEL_COLUMNS, *known)]
    if not usual and formats.split_of(path.stem) == "test":  # as in a competition
        return None
    found = [n for n, name in others.items() if name == "label"] or usual or [*others]
    if len(found) > 1:
        names = ", ".join(header[n] for n in found[:10])
        raise UserError(f"{path} could have the classes in any of {names}: name that column label")
    known.update(others[n] for n in found)
    return found[0] if found else None


def _rows(path: Path, images: _Images, known: set[str]) -> list[_Row]:
    lines = tables.read(path)
    # Above the header there may be a title; or there may be no header.
    lines = list(itertools.dropwhile(lambda line: sum(map(bool, line[1])) < 2, lines))
    if not lines:
        return []
    if any(_key(field) in images.named for field in lines[0][1]):
        header = [f"column {n + 1}" for n in range(len(lines[0][1]))]
    else:
        header = [name.lower() for name in lines.pop(0)[1]]
    rows = [fields + [""] * (len(header) - len(fields)) for _, fields in lines]
    image_column = _image_column(path, header, rows, images)
    if image_column is None or (label := _label_column(path, header, image_column, known)) is None:
        return []
    split_column = next((n for n, name in enumerate(header) if name in _SPLIT_COLUMNS), None)
    found = []
    for (number, _), row in zip(lines, rows, strict=True):
        where, split = f"{path}, line {number}", formats.split_of(path.stem)
        if any(row[len(header) :]):
            raise UserError(f"{where} has {len(row)} fields for {len(header)} columns")
        if split_column is not None and not (split := formats.split_of(row[split_column])):
            raise UserError(f"{where}: {row[split_column]!r} is not train, val or test")
        if row[label]:
            image = images.find(row[image_column], split or "train", where)
            found.append((where, image, split or images.split[image] or "train", row[label]))
    images.root.tables.append(path)
    return found


def read(root: tree.Folder) -> dict[str, tuple[list[str], list[str]]]:
    """Each split's paths and labels, by the tables in this folder; none if there are none."""
    paths = [p for p in root.ending(".csv", ".tsv") if "submission" not in p.name.lower()]
    if not paths:
        return {}
    paths.sort(key=lambda path: formats.split_of(path.stem) != "train")
    images, known = _Images(root), set[str]()
    # Tables that are named for a split come first. The others count only without them.
    rows = [row for p in paths if formats.split_of(p.stem) for row in _rows(p, images, known)]
    rows = rows or [row for p in paths for row in _rows(p, images, known)]
    said: dict[str, tuple[str, str]] = {}
    for where, image, split, label in rows:
        if (before := said.setdefault(image, (split, label))) != (split, label):
            raise UserError(
                f"{where} has {image} as {label!r} in {split}, "
                f"and an earlier line as {before[1]!r} in {before[0]}"
            )
    splits: dict[str, tuple[list[str], list[str]]] = {}
    for image in (image for image in root.images if image in said):
        files, labels = splits.setdefault(said[image][0], ([], []))
        files.append(image)
        labels.append(tree.text(said[image][1]))
    return splits


def annotated(folder: tree.Folder, path: Path) -> tuple[list[str], list[str]]:
    """Tiny ImageNet's val/: each line of its annotations begins with an image and its class."""
    images, lines = _Images(folder), tables.read(path)
    folder.tables.append(path)
    said = {images.find(x[0], "", f"{path}, line {n}"): x[1] for n, x in lines if len(x) > 1}
    files = [image for image in folder.images if image in said]
    return files, [said[image] for image in files]
