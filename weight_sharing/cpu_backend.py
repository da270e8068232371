"""Runs a single path through the C kernels. On any other device, its modules run as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import backends
from backends import kernels, layers, plan
from backends.cpu import Cpu
from runtime.backend import Backend, BackendOptions
from utils import UserError
from weight_sharing.paths import PathEdge


def choose(net: nn.Module, options: BackendOptions) -> Backend | None:
    if options.record_edits:
        raise UserError("--backend record_edits cannot record a step whose path changes")
    return backends.choose(net, options, PathCpu) if options.device.type == "cpu" else None


class PathCpu(Cpu):
    def stand_ins(self) -> dict[nn.Module, Callable[..., Any]]:
        plans = plan.plans(self.net, PathEdge).items()
        return super().stand_ins() | {cell: functools.partial(_mix, one) for cell, one in plans}

    def can_fold(self) -> bool:
        """Folding prepares every operation, which would take longer than running a path."""
        return False


def _mix(cell: plan.Plan, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
    """Compute a cell's nodes. Each is a map of its own, so that kernels can add into it."""
    states, numbers = list(inputs), weights.tolist()
    chosen = [op for op in cell.ops if numbers[op.row][op.column]]
    chosen.sort(key=lambda op: op.kind not in layers.CHAINS)  # whose batch norm makes a new map
    for target in cell.targets:
        node = None
        for op in (op for op in chosen if op.target == target):
            node = _add(node, op, states[op.source], weights[op.row, op.column])
        if node is None:
            node = kernels.new_map(inputs[0], cell.stride(0)).zero_()
        states.append(node)
    return states[len(inputs) :]


def _add(node: Tensor | None, op: plan.Op, x: Tensor, weight: Tensor) -> Tensor:
    """Return node + weight * op(x)."""
    if op.kind in layers.CHAINS:
        return layers.chain(op.module, op.kind, x, None, weight, node)
    if op.kind in ("max_bn", "mean_bn"):
        pool, bn = op.module
        pooled = _add_mean(None, x, 1) if _is_mean_in_c(pool, x) else pool(x)
        return layers.normalise(pooled, bn, weight, node)
    if op.kind == "mean" and _is_mean_in_c(op.module, x) and not weight.requires_grad:
        return _add_mean(node, x, weight.item())
    y = op.module(x)
    if node is None:
        return y * weight
    if weight.requires_grad or node.shape != y.shape:
        return torch.addcmul(node, y, weight)
    return node.add_(y, alpha=weight.item())


def _is_mean_in_c(pool: Any, x: Tensor) -> bool:
    return isinstance(pool, nn.AvgPool2d) and pool.stride == 1 and kernels.takes_whole(x)


def _add_mean(node: Tensor | None, x: Tensor, weight: float) -> Tensor:
    scales = x.new_zeros(1, 3, x.shape[1])  # of the maximum, the mean and x itself
    scales[0, 1] = weight
    node = kernels.new_map(x).zero_() if node is None else kernels.dense(node)
    return kernels.AddMeans.apply(x, scales, node)[0]
