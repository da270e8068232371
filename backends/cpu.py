"""The CPU back end. Where the C kernels do not apply it uses torch, so it serves any device.

In its training pass the edges that leave a state share its ReLU and its poolings, `none` is left
out, and an operation's mixing weight rides on its last BN, which adds straight into the node.
"""

import ctypes
import functools
import inspect
import platform
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model_search
from backends import folded, kernels, known, plan, winograd
from backends.plan import Kind, Plan
from model_search import MixedNodes
from runtime.training import Backend, Learner, Scorer, Work
from utils import say

_CHAINS = ("sep", "dil", "conv")


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands a step's maps back to the system, and the next step pays to get them again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, where glibc's own choice ends
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


class Cpu(Backend):
    layout = torch.channels_last
    calls_to_replay: ClassVar[int] = 1  # of a `replayed` function, until it runs as it always will
    # What it can do without, the most valuable first, and what the user should know of each loss.
    PARTS: ClassVar[dict[str, str]] = {}

    def __init__(self, net: nn.Module, work: Work) -> None:
        super().__init__(net, work)
        if work.device.type == "cpu":
            _keep_freed_memory()
        self.learners: list[Learner] = []
        self.survey()

    def survey(self) -> None:
        """Find what it may stand in for. The rest has been changed, and runs as it is written."""
        net, step = self.net, self._other_code()
        self.watch, self.step_before = known.Watch(net, *step), step
        changed = [module for module in net.modules() if not known.is_intact(module)]
        self.edits = {type(module).__name__ for module in changed}
        # A scorer keeps the mixing weights that it first gets, as nothing known changes them.
        self.folds = not any(isinstance(x, MixedNodes) for one in changed for x in one.modules())
        self.edits |= {getattr(x, "__name__", "the step") for x in step if not known.is_known(x)}
        self.whole = not changed
        self.plans = plan.plans(net)
        self.parts: dict[nn.Module, Callable[..., Any]] = {
            cell: functools.partial(_mix, one) for cell, one in self.plans.items()
        }
        if self.work.device.type == "cpu":
            chains = (op for op in net.modules() if plan.kind(op) in _CHAINS)
            self.parts |= {op: functools.partial(_chain, op, plan.kind(op)) for op in chains}
            blocks = filter(plan.is_block, net.modules())
            self.parts |= {block: functools.partial(_block, block) for block in blocks}
            bns = (bn for bn in net.modules() if type(bn) is nn.BatchNorm2d and plan.is_usual(bn))
            self.parts |= {bn: functools.partial(_normalise, bn=bn) for bn in bns}
        if (new := self.edits - self.work.verdict.checked) and not self.work.trial:
            say(f"new, edited or hooked code runs as it is written: {', '.join(sorted(new))}")
            self.work.verdict.checked |= new

    def _other_code(self) -> list[Any]:
        """What a recording would hold beside the network's code."""
        code = [x for learner in self.learners for x in _code_of_step(learner)]
        return [inspect.unwrap(model_search.calibrate), *code] if self.learners else []

    def is_as_known(self) -> bool:
        """Of the whole network and its training step, now."""
        if self._other_code() != self.step_before or self.watch.has_changed():
            self.survey()
        return not self.edits and not known.everything_is_hooked()

    def in_use(self) -> list[str]:
        in_c = self.work.device.type == "cpu" and self.work.dtype == torch.float32
        if in_c and kernels.available():
            return ["channels last", "C kernels"]
        return ["channels last"]

    @classmethod
    def report_loss(cls, part: str, why: str) -> None:
        say(f"note: going on without {part} ({why}), so {cls.PARTS[part]}.")

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that will be called many times. All that changes must be in its arguments."""
        return function

    def network(self) -> nn.Module:
        self.is_as_known()
        return self.net if known.everything_is_hooked() else plan.twin(self.net, self.parts)

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        self.is_as_known()
        if self.work.bn == "batch" or not self.folds or known.everything_is_hooked():
            return super().scorer(alpha, calibration)
        self.settle_bn(alpha, calibration)
        twin = folded.fold(self.net, self.plans, self.parts)
        return lambda images: twin(images, alpha)


def _code_of_step(learner: Learner) -> list[Any]:
    """The classes and functions that a step runs, beside the network's."""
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


def _mix(plan: Plan, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
    """Stands in for a cell's `mix`."""
    states = dict(enumerate(inputs))
    for source, ops in enumerate(plan.leaving):
        x = states[source]
        rectified = None if kernels.takes(x) else x.relu()
        pooled: dict[Kind, tuple[nn.Module, Tensor]] = {}
        together = plan.space == "nb201" and kernels.takes_whole(x) and not weights.requires_grad
        for row, column, _, target, op, kind in ops:
            if together and kind != "conv":
                continue
            weight, node = weights[row, column], states.get(target)
            if kind in _CHAINS:
                states[target] = _chain(op, kind, x, rectified, weight, node)
                continue
            if kind in pooled:  # another edge has done the same work
                first, y = pooled[kind]
                for ours, theirs in zip(op.buffers(), first.buffers(), strict=True):
                    ours.copy_(theirs)
            elif kind in ("max_bn", "mean_bn"):
                y = _normalise(op[0](x), op[1])
            else:
                y = op(x)
            if kind in ("max", "mean", "max_bn", "mean_bn"):
                pooled[kind] = op, y
            states[target] = y * weight if node is None else node.addcmul_(y, weight)
        if together:  # every edge's skip and average, in one pass over the state
            targets = [op.target for op in ops if op.kind == "mean"]
            scales = x.new_zeros(len(targets), 3, x.shape[1])
            for op in (op for op in ops if op.kind != "conv"):
                slot = kernels.pool_slot(op.module)
                scales[targets.index(op.target), slot] = weights[op.row, op.column]
            nodes = kernels.AddMeans.apply(x, scales, *(states[target] for target in targets))
            states.update(zip(targets, nodes, strict=True))
    return [states[target] for target in plan.targets]


def _chain(
    op: Any, kind: Kind, x: Tensor, rectified: Any = None, weight: Any = None, node: Any = None
) -> Tensor:
    """op(x), or node + weight * op(x), for an operation that runs from a ReLU to a BN."""
    _, *layers, last_bn = op.op
    if kind != "conv" and kernels.takes(x):
        x = kernels.separable(x, *layers[:2])
        if kind == "sep":
            x = kernels.separable(_normalise(x, layers[2]), *layers[4:])
    elif layers[0].kernel_size == layers[0].stride == (1, 1) and kernels.takes(x):
        x = kernels.pointwise(x, layers[0].weight.flatten(1).T, x.new_zeros(last_bn.num_features))
    elif kind == "conv" and winograd.is_dense(layers[0]) and winograd.takes(x, layers[0].weight):
        x = winograd.convolve(x, layers[0].weight)
    else:
        x = x.relu() if rectified is None else rectified
        for layer in layers:
            x = layer(x)
    return _normalise(x, last_bn, weight, node)


def _block(block: Any, x: Tensor) -> Tensor:
    _, conv, *pools, bn = block
    if winograd.is_dense(conv) and winograd.takes(x, conv.weight):
        return _normalise(winograd.convolve(x, conv.weight, pool=bool(pools)), bn)
    for layer in block[:-1]:
        x = layer(x)
    return _normalise(x, bn)


def _normalise(x: Tensor, bn: Any, weight: Tensor | None = None, node: Any = None) -> Tensor:
    """bn(x), or node + weight * bn(x) for a BN without a scale of its own."""
    in_c = bn.training and kernels.takes(x)
    if weight is None and not in_c:
        return bn(x)
    if bn.training:
        bn.num_batches_tracked.add_(1)
    if weight is not None:
        scale = weight.expand(bn.num_features).contiguous()
    else:
        scale = bn.weight if bn.affine else x.new_ones(bn.num_features)
    if in_c:
        return kernels.normalise(x, bn, scale, bn.bias, node)
    shift = torch.zeros_like(scale)  # cuDNN takes a scale only together with a shift
    statistics = bn.running_mean, bn.running_var
    x = F.batch_norm(x, *statistics, scale, shift, bn.training, bn.momentum, bn.eps)
    return x if node is None else node.add_(x)
