"""Look cells up in a table of trained accuracies, such as NAS-Bench-201 (Dong and Yang, 2020).

    python nasbench.py TABLE CELL           a cell's accuracies and ranks
    python nasbench.py FOLDER --csv FILE    convert the NATS-Bench download, once, to a CSV

A table is a CSV with an `arch` column and columns of percentages, or the unpacked folder
NATS-tss-v1_0-3ffb9-simple. A search reads it only where --fitness names a column.
"""

import bz2
import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import genotypes
import utils
from genotypes import Cell
from loading import formats
from runtime.blueprints import parse_cell, read_arch
from runtime.flags import Parser
from runtime.spaces import space_of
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


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        return math.nan


def _percentage(text: str, where: str) -> float:
    if not 0 <= (value := _number(text)) <= 100:
        raise UserError(f"{where} is {text!r}, not a percentage")
    return value


def _read_csv(path: Path) -> dict[str, dict[str, float]]:
    lines = formats.read_csv(path)
    headers = [[name.lower() for name in line] for _, line in lines[:20]] or [[]]
    start = next((n for n, names in enumerate(headers) if "arch" in names), 0)  # below any title
    header, lines = headers[start], lines[start + 1 :]
    names = [name for name in header if name]
    if "arch" not in names or len(set(names)) < len(names):
        raise UserError(f"{path} needs a column named arch, and no name twice; it has {names[:10]}")
    numeric = set()  # a column in which most entries are no numbers holds remarks
    for n, name in enumerate(header):
        values = [_number(line[n]) for _, line in lines if line[n:] and line[n]]
        if 2 * sum(map(math.isnan, values)) <= len(values) and name not in formats.INDEX_COLUMNS:
            numeric.add(name)
    rows: dict[str, dict[str, float]] = {}
    for number, line in lines:
        where = f"{path}, line {number}"
        if len(line) < len(names) or any(line[len(header) :]):
            raise UserError(f"{where} has {len(line)} fields for {len(header)} columns")
        fields = dict(zip(header, line, strict=False))
        cell = str(parse_cell(fields.pop("arch", ""), where))
        fields = {name: x for name, x in fields.items() if x and name in numeric}
        row = {name: _percentage(x, f"{where}: {name}") for name, x in fields.items()}
        if rows.setdefault(cell, row) != row:
            raise UserError(f"{where} repeats a cell, with other accuracies")
    if not any(rows.values()):
        raise UserError(f"{path} holds no accuracies")
    return rows


class Table:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._rows: dict[str, Any]  # a cell's accuracies or, in the download, the file of them
        if self.path.is_dir():
            meta = _unpickle(self.path / "meta.pickle.pbz2")
            archs = meta.get("meta_archs") if isinstance(meta, dict) else None
            if not archs or not str(archs[0]).startswith("|"):
                raise UserError(f"{self.path} is not NATS-Bench's topology space: {_WANTED}")
            self._rows = {arch: self.path / f"{n:06}.pickle.pbz2" for n, arch in enumerate(archs)}
        elif self.path.suffix.lower() in (".pth", ".pbz2", ".pickle", ".tar"):
            raise UserError(f"{self.path} is not a table that can be read: {_WANTED}")
        else:
            self._rows = _read_csv(self.path)

    def cells(self) -> list[Cell]:
        return [genotypes.parse(text) for text in self._rows]

    def check(self, space: str, column: str | None = None) -> None:
        first = parse_cell(next(iter(self._rows)), self.path)
        if (its_space := space_of(first).name) != space:
            raise UserError(f"{self.path} holds cells of the {its_space} space, not of {space}")
        if column:
            self.accuracy(first, column)

    def accuracies(self, cell: Cell | str) -> dict[str, float]:
        if (row := self._rows.get(str(cell))) is None:
            raise UserError(f"{self.path} has no row for {cell}")
        return _read_nats_entry(row) if isinstance(row, Path) else row

    def accuracy(self, cell: Cell | str, column: str) -> float:
        if column not in (row := self.accuracies(cell)):
            raise UserError(f"{self.path} has no {column} for {cell}; it has {', '.join(row)}")
        return row[column]

    def report(self, cell: Cell) -> str:
        """Format a cell's accuracies and ranks as lines of text."""
        trained = "trained for 200 epochs" if self.path.is_dir() else "trained"
        lines = [f"{trained}, according to {self.path}:"]
        for column, value in self.accuracies(cell).items():
            lines.append(f"  {column}: {value:.2f} %")
            if not self.path.is_dir():
                others = [row[column] for row in self._rows.values() if column in row]
                lines[-1] += f", rank {1 + sum(x > value for x in others):,} of {len(others):,}"
        if self.path.is_dir():  # a rank needs every entry, and each takes a tenth of a second
            again = utils.command("nasbench", self.path, "--csv", "nas_bench_201.csv")
            lines.append(f"for ranks, convert it once: {again}")
        return "\n".join(lines)

    def write_csv(self, path: Path) -> None:
        if path.exists():
            raise UserError(f"{path} exists already")
        cells = utils.Progress("reading the table")(self._rows, len(self._rows))
        formats.write_csv(path, [{"arch": cell, **self.accuracies(cell)} for cell in cells])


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
