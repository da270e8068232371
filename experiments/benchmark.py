"""`experiment.py benchmark`: algorithms on a table, under a budget of queries, over many seeds."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

import evolution
import nasbench
import train_search
import utils
import visualize
from experiments import series
from loading import formats
from runtime.flags import Settings
from runtime.run_folder import write_json
from search_extras import algorithms
from search_extras.fitnesses import TableFitness
from search_extras.search import ExtendedSearch
from train_search import SearchFlags
from utils import UserError, say

_QUERIES, _SEEDS = 100, 200
_POPULATION = 20  # the papers' 50 would leave two generations in such a budget
_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {"±": r"$\pm$", "\\": r"\textbackslash{}"}
_LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "-": "{-}"}
_LATEX |= {x: f"${x}$" for x in "<>|"}


class _InMemory(ExtendedSearch):
    """A search that writes and says nothing."""

    def checkpoint(self) -> None:
        pass

    def announce(self, done: int, figures: str, seconds: float) -> None:
        pass


def picks(flags: SearchFlags, table: nasbench.Table) -> list[str]:
    """After each query, the best cell so far. The search is the one that these flags give."""
    algorithm = train_search.make_algorithm(flags)
    fitness = TableFitness(flags, torch.device("cpu"), table)
    train_search.evolve(_InMemory(flags, algorithm, fitness, None, None), algorithm, fitness)
    best = [next(iter(fitness.known))]
    for cell, score in fitness.known.items():
        best.append(cell if score > fitness.known[best[-1]] else best[-1])
    return best[1:] + best[-1:] * ((flags.max_queries or 0) - len(fitness.known))  # if it stalled


def _rows(args: Any, given: Settings) -> dict[str, Settings]:
    names = [given["algo"]] if "algo" in given else [*evolution.ALGORITHMS, *algorithms.ALGORITHMS]
    rows: dict[str, Settings] = {name: {"algo": name} for name in args.algos or names}
    if args.settings:
        rows = (rows if args.algos else {}) | series.custom_rows(args.settings)
    for label, row in rows.items():
        rows[label] = given | row
        if rows[label].get("algo") not in algorithms.ALGORITHMS:  # those have their own defaults
            rows[label].setdefault("pop_size", _POPULATION)
    return rows


def run(args: Any, rest: list[str], folder: Path) -> None:
    if not args.table:
        raise UserError("benchmark needs the cells' trained accuracies: add --table")
    if folder.is_file() or any((folder / x).exists() for x in ("results.json", "experiment.json")):
        raise UserError(f"{folder} already holds results: choose another --save folder")
    table, given = nasbench.Table(args.table), SearchFlags.parse(None, rest)
    cells = table.cells()
    asked = args.column or given.get("fitness")
    columns = [asked] if asked else [x for x in table.accuracies(cells[0]) if "_val" in x]
    if not columns:
        raise UserError(f"{table.path} has no column such as cifar10_valid: name one with --column")
    common = {"space": "nb201", "table": args.table, "max_queries": _QUERIES}
    rows, seeds = _rows(args, common | given), args.seeds or range(args.repeats or _SEEDS)
    flags = {
        (label, column): partial(_flags, row | {"fitness": column})
        for label, row in rows.items()
        for column in map(str.lower, columns)
    }
    for (_, column), of_seed in flags.items():
        table.check(of_seed(0).space, column)
    runs, curves = [], dict[str, dict[str, list[list[float]]]]()
    for (label, column), of_seed in flags.items():
        best = max(table.accuracy(cell, column) for cell in cells)
        for seed in utils.Progress(f"{label} on {column}")(seeds, len(seeds)):
            chosen = picks(of_seed(seed), table)
            regrets = [best - table.accuracy(cell, column) for cell in chosen]
            curves.setdefault(column, {}).setdefault(label, []).append(regrets)
            about = {"label": label, "column": column, "seed": seed, "cell": chosen[-1]}
            runs.append(about | figures(regrets, table.accuracies(chosen[-1]), column))
    _write(folder, runs, curves)


def _flags(settings: Settings, seed: int) -> SearchFlags:
    return SearchFlags.resolve(settings | {"seed": seed})


def figures(regrets: list[float], accuracies: dict[str, float], column: str) -> dict[str, float]:
    """The regret is how far the pick lies below the column's best."""
    budgets = max(1, len(regrets) // 2), len(regrets)
    found = {f"regret at {queries}": regrets[queries - 1] for queries in budgets}
    test = re.sub(r"_val\w*", "_test", column)
    return found | ({"test accuracy": accuracies[test]} if test in accuracies else {})


def _write(folder: Path, runs: list[dict[str, Any]], curves: dict[str, Any]) -> None:
    rows: series.Rows = {}
    for one in runs:
        numbers = {k: x for k, x in one.items() if k not in ("label", "column", "seed", "cell")}
        rows.setdefault(f"{one['column']}: {one['label']}", []).append(numbers)
    rows = dict(sorted(rows.items(), key=lambda row: [*curves].index(row[0].partition(": ")[0])))
    write_json(folder / "results.json", {"rows": rows, "regret_by_query": curves})
    formats.write_csv(folder / "runs.csv", runs)
    header, *lines = series.entries(rows)
    named = [dict(zip(["row", *header[1:]], line, strict=True)) for line in lines]
    formats.write_csv(folder / "table.csv", named)
    utils.write_atomically(folder / "table.tex", _latex([header, *lines]).encode())
    utils.write_atomically(folder / "table.md", series.tabulate(rows).encode())
    if visualize.available():
        for n, (column, by_label) in enumerate(curves.items(), 1):
            path = folder / f"regret{n}.png"
            visualize.draw_comparison(by_label, f"regret on {column}", path, "distinct cells")
    say(f"\n{series.tabulate(rows)}\nsaved in {folder}")


def _latex(lines: list[list[str]]) -> str:
    header, *rows = (
        " & ".join(entry.translate(str.maketrans(_LATEX)) for entry in line) + " \\\\\n"
        for line in lines
    )
    columns = "l" + "r" * (len(lines[0]) - 1)
    return f"\\begin{{tabular}}{{{columns}}}\n{header}\\hline\n{''.join(rows)}\\end{{tabular}}\n"
