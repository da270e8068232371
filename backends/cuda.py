"""The CUDA back end. Eager code leaves a GPU waiting for Python, so it records and replays.

training    the merged pass for a standard supernet, and else the modules
scoring     Triton for a standard supernet in mixed precision, and else torch
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import model_search
import utils
from backends import edit_detection, folded, merged, plan, replay
from backends.fast import ALL_PARTS, FastBackend
from backends.recorded_step import RecordedStep
from runtime.backend import BackendOptions, Scorer
from runtime.training import Learner

_GRAPHS, _MERGED, _TRITON = "CUDA graphs", "the merged pass", "the Triton scorer"


class Cuda(FastBackend):
    calls_to_replay = replay.EAGER_CALLS + 2
    PARTS: ClassVar = {
        _GRAPHS: "training takes about five times as long. Another version of torch may bring "
        "them back",
        _MERGED: "the supernet trains two to three times as long. Another version of torch may "
        "bring it back",
        _TRITON: "scoring takes several times as long. It needs the package triton, a C compiler "
        "and Python.h (on Ubuntu: apt install gcc python3-dev)",
    }

    def __init__(self, net: nn.Module, options: BackendOptions) -> None:
        self.recorders: weakref.WeakSet[replay.Replayed] = weakref.WeakSet()
        self.step: RecordedStep | None = None
        super().__init__(net, options)
        # Folded BN subtracts large numbers, for which bfloat16 has too few digits.
        self.scoring = (
            options if options.dtype == torch.float32 else replace(options, dtype=torch.float16)
        )
        self.settle, self.by_torch = self.replayed(self._calibrate), self.replayed(self._by_torch)
        self.prepare = self.replayed(self._prepare)

    def survey(self) -> None:
        super().survey()
        self._forget_recordings()
        options = self.options
        is_standard = not self.edits and plan.is_standard(self.net, self.plans)
        self.merges = is_standard and _MERGED not in options.checks.failed
        suits = is_standard and options.dtype != torch.float32 and options.bn != "batch"
        # On older GPUs, Triton uses no tensor cores and spills registers.
        suits = suits and torch.cuda.get_device_capability(options.device) >= (8, 0)
        self.fuses = suits and _TRITON not in options.checks.failed

    def _forget_recordings(self) -> None:
        for recorder in self.recorders:
            recorder.forget()
        self.recheck_pass = None
        self.tensors = [*self.net.parameters(), *self.net.buffers()]
        self.addresses = self._addresses()

    def _addresses(self) -> list[tuple[int, bool]]:
        return [(x.data_ptr(), x.requires_grad) for x in self.tensors]

    def follow_edits(self) -> None:
        """A recording also holds each tensor's address, and whether it is trained."""
        super().follow_edits()
        if self._addresses() != self.addresses:
            self._forget_recordings()

    def records(self) -> bool:
        return self.options.checks.failed.isdisjoint([_GRAPHS, ALL_PARTS])

    def in_use(self) -> list[str]:
        records = self.step.is_recorded() if self.step else self.records() and not self.edits
        is_fast = not self.runs_plainly()
        used = {_GRAPHS: records, _MERGED: self.merges and is_fast, _TRITON: self.fuses and is_fast}
        return super().in_use() + [part for part in used if used[part]]

    def network(self) -> nn.Module:
        self.follow_edits()
        if not self.merges or self.runs_plainly() or not merged.applies(self.plans.values()):
            return super().network()
        # Only calibration, which has no gradients, and --bn running need the running statistics.
        one = merged.Pass(tracks=self.options.bn == "running" or not torch.is_grad_enabled())
        parts = {
            cell: partial(one.darts if its.space == "darts" else one.nb201, its)
            for cell, its in self.plans.items()
        }
        return plan.twin(self.net, parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.follow_edits()
        if self.options.bn == "frozen" and not edit_detection.is_known(model_search.calibrate):
            self._calibrate(alpha, calibration)
            return partial(self._by_torch, alpha=alpha)
        if not self.fuses or self.runs_plainly():
            settle = self.settle if self.options.bn == "frozen" else self.settle_bn
            settle(alpha, calibration)
            return lambda images: self.by_torch(images, alpha)
        from backends import fused  # needs Triton

        weights = self.prepare(alpha, calibration)
        self.eval()  # which a replay does not

        def logits(images: Tensor) -> Tensor:
            with torch.autocast(images.device.type, enabled=False):
                return fused.score(self.net, weights, images)

        return logits

    def _calibrate(self, alpha: Tensor, calibration: Tensor) -> None:
        with self.scoring.autocast():
            self.settle_bn(alpha, calibration)

    def _prepare(self, alpha: Tensor, calibration: Tensor) -> list[Any]:
        from backends import fused

        self._calibrate(alpha, calibration)
        with torch.autocast(alpha.device.type, enabled=False):
            return fused.fold(self.net, self.plans, alpha)

    def _by_torch(self, images: Tensor, alpha: Tensor) -> Tensor:
        """Score without Triton. Folding is recorded too, so one graph serves all candidates."""
        with self.scoring.autocast():
            if not self.can_fold():
                return self(images, alpha)
            return folded.fold(self.net.eval(), self.plans, {})(images, alpha)

    def exact(self) -> FastBackend:
        return FastBackend(self.net, self.options)

    def step_of(self, learner: Learner, memory_probe: Any) -> Callable[..., Tensor]:
        self.step = RecordedStep(self, learner, memory_probe)
        return self.step

    def check_again(self, images: Tensor) -> None:
        super().check_again(images)
        if self.step:
            self.step.begin_epoch()

    def new_recorder(self, function: Callable[..., Any]) -> replay.Replayed:
        self.recorders.add(recorder := replay.Replayed(function, self._cannot_record))
        return recorder

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        recorded = self.new_recorder(function)

        def call(*arguments: Any) -> Any:
            is_edited = self.edits or edit_detection.everything_is_edited()
            return (recorded if self.records() and not is_edited else function)(*arguments)

        return call

    def _cannot_record(self, error: Exception) -> None:
        if self.options.trial:
            raise error
        torch.cuda.synchronize()  # which raises if the error has left the GPU unusable
        self.options.checks.failed.add(_GRAPHS)
        self.report_loss(_GRAPHS, utils.first_line(error))

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.options.device)
