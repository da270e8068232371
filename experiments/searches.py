"""The papers' experiments: searches with several settings, whose cells are looked up or trained."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nasbench
import utils
from experiments import ranking, series
from runtime.flags import Settings
from runtime.resuming import open_run
from runtime.run_folder import read_history
from runtime.searches import Member, living
from train_final import train
from train_search import SearchFlags, search
from utils import UserError

_COLUMNS = {"cifar100": "cifar100_test", "imagenet16-120": "imagenet16_test"}


@dataclass
class _Plan:
    rows: dict[str, Settings]  # what is compared
    defaults: Settings = field(default_factory=dict)  # which the user's flags replace
    seeds: Sequence[int] = (18, 19, 20)
    trains: bool = False  # whether each result is trained, unless there is a table


def _sweep(name: str, *values: float) -> _Plan:
    return _Plan({f"{name} {value}": {name: value} for value in values}, trains=True)


_EVNAS, _NEVONAS = {"EvNAS": {"algo": "evnas"}}, {"NEvoNAS": {"algo": "nevonas"}}
PLANS = {
    "nb201": _Plan(_EVNAS | _NEVONAS, {"space": "nb201"}),
    "evnas_ablations": _Plan(
        _EVNAS
        | {"Rand": {"algo": "random"}, "ND": {"decode": "none"}}
        | {"NDF": {"decode": "train"}, "NDT": {"decode": "fitness"}}
        | {"Mut": {"no_crossover": True}, "Cross": {"mutate_rate": 0.0}},
        trains=True,
    ),
    "nevonas_ablations": _Plan(
        _NEVONAS | {f"{name} only": {"objectives": name} for name in ("accuracy", "novelty")},
        {"algo": "nevonas", "space": "nb201"},
    ),
    "sweep_k": _sweep("decode_k", 1, 2, 5),
    "sweep_population": _sweep("pop_size", 20, 30, 50),
    "sweep_mutation": _sweep("mutate_rate", 0.05, 0.1, 0.15),
    "evnas_protocol": _Plan(_EVNAS, seeds=(18, 19, 20, 21)),
    "nevonas_front": _Plan(_NEVONAS, seeds=(18,)),
    "custom": _Plan({}),
    "ranking": _Plan({"ranking": {}}, seeds=(18,)),
    "compare": _Plan({}),
    "benchmark": _Plan({}),
}


class Searches(series.Experiment):
    ROW = SearchFlags

    def __init__(self, args: Any, rest: list[str], folder: Path, device: Settings) -> None:
        super().__init__(args, folder, device, PLANS[args.name].seeds)
        self.plan = PLANS[args.name]
        given = SearchFlags.parse(None, rest)
        common = self.plan.defaults | given
        rows = series.custom_rows(args.settings) if args.settings else self.plan.rows
        if args.name == "nb201" and "dataset" not in common and common.get("preset") != "demo":
            names = ("cifar10", *_COLUMNS)
            rows = {f"{row} on {x}": rows[row] | {"dataset": x} for row in rows for x in names}
        self.rows = {label: common | row for label, row in rows.items()}
        for row in self.rows.values():
            if row.get("fitness") not in (None, "supernet", "proxy"):
                row.setdefault("table", args.table)
        self.flags = {label: SearchFlags.resolve(row) for label, row in self.rows.items()}
        self.table = nasbench.Table(args.table) if args.table else None
        if self.table:
            for label, flags in self.flags.items():
                self.table.check(flags.space, self._column(label))
        elif args.name == "ranking":
            raise UserError("ranking needs the cells' trained accuracies: add --table")
        if args.name == "ranking" and any(x.chooses_network for x in self.flags.values()):
            raise UserError("ranking needs a fitness of cells: use --preset fast, and not own")

    def _column(self, label: str) -> str:
        return self.args.column or _COLUMNS.get(self.flags[label].dataset, "cifar10_test")

    def _search(self, label: str, seed: int) -> Settings:
        folder = self.path(label, seed)
        result = self.once(search, folder, self.settings(label, seed))
        # The pick so far, among cells that could be returned. The last is the one that was.
        picks: list[Member] = []
        for line in read_history(folder)[:-1]:
            members = list(map(Member.read, line["population"]))
            if self.flags[label].chosen_fitness != "supernet":  # whose scores do not compare
                members += picks[-1:]
            picks.append(max(living(members) or members, key=lambda member: member["fitness"]))
        picks.append(Member.read(result))
        curve = [member["fitness"] for member in picks]
        if self.table:
            curve = [self.table.accuracy(x.genotype, self._column(label)) for x in picks]
        self.curves.setdefault(label, []).append(curve)
        return result

    def _minutes(self, label: str, seed: int) -> dict[str, float]:
        history = read_history(self.path(label, seed))
        seconds = sum(line["train_seconds"] + line["fitness_seconds"] for line in history)
        return {"search (min)": seconds / 60}

    def _train(self, label: str, found: Settings, folder: Path, seed: int) -> dict[str, float]:
        """It is tested on the images that the row's searches have held out."""
        flags, searched = self.flags[label], self.path(label, self.seeds[0])
        settings = {"device": flags.device, "image_size": flags.image_size} | flags.for_training()
        if flags.preset == "demo":
            settings = {"max_images": flags.max_images} | settings
        settings |= {"splits_of": searched} | found.get("training", {}) | self.training
        result = self.once(train, folder, settings | {"arch": found["genotype"], "seed": seed})
        return {"trained top1": result["top1"], "params (M)": result["params"] / 1e6}

    def measure(self) -> None:
        special = {
            "evnas_protocol": self.evnas_protocol,
            "nevonas_front": self.nevonas_front,
            "ranking": self.ranking,
        }
        special.get(self.args.name, self.sweep)()

    def sweep(self) -> None:
        for seed in self.seeds:
            for label in self.rows:
                result, folder = self._search(label, seed), self.path(label, seed)
                cell, figures = result["genotype"], {"fitness": result["fitness"]}
                if self.table:
                    figures |= self.table.accuracies(cell)
                if self.args.train is not None or (self.plan.trains and not self.table):
                    figures |= self._train(label, result, folder / "trained", seed)
                self.record(label, seed, cell, figures | self._minutes(label, seed))

    def evnas_protocol(self) -> None:
        """As in the paper, the trained networks' test accuracy chooses among the searches."""
        (label,) = self.rows
        found = {seed: self._search(label, seed) for seed in self.seeds}
        for seed, result in found.items():
            figures = self._train(label, result, self.path(label, seed) / "trained", seed)
            figures |= self._minutes(label, seed)
            self.record(f"search {seed}", seed, result["genotype"], figures)
        best = max(self.runs, key=lambda run: run["trained top1"])
        earlier = (utils.read_json(path)["arch"] for path in self.folder.glob("best/*/config.json"))
        # An added seed may have found a better cell than the one whose trainings are in best/.
        name = "best" if {*earlier} <= {best["cell"]} else f"best-of-seed{best['seed']}"
        first_new = max(self.seeds) + 1
        for seed in range(first_new, first_new + (self.args.repeats or 10)):
            folder = self.folder / name / f"seed{seed}"
            figures = self._train(label, found[best["seed"]], folder, seed)
            self.record(f"{best['label']}, trained again", seed, best["cell"], figures)

    def nevonas_front(self) -> None:
        (label,) = self.rows
        for seed in self.seeds:
            for n, member in enumerate(self._search(label, seed)["front"], 1):
                cell, folder = member["genotype"], self.path(label, seed) / f"member{n}"
                figures = {"fitness": member["fitness"]} | self._train(label, member, folder, seed)
                figures |= self._minutes(label, seed)
                self.record(f"search {seed}, member {n}", seed, cell, figures)

    def ranking(self) -> None:
        assert self.table
        cells = self.table.cells()
        drawn = np.random.default_rng(0).permutation(len(cells))[: self.args.sample]
        cells = [cells[n] for n in drawn]
        for seed, label in itertools.product(self.seeds, self.rows):
            truth = np.array([self.table.accuracy(cell, self._column(label)) for cell in cells])
            settings = self.settings(label, seed) | {"race": False} | self.device
            folder, run = self.path(label, seed), None
            flags = SearchFlags.resolve(settings)
            if flags.fitness == "supernet":  # it is the fitness as a search leaves it
                self.once(search, folder, settings)
                run = open_run(folder)
                flags.batch_size = run.config["batch_size"]
            taus = ranking.compare(*ranking.fitness_and_size(flags, run, cells), truth)
            row = f"{label}: " if self.args.settings else ""
            for name, values in taus.items():
                figures = dict(zip(("tau", "95 % from", "to"), values, strict=True))
                self.record(f"{row}{name}, {len(cells)} cells", seed, "", figures)
