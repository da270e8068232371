"""A job's share of the machine: its device, its cores and its memory."""

import math
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

import parallel
from runtime import UserError, messages, say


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
        return messages.first_line(error)
    return None


def own_generators(device: torch.device) -> AbstractContextManager[None]:
    """A run seeds torch's generators. Afterwards, they are the caller's again."""
    on_gpu = device.type == "cuda" or torch.cuda.is_initialized()
    return torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def _group_limits(controller: str, *names: str, root: Path = Path("/")) -> Iterator[list[str]]:
    """The words in these files of this job's cgroup and of those above it, in version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            for level in Path(group), *Path(group).parents:
                folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                files = [folder / name for name in names if (folder / name).is_file()]
                words = " ".join(file.read_text() for file in files).split()
                if words and words[0].isdecimal():  # else there is no limit
                    yield words


def _neighbours() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores() -> int:
    """This process's share of the cores that its job may use."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _group_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    cores = [math.ceil(int(words[0]) / int(words[-1])) for words in quotas]
    return min([allowed, *cores]) // _neighbours()


def memory_for_images(device: torch.device) -> float:
    """In bytes: half of this process's share of the job's memory, or half of the GPU's."""
    groups = _group_limits("memory", "memory.max", "memory.limit_in_bytes")
    limits = [math.inf, *(int(words[0]) for words in groups)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory * _neighbours())
    return min(limits) / _neighbours() / 2


def stop_quietly(_worker: int) -> None:
    """A cluster's SIGTERM reaches a loader's workers too, whose death would hide our advice."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def can_fork() -> bool:
    """Whether copies of this process could train side by side. None can once autograd saw a GPU."""
    allowed = sys.platform == "linux" and not multiprocessing.current_process().daemon
    spare_cores = parallel.world_size() == 1 and min(torch.get_num_threads(), cores()) > 1
    return allowed and spare_cores and not torch.accelerator.is_available()


def share_out(task: Callable[[str], Any], keys: list[str], fork: bool) -> Iterator[dict[str, Any]]:
    """Yields {key: task(key)} as they get done, by a fork for each core or torchrun's processes."""
    if fork and keys:
        yield from DataLoader(  # its workers have one thread each, and end when we do
            cast(Dataset[str], keys),
            batch_size=None,
            collate_fn=lambda key: {key: task(cast(str, key))},
            num_workers=min(len(keys), torch.get_num_threads(), cores()),
            worker_init_fn=stop_quietly,
            multiprocessing_context="fork",
        )
        return
    for first in range(0, len(keys), parallel.world_size()):
        mine = keys[first + parallel.rank() :][:1]
        with parallel.alone():
            done = {key: task(key) for key in mine}
        yield {key: value for part in parallel.gather(done) for key, value in part.items()}
