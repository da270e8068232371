"""What the user is told: lines of progress, notes, and errors of one line."""

import contextlib
import errno
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

T = TypeVar("T")
_COMMANDS = {"train_search": "evnas-search", "train_final": "evnas-train"}
_COMMANDS |= {"train_imagenet": "evnas-train-imagenet", "evaluate": "evnas-evaluate"}
_COMMANDS |= {"experiment": "evnas-experiment"}


class UserError(ValueError):
    """Bad input, or a run that cannot go on. The scripts show it as one line."""


class DeadEnd(UserError):
    """A run that would fail again if it were resumed."""


def is_main() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_main():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def no_effect(given: Iterable[str], reasons: Mapping[str, str]) -> list[str]:
    """A line for each given setting that has a reason to be without effect."""
    return [f"--{name} has no effect {reasons[name]}" for name in sorted(reasons.keys() & given)]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def millions(count: float) -> str:
    return f"{np.format_float_positional(count / 1e6, 3, fractional=False, trim='-')} M"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def command(script: str, *arguments: object) -> str:
    """A script's command line as this user types it: in a checkout, or as installed."""
    installed = __name__.count(".") > 1
    start = _COMMANDS.get(script, f"python -m evnas.{script}")
    start = start if installed else f"python {script}.py"
    return " ".join([start, *map(quoted, arguments)])


def quoted(argument: object) -> str:
    """In double quotes where it needs any, since cmd.exe knows no others."""
    word = str(argument)
    if shlex.quote(word) == word or (os.name != "nt" and set(word) & set('"$`\\!')):
        return shlex.quote(word)
    return f'"{word}"'


@contextlib.contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Tells `one_line_errors` which flags decide the memory of what happens within."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("advice", advice)
        raise


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt(number)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a script's main: what the user can mend ends it with a line, not a traceback."""
    try:
        with contextlib.ExitStack() as afterwards:
            # A scheduler's request to stop is treated as Ctrl-C is. Other threads get no signals.
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, _interrupt)
                afterwards.callback(signal.signal, signal.SIGTERM, before)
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
            text = f"the GPU failed ({first_line(error)}): try again with --backend plain"
        elif isinstance(error, RuntimeError):
            raise
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            text = "the disk is full: free some space"
        sys.exit(" ".join([f"error: {text.rstrip('.')}.", *getattr(error, "__notes__", [])]))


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
