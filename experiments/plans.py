"""An experiment's plan: the settings of all its runs, as experiment.json stores them."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import utils
from loading import migration
from runtime.presets import Settings
from runtime.run_files import FORMAT, of_known_format
from runtime.run_flags import RunFlags
from train_search import SearchFlags
from utils import UserError

_PATHS = ("dataset", "data", "table", "splits_of", "weights")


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


def search_rows(common: Settings, rows: dict[str, Settings]) -> dict[str, Settings]:
    """Check and complete the rows of searches, given the flags that are common to them.

    A common flag goes to the rows that can use it, and is refused if none can.
    """
    flags = {label: SearchFlags.resolve(common | row) for label, row in rows.items()}
    for label, row in rows.items():
        flags[label].refuse_unused(row)
    unused_by_all = set(common).intersection(*(one.unused() for one in flags.values()))
    next(iter(flags.values())).refuse_unused({name: common[name] for name in unused_by_all})
    common = {"data": SearchFlags.data} | common
    return {label: with_absolute_paths(common | row, flags[label]) for label, row in rows.items()}


def usable(settings: Settings) -> Settings:
    """Return a row's settings without the common flags that its search has no use for."""
    unused = SearchFlags.resolve(settings).unused()
    return {name: x for name, x in settings.items() if name not in unused}


def quoted_flags(kind: type[RunFlags], text: str, option: str) -> Settings:
    """Parse flags that came in quotes. A backslash is no escape, so Windows paths stay whole."""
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
    """Parse --settings. Each text is a row's flags, and also its label."""
    return {x.strip() or "defaults": quoted_flags(SearchFlags, x, "--settings") for x in texts}
