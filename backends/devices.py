"""Whether a GPU that PyTorch lists can be used."""

import warnings

import torch

from utils import UserError, first_line, say, world_size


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
