"""The papers' experiments: searches with several settings, whose cells are looked up or trained."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import nasbench
import utils
import visualize
from experiments import plans, ranking, series
from experiments.plans import Plan
from runtime.members import Member, living
from runtime.presets import Settings
from runtime.resuming import open_run
from runtime.run_files import read_history
from train_final import train
from train_search import SearchFlags, search
from utils import UserError

_COLUMNS = {"cifar100": "cifar100_test", "imagenet16-120": "imagenet16_test"}
_REPEATS = 10  # the trainings of evnas_protocol's best cell, unless --repeats is given
_SAMPLE = 200  # the cells that ranking scores, unless --sample is given


@dataclass
class Template:
    """An experiment before the user's flags are added."""

    rows: dict[str, Settings]  # what is compared
    defaults: Settings = field(default_factory=dict)  # which the user's flags replace
    seeds: Sequence[int] = (18, 19, 20)
    trains: bool = False  # whether each result is trained, unless there is a --table


def _sweep(name: str, *values: float) -> Template:
    return Template({f"{name} {value}": {name: value} for value in values}, trains=True)


_EVNAS, _NEVONAS = {"EvNAS": {"algo": "evnas"}}, {"NEvoNAS": {"algo": "nevonas"}}
PLANS = {
    "nb201": Template(_EVNAS | _NEVONAS, {"space": "nb201"}),
    "evnas_ablations": Template(
        _EVNAS
        | {"Rand": {"algo": "random"}, "ND": {"decode": "none"}}
        | {"NDF": {"decode": "train"}, "NDT": {"decode": "fitness"}}
        | {"Mut": {"no_crossover": True}, "Cross": {"mutate_rate": 0.0}},
        trains=True,
    ),
    "nevonas_ablations": Template(
        _NEVONAS | {f"{name} only": {"objectives": name} for name in ("accuracy", "novelty")},
        {"algo": "nevonas", "space": "nb201"},
    ),
    "sweep_k": _sweep("decode_k", 1, 2, 5),
    "sweep_population": _sweep("pop_size", 20, 30, 50),
    "sweep_mutation": _sweep("mutate_rate", 0.05, 0.1, 0.15),
    "evnas_protocol": Template(_EVNAS, seeds=(18, 19, 20, 21)),
    "nevonas_front": Template(_NEVONAS, seeds=(18,)),
    "custom": Template({}),
    "ranking": Template({"ranking": {}}, seeds=(18,)),
}


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add the rows to a new plan. `rest` has the flags of train_search.py."""
    template = PLANS[plan.name]
    common = template.defaults | SearchFlags.parse(None, rest)
    rows = plans.custom_rows(args.settings) if args.settings else template.rows
    if plan.name == "nb201" and "dataset" not in common and common.get("preset") != "demo":
        names = ("cifar10", *_COLUMNS)
        rows = {f"{row} on {x}": rows[row] | {"dataset": x} for row in rows for x in names}

    def with_table(row: Settings) -> Settings:
        is_column = (common | row).get("fitness") not in (None, "supernet", "proxy", "training")
        return {"table": plan.table} | row if is_column else row

    rows = plans.search_rows(common, {label: with_table(row) for label, row in rows.items()})
    return replace(plan, rows=rows)


class Searches(series.Experiment):
    ROW = SearchFlags

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        self.template = PLANS[plan.name]
        super().__init__(plan, folder, overrides)
        kind: Any = SearchFlags.with_extensions()
        self.flags = {label: kind.resolve(row) for label, row in plan.rows.items()}
        self.best_by_generation: dict[str, list[list[float]]] = {}
        self.table = nasbench.Table(plan.table) if plan.table else None
        if self.table:
            for label, flags in self.flags.items():
                self.table.check(flags.space, self._column(label))
        elif plan.name == "ranking":
            raise UserError("ranking needs the cells' trained accuracies: add --table")
        if plan.name == "ranking" and any(x.preset == "own" for x in self.flags.values()):
            raise UserError("ranking needs a fitness of cells: use --preset fast, and not own")

    def usual_seeds(self, plan: Plan) -> list[int]:
        return list(self.template.seeds)

    def measure(self) -> None:
        special = {
            "evnas_protocol": self.evnas_protocol,
            "nevonas_front": self.nevonas_front,
            "ranking": self.ranking,
        }
        special.get(self.plan.name, self.sweep)()

    def sweep(self) -> None:
        """Run every row with every seed, and look up or train each result."""
        trains = self.plan.training is not None or (self.template.trains and not self.table)
        for seed, label in itertools.product(self.plan.seeds, self.plan.rows):
            result, folder = self._search(label, seed), self.run_folder(label, seed)
            cell, figures = result["genotype"], {"fitness": result["fitness"]}
            if self.table:
                figures |= self.table.accuracies(cell)
            if trains:
                figures |= self._train(label, result, folder / "trained", seed)
            self.record(label, seed, cell, figures | self._minutes(label, seed))

    def evnas_protocol(self) -> None:
        """As in the paper, the trained networks' test accuracy chooses among the searches."""
        (label,) = self.plan.rows
        results = {seed: self._search(label, seed) for seed in self.plan.seeds}
        for seed, result in results.items():
            figures = self._train(label, result, self.run_folder(label, seed) / "trained", seed)
            figures |= self._minutes(label, seed)
            self.record(f"search {seed}", seed, result["genotype"], figures)
        best = max(self.results.runs, key=lambda run: run["trained top1"])
        earlier = (utils.read_json(path)["arch"] for path in self.folder.glob("best/*/config.json"))
        # An added seed may have found a better cell than the one whose trainings are in best/.
        name = "best" if {*earlier} <= {best["cell"]} else f"best-of-seed{best['seed']}"
        first_new = max(self.plan.seeds) + 1
        for seed in range(first_new, first_new + (self.plan.repeats or _REPEATS)):
            folder = self.folder / name / f"seed{seed}"
            figures = self._train(label, results[best["seed"]], folder, seed)
            self.record(f"{best['label']}, trained again", seed, best["cell"], figures)

    def nevonas_front(self) -> None:
        """Train every member of each search's front."""
        (label,) = self.plan.rows
        for seed in self.plan.seeds:
            for n, member in enumerate(self._search(label, seed)["front"], 1):
                cell, folder = member["genotype"], self.run_folder(label, seed) / f"member{n}"
                figures = {"fitness": member["fitness"]} | self._train(label, member, folder, seed)
                figures |= self._minutes(label, seed)
                self.record(f"search {seed}, member {n}", seed, cell, figures)

    def ranking(self) -> None:
        """Measure how well each row's fitness ranks a random sample of the table's cells."""
        assert self.table
        cells = self.table.cells()
        drawn = np.random.default_rng(0).permutation(len(cells))[: self.plan.sample or _SAMPLE]
        cells = [cells[n] for n in drawn]
        for seed, label in itertools.product(self.plan.seeds, self.plan.rows):
            truth = np.array([self.table.accuracy(cell, self._column(label)) for cell in cells])
            settings = plans.usable(self.settings(label, seed) | {"race": False})
            flags, run = SearchFlags.resolve(settings), None
            if flags.uses_supernet:  # which is scored as a search leaves it
                self.once(search, folder := self.run_folder(label, seed), settings)
                run = open_run(folder)
                flags.batch_size = run.config["batch_size"]
            taus = ranking.compare(*ranking.fitness_and_size(flags, run, cells), truth)
            row = "" if label == "ranking" else f"{label}: "
            for name, values in taus.items():
                figures = dict(zip(("tau", "95 % from", "to"), values, strict=True))
                self.record(f"{row}{name}, {len(cells)} cells", seed, "", figures)

    def _column(self, label: str) -> str:
        return self.plan.column or _COLUMNS.get(self.flags[label].dataset, "cifar10_test")

    def _search(self, label: str, seed: int) -> Settings:
        folder = self.run_folder(label, seed)
        result = self.once(search, folder, plans.usable(self.settings(label, seed)))
        # After each generation, the cell that the search would return. The last is the result.
        picks: list[Member] = []
        for line in read_history(folder)[:-1]:
            members = list(map(Member.read, line["population"]))
            if not self.flags[label].uses_supernet:  # whose earlier scores do not compare
                members += picks[-1:]
            picks.append(max(living(members) or members, key=lambda member: member["fitness"]))
        picks.append(Member.read(result))
        curve = [member["fitness"] for member in picks]
        if self.table:
            curve = [self.table.accuracy(x.genotype, self._column(label)) for x in picks]
        self.best_by_generation.setdefault(label, []).append(curve)
        return result

    def _minutes(self, label: str, seed: int) -> dict[str, float]:
        history = read_history(self.run_folder(label, seed))
        seconds = sum(line["train_seconds"] + line["fitness_seconds"] for line in history)
        return {"search (min)": seconds / 60}

    def _train(self, label: str, member: Settings, folder: Path, seed: int) -> dict[str, float]:
        """Train a search's member, and test it on the images that the row's searches held out."""
        flags, searched = self.flags[label], self.run_folder(label, self.plan.seeds[0])
        settings = {"device": flags.device, "image_size": flags.image_size, "splits_of": searched}
        if flags.preset == "demo":
            settings["max_images"] = flags.max_images
        settings |= flags.for_training() | member.get("training", {}) | (self.plan.training or {})
        settings |= self.overrides | {"arch": member["genotype"], "seed": seed}
        result = self.once(train, folder, settings)
        return {"trained top1": result["top1"], "params (M)": result["params"] / 1e6}

    def curves(self) -> Settings:
        return {"best_by_generation": self.best_by_generation}

    def draw(self) -> None:
        if self.best_by_generation:
            y_label = "trained accuracy of the fittest (%)" if self.table else "best fitness"
            path = self.folder / "comparison.png"
            visualize.draw_comparison(self.best_by_generation, y_label, path)
