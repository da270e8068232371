"""Repeat searches over seeds and settings, and tabulate mean ± deviation.

    python experiment.py nb201 --table nas_bench_201.csv           one of the papers', by name
    python experiment.py sweep_k --preset demo --seeds 0 1         the same at a reduced size
    python experiment.py custom --settings "--knn 3" "--knn 9" --algo nevonas
    python experiment.py ranking --space nb201 --preset fast --table nas_bench_201.csv
    python experiment.py compare --arch MY_SEARCH --dataset my_images --epochs 20

Any flag of train_search.py applies to every search; in `compare`, any of train_final.py to every
training. The same command again, or --resume DIR alone, carries on where it was stopped.
"""

import bisect
import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cell_files
import image_data
import model
import nasbench
import ranking
import train_final
import utils
import visualize
from backends import latency
from flags import Parser, RunFlags
from formats import tables
from search_flags import SearchFlags
from spaces import space_of
from train_final import train
from train_search import search
from trainer import TrainFlags
from utils import UserError

Settings = dict[str, Any]
Rows = dict[str, list[dict[str, float]]]  # for each label, each run's figures
_COLUMNS = {"cifar100": "cifar100_test", "imagenet16-120": "imagenet16_test"}
_DEMO_TRAINING = {"init_channels": 8, "layers": 3, "num_cells": 1, "epochs": 4, "batch_size": 32}
_RECIPE = "epochs batch_size learning_rate nesterov weight_decay grad_clip cutout".split()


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
    "compare": _Plan({}),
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
    parser.add_argument(
        "--arch", nargs="+", action="extend", help="compare's cells; ResNet is added to them"
    )
    parser.add_argument(
        "--params", type=float, help="compare's size, in millions (default: the first cell's)"
    )
    parser.add_argument("--table", help="look the results up here: see nasbench.py")
    parser.add_argument(
        "--column", help="the table's, for curves and ranking (default: a test one)"
    )
    parser.add_argument("--sample", type=int, default=200, help="cells to rank (default: 200)")
    parser.add_argument("--save", help="the experiment's folder (default: runs/NAME)")
    parser.add_argument("--resume", help="continue the experiment in this folder")
    return parser


def _flags(kind: type[RunFlags], text: str, option: str) -> Settings:
    """Flags that came in quotes. A backslash is no escape, so that Windows paths stay whole."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        settings = kind.parse(None, list(words))
    except UserError:
        raise
    except ValueError:
        raise UserError(
            f"{option} {text.strip()} leaves a quote open: put a word with ' in double quotes"
        ) from None
    for name in sorted(settings.keys() & {"seed", "save", "resume", "arch"}):
        hint = "; use --seeds" if name == "seed" else ""
        raise UserError(f"{option} cannot have --{name}, which the experiment sets{hint}")
    return settings


class _Experiment:
    """Runs, each in a folder of its own, and a table of their figures."""

    def __init__(self, args: Any, folder: Path, device: Settings) -> None:
        """Everything is checked before the first run. `device` replaces every run's."""
        self.args, self.folder, self.device = args, folder, device
        self.seeds = list(dict.fromkeys(args.seeds or _PLANS[args.name].seeds))
        self.training = _flags(TrainFlags, args.train or "", "--train")
        TrainFlags.resolve(self.training)
        self.rows: dict[str, Settings] = {}
        self.figures: Rows = {}
        self.runs: list[dict[str, Any]] = []  # the rows of runs.csv
        self.curves: dict[str, list[list[float]]] = {}
        self.remarks: list[str] = []
        self.earlier = sorted(folder.glob("*/seed*/config.json"))
        # Runs of one experiment have one split, so where it began in evnas 0.1, all have that one.
        legacy = any(utils.read_json(path).get("legacy", "all") == "all" for path in self.earlier)
        self.common = device | ({"legacy": "all"} if legacy else {})

    def _path(self, label: str, seed: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.rows).index(label) + 1}-{name}" / f"seed{seed}"

    def _once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """A run's result: read if it finished, resumed if it began, and else run."""
        if (folder / "result.json").exists():
            return utils.read_json(folder / "result.json")
        utils.say(f"\n== {folder}")
        settings = settings | self.common
        if (folder / "config.json").exists():
            return run(**_amendments(settings), resume=str(folder))
        self._check_data()
        return run(**settings, save=str(folder))

    def _check_data(self) -> None:
        """Before the first new run: the earlier ones must have had today's images."""
        earlier, self.earlier, checked = self.earlier, [], set()
        for label, row in self.rows.items():
            for path in (
                path for path in earlier if path.parents[1] == self._path(label, 0).parent
            ):
                config = utils.read_json(path)
                if (case := (row.get("dataset"), config["data_fingerprint"])) not in checked:
                    checked.add(case)
                    given = _amendments(row) | {"resume": path.parent, "gpu": None}
                    if _fingerprint(config["script"], given) != case[1]:
                        raise utils._DeadEnd(
                            f"the data has changed since the run in {path.parent} began: "
                            "choose another --save folder"
                        )

    def _record(self, label: str, seed: int, cell: str, figures: dict[str, float]) -> None:
        self.figures.setdefault(label, []).append(figures)
        self.runs.append({"label": label, "seed": seed, "cell": cell} | figures)

    def _measure(self) -> None:
        raise NotImplementedError

    def run(self, argv: Sequence[str]) -> None:
        plan = {"name": self.args.name, "rows": self.rows, "training": self.training}
        config = self.folder / "experiment.json"
        before = utils.read_json(config)["plan"] if config.exists() else plan
        if _without_devices(before) != _without_devices(plan):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")
        if not all(
            (self._path(row, seed) / "config.json").exists()
            for row in self.rows
            for seed in self.seeds
        ):
            self._check_data()  # before the new seeds are written down
        utils.write_json(
            config, {"plan": plan, "arguments": list(argv), "directory": str(Path.cwd())}
        )
        try:
            self._measure()
        except BaseException as error:
            again = f"To continue: {utils.command('experiment', '--resume', self.folder)}"
            error.__notes__ = [] if isinstance(error, utils._DeadEnd) else [again]
            raise
        results = {"rows": self.figures, "best_by_generation": self.curves}
        utils.write_json(self.folder / "results.json", results)
        tables.write(self.folder / "runs.csv", self.runs)
        table = _tabulate(self.figures) + "".join(f"\n{line}\n" for line in self.remarks)
        utils.write_atomically(self.folder / "table.md", table.encode())
        if self.curves and visualize.available():
            measure = "trained accuracy of the fittest (%)" if self.args.table else "best fitness"
            visualize.draw_comparison(self.curves, measure, self.folder / "comparison.png")
        utils.say(f"\n{table}\nsaved in {self.folder}")


def _amendments(settings: Settings) -> Settings:
    """What a run that has begun is told again: where it runs, and where its data is."""
    return {name: x for name, x in settings.items() if name in {"dataset", *RunFlags.free()}}


def _fingerprint(script: str, given: Settings) -> str:
    """Of the images that a run would read today."""
    cpu = torch.device("cpu")
    if script == "train_final":
        return train_final._load(TrainFlags.resumed(script, given), cpu).fingerprint
    flags = SearchFlags.resumed(script, given)
    return image_data.load(flags, cpu, flags.space, flags.train_portion).fingerprint


class _Searches(_Experiment):
    """Searches with several settings, whose cells are looked up or trained."""

    def __init__(self, args: Any, rest: list[str], folder: Path, device: Settings) -> None:
        super().__init__(args, folder, device)
        self.plan = _PLANS[args.name]
        given = SearchFlags.parse(None, rest)
        common = self.plan.defaults | given
        rows = self.plan.rows or {
            text.strip() or "defaults": _flags(SearchFlags, text, "--settings")
            for text in args.settings
        }
        if args.name == "nb201" and "dataset" not in common and common.get("preset") != "demo":
            names = ("cifar10", *_COLUMNS)
            rows = {
                f"{row} on {name}": rows[row] | {"dataset": name} for row in rows for name in names
            }
        self.rows = {label: common | row for label, row in rows.items()}
        self.flags = {label: SearchFlags.resolve(row) for label, row in self.rows.items()}
        for label, flags in self.flags.items():
            for line in flags._unused(rows[label]):
                self.remarks.append(f"Note: in the row {_markdown(label)}, {line}.")
                utils.say(self.remarks[-1])
        self.table = nasbench.Table(args.table) if args.table else None
        if self.table:
            for label, flags in self.flags.items():
                self.table.check(flags.space, self._column(label))
        elif args.name == "ranking":
            raise UserError("ranking needs the cells' trained accuracies: add --table")

    def _column(self, label: str) -> str:
        return self.args.column or _COLUMNS.get(self.flags[label].dataset, "cifar10_test")

    def _search(self, label: str, seed: int) -> Settings:
        folder = self._path(label, seed)
        result = self._once(search, folder, self.rows[label] | {"seed": seed})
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
        flags = self.flags[label]
        settings = {"device": flags.device} | flags._for_training() | self.training
        if flags.preset == "demo":
            settings = _DEMO_TRAINING | {"max_images": flags.max_images} | settings
        result = self._once(train, folder, settings | {"arch": cell, "seed": seed})
        return {"trained top1": result["top1"], "params (M)": result["params"] / 1e6}

    def _measure(self) -> None:
        special = self.args.name in ("evnas_protocol", "nevonas_front", "ranking")
        getattr(self, self.args.name if special else "sweep")()

    def sweep(self) -> None:
        for seed in self.seeds:
            for label in self.rows:
                result, folder = self._search(label, seed), self._path(label, seed)
                cell, figures = result["genotype"], {"fitness": result["fitness"]}
                if self.table:
                    figures |= self.table.accuracies(cell)
                if self.args.train is not None or (self.plan.trains and not self.table):
                    figures |= self._train(label, cell, folder / "trained", seed)
                self._record(label, seed, cell, figures)

    def evnas_protocol(self) -> None:
        """As in the paper, the trained networks' test accuracy chooses among the searches."""
        (label,) = self.rows
        for seed in self.seeds:
            cell, folder = (
                self._search(label, seed)["genotype"],
                self._path(label, seed) / "trained",
            )
            self._record(f"search {seed}", seed, cell, self._train(label, cell, folder, seed))
        best = max(self.runs, key=lambda run: run["trained top1"])
        for seed in range(max(self.seeds) + 1, max(self.seeds) + 1 + self.args.repeats):  # all new
            figures = self._train(label, best["cell"], self.folder / "best" / f"seed{seed}", seed)
            self._record(f"{best['label']}, trained again", seed, best["cell"], figures)

    def nevonas_front(self) -> None:
        (label,) = self.rows
        for seed in self.seeds:
            for n, member in enumerate(self._search(label, seed)["front"], 1):
                cell, folder = member["genotype"], self._path(label, seed) / f"member{n}"
                figures = {"fitness": member["fitness"]} | self._train(label, cell, folder, seed)
                self._record(f"search {seed}, member {n}", seed, cell, figures)

    def ranking(self) -> None:
        assert self.table
        (label,), cells = self.rows, self.table.cells()
        drawn = np.random.default_rng(0).permutation(len(cells))[: self.args.sample]
        cells = [cells[n] for n in drawn]
        truth = np.array([self.table.accuracy(cell, self._column(label)) for cell in cells])
        for seed in self.seeds:
            settings = self.rows[label] | {"seed": seed, "race": False} | self.common
            folder = self._path(label, seed)
            flags, state = SearchFlags.resolve(settings), None
            if flags.fitness == "supernet":  # it is the fitness as a search leaves it
                self._once(search, folder, settings)
                state = utils.load_tensors(folder / "checkpoint.pt")
            for name, taus in ranking.compare(*ranking.measure(flags, state, cells), truth).items():
                figures = dict(zip(("tau", "95 % from", "to"), taus, strict=True))
                self._record(f"{name}, {len(cells)} cells", seed, "", figures)


class _Comparison(_Experiment):
    """Cells trained by one recipe, the first one's, each at the width that gives one size."""

    def __init__(self, args: Any, rest: list[str], folder: Path, device: Settings) -> None:
        super().__init__(args, folder, device)
        cells = {" ".join(name.split()): cell_files.load(name) for name in [*args.arch, "ResNet"]}
        given, first = TrainFlags.parse(None, rest) | self.training, next(iter(cells.values()))
        if given.get("weights"):
            raise UserError("compare trains from scratch: leave out --weights")
        if any(map(cell_files._has_legacy_split, args.arch)):
            given.setdefault("legacy", "split")
        recipe = TrainFlags.resolve(given | {"arch": str(first)}, space=space_of(first).name)
        # Three stages of cells with two reductions between them, in either space.
        depths = {"layers": recipe.layers, "num_cells": max(1, (recipe.layers - 2) // 3)}
        if space_of(first).name == "nb201":
            depths = {"layers": 3 * recipe.num_cells + 2, "num_cells": recipe.num_cells}
        self.classes, self.shape = image_data._dimensions(recipe, recipe.image_size)
        self.shape = (recipe.in_channels or self.shape[0], *self.shape[1:])
        target = args.params * 1e6 if args.params else model.count_params(self._network(recipe))
        for label, cell in cells.items():
            depth = space_of(cell).depth_flag
            row = {name: getattr(recipe, name) for name in _RECIPE} | {depth: depths[depth]}
            row |= {name: x for name, x in given.items() if name == depth or name not in depths}
            row["arch"] = str(cell)
            self.rows[label] = row | {"init_channels": self._width(TrainFlags.resolve(row), target)}

    def _network(self, flags: TrainFlags) -> Any:
        return flags.blueprint().build(self.classes, self.shape[0])

    def _width(self, flags: TrainFlags, target: float) -> int:
        def params(width: int) -> int:
            with torch.device("meta"):
                return model.count_params(self._network(replace(flags, init_channels=width)))

        above = bisect.bisect(range(4096), target, lo=3, key=params)
        return min(above - 1, above, key=lambda width: abs(params(width) - target))

    def _measure(self) -> None:
        times = {}
        for label, row in self.rows.items():
            flags = TrainFlags.resolve(row | self.device)
            device = utils.choose_device(flags.gpu, flags.device)
            times[label] = latency.milliseconds(self._network(flags), self.shape, device)
        for seed in self.seeds:
            for label, row in self.rows.items():
                result = self._once(train, self._path(label, seed), row | {"seed": seed})
                figures = {"test top1": result["top1"], "channels": row["init_channels"]}
                figures |= {f"{size} (M)": result[size] / 1e6 for size in ("params", "madds")}
                self._record(label, seed, row["arch"], figures | {"latency (ms)": times[label]})
        top1 = {label: [run["test top1"] for run in runs] for label, runs in self.figures.items()}
        best = max(top1, key=lambda label: float(np.mean(top1[label])))
        for label in (label for label in top1 if label != best):
            self.remarks.append(
                f"{_markdown(best)} is ahead of {_markdown(label)} "
                f"by {_lead(top1[best], top1[label])}."
            )


def _lead(first: list[float], second: list[float]) -> str:
    """A difference of means, and whether it is inside the 95 % interval of the seeds' noise."""
    lead, freedom = np.mean(first) - np.mean(second), 2 * len(first) - 2
    if not freedom:
        return f"{lead:.2f} points; one seed cannot tell whether that is noise"
    student = 1.96 + 2.4 / freedom + 4.6 / freedom**2  # Student's t, to within 3 %
    noise = student * np.sqrt((np.var(first, ddof=1) + np.var(second, ddof=1)) / len(first))
    return f"{lead:.2f} points: {'beyond' if lead > noise else 'within'} the noise of ±{noise:.2f}"


def _without_devices(value: Any) -> Any:
    """A plan without the settings that a continued run may change."""
    if not isinstance(value, dict):
        return value
    return {key: _without_devices(x) for key, x in value.items() if key not in SearchFlags.free()}


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _tabulate(rows: Rows) -> str:
    """As Markdown. The deviation is the sample's, with n - 1."""
    columns = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))

    def entry(name: str, values: list[float]) -> str:
        if len(set(values)) == 1 and name.startswith(("channels", "params", "madds", "latency")):
            return f"{values[0]:.4g}"
        deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{deviation}" if values else ""

    lines = [["", "runs", *map(_markdown, columns)], ["---"] * (2 + len(columns))]
    for label, runs in rows.items():
        entries = [entry(name, [run[name] for run in runs if name in run]) for name in columns]
        lines.append([_markdown(label), str(len(runs)), *entries])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _start(argv: list[str], folder: Path | None = None, device: Settings | None = None) -> None:
    args, rest = _parser().parse_known_args(argv)
    if not args.name or (args.name == "custom") != bool(args.settings):
        raise UserError(f"name one of {', '.join(_PLANS)}; --settings goes with custom")
    if (args.name == "compare") != bool(args.arch) or (
        args.params is not None and not (args.arch and args.params > 0)
    ):
        raise UserError("compare needs --arch; it alone takes that, and a --params above 0")
    seeded = any(word.partition("=")[0] == "--seed" for word in rest)
    if seeded or min(*args.seeds or [0], args.repeats - 1, args.sample - 2) < 0:
        raise UserError("use --seeds of 0 or more, --repeats of 1 or more, --sample of 2 or more")
    kind = _Comparison if args.name == "compare" else _Searches
    kind(args, rest, folder or _folder(args), device or {}).run(argv)


def _folder(args: Any) -> Path:
    return Path(os.path.expanduser(args.save or f"runs/{args.name}"))


def _resume(folder: Path, more: list[str], device: Settings) -> None:
    before = utils.read_json(folder / "experiment.json")
    args = _parser().parse_known_args(before["arguments"])[0]
    # Relative paths start where it began or, if that has been renamed, as far from its folder.
    directory = Path(before["directory"])
    moved = folder / os.path.relpath(directory, directory / _folder(args))
    with contextlib.chdir(next(path for path in (directory, moved, Path()) if path.is_dir())):
        _start([*before["arguments"], *more[more[:1] == [args.name] :]], folder, device)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        # argparse would take a quoted lone flag, such as "--race", for one of its own.
        argv = list(sys.argv[1:] if argv is None else argv)
        argv = [
            f" {x}" if n and argv[n - 1] in ("--train", "--settings") and x[:1] == "-" else x
            for n, x in enumerate(argv)
        ]
        parser = Parser(None)
        parser.add_argument("--resume", type=lambda name: Path(name).expanduser().resolve())
        parser.add_argument("--gpu", type=int)
        parser.add_argument("--device")
        if {"-h", "--help"} & set(argv) or not parser.parse_known_args(argv)[0].resume:
            return _start(argv)
        args, more = parser.parse_known_args(argv)
        if (args.resume / "experiment.json").is_file():
            device = {"gpu": args.gpu, "device": args.device}
            _resume(args.resume, more, device if args.device or args.gpu is not None else {})
        elif _folder(_parser().parse_known_args(more)[0]).resolve() == args.resume:
            _start(argv)  # the same folder as --save
        else:
            raise UserError(f"--resume {args.resume} holds no experiment")


if __name__ == "__main__":
    main()
