"""The CUDA back end. Eager code leaves a GPU waiting for Python, so it records and replays.

training    the merged pass for a standard supernet, and else the modules
scoring     Triton for a standard supernet in mixed precision, and else torch
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import utils
from backends import folded, known, merged, plan, replay
from backends.cpu import Cpu
from runtime.training import Learner, Scorer, Work

_GRAPHS, _MERGED, _TRITON = "CUDA graphs", "the merged pass", "the Triton scorer"


class Cuda(Cpu):
    calls_to_replay = replay.EAGER_CALLS + 2
    PARTS: ClassVar = {
        _GRAPHS: "training takes about five times as long. Another version of torch may bring "
        "them back",
        _MERGED: "the supernet trains two to three times as long. Another version of torch may "
        "bring it back",
        _TRITON: "scoring takes several times as long. It needs the package triton, a C compiler "
        "and Python.h (on Ubuntu: apt install gcc python3-dev)",
    }

    def __init__(self, net: nn.Module, work: Work) -> None:
        self.recorders: list[replay.Replayed] = []
        super().__init__(net, work)
        # Folded BN subtracts large numbers, for which bfloat16 has too few digits.
        self.scoring = work if work.dtype == torch.float32 else replace(work, dtype=torch.float16)
        self.settle, self.by_torch = self.replayed(self._calibrate), self.replayed(self._by_torch)
        self.prepare = self.replayed(self._prepare)

    def survey(self) -> None:
        super().survey()
        for recorder in self.recorders:
            recorder.forget()
        work = self.work
        standard = self.whole and bool(self.plans) and all(one.space for one in self.plans.values())
        self.records = _GRAPHS not in work.verdict.failed and not self.edits
        self.merges = standard and _MERGED not in work.verdict.failed
        suits = standard and work.dtype != torch.float32 and work.bn != "batch"
        # On older GPUs, Triton uses no tensor cores and spills registers.
        suits = suits and torch.cuda.get_device_capability(work.device) >= (8, 0)
        self.fuses = suits and _TRITON not in work.verdict.failed

    def in_use(self) -> list[str]:
        used = {_GRAPHS: self.records, _MERGED: self.merges, _TRITON: self.fuses}
        return super().in_use() + [part for part in used if used[part]]

    def network(self) -> nn.Module:
        self.is_as_known()
        if not self.merges or known.everything_is_hooked():
            return super().network()
        # Only calibration, which has no gradients, and --bn running need the running statistics.
        one = merged.Pass(tracks=self.work.bn == "running" or not torch.is_grad_enabled())
        parts = {
            cell: partial(one.darts if its.space == "darts" else one.nb201, its)
            for cell, its in self.plans.items()
        }
        return plan.twin(self.net, parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.is_as_known()
        if not self.fuses or known.everything_is_hooked():
            settle = self.settle if self.work.bn == "frozen" else self.settle_bn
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
        """Folding is part of the recording, which therefore serves every candidate."""
        with self.scoring.autocast():
            if self.work.bn == "batch" or not self.folds or known.everything_is_hooked():
                return self(images, alpha)
            return folded.fold(self.net.eval(), self.plans, {})(images, alpha)

    def exact(self) -> Cpu:
        return Cpu(self.net, self.work)

    def step_of(self, learner: Learner, rehearsal: Any) -> Callable[..., Tensor]:
        """A graph keeps its memory. So that what else the run needs is known to fit beside it,
        the rehearsal follows at once, and not at the end of an epoch.
        """
        self.learners.append(learner)
        self.survey()
        recorded = self._whole(learner) if learner.processes == 1 else self._first_half(learner)
        calls = itertools.count(1)

        def step(*arguments: Any) -> Tensor:
            if not self.is_as_known():  # a replay runs no Python
                return learner.step(*arguments)
            loss = recorded(*arguments)
            if next(calls) == self.calls_to_replay and rehearsal:
                for _ in range(self.calls_to_replay):
                    rehearsal()
                self.net.train()
            return loss

        return step

    def _whole(self, learner: Learner) -> Callable[..., Tensor]:
        def step(*arguments: Any) -> Tensor:
            vars(learner.scaler).get("_per_optimizer_states", {}).clear()  # of a failed recording
            return learner.step(*arguments)

        return self.replayed(step)

    def _first_half(self, learner: Learner) -> Callable[..., Tensor]:
        """The sum over torchrun's processes must stay outside a recording."""

        @self.replayed
        def backward(*batch: Any) -> tuple[Tensor, list[Tensor | None]]:
            return learner.backward(*batch), [p.grad for p in learner.parameters]

        def step(rate: Tensor, *batch: Any) -> Tensor:
            loss, gradients = backward(*batch)
            for p, gradient in zip(learner.parameters, gradients, strict=True):
                p.grad = gradient  # which a replay cannot do
            learner.update(rate)
            return loss

        return step

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.records:
            return function
        self.recorders.append(recorded := replay.Replayed(function, self._cannot_record))

        def call(*arguments: Any) -> Any:
            changed = self.edits or known.everything_is_hooked()
            return (function if changed else recorded)(*arguments)

        return call

    def _cannot_record(self, error: Exception) -> None:
        if self.work.trial:
            raise error
        torch.cuda.synchronize()  # which raises if the error has left the GPU unusable
        self.records = False
        self.work.verdict.failed.add(_GRAPHS)
        self.report_loss(_GRAPHS, utils.first_line(error))

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.work.device)
