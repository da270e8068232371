"""A run's folder, and all of resuming: which settings hold, and what the checkpoint must match."""

import contextlib
import dataclasses
import errno
import io
import json
import math
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

import legacy
import parallel
from runtime import UserError, messages, say, storage

# The settings that a resumed run may amend. Its config.json then has the new values.
_AMENDABLE = {"dataset", "epochs", "generations", "finalists", "finalist_steps", "finalist_madds"}


def mix_seed(*keys: int) -> int:
    """One seed from, say, (seed, epoch): a resumed epoch then draws what it would have."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def continues(given: dict[str, Any]) -> bool:
    """With one folder as --save and --resume, a job that is started again finds its run."""
    if not given.get("resume"):
        return False
    folder = Path(given["resume"]).expanduser()
    return not _saves_to(given, folder) or (folder / "config.json").exists()


def _saves_to(given: dict[str, Any], folder: Path) -> bool:
    save = given.get("save")
    return bool(save and Path(save).expanduser().resolve() == folder.resolve())


def resumed_settings(kind: Any, script: str, given: dict[str, Any]) -> Any:
    """The flags of the run in given['resume']. The other given settings must agree with them."""
    folder = Path(given["resume"]).expanduser()
    if given.get("save") and not _saves_to(given, folder):
        raise UserError(f"--save contradicts --resume: the run continues in {folder}")
    before = _recorded_settings(kind, script, folder)
    # A run goes on with the kind of device it had. Under torchrun each process picks its own.
    if parallel.world_size() > 1:
        before["device"] = (before["device"] or "").partition(":")[0] or None
    before |= {"gpu": None, "device": None if "gpu" in given else before["device"]}
    if "precision" in given:
        before["no_amp"] = False
    flags = kind.resolve(before | given)
    for name, now in flags.stored().items():
        was = before[name]
        if name in given.keys() - kind.free() - _AMENDABLE and was != now:
            raise UserError(f"--{name} {now} contradicts {folder}, which has {was}")
    return flags


def _recorded_settings(kind: Any, script: str, folder: Path) -> dict[str, Any]:
    config = storage.read_json(path) if (path := folder / "config.json").is_file() else None
    if not isinstance(config, dict) or "script" not in config:
        raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
    storage.check_format(config, path)
    if config["script"] != script:
        other = messages.command(str(config["script"]), "--resume", folder)
        raise UserError(f"{folder} holds another script's run; use: {other}")
    settings = {}
    for name, one in ((one.name, one) for one in dataclasses.fields(kind)):
        if name not in config and not one.kw_only and name not in kind.free():
            raise UserError(f"{path} has been edited: it lacks {name}")
        settings[name] = value = config.get(name, legacy.SETTINGS.get(name, one.default))
        if value is None and one.type in (int, float, str):
            raise UserError(f"{path} has been edited: its {name} is empty")
        unwritable = one.type is Any and not isinstance(value, str | list | None)
        if rule := "text" if unwritable else kind.broken_rule(one, value):
            raise UserError(f"{path} has been edited: {name} must be {rule}, not {value!r}")
    return settings


def has_same_data(folder: Path, kind: Any, load: Any, amended: dict[str, Any]) -> bool:
    """Whether load(flags, device) gives the images with which the run in this folder began."""
    config = storage.read_json(folder / "config.json")
    with contextlib.redirect_stdout(io.StringIO()):
        flags = resumed_settings(kind, config["script"], amended | {"resume": folder, "gpu": None})
        return load(flags, torch.device("cpu")).fingerprint == config.get("data_fingerprint")


class RunFolder:
    """A run's files. Everything else is written from the checkpoint, so it alone decides."""

    FILES = ("config.json", "history.jsonl", "checkpoint.pt", "result.json")

    def __init__(self, script: str, save: str | None, resume: str | None, label: str) -> None:
        self.script, self.resuming = script, resume is not None
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(resume or save or f"runs/{label}-{stamp}")
        self._identity: dict[str, Any] = {}  # what tells this run's checkpoint from another's
        self._unsaved: dict[str, Any] | None = None
        self._facts: dict[str, Any] = {}
        self._next_save = 0.0
        if not self.resuming:
            self._check_free()

    def _check_free(self) -> None:
        if self.path.is_file():
            raise UserError(f"--save {self.path} is a file; name a folder")
        # Only the first process looks: the others could see the files that it has just written.
        if messages.is_main() and any((self.path / name).exists() for name in self.FILES):
            raise UserError(f"{self.path} already holds a run: --resume it, or --save elsewhere")

    @contextmanager
    def open(
        self,
        settings: dict[str, Any],
        device: torch.device,
        data: str,
        fixed: Iterable[str] = (),
        from_python: bool = False,
    ) -> Iterator[Any]:
        """Begin or continue the run: gives its checkpoint, or None. `data` is a fingerprint.

        The checkpoint must agree with the `fixed` settings. `from_python`: some are objects.
        """
        self.path = Path(parallel.gather(str(self.path))[0])  # each process has drawn a name
        self.config = self.path / "config.json"
        self._identity = {name: settings[name] for name in sorted(fixed)}
        self._identity["data_fingerprint"] = data or None
        with self._locked():
            state = self._resume(settings, data) if self.resuming else None
            if not self.resuming:
                self._begin(settings, device, data)
            count = parallel.world_size()
            say(f"device: {device}, {count} processes" if count > 1 else f"device: {device}")
            say(f"{'resuming' if self.resuming else 'saving to'} {self.path}")
            try:
                yield state
            except BaseException as error:
                if not isinstance(error, messages.DeadEnd):
                    error.add_note(f"To continue: {self._how_to_continue(from_python)}")
                raise
            finally:
                self._flush()

    def open_for(self, flags: Any, device: torch.device, data: str) -> AbstractContextManager[Any]:
        """`open`, for a script's flags."""
        stored = flags.stored()
        from_python = not isinstance(flags.dataset, str) or stored != vars(flags)
        fixed = stored.keys() - flags.free() - _AMENDABLE
        return self.open(stored, device, data, fixed, from_python)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not messages.is_main():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("ab") as file:
            if not _lock(file):
                raise UserError(f"another process is running in {self.path}")
            try:
                yield
            finally:
                with suppress(OSError):  # Windows keeps a file that is open
                    (self.path / ".lock").unlink()

    def _begin(self, settings: dict[str, Any], device: torch.device, data: str) -> None:
        self._check_free()  # again, since loading the data took a while
        versions = {"python": platform.python_version(), "numpy": np.__version__}
        versions["torch"] = str(torch.__version__)
        about = {"script": self.script, "versions": versions, "data_fingerprint": data}
        where = {"device": str(device), "processes": parallel.world_size()}
        self.write("config.json", settings | about | where)

    def _resume(self, settings: dict[str, Any], data: str) -> Any:
        config, checkpoint = storage.read_json(self.config), self.path / "checkpoint.pt"
        if "data_fingerprint" not in config:
            raise UserError(f"{self.config} has been edited: it has no fingerprint")
        if data and config["data_fingerprint"] not in (data, ""):  # "" if none was needed
            raise UserError(f"the data has changed since the run in {self.path} began")
        state = storage.load_tensors(checkpoint) if checkpoint.exists() else None
        if state is not None:
            with self.fitting():
                storage.check_format(state, checkpoint)
                for name, was in state.get("identity", {}).items():
                    now = self._identity.get(name, was)
                    if was != now and not (name == "data_fingerprint" and None in (was, now)):
                        raise ValueError(f"its {name} is {was}, not {now}")
                name = "generations" if "generations" in settings else "epochs"
                if settings.get(name, math.inf) < (done := len(state["history"])):
                    asked = f"--{name} {settings[name]}"
                    raise UserError(f"{asked} contradicts {self.path}, which has {done} already")
                self._write_history(state["history"])
        amended = {name: settings[name] for name in _AMENDABLE & settings.keys()}
        amended["data_fingerprint"] = data or config["data_fingerprint"]
        # A run from before a setting existed has no entry for it.
        changed = {k: x for k, x in amended.items() if (x or None) != (config.get(k) or None)}
        if changed:
            parallel.gather(None)  # all have read the old one
            if messages.is_main() and changed.keys() != {"dataset"}:  # it is unfinished again
                (self.path / "result.json").unlink(missing_ok=True)
            self.write("config.json", config | changed)
            parallel.gather(None)  # so that none of them finds the old result
        return state

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Around whatever takes the checkpoint apart."""
        try:
            yield
        except UserError:
            raise
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise messages.DeadEnd(
                f"{self.path / 'checkpoint.pt'} does not fit config.json, which has been edited "
                f"or is another run's ({messages.first_line(error)})"
            ) from None

    def _how_to_continue(self, from_python: bool) -> str:
        if from_python:
            return f"the same call, with resume={str(self.path)!r}"
        if parallel.world_size() > 1:
            return f"the same torchrun command, with --resume {messages.quoted(self.path)}"
        return messages.command(self.script, "--resume", self.path)

    def save(self, state: dict[str, Any]) -> None:
        """Write the checkpoint, and history.jsonl from its `history`."""
        self._unsaved = state
        self._flush()

    def save_soon(self, state: dict[str, Any]) -> None:
        """Both files grow with the run. Saved like this, they take at most a tenth of its time."""
        self._unsaved = state
        if time.monotonic() > self._next_save:
            self._flush()

    def _flush(self) -> None:
        state, self._unsaved, start = self._unsaved, None, time.monotonic()
        if state is not None and messages.is_main():
            buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error code
            torch.save({"format": storage.FORMAT, "identity": self._identity} | state, buffer)
            storage.write_atomically(self.path / "checkpoint.pt", buffer.getvalue())
            self._write_history(state["history"])
            self._next_save = start + 10 * (time.monotonic() - start)

    def record(self, **facts: Any) -> None:
        """Keep config.json's account of how the run goes up to date."""
        if messages.is_main() and facts != self._facts:
            self._facts = facts
            storage.write_json(self.config, storage.read_json(self.config) | facts)

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        self._flush()
        return storage.write_json(self.path / name, content)

    def _write_history(self, history: list[dict[str, Any]]) -> None:
        if messages.is_main():
            lines = "".join(json.dumps(line) + "\n" for line in history)
            storage.write_atomically(self.path / "history.jsonl", lines.encode())


def _lock(file: IO[bytes]) -> bool:
    """False if another process has it. The system frees it when this one ends, however it ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # the other errors are of file systems that have no locks
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
