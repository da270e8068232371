"""A run's folder, as the run writes it. resuming.py reads it."""

import csv
import io
import json
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

import utils
from runtime.datasets import Catalog, Data
from runtime.flags import RunFlags, Settings
from utils import DeadEnd, UserError, say

FORMAT = 2  # of a run's files
# The settings that a resumed run may amend. Its config.json then has the new values.
AMENDABLE = {*"dataset epochs generations minutes finalists finalist_steps finalist_madds".split()}
_FILES = ("config.json", "splits.csv", "history.jsonl", "checkpoint.pt", "result.json")
_OF_SPLITS = ("listing", "drawn", "scale", "spec")  # what config.json has of a Catalog


def _as_json(content: Any, indent: int | None = None) -> str:
    """JSON has no -inf, the score of a cell that is ruled out, so that becomes null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT} | content
    if utils.is_main():
        path.parent.mkdir(parents=True, exist_ok=True)
        utils.write_atomically(path, _as_json(content, 1).encode())
    return content


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()]


def _resuming() -> Any:
    utils.need("runtime/resuming.py", "--resume")
    from runtime import resuming

    return resuming


def resumed_flags(kind: type[RunFlags], script: str, given: Settings) -> Any:
    """None for a new run."""
    return _resuming().flags_of(kind, script, given) if given.get("resume") else None


class RunFolder:
    """A run's files as it goes. The history is written from the checkpoint, which alone decides."""

    def __init__(self, script: str, flags: RunFlags, label: str) -> None:
        self.script, self.flags = script, flags
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(flags.resume or flags.save or f"runs/{label}-{stamp}")
        self.earlier = _resuming().open_run(self.path) if flags.resume else None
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
        self.settings = self.flags.stored()
        fixed = sorted(self.settings.keys() - self.flags.free() - AMENDABLE)
        # What tells this run's checkpoint from another's.
        self.identity = {name: self.settings[name] for name in fixed}
        if data:
            self.identity["data_fingerprint"] = data.fingerprint
        with ExitStack() as afterwards:
            if utils.is_main():
                self._lock(afterwards)
            if self.earlier:
                _resuming().take_up(self, data, owner)
            else:
                self._begin(device, data)
            if data:
                facts = {name: getattr(data.catalog, name) for name in _OF_SPLITS}
                self.record(data_fingerprint=data.fingerprint, splits=facts)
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
        self.record(**self.settings | about, processes=utils.world_size())
        if data and utils.is_main():
            self.write_splits(data.catalog)

    def _how_to_continue(self) -> str:
        if self.settings != vars(self.flags):  # some are objects
            return f"the same call, with resume={str(self.path)!r}"
        if utils.world_size() > 1:
            return f"the same torchrun command, with --resume {utils.quoted(self.path)}"
        return utils.command(self.script, "--resume", self.path)

    def record(self, **facts: Any) -> None:
        """Keep config.json up to date."""
        if _as_json(self.config | facts) != _as_json(self.config):
            self.config = write_json(self.path / "config.json", self.config | facts)

    def save(self, state: dict[str, Any]) -> None:
        if utils.is_main():
            buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error code
            torch.save(state | {"format": FORMAT, "identity": self.identity}, buffer)
            utils.write_atomically(self.path / "checkpoint.pt", buffer.getvalue())
            self.write_history(state)

    def write_history(self, state: dict[str, Any]) -> None:
        lines = "".join(_as_json(line) + "\n" for line in state["history"])
        utils.write_atomically(self.path / "history.jsonl", lines.encode())

    def write_splits(self, found: Catalog) -> None:
        text = io.StringIO()
        table = csv.writer(text)
        table.writerow(["split", "image", "label", "class", "group", "digest"])
        for split, x in found.splits.items():
            for name, label, group in zip(x.names, x.labels, x.groups, strict=True):
                row = split, name, str(label), found.classes[label], group, x.digests.get(name, "")
                # A spreadsheet runs text that begins so, unless a ' comes first.
                table.writerow(f"'{x}" if re.match(r"[=+\-@\t\r']", x) else x for x in row)
        content = text.getvalue().encode("utf-8-sig", "surrogateescape")
        utils.write_atomically(self.path / "splits.csv", content)

    def draw(self) -> None:
        if utils.is_main() and utils.has("visualize.py"):
            import visualize

            if visualize.available():
                visualize.draw_run(self.path)
