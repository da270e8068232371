"""`experiment.py benchmark`: algorithms on a table, under a budget of queries, over many seeds.

A search's regret is how far its best cell so far is from the best that the column has in its space.
"""

import time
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
from experiments.results import Record, Results, markdown
from loading import score_columns
from runtime import devices, run_files
from runtime.presets import Settings
from search_extras import algorithms, cell_search
from search_extras.flags import OWN_FITNESSES
from train_search import SearchFlags
from utils import DeadEnd, UserError

_QUERIES, _SEEDS = 100, 200
_SECONDS_BETWEEN_SAVES = 10
_POPULATION = 20  # the papers' 50 would leave only two generations in such a budget


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add a row for each column and algorithm. `rest` has the flags of train_search.py."""
    if not plan.table:
        raise UserError("benchmark needs the cells' trained accuracies: add --table")
    given = SearchFlags.parse(None, rest)
    by_algorithm = _algorithms(args, given)
    for name, flag in ("fitness", "--column"), ("table", "--table"):
        if any(name in row for row in by_algorithm.values()):
            raise UserError(f"a row of benchmark cannot have its own --{name}: use {flag}")
    if "fitness" in given:
        given["fitness"] = given["fitness"].lower()
    rows = {
        f"{column}: {label}": row | _fitness(column, given | row)
        for column in _columns(plan.table, plan.column or given.get("fitness"))
        for label, row in by_algorithm.items()
    }
    defaults = {"space": "nb201", "max_queries": _QUERIES}
    return replace(plan, rows=plans.search_rows(plan, defaults, given, rows, _unused))


def _fitness(column: str, settings: Settings) -> Settings:
    """A row searches on its column, unless it has a --supernet. Then that only gives its regret."""
    if "supernet" in settings:
        return {}
    return {"fitness": f"table:{column}" if column in OWN_FITNESSES else column}


def _unused(flags: Any) -> dict[str, str]:
    if flags.finalists:
        raise UserError("benchmark only queries the table, and cannot train --finalists")
    if not flags.scores_are_fixed:
        raise UserError(f"benchmark counts queries, and --algo {flags.algo} makes none")
    return flags.unused()


def _columns(path: str, asked: str | None) -> list[str]:
    """Return the column that was asked for, or else all of the table's validation columns."""
    if asked:
        return [asked.lower()]
    table = nasbench.Table(path)
    if not (columns := list(filter(score_columns.is_of_validation, table.columns))):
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

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        if devices.world_size() > 1:
            raise UserError("benchmark runs in one process: start it without torchrun")
        super().__init__(plan, folder, overrides)
        self.table = nasbench.Table(plan.table or "")
        self._fingerprints: dict[tuple[str, Any], int] = {}  # by column and supernet
        self._supernets: dict[str, Any] = {}  # by their flags
        self._searches: dict[str, dict[str, Any]] = {}  # by row and seed: a cell, and its regrets

    def column(self, label: str) -> str:
        fitness = self.plan.rows[label].get("fitness", label.partition(": ")[0])
        return fitness.removeprefix("table:")

    def supernet(self, label: str) -> Any:
        """Return a row's frozen supernet, if it has one. All searches share it, and its scores."""
        if "supernet" not in (settings := self.plan.rows[label] | self.overrides):
            return None
        from weight_sharing import trained

        settings = {name: x for name, x in settings.items() if name in trained.SCORING_FLAGS}
        if (key := repr(sorted(settings.items()))) not in self._supernets:
            self._supernets[key] = trained.load(settings["supernet"], settings)
        return self._supernets[key]

    def usual_seeds(self, plan: Plan) -> list[int]:
        return list(range(plan.repeats or _SEEDS))

    def check_rows(self) -> None:
        for label in self.plan.rows:
            flags: Any = SearchFlags.resolve(self.settings(label, 0))
            _new_search(flags, self.table, self.supernet(label))
            for column in {self.column(label), *flags.searched_columns}:
                self.table.check(flags.space, column)
                self.table.check_complete(flags.search_space, column)

    def jobs(self, seeds: list[int]) -> list[tuple[Any, ...]]:
        return [(label, seed) for label in self.plan.rows for seed in seeds]

    def measure(self) -> None:
        for label in self.plan.rows:
            self._search(label)
            self.write_tables()

    def _search(self, label: str) -> None:
        """Run this process's seeds of a row, but for those that a stopped run has saved."""
        column, searches = self.column(label), self._exchange(label)
        seeds = [seed for seed in self.own_seeds if str(seed) not in searches]
        flags: Any = SearchFlags.resolve(self.settings(label, 0))
        is_minimised = flags.minimises if flags.fitness_column else self.plan.is_minimised
        sign = -1 if is_minimised(column) else 1
        cells = nasbench.every_cell(flags.search_space) if seeds else iter([])
        best = max((sign * self.table.value(cell, column) for cell in cells), default=0)
        next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        try:
            for seed in utils.Progress(label)(seeds, len(seeds)):
                of_seed = SearchFlags.resolve(self.settings(label, seed))
                found = picks(of_seed, self.table, self.supernet(label))
                unspent = flags.max_queries - len(found)  # if it has stalled
                regrets = [best - sign * self.table.value(cell, column) for cell in found]
                regrets += regrets[-1:] * unspent
                searches[str(seed)] = {"cell": found[-1], "regrets": regrets, "unspent": unspent}
                if time.monotonic() > next_save:
                    self._exchange(label)
                    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        finally:
            self._exchange(label)

    def _exchange(self, label: str) -> dict[str, Any]:
        """Add this process's searches to a row's file, and return all of that row's."""
        with self.locked():
            saved = self._read(label)
            if len(searches := self._searches[label]) > len(saved):
                content = {"seeds": searches, "table": self._fingerprint(label)}
                run_files.write_json(self.row_folder(label) / "searches.json", content)
        return searches

    def _read(self, label: str) -> dict[str, Any]:
        """Take in the searches that a row's file has, and return those."""
        path = self.row_folder(label) / "searches.json"
        content = utils.read_json(path) if path.exists() else {"seeds": {}}
        if "table" in content and content["table"] != self._fingerprint(label):
            sources = filter(None, [str(self.table.path), self.plan.rows[label].get("supernet")])
            raise DeadEnd(
                f"{' or '.join(sources)} has changed since {path} was written: restore it"
            )
        self._searches.setdefault(label, {}).update(content["seeds"])
        return content["seeds"]

    def _fingerprint(self, label: str) -> int:
        """Return a number that changes with a row's column, and with any supernet's weights."""
        column, supernet = source = self.column(label), self.plan.rows[label].get("supernet")
        if source not in self._fingerprints:
            self._fingerprints[source] = self.table.fingerprint(column)
            if supernet:
                from weight_sharing import trained

                self._fingerprints[source] ^= trained.fingerprint(supernet)
        return self._fingerprints[source]

    def refresh(self) -> None:
        for label in self.plan.rows:
            self._read(label)

    def do(self, label: str, seed: int) -> list[Record]:
        if not (search := self._searches[label].get(str(seed))):
            raise series.Unfinished
        column, cell, regrets = self.column(label), search["cell"], search["regrets"]
        about = {"label": label.removeprefix(f"{column}: "), "column": column, "seed": seed}
        of_search = figures(regrets, self.table.row(cell), column)
        return [Record(label, about | {"cell": cell}, of_search, regrets)]

    def conclusions(self, results: Results) -> list[str]:
        short = {
            k: sum(bool(x.get("unspent")) for x in y.values()) for k, y in self._searches.items()
        }
        return [
            f"In {markdown(label)}, {count} searches ended before they had spent the budget, "
            "because they stalled or ran out of generations. Each keeps its last regret."
            for label, count in short.items()
            if count
        ]

    def curves(self, results: Results) -> Settings:
        regrets: dict[str, dict[str, Any]] = {}  # by column, then by algorithm
        for label, curves in results.curves.items():
            column = self.column(label)
            regrets.setdefault(column, {})[label.removeprefix(f"{column}: ")] = curves
        return {"regret_by_query": regrets}

    def draw(self, results: Results) -> None:
        by_column = self.curves(results)["regret_by_query"]
        for n, (column, by_algorithm) in enumerate(by_column.items(), 1):
            for path in self.pictures(f"regret{n}"):
                visualize.draw_comparison(
                    by_algorithm, f"regret on {column}", path, "distinct cells"
                )


def _new_search(flags: Any, table: nasbench.Table, supernet: Any) -> Any:
    return cell_search.new_search(flags, supernet, None, torch.device("cpu"), None, table)


def picks(flags: Any, table: nasbench.Table, supernet: Any = None) -> list[str]:
    """Run the search that these flags describe, and return its best cell after each query."""
    run = _new_search(flags, table, supernet)
    train_search.evolve(run)
    scores, best = run.fitness.source.known, list[str]()
    for cell, score in scores.items():
        best.append(cell if not best or score > scores[best[-1]] else best[-1])
    return best


def figures(regrets: list[float], row: dict[str, float], column: str) -> dict[str, float]:
    """Return the regret at half of the budget and at its end, and the pick's figure on the test."""
    budgets = max(1, len(regrets) // 2), len(regrets)
    at_budgets = {f"regret at {queries}": regrets[queries - 1] for queries in budgets}
    if (test := score_columns.test_column(column)) == column or test not in row:
        return at_budgets
    name = "test accuracy" if score_columns.kind(test) == "accuracy" else test
    return at_budgets | {name: row[test]}
