"""A standard supernet cell's training pass in a few large convolutions, for a GPU.

A depthwise and a 1x1 convolution in a row are one dense convolution, whose kernel is their product.
So all the edges that leave a state can be one convolution, and one matrix product mixes them into
the nodes still to come. BN always uses the batch's statistics.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.plan import Plan

# The columns of alpha. Each convolution's 3x3 comes just before its 5x5.
MAX, MEAN, SKIP, SEP, DIL = 1, 2, 3, 4, 6
SKIP_201, CONV_1X1, CONV_3X3, MEAN_201 = 1, 2, 3, 4
_Columns = list[tuple[int, int]]  # ranges of them


def applies(plans: Iterable[Plan]) -> bool:
    """Tell whether all batch norms are training with one momentum, as a merged pass assumes."""
    settings = {(bn.training, bn.momentum) for plan in plans for bn in plan.batch_norms}
    return len(settings) == 1 and all(x and momentum is not None for x, momentum in settings)


class Pass:
    """One pass through a supernet, whose cells share their mixing matrices.

    It keeps BN's running statistics only if it `tracks` them, which takes more calls.
    """

    def __init__(self, tracks: bool) -> None:
        self.tracks = tracks
        self.known: dict[tuple[bool, int], list[tuple[Tensor, ...]]] = {}

    def darts(self, plan: Plan, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
        """Compute a DARTS cell's `mix`."""
        states, dtype = list(inputs), inputs[0].dtype
        own = [(SEP, SEP + 2), (DIL, DIL + 2), (SKIP, SKIP + 1)]
        mixers = self._mixers(plan, weights, inputs[0], own, [(MAX, MEAN + 1), (SKIP, SKIP + 1)])
        counts = _counts(plan)
        first, dilated = (_dense(plan, column, dtype).split(counts) for column in (SEP, DIL))
        taps = _pair(plan, SEP, 5).to(dtype).split(counts)  # the separable ones' second halves
        points = _points(plan, SEP, 6).to(dtype).split(counts)
        pending = None  # (pixels, C for each node still to come)
        for source, edges in enumerate(counts):
            x, stride = states[source], plan.stride(source)
            mix_sep, mix_dil, mix_halved, mix_pools, mix_skip = mixers[source]
            sep, dil = (_leaving(plan, source, n, n + 1) for n in (SEP, DIL))
            rectified = x.relu()
            y = F.conv2d(rectified, _kernel(first[source]), None, stride, 2)
            y = self._norm(y, [op.op[3] for op in sep]).relu_()
            y = F.conv2d(y, taps[source].flatten(0, 2), None, 1, 2, 1, y.shape[1])
            blocks = points[source].flatten(0, 1).flatten(2)  # (2 edges, out, in)
            eye = torch.eye(2 * edges, device=x.device, dtype=dtype)
            matrix = (blocks[:, :, None] * eye[:, None, :, None]).reshape(y.shape[1], -1)
            y = _maps(_rows(y) @ matrix.T, y)
            z = F.conv2d(rectified, _kernel(dilated[source]), None, stride, 4, 2)
            pools = torch.cat([F.max_pool2d(x, 3, stride, 1), _average(x, stride)], 1)
            parts = [
                (self._norm(y, [op.op[7] for op in sep]), mix_sep),
                (self._norm(z, [op.op[3] for op in dil]), mix_dil),
                (self._norm(pools, [op[1] for op in _leaving(plan, source, MAX, MEAN)]), mix_pools),
            ]
            if stride == 1:
                parts.append((x, mix_skip))
            else:
                ops = _leaving(plan, source, SKIP)
                halved = F.conv2d(even_sides(rectified), halving_kernel(ops), None, 2)
                parts.append((self._norm(halved, [op.bn for op in ops]), mix_halved))
            pending = _mixed(pending, parts)
            if source > 0:
                node, pending = pending.split([x.shape[1], pending.shape[1] - x.shape[1]], 1)
                states.append(_maps(node.contiguous(), y))
        return states[2:]

    def nb201(self, plan: Plan, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
        """Compute a NAS-Bench-201 cell's `mix`."""
        states, (x,) = list(inputs), inputs
        shared = [(SKIP_201, SKIP_201 + 1), (MEAN_201, MEAN_201 + 1)]
        mixers = self._mixers(plan, weights, x, [(CONV_1X1, CONV_3X3 + 1)], shared)
        kernels = _pair(plan, CONV_1X1, 1).permute(0, 1, 2, 4, 5, 3)
        kernels = kernels.to(x.dtype, memory_format=torch.contiguous_format)
        pending = None
        for source, kernel in enumerate(kernels.split(_counts(plan))):
            bns = [op.op[2] for op in _leaving(plan, source, CONV_1X1, CONV_3X3)]
            convolved = self._norm(F.conv2d(x.relu(), _kernel(kernel), None, 1, 1), bns)
            outputs = convolved, x, _average(x, 1)
            pending = _mixed(pending, list(zip(outputs, mixers[source], strict=True)))
            node, pending = pending.split([x.shape[1], pending.shape[1] - x.shape[1]], 1)
            states.append(x := _maps(node.contiguous(), x))
        return states[1:]

    def _norm(self, x: Tensor, bns: list[Any]) -> Tensor:
        """Apply these batch norms side by side. Any beyond x's channels repeat the first ones."""
        if not self.tracks:
            return F.batch_norm(x, None, None, training=True)
        C = bns[0].num_features
        buffers = [bn.running_mean for bn in bns], [bn.running_var for bn in bns]
        mean, variance = (torch.cat(each[: x.shape[1] // C]) for each in buffers)
        y = F.batch_norm(x, mean, variance, training=True, momentum=bns[0].momentum)
        for each, joined in zip(buffers, (mean, variance), strict=True):
            torch._foreach_copy_(each, joined.split(C) * (len(bns) * C // len(joined)))
        if torch.is_grad_enabled():  # a calibration needs no count
            torch._foreach_add_([bn.num_batches_tracked for bn in bns], 1)
        return y

    def _mixers(
        self, plan: Plan, weights: Tensor, x: Tensor, own: _Columns, shared: _Columns
    ) -> list[tuple[Tensor, ...]]:
        """For each source, the matrices that take its operations' outputs to its targets.

        The `own` columns have an output for each edge, and the `shared` ones one for each source.
        """
        C, key = x.shape[1], (plan.reduction, x.shape[1])
        if key not in self.known:
            rows = torch.stack([weights[op.row] for op in plan.ops if op.column == 1])
            eye, self.known[key] = torch.eye(C, device=x.device, dtype=x.dtype), []
            for w in rows.to(x.dtype).split(_counts(plan)):
                edges = torch.eye(len(w), device=x.device, dtype=x.dtype)
                small = [(w[:, a:b, None] * edges[:, None]).flatten(0, 1) for a, b in own]
                small += [w[:, a:b].T for a, b in shared]
                whole = torch.kron(torch.cat(small), eye)
                self.known[key].append(whole.split([len(part) * C for part in small]))
        return self.known[key]


def _mixed(pending: Any, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    for part, mixer in parts:
        pending = _rows(part) @ mixer if pending is None else pending.addmm(_rows(part), mixer)
    return pending


@functools.cache
def _averaging(
    shape: torch.Size, stride: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    ones = torch.ones(1, 1, *shape[1:], device=device)
    share = 1 / F.avg_pool2d(ones, 3, stride, 1, divisor_override=1)
    return ones.new_ones(shape[0], 1, 3, 3, dtype=dtype), share.to(dtype)


def _average(x: Tensor, stride: int) -> Tensor:
    """Compute operations.AvgPool, with its constants kept from call to call."""
    ones, share = _averaging(x.shape[1:], stride, x.dtype, x.device)
    return F.conv2d(x, ones, None, stride, 1, 1, x.shape[1]) * share


def _rows(x: Tensor) -> Tensor:
    """View (N, C, H, W) in channels_last as (pixels, C), without a copy."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _maps(rows: Tensor, like: Tensor) -> Tensor:
    return rows.unflatten(0, (len(like), *like.shape[2:])).permute(0, 3, 1, 2)


def _leaving(plan: Plan, source: int, *columns: int) -> list[Any]:
    return [op.module for op in plan.leaving[source] if op.column in columns]


def _counts(plan: Plan) -> list[int]:
    """Return how many edges leave each source."""
    return [len({op.row for op in ops}) for ops in plan.leaving]


def _stack(plan: Plan, column: int, layer: int) -> Tensor:
    return torch.stack([op.module.op[layer].weight for op in plan.ops if op.column == column])


def _pair(plan: Plan, column: int, layer: int) -> Tensor:
    """(edges, 2, *kernel): the kernels of a column, padded, and of the next."""
    narrow, wide = (_stack(plan, column + n, layer) for n in (0, 1))
    return torch.stack([F.pad(narrow, [1] * 4), wide], 1)


def _points(plan: Plan, column: int, layer: int) -> Tensor:
    """(edges, 2, C out, C in, 1, 1): the 1x1 kernels of a column and the next."""
    return torch.stack([_stack(plan, column + n, layer) for n in (0, 1)], 1)


def _dense(plan: Plan, column: int, dtype: torch.dtype) -> Tensor:
    """(edges, 2, C out, 5, 5, C in): the first depthwise kernels, times the 1x1 that follow."""
    taps = _pair(plan, column, 1).permute(0, 1, 3, 4, 5, 2)
    points = _points(plan, column, 2).permute(0, 1, 2, 4, 5, 3)
    return (points * taps).to(dtype, memory_format=torch.contiguous_format)


def _kernel(dense: Tensor) -> Tensor:
    return dense.flatten(0, -4).permute(0, 3, 1, 2)


def halving_kernel(ops: list[Any]) -> Tensor:
    """Return the 2x2 kernel, at stride 2, that does both convolutions of some FactorizedReduce."""
    even = F.pad(torch.stack([op.conv_1.weight for op in ops]), (0, 1, 0, 1))
    odd = F.pad(torch.stack([op.conv_2.weight for op in ops]), (1, 0, 1, 0))
    return torch.cat([even, odd], 1).flatten(0, 1).contiguous(memory_format=torch.channels_last)


def even_sides(x: Tensor) -> Tensor:
    """Pad x to even sides, which `halving_kernel` needs."""
    missing = 0, x.shape[3] % 2, 0, x.shape[2] % 2
    return F.pad(x, missing) if any(missing) else x
