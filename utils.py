"""Messages to the user, errors, and files that are written safely."""

import csv
import errno
import io
import json
import multiprocessing
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import torch
from tqdm import tqdm

_T = TypeVar("_T")
# What each script is called once evnas is installed.
_COMMANDS = {
    "train_search": "evnas-search",
    "train_final": "evnas-train",
    "train_imagenet": "evnas-train-imagenet",
    "evaluate": "evnas-evaluate",
    "experiment": "evnas-experiment",
}
_WARM_UP_STEPS = 4  # which a GPU needs to record a step. They say nothing about the later ones.
_RETRY_SECONDS = (0.1, 0.5, 2, 5)  # the waits for a file that Windows cannot replace yet
program: str | None = None  # the file that this process runs, if evnas reads its command line


class UserError(ValueError):
    """Bad input, or a run that cannot go on. The scripts print it as one line."""


class DeadEnd(UserError):
    """An error that would come again if the run were resumed, so no command to resume is shown."""


class Busy(UserError):
    """Another process holds the lock that this one wanted."""


def mix_seed(*keys: int) -> int:
    """Combine numbers such as (seed, epoch) into one seed.

    Seeding each epoch this way lets a resumed run draw the same numbers as an unbroken one.
    """
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


# Messages.


def is_main() -> bool:
    """Tell whether this process prints and writes files. Under torchrun only the first does."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print a line, with escapes for any character that the console cannot show."""
    if is_main():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def millions(count: float) -> str:
    return f"{np.format_float_positional(count / 1e6, 3, fractional=False, trim='-')} M"


def accuracy(figures: dict[str, Any], name: str) -> str:
    """Format the accuracy `figures[name]`, with its 95 % interval if there is one."""
    text = f"{figures[name]:.2f} %"
    if ends := figures.get(f"{name}_interval"):
        text += " (95 % interval {:.1f} to {:.1f})".format(*ends)
    return text


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def command_line(argv: Sequence[str] | None) -> Sequence[str]:
    """Return a script's arguments. If they are this process's own, remember its program."""
    global program
    if argv is not None:
        return argv
    program = sys.argv[0]
    return sys.argv[1:]


def command_of_program(*arguments: object) -> str:
    """Return a command line for the user's own program, which passes its flags on to evnas."""
    return " ".join(["python", *map(quoted, [program, *arguments])])


def command(script: str, *arguments: object) -> str:
    """Return a script's command line as this user types it, in a checkout or an installation."""
    start = f"python {script}.py"
    if "." in __name__:
        start = _COMMANDS.get(script, f"python -m evnas.{script}")
    return " ".join([start, *map(quoted, arguments)])


def quoted(argument: object) -> str:
    """Quote an argument for a shell. Double quotes are preferred, as cmd.exe knows no others."""
    word = str(argument)
    if shlex.quote(word) == word or (os.name != "nt" and set(word) & set('"$`\\!')):
        return shlex.quote(word)
    return f'"{word}"'


# Errors and interruptions.


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Attach advice to an out-of-memory error in this block, for `one_line_errors` to print."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("advice", advice)
        raise


def _interrupt(number: int, frame: Any) -> None:
    """Treat a scheduler's SIGTERM like Ctrl-C."""
    raise KeyboardInterrupt(number)


def stop_quietly(worker: int) -> None:
    """Make a DataLoader's worker end silently on SIGTERM.

    A cluster sends that signal to the workers too, and their tracebacks would hide the command that
    resumes the run.
    """

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loader may send another
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    end_with_parent()


def end_with_parent() -> None:
    """Make this worker process end as soon as its parent does, even if that is killed."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=wait, args=[parent], daemon=True).start()


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End a script with one line, and no traceback, on an error that the user can fix."""
    try:
        with ExitStack() as afterwards:
            if threading.current_thread() is threading.main_thread():  # others get no signals
                before = signal.signal(signal.SIGTERM, _interrupt)
                afterwards.callback(signal.signal, signal.SIGTERM, before)
            yield
    except KeyboardInterrupt as stop:
        print(" ".join(["\ninterrupted.", *getattr(stop, "__notes__", [])]), file=sys.stderr)
        sys.exit(143 if stop.args == (signal.SIGTERM,) else 130)
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        text = " ".join(str(error).split())
        exhausted = re.search("can't allocate|CUDA error: out of memory", text)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or exhausted:
            usual = "in a new run, lower --init_channels, --layers, --num_cells or --image_size"
            text = f"out of memory: {getattr(error, 'advice', usual)}"
        elif isinstance(error, RuntimeError) and re.search(r"(CUDA|cuDNN) error|\[CUDA\]", text):
            text = f"the GPU failed ({first_line(error)}): try again with --backend plain"
        elif isinstance(error, RuntimeError):
            raise
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            text = "the disk is full: free some space"
        sys.exit(" ".join([f"error: {text.rstrip('.')}.", *getattr(error, "__notes__", [])]))


class Progress:
    """A progress bar for a loop that runs `rounds` times. It estimates their total time once."""

    def __init__(self, what: str, rounds: int = 1) -> None:
        self.what, self.rounds = what, rounds
        self.estimates_time = True  # until the estimate has been printed

    def __call__(self, items: Iterable[_T], total: int) -> Iterator[_T]:
        hidden = None if is_main() else True  # None: hidden where stderr is not a terminal
        bar = tqdm(items, self.what, total, leave=False, delay=1, disable=hidden)
        warm_up = _WARM_UP_STEPS if total > 5 * _WARM_UP_STEPS else 1
        for done, item in enumerate(bar, 1):
            yield item
            if done <= warm_up:
                start = time.monotonic()
            elif self.estimates_time and (elapsed := time.monotonic() - start) > 5:
                expected = duration(elapsed / (done - warm_up) * total * self.rounds)
                say(f"{self.what} will take about {expected} in all")
                self.estimates_time = False


# Files. They are replaced atomically, and reading one runs no code.


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that it holds its old or its new content, whenever the process dies."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _rename_over(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _rename_over(source: Path, target: Path) -> None:
    """Rename a file over another. Windows refuses that while any program is reading the other."""
    for seconds in _RETRY_SECONDS:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(seconds)
    os.replace(source, target)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` for this block. Unless told to `wait` for it, raise Busy.

    On a file system that is read-only or has no locks, the block runs without one. A lock that
    consists of a file's existence would outlive a killed job, and refuse that job for ever.
    """
    with ExitStack() as afterwards:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False)
            afterwards.enter_context(lock)
        except filelock.Timeout:
            raise Busy(f"another process is running in {path.parent}: see {path}") from None
        except (OSError, NotImplementedError):
            pass
        yield


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def write_csv(path: Path, rows: Iterable[Iterable[Any]], encoding: str = "utf-8") -> None:
    """Write rows so that a spreadsheet shows their text, and never runs it as a formula."""

    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"[=+\-@\t\r']", value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    write_atomically(path, text.getvalue().encode(encoding, "surrogateescape"))
