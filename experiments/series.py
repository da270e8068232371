"""Runs an experiment's plan, continues it after a stop, and shares its folder among processes."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import utils
import visualize
from experiments import plans
from experiments.plans import Plan
from experiments.results import Record, Results, markdown
from loading import catalogs
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from runtime import devices, provenance, resuming, run_files, syntax
from runtime.presets import Settings
from runtime.run_flags import RunFlags
from train_final import TrainFlags
from utils import Busy, DeadEnd, UserError, say

_PROGRESS_FILES = "checkpoint.pt", "searches.json", "ranking.json"  # a run that has begun has one


class Unfinished(Exception):
    """A job needs a run that is not finished, and that is not this process's to do."""


class Experiment:
    """Its work is a list of jobs, such as one row with one seed.

    Each task of a job array does the jobs of its own seeds. The tables are of all finished jobs.
    """

    ROW: ClassVar[type[RunFlags]]  # the flags that a row of the plan holds

    def __init__(self, plan: Plan, folder: Path, overrides: Settings) -> None:
        """`overrides` are flags such as --gpu, which replace the plan's for this time."""
        self.plan, self.folder, self.overrides = plan, folder, overrides
        stored = plans.read_stored(folder)
        earlier = stored["plan"].seeds if stored else []
        self.own_seeds = list(dict.fromkeys(plan.seeds or [*earlier, *self.usual_seeds(plan)]))
        self.may_run = True  # False while the tables are collected
        self.remarks: list[str] = []
        self._finished: dict[Hashable, list[Record]] = {}  # by job
        self._begun = sorted(path.parent for path in folder.glob("[0-9]*/seed*/checkpoint.pt"))
        self._has_shown_a_run = False

    def usual_seeds(self, plan: Plan) -> list[int]:
        """Return the seeds to use if --seeds is not given."""
        raise NotImplementedError

    def jobs(self, seeds: list[int]) -> list[tuple[Any, ...]]:
        """Return the arguments of `do` for all the work of these seeds."""
        return [(label, seed) for seed in seeds for label in self.plan.rows]

    def do(self, label: str, seed: int) -> list[Record]:
        """Return a job's lines of the table. `once` runs what is missing, or raises Unfinished."""
        raise NotImplementedError

    def check_rows(self) -> None:
        """Refuse what would fail only when its row's turn has come."""

    def refresh(self) -> None:
        """Take in what other tasks have done, before the tables are collected."""

    def conclusions(self, results: Results) -> list[str]:
        """Return sentences to put below the table."""
        return []

    def curves(self, results: Results) -> Settings:
        """Return what results.json holds beside the rows."""
        return {"best_by_generation": results.curves}

    def write_more(self, results: Results) -> None:
        """Write any further tables."""

    def pictures(self, name: str) -> list[Path]:
        return [self.folder / f"{name}.png", self.folder / f"{name}.pdf"]

    def draw(self, results: Results) -> None:
        """Draw the experiment's pictures, if it has any."""

    def run(self, arguments: list[str], accepts_other_code: bool) -> None:
        """Check that the folder fits the plan, run what is left, and write the tables."""
        if self.folder.is_file():
            raise UserError(f"--save {self.folder} is a file; name a folder")
        if stored := plans.read_stored(self.folder):
            self._check_plan(stored["plan"])
        self._check_data()
        self.check_rows()
        with self.locked():
            self._join(arguments, accepts_other_code)
        try:
            self.measure()
        except BaseException as error:
            if not isinstance(error, DeadEnd):
                error.__notes__ = [f"To continue: {self._how_to_continue()}"]
            raise
        with self.locked():
            results = self._collect()
            figures = {"rows": results.rows} | self.curves(results)
            run_files.write_json(self.folder / "results.json", figures)
            table = results.write()
            self.write_more(results)
            if visualize.available() and utils.is_main():
                self.draw(results)
        say(f"\n{table}\nsaved in {self.folder}")

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other tasks from the files that all of them write."""
        return utils.locked(self.folder / ".lock")

    def measure(self) -> None:
        self.work_on(self.jobs(self.own_seeds))

    def work_on(self, jobs: list[tuple[Any, ...]]) -> None:
        for job in jobs:
            if self._records(job):
                self.write_tables()

    def write_tables(self) -> None:
        with self.locked():
            self._collect().write()

    def _records(self, job: tuple[Any, ...]) -> list[Record]:
        with contextlib.suppress(Unfinished):
            self._finished[job] = self._finished.get(job) or self.do(*job)
        return self._finished.get(job, [])

    def _collect(self) -> Results:
        """Return the results of all finished jobs, whichever task has done them."""
        self._add_seeds(plans.read_stored(self.folder))
        self.refresh()
        self.may_run = False
        try:
            records = [self._records(job) for job in self.jobs(self.plan.seeds)]
        finally:
            self.may_run = True
        results = Results(self.folder, [record for of_job in records for record in of_job])
        results.remarks = self.remarks + self.conclusions(results)
        if left := sum(not of_job for of_job in records):
            results.remarks.append(f"Not finished yet: {left} of {len(records)} runs.")
        return results

    def _add_seeds(self, stored: Settings) -> None:
        """Seeds are only ever added, so that no finished run leaves the table."""
        earlier = stored["plan"].seeds if stored else []
        self.plan = replace(self.plan, seeds=list(dict.fromkeys([*earlier, *self.own_seeds])))

    def _how_to_continue(self) -> str:
        own_seeds = [] if self.own_seeds == self.plan.seeds else ["--seeds", *self.own_seeds]
        arguments = "--resume", self.folder, *own_seeds
        if self.plan.code:
            return "run your program again"
        if not provenance.own_code():
            return utils.command("experiment", *arguments)
        return utils.command_of_program(*arguments) if utils.program else "run your program again"

    # The single runs.

    def row_folder(self, label: str) -> Path:
        name = re.sub(r"[^\w.]+", "-", label)[:60].strip("-")
        return self.folder / f"{list(self.plan.rows).index(label) + 1}-{name}"

    def run_folder(self, label: str, seed: int) -> Path:
        return self.row_folder(label) / f"seed{seed}"

    def begun_in(self, label: str) -> list[Path]:
        return [path for path in self._begun if path.parent == self.row_folder(label)]

    def settings(self, label: str, seed: int) -> Settings:
        """Return a run's flags. It keeps to the splits of an earlier run on the same data."""
        rows = self.plan.rows
        same_data = [x for x in rows if rows[x].get("dataset") == rows[label].get("dataset")]
        earlier = [path for other in (label, *same_data) for path in self.begun_in(other)]
        splits = {"splits_of": earlier[0]} if earlier else {}
        return self.plan.row(label) | {"seed": seed} | splits | self.overrides

    def once(self, run: Callable[..., Settings], folder: Path, settings: Settings) -> Settings:
        """Return a run's result, after starting or continuing it if it is not finished.

        Its output goes to log.txt. The first run's is shown too, for what it says about the data.
        """
        if (folder / "result.json").exists():
            return utils.read_json(folder / "result.json")
        with self.claimed(folder), (folder / "log.txt").open("a", 1, "utf-8") as log:
            say(f"== {folder}")
            output = log if self._has_shown_a_run else _Tee(log, sys.stdout)
            self._has_shown_a_run = True
            with contextlib.redirect_stdout(output):
                if self.overrides.get("without_own_code") and (folder / "config.json").exists():
                    settings = settings | {"without_own_code": True}  # which a new run refuses
                return run(**settings, save=str(folder), resume=str(folder))

    @contextlib.contextmanager
    def claimed(self, folder: Path) -> Iterator[None]:
        """Make the work in a folder this process's, or raise Unfinished."""
        if not self.may_run:
            raise Unfinished
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as afterwards:
            try:
                if devices.world_size() == 1:  # torchrun's processes work together
                    afterwards.enter_context(utils.locked(folder / ".claim", wait=False))
            except Busy:
                say(f"== {folder} is left to the process that is running it")
                raise Unfinished from None
            yield

    # What must still hold when an experiment continues.

    def _join(self, arguments: list[str], accepts_other_code: bool) -> None:
        """Begin the experiment, or add this command's seeds and rows to the one in the folder."""
        if stored := plans.read_stored(self.folder):
            self._check_plan(stored["plan"])  # again, as another task may have just begun it
        elif (self.folder / "results.json").exists():
            raise UserError(f"{self.folder} already holds results: choose another --save folder")
        self._add_seeds(stored)
        content = {"plan": self.plan.stored(), "arguments": stored.get("arguments", arguments)}
        content |= self._code_version(stored, accepts_other_code)
        run_files.write_json(self.folder / "experiment.json", content)

    def _check_plan(self, stored: Plan) -> None:
        """The plan may have gained rows at its end, and may name another device."""
        labels = list(self.plan.rows)[: len(stored.rows)]
        if not (
            stored.name == self.plan.name
            and list(stored.rows) == labels
            and [x for x in labels if x in self.plan.code] == (stored.python_rows or [])
            and all(_mean_the_same(self.ROW, stored.rows[x], self.plan.rows[x]) for x in labels)
            and _mean_the_same(TrainFlags, stored.training or {}, self.plan.training or {})
        ):
            raise UserError(f"{self.folder} holds another experiment: choose another --save folder")

    def _check_data(self) -> None:
        """The runs so far must have had today's images."""
        checked = set()
        for label, row in self.plan.rows.items():
            flags = LoadingFlags.of(row)
            begun = self.begun_in(label)
            if begun and not flags.named_set and flags.dataset not in checked:
                checked.add(flags.dataset)
                catalogs.path_of(flags)
                if not ParentRun(resuming.open_run(begun[0]), flags).same_data:
                    changed = f"the data has changed since the run in {begun[0]} began"
                    raise DeadEnd(f"{changed}: choose another --save folder")

    def _code_version(self, stored: Settings, accepts_other_code: bool) -> Settings:
        """Return what today's code is, and the list of the runs that other code has made."""
        own, of_other_code = provenance.own_code(), stored.get("runs_of_other_code", [])
        for label, objects in self.plan.code.items():
            own |= {f"{name} of {label}": provenance.described(x) for name, x in objects.items()}
        digest = syntax.short_hash(provenance.digest_of_files() + repr(own))
        if stored.get("code") != digest:
            begun = {x.parent for name in _PROGRESS_FILES for x in self.folder.rglob(name)}
            of_other_code = sorted(path.relative_to(self.folder).as_posix() for path in begun)
        if of_other_code and not accepts_other_code:
            raise DeadEnd(
                f"the code has changed since the runs in {self.folder} were made: choose another "
                "--save folder, or keep them, marked as such, with --resume"
            )
        # New runs must not lack own code that the earlier ones with their label had.
        if stored.get("own_code") and of_other_code and not self.overrides.get("without_own_code"):
            provenance.require_same_own_code(stored["own_code"], own, self.folder)
        if of_other_code:
            self.remarks.append(f"Not made by today's code: {markdown(', '.join(of_other_code))}.")
        return {"code": digest, "own_code": own, "runs_of_other_code": of_other_code}


def _mean_the_same(kind: type[RunFlags], first: Settings, second: Settings) -> bool:
    """Compare settings with their defaults filled in, but for those that are free to change."""
    kind = kind.with_extensions()
    free = kind.on_resume("free")
    stored = [kind.resolve(settings).stored() for settings in (first, second)]
    return all(stored[0][name] == stored[1][name] for name in kind.fields().keys() - free)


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
