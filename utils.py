"""What every script needs: one-line errors, run folders, safe loading, seeds and devices."""

import errno
import io
import json
import os
import pickle
import platform
import re
import shlex
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

import parallel

T = TypeVar("T")
FORMAT = 1  # of config.json, checkpoint.pt and result.json
# The settings that a resumed run may amend. Its config.json then has the new values.
_AMENDABLE = {"dataset", "epochs", "generations", "finalists", "finalist_steps", "finalist_madds"}
_COMMANDS = {"train_search": "evnas-search", "train_final": "evnas-train"}
_COMMANDS |= {
    name: f"evnas-{name.replace('_', '-')}" for name in ("train_imagenet", "evaluate", "experiment")
}


class UserError(ValueError):
    """Bad input, or a run that cannot go on. The scripts show it as one line."""


class _DeadEnd(UserError):
    """A run that would fail again if it were resumed."""


def is_main() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_main():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note_unused(given: Iterable[str], unused: set[str], space: str) -> None:
    for name in sorted(unused.intersection(given)):
        say(f"note: --{name} has no effect in the {space} space")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _millions(count: float) -> str:
    return f"{np.format_float_positional(count / 1e6, 3, fractional=False, trim='-')} M"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def command(script: str, *arguments: object) -> str:
    """A script's command line as this user types it: in a checkout, or as installed."""
    start = (
        _COMMANDS.get(script, f"python -m evnas.{script}") if __package__ else f"python {script}.py"
    )
    return " ".join([start, *map(_quoted, arguments)])


def _quoted(argument: object) -> str:
    """In double quotes where it needs any, since cmd.exe knows no others."""
    word = str(argument)
    if shlex.quote(word) == word or (os.name != "nt" and set(word) & set('"$`\\!')):
        return shlex.quote(word)
    return f'"{word}"'


@contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    """Tells `one_line_errors` which flags decide the memory of what happens within."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("advice", advice)
        raise


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """A scheduler's request to stop is treated as Ctrl-C is."""

    def interrupt(number: int, frame: Any) -> None:
        raise KeyboardInterrupt(number)

    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a script's main: what the user can mend ends it with a line, not a traceback."""
    try:
        with _sigterm_interrupts():
            yield
    except KeyboardInterrupt as interrupt:
        print(" ".join(["\ninterrupted.", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        sys.exit(143 if interrupt.args == (signal.SIGTERM,) else 130)
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        text = " ".join(str(error).split())
        exhausted = re.search("can't allocate|CUDA error: out of memory", text)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or exhausted:
            usual = "in a new run, lower --init_channels, the depth or --image_size"
            text = f"out of memory: {getattr(error, 'advice', usual)}"
        elif isinstance(error, RuntimeError) and re.search(r"(CUDA|cuDNN) error|\[CUDA\]", text):
            text = f"the GPU failed ({_first_line(error)}): try again with --backend plain"
        elif isinstance(error, RuntimeError):
            raise
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            text = "the disk is full: free some space"
        sys.exit(" ".join([f"error: {text.rstrip('.')}.", *getattr(error, "__notes__", [])]))


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT} | content
    if is_main():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(content, indent=1).encode())
    return content


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def check_format(content: dict[str, Any], path: Path) -> None:
    if not isinstance(content.get("format", 0), int):
        raise UserError(f"{path} has been edited: its format must be a whole number")
    if content.get("format", 0) > FORMAT:
        raise UserError(f"{path} was written by a newer evnas (format {content['format']})")


def load_tensors(path: Path) -> Any:
    """A torch file's content, on the CPU. It may hold only tensors and plain data."""
    with path.open("rb") as file:
        try:
            _verify_checksums(path)
            # Some trainers store their best accuracy as a numpy scalar.
            numbers = [type(np.dtype(kind)) for kind in ("f4", "f8", "i8")]
            scalars = [(target, name) for name, target in NUMPY_GLOBALS.items() if "scalar" in name]
            with torch.serialization.safe_globals([np.dtype, *numbers, *scalars]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise anything
            asked = str(error).partition("GLOBAL ")[2].split(" ")[0]
            why = f"it asks for {asked}, which is not allowed" if asked else "it is damaged"
            raise UserError(f"cannot load {path} as a PyTorch file: {why}") from None


def _verify_checksums(path: Path) -> None:
    """torch.load does not. Files from before torch 1.6, or saved without them, have none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile


# What pickled numpy values ask for, under numpy 1's names and numpy 2's.
NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.multiarray.{name}": example.__reduce__()[0]
    for core in ("core", "_core")
    for name, example in (("scalar", np.float64()), ("_reconstruct", np.empty(0)))
}


def unpickle(file: IO[bytes], path: Path, allowed: Mapping[str, Any]) -> Any:
    """Read a pickle that may refer to nothing but `allowed`, a map from 'module.name'."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise UserError(f"{path} asks for {module}.{name}, which is not allowed")
            return allowed[f"{module}.{name}"]

    try:
        return Restricted(file, encoding="latin1").load()
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged or not a pickle ({error})") from None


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
        if is_main() and any((self.path / name).exists() for name in self.FILES):
            raise UserError(
                f"{self.path} already holds a run: --resume it, or choose another --save folder"
            )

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
        self.path = Path(parallel._gather(str(self.path))[0])  # each process has drawn a name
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
                if not isinstance(error, _DeadEnd):
                    error.add_note(f"To continue: {self._how_to_continue(from_python)}")
                raise
            finally:
                self._flush()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not is_main():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("ab") as file:
            if not parallel._lock(file):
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
        config, checkpoint = read_json(self.path / "config.json"), self.path / "checkpoint.pt"
        if "data_fingerprint" not in config:
            raise UserError(f"{self.path / 'config.json'} has been edited: it has no fingerprint")
        if data and config["data_fingerprint"] not in (data, ""):  # "" if none was needed
            raise UserError(f"the data has changed since the run in {self.path} began")
        state = load_tensors(checkpoint) if checkpoint.exists() else None
        if state is not None:
            with self._fitting():
                check_format(state, checkpoint)
                for name, was in state.get("identity", {}).items():
                    now = self._identity.get(name, was)
                    if was != now and not (name == "data_fingerprint" and None in (was, now)):
                        raise ValueError(f"its {name} is {was}, not {now}")
                self._write_history(state["history"])
        amended = {name: settings[name] for name in _AMENDABLE & settings.keys()}
        amended["data_fingerprint"] = data or config["data_fingerprint"]
        # A run from before a setting existed has no entry for it.
        if changed := {
            name: x for name, x in amended.items() if (x or None) != (config.get(name) or None)
        }:
            parallel._gather(None)  # all have read the old one
            if is_main() and changed.keys() != {"dataset"}:  # the run is no longer finished
                (self.path / "result.json").unlink(missing_ok=True)
            self.write("config.json", config | changed)
        return state

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Around whatever takes the checkpoint apart."""
        try:
            yield
        except UserError:
            raise
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise _DeadEnd(
                f"{self.path / 'checkpoint.pt'} does not fit config.json, which has been edited "
                f"or is another run's ({_first_line(error)})"
            ) from None

    def _how_to_continue(self, from_python: bool) -> str:
        if from_python:
            return f"the same call, with resume={str(self.path)!r}"
        if parallel.world_size() > 1:
            return f"the same torchrun command, with --resume {_quoted(self.path)}"
        return command(self.script, "--resume", self.path)

    def save(self, state: dict[str, Any]) -> None:
        """Write the checkpoint, and history.jsonl from its `history`."""
        self._unsaved = state
        self._flush()

    def _save_soon(self, state: dict[str, Any]) -> None:
        """Both files grow with the run. Saved like this, they take at most a tenth of its time."""
        self._unsaved = state
        if time.monotonic() > self._next_save:
            self._flush()

    def _flush(self) -> None:
        state, self._unsaved, start = self._unsaved, None, time.monotonic()
        if state is not None and is_main():
            buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error code
            torch.save({"format": FORMAT, "identity": self._identity} | state, buffer)
            write_atomically(self.path / "checkpoint.pt", buffer.getvalue())
            self._write_history(state["history"])
            self._next_save = start + 10 * (time.monotonic() - start)

    def record(self, **facts: Any) -> None:
        """Keep config.json's account of how the run goes up to date."""
        if is_main() and facts != self._facts:
            self._facts = facts
            write_json(self.path / "config.json", read_json(self.path / "config.json") | facts)

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        self._flush()
        return write_json(self.path / name, content)

    def _write_history(self, history: list[dict[str, Any]]) -> None:
        if is_main():
            lines = "".join(json.dumps(line) + "\n" for line in history)
            write_atomically(self.path / "history.jsonl", lines.encode())


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()]


def mix_seed(*keys: int) -> int:
    """One seed from, say, (seed, epoch): a resumed epoch then draws what it would have."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def choose_device(gpu: int | None, name: str | None) -> torch.device:
    """The device that --gpu or --device names, or else the best there is."""
    gpus = torch.cuda.device_count()
    best = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    asked = f"--device {name}" if gpu is None else f"--gpu {gpu}"
    if gpu is not None and name not in (None, "cuda", f"cuda:{gpu}"):
        raise UserError(f"--gpu {gpu} contradicts --device {name}")
    kind, _, number = (name or best if gpu is None else f"cuda:{gpu}").partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UserError(f"{asked} is not a device; choose cpu, cuda, cuda:N or mps")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError(f"{asked}: this machine has no Apple GPU; use --device cpu")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or 0) + int(os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        raise UserError(f"there is no GPU {index}: PyTorch sees {gpus} here; use --device cpu")
    if fault := _gpu_fault(index):
        say(f"note: PyTorch cannot use GPU {index} ({fault}); using the CPU")
        return torch.device("cpu")
    # cudnn.benchmark stays off: it picks kernels by their timings, so runs would not repeat.
    return torch.device("cuda", index)


def _gpu_fault(index: int) -> str | None:
    """PyTorch also lists GPUs that its driver or its kernels are too old or too new for."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(index)
            x = torch.ones(1, 1, 1, 1, device=f"cuda:{index}")
            torch.conv2d(x, x).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        if "out of memory" in str(error):
            raise UserError(f"GPU {index} has no free memory: choose another with --gpu") from None
        return _first_line(error)
    return None


class Progress:
    """A bar for a loop that runs `rounds` times, and, as soon as it is known, their total time."""

    def __init__(self, what: str, rounds: int = 1) -> None:
        self.what, self.rounds, self.told = what, rounds, False

    def __call__(self, items: Iterable[T], total: int) -> Iterator[T]:
        hidden = None if is_main() else True  # None: hidden where stderr is not a terminal
        bar = tqdm(items, self.what, total, leave=False, delay=1, disable=hidden)
        for done, item in enumerate(bar):
            yield item
            if done == 0:  # the first step includes warming up
                start = time.monotonic()
            elif not self.told and (elapsed := time.monotonic() - start) > 5:
                expected = duration(elapsed / done * total * self.rounds)
                say(f"{self.what} will take about {expected} in all")
                self.told = True
