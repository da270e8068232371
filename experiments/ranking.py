"""`experiment.py ranking`: how well a fitness ranks cells, against their trained accuracies."""

import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import model
import train_search
import utils
import visualize
from experiments import correlations, plans, searches
from experiments.plans import Plan
from experiments.results import Record, Results
from genotypes import Cell
from loading import formats
from runtime import devices, run_files
from runtime.presets import Settings
from runtime.resuming import open_run
from search_extras import cell_search
from search_extras.queries import Queries
from train_search import SearchFlags
from utils import UserError

_SIZE = "parameter count"  # the line that is added to every table
_SAMPLE = 200  # the cells that are scored, unless --sample is given
_OF_EVOLUTION = """algo generations pop_size objectives tsize mutate_rate no_crossover knn
    start_from stale_survivors count_parents_twice max_queries max_params max_madds""".split()


class _Scores(NamedTuple):
    """The sample's scores and its trained accuracies, both so that higher is better."""

    scores: np.ndarray
    truth: np.ndarray
    sign: int  # -1 if `truth` is the negative of the table's column


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add the rows to a new plan. `rest` has the flags of train_search.py."""
    if not plan.table:
        raise UserError("ranking needs the cells' trained accuracies: add --table")
    rows = (
        plans.custom_rows(args.settings or [], args.python_rows) or searches.PLANS["ranking"].rows
    )
    return replace(
        plan, rows=plans.search_rows(plan, {}, SearchFlags.parse(None, rest), rows, _unused)
    )


def _unused(flags: Any) -> dict[str, str]:
    if flags.preset == "own" or getattr(flags, "finalists", 0):
        raise UserError("ranking needs a fitness of cells, without --preset own or --finalists")
    reason = "ranking runs a search only to train a supernet"
    return flags.unused() | ({} if _searches(flags) else dict.fromkeys(_OF_EVOLUTION, reason))


class Ranking(searches.Searches):
    """Measures how well each row's fitness ranks one random sample of the table's cells."""

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        super().__init__(plan, folder, overrides)
        assert self.table
        self.truth = self.table
        self.scores: dict[tuple[str, int], _Scores] = {}  # by the table's line and the seed
        columns = list(dict.fromkeys(map(self.column, plan.rows)))
        self.signs = {column: -1 if plan.is_minimised(column) else 1 for column in columns}
        cells = self.table.cells(*columns)
        shuffled = (cells[n] for n in np.random.default_rng(0).permutation(len(cells)))
        can_be_scored = filter(self._can_be_scored, shuffled)
        self.cells = list(itertools.islice(can_be_scored, plan.sample or _SAMPLE))
        if len(self.cells) < 2:
            raise UserError(f"{plan.table} has fewer than two cells of the rows' search space")

    def _can_be_scored(self, cell: Cell) -> bool:
        """A supernet scores only its own space's cells, and --primitives limits any row."""
        for label, flags in self.flags.items():
            if flags.uses_supernet or self.plan.rows[label].keys() & {"primitives", "nodes"}:
                try:
                    flags.search_space.encode(cell)
                except UserError:
                    return False
        return True

    def check_rows(self) -> None:
        self.check_searches()

    def do(self, label: str, seed: int) -> list[Record]:
        stored, column = self._scores(label, seed), self.column(label)
        lines = {label: stored["fitness"]}
        if "without size" in stored:
            lines[f"{label}, without its bonus for size"] = stored["without size"]
        if label == next(iter(self.plan.rows)) and not self._has_row_of_sizes():
            lines[_SIZE] = stored["params"]
        records, truth, params = [], self._truth(label), np.array(stored["params"])
        for name, values in lines.items():
            # JSON has null for -inf, the score of a cell that a function has ruled out.
            scores = np.array([-np.inf if x is None else x for x in values], float)
            self.scores[name, seed] = _Scores(scores, truth, self.signs[column])
            figures = correlations.figures(scores, truth, params)
            figures["pick"] = self.signs[column] * float(truth[scores == scores.max()].mean())
            about = {"seed": seed, "cell": str(self.cells[scores.argmax()])}
            records.append(Record(name, about, figures))
        if _searches(self.flags[label]):
            with suppress(UserError):  # the table may have only some cells
                found = self.search(label, seed)["genotype"]
                records[0].figures["search's result"] = self.truth.value(found, column)
        return records

    def _has_row_of_sizes(self) -> bool:
        is_size = (flags.chosen_fitness == "params" for flags in self.flags.values())
        return any(is_size) or _SIZE in self.plan.rows

    def _truth(self, label: str) -> np.ndarray:
        column = self.column(label)
        return self.signs[column] * np.array([self.truth.value(x, column) for x in self.cells])

    def _scores(self, label: str, seed: int) -> Settings:
        """Return the sample's fitness and sizes. ranking.json keeps them for a resumed run."""
        folder = self.run_folder(label, seed)
        flags: Any = SearchFlags.resolve(plans.usable(SearchFlags, self.settings(label, seed)))
        columns = getattr(flags, "searched_columns", [])
        sample: Settings = {
            "cells": [*map(str, self.cells)],
            "table": [*map(self.truth.fingerprint, columns)],
        }
        if given := getattr(flags, "supernet", None):  # which may have been trained on since
            sample["supernet"] = _fingerprint_of_supernet(given)
        path, run = folder / "ranking.json", None
        if path.exists() and (stored := utils.read_json(path))["sample"] == sample:
            return stored
        if _searches(flags):  # its supernet is scored as the search leaves it
            self.search(label, seed)
            run = open_run(folder)
            flags.batch_size = run.config["batch_size"]
        with self.claimed(folder), self.with_own_supernet(label):
            return run_files.write_json(
                path, {"sample": sample} | _measured(flags, run, self.cells)
            )

    def _by_line(self, results: Results) -> dict[str, dict[int, _Scores]]:
        """Return the scores of each line of the table, by seed."""
        lines: dict[str, dict[int, _Scores]] = {}
        for record in results.records:
            seed = record.about["seed"]
            lines.setdefault(record.label, {})[seed] = self.scores[record.label, seed]
        return lines

    def conclusions(self, results: Results) -> list[str]:
        return [
            f"The sample has {len(self.cells)} cells. differences.csv compares the taus of every "
            "two lines, with a 95 % interval from a bootstrap that draws the same cells for both."
        ]

    def write_more(self, results: Results) -> None:
        lines = self._by_line(results)
        columns: dict[str, list[Any]] = {"cell": list(map(str, self.cells))}
        for column in self.signs:
            columns[column] = [self.truth.value(cell, column) for cell in self.cells]
        for name, seeds in lines.items():
            for seed, one in seeds.items():
                columns[f"{name}, seed {seed}"] = one.scores.tolist()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        formats.write_csv(self.folder / "scores.csv", rows)
        formats.write_csv(self.folder / "differences.csv", _differences(lines))

    def draw(self, results: Results) -> None:
        if not (lines := self._by_line(results)):
            return
        first_seeds = {name: next(iter(seeds.values())) for name, seeds in lines.items()}
        points = {
            k: (correlations.ranks(x.scores), x.sign * x.truth) for k, x in first_seeds.items()
        }
        for path in self.pictures("scatter"):
            visualize.draw_ranking(points, ", ".join(self.signs), path)


def _searches(flags: Any) -> bool:
    """Tell whether a row runs a search, which it does only to train a supernet."""
    return flags.uses_supernet and not getattr(flags, "supernet", None)


def _fingerprint_of_supernet(path: str) -> int:
    from weight_sharing import trained

    return trained.fingerprint(path)


def _differences(lines: dict[str, dict[int, _Scores]]) -> list[Settings]:
    """Compare every two lines' taus, as means over their seeds. The interval is over the cells."""
    taus, resampled = {}, {}
    for name, seeds in lines.items():
        taus[name] = np.mean(
            [correlations.kendall_tau(one.scores, one.truth) for one in seeds.values()]
        )
        resampled[name] = np.mean(
            [correlations.resampled_taus(one.scores, one.truth) for one in seeds.values()], 0
        )
    return [
        {"first": first, "second": second, "difference": float(taus[first] - taus[second])}
        | correlations.interval(resampled[first] - resampled[second])
        for first, second in itertools.combinations(lines, 2)
    ]


def _measured(flags: Any, run: Any, cells: list[Cell]) -> dict[str, list[float]]:
    """Return the cells' fitness, with the supernet of `run` if any, and their parameter counts."""
    device, figures = devices.choose_device(flags.gpu, flags.device), {}
    with devices.running(device):
        data = flags.load_data(device, run.splits(flags) if run else None)
        fitness: Any = train_search.new_search(flags, data, device, folder=None).fitness
        if run:
            fitness.load_state_dict(run.checkpoint)
        if isinstance(fitness, Queries):  # it can score any cell, even one outside the space
            source: Any = fitness.source
            source.scoring = utils.Progress("scoring the sample")
            figures["fitness"] = source.score_cells(cells)
            if flags.uses_supernet and flags.size_weight:
                figures["without size"] = figures["fitness"] - source.frozen.size_bonuses(cells)
        else:
            fitness.scoring = utils.Progress("scoring the sample")
            figures["fitness"] = fitness.score(np.stack(list(map(fitness.space.encode, cells))))
    sizes = cell_search.final_sizes(flags, data)
    figures["params"] = np.array([model.count_params(sizes.network(cell)) for cell in cells])
    return {name: values.tolist() for name, values in figures.items()}
