"""Look cells up in a table of trained accuracies, such as NAS-Bench-201 (Dong and Yang, 2020).

    python nasbench.py TABLE CELL           a cell's numbers and ranks
    python nasbench.py FOLDER --csv FILE    convert the NATS-Bench download, once, to a CSV

A table is a CSV with an `arch` column and columns of numbers, or the unpacked folder
NATS-tss-v1_0-3ffb9-simple. A search reads only the columns that --fitness or --objectives name.
"""

import bz2
import collections
import itertools
import math
import statistics
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

import genotypes
import utils
from genotypes import Cell
from loading import formats, score_columns
from runtime.blueprints import parse_cell, read_arch
from runtime.flags import Parser
from runtime.spaces import DARTS, NB201, Space, space_of
from utils import UserError, say

# For each of our columns, NATS-Bench's (data set, split).
_NATS_COLUMNS = {
    "cifar10_valid": ("cifar10-valid", "x-valid"),
    "cifar10_test": ("cifar10", "ori-test"),
    "cifar100_valid": ("cifar100", "x-valid"),
    "cifar100_test": ("cifar100", "x-test"),
    "imagenet16_valid": ("ImageNet16-120", "x-valid"),
    "imagenet16_test": ("ImageNet16-120", "x-test"),
}
_NATS_GLOBALS = {k: x for k, x in formats.NUMPY_GLOBALS.items() if k.endswith(("dtype", "scalar"))}
_NATS_GLOBALS["collections.OrderedDict"] = collections.OrderedDict
_WANTED = "use the unpacked folder NATS-tss-v1_0-3ffb9-simple, or a CSV"


def _unpickle(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path} is missing: unpack all of NATS-tss-v1_0-3ffb9-simple.tar")
    with bz2.open(path) as file:
        return formats.unpickle(file, path, _NATS_GLOBALS)


def _read_nats_entry(path: Path) -> dict[str, float]:
    """Return a cell's accuracies after 200 epochs, as means over the seeds."""
    entry = _unpickle(path)
    try:
        return {
            column: statistics.fmean(
                run["eval_acc1es"][f"{split}@199"]
                for (name, _), run in entry["200"]["all_results"].items()
                if name == dataset
            )
            for column, (dataset, split) in _NATS_COLUMNS.items()
        }
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is not an entry of NATS-Bench's topology space") from None


def _read_csv(path: Path) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """Return each cell's numbers, and what is wrong with any column that cannot be used."""
    header, lines = _header_and_lines(path)
    columns, faults = {}, {}
    for n, name in enumerate(header):
        entries = {number: line[n] for number, line in lines if line[n:] and line[n]}
        no_numbers = sum(math.isnan(score_columns.number(x, "")) for x in entries.values())
        holds_remarks = 2 * no_numbers > len(entries)
        if holds_remarks or name in ("arch", *formats.INDEX_COLUMNS):
            continue
        try:
            columns[name] = _read_column(path, name, entries)
        except UserError as error:
            if score_columns.kind(name) == "accuracy":
                raise
            faults[name] = str(error)  # which matters only if a search asks for this column
    rows: dict[str, dict[str, float]] = {}
    for number, line in lines:
        where = f"{path}, line {number}"
        cell = _key(parse_cell(line[header.index("arch")], where))
        row = {name: values[number] for name, values in columns.items() if number in values}
        if rows.setdefault(cell, row) != row:
            raise UserError(f"{where} repeats a cell, with other numbers")
    if not any(rows.values()):
        raise UserError(next(iter(faults.values()), f"{path} holds no numbers"))
    return rows, faults


def _header_and_lines(path: Path) -> tuple[list[str], list[formats.Line]]:
    lines = formats.read_csv(path)
    headers = [[name.lower() for name in line] for _, line in lines[:20]] or [[]]
    start = next((n for n, names in enumerate(headers) if "arch" in names), 0)  # below any title
    header, lines = headers[start], lines[start + 1 :]
    names = [name for name in header if name]
    if "arch" not in names or len(set(names)) < len(names):
        raise UserError(f"{path} needs a column named arch, and no name twice; it has {names[:10]}")
    for number, line in lines:
        if len(line) < max(len(names), header.index("arch") + 1) or any(line[len(header) :]):
            raise UserError(
                f"{path}, line {number} has {len(line)} fields for {len(header)} columns"
            )
    return header, lines


def _read_column(path: Path, name: str, entries: dict[int, str]) -> dict[int, float]:
    """Read a column's entries, which come and go by their lines' numbers."""
    comma = score_columns.meaning_of_comma(name, [*entries.values()])
    if comma is None:
        example = next(text for text in entries.values() if "," in text)
        raise UserError(f"{path}: the comma of {example} in {name} is ambiguous: save it without")
    is_accuracy = score_columns.kind(name) == "accuracy"
    values = {number: score_columns.number(text, comma) for number, text in entries.items()}
    for number, value in values.items():
        if not (0 <= value <= 100 if is_accuracy else math.isfinite(value)):
            wanted = "a percentage" if is_accuracy else "a number"
            raise UserError(f"{path}, line {number}: {name} is {entries[number]!r}, not {wanted}")
    return values


def _key(cell: Cell | str) -> str:
    """Return the text under which a table has a cell, however its nodes' entries are ordered."""
    if str(cell).startswith("|"):
        return str(cell)
    return str(genotypes.in_order(genotypes.parse(str(cell), any_operation=True)))


class Table:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._rows: dict[str, Any]  # a cell's numbers or, in the download, the file of them
        self._faults: dict[str, str] = {}
        if self.path.is_dir():
            meta = _unpickle(self.path / "meta.pickle.pbz2")
            archs = meta.get("meta_archs") if isinstance(meta, dict) else None
            if not archs or not str(archs[0]).startswith("|"):
                raise UserError(f"{self.path} is not NATS-Bench's topology space: {_WANTED}")
            self._rows = {arch: self.path / f"{n:06}.pickle.pbz2" for n, arch in enumerate(archs)}
            self.columns = list(_NATS_COLUMNS)
        elif self.path.suffix.lower() in (".pth", ".pbz2", ".pickle", ".tar"):
            raise UserError(f"{self.path} is not a table that can be read: {_WANTED}")
        else:
            self._rows, self._faults = _read_csv(self.path)
            self.columns = list(dict.fromkeys(name for row in self._rows.values() for name in row))

    def fingerprint(self, column: str) -> int:
        """Return a number that changes with a CSV's column. The download is taken to be fixed."""
        rows = sorted(self._rows.items()) if not self.path.is_dir() else []
        return zlib.crc32(repr([(cell, row.get(column)) for cell, row in rows]).encode())

    def cells(self, *columns: str) -> list[Cell]:
        """Return all cells, or those that have numbers in these columns."""
        return [genotypes.parse(text) for text in self._rows if self._has(text, *columns)]

    def _has(self, text: str, *columns: str) -> bool:
        row = self._rows.get(text)
        return row is not None and (isinstance(row, Path) or all(x in row for x in columns))

    def check(self, space: str, column: str | None = None) -> None:
        first = parse_cell(next(iter(self._rows)), self.path)
        if (its_space := space_of(first).name) != space and space in (DARTS.name, NB201.name):
            raise UserError(f"{self.path} holds cells of the {its_space} space, not of {space}")
        if column and column not in self.columns:
            missing = f"{self.path} has no {column}; it has {', '.join(self.columns)}"
            raise UserError(self._faults.get(column, missing))

    def check_complete(self, space: Space, column: str) -> None:
        """Refuse a column that lacks some of a space's cells, which a search might well meet."""
        for cell in every_cell(space):
            if not self._has(_key(cell), column):
                raise UserError(
                    f"{self.path} has no {column} for {cell}, and a search may meet any cell of "
                    "its space: use a complete table, or limit the space with --primitives"
                )

    def row(self, cell: Cell | str) -> dict[str, float]:
        if (row := self._rows.get(_key(cell))) is None:
            raise UserError(f"{self.path} has no row for {cell}")
        return _read_nats_entry(row) if isinstance(row, Path) else row

    def value(self, cell: Cell | str, column: str) -> float:
        if column not in (row := self.row(cell)):
            raise UserError(f"{self.path} has no {column} for {cell}; it has {', '.join(row)}")
        return row[column]

    def report(self, cell: Cell, minimised: Mapping[str, bool] | None = None) -> str:
        """Format a cell's numbers and ranks. `minimised` has what a user said of some columns."""
        trained = "trained for 200 epochs" if self.path.is_dir() else "trained"
        lines = [f"{trained}, according to {self.path}:"]
        for column, value in self.row(cell).items():
            kind = score_columns.kind(column)
            lines.append(
                f"  {column}: " + (f"{value:.2f} %" if kind == "accuracy" else f"{value:g}")
            )
            by_name = None if kind == "unclear" else kind in score_columns.LOWER_IS_BETTER
            lower_is_better = (minimised or {}).get(column, by_name)
            if lower_is_better is not None and not self.path.is_dir():
                others = [row[column] for row in self._rows.values() if column in row]
                better = sum(x < value if lower_is_better else x > value for x in others)
                lines[-1] += f", rank {1 + better:,} of {len(others):,}"
        if self.path.is_dir():  # a rank needs every entry, and each takes a tenth of a second
            again = utils.command("nasbench", self.path, "--csv", "nas_bench_201.csv")
            lines.append(f"for ranks, convert it once: {again}")
        return "\n".join(lines)

    def write_csv(self, path: Path) -> None:
        if path.exists():
            raise UserError(f"{path} exists already")
        if self._faults:
            raise UserError(next(iter(self._faults.values())))
        cells = utils.Progress("reading the table")(self._rows, len(self._rows))
        formats.write_csv(path, [{"arch": cell, **self.row(cell)} for cell in cells])


def every_cell(space: Space) -> Iterator[Cell]:
    """Yield the cells of a space, one at a time: a DARTS space may have 10^18 of them."""
    if len(space.gene_shape) == 2:
        for ops in itertools.product(space.primitives, repeat=space.gene_shape[0]):
            yield genotypes.Genotype201(ops)
        return
    concat = cast(genotypes.Genotype, space.derive(np.zeros(space.gene_shape))).normal_concat
    ops_of_a_node = list(itertools.product(set(space.primitives) - {"none"}, repeat=2))
    nodes = [
        [
            list(zip(ops, sources, strict=True))
            for sources in itertools.combinations(range(state), 2)
            for ops in sorted(ops_of_a_node)
        ]
        for state in concat
    ]
    for choice in itertools.product(*nodes, *nodes):
        entries = [entry for node in choice for entry in node]
        half = len(entries) // 2
        yield genotypes.Genotype(entries[:half], concat, entries[half:], concat)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        parser = Parser(__doc__)
        parser.add_argument("table", help="a CSV file, or the folder of the NATS-Bench download")
        wanted = parser.add_mutually_exclusive_group(required=True)
        wanted.add_argument(
            "cell", nargs="?", help="a cell as text, a file that holds one, or a search's folder"
        )
        wanted.add_argument("--csv", type=Path, help="convert the whole table to this CSV file")
        args = parser.parse_args(argv)
        if args.csv:
            Table(args.table).write_csv(args.csv.expanduser())
        else:
            say(Table(args.table).report(read_arch(args.cell).cell))


if __name__ == "__main__":
    main()
