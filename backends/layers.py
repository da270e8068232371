"""A supernet cell's training pass, and single layers, through the C kernels where those apply.

The edges that leave a state share its ReLU and its poolings, and `none` is left out. An operation's
mixing weight becomes the scale of its last batch norm, which adds straight into the node.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends import kernels, winograd
from backends.plan import Kind, Plan

CHAINS = ("sep", "dil", "conv")
_POOLS = ("max", "mean", "max_bn", "mean_bn")


def mix(plan: Plan, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
    """Compute a supernet cell's `mix`."""
    states = dict(enumerate(inputs))
    for source, ops in enumerate(plan.leaving):
        x = states[source]
        rectified = None if kernels.takes(x) else x.relu()
        pools = _Pools(x)
        together = plan.space == "nb201" and kernels.takes_whole(x) and not weights.requires_grad
        for row, column, _, target, op, kind in ops:
            if together and kind != "conv":
                continue
            weight, node = weights[row, column], states.get(target)
            if kind in CHAINS:
                states[target] = chain(op, kind, x, rectified, weight, node)
                continue
            y = pools.output(op, kind) if kind in _POOLS else op(x)
            if node is None:
                states[target] = y * weight
            elif node.shape == y.shape:
                states[target] = node.addcmul_(y, weight)
            else:  # a user's operation may rely on broadcasting
                states[target] = node + y * weight
        if together:  # every edge's skip and average, in one pass over the state
            targets = [op.target for op in ops if op.kind == "mean"]
            scales = x.new_zeros(len(targets), 3, x.shape[1])
            for op in (op for op in ops if op.kind != "conv"):
                slot = kernels.pool_slot(op.module)
                scales[targets.index(op.target), slot] = weights[op.row, op.column]
            nodes = kernels.AddMeans.apply(x, scales, *(states[target] for target in targets))
            states.update(zip(targets, nodes, strict=True))
    return [states[target] for target in plan.targets]


class _Pools:
    """The poolings of one state. Its edges share them, and their batch norms if those are alike."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.pooled: dict[str, Tensor] = {}
        # The output of a batch norm, with its running statistics from before and after the batch.
        self.normalised: dict[object, tuple[Tensor, list[Tensor], list[Tensor]]] = {}

    def output(self, op: Any, kind: Kind) -> Tensor:
        pool, bn = op if kind.endswith("_bn") else (op, None)
        if (name := kind.removesuffix("_bn")) not in self.pooled:
            self.pooled[name] = pool(self.x)
        if bn is None:
            return self.pooled[name]
        if not bn.training or bn.momentum is None:
            return normalise(self.pooled[name], bn)
        key, running = (name, bn.eps, bn.momentum), [bn.running_mean, bn.running_var]
        if key not in self.normalised:
            before = [x.clone() for x in running]
            self.normalised[key] = normalise(self.pooled[name], bn), before, running
            return self.normalised[key][0]
        y, *statistics = self.normalised[key]
        for ours, theirs_before, theirs in zip(running, *statistics, strict=True):
            ours.copy_(torch.add(theirs, ours - theirs_before, alpha=1 - bn.momentum))
        bn.num_batches_tracked.add_(1)
        return y


def chain(
    op: Any, kind: Kind, x: Tensor, rectified: Any = None, weight: Any = None, node: Any = None
) -> Tensor:
    """Compute op(x), or node + weight * op(x), for an operation from a ReLU to a batch norm."""
    _, *layers, last_bn = op.op
    if kind != "conv" and kernels.takes(x):
        x = kernels.separable(x, *layers[:2])
        if kind == "sep":
            x = kernels.separable(normalise(x, layers[2]), *layers[4:])
    elif (
        kind == "conv" and layers[0].kernel_size == layers[0].stride == (1, 1) and kernels.takes(x)
    ):
        x = kernels.pointwise(x, layers[0].weight.flatten(1).T, x.new_zeros(last_bn.num_features))
    elif kind == "conv" and winograd.is_dense(layers[0]) and winograd.takes(x, layers[0].weight):
        x = winograd.convolve(x, layers[0].weight)
    else:
        x = x.relu() if rectified is None else rectified
        for layer in layers:
            x = layer(x)
    return normalise(x, last_bn, weight, node)


def run_block(block: Any, x: Tensor) -> Tensor:
    _, conv, *pools, bn = block
    if winograd.is_dense(conv) and winograd.takes(x, conv.weight):
        return normalise(winograd.convolve(x, conv.weight, pool=bool(pools)), bn)
    for layer in block[:-1]:
        x = layer(x)
    return normalise(x, bn)


def run_separable_block(block: Any, x: Tensor) -> Tensor:
    relu, depthwise, pointwise, bn = block
    if kernels.takes(x):
        return normalise(kernels.separable(x, depthwise, pointwise), bn)
    return normalise(pointwise(depthwise(relu(x))), bn)


def normalise(x: Tensor, bn: Any, weight: Tensor | None = None, node: Any = None) -> Tensor:
    """Compute bn(x), or node + weight * bn(x) for a batch norm without a scale of its own."""
    in_c = kernels.takes_batch_norm(x, bn)
    if weight is None and not in_c:
        return bn(x)
    if bn.momentum is None or (node is not None and node.shape != x.shape):
        return weight * bn(x) if node is None else node + weight * bn(x)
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
