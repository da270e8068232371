"""Images whose classes stand in a table: Kaggle's train.csv, or a labels.csv."""

import collections
import functools
import itertools
import os
import re
from functools import cached_property
from pathlib import Path

from loading import formats, naming, tree
from utils import UserError

_LABEL_COLUMNS = """label labels class classid classname category target y
    species breed diagnosis""".split()
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")
_Row = tuple[str, str, str, str]  # where it stands, the image's path, its split and its label
_Splits = dict[str, tuple[list[str], list[str]]]  # paths, and their classes


def _key(name: str) -> str:
    """Spreadsheets drop a number's leading zeros, and Windows turns the slashes."""
    name = tree.text(name).replace("\\", "/").removeprefix("./")
    return re.sub(r"^0+(?=\d+$)", "", name)


def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


class Images:
    """The images under a folder, by each name that a table might give them."""

    def __init__(self, root: tree.Folder) -> None:
        self.root = root
        self.split: dict[str, str | None] = dict.fromkeys(root.images)
        for folder in root.filled:
            self.split |= dict.fromkeys(folder.images, naming.split_of(folder.name))
        self.named: dict[str, list[str]] = {}
        for path in root.images:
            parts = (root.name, *Path(path).relative_to(root.path).parts)
            for start in range(len(parts)):
                name = "/".join(parts[start:])
                for form in name, os.path.splitext(name)[0]:
                    self.named.setdefault(_key(form), []).append(path)

    def matching(self, name: str) -> list[str]:
        return self.named.get(_key(name)) or self.loosely_matching(_key(name))

    def loosely_matching(self, name: str) -> list[str]:
        """A path may also begin elsewhere, or differ in its case or its extension."""
        parts = name.lower().split("/")
        for start in range(len(parts)):
            rest = "/".join(parts[start:])
            for form in [rest, os.path.splitext(rest)[0]] if tree.is_image(rest) else [rest]:
                if found := self.loosely.get(_key(form)):
                    return found
            if parts[start] in self.folders and len(parts) - start == 2:
                break  # the image is missing from that folder, and another's is not meant
        return []

    @cached_property
    def loosely(self) -> dict[str, list[str]]:
        named: dict[str, list[str]] = {}
        for name, paths in self.named.items():
            named.setdefault(name.lower(), []).extend(paths)
        return named

    @cached_property
    def folders(self) -> set[str]:
        return {os.path.basename(os.path.dirname(path)).lower() for path in self.root.images}

    def find(self, name: str, split: str, where: str) -> str:
        found = self.matching(name)
        found = [path for path in found if self.split[path] == split] or found
        if not found:
            raise UserError(f"{where} names {name!r}, which is no image under {self.root.path}")
        if len(found) > 1:
            raise UserError(f"{where}: {name!r} may be {found[0]} or {found[1]}; give its path")
        return found[0]


def _image_column(
    path: Path, header: list[str], rows: list[list[str]], images: Images
) -> int | None:
    """The one that names the most images. Row numbers may look like names, so they come last."""

    @functools.cache
    def merit(n: int) -> tuple[bool, int, bool]:
        names = set(filter(images.matching, {_key(row[n]) for row in rows}))
        numbers = all(name.isdecimal() for name in names)
        return not numbers, len(names), header[n].lower() not in formats.INDEX_COLUMNS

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


def _marked(row: list[str], classes: dict[int, str], where: str) -> str:
    """The class whose column has this row's 1. Roboflow's column Unlabeled is no class."""
    marked = [name for n, name in classes.items() if float(row[n]) and name != "Unlabeled"]
    if len(marked) > 1:
        raise UserError(f"{where} has both {marked[0]} and {marked[1]}; an image has one class")
    return "".join(marked)


def _label_column(path: Path, columns: dict[int, str], known: set[str]) -> int | None:
    """`known` gathers the names of those found, which a test table's must then have."""
    usual = [n for n, name in columns.items() if name in (*_LABEL_COLUMNS, *known)]
    if not usual and naming.split_of(path.stem) == "test":  # as in a competition
        return None
    found = [n for n, name in columns.items() if name == "label"] or usual or [*columns]
    if len(found) > 1:
        names = ", ".join(columns[n] for n in found[:10])
        raise UserError(f"{path} could have the classes in any of {names}: name that column label")
    known.update(columns[n] for n in found)
    return found[0] if found else None


def _header(path: Path, images: Images) -> tuple[list[str], list[formats.Line]]:
    """And the lines below it. Above it there may be a title; or there may be no header."""
    lines = list(
        itertools.dropwhile(lambda line: sum(map(bool, line[1])) < 2, formats.read_csv(path))
    )
    first = lines[0][1] if lines else []
    if any(_key(x) in images.named or (tree.is_image(x) and images.matching(x)) for x in first):
        return [f"column {n + 1}" for n in range(len(first))], lines
    return first, lines[1:]


class Tables:
    """The rules by which tables are read."""

    images = Images

    def read(self, root: tree.Folder) -> _Splits:
        """Each split's paths and labels, by the tables in this folder; none if there are none."""
        paths = [p for p in root.ending(".csv", ".tsv") if "submission" not in p.name.lower()]
        if not paths:
            return {}
        paths.sort(key=lambda path: naming.split_of(path.stem) != "train")
        images, known = self.images(root), set[str]()
        # Tables that are named for a split come first. The others count only without them.
        named = [path for path in paths if naming.split_of(path.stem)]
        rows = [row for path in named for row in self._rows(path, images, known)]
        rows = rows or [row for path in paths for row in self._rows(path, images, known)]
        if not rows and not root.reading.unmatched:
            root.reading.unmatched = f"{paths[0]} gives no image a class"
        said: dict[str, tuple[str, str]] = {}
        for where, image, split, label in rows:
            if (before := said.setdefault(image, (split, label))) != (split, label):
                raise UserError(
                    f"{where} has {image} as {label!r} in {split}, "
                    f"and an earlier line as {before[1]!r} in {before[0]}"
                )
        splits: _Splits = {}
        for image in (image for image in root.images if image in said):
            files, labels = splits.setdefault(said[image][0], ([], []))
            files.append(image)
            labels.append(tree.text(said[image][1]))
        return splits

    def read_inside(self, folder: tree.Folder, split: str) -> _Splits:
        """A table in a split's folder, as Roboflow writes. That of train/ may name splits too."""
        found = self.read(folder)
        if split == "train" or not found:
            return found
        paths = [path for paths, _ in found.values() for path in paths]
        return {split: (paths, [label for _, labels in found.values() for label in labels])}

    def _rows(self, path: Path, images: Images, known: set[str]) -> list[_Row]:
        (header, lines), reading = _header(path, images), images.root.reading
        rows = [fields + [""] * (len(header) - len(fields)) for _, fields in lines]
        if not rows or (image_column := _image_column(path, header, rows, images)) is None:
            if lines and not reading.unmatched:
                number, text = lines[0][0], ", ".join(lines[0][1])[:200]
                reading.unmatched = f"{path} names none of the images; line {number} is {text}"
            return []
        columns = {n: x for n, x in enumerate(header) if x.lower() not in formats.INDEX_COLUMNS}
        columns = {n: _plain(name) for n, name in columns.items() if n != image_column}
        group = {name: n for n, name in columns.items() if name}.get(_plain(reading.groups or ""))
        columns = {n: name for n, name in columns.items() if n != group}
        by_name = [n for n, name in columns.items() if name in _SPLIT_COLUMNS]
        split_column = by_name[0] if by_name else self.column_of_splits(columns, rows)
        columns = {n: name for n, name in columns.items() if n not in (split_column, *by_name)}
        label, classes = None, {n: header[n] for n in columns}  # the latter if they are one-hot
        one_hot = self.is_one_hot(columns, rows)
        if not one_hot and (label := _label_column(path, columns, known)) is None:
            return []
        found = []
        for (number, _), row in zip(lines, rows, strict=True):
            where, split = f"{path}, line {number}", naming.split_of(path.stem)
            if any(row[len(header) :]):
                raise UserError(f"{where} has {len(row)} fields for {len(header)} columns")
            if split_column is not None and not (split := naming.split_of(row[split_column])):
                raise UserError(f"{where}: {row[split_column]!r} is not train, val or test")
            if name := _marked(row, classes, where) if label is None else row[label]:
                image = images.find(row[image_column], split or "train", where)
                found.append((where, image, split or images.split[image] or "train", name))
                reading.group_of |= {} if group is None else {image: row[group]}
        if label is not None and columns[label] not in _LABEL_COLUMNS:
            self.refuse_beside_class_folders(path, header[label], found)
        source = "the 0/1 columns" if label is None else f"the column {header[label]}"
        note = f"labels: {source} of {path}"
        note += "" if split_column is None else f"; splits: its column {header[split_column]}"
        unused = ", ".join(header[n] for n in columns if label not in (n, None))[:200]
        reading.notes.append(f"{note}; columns not used: {unused}" if unused else note)
        images.root.tables.append(path)
        return found

    def column_of_splits(self, columns: dict[int, str], rows: list[list[str]]) -> int | None:
        """One that stands beside another, and most of whose values name splits."""
        if len(columns) < 2:
            return None
        for n in (n for n, name in columns.items() if name not in _LABEL_COLUMNS):
            counts = collections.Counter(row[n] for row in rows)
            splits = [count for x, count in counts.items() if naming.split_of(x, alone=True)]
            if len(splits) >= min(2, len(counts)) and 2 * sum(splits) > len(rows):
                return n
        return None

    def is_one_hot(self, columns: dict[int, str], rows: list[list[str]]) -> bool:
        binary = all(row[n] in ("0", "1", "0.0", "1.0") for row in rows for n in columns)
        return len(columns) > 1 and "label" not in columns.values() and binary

    def refuse_beside_class_folders(self, path: Path, column: str, rows: list[_Row]) -> None:
        """Where nothing says that a table holds the classes, folders that disagree with it may."""
        pairs = {(os.path.basename(os.path.dirname(image)), label) for _, image, _, label in rows}
        folders = sorted({name for name, _ in pairs if not naming.split_of(name)})
        words = {*naming.words(path.stem)}
        said = naming.split_of(path.stem) or {*_LABEL_COLUMNS, "classes"} & words
        agree = len(pairs) == len(folders) == len({label for _, label in pairs})
        if len(folders) > 1 and not said and not agree:
            raise UserError(
                f"the classes may be the column {column} of {path}, or the folders "
                f"{', '.join(folders[:5])}: name that column label, or else move the table away"
            )


def annotated(folder: tree.Folder, path: Path) -> tuple[list[str], list[str]]:
    """Tiny ImageNet's val/: each line of its annotations begins with an image and its class."""
    images, lines = Images(folder), formats.read_csv(path)
    folder.tables.append(path)
    folder.reading.notes.append(f"labels: {path}")
    said = {images.find(x[0], "", f"{path}, line {n}"): x[1] for n, x in lines if len(x) > 1}
    files = [image for image in folder.images if image in said]
    return files, [said[image] for image in files]
