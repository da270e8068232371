"""What every script needs of the operating system: messages, safe files, devices and torchrun."""

import errno
import json
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

_T = TypeVar("_T")
_COMMANDS = {"train_search": "evnas-search", "train_final": "evnas-train"}
_COMMANDS |= {"train_imagenet": "evnas-train-imagenet", "evaluate": "evnas-evaluate"}
_COMMANDS |= {"experiment": "evnas-experiment"}


class UserError(ValueError):
    """Bad input, or a run that cannot go on. The scripts show it as one line."""


class DeadEnd(UserError):
    """A run that would fail again if it were resumed."""


def has(extension: str) -> bool:
    """Whether this folder or file of evnas is here. The core may have been copied without it."""
    return (Path(__file__).parent / extension).exists()


def need(extension: str, what: str) -> None:
    if not has(extension):
        raise UserError(f"{what} needs {extension} of evnas: copy it into {Path(__file__).parent}")


def mix_seed(*keys: int) -> int:
    """One seed from, say, (seed, epoch): a resumed epoch then draws what it would have."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


# Messages.


def say(text: str) -> None:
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
    text = f"{figures[name]:.2f} %"
    if ends := figures.get(f"{name}_interval"):
        text += " (95 % interval {:.1f} to {:.1f})".format(*ends)
    return text


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def command(script: str, *arguments: object) -> str:
    """A script's command line as this user types it: in a checkout, or as installed."""
    start = f"python {script}.py"
    if "." in __name__:
        start = _COMMANDS.get(script, f"python -m evnas.{script}")
    return " ".join([start, *map(quoted, arguments)])


def quoted(argument: object) -> str:
    """In double quotes where it needs any, since cmd.exe knows no others."""
    word = str(argument)
    if shlex.quote(word) == word or (os.name != "nt" and set(word) & set('"$`\\!')):
        return shlex.quote(word)
    return f'"{word}"'


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Tells `one_line_errors` which flags decide the memory of what happens within."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("advice", advice)
        raise


def _interrupt(number: int, frame: Any) -> None:
    """A handler by which a scheduler's request to stop is treated as Ctrl-C is."""
    raise KeyboardInterrupt(number)


def stop_quietly(worker: int) -> None:
    """A cluster's SIGTERM reaches a loader's workers too, whose death would hide our advice."""

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loader may send another
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a script's main: what the user can mend ends it with a line, not a traceback."""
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

    def __call__(self, items: Iterable[_T], total: int) -> Iterator[_T]:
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


# Files. They are replaced atomically, and reading one runs no code.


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


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


# The device.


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
    if not has("backends/"):
        return torch.device("cuda", index)
    from backends import devices

    return devices.usable(index)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Around a run. Afterwards, torch's generators and cuDNN's settings are the caller's again."""
    cudnn, on_gpu = torch.backends.cudnn, device.type == "cuda" or torch.cuda.is_initialized()
    with ExitStack() as afterwards:
        # One seed gives one result only if no kernel is picked by its timing, or sums in any order.
        for name, value in ("benchmark", False), ("deterministic", True):
            afterwards.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        if world_size() > 1:
            need("backends/", "torchrun")
            from backends import devices

            afterwards.enter_context(devices.group(device))
        with torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)):
            yield


# torchrun's processes. Without it, all this does nothing.


def is_main() -> bool:
    """Only the first process prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def main_first() -> Iterator[None]:
    """Each machine's first process goes ahead, so that a data set is downloaded once."""
    first = os.environ.get("LOCAL_RANK", "0") == "0"
    if world_size() > 1 and not first:
        dist.barrier()
    yield
    if world_size() > 1 and first:
        dist.barrier()


def total(x: Tensor) -> Tensor:
    """Sum a tensor over the processes, in place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def sum_each(tensors: list[Tensor]) -> None:
    """Likewise for many tensors, in one message."""
    sums = total(torch.cat([x.flatten() for x in tensors])).split([x.numel() for x in tensors])
    for x, part in zip(tensors, sums, strict=True):
        x.copy_(part.view(x.shape))


def gather(value: Any) -> list[Any]:
    """Every process's value."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def measure_each(
    measure: Callable[[Any], Any], items: Sequence[Any], device: torch.device, bar: Progress
) -> np.ndarray:
    """measure(item) for every item, each computed by one of the processes."""
    finest = torch.float32 if device.type == "mps" else torch.float64
    values = torch.zeros(len(items), dtype=finest, device=device)
    mine = range(rank(), len(items), world_size())
    for n in bar(mine, len(mine)):
        values[n] = measure(items[n])
    return total(values).cpu().double().numpy()


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's floating-point tensors."""
    if world_size() > 1:  # the sum of its values and the others' zeros
        sum_each([x if rank() == 0 else x.zero_() for x in tensors if x.is_floating_point()])
