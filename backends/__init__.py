"""How a network is run fast: subclasses of runtime.training.Backend, and the choice of one."""

from dataclasses import replace

import torch
from torch import nn

import utils
from backends import check, probes, threads
from backends.cpu import Cpu
from backends.cuda import Cuda
from runtime.training import Backend, Verdict, Work

_ALL = "the fast path"


def fastest(device: torch.device) -> type[Cpu]:
    return Cuda if device.type == "cuda" else Cpu


def choose(net: nn.Module, work: Work) -> Backend:
    """The fastest back end that gives the plain definition's results on this device.

    It is checked unless the run's verdict covers all of this network's kinds of layers. What has
    failed for one network stays off for the later ones.
    """
    if work.device.type == "cpu":
        threads.sleep_when_crowded()
    kind, verdict, layers = fastest(work.device), work.verdict, check.kinds_of_layers(net, work)
    has_values = work.device.type != "meta"
    if has_values and _ALL not in verdict.failed and not layers <= verdict.checked:
        verdict.failed |= _failures(kind, net, work)
        verdict.checked |= layers
    return Backend(net, work) if _ALL in verdict.failed else kind(net, work)


def _failures(kind: type[Cpu], net: nn.Module, work: Work) -> set[str]:
    """The parts that this network must go without, or the whole back end."""

    def fault_without(parts: set[str]) -> str | None:
        return _fault(kind, net, replace(work, verdict=Verdict(failed=parts)))

    if not (why := fault_without(work.verdict.failed)):
        return set()
    off = set(kind.PARTS)
    if off <= work.verdict.failed or (why := fault_without(off)):
        utils.say(f"note: the fast path fails on {work.device} ({why}); using --backend plain")
        return {_ALL}
    # Each comes back if it passes, together with those before it.
    for part in (part for part in kind.PARTS if part not in work.verdict.failed):
        if why := fault_without(off - {part}):
            kind.report_loss(part, why)
        else:
            off.remove(part)
    return off


def _fault(kind: type[Cpu], net: nn.Module, work: Work) -> str | None:
    """All processes must take the same path, so a fault in one counts for all."""
    tried = probes.of(net.to(work.device), work, {*kind.PARTS})
    fault = next(filter(None, (check.fault(kind, *one) for one in tried)), None)
    # Reading the sum also raises if the fault has left the GPU unusable.
    if utils.total(torch.tensor(float(fault is not None), device=work.device)):
        return fault or "in another process"
    return None
