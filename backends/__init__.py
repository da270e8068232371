"""Fast ways to run a network: subclasses of runtime.backend.Backend, and the choice of one."""

import gc
from dataclasses import replace

import torch
from torch import nn

import utils
from backends import check, edit_detection, probes, threads
from backends.cpu import Cpu
from backends.cuda import Cuda
from backends.fast import ALL_PARTS, FastBackend
from runtime import devices
from runtime.backend import Backend, BackendOptions, CheckResults


def fastest(device: torch.device) -> type[FastBackend]:
    return {"cuda": Cuda, "cpu": Cpu}.get(device.type, FastBackend)


def choose(
    net: nn.Module, options: BackendOptions, kind: type[FastBackend] | None = None
) -> Backend:
    """Return the fastest back end that gives the plain modules' results on this device.

    It is checked first, unless the run has already checked all of this network's kinds of layers.
    What has failed for one network stays off for the later ones.
    """
    if options.device.type == "cpu":
        threads.sleep_when_crowded()
    kind, checks = kind or fastest(options.device), options.checks
    layers = check.kinds_of_layers(net, options)
    if options.record_edits and not issubclass(kind, Cuda):
        raise utils.UserError(f"--backend record_edits needs a CUDA GPU, not {options.device}")
    can_check = options.device.type != "meta" and not edit_detection.everything_is_edited()
    if can_check and ALL_PARTS not in checks.failed and not layers <= checks.checked:
        checks.failed |= _failures(kind, net, options)
        checks.checked |= layers
        if issubclass(kind, Cuda):  # or a loader's forked worker could destroy the check's graphs
            gc.collect()
    return Backend(net, options) if ALL_PARTS in checks.failed else kind(net, options)


def _failures(kind: type[FastBackend], net: nn.Module, options: BackendOptions) -> set[str]:
    """Return the fast paths that fail for this network, or the name of the whole back end."""

    def fault_without(parts: set[str]) -> str | None:
        return _fault(kind, net, replace(options, checks=CheckResults(failed=parts)))

    if not (why := fault_without(options.checks.failed)):
        return set()
    off = set(kind.PARTS)
    if off <= options.checks.failed or (why := fault_without(off)):
        utils.say(f"note: the fast path fails on {options.device} ({why}); using --backend plain")
        return {ALL_PARTS}
    # With all optional parts off it passes. Each is turned on again if it passes as well.
    for part in (part for part in kind.PARTS if part not in options.checks.failed):
        if why := fault_without(off - {part}):
            kind.report_loss(part, why)
        else:
            off.remove(part)
    return off


def _fault(kind: type[FastBackend], net: nn.Module, options: BackendOptions) -> str | None:
    """Return what is wrong, if anything. A fault in one of torchrun's processes counts for all."""
    tried = probes.of(net.to(options.device), options, {*kind.PARTS})
    fault = next(filter(None, (check.fault(kind, *one) for one in tried)), None)
    # Reading the sum also raises if the fault has left the GPU unusable.
    if devices.total(torch.tensor(float(fault is not None), device=options.device)):
        return fault or "in another process"
    return None
