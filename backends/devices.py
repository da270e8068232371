"""Whether a GPU that PyTorch lists can be used, and joining torchrun's processes."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from utils import UserError, first_line, rank, say, world_size


def usable(index: int) -> torch.device:
    """That GPU, or else the CPU."""
    if not (fault := _gpu_fault(index)):
        return torch.device("cuda", index)
    if world_size() > 1:  # the other processes would go on with their GPUs, and wait for this one
        raise UserError(f"PyTorch cannot use GPU {index} ({fault}): start torchrun without it")
    say(f"note: PyTorch cannot use GPU {index} ({fault}); using the CPU")
    return torch.device("cpu")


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
        return first_line(error)
    return None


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
