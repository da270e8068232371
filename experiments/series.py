"""An experiment as a series of runs, each in its own folder, and the table of their figures."""

import contextlib
import io
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import evolution
import utils
import visualize
from backends import known
from loading import catalogs, formats
from loading.inheritance import Earlier
from runtime import resuming, run_folder
from runtime.flags import DataFlags, RunFlags, Settings
from train_final import TrainFlags
from train_search import SearchFlags
from utils import DeadEnd, UserError, say

Rows = dict[str, list[dict[str, float]]]  # for each label, each run's figures
_DECIDING_FILES = """genotypes operations model_search model evolution novelty train_search
    train_final""".split()
_DECIDING_FOLDERS = "runtime", "search_extras", "networks", "loading"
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
    if name := min(settings.keys() & {"seed", "save", "resume", "arch"}, default=None):
        hint = "; use --seeds" if name == "seed" else ""
        raise UserError(f"{option} cannot have --{name}, which the experiment sets{hint}")
    return settings


def custom_rows(texts: list[str]) -> dict[str, Settings]:
    return {x.strip() or "defaults": quoted_flags(SearchFlags, x, "--settings") for x in texts}


def _digest_of_code() -> str:
    """Of all that a result depends on, with any algorithm from elsewhere. Comments are free."""
    known.digest.cache_clear()
    root = Path(utils.__file__).parent
    scripts = [root / f"{name}.py" for name in _DECIDING_FILES]
    folders = [path for name in _DECIDING_FOLDERS for path in sorted(root.glob(f"{name}/*.py"))]
    classes = sorted(
        known.digest(kind)
        for kind in evolution.ALGORITHMS.values()
        if kind.__module__ != evolution.__name__
    )
    return "".join([known.digest_of(scripts + folders), *classes])


class _Both(io.StringIO):
    """Writes to a log, and to the screen."""

    def __init__(self, *files: Any) -> None:
        super().__init__()
        self.files = files

    def write(self, text: str) -> int:
        for file in self.files:
            encoding = file.encoding or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
        return len(text)


class Experiment:
    ROW: ClassVar[type[RunFlags]]  # what a row holds the settings of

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
        self.earlier = sorted(path.parent for path in folder.glob("[0-9]*/seed*/checkpoint.pt"))
        config = folder / "experiment.json"
        self.before = utils.read_json(config) if config.exists() else {}
        # Seeds are only ever added, so that no finished run drops out of the table.
        begun = self.before.get("seeds") or sorted({int(path.name[4:]) for path in self.earlier})
        self.seeds = list(dict.fromkeys([*begun, *(args.seeds or seeds)]))
        self.has_run = False

    def path(self, label: str, seed: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.rows).index(label) + 1}-{name}" / f"seed{seed}"

    def _earlier_of(self, label: str) -> list[Path]:
        return [path for path in self.earlier if path.parent == self.path(label, 0).parent]

    def settings(self, label: str, seed: int) -> Settings:
        """Of a row's run. It takes the splits of an earlier one on its data, if there is one."""
        row = self.rows[label]
        alike = [x for x in self.rows if self.rows[x].get("dataset") == row.get("dataset")]
        earlier = [path for other in (label, *alike) for path in self._earlier_of(other)]
        return row | {"seed": seed} | ({"splits_of": earlier[0]} if earlier else {})

    def once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """A run's result. The first run also shows on the screen, with all it says of the data."""
        if (folder / "result.json").exists():
            return utils.read_json(folder / "result.json")
        say(f"== {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.txt").open("a", 1, "utf-8") as log:
            output = log if self.has_run else _Both(log, sys.stdout)
            self.has_run = True
            with contextlib.redirect_stdout(output):
                return run(**settings | self.device, save=str(folder), resume=str(folder))

    def _check_data(self) -> None:
        """The earlier runs must have had today's images."""
        checked = set()
        for label, row in self.rows.items():
            flags = DataFlags(row.get("dataset", "cifar10"), groups=row.get("groups"))
            earlier = self._earlier_of(label)
            if earlier and not flags.named_set and flags.dataset not in checked:
                checked.add(flags.dataset)
                catalogs.path_of(flags)
                if not Earlier(resuming.open_run(earlier[0]), flags).same_data:
                    changed = f"the data has changed since the run in {earlier[0]} began"
                    raise DeadEnd(f"{changed}: choose another --save folder")

    def _code(self) -> Settings:
        """The digest of today's code, and the runs that other code has made."""
        digest, stale = _digest_of_code(), self.before.get("runs_of_other_code", [])
        if self.before.get("code") != digest:
            begun = (path.parent for path in self.folder.rglob("checkpoint.pt"))
            stale = sorted(path.relative_to(self.folder).as_posix() for path in begun)
        if stale and not self.args.resume:
            raise DeadEnd(
                f"the code has changed since the runs in {self.folder} were made: choose another "
                "--save folder, or keep them, marked as such, with --resume"
            )
        if stale:
            self.remarks.append(f"Not made by today's code: {markdown(', '.join(stale))}.")
        return {"code": digest, "runs_of_other_code": stale}

    def _check_plan(self) -> None:
        """It may have gained rows at its end, and may run on another device."""
        old = self.before["plan"]
        pairs = [(self.ROW, row, self.rows.get(label, {})) for label, row in old["rows"].items()]
        pairs.append((TrainFlags, old["training"], self.training))
        same = old["name"] == self.args.name and [*old["rows"]] == [*self.rows][: len(old["rows"])]
        if not same or any(_meaning(kind, a) != _meaning(kind, b) for kind, a, b in pairs):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")

    def record(self, label: str, seed: int, cell: str, figures: dict[str, float]) -> None:
        self.figures.setdefault(label, []).append(figures)
        self.runs.append({"label": label, "seed": seed, "cell": cell} | figures)
        self._write_table()

    def _write_table(self) -> str:
        """As far as the runs have come."""
        formats.write_csv(self.folder / "runs.csv", self.runs)
        names = dict.fromkeys(name for run in self.runs for name in (run["label"], *run))
        legend = "".join(f"\n- {markdown(x)}: {_LEGEND[x]}" for x in names if x in _LEGEND)
        remarks = "".join(f"\n{line}\n" for line in self.remarks)
        table = f"{tabulate(self.figures)}{legend}\n{remarks}"
        utils.write_atomically(self.folder / "table.md", table.encode())
        return table

    def measure(self) -> None:
        raise NotImplementedError

    def run(self, argv: Sequence[str]) -> None:
        plan = {"name": self.args.name, "rows": self.rows, "training": self.training}
        if self.before:
            self._check_plan()
        self._check_data()
        code = self._code()
        command = {"arguments": list(argv), "directory": str(Path.cwd())}
        content = {"plan": plan, "seeds": self.seeds} | code | command
        run_folder.write_json(self.folder / "experiment.json", content)
        try:
            self.measure()
        except BaseException as error:
            again = f"To continue: {utils.command('experiment', '--resume', self.folder)}"
            error.__notes__ = [] if isinstance(error, DeadEnd) else [again]
            raise
        results = {"rows": self.figures, "best_by_generation": self.curves}
        run_folder.write_json(self.folder / "results.json", results)
        table = self._write_table()
        if self.curves and visualize.available():
            measure = "trained accuracy of the fittest (%)" if self.args.table else "best fitness"
            visualize.draw_comparison(self.curves, measure, self.folder / "comparison.png")
        say(f"\n{table}\nsaved in {self.folder}")


def _meaning(kind: type[RunFlags], settings: Settings) -> Settings:
    """With the defaults, and without what a continued run may change."""
    fixed = vars(kind()).keys() - kind.free()
    flags = kind.resolve({name: x for name, x in settings.items() if name in fixed})
    return {name: x for name, x in flags.stored().items() if name in fixed}


def markdown(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def entries(rows: Rows) -> list[list[str]]:
    """A header, and each row's mean ± deviation. That is the sample's, with n - 1."""
    columns = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))

    def entry(name: str, values: list[float]) -> str:
        if len(set(values)) == 1 and name.startswith(("channels", "params", "madds", "latency")):
            return f"{values[0]:.4g}"
        deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{deviation}" if values else ""

    lines = [["", "runs", *columns]]
    for label, runs in rows.items():
        figures = [entry(name, [run[name] for run in runs if name in run]) for name in columns]
        lines.append([label, str(len(runs)), *figures])
    return lines


def tabulate(rows: Rows) -> str:
    header, *lines = ([*map(markdown, line)] for line in entries(rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))
