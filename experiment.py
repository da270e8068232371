"""Repeat searches over seeds and settings, and tabulate mean ± deviation.

    python experiment.py nb201 --table nas_bench_201.csv           one of the papers', by name
    python experiment.py sweep_k --preset demo --seeds 0 1         the same at a reduced size
    python experiment.py custom --settings "--knn 3" "--knn 9" --algo nevonas
    python experiment.py ranking --space nb201 --preset fast --table nas_bench_201.csv

Any flag of train_search.py applies to every search. The same command again, or --resume DIR
alone, carries on where it was stopped.
"""

import contextlib
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nasbench
import ranking
import utils
import visualize
from flags import Parser
from search_flags import SearchFlags
from train_final import train
from train_search import search
from trainer import TrainFlags
from utils import UserError

Settings = dict[str, Any]
Rows = dict[str, list[dict[str, float]]]  # for each label, each run's figures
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
_PLANS = {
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
}


def _parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("name", nargs="?", choices=_PLANS)
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="(default: the paper's number, from 18)"
    )
    parser.add_argument("--settings", nargs="+", help="custom's rows: each is flags, in quotes")
    parser.add_argument("--train", help="train each result, with these flags of train_final.py")
    parser.add_argument(
        "--repeats", type=int, default=10, help="of evnas_protocol's best (default: 10)"
    )
    parser.add_argument("--table", help="look the results up here: see nasbench.py")
    parser.add_argument(
        "--column", help="the table's, for curves and ranking (default: a test one)"
    )
    parser.add_argument("--sample", type=int, default=200, help="cells to rank (default: 200)")
    parser.add_argument("--save", help="the experiment's folder (default: runs/NAME)")
    parser.add_argument("--resume", help="continue the experiment in this folder")
    return parser


def _once(run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
    """A run's result: read if it finished, resumed if it began, and else run."""
    if (folder / "result.json").exists():
        return utils.read_json(folder / "result.json")
    utils.say(f"\n== {folder}")
    return run(
        **settings, **{"resume" if (folder / "config.json").exists() else "save": str(folder)}
    )


class _Experiment:
    def __init__(self, argv: Sequence[str], folder: Path | None = None) -> None:
        """Everything is checked here, before the first run."""
        args, rest = _parser().parse_known_args(argv)
        if not args.name or (args.name == "custom") != bool(args.settings):
            raise UserError(f"name one of {', '.join(_PLANS)}; --settings goes with custom")
        self.args, self.plan = args, _PLANS[args.name]
        self.folder = folder or Path(args.save or f"runs/{args.name}")
        self.seeds = list(dict.fromkeys(args.seeds or self.plan.seeds))
        common = self.plan.defaults | SearchFlags.parse(None, rest)
        if "seed" in common or min(*self.seeds, args.repeats - 1, args.sample - 2) < 0:
            raise UserError(
                "use --seeds of 0 or more, --repeats of 1 or more, --sample of 2 or more"
            )
        rows = self.plan.rows or {
            text.strip() or "defaults": SearchFlags.parse(None, shlex.split(text))
            for text in args.settings
        }
        if args.name == "nb201" and "dataset" not in common and common.get("preset") != "demo":
            names = ("cifar10", *_COLUMNS)
            rows = {
                f"{row} on {name}": rows[row] | {"dataset": name} for row in rows for name in names
            }
        self.rows = {label: common | row for label, row in rows.items()}
        self.flags = {label: SearchFlags.resolve(row) for label, row in self.rows.items()}
        self.training = TrainFlags.parse(None, shlex.split(args.train or ""))
        TrainFlags.resolve(self.training)
        self.table = nasbench.Table(args.table) if args.table else None
        if self.table:
            for label, flags in self.flags.items():
                self.table.check(flags.space, self._column(label))
        elif args.name == "ranking":
            raise UserError("ranking needs the cells' trained accuracies: add --table")
        self.curves: dict[str, list[list[float]]] = {}

    def _column(self, label: str) -> str:
        return self.args.column or _COLUMNS.get(self.flags[label].dataset, "cifar10_test")

    def _path(self, label: str, seed: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.rows).index(label) + 1}-{name}" / f"seed{seed}"

    def _search(self, label: str, seed: int) -> Settings:
        folder = self._path(label, seed)
        result = _once(search, folder, self.rows[label] | {"seed": seed})
        curve = []
        for line in utils.read_history(folder):
            best = max(line["population"], key=lambda member: member["fitness"])
            curve.append(
                self.table.accuracy(best["genotype"], self._column(label))
                if self.table
                else best["fitness"]
            )
        self.curves.setdefault(label, []).append(curve)
        return result

    def _train(self, label: str, cell: str, folder: Path, seed: int) -> dict[str, float]:
        shared = ("dataset", "data", "gpu", "device", "no_flip")
        settings = {name: getattr(self.flags[label], name) for name in shared} | self.training
        result = _once(train, folder, settings | {"arch": cell, "seed": seed})
        return {"trained top1": result["top1"], "params (M)": result["params"] / 1e6}

    def compare(self) -> Rows:
        rows: Rows = {label: [] for label in self.rows}
        for seed in self.seeds:
            for label, runs in rows.items():
                result, folder = self._search(label, seed), self._path(label, seed)
                runs.append({"fitness": result["fitness"]})
                if self.table:
                    runs[-1] |= self.table.accuracies(result["genotype"])
                if self.args.train is not None or (self.plan.trains and not self.table):
                    runs[-1] |= self._train(label, result["genotype"], folder / "trained", seed)
        return rows

    def evnas_protocol(self) -> Rows:
        """As in the paper, the trained networks' test accuracy chooses among the searches."""
        (label,), rows, cells = self.rows, {}, {}
        for seed in self.seeds:
            name, folder = f"search {seed}", self._path(label, seed) / "trained"
            cells[name] = self._search(label, seed)["genotype"]
            rows[name] = [self._train(label, cells[name], folder, seed)]
        best = max(rows, key=lambda name: rows[name][0]["trained top1"])
        seeds = range(max(self.seeds) + 1, max(self.seeds) + 1 + self.args.repeats)  # all new
        runs = [
            self._train(label, cells[best], self.folder / "best" / f"seed{n}", n) for n in seeds
        ]
        return rows | {f"{best}, trained again": runs}

    def nevonas_front(self) -> Rows:
        (label,), rows = self.rows, {}
        for seed in self.seeds:
            for n, member in enumerate(self._search(label, seed)["front"], 1):
                trained = self._train(
                    label, member["genotype"], self._path(label, seed) / f"member{n}", seed
                )
                rows[f"search {seed}, member {n}"] = [{"fitness": member["fitness"]} | trained]
        return rows

    def ranking(self) -> Rows:
        assert self.table
        rows: Rows = {}
        (label,), cells = self.rows, self.table.cells()
        drawn = np.random.default_rng(0).permutation(len(cells))[: self.args.sample]
        cells = [cells[n] for n in drawn]
        truth = np.array([self.table.accuracy(cell, self._column(label)) for cell in cells])
        for seed in self.seeds:
            settings = self.rows[label] | {"seed": seed, "race": False}
            folder = self._path(label, seed)
            flags, state = SearchFlags.resolve(settings), None
            if flags.fitness == "supernet":  # it is the fitness as a search leaves it
                _once(search, folder, settings)
                state = utils.load_tensors(folder / "checkpoint.pt")
            for name, taus in ranking.compare(*ranking.measure(flags, state, cells), truth).items():
                figures = dict(zip(("tau", "95 % from", "to"), taus, strict=True))
                rows.setdefault(f"{name}, {len(cells)} cells", []).append(figures)
        return rows

    def run(self, argv: Sequence[str]) -> None:
        plan = {"name": self.args.name, "rows": self.rows, "training": self.training}
        config = self.folder / "experiment.json"
        before = utils.read_json(config)["plan"] if config.exists() else plan
        if _without_devices(before) != _without_devices(plan):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")
        utils.write_json(
            config, {"plan": plan, "arguments": list(argv), "directory": str(Path.cwd())}
        )
        special = self.args.name in ("evnas_protocol", "nevonas_front", "ranking")
        try:
            rows = getattr(self, self.args.name)() if special else self.compare()
        except BaseException as error:
            error.__notes__ = [
                f"To continue: {utils.command('experiment', '--resume', self.folder)}"
            ]
            raise
        utils.write_json(
            self.folder / "results.json", {"rows": rows, "best_by_generation": self.curves}
        )
        utils.write_atomically(self.folder / "table.md", _tabulate(rows).encode())
        if self.curves and visualize.available():
            measure = "trained accuracy of the fittest (%)" if self.table else "best fitness"
            visualize.draw_comparison(self.curves, measure, self.folder / "comparison.png")
        utils.say(f"\n{_tabulate(rows)}\nsaved in {self.folder}")


def _without_devices(value: Any) -> Any:
    """A plan without the settings that a continued run may change."""
    if not isinstance(value, dict):
        return value
    return {key: _without_devices(x) for key, x in value.items() if key not in SearchFlags.free()}


def _tabulate(rows: Rows) -> str:
    """As Markdown. The deviation is the sample's, with n - 1."""
    columns = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))

    def entry(values: list[float]) -> str:
        deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{deviation}" if values else ""

    def text(name: str) -> str:
        return re.sub(r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(name.split()))

    lines = [["", "runs", *map(text, columns)], ["---"] * (2 + len(columns))]
    for label, runs in rows.items():
        entries = [entry([run[name] for run in runs if name in run]) for name in columns]
        lines.append([text(label), str(len(runs)), *entries])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        # argparse would take a quoted lone flag, such as "--race", for one of its own.
        argv = list(sys.argv[1:] if argv is None else argv)
        argv = [
            f" {x}" if n and argv[n - 1] in ("--train", "--settings") and x[:1] == "-" else x
            for n, x in enumerate(argv)
        ]
        if not (resume := _parser().parse_known_args(argv)[0].resume):
            return _Experiment(argv).run(argv)
        folder = Path(resume).resolve()
        if not (folder / "experiment.json").is_file():
            raise UserError(f"--resume {resume} holds no experiment")
        before = utils.read_json(folder / "experiment.json")
        argv = [
            *before["arguments"],
            *(x for x in argv if x not in ("--resume", resume, f"--resume={resume}")),
        ]
        with contextlib.chdir(before["directory"]):  # where its relative paths start
            _Experiment(argv, folder).run(argv)


if __name__ == "__main__":
    main()
