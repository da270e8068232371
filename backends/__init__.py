"""How a network is run fast. This folder is internal: its names may change in any release."""

import torch
from torch import nn

import parallel
import utils
from backends import check, threads
from backends.cpu import Cpu
from backends.cuda import Cuda
from backends.plain import Backend, Work

__all__ = ["Backend", "Work", "choose"]


def _fastest(device: torch.device) -> type[Backend]:
    return Cuda if device.type == "cuda" else Cpu


def choose(net: nn.Module, work: Work, asked: str = "auto") -> Backend:
    """The fastest back end that gives the plain definition's results on this device."""
    if work.device.type == "cpu":
        threads.sleep_when_crowded()
    if asked == "plain":
        return Backend(net, work)
    kind = _fastest(work.device)
    if work.device.type != "meta":  # which has no values to compare
        fault = check.fault(kind, net.to(work.device), work)
        if parallel.total(torch.tensor(float(fault is not None), device=work.device)):
            why = fault or "in another process"
            utils.say(f"note: the fast path fails on {work.device} ({why}); using --backend plain")
            return Backend(net, work)
    return kind(net, work)
