"""Sharing work, and the machine, with other processes. Without torchrun, most is a no-op."""

import errno
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

_ALONE = ContextVar("alone", default=False)


def rank() -> int:
    return 0 if _ALONE.get() else int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return 1 if _ALONE.get() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def _alone() -> Iterator[None]:
    """Within this, each process works on a task of its own, as if there were no others."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if world_size() == 1:
        yield
        return
    # The others wait while the first process downloads. A dead one is noticed without a timeout.
    timeout = timedelta(hours=1)
    store, *_ = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, with the dead processes' addresses in it, so each start
    # has keys of its own. Only on one machine do all processes have the same count of restarts.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") if _neighbours() == world_size() else 0
    start = store.add(f"starts/{restarts}/{rank()}", 1)
    nccl = device.type == "cuda" and dist.is_nccl_available()  # which it is not on Windows
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        device_id=device if nccl else None,  # or a barrier would take the GPU numbered as its rank
        store=dist.PrefixStore(f"{restarts}/{start}", store),
        rank=rank(),
        world_size=world_size(),
        timeout=timeout,
    )
    yield
    dist.barrier()
    dist.destroy_process_group()  # not after an error, when it could wait for the others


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


def _gather(value: Any) -> list[Any]:
    """Every process's value."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def _stop_quietly(_worker: int) -> None:
    """A cluster's SIGTERM reaches a loader's workers too, whose death would hide our advice."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _can_fork() -> bool:
    """Whether copies of this process could train side by side. None can once autograd saw a GPU."""
    allowed = sys.platform == "linux" and not multiprocessing.current_process().daemon
    spare_cores = world_size() == 1 and min(torch.get_num_threads(), _cores()) > 1
    return allowed and spare_cores and not torch.accelerator.is_available()


def _share_out(task: Callable[[str], Any], keys: list[str], fork: bool) -> Iterator[dict[str, Any]]:
    """Yields {key: task(key)} as they get done, by a fork for each core or torchrun's processes."""
    if fork and keys:
        yield from DataLoader(  # its workers have one thread each, and end when we do
            cast(Dataset[str], keys),
            batch_size=None,
            collate_fn=lambda key: {key: task(cast(str, key))},
            num_workers=min(len(keys), torch.get_num_threads(), _cores()),
            worker_init_fn=_stop_quietly,
            multiprocessing_context="fork",
        )
        return
    for first in range(0, len(keys), world_size()):
        mine = keys[first + rank() :][:1]
        with _alone():
            done = {key: task(key) for key in mine}
        yield {key: value for part in _gather(done) for key, value in part.items()}


def sum_gradients(parameters: Iterable[Tensor]) -> None:
    """In one message. Unlike DistributedDataParallel, it minds no unused weights in a cell."""
    if world_size() > 1:
        grads = [p.grad for p in parameters if p.grad is not None]
        _assign(grads, total(torch.cat([grad.flatten() for grad in grads])))


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's floating-point tensors."""
    if world_size() > 1:
        floats = [x for x in tensors if x.is_floating_point()]
        flat = torch.cat([x.flatten() for x in floats])
        dist.broadcast(flat, 0)
        _assign(floats, flat)


def _assign(tensors: list[Tensor], flat: Tensor) -> None:
    for x, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        x.copy_(part.view(x.shape))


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


def _cores() -> int:
    """This process's share of the cores that its job may use."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _group_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    cores = [math.ceil(int(words[0]) / int(words[-1])) for words in quotas]
    return min([allowed, *cores]) // _neighbours()


def _memory() -> float:
    """This process's share of the bytes that its job may use."""
    groups = _group_limits("memory", "memory.max", "memory.limit_in_bytes")
    limits = [math.inf, *(int(words[0]) for words in groups)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits) / _neighbours()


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
