"""Sharing work among the processes that torchrun starts. In a single process, all is a no-op."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if world_size() == 1:
        yield
        return
    # The others wait while the first process downloads. A dead one is noticed without a timeout.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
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
