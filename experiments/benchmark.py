"""`experiment.py benchmark`: algorithms on a table, under a budget of queries, over many seeds.

A search's regret is how far its best cell so far lies below the best of the table's column.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import evolution
import nasbench
import train_search
import utils
import visualize
from experiments import plans, series
from experiments.plans import Plan
from runtime import run_files
from runtime.presets import Settings
from search_extras import algorithms, cell_search
from train_search import SearchFlags
from utils import UserError

_QUERIES, _SEEDS = 100, 200
_POPULATION = 20  # the papers' 50 would leave only two generations in such a budget


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add a row for each column and algorithm. `rest` has the flags of train_search.py."""
    if not plan.table:
        raise UserError("benchmark needs the cells' trained accuracies: add --table")
    given = SearchFlags.parse(None, rest)
    common = {"space": "nb201", "table": plan.table, "max_queries": _QUERIES} | given
    rows = {
        f"{column}: {label}": row | {"fitness": column}
        for column in _columns(plan.table, plan.column or given.get("fitness"))
        for label, row in _algorithms(args, given).items()
    }
    return replace(plan, rows=plans.search_rows(common, rows))


def _columns(path: str, asked: str | None) -> list[str]:
    """Return the column that was asked for, or else all of the table's validation columns."""
    if asked:
        return [asked.lower()]
    table = nasbench.Table(path)
    if not (columns := [name for name in table.accuracies(table.cells()[0]) if "_val" in name]):
        raise UserError(f"{path} has no column such as cifar10_valid: name one with --column")
    return columns


def _algorithms(args: Any, given: Settings) -> dict[str, Settings]:
    """Return the rows of --algos and --settings. Without either, every algorithm is a row."""
    names = args.algos or []
    if not (args.algos or args.settings):
        everyone = [*evolution.ALGORITHMS, *algorithms.ALGORITHMS]
        names = [given["algo"]] if "algo" in given else everyone
    rows = {name: {"algo": name} for name in names} | plans.custom_rows(args.settings or [])
    for row in rows.values():
        settings = given | row
        has_own_size = settings.get("algo") in algorithms.ALGORITHMS or "pop_size" in settings
        row |= {} if has_own_size else {"pop_size": _POPULATION}
    return rows


class Benchmark(series.Experiment):
    """Its searches are too quick for a folder each. A row's folder has one file for all seeds."""

    ROW = SearchFlags
    PROGRESS_FILE = "searches.json"

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        super().__init__(plan, folder, overrides)
        self.table = nasbench.Table(plan.table or "")
        for row in plan.rows.values():
            self.table.check(row["space"], row["fitness"])
        self.regrets: dict[str, dict[str, list[list[float]]]] = {}  # by column, then by algorithm

    def usual_seeds(self, plan: Plan) -> list[int]:
        return list(range(plan.repeats or _SEEDS))

    def measure(self) -> None:
        for label, row in self.plan.rows.items():
            column, name = row["fitness"], label.removeprefix(f"{row['fitness']}: ")
            searches = self._searches(label)
            for seed in self.plan.seeds:
                cell, regrets = searches[str(seed)]["cell"], searches[str(seed)]["regrets"]
                about = {"label": name, "column": column, "seed": seed, "cell": cell}
                self.results.add(
                    label, about, figures(regrets, self.table.accuracies(cell), column)
                )
                self.regrets.setdefault(column, {}).setdefault(name, []).append(regrets)
            self.results.write()

    def _searches(self, label: str) -> dict[str, Any]:
        """Return each seed's cell and regrets. Those that a stopped run has saved are not rerun."""
        path, column = self.row_folder(label) / self.PROGRESS_FILE, self.plan.rows[label]["fitness"]
        searches = utils.read_json(path)["seeds"] if path.exists() else {}
        seeds = [seed for seed in self.plan.seeds if str(seed) not in searches]
        best = max(self.table.accuracy(cell, column) for cell in self.table.cells())
        try:
            for seed in utils.Progress(label)(seeds, len(seeds)):
                cells = picks(SearchFlags.resolve(self.settings(label, seed)), self.table)
                regrets = [best - self.table.accuracy(cell, column) for cell in cells]
                searches[str(seed)] = {"cell": cells[-1], "regrets": regrets}
        finally:
            if searches:
                run_files.write_json(path, {"seeds": searches})
        return searches

    def curves(self) -> Settings:
        return {"regret_by_query": self.regrets}

    def draw(self) -> None:
        for n, (column, by_algorithm) in enumerate(self.regrets.items(), 1):
            path = self.folder / f"regret{n}.png"
            visualize.draw_comparison(by_algorithm, f"regret on {column}", path, "distinct cells")


def picks(flags: Any, table: nasbench.Table) -> list[str]:
    """Run the search that these flags describe, and return its best cell after each query."""
    run: Any = cell_search.new_search(flags, None, None, torch.device("cpu"), None, table)
    train_search.evolve(run)
    scores, best = run.fitness.source.known, list[str]()
    for cell, score in scores.items():
        best.append(cell if not best or score > scores[best[-1]] else best[-1])
    unspent = flags.max_queries - len(scores)  # if the search stopped finding new cells
    return best + best[-1:] * unspent


def figures(regrets: list[float], accuracies: dict[str, float], column: str) -> dict[str, float]:
    """Return the regret at half of the budget and at its end, and the pick's test accuracy."""
    budgets = max(1, len(regrets) // 2), len(regrets)
    at_budgets = {f"regret at {queries}": regrets[queries - 1] for queries in budgets}
    test = re.sub(r"_val\w*", "_test", column)
    return at_budgets | ({"test accuracy": accuracies[test]} if test in accuracies else {})
