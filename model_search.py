"""The weight-sharing supernets: every edge mixes all operations (equation 1 of the EvNAS paper).

    net = Network(16, 10, 8)
    logits = net(images, alpha)    # alpha: 2x14x8, from before the softmax

This is the plain definition, in which every layer runs as a module. `Network` has DARTS's state
dict keys.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from genotypes import EDGES_201, PRIMITIVES, PRIMITIVES_201, darts_edges
from operations import OPS, ResidualBlock, Zero, concat, preprocess, stem

_Names = Sequence[str]
_Edges = list[tuple[int, int]]
_CALIBRATION_BATCH = 16


class MixedOp(nn.Module):
    def __init__(self, ops: Iterable[nn.Module]) -> None:
        super().__init__()
        self._ops = nn.ModuleList(ops)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        """Equation 1: the sum of all operations' outputs, each times its weight."""
        return cast(Tensor, sum(w * op(x) for w, op in zip(weights, self._ops, strict=True)))


class MixedNodes(nn.Module):
    """The nodes of one cell, each the sum of a mixed edge from every earlier state."""

    def __init__(
        self, names: _Names, edges: _Edges, C: int, reduction: bool = False, pool_bn: bool = False
    ) -> None:
        super().__init__()
        self.edges, self.reduction = edges, reduction

        def build(name: str, source: int) -> nn.Module:
            op = OPS[name](C, 2 if reduction and source < 2 else 1, False)
            if pool_bn and isinstance(op, nn.MaxPool2d | nn.AvgPool2d):
                return nn.Sequential(op, nn.BatchNorm2d(C, affine=False))
            return op

        self._ops = nn.ModuleList(
            MixedOp(build(name, source) for name in names) for source, _ in edges
        )

    def operations(self) -> list[tuple[int, int, int, int, nn.Module]]:
        """List (row, column, source, target, module) of every operation but `none`, by source."""
        edges: list[Any] = list(self._ops)
        return [
            (row, column, source, target, op)
            for row, (source, target) in sorted(enumerate(self.edges), key=lambda edge: edge[1])
            for column, op in enumerate(edges[row]._ops)
            if type(op) is not Zero
        ]

    def mix(self, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
        """Compute the nodes from the input states. `weights` is (edges, operations)."""
        states = dict(enumerate(inputs))
        for row, (source, target) in sorted(enumerate(self.edges), key=lambda edge: edge[1]):
            x = self._ops[row](states[source], weights[row])
            states[target] = states[target] + x if target in states else x
        return [states[i] for i in range(len(inputs), len(states))]


class _Cell(MixedNodes):
    def __init__(
        self, names: _Names, nodes: int, C_in: list[int], C: int, reduction: bool, halve: bool
    ) -> None:
        super().__init__(names, darts_edges(nodes), C, reduction, pool_bn=True)
        self.preprocess0 = preprocess(C_in[0], C, halve, affine=False)
        self.preprocess1 = preprocess(C_in[1], C, False, affine=False)

    def forward(self, s0: Tensor, s1: Tensor, weights: Tensor) -> Tensor:
        inputs = [self.preprocess0(s0), self.preprocess1(s1)]
        return concat(self.mix(inputs, weights[int(self.reduction)]))


class Mixing(nn.Module):
    """The base of both supernets."""

    classifier: nn.Linear
    runs_one_path = False  # weight_sharing/paths.py has supernets that do

    def mixing_weights(self, alpha: Tensor) -> Tensor:
        """Return the weight of each operation on each edge."""
        return alpha.to(self.classifier.weight).softmax(-1)


class Network(Mixing):
    """The DARTS-space supernet. The papers' has C = 16 and 8 layers."""

    def __init__(
        self,
        C: int,
        num_classes: int,
        layers: int,
        in_channels: int = 3,
        primitives: Sequence[str] | None = None,
        nodes: int = 4,
    ) -> None:
        super().__init__()
        names = primitives or PRIMITIVES
        self.stem = stem(in_channels, 3 * C)
        self.cells = nn.ModuleList()
        widths, reduction_prev = [3 * C, 3 * C], False
        for i in range(layers):
            reduction = i in (layers // 3, 2 * layers // 3)
            C *= 2 if reduction else 1
            self.cells.append(_Cell(names, nodes, widths[-2:], C, reduction, reduction_prev))
            widths, reduction_prev = [*widths, nodes * C], reduction
        self.classifier = nn.Linear(widths[-1], num_classes)

    def forward(self, images: Tensor, alpha: Tensor) -> Tensor:
        weights = self.mixing_weights(alpha)
        s0 = s1 = self.stem(images)
        for cell in self.cells:
            s0, s1 = s1, cell(s0, s1, weights)
        return self.classifier(s1.mean((2, 3)))


class _Cell201(MixedNodes):
    def __init__(self, names: Sequence[str], C: int) -> None:
        super().__init__(names, EDGES_201, C)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.mix([x], weights)[-1]


class Network201(Mixing):
    """The NAS-Bench-201 supernet, with a 6x5 alpha. The papers' has C = 16 and 5 cells a stage."""

    def __init__(
        self, C: int, num_classes: int, num_cells: int, in_channels: int = 3, primitives: Any = None
    ) -> None:
        super().__init__()
        names = primitives or PRIMITIVES_201
        self.stem = stem(in_channels, C)
        self.cells = nn.ModuleList(_Cell201(names, C) for _ in range(num_cells))
        for width in (C, 2 * C):
            self.cells.append(ResidualBlock(width))
            self.cells.extend(_Cell201(names, 2 * width) for _ in range(num_cells))
        self.lastact = nn.Sequential(nn.BatchNorm2d(4 * C), nn.ReLU())
        self.classifier = nn.Linear(4 * C, num_classes)

    def forward(self, images: Tensor, alpha: Tensor) -> Tensor:
        weights = self.mixing_weights(alpha)
        x = self.stem(images)
        for cell in self.cells:
            x = cell(x, weights) if isinstance(cell, MixedNodes) else cell(x)
        return self.classifier(self.lastact(x).mean((2, 3)))


@torch.no_grad()
def calibrate(net: nn.Module, images: Tensor, alpha: Tensor) -> None:
    """Replace every BN's running statistics by this candidate's on these images."""
    momenta = {bn: bn.momentum for bn in net.train().modules() if isinstance(bn, nn.BatchNorm2d)}
    if old := [x for bn in momenta for x in (bn.running_mean, bn.running_var) if x is not None]:
        torch._foreach_zero_(old)  # an overflow in them would survive even a momentum of 1
    try:
        # In parts, since this pass would otherwise set the peak of scoring's memory.
        for done, part in enumerate(images.tensor_split(-(-len(images) // _CALIBRATION_BATCH))):
            for bn in momenta:
                bn.momentum = 1 / (done + 1)  # the mean over the parts
            net(part, alpha)
    finally:
        for bn, momentum in momenta.items():
            bn.momentum = momentum
    net.eval()
