"""The fast scorer: a supernet with one candidate's BN statistics and mixing weights folded in.

With BN frozen, all that follows an operation's last convolution is linear. The BN and the mixing
weight go into that convolution's weights, the shifts of a node's operations become one bias, and
every operation adds straight into its node. The logits are the plain modules', up to rounding.

    calibrate(net, fixed_batch, alpha)
    with folded(net):
        logits = net(images, alpha)
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernels import Separable, add_pools, pointwise, pool_slot, takes_whole
from model_search import MixedNodes
from operations import DilConv, ReLUConvBN, SepConv

_CALIBRATION_BATCH = 16


@torch.no_grad()
def calibrate(net: nn.Module, images: Tensor, alpha: Tensor) -> None:
    """Replace every BN's running statistics by this candidate's on these images."""
    momenta = {bn: bn.momentum for bn in net.modules() if isinstance(bn, nn.BatchNorm2d)}
    # In parts, since this pass would otherwise set the peak of scoring's memory.
    for done, part in enumerate(images.tensor_split(-(-len(images) // _CALIBRATION_BATCH))):
        for bn in momenta:
            bn.momentum = 1 / (done + 1)  # the mean over the parts
        net.train()(part, alpha)
    for bn, momentum in momenta.items():
        bn.momentum = momentum
    net.eval()


@contextmanager
def folded(net: nn.Module) -> Iterator[None]:
    """Within this, the supernet runs in eval mode as the one candidate it is first called with."""
    cells: list[Any] = [cell for cell in net.eval().children() for cell in cell.children()]
    cells = [cell for cell in cells if isinstance(cell, MixedNodes)]
    inputs = [op for cell in cells for op in cell.children() if type(op) is ReLUConvBN]
    for cell in cells:
        cell.mix = _FoldedNodes(cell)
    for op in inputs:
        op.forward = _fold_pointwise(op.op)  # type: ignore[method-assign,assignment]
    try:
        with torch.no_grad():
            yield
    finally:
        for cell in cells:
            del cell.mix
        for op in inputs:
            del op.forward


def _linear(bn: Any, weight: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """The scale and shift per channel of weight * bn(x), for a frozen BN without its own."""
    scale = weight * (bn.running_var + bn.eps).rsqrt()
    return scale, -bn.running_mean * scale


class _FoldedNodes:
    """Stands in for a cell's `mix`."""

    def __init__(self, cell: MixedNodes) -> None:
        self.cell = cell
        self.bias: dict[int, Any] = defaultdict(int)  # by target state
        # Four kinds of work for each source state, each entry beginning with its target:
        self.separable: dict[int, list[tuple[int, Callable[..., Tensor]]]] = defaultdict(list)
        self.dense: dict[int, dict[int, Tensor]] = defaultdict(dict)  # one kernel an edge
        self.pools: dict[int, Tensor] = {}  # (later nodes, 3, channels), for kernels.add_pools
        self.other: dict[int, list[tuple[int, nn.Module, Tensor]]] = defaultdict(list)

    def _fold(self, weights: Tensor, x: Tensor) -> None:
        op: Any
        last = self.cell.edges[-1][1]
        for row, column, source, target, op in self.cell.operations():
            weight = weights[row, column]
            if type(op) in (SepConv, DilConv):
                scale, shift = _linear(op.op[-1], weight)
                self.separable[source].append((target, _fold_separable(op.op, scale, x.dtype)))
            elif type(op) is ReLUConvBN and op.op[1].stride == (1, 1):
                scale, shift = _linear(op.op[-1], weight)
                kernel = op.get_parameter("op.1.weight") * scale.view(-1, 1, 1, 1)
                if target in self.dense[source]:
                    kernel = _add_kernels(kernel, self.dense[source][target])
                self.dense[source][target] = kernel.to(x.dtype, memory_format=torch.channels_last)
            else:
                scale, shift = weight, x.new_zeros(x.shape[1])
                if type(op) is nn.Sequential and isinstance(op[0], nn.MaxPool2d | nn.AvgPool2d):
                    op, (scale, shift) = op[0], _linear(op[1], weight)
                if takes_whole(x) and (slot := pool_slot(op)) is not None:
                    if source not in self.pools:  # a source's first target comes first
                        self.pools[source] = x.new_zeros(last + 1 - target, 3, x.shape[1])
                    self.pools[source][target - last - 1, slot] += scale
                else:
                    self.other[source].append((target, op, scale.view(-1, 1, 1).to(x.dtype)))
            self.bias[target] = self.bias[target] + shift

    def __call__(self, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
        if not self.bias:
            self._fold(weights, inputs[0])
        n, _, h, w = inputs[0].shape
        if getattr(self.cell, "reduction", False):
            h, w = -(-h // 2), -(-w // 2)
        nodes = [
            self.bias[target].to(inputs[0].dtype).repeat(n, h, w, 1).permute(0, 3, 1, 2)
            for target in sorted(self.bias)
        ]
        states = inputs + nodes
        for source, x in enumerate(states[:-1]):
            rectified = x if not self.dense[source] and takes_whole(x) else x.relu()
            for target, add in self.separable[source]:
                add(rectified, into=states[target])
            for target, kernel in self.dense[source].items():
                states[target] += F.conv2d(rectified, kernel, padding=kernel.shape[-1] // 2)
            if source in self.pools:
                add_pools(x, self.pools[source], states[-len(self.pools[source]) :])
            outputs: dict[nn.Module, Tensor] = {}  # the edges share their poolings
            for target, op, scale in self.other[source]:
                if op not in outputs:
                    outputs[op] = op(x)
                states[target].addcmul_(outputs[op], scale)
        return nodes


def _fold_pointwise(layers: Any) -> Callable[[Tensor], Tensor]:
    """layers: the ReLU, 1x1 convolution and BN that preprocess a DARTS cell's input."""
    scale, shift = _linear(layers[2])
    matrix = layers[1].weight.detach().flatten(1).T * scale
    return partial(pointwise, matrix=matrix.contiguous(), bias=shift)


def _fold_separable(layers: Any, scale: Tensor, dtype: torch.dtype) -> Callable[..., Tensor]:
    """layers: ReLU, depthwise, 1x1 and BN, once or twice. `scale` replaces the last BN."""
    last = Separable(layers[-3], layers[-2].weight * scale.view(-1, 1, 1, 1), dtype)
    if len(layers) == 4:
        return last
    scale, shift = _linear(layers[3])
    first = Separable(layers[1], layers[2].weight * scale.view(-1, 1, 1, 1), dtype)
    shift = shift.to(dtype)

    def both(x: Tensor, into: Tensor) -> Tensor:
        x = first(x, bias=shift)
        return last(x if takes_whole(x) else x.relu_(), into=into)

    return both


def _add_kernels(a: Tensor, b: Tensor) -> Tensor:
    """One kernel for the sum of two convolutions: a 1x1 goes into the centre of a 3x3."""
    small, large = sorted((a, b), key=lambda kernel: kernel.shape[-1])
    return large + F.pad(small, [(large.shape[-1] - small.shape[-1]) // 2] * 4)
