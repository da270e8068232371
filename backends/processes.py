"""Joining the processes that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from utils import UserError, rank, world_size


@contextmanager
def group(device: torch.device) -> Iterator[None]:
    # The others wait while the first process downloads. A dead one is noticed without a timeout.
    timeout = timedelta(hours=1)
    store, *_ = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, with the dead processes' addresses in it, so each start
    # has keys of its own. Only on one machine do all processes have the same count of restarts.
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") if here == world_size() else 0
    start = store.add(f"starts/{restarts}/{rank()}", 1)
    store = dist.PrefixStore(f"{restarts}/{start}", store)
    store.set(f"device/{rank()}", device.type)
    kinds = [store.get(f"device/{n}").decode() for n in range(world_size())]
    if len(set(kinds)) > 1:
        raise UserError(f"some processes see no GPU: their devices are {', '.join(kinds)}")
    nccl = device.type == "cuda" and dist.is_nccl_available()  # which it is not on Windows
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        device_id=device if nccl else None,  # or a barrier would take the GPU numbered as its rank
        store=store,
        rank=rank(),
        world_size=world_size(),
        timeout=timeout,
    )
    yield
    dist.barrier()
    dist.destroy_process_group()  # not after an error, when it could wait for the others
