"""Images whose classes stand in tables: Kaggle's train.csv, or a labels.csv beside any folders."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from loading import formats, groups, naming, tables, tree
from loading.tables import Images, Roles
from utils import UserError

Splits = dict[str, tuple[list[str], list[str]]]  # paths, and their classes
_OUTPUTS = ("submission", "prediction")  # tables so named hold guesses


class Row(NamedTuple):
    where: str
    image: str  # its path
    split: str | None  # if the table says
    label: str


class Tables:
    """The rules by which tables are read."""

    images = Images
    roles: Any = staticmethod(tables.roles)
    check_row: Any = staticmethod(tables.check_row)

    def files(self, folder: tree.Folder) -> list[Path]:
        lists = [path for path in folder.ending(".txt") if tables.names_labels(path)]
        paths = [*folder.ending(".csv", ".tsv"), *lists]
        return [path for path in paths if not any(x in path.name.lower() for x in _OUTPUTS)]

    def read(self, root: tree.Folder) -> Splits:
        """Each split's paths and labels, by the tables in this folder; none if there are none."""
        if not (paths := self.files(root)):
            return {}
        images, said = self.images(root), dict[str, tuple[str, str]]()
        for row in self._rows_of(paths, images):
            _note(said, row, row.split or images.split[row.image] or "train")
        if not said and not root.reading.unmatched:
            root.reading.unmatched = f"{paths[0]} gives no image a class"
        return _by_split(root, said)

    def read_inside(self, folder: tree.Folder, split: str) -> Splits:
        """A table in a split's folder, as Roboflow writes. That of train/ may name splits too."""
        found = self.read(folder)
        if split == "train" or not found:
            return found
        paths = [path for paths, _ in found.values() for path in paths]
        return {split: (paths, [label for _, labels in found.values() for label in labels])}

    def beside(self, folder: tree.Folder) -> list[Row]:
        """What the other tables say, which lie beside the folders. A row may have no label."""
        paths = [path for path in self.files(folder) if path not in folder.tables]
        rows = self._rows_of(paths, self.images(folder), beside=True) if paths else []
        for one in folder.filled:
            if len(folder.filled) == 1 or naming.split_of(one.name):
                rows += self.beside(one)
        return rows

    def label_some(self, root: tree.Folder, folder: tree.Folder) -> bool:
        """Whether a table in the root names images of this folder."""
        images = self.images(folder)
        lines = (fields for path in self.files(root) for _, fields in formats.read_csv(path))
        return any(images.matching(field) for fields in lines for field in fields)

    def _rows_of(self, paths: list[Path], images: Images, beside: bool = False) -> list[Row]:
        """Tables that are named for a split come first. The others' labels count only without."""
        paths.sort(key=lambda path: naming.split_of(path.stem) != "train")
        known, rows = set[str](), list[Row]()
        by_layout = beside and bool(images.root.consulted())
        for named in True, False:
            labelled = by_layout or any(row.label for row in rows)
            for path in (path for path in paths if bool(naming.split_of(path.stem)) == named):
                if beside or not labelled:
                    rows += self._rows(path, images, known, beside, not labelled)
        return rows

    def _rows(
        self, path: Path, images: Images, known: set[str], beside: bool, may_label: bool
    ) -> list[Row]:
        (header, lines), reading = tables.header_of(path, images), images.root.reading
        rows = [fields + [""] * (len(header) - len(fields)) for _, fields in lines]
        if not rows or (named := tables.image_column(path, header, rows, images)) is None:
            if lines and not reading.unmatched and (not beside or tables.names_labels(path)):
                number, text = lines[0][0], ", ".join(lines[0][1])[:200]
                reading.unmatched = f"{path} names none of the images; line {number} is {text}"
            return []
        columns = {n: x for n, x in enumerate(header) if x.lower() not in formats.INDEX_COLUMNS}
        columns = {n: tables.plain(name) for n, name in columns.items() if n != named}
        labels = not beside or (may_label and tables.seems_to_label(path, columns))
        roles = self.roles(path, columns, rows, reading.groups, known, labels)
        used = [n for n in (roles.label, *roles.one_hot, roles.split, roles.group) if n is not None]
        if not (used if beside else roles.one_hot or roles.label is not None):
            return []
        found = []
        for (number, fields), row in zip(lines, rows, strict=True):
            where = f"{path}, line {number}"
            if any(row[len(header) :]):
                raise UserError(f"{where} has {len(row)} fields for {len(header)} columns")
            self.check_row(where, fields, 1 + max({named, *used} - {*roles.one_hot}), images)
            split = naming.split_of(path.stem)
            if roles.split is not None:
                split = _split(row[roles.split], columns[roles.split], where)
            label = _label(row, roles, header, where)
            if images.matching(row[named]) if beside else label:
                image = images.find(row[named], split or "train", where)
                found.append(Row(where, image, split, tree.text(label)))
                if roles.group is not None:
                    reading.group_of[image] = row[roles.group]
        sure = tables.SURE_LABELS if beside else tables.LABELS
        if roles.label is not None and columns[roles.label] not in sure:
            self.refuse_beside_class_folders(path, header[roles.label], found)
        reading.notes.append(_described(path, header, roles, columns.keys() - used))
        images.root.tables.append(path)
        return found

    def refuse_beside_class_folders(self, path: Path, column: str, rows: list[Row]) -> None:
        """Where nothing says that a table holds the classes, folders that disagree with it may."""
        pairs = {(os.path.basename(os.path.dirname(row.image)), row.label) for row in rows}
        folders = sorted({name for name, _ in pairs if not naming.split_of(name)})
        agree = len(pairs) == len(folders) == len({label for _, label in pairs})
        if len(folders) > 1 and not tables.names_labels(path) and not agree:
            raise UserError(
                f"the classes may be the column {column} of {path}, or the folders "
                f"{', '.join(folders[:5])}: name that column label, or else move the table away"
            )


def _split(value: str, column: str, where: str) -> str:
    if (flagged := tables.flagged_split(column)) and value.lower() in tables.TRUTH:
        other = "test" if flagged == "train" else "train"
        return flagged if tables.TRUTH[value.lower()] else other
    if not (split := naming.split_of(value)):
        raise UserError(f"{where}: {value!r} is not train, val or test")
    return split


def _label(row: list[str], roles: Roles, header: list[str], where: str) -> str:
    """In a one-hot table, the class whose column has the 1. Roboflow's Unlabeled is no class."""
    if roles.label is not None:
        return row[roles.label]
    marked = [header[n] for n in roles.one_hot if tables.TRUTH[row[n].lower()]]
    if len(marked := [name for name in marked if name != "Unlabeled"]) > 1:
        raise UserError(f"{where} has both {marked[0]} and {marked[1]}; an image has one class")
    return "".join(marked)


def _described(path: Path, header: list[str], roles: Roles, unused: set[int]) -> str:
    numbers = {"labels": roles.label, "splits": roles.split, "groups": roles.group}
    parts = ["labels: the 0/1 columns"] if roles.one_hot else []
    parts += [f"{what}: the column {header[n]}" for what, n in numbers.items() if n is not None]
    rest = ", ".join(header[n] for n in sorted(unused))[:200]
    return f"{'; '.join(parts)} of {path}" + (f"; columns not used: {rest}" if rest else "")


def _note(said: dict[str, tuple[str, str]], row: Row, split: str) -> None:
    if (before := said.setdefault(row.image, (split, row.label))) != (split, row.label):
        raise UserError(
            f"{row.where} has {row.image} as {row.label!r} in {split}, "
            f"and an earlier line as {before[1]!r} in {before[0]}"
        )


def _by_split(root: tree.Folder, said: dict[str, tuple[str, str]]) -> Splits:
    splits: Splits = {}
    for image in filter(said.__contains__, root.images):
        files, labels = splits.setdefault(said[image][0], ([], []))
        files.append(image)
        labels.append(said[image][1])
    return splits


def overruled(root: tree.Folder, splits: Splits, rows: list[Row]) -> Splits:
    """The folders' listing, corrected and completed by the tables beside them."""
    listed = {x: (k, label) for k, both in splits.items() for x, label in zip(*both, strict=True)}
    moved = {row.image: row.split for row in rows if row.split}
    said: dict[str, tuple[str, str]] = {}
    for row in (row for row in rows if row.label):
        split = listed[row.image][0] if row.image in listed else _by_its_path(root, row.image)
        _note(said, row, row.split or moved.get(row.image, split))
    meaning = _meaning_of_folders([(listed[x][1], said[x][1]) for x in said if x in listed])
    for image, (split, folder) in listed.items():
        if image not in said and (label := folder if meaning is None else meaning.get(folder)):
            said[image] = moved.get(image, split), label
    return _by_split(root, said)


def _by_its_path(root: tree.Folder, image: str) -> str:
    folders = root.names([image])[0].split("/")[:-1]
    return next(filter(None, map(naming.split_of, reversed(folders))), "train")


def _meaning_of_folders(pairs: list[tuple[str, str]]) -> dict[str, str] | None:
    """From (folder, label) pairs: each folder's class. None if its own name is that."""
    if 2 * sum(naming.key(a) == naming.key(b) for a, b in pairs) >= len(pairs):
        return None
    one_to_one = len({*pairs}) == len(dict(pairs)) == len({label for _, label in pairs})
    return dict(pairs) if one_to_one else {}


def refuse_workbooks(folder: tree.Folder, any_name: bool) -> None:
    """Those that seem to hold the classes or the groups."""
    for path in folder.ending(".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        of_groups = groups.usual([path.stem]) or "meta" in path.stem.lower()
        saved = path.with_suffix(".csv").exists() or path.name.startswith("~$")
        if (tables.names_labels(path) or of_groups or any_name) and not saved:
            raise UserError(f"{path} is a workbook: save it beside itself as CSV UTF-8")
    if len(folder.filled) == 1:
        refuse_workbooks(folder.filled[0], any_name)


def annotated(folder: tree.Folder, path: Path) -> tuple[list[str], list[str]]:
    """Tiny ImageNet's val/: each line of its annotations begins with an image and its class."""
    images, lines = Images(folder), formats.read_csv(path)
    folder.tables.append(path)
    folder.reading.notes.append(f"labels: {path}")
    said = {images.find(x[0], "", f"{path}, line {n}"): x[1] for n, x in lines if len(x) > 1}
    files = [image for image in folder.images if image in said]
    return files, [said[image] for image in files]
