"""An experiment as a series of runs, each in its own folder, and the table of their figures."""

import itertools
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import legacy
import visualize
from flags import RunFlags, Settings
from formats import tables
from runtime import UserError, messages, run_folder, say, storage
from search_flags import SearchFlags
from selection import search
from trainer import TrainFlags

Rows = dict[str, list[dict[str, float]]]  # for each label, each run's figures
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
        self.seeds = list(dict.fromkeys(args.seeds or seeds))
        self.training = quoted_flags(TrainFlags, args.train or "", "--train")
        TrainFlags.resolve(self.training)
        self.rows: dict[str, Settings] = {}
        self.figures: Rows = {}
        self.runs: list[dict[str, Any]] = []  # the rows of runs.csv
        self.curves: dict[str, list[list[float]]] = {}
        self.remarks: list[str] = []
        self.earlier = sorted(folder.glob("*/seed*/config.json"))
        self.common = device | legacy.implied_by_experiment(self.earlier)

    def path(self, label: str, seed: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.rows).index(label) + 1}-{name}" / f"seed{seed}"

    def once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """A run's result: read if it finished, resumed if it began, and else run."""
        if (folder / "result.json").exists():
            return storage.read_json(folder / "result.json")
        say(f"\n== {folder}")
        settings = settings | self.common
        if (folder / "config.json").exists():
            return run(**_amendments(settings), resume=str(folder))
        self._check_data()
        return run(**settings, save=str(folder))

    def _check_data(self) -> None:
        """Before the first new run: the earlier ones must have had today's images."""
        earlier, self.earlier, checked = self.earlier, [], set()
        for (label, row), path in itertools.product(self.rows.items(), earlier):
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

    def measure(self) -> None:
        raise NotImplementedError

    def run(self, argv: Sequence[str]) -> None:
        plan = {"name": self.args.name, "rows": self.rows, "training": self.training}
        config = self.folder / "experiment.json"
        before = storage.read_json(config)["plan"] if config.exists() else plan
        if _without_devices(before) != _without_devices(plan):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")
        folders = itertools.starmap(self.path, itertools.product(self.rows, self.seeds))
        if not all((folder / "config.json").exists() for folder in folders):
            self._check_data()  # before the new seeds are written down
        command = {"arguments": list(argv), "directory": str(Path.cwd())}
        storage.write_json(config, {"plan": plan} | command)
        try:
            self.measure()
        except BaseException as error:
            again = f"To continue: {messages.command('experiment', '--resume', self.folder)}"
            error.__notes__ = [] if isinstance(error, messages.DeadEnd) else [again]
            raise
        results = {"rows": self.figures, "best_by_generation": self.curves}
        storage.write_json(self.folder / "results.json", results)
        tables.write(self.folder / "runs.csv", self.runs)
        table = _tabulate(self.figures) + "".join(f"\n{line}\n" for line in self.remarks)
        storage.write_atomically(self.folder / "table.md", table.encode())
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
