"""Sharing work among the processes of torchrun. Without it, all this does nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ALONE = ContextVar("alone", default=False)


def rank() -> int:
    return 0 if _ALONE.get() else int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return 1 if _ALONE.get() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def alone() -> Iterator[None]:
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
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") if here == world_size() else 0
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


def gather(value: Any) -> list[Any]:
    """Every process's value."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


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
