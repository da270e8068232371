"""Runs an experiment's plan, with a folder for each run, and continues it after a stop."""

import contextlib
import io
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import evolution
import utils
import visualize
from backends import edit_detection
from experiments import plans
from experiments.plans import Plan
from experiments.results import Results, markdown
from loading import catalogs
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from runtime import resuming, run_files
from runtime.presets import Settings
from runtime.run_flags import RunFlags
from train_final import TrainFlags
from utils import DeadEnd, UserError, say

# The code that a result depends on.
_DECIDING_FILES = """genotypes operations model_search model evolution novelty train_search
    train_final""".split()
_DECIDING_FOLDERS = "runtime", "search_extras", "whole_networks", "loading"


class Experiment:
    ROW: ClassVar[type[RunFlags]]  # the flags that a row of the plan holds
    PROGRESS_FILE: ClassVar[str] = "checkpoint.pt"  # a run that has begun has one in its folder

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        """`overrides` are flags such as --gpu, which replace the plan's for this time."""
        self.stored = plans.read_stored(folder)
        # Seeds are only ever added, so that no finished run leaves the table.
        seeds = self.stored["plan"].seeds if self.stored else []
        seeds = list(dict.fromkeys([*seeds, *(plan.seeds or self.usual_seeds(plan))]))
        self.plan = replace(plan, seeds=seeds)
        self.folder, self.overrides, self.results = folder, overrides, Results(folder)
        self._begun = sorted(path.parent for path in folder.glob("[0-9]*/seed*/checkpoint.pt"))
        self._has_shown_a_run = False

    def usual_seeds(self, plan: Plan) -> list[int]:
        """Return the seeds to use if --seeds is not given."""
        raise NotImplementedError

    def measure(self) -> None:
        """Do the runs that are not finished, and add all of them to `results`."""
        raise NotImplementedError

    def curves(self) -> Settings:
        """Return what results.json holds beside the rows."""
        return {"best_by_generation": {}}

    def draw(self) -> None:
        """Draw the experiment's pictures, if it has any."""

    def run(self, arguments: list[str], accepts_other_code: bool) -> None:
        """Check that the folder fits the plan, run what is left, and write the tables."""
        if self.stored:
            self._check_plan(self.stored["plan"])
        elif self.folder.is_file() or (self.folder / "results.json").exists():
            raise UserError(f"{self.folder} already holds results: choose another --save folder")
        self._check_data()
        content = {"plan": asdict(self.plan), "arguments": self.stored.get("arguments", arguments)}
        content |= self._code_version(accepts_other_code)
        run_files.write_json(self.folder / "experiment.json", content)
        try:
            self.measure()
        except BaseException as error:
            again = f"To continue: {utils.command('experiment', '--resume', self.folder)}"
            error.__notes__ = [] if isinstance(error, DeadEnd) else [again]
            raise
        figures = {"rows": self.results.rows} | self.curves()
        run_files.write_json(self.folder / "results.json", figures)
        table = self.results.write()
        if visualize.available():
            self.draw()
        say(f"\n{table}\nsaved in {self.folder}")

    # The single runs.

    def row_folder(self, label: str) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.plan.rows).index(label) + 1}-{name}"

    def run_folder(self, label: str, seed: int) -> Path:
        return self.row_folder(label) / f"seed{seed}"

    def _begun_in(self, label: str) -> list[Path]:
        return [path for path in self._begun if path.parent == self.row_folder(label)]

    def settings(self, label: str, seed: int) -> Settings:
        """Return a run's flags. It keeps to the splits of an earlier run on the same data."""
        rows = self.plan.rows
        same_data = [x for x in rows if rows[x].get("dataset") == rows[label].get("dataset")]
        earlier = [path for other in (label, *same_data) for path in self._begun_in(other)]
        splits = {"splits_of": earlier[0]} if earlier else {}
        return rows[label] | {"seed": seed} | splits | self.overrides

    def once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """Return a run's result, after starting or continuing it if it is not finished.

        Its output goes to log.txt. The first run's is shown too, for what it says about the data.
        """
        if (folder / "result.json").exists():
            return utils.read_json(folder / "result.json")
        say(f"== {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.txt").open("a", 1, "utf-8") as log:
            output = log if self._has_shown_a_run else _Tee(log, sys.stdout)
            self._has_shown_a_run = True
            with contextlib.redirect_stdout(output):
                return run(**settings, save=str(folder), resume=str(folder))

    def record(self, label: str, seed: int, cell: str, figures: dict[str, float]) -> None:
        self.results.add(label, {"seed": seed, "cell": cell}, figures)
        self.results.write()

    # What must still hold when an experiment continues.

    def _check_plan(self, stored: Plan) -> None:
        """The plan may have gained rows at its end, and may name another device."""
        labels = list(self.plan.rows)[: len(stored.rows)]
        if not (
            stored.name == self.plan.name
            and list(stored.rows) == labels
            and all(_mean_the_same(self.ROW, stored.rows[x], self.plan.rows[x]) for x in labels)
            and _mean_the_same(TrainFlags, stored.training or {}, self.plan.training or {})
        ):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")

    def _check_data(self) -> None:
        """The runs so far must have had today's images."""
        checked = set()
        for label, row in self.plan.rows.items():
            flags = LoadingFlags(row.get("dataset", "cifar10"), groups=row.get("groups"))
            begun = self._begun_in(label)
            if begun and not flags.named_set and flags.dataset not in checked:
                checked.add(flags.dataset)
                catalogs.path_of(flags)
                if not ParentRun(resuming.open_run(begun[0]), flags).same_data:
                    changed = f"the data has changed since the run in {begun[0]} began"
                    raise DeadEnd(f"{changed}: choose another --save folder")

    def _code_version(self, accepts_other_code: bool) -> Settings:
        """Return a hash of today's code, and the list of the runs that other code has made."""
        digest, of_other_code = _digest_of_code(), self.stored.get("runs_of_other_code", [])
        if self.stored.get("code") != digest:
            begun = (path.parent for path in self.folder.rglob(self.PROGRESS_FILE))
            of_other_code = sorted(path.relative_to(self.folder).as_posix() for path in begun)
        if of_other_code and not accepts_other_code:
            raise DeadEnd(
                f"the code has changed since the runs in {self.folder} were made: choose another "
                "--save folder, or keep them, marked as such, with --resume"
            )
        if of_other_code:
            listed = markdown(", ".join(of_other_code))
            self.results.remarks.append(f"Not made by today's code: {listed}.")
        return {"code": digest, "runs_of_other_code": of_other_code}


def _mean_the_same(kind: type[RunFlags], first: Settings, second: Settings) -> bool:
    """Compare settings with their defaults filled in, but for those that are free to change."""
    kind = kind.with_extensions()
    free = kind.on_resume("free")
    stored = [kind.resolve(settings).stored() for settings in (first, second)]
    return all(stored[0][name] == stored[1][name] for name in kind.fields().keys() - free)


def _digest_of_code() -> str:
    """Hash all code that a result depends on, with any algorithm that was added from outside.

    Comments and docstrings do not count.
    """
    edit_detection.digest.cache_clear()
    root = Path(utils.__file__).parent
    scripts = [root / f"{name}.py" for name in _DECIDING_FILES]
    folders = [path for name in _DECIDING_FOLDERS for path in sorted(root.glob(f"{name}/*.py"))]
    classes = sorted(
        edit_detection.digest(kind)
        for kind in evolution.ALGORITHMS.values()
        if kind.__module__ != evolution.__name__
    )
    return "".join([edit_detection.digest_of(scripts + folders), *classes])


class _Tee(io.StringIO):
    """Writes to a log and to the screen."""

    def __init__(self, *files: Any) -> None:
        super().__init__()
        self.files = files

    def write(self, text: str) -> int:
        for file in self.files:
            encoding = file.encoding or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
        return len(text)
