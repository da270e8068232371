"""`experiment.py ranking`: how well a fitness ranks cells, against their trained accuracies."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import model
import train_search
import utils
from experiments import plans, searches
from experiments.plans import Plan
from experiments.results import Record
from genotypes import Cell
from runtime import devices, run_files
from runtime.presets import Settings
from runtime.resuming import open_run
from search_extras import cell_search
from search_extras.queries import Queries
from train_search import SearchFlags
from utils import UserError

_SAMPLE = 200  # the cells that are scored, unless --sample is given
_OF_EVOLUTION = """algo generations pop_size objectives tsize mutate_rate no_crossover knn
    start_from stale_survivors count_parents_twice max_queries max_params max_madds""".split()


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add the rows to a new plan. `rest` has the flags of train_search.py."""
    if not plan.table:
        raise UserError("ranking needs the cells' trained accuracies: add --table")
    rows = plans.custom_rows(args.settings) if args.settings else searches.PLANS["ranking"].rows
    return replace(
        plan, rows=plans.search_rows(plan, {}, SearchFlags.parse(None, rest), rows, _unused)
    )


def _unused(flags: Any) -> dict[str, str]:
    if flags.preset == "own" or getattr(flags, "finalists", 0):
        raise UserError("ranking needs a fitness of cells, without --preset own or --finalists")
    reason = "ranking runs a search only to train a supernet"
    return flags.unused() | ({} if flags.uses_supernet else dict.fromkeys(_OF_EVOLUTION, reason))


class Ranking(searches.Searches):
    """Measures how well each row's fitness ranks one random sample of the table's cells."""

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        super().__init__(plan, folder, overrides)
        assert self.table
        self.truth = self.table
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
        column = self.column(label)
        truth = self.signs[column] * np.array([self.truth.value(x, column) for x in self.cells])
        scores = self._scores(label, seed)
        taus = compare(np.array(scores["fitness"]), np.array(scores["params"]), truth)
        row = "" if label == "ranking" else f"{label}: "
        return [
            Record(
                f"{row}{name}, {len(self.cells)} cells",
                {"seed": seed, "cell": ""},
                dict(zip(("tau", "95 % from", "to"), values, strict=True)),
            )
            for name, values in taus.items()
        ]

    def _scores(self, label: str, seed: int) -> Settings:
        """Return the sample's fitness and sizes. ranking.json keeps them for a resumed run."""
        folder = self.run_folder(label, seed)
        flags: Any = SearchFlags.resolve(plans.usable(SearchFlags, self.settings(label, seed)))
        columns = getattr(flags, "searched_columns", [])
        sample = {
            "cells": [*map(str, self.cells)],
            "table": [*map(self.truth.fingerprint, columns)],
        }
        path, run = folder / "ranking.json", None
        if path.exists() and (stored := utils.read_json(path))["sample"] == sample:
            return stored
        if flags.uses_supernet:  # which is scored as a search leaves it
            self.search(label, seed)
            run = open_run(folder)
            flags.batch_size = run.config["batch_size"]
        with self.claimed(folder):
            fitness, params = fitness_and_size(flags, run, self.cells)
            scores = {"sample": sample, "fitness": fitness.tolist(), "params": params.tolist()}
            return run_files.write_json(path, scores)


def kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Return Kendall's tau-b, which allows for ties. It is 0 if either array is constant."""
    pairs = [np.sign(x[:, None] - x) for x in (a, b)]
    untied = np.count_nonzero(pairs[0]) * np.count_nonzero(pairs[1])
    return float((pairs[0] * pairs[1]).sum() / np.sqrt(untied)) if untied else 0.0


def compare(fitness: np.ndarray, params: np.ndarray, truth: np.ndarray) -> dict[str, list[float]]:
    """Return [tau, low, high] for the fitness, the parameter count and their difference.

    The 95 % intervals come from a bootstrap, which resamples the same cells for both scores.
    """

    def taus(cells: np.ndarray) -> list[float]:
        first, second = (kendall_tau(x[cells], truth[cells]) for x in (fitness, params))
        return [first, second, first - second]

    resamples = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    low, high = np.percentile([taus(cells) for cells in resamples], [2.5, 97.5], axis=0)
    rows = np.stack([taus(np.arange(len(truth))), low, high], 1).tolist()
    return dict(zip(("fitness", "parameter count", "difference"), rows, strict=True))


def fitness_and_size(flags: Any, run: Any, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells' fitness, with the supernet of `run` if any, and their parameter counts."""
    device = devices.choose_device(flags.gpu, flags.device)
    with devices.running(device):
        data = flags.load_data(device, run.splits(flags) if run else None)
        fitness = train_search.new_search(flags, data, device, folder=None).fitness
        if run:
            fitness.load_state_dict(run.checkpoint)
        if isinstance(fitness, Queries):  # it can score any cell, even one outside the space
            fitness.source.scoring = utils.Progress("scoring the sample")
            scores = fitness.source.score_cells(cells)
        else:
            fitness.scoring = utils.Progress("scoring the sample")
            scores = fitness.score(np.stack(list(map(fitness.space.encode, cells))))
    sizes = cell_search.final_sizes(flags, data)
    return scores, np.array([model.count_params(sizes.network(cell)) for cell in cells])
