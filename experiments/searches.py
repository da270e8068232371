"""The papers' experiments: searches with several settings, whose cells are looked up or trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import nasbench
import train_search
import utils
import visualize
from experiments import plans, preflight, series
from experiments.plans import Plan
from experiments.results import Record, Results
from runtime.members import Member, living
from runtime.presets import Settings
from runtime.run_files import read_history
from train_final import TrainFlags, train
from train_search import SearchFlags, search

_COLUMNS = {"cifar100": "cifar100_test", "imagenet16-120": "imagenet16_test"}
_REPEATS = 10  # the trainings of evnas_protocol's best cell, unless --repeats is given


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
        {
            "EvNAS": {"algo": "evnas"},
            "Rand": {"algo": "random"},
            "ND": {"algo": "evnas", "decode": "none"},
            "NDF": {"algo": "evnas", "decode": "train"},
            "NDT": {"algo": "evnas", "decode": "fitness"},
            "Mut": {"algo": "evnas", "no_crossover": True},
            "Cross": {"algo": "evnas", "mutate_rate": 0.0},
        },
        trains=True,
    ),
    "nevonas_ablations": Template(
        {
            "NEvoNAS": {"algo": "nevonas"},
            "accuracy only": {"algo": "nevonas", "objectives": "accuracy"},
            "novelty only": {"algo": "nevonas", "objectives": "novelty"},
        },
        {"space": "nb201"},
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
    template, given = PLANS[plan.name], SearchFlags.parse(None, rest)
    rows = plans.custom_rows(args.settings or [], args.python_rows) or template.rows
    if plan.name == "nb201" and "dataset" not in given and given.get("preset") != "demo":
        names = ("cifar10", *_COLUMNS)
        rows = {f"{row} on {x}": rows[row] | {"dataset": x} for row in rows for x in names}
    return replace(plan, rows=plans.search_rows(plan, template.defaults, given, rows))


class Searches(series.Experiment):
    """Runs every row with every seed, and looks up or trains each result."""

    ROW = SearchFlags

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        self.template = PLANS[plan.name]
        super().__init__(plan, folder, overrides)
        kind: Any = SearchFlags.with_extensions()
        self.flags = {label: kind.resolve(plan.row(label)) for label in plan.rows}
        self.table = nasbench.Table(plan.table) if plan.table else None
        for label, objects in plan.code.items():
            if plans.SUPERNET_CLASS in objects and not self.flags[label].uses_supernet:
                raise utils.UserError(f"the row {label} has a Supernet, but another --fitness")
        if self.table:
            for label, flags in self.flags.items():
                self.table.check(flags.space, self.column(label))

    def usual_seeds(self, plan: Plan) -> list[int]:
        return list(self.template.seeds)

    def column(self, label: str) -> str:
        return self.plan.column or _COLUMNS.get(self.flags[label].dataset, "cifar10_test")

    @property
    def trains(self) -> bool:
        return self.plan.training is not None or (self.template.trains and not self.table)

    def check_rows(self) -> None:
        for label, flags in self.flags.items():
            if self.table:
                self.table.check_complete(flags.search_space, self.column(label))
            if self.trains and flags.preset != "own":  # whose networks are not known yet
                cell = flags.search_space.derive(np.ones(flags.search_space.gene_shape))
                settings = self._training(label, {"genotype": str(cell)}, 0)
                preflight.check_training(settings, self.plan.training or {})
        self.check_searches()

    def check_searches(self) -> None:
        waiting = [label for label in self.plan.rows if not self.begun_in(label)]
        if len(self.plan.rows) > 1:  # the only row shows its faults at once
            preflight.check_searches([self.settings(label, 0) for label in waiting])

    def do(self, label: str, seed: int) -> list[Record]:
        result = self.search(label, seed)
        figures = {"fitness": result["fitness"]}
        if self.table:
            figures |= self.table.row(result["genotype"])
        if self.trains:
            figures |= self.train(label, result, self.run_folder(label, seed) / "trained", seed)
        return [self.record(label, label, seed, result, figures)]

    def search(self, label: str, seed: int) -> Settings:
        settings = plans.usable(SearchFlags, self.settings(label, seed))
        with self.with_own_supernet(label):
            return self.once(search, self.run_folder(label, seed), settings)

    @contextmanager
    def with_own_supernet(self, label: str) -> Iterator[None]:
        """Put a row's subclass in the place of train_search.Supernet, for this block."""
        usual, namespace = train_search.Supernet, vars(train_search)
        namespace["Supernet"] = self.plan.code.get(label, {}).get(plans.SUPERNET_CLASS, usual)
        try:
            yield
        finally:
            namespace["Supernet"] = usual

    def record(
        self, label: str, row: str, seed: int, member: Settings, figures: dict[str, float]
    ) -> Record:
        """Return a line of the table for a member that the search of this row and seed found."""
        history = read_history(self.run_folder(row, seed))
        seconds = sum(line["train_seconds"] + line["fitness_seconds"] for line in history)
        about, minutes = {"seed": seed, "cell": member["genotype"]}, {"search (min)": seconds / 60}
        return Record(label, about, figures | minutes, self._curve(row, history, member), row)

    def _curve(self, label: str, history: list[Settings], result: Settings) -> list[float]:
        """Return, for each generation, a figure of the cell that the search would have returned."""
        picks: list[Member] = []
        for line in (line for line in history[:-1] if line["population"]):
            members = list(map(Member.read, line["population"]))
            if self.flags[label].scores_are_fixed:  # or earlier scores would not compare
                members += picks[-1:]
            picks.append(max(living(members) or members, key=lambda member: member["fitness"]))
        picks.append(Member.read(result))
        if self.table:
            return [self.table.value(member.genotype, self.column(label)) for member in picks]
        return [member["fitness"] for member in picks]

    def train(self, label: str, member: Settings, folder: Path, seed: int) -> dict[str, float]:
        """Train a search's member, and test it on the images that the row's searches held out."""
        searched = [x.parent for x in sorted(self.row_folder(label).glob("seed*/result.json"))]
        settings = {"splits_of": searched[0]} | self._training(label, member, seed)
        result = self.once(train, folder, plans.usable(TrainFlags, settings))
        return {"trained top1": result["top1"], "params (M)": result["params"] / 1e6}

    def _training(self, label: str, member: Settings, seed: int) -> Settings:
        flags = self.flags[label]
        settings = {"device": flags.device, "image_size": flags.image_size}
        if flags.preset == "demo":
            settings["max_images"] = flags.max_images
        settings |= flags.for_training() | member.get("training", {}) | (self.plan.training or {})
        return settings | self.overrides | {"arch": member["genotype"], "seed": seed}

    def draw(self, results: Results) -> None:
        if results.curves:
            columns = ", ".join(dict.fromkeys(map(self.column, self.plan.rows)))
            y_label = f"{columns} of the fittest" if self.table else "best fitness"
            for path in self.pictures("comparison"):
                visualize.draw_comparison(results.curves, y_label, path)


class EvnasProtocol(Searches):
    """As in the paper, the trained networks' test accuracy chooses among the searches."""

    trains = True

    def jobs(self, seeds: list[int]) -> list[tuple[Any, ...]]:
        return super().jobs(seeds) + self._jobs_of_the_best()

    def _jobs_of_the_best(self) -> list[tuple[Any, ...]]:
        """These depend on all tasks' searches, so they fall to the task that finishes last."""
        return [(tuple(self.plan.seeds), n) for n in range(self.plan.repeats or _REPEATS)]

    def measure(self) -> None:
        self.work_on(super().jobs(self.own_seeds))
        self.work_on(self._jobs_of_the_best())

    def do(self, label: Any, seed: int) -> list[Record]:
        if label not in self.plan.rows:
            return [self._train_the_best(label, repeat=seed)]
        result = self.search(label, seed)
        figures = self.train(label, result, self.run_folder(label, seed) / "trained", seed)
        return [self.record(f"search {seed}", label, seed, result, figures)]

    def _train_the_best(self, seeds: tuple[int, ...], repeat: int) -> Record:
        (label,) = self.plan.rows
        is_trained = (self.run_folder(label, x) / "trained/result.json" for x in self.plan.seeds)
        if seeds != tuple(self.plan.seeds) or not all(map(Path.exists, is_trained)):
            raise series.Unfinished
        searches = [record for seed in seeds for record in self.do(label, seed)]
        best = max(searches, key=lambda record: record.figures["trained top1"])
        best_seed, cell = best.about["seed"], best.about["cell"]
        earlier = (utils.read_json(path)["arch"] for path in self.folder.glob("best/*/config.json"))
        # An added seed may have found a better cell than the one whose trainings are in best/.
        name = "best" if {*earlier} <= {cell} else f"best-of-seed{best_seed}"
        seed = max(seeds) + 1 + repeat
        folder = self.folder / name / f"seed{seed}"
        figures = self.train(label, self.search(label, best_seed), folder, seed)
        return Record(f"{best.label}, trained again", {"seed": seed, "cell": cell}, figures)


class NevonasFront(Searches):
    """Trains every member of each search's front."""

    trains = True

    def do(self, label: str, seed: int) -> list[Record]:
        records = []
        for n, member in enumerate(self.search(label, seed)["front"], 1):
            folder = self.run_folder(label, seed) / f"member{n}"
            figures = {"fitness": member["fitness"]} | self.train(label, member, folder, seed)
            record = self.record(f"search {seed}, member {n}", label, seed, member, figures)
            records.append(record if n == 1 else record._replace(curve=None))
        return records
