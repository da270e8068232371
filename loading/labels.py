"""Reads classes from tables: Kaggle's train.csv, or a labels.csv beside any folders.

A label table is a data set's only source of classes. A side table lies beside class folders, and
may correct their labels or add splits and groups.
"""

import collections
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from loading import formats, groups, naming, tables, tree
from loading.tables import Images, Roles
from utils import UserError, quoted

Splits = dict[str, tuple[list[str], list[str]]]  # paths, and their classes
_OUTPUTS = ("submission", "prediction")  # a table with such a name holds a model's output


class Row(NamedTuple):
    where: str
    image: str  # its path
    split: str | None  # if the table says
    label: str


class _Entry(NamedTuple):
    """What a row says, before its image has been found."""

    where: str
    name: str
    split: str | None
    label: str
    group: str | None


class _Table(NamedTuple):
    path: Path
    header: list[str]
    lines: list[formats.Line]  # as they are in the file
    rows: list[list[str]]  # their fields, padded to the header's length
    image_column: int
    columns: tables.Columns  # the other columns, without any index


def _open(path: Path, images: Images, should_match: bool) -> _Table | None:
    """Return None for a table that names no image. If it should, note that for an error message."""
    (header, lines), reader = tables.header_of(path, images), images.root.reader
    if not lines:
        return None
    rows = [fields + [""] * (len(header) - len(fields)) for _, fields in lines]
    if (image_column := tables.image_column(path, header, rows, images)) is None:
        if should_match and not reader.unmatched:
            number, text = lines[0][0], ", ".join(lines[0][1])[:200]
            reader.unmatched = f"{path} names none of the images; line {number} is {text}"
        return None
    columns = {
        n: tables.plain(name)
        for n, name in enumerate(header)
        if n != image_column and name.lower() not in formats.INDEX_COLUMNS
    }
    return _Table(path, header, lines, rows, image_column, columns)


def _by_precedence(paths: list[Path]) -> list[list[Path]]:
    """Return two tiers: the tables that are named for a split, train's first, and the others."""
    of_splits = [path for path in paths if naming.split_of(path.stem)]
    of_splits.sort(key=lambda path: naming.split_of(path.stem) != "train")
    return [of_splits, [path for path in paths if path not in of_splits]]


class Tables:
    """The rules by which tables are read. migration.py has subclasses with earlier releases'."""

    images = Images
    roles: Any = staticmethod(tables.roles)
    check_row: Any = staticmethod(tables.check_row)

    def files(self, folder: tree.Folder) -> list[Path]:
        lists = [path for path in folder.ending(".txt") if tables.names_labels(path)]
        paths = [*folder.ending(".csv", ".tsv"), *lists]
        return [path for path in paths if not any(x in path.name.lower() for x in _OUTPUTS)]

    def read(self, root: tree.Folder) -> Splits:
        """Return each split's paths and labels by this folder's label tables, or {} without any."""
        if not (paths := self.files(root)):
            return {}
        images, assigned = self.images(root), dict[str, tuple[str, str]]()
        for row in self._rows_of_label_tables(paths, images):
            _note(assigned, row, row.split or images.split[row.image] or "train")
        if not assigned and not root.reader.unmatched:
            root.reader.unmatched = f"{paths[0]} gives no image a class"
        return _by_split(root, assigned)

    def read_inside(self, folder: tree.Folder, split: str) -> Splits:
        """Read a table in a split's folder, as Roboflow writes it. train/'s may name splits too."""
        splits = self.read(folder)
        if split == "train" or not splits:
            return splits
        paths = [path for paths, _ in splits.values() for path in paths]
        return {split: (paths, [label for _, labels in splits.values() for label in labels])}

    def beside(self, folder: tree.Folder) -> list[Row]:
        """Return the rows of the side tables. A row may have no label."""
        paths = [path for path in self.files(folder) if path not in folder.tables]
        rows = self._rows_of_side_tables(paths, self.images(folder)) if paths else []
        for one in folder.filled:
            if len(folder.filled) == 1 or naming.split_of(one.name):
                rows += self.beside(one)
        return rows

    def label_some(self, root: tree.Folder, folder: tree.Folder) -> bool:
        """Tell whether a table in the root names any image of this folder."""
        images = self.images(folder)
        lines = (fields for path in self.files(root) for _, fields in formats.read_csv(path))
        return any(images.matching(field) for fields in lines for field in fields)

    def _rows_of_label_tables(self, paths: list[Path], images: Images) -> list[Row]:
        """Read the tables that are named for a split or, if those give no label, the others."""
        label_names, rows = set[str](), list[Row]()
        for tier in _by_precedence(paths):
            if not rows:
                for path in tier:
                    rows += self._read_label_table(path, images, label_names)
        return rows

    def _rows_of_side_tables(self, paths: list[Path], images: Images) -> list[Row]:
        """Read all of the tables. One gives labels only if no table of an earlier tier did."""
        label_names, rows = set[str](), list[Row]()
        has_label_table = bool(images.root.consulted())
        for tier in _by_precedence(paths):
            may_label = not has_label_table and not any(row.label for row in rows)
            for path in tier:
                rows += self._read_side_table(path, images, label_names, may_label)
        return rows

    def _read_label_table(self, path: Path, images: Images, label_names: set[str]) -> list[Row]:
        """Read a table that is the only source of the classes. Rows without one are left out."""
        if not (table := _open(path, images, should_match=True)):
            return []
        roles = self._roles(table, images, label_names, gives_labels=True)
        if not roles.one_hot and roles.label is None:
            return []
        entries = (entry for entry in self._entries(table, roles, images) if entry.label)
        return self._use(table, roles, entries, images, tables.LABELS)

    def _read_side_table(
        self, path: Path, images: Images, label_names: set[str], may_label: bool
    ) -> list[Row]:
        """Read a table beside class folders. It may give labels, splits or groups, for any rows."""
        if not (table := _open(path, images, should_match=tables.names_labels(path))):
            return []
        gives_labels = may_label and tables.seems_to_label(path, table.columns)
        roles = self._roles(table, images, label_names, gives_labels)
        if not roles.used():
            return []
        entries = (x for x in self._entries(table, roles, images) if images.matching(x.name))
        return self._use(table, roles, entries, images, tables.SURE_LABELS)

    def _roles(
        self, table: _Table, images: Images, label_names: set[str], gives_labels: bool
    ) -> Roles:
        """With --label_column, only that column gives classes, in whichever tables have it."""
        reader, columns, label = images.root.reader, table.columns, None
        if reader.label_column:
            label = {name: n for n, name in columns.items()}.get(tables.plain(reader.label_column))
            columns, gives_labels = {n: x for n, x in columns.items() if n != label}, False
        roles = self.roles(
            table.path, columns, table.rows, reader.groups, label_names, gives_labels
        )
        if label is not None:
            reader.applied.add(reader.label_column or "")
            return roles._replace(label=label)
        if gives_labels and roles.used() == [roles.group] and self.is_only_source(table, images):
            return roles._replace(label=roles.group, group=None)
        return roles

    def is_only_source(self, table: _Table, images: Images) -> bool:
        """Tell whether nothing else could give classes, so that a column `animal` must do so."""
        is_asked_for = images.root.reader.groups not in (None, "none")
        folders = {name for name in images.folders if not naming.split_of(name)}
        return not is_asked_for and len(folders) < 2 and self.files(images.root) == [table.path]

    def _entries(self, table: _Table, roles: Roles, images: Images) -> Iterator[_Entry]:
        """Check each row, and yield what it says."""
        needed_fields = 1 + max({table.image_column, *roles.used()} - {*roles.one_hot})
        for (number, fields), row in zip(table.lines, table.rows, strict=True):
            where = f"{table.path}, line {number}"
            if any(row[len(table.header) :]):
                raise UserError(f"{where} has {len(row)} fields for {len(table.header)} columns")
            self.check_row(where, fields, needed_fields, images)
            split = naming.split_of(table.path.stem)
            if roles.split is not None:
                split = _split(row[roles.split], table.columns[roles.split], where)
            label = _label(row, roles, table.header, where)
            group = None if roles.group is None else row[roles.group]
            yield _Entry(where, row[table.image_column], split, label, group)

    def _use(
        self,
        table: _Table,
        roles: Roles,
        entries: Iterator[_Entry],
        images: Images,
        sure: list[str],
    ) -> list[Row]:
        """Find each entry's image. A column of labels whose name is not `sure` needs a check."""
        reader, rows = images.root.reader, []
        listed, labels_of = list(entries), collections.defaultdict(set)
        for entry in listed:
            labels_of[entry.name, entry.split].add(entry.label)
        for where, name, split, label, group in listed:
            image = images.find(name, split or "train", where, label, labels_of[name, split])
            rows.append(Row(where, image, split, tree.text(label)))
            if group is not None:
                reader.group_of[image] = group
        if roles.group is not None:
            reader.groups_by = table.header[roles.group]
        if (
            not reader.label_column
            and roles.label is not None
            and table.columns[roles.label] not in sure
        ):
            self.refuse_beside_class_folders(table.path, table.header[roles.label], rows)
        unused = table.columns.keys() - roles.used()
        reader.notes.append(_described(table.path, table.header, roles, unused))
        images.root.tables.append(table.path)
        return rows

    def refuse_beside_class_folders(self, path: Path, column: str, rows: list[Row]) -> None:
        """Refuse to guess whether the classes are this column or the folders, if those disagree."""
        pairs = {(os.path.basename(os.path.dirname(row.image)), row.label) for row in rows}
        folders = sorted({name for name, _ in pairs if not naming.split_of(name)})
        agree = len(pairs) == len(folders) == len({label for _, label in pairs})
        if len(folders) > 1 and not tables.names_labels(path) and not agree:
            raise UserError(
                f"the classes may be the column {column} of {path}, or the folders "
                f"{', '.join(folders[:5])}: add --label_column {quoted(column)} for the first, or "
                f"--leave_out {quoted(f'*{path.name}')} for the second"
            )


def _split(value: str, column: str, where: str) -> str:
    if (flagged := tables.flagged_split(column)) and value.lower() in tables.TRUTH:
        other = "test" if flagged == "train" else "train"
        return flagged if tables.TRUTH[value.lower()] else other
    if not (split := naming.split_of(value)):
        raise UserError(f"{where}: {value!r} is not train, val or test")
    return split


def _label(row: list[str], roles: Roles, header: list[str], where: str) -> str:
    """Return a row's label. In a one-hot table it is the column with the 1, but not Unlabeled."""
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


def _note(assigned: dict[str, tuple[str, str]], row: Row, split: str) -> None:
    if (before := assigned.setdefault(row.image, (split, row.label))) != (split, row.label):
        raise UserError(
            f"{row.where} has {row.image} as {row.label!r} in {split}, "
            f"and an earlier line as {before[1]!r} in {before[0]}"
        )


def _by_split(root: tree.Folder, assigned: dict[str, tuple[str, str]]) -> Splits:
    splits: Splits = {}
    for image in filter(assigned.__contains__, root.images):
        files, labels = splits.setdefault(assigned[image][0], ([], []))
        files.append(image)
        labels.append(assigned[image][1])
    return splits


def overruled(root: tree.Folder, splits: Splits, rows: list[Row]) -> Splits:
    """Correct and complete the folders' listing by the rows of the side tables."""
    listed = {x: (k, label) for k, both in splits.items() for x, label in zip(*both, strict=True)}
    moved = {row.image: row.split for row in rows if row.split}
    assigned: dict[str, tuple[str, str]] = {}
    for row in (row for row in rows if row.label):
        split = listed[row.image][0] if row.image in listed else _by_its_path(root, row.image)
        _note(assigned, row, row.split or moved.get(row.image, split))
    meaning = _meaning_of_folders([(listed[x][1], assigned[x][1]) for x in assigned if x in listed])
    for image, (split, folder) in listed.items():
        if image not in assigned and (label := folder if meaning is None else meaning.get(folder)):
            assigned[image] = moved.get(image, split), label
    return _by_split(root, assigned)


def _by_its_path(root: tree.Folder, image: str) -> str:
    folders = root.names([image])[0].split("/")[:-1]
    return next(filter(None, map(naming.split_of, reversed(folders))), "train")


def _meaning_of_folders(pairs: list[tuple[str, str]]) -> dict[str, str] | None:
    """From (folder, label) pairs, return each folder's class, or None if that is its name."""
    if 2 * sum(naming.key(a) == naming.key(b) for a, b in pairs) >= len(pairs):
        return None
    one_to_one = len({*pairs}) == len(dict(pairs)) == len({label for _, label in pairs})
    return dict(pairs) if one_to_one else {}


def refuse_workbooks(folder: tree.Folder, any_name: bool) -> None:
    """Refuse a spreadsheet file that seems to hold the classes or the groups."""
    for path in folder.ending(".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        of_groups = groups.usual([path.stem]) or "meta" in path.stem.lower()
        saved = path.with_suffix(".csv").exists() or path.name.startswith("~$")
        if (tables.names_labels(path) or of_groups or any_name) and not saved:
            raise UserError(f"{path} is a workbook: save it beside itself as CSV UTF-8")
    if len(folder.filled) == 1:
        refuse_workbooks(folder.filled[0], any_name)


def annotated(folder: tree.Folder, path: Path) -> tuple[list[str], list[str]]:
    """Read Tiny ImageNet's val/. Each line of its annotations has an image and its class."""
    images, lines = Images(folder), formats.read_csv(path)
    folder.tables.append(path)
    folder.reader.notes.append(f"labels: {path}")
    assigned = {images.find(x[0], "", f"{path}, line {n}"): x[1] for n, x in lines if len(x) > 1}
    files = [image for image in folder.images if image in assigned]
    return files, [assigned[image] for image in files]
