"""A run's folder, and all of resuming: which settings hold, and what the checkpoint must match."""

import csv
import dataclasses
import io
import json
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import torch

import utils
from runtime.datasets import Catalog, Data, Source
from runtime.flags import DataFlags, RunFlags, Settings
from utils import DeadEnd, UserError, say

FORMAT = 2  # of a run's files
_Flags = TypeVar("_Flags", bound=RunFlags)
# The settings that a resumed run may amend. Its config.json then has the new values.
_AMENDABLE = {"dataset", "epochs", "generations", "finalists", "finalist_steps", "finalist_madds"}
_FILES = ("config.json", "splits.csv", "history.jsonl", "checkpoint.pt", "result.json")
_OF_SPLITS = ("listing", "drawn", "scale", "spec")  # what config.json has of a Catalog


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT} | content
    if utils.is_main():
        path.parent.mkdir(parents=True, exist_ok=True)
        utils.write_atomically(path, json.dumps(content, indent=1).encode())
    return content


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()]


def _write_splits(path: Path, found: Catalog) -> None:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["split", "image", "label", "class", "group", "digest"])
    for split, x in found.splits.items():
        for name, label, group in zip(x.names, x.labels, x.groups, strict=True):
            row = split, name, str(label), found.classes[label], group, x.digests.get(name, "")
            # A spreadsheet runs text that begins so, unless a ' comes first.
            table.writerow(f"'{x}" if re.match(r"[=+\-@\t\r']", x) else x for x in row)
    utils.write_atomically(path, text.getvalue().encode("utf-8-sig", "surrogateescape"))


def _read_splits(path: Path, facts: dict[str, Any]) -> Catalog:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = [[x.removeprefix("'") for x in row] for row in csv.reader(file)][1:]
    try:
        sides, names, numbers, _, groups, digests = np.array(rows, object).T
        labels, known = numbers.astype(int), dict(zip(names, digests, strict=True))
    except ValueError:
        raise UserError(f"{path} is damaged: each row needs six fields and a label") from None
    images = Source(names, labels, groups, digests={k: x for k, x in known.items() if x})
    splits = {split: images.subset(sides == split) for split in dict.fromkeys(sides)}
    return Catalog(facts["spec"]["classes"], splits, **facts)


class Run:
    """What a run has written. The path is its folder, or a checkpoint that may lie anywhere."""

    def __init__(self, path: Path) -> None:
        self.file = path / "checkpoint.pt" if path.is_dir() else path
        self.folder = self.file.parent

    @cached_property
    def config(self) -> Settings:
        """Empty where there is none of ours."""
        path = self.folder / "config.json"
        there = path.is_file() and self.file.name == "checkpoint.pt"
        content = utils.read_json(path) if there else None
        return content if isinstance(content, dict) and "script" in content else {}

    @cached_property
    def checkpoint(self) -> Any:
        return _of_known_format(utils.load_tensors(self.file), self.file)

    def splits(self, flags: DataFlags) -> Catalog | None:
        """Without their images, which are where these flags say."""
        path, facts = self.folder / "splits.csv", self.config.get("splits")
        return _read_splits(path, facts) if facts and path.exists() else None


def _of_known_format(content: Any, path: Path) -> Any:
    if isinstance(content, dict) and content.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UserError(f"{path} was written by a newer evnas (format {content['format']})")
    return content


def open_run(path: Path) -> Run:
    """The one way to a run's settings, checkpoint and splits, whichever release wrote them."""
    run = Run(path)
    content = _of_known_format(run.config, run.folder / "config.json")
    if not content and run.file.is_file():
        content = run.checkpoint
    if not isinstance(content, dict) or content.get("format", FORMAT) == FORMAT:
        return run
    utils.need("loading/", f"{path}, which an earlier release wrote,")
    from loading import migration

    return migration.ReleasedRun(run)


def resumed_flags(kind: type[_Flags], script: str, given: Settings) -> _Flags | None:
    """Those of the run in given['resume'], with which the other given settings must agree.

    None for a new run. With one folder as --save and --resume, a job starts or finds its run.
    """
    if not given.get("resume"):
        return None
    folder = Path(given["resume"]).expanduser()
    if given.get("save") and Path(given["save"]).expanduser().resolve() != folder.resolve():
        raise UserError(f"--save contradicts --resume: the run continues in {folder}")
    if given.get("save") and not (folder / "config.json").exists():
        return None
    if not folder.is_dir() or not (config := open_run(folder).config):
        raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
    if config["script"] != script:
        other = utils.command(str(config["script"]), "--resume", folder)
        raise UserError(f"{folder} holds another script's run; use: {other}")
    before = {one.name: config.get(one.name, one.default) for one in dataclasses.fields(kind)}
    # A run goes on with the kind of device it had. Under torchrun each process picks its own.
    if utils.world_size() > 1:
        before["device"] = (before["device"] or "").partition(":")[0] or None
    before |= {"gpu": None, "device": None if "gpu" in given else before["device"]}
    if "precision" in given:
        before["no_amp"] = False
    flags = kind.resolve(before | given)
    for name, now in flags.stored().items():
        if name in given.keys() - kind.free() - _AMENDABLE and before[name] != now:
            raise UserError(f"--{name} {now} contradicts {folder}, which has {before[name]}")
    return flags


class RunFolder:
    """A run's files as it goes. The history is written from the checkpoint, which alone decides."""

    def __init__(self, script: str, flags: RunFlags, label: str) -> None:
        self.script, self.flags, self.settings = script, flags, flags.stored()
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(flags.resume or flags.save or f"runs/{label}-{stamp}")
        self.earlier = open_run(self.path) if flags.resume else None
        # What tells this run's checkpoint from another's.
        fixed = sorted(self.settings.keys() - flags.free() - _AMENDABLE)
        self.identity = {name: self.settings[name] for name in fixed}
        self.config: Settings = {}
        if not self.earlier:
            self._check_free()

    def _check_free(self) -> None:
        if self.path.is_file():
            raise UserError(f"--save {self.path} is a file; name a folder")
        # Only the first process looks: the others could see the files that it has just written.
        if utils.is_main() and any((self.path / name).exists() for name in _FILES):
            raise UserError(f"{self.path} already holds a run: --resume it, or --save elsewhere")

    def stored_splits(self) -> Catalog | None:
        return self.earlier.splits(self.flags) if self.earlier else None

    @contextmanager
    def open(self, device: torch.device, data: Data | None, owner: Any) -> Iterator[None]:
        """Within this the folder is ours. A resumed run's `owner` gets `load_state_dict`."""
        self.path = Path(utils.gather(str(self.path))[0])  # each process has drawn a name
        if data:
            self.identity["data_fingerprint"] = data.fingerprint
        with ExitStack() as afterwards:
            if utils.is_main():
                self._lock(afterwards)
            if self.earlier:
                self._resume(self.earlier, data, owner)
            else:
                self._begin(device, data)
            count = utils.world_size()
            say(f"device: {device}, {count} processes" if count > 1 else f"device: {device}")
            say(f"{'resuming' if self.earlier else 'saving to'} {self.path}")
            try:
                yield
            except BaseException as error:
                if not isinstance(error, DeadEnd):
                    error.add_note(f"To continue: {self._how_to_continue()}")
                raise

    def _lock(self, afterwards: ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            afterwards.enter_context(filelock.FileLock(lock := self.path / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"another process is running in {self.path}: see {lock}") from None
        except (OSError, NotImplementedError):  # this file system has no locks
            pass

    def _begin(self, device: torch.device, data: Data | None) -> None:
        self._check_free()  # again, since loading the data took a while
        versions = {"python": platform.python_version(), "numpy": np.__version__}
        versions["torch"] = str(torch.__version__)
        about = {"script": self.script, "versions": versions, "device": str(device)}
        self.record(**self.settings | about | _of_data(data), processes=utils.world_size())
        if data and utils.is_main():
            _write_splits(self.path / "splits.csv", data.catalog)

    def _resume(self, earlier: Run, data: Data | None, owner: Any) -> None:
        self.config, outdated = earlier.config, earlier.config.get("format") != FORMAT
        if data and self.config.get("data_fingerprint") not in (data.fingerprint, None):
            raise UserError(f"the data has changed since the run in {self.path} began")
        state = earlier.checkpoint if earlier.file.exists() else None
        if state is not None:
            self._restore(state, owner)
        utils.gather(None)  # all have read the files as they were
        amended = {name: self.settings[name] for name in _AMENDABLE & self.settings.keys()}
        changed = {k for k, x in amended.items() if (x or None) != (self.config.get(k) or None)}
        if utils.is_main():
            if changed - {"dataset"}:  # it is unfinished again
                (self.path / "result.json").unlink(missing_ok=True)
            if data and (outdated or not (self.path / "splits.csv").exists()):
                _write_splits(self.path / "splits.csv", data.catalog)
            if state is not None:
                (self.save if outdated else self._write_history)(state)
        self.record(**amended | _of_data(data), format=FORMAT)
        utils.gather(None)  # so that none of them finds the old result

    def _restore(self, state: Any, owner: Any) -> None:
        try:
            for name, was in state["identity"].items():
                if was != self.identity.get(name, was):
                    raise ValueError(f"its {name} is {was}, not {self.identity[name]}")
            name = "generations" if "generations" in self.settings else "epochs"
            if self.settings[name] < (done := len(state["history"])):
                asked = f"--{name} {self.settings[name]}"
                raise UserError(f"{asked} contradicts {self.path}, which has {done} already")
            owner.load_state_dict(state)
        except UserError:
            raise
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise DeadEnd(
                f"{self.path / 'checkpoint.pt'} does not fit config.json, which has been edited "
                f"or is another run's ({utils.first_line(error)})"
            ) from None

    def _how_to_continue(self) -> str:
        if self.settings != vars(self.flags):  # some are objects
            return f"the same call, with resume={str(self.path)!r}"
        if utils.world_size() > 1:
            return f"the same torchrun command, with --resume {utils.quoted(self.path)}"
        return utils.command(self.script, "--resume", self.path)

    def record(self, **facts: Any) -> None:
        """Keep config.json up to date."""
        if self.config | facts != self.config:
            self.config = write_json(self.path / "config.json", self.config | facts)

    def save(self, state: dict[str, Any]) -> None:
        if utils.is_main():
            buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error code
            torch.save(state | {"format": FORMAT, "identity": self.identity}, buffer)
            utils.write_atomically(self.path / "checkpoint.pt", buffer.getvalue())
            self._write_history(state)

    def _write_history(self, state: dict[str, Any]) -> None:
        lines = "".join(json.dumps(line) + "\n" for line in state["history"])
        utils.write_atomically(self.path / "history.jsonl", lines.encode())

    def draw(self) -> None:
        if utils.is_main() and utils.has("visualize.py"):
            import visualize

            if visualize.available():
                visualize.draw_run(self.path)


def _of_data(data: Data | None) -> Settings:
    if not data:
        return {}
    facts = {name: getattr(data.catalog, name) for name in _OF_SPLITS}
    return {"data_fingerprint": data.fingerprint, "splits": json.loads(json.dumps(facts))}
