"""The CUDA back end. Eager code leaves a GPU waiting for Python, so it records and replays.

training    the merged pass for a standard supernet, and else the modules
scoring     Triton for a standard supernet in mixed precision, and else torch
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import utils
from backends import folded, merged, plan, replay
from backends.cpu import Cpu
from backends.plain import Scorer, Work


def _has_triton(device: torch.device) -> bool:
    """Before sm_80, Triton uses no tensor cores and spills registers."""
    installed = importlib.util.find_spec("triton") is not None
    return installed and torch.cuda.get_device_capability(device) >= (8, 0)


class Cuda(Cpu):
    calls_to_replay = replay.EAGER_CALLS + 2

    def __init__(self, net: nn.Module, work: Work) -> None:
        super().__init__(net, work)
        self.standard = bool(self.plans) and all(one.space for one in self.plans.values())
        may_fuse = self.standard and work.dtype != torch.float32 and work.bn != "batch"
        self.fuses = may_fuse and _has_triton(work.device)
        self.settle, self.by_torch = self.replayed(self._settle_bn), self.replayed(self._by_torch)
        self.prepare = self.replayed(self._prepare)

    def network(self) -> nn.Module:
        if not self.standard:
            return super().network()
        # Only calibration, which has no gradients, and --bn running need the running statistics.
        one = merged.Pass(tracks=self.work.bn == "running" or not torch.is_grad_enabled())
        parts = {
            cell: partial(one.darts if its.space == "darts" else one.nb201, its)
            for cell, its in self.plans.items()
        }
        return plan.twin(self.net, parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        if not self.fuses:
            settle = self.settle if self.work.bn == "frozen" else self._settle_bn
            settle(alpha, calibration)
            return lambda images: self.by_torch(images, alpha)
        from backends import fused  # needs Triton

        weights = self.prepare(alpha, calibration)
        self.eval()  # which a replay does not

        def logits(images: Tensor) -> Tensor:
            with torch.autocast(images.device.type, enabled=False):
                return fused.score(self.net, weights, images)

        return logits

    def _prepare(self, alpha: Tensor, calibration: Tensor) -> list[Any]:
        from backends import fused

        with torch.autocast(alpha.device.type, torch.float16, cache_enabled=False):
            self._settle_bn(alpha, calibration)
        with torch.autocast(alpha.device.type, enabled=False):
            return fused.fold(self.net, self.plans, alpha)

    def _by_torch(self, images: Tensor, alpha: Tensor) -> Tensor:
        """Folding is part of the recording, which therefore serves every candidate."""
        if self.work.bn == "batch":
            return self(images, alpha)
        return folded.fold(self.net.eval(), self.plans)(images, alpha)

    def exact(self) -> Cpu:
        return Cpu(self.net, self.work)

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return replay.Replayed(function, self._cannot_record)

    def _cannot_record(self, error: Exception) -> None:
        if self.work.trial:
            raise error
        why = utils._first_line(error)
        utils.say(f"note: cannot record a CUDA graph ({why}); going on without, more slowly")

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.work.device)
