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
from backends import edit_detection, folded, merged, plan, replay
from backends.fast import FastBackend
from runtime.backend import BackendOptions, Scorer
from runtime.training import Batch, Learner

_GRAPHS, _MERGED, _TRITON = "CUDA graphs", "the merged pass", "the Triton scorer"


def _flattened(batch: Batch) -> list[Tensor]:
    """A recorded function takes only tensors: the size, then each part's images and labels."""
    return [batch.size, *itertools.chain.from_iterable(batch.parts)]


def _as_batch(size: Tensor, *tensors: Tensor) -> Batch:
    return Batch(size, list(zip(tensors[::2], tensors[1::2], strict=True)))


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
        self.recorders: list[replay.Replayed] = []
        super().__init__(net, options)
        # Folded BN subtracts large numbers, for which bfloat16 has too few digits.
        self.scoring = (
            options if options.dtype == torch.float32 else replace(options, dtype=torch.float16)
        )
        self.settle, self.by_torch = self.replayed(self._calibrate), self.replayed(self._by_torch)
        self.prepare = self.replayed(self._prepare)

    def survey(self) -> None:
        super().survey()
        for recorder in self.recorders:
            recorder.forget()
        options = self.options
        standard = self.whole and bool(self.plans) and all(one.space for one in self.plans.values())
        self.records = _GRAPHS not in options.checks.failed and not self.edits
        self.merges = standard and _MERGED not in options.checks.failed
        suits = standard and options.dtype != torch.float32 and options.bn != "batch"
        # On older GPUs, Triton uses no tensor cores and spills registers.
        suits = suits and torch.cuda.get_device_capability(options.device) >= (8, 0)
        self.fuses = suits and _TRITON not in options.checks.failed

    def in_use(self) -> list[str]:
        used = {_GRAPHS: self.records, _MERGED: self.merges, _TRITON: self.fuses}
        return super().in_use() + [part for part in used if used[part]]

    def network(self) -> nn.Module:
        self.is_unedited()
        if not self.merges or edit_detection.everything_is_hooked():
            return super().network()
        # Only calibration, which has no gradients, and --bn running need the running statistics.
        one = merged.Pass(tracks=self.options.bn == "running" or not torch.is_grad_enabled())
        parts = {
            cell: partial(one.darts if its.space == "darts" else one.nb201, its)
            for cell, its in self.plans.items()
        }
        return plan.twin(self.net, parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.is_unedited()
        if not self.fuses or edit_detection.everything_is_hooked():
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
            if (
                self.options.bn == "batch"
                or not self.folds
                or edit_detection.everything_is_hooked()
            ):
                return self(images, alpha)
            return folded.fold(self.net.eval(), self.plans, {})(images, alpha)

    def exact(self) -> FastBackend:
        return FastBackend(self.net, self.options)

    def step_of(self, learner: Learner, memory_probe: Any) -> Callable[..., Tensor]:
        """Return the training step as a CUDA graph.

        A graph keeps its memory. `memory_probe` runs as soon as it is recorded, so that a run whose
        validation does not fit beside it fails now, and not at the end of an epoch.
        """
        self.learners.append(learner)
        self.survey()
        recorded = (
            self._record_whole_step(learner)
            if learner.processes == 1
            else self._record_backward(learner)
        )
        calls = itertools.count(1)

        def step(rate: Tensor, setting: Tensor, batch: Batch) -> Tensor:
            if not self.is_unedited():  # a replay runs no Python, and would skip the edit
                return learner.step(rate, setting, batch)
            loss = recorded(rate, setting, *_flattened(batch))
            if next(calls) == self.calls_to_replay and memory_probe:
                for _ in range(self.calls_to_replay):
                    memory_probe()
                self.net.train()
            return loss

        return step

    def _record_whole_step(self, learner: Learner) -> Callable[..., Tensor]:
        def step(rate: Tensor, setting: Tensor, *tensors: Tensor) -> Tensor:
            vars(learner.scaler).get("_per_optimizer_states", {}).clear()  # of a failed recording
            return learner.step(rate, setting, _as_batch(*tensors))

        return self.replayed(step)

    def _record_backward(self, learner: Learner) -> Callable[..., Tensor]:
        """Record only the backward pass, as the sum over processes cannot be recorded."""

        @self.replayed
        def backward(setting: Tensor, *tensors: Tensor) -> tuple[Tensor, list[Tensor | None]]:
            loss = learner.backward(setting, _as_batch(*tensors))
            return loss, [p.grad for p in learner.parameters]

        def step(rate: Tensor, setting: Tensor, *tensors: Tensor) -> Tensor:
            loss, gradients = backward(setting, *tensors)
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
            changed = self.edits or edit_detection.everything_is_hooked()
            return (function if changed else recorded)(*arguments)

        return call

    def _cannot_record(self, error: Exception) -> None:
        if self.options.trial:
            raise error
        torch.cuda.synchronize()  # which raises if the error has left the GPU unusable
        self.records = False
        self.options.checks.failed.add(_GRAPHS)
        self.report_loss(_GRAPHS, utils.first_line(error))

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.options.device)
