"""What the fast back ends share: they replace only code that has not been edited.

This class also serves Apple's GPU, which has no back end of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import model_search
from backends import edit_detection, folded, layers, plan
from backends.watch import Watch
from model_search import MixedNodes
from runtime.backend import Backend, BackendOptions, Scorer
from utils import say

ALL_PARTS = "the fast path"  # in CheckResults.failed, if none of it can be trusted


class FastBackend(Backend):
    layout = weight_layout = torch.channels_last
    calls_to_replay: ClassVar[int] = 1  # until a `replayed` function has warmed up
    # Its optional fast paths, the most valuable first, and what it costs to go without each.
    PARTS: ClassVar[dict[str, str]] = {}

    def __init__(self, net: nn.Module, options: BackendOptions) -> None:
        super().__init__(net, options)
        self.survey()

    def survey(self) -> None:
        """Find the code that has been edited, and plan fast versions of the rest."""
        edit_detection.forget()
        self.watch = Watch(self.net.modules())
        changed = [x for x in self.watch.modules if not edit_detection.is_intact(x)]
        self.edits = {type(module).__name__ for module in changed}
        # A scorer keeps the mixing weights that it first gets, which only edited code changes.
        self.keeps_mixing = not any(isinstance(x, MixedNodes) for y in changed for x in y.modules())
        self.plans = plan.plans(self.net)
        self.parts = self.stand_ins()
        self.recheck_pass: Callable[..., Any] | None = None  # see recheck.py
        self.announce(self.edits)

    def announce(self, edits: set[str]) -> None:
        """Name each edit once in a run."""
        if (new := edits - self.options.checks.checked) and not self.options.trial:
            names = ", ".join(sorted(new))
            say(f"your new, edited or hooked code runs in place of any fast version: {names}")
            self.options.checks.checked |= new

    def follow_edits(self) -> None:
        """Plan again if the network has changed in any way. Every pass begins with this."""
        if self.watch.has_changed():
            self.survey()
        self.announce(set(edit_detection.patched_in_torch()))

    def runs_plainly(self) -> bool:
        return ALL_PARTS in self.options.checks.failed or edit_detection.everything_is_edited()

    def can_fold(self) -> bool:
        """Tell whether batch norm is known to be frozen while a candidate is scored."""
        if self.options.bn == "batch" or not self.keeps_mixing or self.runs_plainly():
            return False
        return self.options.bn == "running" or edit_detection.is_known(model_search.calibrate)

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
        self.follow_edits()
        return self.net if self.runs_plainly() else plan.twin(self.net, self.parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.follow_edits()
        if not self.can_fold():
            return super().scorer(alpha, calibration)
        self.settle_bn(alpha, calibration)
        twin = folded.fold(self.net, self.plans, self.parts)
        return torch.no_grad()(lambda images: twin(images, alpha))  # folding loses the gradients

    def check_again(self, images: Tensor) -> None:
        from backends import recheck  # which imports this file

        self.follow_edits()
        if not self.runs_plainly() and (why := recheck.fault(self, images)):
            say(f"note: the fast path now differs from the modules ({why}); using those instead")
            self.options.checks.failed.add(ALL_PARTS)
