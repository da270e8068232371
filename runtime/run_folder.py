"""The folder that a run writes as it goes."""

import copy
import io
import os
import pickle
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import utils
from runtime import devices, extensions, provenance, resuming, run_files
from runtime.datasets import Catalog, Data
from runtime.presets import Settings
from runtime.run_files import FORMAT, Run
from runtime.run_flags import RunFlags
from utils import DeadEnd, UserError, say

Log = Callable[[dict[str, Any]], Any]  # gets each line of a run's history
_FILES = ("config.json", "splits.csv", "history.jsonl", "checkpoint.pt", "result.json")
_OF_SPLITS = ("listing", "drawn", "scale", "spec")  # the fields of a Catalog that config.json has


class RunFolder:
    """Only the checkpoint says how far a run has come. history.jsonl is written from it."""

    def __init__(self, flags: RunFlags, label: str, log: Log | None = None) -> None:
        """Without --save or --resume, the folder's name begins with `label`."""
        if not (log is None or callable(log)):
            raise UserError(f"log must be a function that takes a line of the history, not {log!r}")
        self.flags, self._log = flags, log
        self.started = time.perf_counter()  # when this process took the run up
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(flags.resume or flags.save or f"runs/{label}-{stamp}")
        self.resumed = resuming.open_run(self.path) if flags.resume else None
        self.config: Settings = {}
        self.code = provenance.of_run(flags)
        self._unsaved: dict[str, Any] | None = None
        self._next_save = 0.0
        self._has_tried_loading = False
        if self.resumed:
            before = self.resumed.config.get("code")
            provenance.check_continues(before, self.code, self.path, flags.without_own_code)
        else:
            self._check_free()

    def _check_free(self) -> None:
        if self.path.is_file():
            raise UserError(f"--save {self.path} is a file; name a folder")
        # Only the first process looks: the others could see the files that it has just written.
        if utils.is_main() and any((self.path / name).exists() for name in _FILES):
            raise UserError(f"{self.path} already holds a run: --resume it, or --save elsewhere")

    def stored_splits(self) -> Catalog | None:
        return self.resumed.splits(self.flags) if self.resumed else None

    def is_finished(self) -> bool:
        return (self.path / "result.json").exists()

    @contextmanager
    def open(self, device: torch.device, data: Data | None, owner: Any) -> Iterator[None]:
        """Lock the folder, and begin a new run or load the stored state into `owner`."""
        self.path = Path(devices.gather(str(self.path))[0])  # each process has drawn a name
        self.settings = self.flags.stored()
        # The settings that can never change. They tell this run's checkpoint from another's.
        changeable = self.flags.on_resume("free") | self.flags.on_resume("amend")
        self.identity = {k: x for k, x in sorted(self.settings.items()) if k not in changeable}
        if data:
            self.identity["data_fingerprint"] = data.fingerprint
        with ExitStack() as afterwards:
            if utils.is_main():
                self._lock(afterwards)
            if self.resumed:
                self._resume(self.resumed, data, owner)
            else:
                self._begin(device, data)
            if data:
                facts = {name: getattr(data.catalog, name) for name in _OF_SPLITS}
                self.record(data_fingerprint=data.fingerprint, splits=facts)
            count = devices.world_size()
            say(f"device: {device}, {count} processes" if count > 1 else f"device: {device}")
            say(f"{'resuming' if self.resumed else 'saving to'} {self.path}")
            try:
                yield
            except BaseException as error:
                if not isinstance(error, DeadEnd):
                    error.add_note(f"To continue: {self._how_to_continue()}")
                raise
            finally:
                self._flush()

    def _lock(self, afterwards: ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        afterwards.enter_context(utils.locked(self.path / ".lock", wait=False))
        for name in _FILES:  # what a killed process was writing
            for partial in self.path.glob(f".{name}*.partial"):
                partial.unlink()

    def _begin(self, device: torch.device, data: Data | None) -> None:
        self._check_free()  # again, since loading the data took a while
        versions = {
            "python": platform.python_version(),
            "numpy": np.__version__,
            "torch": str(torch.__version__),
        }
        about = {"script": self.flags.SCRIPT, "versions": versions, "device": str(device)}
        self.record(**self.settings | about, processes=devices.world_size(), code=self.code)
        if data and utils.is_main():
            run_files.write_splits(self.path, data.catalog)
            extensions.list_files(self.flags, data.catalog, self.path)

    def _resume(self, run: Run, data: Data | None, owner: Any) -> None:
        """Load the checkpoint into `owner`, and bring the folder's files up to date."""
        self.config = run.config
        if data and self.config.get("data_fingerprint") not in (data.fingerprint, None):
            raise UserError(f"the data has changed since the run in {self.path} began")
        has_checkpoint = run.file.exists()
        if has_checkpoint:
            resuming.restore(owner, run, self.identity, self.settings)
        devices.gather(None)  # waits until every process has read the files as they were
        amended = {name: self.settings[name] for name in self.flags.on_resume("amend")}
        changed = {k for k, x in amended.items() if (x or None) != (self.config.get(k) or None)}
        has_old_format = self.config.get("format") != FORMAT
        if utils.is_main():
            if changed - {"dataset"}:  # with more generations, say, the run is unfinished again
                (self.path / "result.json").unlink(missing_ok=True)
            if data and (has_old_format or not (self.path / "splits.csv").exists()):
                run_files.write_splits(self.path, data.catalog)
            if has_checkpoint and has_old_format:
                self.save(run.checkpoint)
            elif has_checkpoint:
                run_files.write_history(self.path, run.checkpoint["history"])
        self.record(**amended, format=FORMAT)
        if not self.is_finished() and (before := self.config.get("code")) != self.code:
            self.record(code=self.code, earlier_code=[*self.config.get("earlier_code", []), before])
        devices.gather(None)  # waits, so that no process finds the old result

    def _how_to_continue(self) -> str:
        has_objects = self.settings != vars(self.flags)  # some settings are Python objects
        if has_objects or (self.code["own"] and not utils.program):
            return f"the same call in the same program, with resume={str(self.path)!r}"
        if devices.world_size() > 1:
            return f"the same torchrun command, with --resume {utils.quoted(self.path)}"
        if self.code["own"]:
            return utils.command_of_program("--resume", self.path)
        return utils.command(self.flags.SCRIPT, "--resume", self.path)

    def record(self, **facts: Any) -> None:
        """Add these entries to config.json."""
        if run_files.as_json(self.config | facts) != run_files.as_json(self.config):
            self.config = run_files.write_json(self.path / "config.json", self.config | facts)

    def save(self, state: dict[str, Any]) -> None:
        """Write the checkpoint, and the history that is in it."""
        self._unsaved = None
        if utils.is_main():
            buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error code
            torch.save(state | {"format": FORMAT, "identity": self.identity}, buffer)
            if self.code["own"] and not self._has_tried_loading:
                self._try_loading(buffer.getvalue())
            utils.write_atomically(self.path / "checkpoint.pt", buffer.getvalue())
            run_files.write_history(self.path, state["history"])

    def log(self, line: dict[str, Any]) -> None:
        """Hand a saved line of the history to the user's function, if there is one."""
        if self._log and utils.is_main():
            self._log(copy.deepcopy(line))

    def _try_loading(self, checkpoint: bytes) -> None:
        """A subclass's state may hold objects that are refused on resuming. Find that out now."""
        try:
            torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise DeadEnd(
                "this run could not be resumed: a state_dict may hold only tensors, numbers, "
                "text, and lists and dicts of those. Convert arrays with torch.from_numpy"
            ) from None
        self._has_tried_loading = True

    def save_soon(self, state: dict[str, Any]) -> None:
        """Save now or later, so that saving takes at most a tenth of the run's time."""
        self._unsaved, start = state, time.monotonic()
        if start > self._next_save:
            self.save(state)
            self._next_save = start + 10 * (time.monotonic() - start)

    def _flush(self) -> None:
        if self._unsaved is not None:
            self.save(self._unsaved)

    def write_result(self, result: dict[str, Any]) -> dict[str, Any]:
        self._flush()
        return run_files.write_json(self.path / "result.json", result)

    def prediction_command(self) -> str:
        """Return the command that classifies an image with the network that was trained here."""
        if any(place.startswith(("operations.", "model.")) for place in self.code["own"]):
            call = f"checkpoints.load({str(self.path)!r}).predict(IMAGE)"
            return f"{call}, in a program that has your own code"
        return utils.command("evaluate", "--weights", self.path, "--predict", "IMAGE")

    def draw(self) -> None:
        if utils.is_main():
            extensions.draw_pictures(self.path)
