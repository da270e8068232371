"""The training step as a CUDA graph, for as long as a replay does what the step's code would."""

import inspect
import itertools
import operator
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends import check, edit_detection
from backends.watch import Watch
from runtime.training import Batch, Learner
from utils import say

if TYPE_CHECKING:
    from backends.cuda import Cuda

_CALLED = "backward", "update", "cross_entropy"  # the methods that the step and the loss call
_TOLERANCE = 1e-3  # between an eager step and its replay, which run the same kernels


class RecordedStep:
    """Call it as you would call `learner.step`.

    A graph keeps its memory. `memory_probe` runs as soon as it is recorded, so that a run whose
    validation does not fit beside it fails now, and not at the end of an epoch.
    """

    def __init__(self, backend: "Cuda", learner: Learner, memory_probe: Any) -> None:
        self.backend, self.learner, self.memory_probe = backend, learner, memory_probe
        # The sum over several processes cannot be recorded, so there only the backward pass is.
        function = self._whole_step if learner.processes == 1 else self._backward
        self.recorder = backend.new_recorder(function)
        self.calls, self.is_trusted = 0, True
        self.settings: list[Any] = []
        self._survey()

    def _survey(self) -> None:
        self.code = _code_of_step(self.learner)
        self.watch = Watch([], self.code)
        unknown = (x for x in self.code if not edit_detection.is_known(x))
        self.edits = {getattr(x, "__name__", "the step") for x in unknown}
        self.recorder.forget()
        self.backend.announce(self.edits)

    def is_edited(self) -> bool:
        return bool(self.edits or self.backend.edits or edit_detection.everything_is_edited())

    def is_recorded(self) -> bool:
        was_asked = self.backend.options.record_edits and self.is_trusted
        return self.backend.records() and (was_asked or not self.is_edited())

    def begin_epoch(self) -> None:
        """Edited code may read values that change from epoch to epoch, such as a temperature."""
        if self.is_edited():
            self.recorder.forget()

    def __call__(self, rate: Tensor, setting: Tensor, batch: Batch) -> Tensor:
        if not self._follow_edits() or not self.is_recorded():  # a replay runs no Python
            return self.learner.step(rate, setting, batch)
        tensors = [rate, setting, batch.size, *itertools.chain.from_iterable(batch.parts)]
        if self.is_edited() and self.recorder.will_record(*tensors):
            loss, *gradients = self._record_and_compare(tensors)
        else:
            loss, *gradients = self.recorder(*tensors)
        if self.learner.processes > 1:
            for p, gradient in zip(self.learner.parameters, gradients, strict=True):
                p.grad = gradient  # which a replay cannot do
            self.learner.update(rate)
        self.calls += 1
        if self.calls == self.backend.calls_to_replay and self.memory_probe:
            self._probe_memory()
        return loss

    def _follow_edits(self) -> bool:
        """Drop a recording that is out of date. Returns False if a setting has just changed."""
        self.backend.follow_edits()
        if _code_of_step(self.learner) != self.code or self.watch.has_changed():
            self._survey()
        before, self.settings = self.settings, _settings(self.learner, self.backend.watch.modules)
        if before and before != self.settings:
            self.recorder.forget()
            return False
        return True

    def _probe_memory(self) -> None:
        modes = [(module, module.training) for module in self.backend.modules()]
        for _ in range(self.backend.calls_to_replay):
            self.memory_probe()
        for module, mode in modes:
            module.training = mode

    def _whole_step(self, rate: Tensor, setting: Tensor, *tensors: Tensor) -> list[Any]:
        vars(self.learner.scaler).get("_per_optimizer_states", {}).clear()  # of a failed recording
        return [self.learner.step(rate, setting, _as_batch(*tensors))]

    def _backward(self, rate: Tensor, setting: Tensor, *tensors: Tensor) -> list[Any]:
        loss = self.learner.backward(setting, _as_batch(*tensors))
        return [loss, *(p.grad for p in self.learner.parameters)]

    def _record_and_compare(self, tensors: list[Tensor]) -> list[Any]:
        """Take an edited step twice from one state, eagerly and by its new recording.

        If they differ, the eager step counts, and no later step is recorded.
        """
        state = list(_state(self.learner))
        before, generators = _copies(state), _python_generators()
        with torch.random.fork_rng([x.device for x in tensors[:1] if x.is_cuda]):
            wanted = _copies(self.recorder.eagerly(*tensors))
        after, draws_in_python = _copies(state), generators != _python_generators()
        if not draws_in_python:
            _overwrite(state, before)
            outputs = self.recorder(*tensors)
            if _agree(outputs, wanted) and _agree(_change(before, state), _change(before, after)):
                return outputs
            _overwrite(state, after)
        self.is_trusted = False
        self.recorder.forget()
        why = "draws random numbers in Python" if draws_in_python else "differs from its recording"
        say(f"note: your edited step {why}, so it runs without CUDA graphs")
        return wanted


def _as_batch(size: Tensor, *tensors: Tensor) -> Batch:
    """A recorded function takes only tensors: the size, then each part's images and labels."""
    return Batch(size, list(zip(tensors[::2], tensors[1::2], strict=True)))


def _code_of_step(learner: Learner) -> list[Any]:
    """Return the functions that a step runs, beside the network's."""
    optimizer = learner.optimizer
    code: list[Any] = [learner.step, learner.loss, F.cross_entropy, nn.utils.clip_grad_norm_]
    is_sgd = type(optimizer) is torch.optim.SGD and "step" not in vars(optimizer)
    code.append(torch.optim.SGD.step if is_sgd else optimizer)
    code += optimizer._optimizer_step_pre_hooks.values()
    code += optimizer._optimizer_step_post_hooks.values()
    for p in learner.parameters:
        if p._backward_hooks or p._post_accumulate_grad_hooks:
            code += (p._backward_hooks or p._post_accumulate_grad_hooks).values()
    for method in filter(inspect.ismethod, code[:2]):  # what has been set on an instance
        kind = type(method.__self__)
        code += [x for k, x in vars(method.__self__).items() if k in _CALLED and hasattr(kind, k)]
    return [getattr(x, "func", x) for x in code]  # of a partial


def _settings(learner: Learner, modules: list[nn.Module]) -> list[Any]:
    """Return the Python values that a recording has built in, beside those that are watched."""
    optimizer = learner.optimizer
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    groups[0].pop("lr")  # which is an argument of the step
    momenta = (x.get("momentum_buffer") for x in optimizer.state.values())
    return [
        repr(groups),
        vars(learner.flags).copy(),
        list(map(operator.attrgetter("training"), modules)),
        [vars(module).get("momentum") for module in modules],
        [x.data_ptr() for x in momenta if x is not None],
    ]


def _state(learner: Learner) -> Iterator[Tensor]:
    """Yield each tensor that a step may change, with any that a subclass keeps as an attribute."""
    owners = [learner, getattr(learner.loss, "__self__", learner), learner.scaler]
    values = [x for owner in owners for x in vars(owner).values()]
    values += [x for state in learner.optimizer.state.values() for x in state.values()]
    for value in values:
        if isinstance(value, nn.Module):
            value = [*value.parameters(), *value.buffers()]
        elif isinstance(value, dict):
            value = list(value.values())
        yield from (x for x in (value if type(value) is list else [value]) if torch.is_tensor(x))


def _copies(tensors: list[Any]) -> list[Any]:
    return [None if x is None else x.detach().clone() for x in tensors]


def _overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    for x, value in zip(tensors, values, strict=True):
        x.detach().copy_(value)


def _change(before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
    pairs = zip(before, after, strict=True)
    return [torch.cat([(y - x).flatten() for x, y in pairs if x.is_floating_point()])]


def _agree(ours: list[Any], wanted: list[Any]) -> bool:
    """A step that overflows in float16 does so both times, so only finite numbers are compared."""
    pairs = (pair for pair in zip(ours, wanted, strict=True) if pair[1] is not None)
    finite = ([x.detach().nan_to_num(0, 0, 0) for x in pair] for pair in pairs)
    return all(check.relative_error(*pair) < _TOLERANCE for pair in finite)


def _python_generators() -> Any:
    _, key, place, *_ = np.random.get_state()
    return random.getstate(), bytes(key), place  # type: ignore[arg-type]
