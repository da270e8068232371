"""A supernet with one candidate's BN statistics and mixing weights folded in, for scoring.

With BN frozen, all that follows an operation's last convolution is linear. The BN and the mixing
weight go into that convolution's weights, the shifts of a node's operations become one bias, and
every operation adds straight into its node. The logits are the plain modules', up to rounding.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends import kernels, plan, winograd
from backends.kernels import Separable
from backends.plan import Op, Plan


def fold(net: nn.Module, plans: dict[nn.Module, Plan], others: plan.Parts) -> nn.Module:
    """Return a copy of a supernet in eval mode, for the alpha that it is first called with.

    `others` are the functions that replace the modules that are not folded.
    """
    parts = dict(others)
    for cell, one in plans.items():
        parts[cell] = _Nodes(one)
        parts |= {op: _pointwise(op.op) for op in cell.children() if plan.preprocesses(op)}
    return plan.twin(net, parts)


def _linear(bn: Any, weight: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    return plan.linear(bn.running_mean, bn.running_var, bn.eps, weight)


def _pointwise(layers: Any) -> Callable[[Tensor], Tensor]:
    """Fold the ReLU, 1x1 convolution and batch norm that preprocess a DARTS cell's input."""
    _, conv, bn = layers
    scale, shift = _linear(bn)
    matrix = conv.weight.detach().flatten(1).T * scale
    return partial(kernels.pointwise, matrix=matrix.contiguous(), bias=shift)


@cache
def _corner(C: int, size: int) -> nn.Conv2d:
    """Return the kernel of a depthwise convolution that picks its window's last pixel."""
    conv = nn.Conv2d(C, C, size, 2, size // 2, groups=C, bias=False, device="meta")
    conv.weight = nn.Parameter(F.pad(torch.ones(C, 1, 1, 1), (size - 1, 0, size - 1, 0)))
    return conv


class _Nodes:
    """Computes a cell's `mix`, with the folded weights."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sources: list[_Source] = []
        self.bias: dict[int, Tensor] = {}  # by target state

    def __call__(self, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
        x, stride = inputs[0], self.plan.stride(0)
        if not self.sources:
            self.bias = {target: weights.new_zeros(x.shape[1]) for target in self.plan.targets}
            self.sources = [_Source(ops, weights, self.bias, x) for ops in self.plan.leaving]
        size = len(x), *(-(-side // stride) for side in x.shape[2:]), x.shape[1]
        nodes = [x.new_empty(size).copy_(bias).permute(0, 3, 1, 2) for bias in self.bias.values()]
        states = inputs + nodes
        for state, source in zip(states, self.sources, strict=False):
            source.add(state, states)
        return nodes


class _Source:
    """The operations that leave one state, as four kinds of work. Their shifts go into `bias`."""

    def __init__(self, ops: list[Op], weights: Tensor, bias: dict[int, Tensor], x: Tensor) -> None:
        self.dtype, self.in_c = x.dtype, kernels.takes_whole(x)
        # (convolution, bias, target). A first half has no target, and feeds the next entry.
        self.separable: list[tuple[Separable, Tensor | None, int | None]] = []
        self.dense: dict[int, Tensor] = {}  # one kernel for each target
        self.pools: dict[int, Tensor] = {}  # (3, channels) for each target: see kernels.add_pools
        self.modules: list[tuple[int, object, nn.Module, Tensor]] = []  # target, key, op, scale
        for op in ops:
            weight = weights[op.row, op.column]
            if op.kind in ("sep", "dil"):
                bias[op.target] += self._fold_separable(op, weight)
            elif op.kind == "conv" and op.module.op[1].stride == (1, 1):
                bias[op.target] += self._fold_dense(op, weight)
            elif op.kind == "halving" and self.in_c:
                bias[op.target] += self._fold_halving(op, weight)
            elif op.kind in ("max_bn", "mean_bn"):
                pool, bn = op.module
                scale, shift = _linear(bn, weight)
                self._keep(op, pool, scale)
                bias[op.target] += shift
            else:
                self._keep(op, op.module, weight.expand(x.shape[1]))
        self.pool_scales = torch.stack(list(self.pools.values())) if self.pools else None

    def _fold_separable(self, op: Op, weight: Tensor) -> Tensor:
        def folded(layers: list[Any], weight: Tensor | float) -> tuple[Separable, Tensor]:
            _, depthwise, pointwise, bn = layers
            scale, shift = _linear(bn, weight)
            kernel = pointwise.weight * scale.view(-1, 1, 1, 1)
            return Separable(depthwise, kernel, self.dtype), shift

        layers = list(op.module.op)
        if op.kind == "sep":
            conv, shift = folded(layers[:4], 1.0)
            self.separable.append((conv, shift.to(self.dtype), None))
        conv, shift = folded(layers[-4:], weight)
        self.separable.append((conv, None, op.target))
        return shift

    def _fold_halving(self, op: Op, weight: Tensor) -> Tensor:
        """Fold a FactorizedReduce into two separable convolutions, of the even and odd pixels."""
        scale, shift = _linear(op.module.bn, weight)
        even, odd = op.module.conv_1.weight, op.module.conv_2.weight
        for size, halves in (1, (even, 0 * odd)), (3, (0 * even, odd)):
            kernel = torch.cat(halves) * scale.view(-1, 1, 1, 1)
            conv = Separable(_corner(len(scale), size), kernel, self.dtype)
            self.separable.append((conv, None, op.target))
        return shift

    def _fold_dense(self, op: Op, weight: Tensor) -> Tensor:
        _, conv, bn = op.module.op
        scale, shift = _linear(bn, weight)
        kernel = conv.weight * scale.view(-1, 1, 1, 1)
        if op.target in self.dense:  # a 1x1 goes into the centre of a 3x3
            small, large = sorted((kernel, self.dense[op.target]), key=lambda k: k.shape[-1])
            kernel = large + F.pad(small, [(large.shape[-1] - small.shape[-1]) // 2] * 4)
        self.dense[op.target] = kernel.to(self.dtype, memory_format=torch.channels_last)
        return shift

    def _keep(self, op: Op, module: nn.Module, scale: Tensor) -> None:
        slot = kernels.pool_slot(module)
        if self.in_c and slot is not None:
            self.pools.setdefault(op.target, scale.new_zeros(3, len(scale)))[slot] += scale
        else:  # a pooling has no weights, so the edges share its output
            key = module if slot is None else slot
            self.modules.append((op.target, key, module, scale.view(-1, 1, 1).to(self.dtype)))

    def add(self, x: Tensor, states: list[Tensor]) -> None:
        """Add the operations' outputs for the state x to their targets."""
        steps = [(conv, bias, states[to] if to else None) for conv, bias, to in self.separable]
        rectified = x if self.in_c else x.relu()
        if self.in_c and steps:
            kernels.separables(x, steps)
        else:
            y = rectified
            for conv, bias, into in steps:
                y = conv(y, bias, into)
                y = y.relu_() if into is None else rectified
        for target, kernel in self.dense.items():
            if winograd.takes(x, kernel):
                winograd.add_to(states[target], x, kernel)
            else:
                rectified = x.relu() if rectified is x else rectified
                states[target] += F.conv2d(rectified, kernel, padding=kernel.shape[-1] // 2)
        if self.pool_scales is not None:
            kernels.add_pools(x, self.pool_scales, [states[target] for target in self.pools])
        outputs: dict[object, Tensor] = {}
        for target, key, module, scale in self.modules:
            if key not in outputs:
                outputs[key] = module(x)
            states[target].addcmul_(outputs[key], scale)
