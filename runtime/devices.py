"""The device that a run uses, and the communication between torchrun's processes."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from utils import Progress, UserError, first_line, say


def choose_device(gpu: int | None, name: str | None) -> torch.device:
    """Return the device that --gpu or --device names, or else the fastest on this machine."""
    gpus = torch.cuda.device_count()
    if gpu is not None:
        if name not in (None, "cuda", f"cuda:{gpu}"):
            raise UserError(f"--gpu {gpu} contradicts --device {name}")
        name = f"cuda:{gpu}"
    elif not name:
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UserError(f"--device {name} is not a device; choose cpu, cuda, cuda:N or mps")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError(f"--device {name}: this machine has no Apple GPU; use --device cpu")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or 0) + int(os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        raise UserError(f"there is no GPU {index}: PyTorch sees {gpus} here; use --device cpu")
    return _gpu_if_usable(index)


def _gpu_if_usable(index: int) -> torch.device:
    """Return that GPU if it works, and otherwise the CPU."""
    if not (fault := _gpu_fault(index)):
        return torch.device("cuda", index)
    if world_size() > 1:  # the other processes would go on with their GPUs, and wait for this one
        raise UserError(f"PyTorch cannot use GPU {index} ({fault}): start torchrun without it")
    say(f"note: PyTorch cannot use GPU {index} ({fault}); using the CPU")
    return torch.device("cpu")


def _gpu_fault(index: int) -> str | None:
    """Try a GPU. PyTorch also lists GPUs that its driver or its kernels do not support."""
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


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the type that --precision means here: `auto` is half precision on CUDA only."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Make a run repeatable, and restore the caller's generators and cuDNN settings after it."""
    cudnn, on_gpu = torch.backends.cudnn, device.type == "cuda" or torch.cuda.is_initialized()
    with ExitStack() as afterwards:
        # One seed gives one result only if no kernel is picked by its timing, or sums in any order.
        for name, value in ("benchmark", False), ("deterministic", True):
            afterwards.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        if world_size() > 1:
            afterwards.enter_context(process_group(device))
        with torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)):
            yield


# torchrun's processes. In a single process, all of these functions do nothing.


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Connect torchrun's processes for the length of this block."""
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


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def main_first() -> Iterator[None]:
    """Let each machine's first process run this block first, so that it alone downloads data."""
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
    """Sum each of these tensors over the processes, in place and in one message."""
    _copy_parts(total(_joined(tensors)), tensors)


def gather(value: Any) -> list[Any]:
    """Return the list of every process's value."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def measure_each(
    measure: Callable[[Any], Any], items: Sequence[Any], device: torch.device, bar: Progress
) -> np.ndarray:
    """Return `measure(item)` for every item. The processes divide the items among them."""
    finest = torch.float32 if device.type == "mps" else torch.float64
    values = torch.zeros(len(items), dtype=finest, device=device)
    mine = range(rank(), len(items), world_size())
    for n in bar(mine, len(mine)):
        values[n] = measure(items[n])
    return total(values).cpu().double().numpy()


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite these floating-point tensors with those of the first process."""
    if world_size() == 1:
        return
    floats = [x for x in tensors if x.is_floating_point()]
    message = _joined(floats)
    dist.broadcast(message, 0)
    _copy_parts(message, floats)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors])


def _copy_parts(joined: Tensor, tensors: list[Tensor]) -> None:
    for x, part in zip(tensors, joined.split([x.numel() for x in tensors]), strict=True):
        x.copy_(part.view(x.shape))
