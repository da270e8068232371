"""An experiment as a series of runs, each in its own folder, and the table of their figures."""

import itertools
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import legacy
import visualize
from evaluation.log import Log
from flags import RunFlags, Settings
from formats import tables
from runtime import UserError, messages, run_folder, say, storage
from search_flags import SearchFlags
from selection import search
from trainer import TrainFlags

Rows = dict[str, list[dict[str, float]]]  # for each label, each run's figures
_LEGEND = {
    "fitness": "the result's score in its own search, which is no trained accuracy",
    "search (min)": "the time spent on the search's generations",
    "trained top1": "test accuracy in %, after the result was trained alone",
    "test top1": "test accuracy in %",
    "training (s)": "the time of all epochs, each with its test",
    "tau": "Kendall's rank correlation with the table's accuracies",
    "Rand": "every generation is drawn at random",
    "ND": "the genes are never decoded",
    "NDF": "the genes are not decoded for the fitness",
    "NDT": "the genes are not decoded for training",
    "Mut": "mutation only",
    "Cross": "crossover only",
}
_LOADERS: dict[str, tuple[Any, Any]] = {
    "train_final": (TrainFlags, TrainFlags.load_data),
    "train_search": (SearchFlags, search.load_data),
}


def quoted_flags(kind: type[RunFlags], text: str, option: str) -> Settings:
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


class Experiment:
    def __init__(self, args: Any, folder: Path, device: Settings, seeds: Sequence[int]) -> None:
        """Everything is checked before the first run. `device` replaces every run's."""
        self.args, self.folder, self.device = args, folder, device
        self.training = quoted_flags(TrainFlags, args.train or "", "--train")
        TrainFlags.resolve(self.training)
        self.rows: dict[str, Settings] = {}
        self.figures: Rows = {}
        self.runs: list[dict[str, Any]] = []  # the rows of runs.csv
        self.curves: dict[str, list[list[float]]] = {}
        self.remarks: list[str] = []
        self.earlier = sorted(folder.glob("*/seed*/config.json"))
        # Seeds are only ever added, so that no finished run drops out of the table.
        config = folder / "experiment.json"
        before = storage.read_json(config).get("seeds") if config.exists() else []
        before = before or sorted(
            {
                int(path.parent.name[4:])
                for path in self.earlier
                if path.parents[1].name[0].isdecimal()
            }
        )
        self.seeds = list(dict.fromkeys([*before, *(args.seeds or seeds)]))
        self.log = Log(sys.stdout)
        self.common = device | legacy.implied_by_experiment(self.earlier)

    def path(self, label: str, seed: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.rows).index(label) + 1}-{name}" / f"seed{seed}"

    def once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """A run's result: read if it finished, resumed if it began, and else run."""
        if (folder / "result.json").exists():
            return storage.read_json(folder / "result.json")
        say(f"== {folder}")
        settings, begun = settings | self.common, (folder / "config.json").exists()
        with self.log.into(folder / "log.txt"):
            if begun:
                return run(**_amendments(settings), resume=str(folder))
            return run(**settings, save=str(folder))

    def _check_data(self) -> None:
        """The earlier runs must have had today's images."""
        checked = set()
        for (label, row), path in itertools.product(self.rows.items(), self.earlier):
            config = storage.read_json(path)
            case = row.get("dataset"), config["data_fingerprint"]
            if path.parents[1] == self.path(label, 0).parent and case not in checked:
                checked.add(case)
                kind, load = _LOADERS[config["script"]]
                if not run_folder.has_same_data(path.parent, kind, load, _amendments(row)):
                    changed = f"the data has changed since the run in {path.parent} began"
                    raise messages.DeadEnd(f"{changed}: choose another --save folder")

    def record(self, label: str, seed: int, cell: str, figures: dict[str, float]) -> None:
        self.figures.setdefault(label, []).append(figures)
        self.runs.append({"label": label, "seed": seed, "cell": cell} | figures)
        self._write_table()

    def _write_table(self) -> str:
        """As far as the runs have come."""
        tables.write(self.folder / "runs.csv", self.runs)
        names = [name for run in self.runs for name in (run["label"], *run)]
        legend = "".join(
            f"\n- {markdown(x)}: {_LEGEND[x]}" for x in dict.fromkeys(names) if x in _LEGEND
        )
        table = f"{_tabulate(self.figures)}{legend}\n" + "".join(
            f"\n{line}\n" for line in self.remarks
        )
        storage.write_atomically(self.folder / "table.md", table.encode())
        return table

    def measure(self) -> None:
        raise NotImplementedError

    def run(self, argv: Sequence[str]) -> None:
        plan = {"name": self.args.name, "rows": self.rows, "training": self.training}
        config = self.folder / "experiment.json"
        before = storage.read_json(config)["plan"] if config.exists() else plan
        if _without_devices(before) != _without_devices(plan):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")
        try:
            self._check_data()
        except messages.DeadEnd:
            raise
        except UserError as error:  # finished runs can still be tabulated
            say(f"warning: cannot tell whether the data has changed ({error})")
        command = {"arguments": list(argv), "directory": str(Path.cwd())}
        storage.write_json(config, {"plan": plan, "seeds": self.seeds} | command)
        try:
            self.measure()
        except BaseException as error:
            again = f"To continue: {messages.command('experiment', '--resume', self.folder)}"
            error.__notes__ = [] if isinstance(error, messages.DeadEnd) else [again]
            raise
        results = {"rows": self.figures, "best_by_generation": self.curves}
        storage.write_json(self.folder / "results.json", results)
        table = self._write_table()
        if self.curves and visualize.available():
            measure = "trained accuracy of the fittest (%)" if self.args.table else "best fitness"
            visualize.draw_comparison(self.curves, measure, self.folder / "comparison.png")
        say(f"\n{table}\nsaved in {self.folder}")


def _amendments(settings: Settings) -> Settings:
    """What a run that has begun is told again: where it runs, and where its data is."""
    return {name: x for name, x in settings.items() if name in {"dataset", *RunFlags.free()}}


def _without_devices(value: Any) -> Any:
    """A plan without the settings that a continued run may change."""
    if not isinstance(value, dict):
        return value
    return {key: _without_devices(x) for key, x in value.items() if key not in SearchFlags.free()}


def markdown(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _tabulate(rows: Rows) -> str:
    """As Markdown. The deviation is the sample's, with n - 1."""
    columns = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))

    def entry(name: str, values: list[float]) -> str:
        if len(set(values)) == 1 and name.startswith(("channels", "params", "madds", "latency")):
            return f"{values[0]:.4g}"
        deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{deviation}" if values else ""

    lines = [["", "runs", *map(markdown, columns)], ["---"] * (2 + len(columns))]
    for label, runs in rows.items():
        entries = [entry(name, [run[name] for run in runs if name in run]) for name in columns]
        lines.append([markdown(label), str(len(runs)), *entries])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
