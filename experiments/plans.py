"""An experiment's plan: the settings of all its runs, as experiment.json stores them."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import utils
from loading import migration, score_columns
from runtime.fitness import Fitness
from runtime.presets import Settings, words
from runtime.run_files import FORMAT, of_known_format
from runtime.run_flags import RunFlags
from train_search import SearchFlags
from utils import UserError

_PATHS = ("dataset", "data", "table", "splits_of", "weights", "supernet")
SUPERNET_CLASS = "Supernet"  # in a row from Python, the key of a subclass of train_search.Supernet


@dataclass
class Plan:
    """Its paths are absolute, so that it continues from any working directory."""

    name: str
    rows: dict[str, Settings]  # the flags of each row of the table, by the row's label
    seeds: list[int]
    folder: str  # where the experiment was when these paths were stored
    training: Settings | None = None  # the flags of --train, if that was given
    # As experiment.py's flags of these names:
    table: str | None = None
    column: str | None = None
    repeats: int | None = None
    sample: int | None = None
    minimise: list[str] | None = None
    maximise: list[str] | None = None
    python_rows: list[str] | None = None  # the labels of the rows that have a user's own code
    code: dict[str, Settings] = field(default_factory=dict)  # their functions and classes

    def with_code(self, rows: dict[str, Settings]) -> Self:
        """Take the functions and classes of these rows, and keep them apart from what is stored."""
        code = {
            label: {k: x for k, x in row.items() if holds_code(x)} for label, row in rows.items()
        }
        code = {label: objects for label, objects in code.items() if objects}
        if missing := set(self.python_rows or []) - code.keys():
            raise UserError(f"the row {min(missing)} has your own code: pass it again, from Python")
        plain = {
            label: {name: x for name, x in row.items() if name not in code.get(label, {})}
            for label, row in self.rows.items()
        }
        return replace(self, rows=plain, python_rows=list(code) or None, code=code)

    def row(self, label: str) -> Settings:
        """Return a row's settings, with its functions."""
        code = self.code.get(label, {})
        return self.rows[label] | {name: x for name, x in code.items() if name != SUPERNET_CLASS}

    def stored(self) -> Settings:
        return {name: x for name, x in asdict(replace(self, code={})).items() if name != "code"}

    def is_minimised(self, column: str) -> bool:
        return score_columns.is_minimised(column, self.minimise, self.maximise)

    def moved_to(self, folder: Path) -> Self:
        """Follow a project that has been moved: a path that is gone may have moved along."""

        def moved(path: Any) -> Any:
            if not (path and os.path.isabs(path)) or os.path.exists(path):
                return path
            if Path(path).anchor != Path(self.folder).anchor:  # another drive, on Windows
                return path
            there = os.path.normpath(folder.resolve() / os.path.relpath(path, self.folder))
            return there if os.path.exists(there) else path

        def with_moved_paths(settings: Settings) -> Settings:
            return {name: moved(x) if name in _PATHS else x for name, x in settings.items()}

        return replace(
            self,
            rows={label: with_moved_paths(row) for label, row in self.rows.items()},
            folder=str(folder.resolve()),
            training=self.training and with_moved_paths(self.training),
            table=moved(self.table),
        )


def read_stored(folder: Path) -> Settings:
    """Return the content of a folder's experiment.json, with its "plan" as a Plan, or else {}."""
    if not (path := folder / "experiment.json").is_file():
        return {}
    content = of_known_format(utils.read_json(path), path)
    if content["format"] < FORMAT:
        content = migration.upgraded_experiment(content)
    return content | {"plan": Plan(**content["plan"]).moved_to(folder)}


def with_absolute_paths(settings: Settings, flags: RunFlags) -> Settings:
    """Return settings that mean the same in any directory. `flags` are those settings, resolved."""
    resolved = {x: getattr(flags, x) for x in ("dataset", "data", "start_from") if x in settings}
    paths = {x: settings[x] for x in _PATHS if settings.get(x) and x not in resolved}
    return settings | resolved | {x: str(Path(p).expanduser().resolve()) for x, p in paths.items()}


def search_rows(
    plan: Plan,
    defaults: Settings,
    given: Settings,
    rows: dict[str, Settings],
    unused_by: Callable[[Any], dict[str, str]] = lambda flags: flags.unused(),
) -> dict[str, Settings]:
    """Check and complete the rows of searches. A row's own flags win over those `given` to all.

    A given flag goes to the rows that can use it, and is refused if none can.
    """
    whole = {label: _with_table(plan, defaults | given | row) for label, row in rows.items()}
    flags = {label: SearchFlags.resolve(settings) for label, settings in whole.items()}
    unused = {label: unused_by(one) for label, one in flags.items()}
    for label, row in rows.items():
        flags[label].refuse_unused(row, unused[label])
    for name, value in given.items():
        if all(words(row.get(name, value)) == words(value) for row in rows.values()):
            takers = list(rows)
        elif not (takers := [label for label, row in rows.items() if name not in row]):
            raise UserError(f"each row of {plan.name} sets its own --{name}: leave it out")
        if all(name in unused[label] for label in takers):
            flags[takers[0]].refuse_unused({name: value}, unused[takers[0]])
    searched = {x for one in flags.values() for x in getattr(one, "searched_columns", [])}
    if unread := {*(plan.minimise or []), *(plan.maximise or [])} - searched - {plan.column}:
        raise UserError(f"this experiment neither searches nor ranks by a column {min(unread)}")
    data = {"data": SearchFlags.data}
    return {label: with_absolute_paths(data | whole[label], flags[label]) for label in rows}


def _with_table(plan: Plan, settings: Settings) -> Settings:
    """Give a row that searches on some columns the experiment's table, and their directions."""
    if not plan.table:
        return settings
    flags: Any = SearchFlags.resolve({"table": plan.table} | settings)
    if not (columns := flags.searched_columns):
        return settings
    directions = {"minimise": plan.minimise or [], "maximise": plan.maximise or []}
    directions = {name: [x for x in given if x in columns] for name, given in directions.items()}
    return {"table": plan.table} | {name: x for name, x in directions.items() if x} | settings


def usable(kind: type[RunFlags], settings: Settings) -> Settings:
    """Return a run's settings without the common flags that it has no use for."""
    unused = kind.resolve(settings).unused()
    return {name: x for name, x in settings.items() if name not in unused}


def quoted_flags(kind: type[RunFlags], text: str, option: str) -> Settings:
    """Parse flags that came in quotes. A backslash is no escape, so Windows paths stay whole."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        settings = kind.parse(None, list(lexer))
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


def custom_rows(texts: list[str], from_python: Settings | None = None) -> dict[str, Settings]:
    """Parse --settings. Each text is "NAME: FLAGS", or else flags that are also the row's label."""
    rows: dict[str, Settings] = {}
    for text in map(str.strip, texts):
        label, flags = text or "defaults", text
        if named := re.fullmatch(r"([^-].*?):(?:\s*(--.*))?", text, re.DOTALL):
            label, flags = named[1].strip(), named[2] or ""
        settings = quoted_flags(SearchFlags, flags, "--settings")
        if rows.setdefault(label, settings) != settings or label in (from_python or {}):
            raise UserError(f"two rows are named {label}")
    for label, row in (from_python or {}).items():
        rows[label] = {name: x for name, x in row.items() if name != SUPERNET_CLASS}
    return rows


def python_row(label: str, row: Any) -> Settings:
    """Return a row that came from Python, as a dict of settings."""
    if isinstance(row, type):
        row = {SUPERNET_CLASS: row}
    elif callable(row):
        row = {"fitness": row}
    kind = row.get(SUPERNET_CLASS, Fitness) if isinstance(row, dict) else None
    if not (isinstance(kind, type) and issubclass(kind, Fitness)):
        raise UserError(
            f"the row {label} must be a function of a cell, a subclass of train_search.Supernet, "
            "or a dict of settings"
        )
    if name := min(row.keys() & {"seed", "save", "resume", "log"}, default=None):
        raise UserError(f"the row {label} cannot have {name}, which the experiment sets")
    return row


def holds_code(value: Any) -> bool:
    return any(map(callable, words(value)))


def refuse_untested(training: Settings) -> None:
    if training.get("train_on_all"):
        raise UserError("an experiment compares test accuracies: leave out --train_on_all")
