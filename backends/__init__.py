"""How a network is run fast. This folder is internal: its names may change in any release."""

from dataclasses import replace

import torch
from torch import nn

import parallel
from backends import check, threads
from backends.cpu import Cpu
from backends.cuda import Cuda
from backends.plain import Backend, Work
from runtime import say

__all__ = ["Backend", "Work", "choose"]


def fastest(device: torch.device) -> type[Backend]:
    return Cuda if device.type == "cuda" else Cpu


def choose(net: nn.Module, work: Work, asked: str = "auto") -> Backend:
    """The fastest back end that gives the plain definition's results on this device."""
    if work.device.type == "cpu":
        threads.sleep_when_crowded()
    if asked == "plain":
        return Backend(net, work)
    kind = fastest(work.device)
    if work.device.type == "meta" or not (why := _fault(kind, net, work)):  # meta has no values
        return kind(net, work)
    work = replace(work, without=frozenset(kind.PARTS))
    if not kind.PARTS or (why := _fault(kind, net, work)):
        say(f"note: the fast path fails on {work.device} ({why}); using --backend plain")
        return Backend(net, work)
    for part in kind.PARTS:  # each comes back if it passes, together with those before it
        with_it = replace(work, without=work.without - {part})
        if why := _fault(kind, net, with_it):
            kind.report_loss(part, why)
        else:
            work = with_it
    return kind(net, work)


def _fault(kind: type[Backend], net: nn.Module, work: Work) -> str | None:
    """All processes must take the same path, so a fault in one counts for all."""
    fault = check.fault(kind, net.to(work.device), work)
    # Reading the sum also raises if the fault has left the GPU unusable.
    if parallel.total(torch.tensor(float(fault is not None), device=work.device)):
        return fault or "in another process"
    return None
