"""What the fast back ends share: they replace only code that has not been edited.

This class also serves Apple's GPU, which has no back end of its own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import model_search
from backends import edit_detection, folded, layers, plan
from model_search import MixedNodes
from runtime.backend import Backend, BackendOptions, Scorer
from runtime.training import Learner
from utils import say


class FastBackend(Backend):
    layout = torch.channels_last
    calls_to_replay: ClassVar[int] = 1  # until a `replayed` function has warmed up
    # Its optional fast paths, the most valuable first, and what it costs to go without each.
    PARTS: ClassVar[dict[str, str]] = {}

    def __init__(self, net: nn.Module, options: BackendOptions) -> None:
        super().__init__(net, options)
        self.learners: list[Learner] = []
        self.survey()

    def survey(self) -> None:
        """Find the code that has been edited, and plan fast versions of the rest."""
        net, step = self.net, self._other_code()
        self.watch, self.step_before = edit_detection.Watch(net, *step), step
        changed = [module for module in net.modules() if not edit_detection.is_intact(module)]
        self.edits = {type(module).__name__ for module in changed}
        # A scorer keeps the mixing weights that it first gets, which only edited code changes.
        self.folds = not any(isinstance(x, MixedNodes) for one in changed for x in one.modules())
        self.edits |= {
            getattr(x, "__name__", "the step") for x in step if not edit_detection.is_known(x)
        }
        self.whole = not changed
        self.plans = plan.plans(net)
        self.parts = self.stand_ins()
        if (new := self.edits - self.options.checks.checked) and not self.options.trial:
            names = ", ".join(sorted(new))
            say(f"your new, edited or hooked code runs in place of any fast version: {names}")
            self.options.checks.checked |= new

    def _other_code(self) -> list[Any]:
        """Return the code, beside the network's, that a recorded step would contain."""
        code = [x for learner in self.learners for x in _code_of_step(learner)]
        return [inspect.unwrap(model_search.calibrate), *code] if self.learners else []

    def is_unedited(self) -> bool:
        """Tell whether the whole network and its training step are unedited at this moment."""
        if self._other_code() != self.step_before or self.watch.has_changed():
            self.survey()
        return not self.edits and not edit_detection.everything_is_hooked()

    def stand_ins(self) -> dict[nn.Module, Callable[..., Any]]:
        """Return the functions that do some modules' work faster, by module."""
        return {cell: functools.partial(layers.mix, one) for cell, one in self.plans.items()}

    def in_use(self) -> list[str]:
        return ["channels last"]

    @classmethod
    def report_loss(cls, part: str, why: str) -> None:
        say(f"note: going on without {part} ({why}), so {cls.PARTS[part]}.")

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Prepare a function for many calls. All that changes must be in its arguments."""
        return function

    def network(self) -> nn.Module:
        self.is_unedited()
        return (
            self.net if edit_detection.everything_is_hooked() else plan.twin(self.net, self.parts)
        )

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.is_unedited()
        if self.options.bn == "batch" or not self.folds or edit_detection.everything_is_hooked():
            return super().scorer(alpha, calibration)
        self.settle_bn(alpha, calibration)
        twin = folded.fold(self.net, self.plans, self.parts)
        return lambda images: twin(images, alpha)


def _code_of_step(learner: Learner) -> list[Any]:
    """Return the classes and functions that a step runs, beside the network's."""
    optimizer, owner = learner.optimizer, getattr(learner.loss, "__self__", None)
    code = [type(learner), learner.loss, getattr(owner, "cross_entropy", Learner)]
    if type(optimizer) is not torch.optim.SGD:
        code.append(optimizer)
    code += [x for name, x in vars(learner).items() if name in ("step", "backward", "update")]
    code += [*optimizer._optimizer_step_pre_hooks.values()]
    code += [*optimizer._optimizer_step_post_hooks.values()]
    for p in learner.parameters:
        if p._backward_hooks or p._post_accumulate_grad_hooks:
            code += [*(p._backward_hooks or p._post_accumulate_grad_hooks).values()]
    return [getattr(x, "__func__", getattr(x, "func", x)) for x in code]  # of methods and partials
