"""Scoring one candidate of a standard supernet with Triton, in half precision.

    folded = fold(net, plans, alpha)       # after calibration
    logits = score(net, folded, images)

The kernels need widths that are powers of two, so the channels in between are padded with zeros.
With TRITON_INTERPRET=1 they run on a CPU.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from backends import fused_kernels, merged, plan
from backends.merged import CONV_1X1, CONV_3X3, DIL, MAX, MEAN, MEAN_201, SEP, SKIP, SKIP_201
from backends.plan import Plan
from operations import FactorizedReduce

_TILE = 4096  # values a program
_MATRIX = 128 * 128  # values of a matrix at a time, which must fit in shared memory
_LAUNCH = {"num_warps": 4, "num_stages": 1}


class _Darts(NamedTuple):
    inputs: list[tuple[Tensor, Tensor]]  # the kernel and shift that preprocess each
    taps: Tensor  # (edges, 6, 5, 5, C)
    matrices: Tensor  # (edges, 8, C in, C out): the six that follow the taps, and a halving's two
    shifts: Tensor  # (edges, 2, C), after the first halves
    scales: Tensor  # (edges, 3, C), of the maximum, the mean and the state itself
    bias: Tensor  # (nodes, C)
    stride: int


class _Nb201(NamedTuple):
    kernels: Tensor  # (edges, 3, 3, C in, C out)
    scales: Tensor  # (edges, 2, C), of the state itself and the mean
    bias: Tensor  # (nodes, C)


def _padded(x: Tensor, *dims: int) -> Tensor:
    """Pad these dimensions with zeros, to the width that the kernels need."""
    padding = [0] * (2 * x.dim())
    for dim in dims:
        size = x.shape[dim]
        padding[-2 * (dim % x.dim()) - 1] = max(16, triton.next_power_of_2(size)) - size
    return F.pad(x, padding) if any(padding) else x


def _linear(bns: list[Any], weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return (scale, shift), each (len(bns), C), of frozen batch norms times a weight each."""
    mean = torch.stack([bn.running_mean for bn in bns])
    variance = torch.stack([bn.running_var for bn in bns])
    return plan.linear(mean, variance, bns[0].eps, 1.0 if weights is None else weights[:, None])


def _column(plan: Plan, column: int) -> list[Any]:
    """Return the operations of one column of alpha, row by row."""
    return [op.module for op in sorted(plan.ops, key=lambda op: op.row) if op.column == column]


def _per_node(shift: Tensor, plan: Plan) -> Tensor:
    return torch.stack([part.sum(0) for part in shift.split(plan.targets)])  # node n has n edges


def _fold_input(op: Any, nodes: int) -> tuple[Tensor, Tensor]:
    """Fold a cell's preprocessing. Its input joins `nodes` padded nodes, or 0 after the stem."""
    if type(op) is FactorizedReduce:
        kernel, (scale, shift) = merged.halving_kernel([op]), _linear([op.bn])
    else:
        kernel, (scale, shift) = op.op[1].weight, _linear([op.op[2]])
    kernel = kernel * scale.view(-1, 1, 1, 1)
    if nodes:
        kernel = _padded(kernel.unflatten(1, (nodes, -1)), 2).flatten(1, 2)
    kernel = _padded(kernel, 0).to(torch.float16, memory_format=torch.channels_last)
    return kernel, _padded(shift[0], 0).half()


def _fold_darts(cell: Any, plan: Plan, weights: Tensor, depth: int) -> _Darts:
    taps, matrices, shifts = [], [], []
    for n, layer in (SEP + 1, 1), (SEP, 1), (DIL + 1, 1), (DIL, 1), (SEP + 1, 5), (SEP, 5):
        ops, inner = [op.op for op in _column(plan, n)], n < DIL and layer == 1
        scale, shift = _linear([op[layer + 2] for op in ops], None if inner else weights[:, n])
        window = torch.stack([op[layer].weight for op in ops])[:, :, 0]
        taps.append(F.pad(window, [(5 - window.shape[-1]) // 2] * 4).permute(0, 2, 3, 1))
        points = torch.stack([op[layer + 1].weight for op in ops])
        matrices.append(points.flatten(2).mT * scale[:, None])
        shifts.append(shift)
    pools = [_linear([op[1] for op in _column(plan, n)], weights[:, n]) for n in (MAX, MEAN)]
    scales = torch.stack([pools[0][0], pools[1][0], weights[:, SKIP, None].expand_as(shift)], 1)
    bias = sum(shifts[2:]) + pools[0][1] + pools[1][1]
    stacked = torch.stack([*matrices, *[torch.zeros_like(matrices[0])] * 2], 1)
    for edge, op in enumerate(_column(plan, SKIP)):
        if type(op) is FactorizedReduce:
            scale, shift = _linear([op.bn], weights[edge, SKIP, None])
            half = op.conv_1.out_channels
            stacked[edge, 6, :, :half] = op.conv_1.weight.flatten(1).T * scale[:, :half]
            stacked[edge, 7, :, half:] = op.conv_2.weight.flatten(1).T * scale[:, half:]
            bias[edge] += shift[0]
    nodes = len(plan.targets)
    inputs = [_fold_input(cell.preprocess0, nodes if depth > 1 else 0)]
    inputs += [_fold_input(cell.preprocess1, nodes if depth > 0 else 0)]
    return _Darts(
        inputs,
        _padded(torch.stack(taps, 1), -1).half().contiguous(),
        _padded(stacked, -2, -1).half().contiguous(),
        _padded(torch.stack(shifts[:2], 1), -1).contiguous(),
        _padded(scales, -1).half().contiguous(),
        _padded(_per_node(bias, plan), -1).contiguous(),
        plan.stride(0),
    )


def _fold_201(plan: Plan, weights: Tensor) -> _Nb201:
    kernels: Any = 0
    bias: Any = 0
    for n in CONV_1X1, CONV_3X3:
        ops = [op.op for op in _column(plan, n)]
        scale, shift = _linear([op[2] for op in ops], weights[:, n])
        kernel = torch.stack([op[1].weight for op in ops]) * scale[..., None, None, None]
        kernels, bias = kernels + F.pad(kernel, [CONV_3X3 - n] * 4), bias + shift
    scales = torch.stack([weights[:, n, None].expand_as(bias) for n in (SKIP_201, MEAN_201)], 1)
    return _Nb201(
        _padded(kernels.permute(0, 3, 4, 2, 1), -2, -1).half().contiguous(),
        _padded(scales, -1).contiguous(),
        _padded(_per_node(bias, plan), -1).contiguous(),
    )


@torch.no_grad()
def fold(net: Any, plans: dict[nn.Module, Plan], alpha: Tensor) -> list[Any]:
    """Return the folded weights of each cell, with None for a block between two stages."""
    weights, folded = alpha.softmax(-1), list[Any]()
    for depth, cell in enumerate(net.cells):
        if (one := plans.get(cell)) and one.space == "darts":
            folded.append(_fold_darts(cell, one, weights[int(one.reduction)], depth))
        else:
            folded.append(_fold_201(one, weights) if one else None)
    return folded


def _at_once(C: int) -> int:
    return min(C, max(16, _MATRIX // C))


def _darts_cell(cell: _Darts, s0: Tensor, s1: Tensor, floor: float) -> Tensor:
    """Maps are (N, H, W, C), and the inputs are rectified already."""
    (N, HS, WS, _), (nodes, C), stride = s1.shape, cell.bias.shape, cell.stride
    H, W, K, P = triton.cdiv(HS, stride), triton.cdiv(WS, stride), _at_once(C), max(16, _TILE // C)
    pixels, tiles = N * H * W, triton.cdiv(N * triton.cdiv(H, 4) * 4 * W, P)
    states = s1.new_empty((2 * stride**2 + nodes) * pixels, C)
    for n, (x, (kernel, shift)) in enumerate(zip((s0, s1), cell.inputs, strict=True)):
        slot = states.narrow(0, n * stride**2 * pixels, N * HS * WS)
        if kernel.shape[-1] == 1:
            torch.addmm(shift, x.flatten(0, 2), kernel.flatten(1).T, out=slot)
        else:
            x = merged.even_sides(x.permute(0, 3, 1, 2))
            x = F.conv2d(x, kernel, None, 2).permute(0, 2, 3, 1)
            torch.add(x, shift, out=slot.view(x.shape))
    halved, joined = s1.new_empty(2 * (nodes + 1), pixels, C), s1.new_empty(N, H, W, nodes * C)
    edge = 0
    for target in range(2, 2 + nodes):
        groups = [(1, 0, target)] if stride == 1 else [(2, 0, 2), (1, 2, target)]
        for S, first, last in groups:
            if last > first:
                fused_kernels.halves[tiles, last - first](
                    *(states, halved, cell.taps, cell.matrices, cell.shifts, edge, first, pixels),
                    *(H, W, H if S == 1 else HS, W if S == 1 else WS, S, stride, C, K, P),
                    **_LAUNCH,
                )
        fused_kernels.node[tiles,](
            *(states, halved, joined, cell.taps, cell.matrices, cell.scales, cell.bias),
            *(edge, target, pixels, floor, H, W, HS, WS, stride, nodes, C, K, P),
            **_LAUNCH,
        )
        edge += target
    return joined


def _cell_201(cell: _Nb201, x: Tensor) -> Tensor:
    """Maps are (N, C, H, W), and come out padded."""
    x = _padded(x, 1).contiguous(memory_format=torch.channels_last)
    (N, C, H, W), edge = x.shape, 0
    nodes, P = x.new_empty(len(cell.bias), N, H, W, C), max(16, _TILE // max(32, 2 * min(C, 32), C))
    for target in range(1, 1 + len(nodes)):
        fused_kernels.node_201[triton.cdiv(N * H * W, P),](
            x, nodes, *cell, edge, target, N * H * W, H, W, C, _at_once(C), P, **_LAUNCH
        )
        edge += target
    return nodes[-1].permute(0, 3, 1, 2)


@torch.no_grad()
def score(net: Any, folded: list[Any], images: Tensor) -> Tensor:
    """Return the logits. `net` must be in eval mode, and autocast off."""
    # The kernels' offsets have 32 bits, and a cell's maps add up to less than 32 of the first's.
    most = max(1, 2**31 // (32 * images.shape[2] * images.shape[3] * folded[0].bias.shape[1]))
    if len(images) > most:
        return torch.cat([score(net, folded, part) for part in images.split(most)])
    half = torch.autocast(images.device.type, torch.float16)
    with half:
        x = net.stem(images)
    if isinstance(folded[0], _Darts):
        s0 = s1 = x.relu_().permute(0, 2, 3, 1).contiguous()
        for cell in folded:
            s0, s1 = s1, _darts_cell(cell, s0, s1, -1e30 if cell is folded[-1] else 0.0)
        means = s1.mean((1, 2), dtype=torch.float32).unflatten(1, (len(cell.bias), -1))
        return net.classifier(means[..., : net.classifier.in_features // len(cell.bias)].flatten(1))
    width = x.shape[1]
    for block, cell in zip(net.cells, folded, strict=True):
        if cell is None:
            with half:
                x, width = block(x[:, :width]), 2 * width
        else:
            x = _cell_201(cell, x)
    return net.classifier(net.lastact(x[:, :width].float()).mean((2, 3)))
