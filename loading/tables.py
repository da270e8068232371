"""Works out which image each row of a table names, and what its columns mean."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from loading import formats, groups, naming, tree
from utils import UserError

SURE_LABELS = "label labels class classid classname target".split()
LABELS = [*SURE_LABELS, *"category y species breed diagnosis choice".split()]
SPLITS = ("split", "set", "subset", "partition", "usage")
_REMARKS = ("remark", "remarks", "note", "notes", "comment", "comments")
TRUTH = {"1": True, "1.0": True, "true": True, "yes": True}
TRUTH |= {"0": False, "0.0": False, "false": False, "no": False, "": False}
Columns = dict[int, str]  # their plain names, by number
Fields = list[list[str]]  # of each row


class NoSuchImage(UserError):
    pass


class Roles(NamedTuple):
    """The numbers of the columns that hold the label, the split and the group."""

    label: int | None
    one_hot: list[int]  # or else a column for each class
    split: int | None
    group: int | None

    def used(self) -> list[int]:
        return [n for n in (self.label, *self.one_hot, self.split, self.group) if n is not None]


def _key(name: str) -> str:
    """Normalise a name. Spreadsheets drop leading zeros, and Windows uses backslashes."""
    name = tree.text(name).replace("\\", "/").removeprefix("./")
    return re.sub(r"^0+(?=\d+$)", "", name)


def plain(column: str) -> str:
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
        """Match a path that begins in another folder, or differs in its case or its extension."""
        parts = name.lower().split("/")
        for start in range(len(parts)):
            rest = "/".join(parts[start:])
            for form in [rest, os.path.splitext(rest)[0]] if tree.is_image(rest) else [rest]:
                if paths := self.loosely.get(_key(form)):
                    return paths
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

    def find(
        self, name: str, split: str, where: str, label: str = "", all_labels: Collection[str] = ()
    ) -> str:
        """Of files with one name in several class folders, a row's `label` picks one.

        That is certain only if `all_labels`, those of all rows with this name, have each folder.
        """
        paths = self.matching(name)
        paths = [path for path in paths if self.split[path] == split] or paths
        by_folder = {tree.text(os.path.basename(os.path.dirname(path))): path for path in paths}
        if 1 < len(paths) == len(by_folder) and by_folder.keys() == set(all_labels):
            return by_folder[label]
        if not paths:
            raise NoSuchImage(f"{where} names {name!r}, which is no image under {self.root.path}")
        if len(paths) > 1:
            raise UserError(f"{where}: {name!r} may be {paths[0]} or {paths[1]}; give its path")
        return paths[0]


def image_column(
    path: Path, header: list[str], rows: list[list[str]], images: Images
) -> int | None:
    """Return the column that names the most images. Numbers come last, as they may count rows."""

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


def header_of(path: Path, images: Images) -> tuple[list[str], list[formats.Line]]:
    """Return a table's header and the lines below it. It may have a title, or no header."""

    def is_title(line: formats.Line) -> bool:
        return sum(map(bool, line[1])) < 2

    lines = list(itertools.dropwhile(is_title, formats.read_csv(path)))
    first = lines[0][1] if lines else []

    def names_an_image(n: int, field: str) -> bool:
        """A class's number may look like a file's name, but its column repeats values."""
        if tree.is_image(field):
            return bool(images.matching(field))
        values = {tuple(fields[n : n + 1]) for _, fields in lines}
        return _key(field) in images.named and 2 * len(values) > len(lines)

    if any(itertools.starmap(names_an_image, enumerate(first))):
        return [f"column {n + 1}" for n in range(len(first))], lines
    return first, lines[1:]


def roles(
    path: Path,
    columns: Columns,
    rows: Fields,
    asked: str | None,
    label_names: set[str],
    labels: bool,
) -> Roles:
    """Decide what each column is for. It looks for classes only if `labels` is true.

    `asked` is --groups. `label_names` collects the names of label columns, by which a test table's
    column is recognised later.
    """
    numbers = {name: n for n, name in columns.items() if name}
    split = _split_column(columns, rows)
    others = {n: name for n, name in columns.items() if n != split and name not in SPLITS}
    group = numbers.get(plain(asked or ""))
    # In labels.csv, a lone column of speakers holds the classes.
    if group is None and (len(others) > 1 or not names_labels(path)):
        group = numbers.get(groups.usual(others.values()) or "")
    others = {n: name for n, name in others.items() if n != group and name not in _REMARKS}
    if asked and plain(asked) not in numbers:
        group = None
    if not labels:
        return Roles(None, [], split, group)
    if one_hot := _one_hot(path, others, rows):
        return Roles(None, one_hot, split, group)
    return Roles(label_column(path, others, label_names), [], split, group)


def names_labels(path: Path) -> bool:
    """Tell whether a table's file name says that it holds the classes."""
    words = {*naming.words(path.stem)}
    return bool(naming.split_of(path.stem) or words & {*LABELS, "classes", "annotations"})


def seems_to_label(path: Path, columns: Columns) -> bool:
    """Tell whether a side table holds classes, and not only groups or remarks."""
    others = {name for name in columns.values() if name not in SPLITS and not groups.usual([name])}
    return bool(others if names_labels(path) else others.intersection(LABELS))


def _split_column(columns: Columns, rows: Fields) -> int | None:
    for n, name in columns.items():
        if name in SPLITS:
            return n
    if (by_values := column_of_splits(columns, rows)) is not None:
        return by_values
    flags = (n for n, name in columns.items() if flagged_split(name) and _is_binary(n, rows))
    return next(flags, None)


def flagged_split(column: str) -> str | None:
    """Return the split of the rows that are true in a column such as is_valid."""
    return naming.split_of(column[2:], alone=True) if column.startswith("is") else None


def column_of_splits(columns: Columns, rows: Fields) -> int | None:
    """Return a column, other than a table's only one, most of whose values name splits."""
    if len(columns) < 2:
        return None
    for n in (n for n, name in columns.items() if name not in LABELS):
        counts = collections.Counter(row[n] for row in rows)
        splits = [count for x, count in counts.items() if naming.split_of(x, alone=True)]
        if len(splits) >= min(2, len(counts)) and 2 * sum(splits) > len(rows):
            return n
    return None


def _is_binary(n: int, rows: Fields) -> bool:
    return all(row[n].lower() in TRUTH for row in rows)


def _one_hot(path: Path, columns: Columns, rows: Fields) -> list[int]:
    """Return the columns of 0s and 1s, if they are the classes. One may well be called Y."""
    binary = [n for n in columns if _is_binary(n, rows)]
    named = {*columns.values()} & {*(SURE_LABELS if binary == [*columns] else LABELS)}
    if len(binary) < 2 or named:
        return []
    if others := [columns[n] for n in columns if len({x[n] for x in rows}) > 1 and n not in binary]:
        raise UserError(
            f"{path} could have the classes in {others[0]} or in its columns of 0s and 1s: "
            "name the first with --label_column, or keep only the images' names and the 0s and 1s"
        )
    return binary


def label_column(path: Path, columns: Columns, label_names: set[str]) -> int | None:
    usual = [n for n, name in columns.items() if name in (*LABELS, *label_names)]
    if not usual and naming.split_of(path.stem) == "test":  # as in a competition
        return None
    for preferred in "label", "target":
        usual = [n for n in usual if columns[n] == preferred] or usual
    if len(candidates := usual or [*columns]) > 1:
        listed = ", ".join(columns[n] for n in candidates[:10])
        raise UserError(
            f"{path} could have the classes in any of {listed}: name one with --label_column"
        )
    label_names.update(columns[n] for n in candidates)
    return candidates[0] if candidates else None


def check_row(where: str, fields: list[str], needed: int, images: Images) -> None:
    """Refuse a row with fewer than `needed` fields, or with a quote that swallows later rows."""
    if len(fields) < needed:
        raise UserError(f"{where} has {len(fields)} fields, and needs {needed}")
    for field in fields:
        later = re.split("[\n,;\t]", field.partition("\n")[2])
        if "\n" in field and any(tree.is_image(x) or images.matching(x) for x in later if x):
            raise UserError(f"{where} leaves a quote open, which swallows the rows below it")
