"""NAS-Bench-201 cells in skeletons that pool early, and so spend their work on wide, small maps.

A skeleton is everything around the cells: how the network reduces its maps, and how it widens.
"""

import torch
from torch import Tensor, nn

from genotypes import Cell, Genotype201, live_connections
from operations import OPS
from utils import UserError

# A number is a 3x3 convolution to that multiple of the width, and `/` adds a 2x2 max pooling.
SKELETONS = {
    "plain": "1 2/ cells 4/ 4/ cells",
    "pool3": "2/ cells 4/ cells 8/ cells",
    "pool4": "1/ 2/ cells 4/ cells 8/ cells",
}


def check(skeleton: str, cell: Cell) -> None:
    if skeleton not in SKELETONS:
        raise UserError(f"--skeleton must be in {('papers', *SKELETONS)}, not {skeleton!r}")
    if not isinstance(cell, Genotype201):
        raise UserError(f"--skeleton {skeleton} takes only NAS-Bench-201 cells")


class _Cell(nn.Module):
    def __init__(self, cell: Genotype201, C: int) -> None:
        super().__init__()
        self.edges = [edge[1:] for edge in live_connections(cell)]  # (source, target, operation)
        self.ops = nn.ModuleList(OPS[name](C, 1, True) for *_, name in self.edges)

    def forward(self, x: Tensor) -> Tensor:
        nodes = {0: x}
        for op, (source, target, _) in zip(self.ops, self.edges, strict=True):
            y = op(nodes[source])
            nodes[target] = nodes[target] + y if target in nodes else y
        return nodes[3] if self.edges else torch.zeros_like(x)


class Network(nn.Module):
    """`size` is the width and the cells of each stage. The head takes each map's max or mean."""

    def __init__(
        self,
        cell: Genotype201,
        skeleton: str,
        head: str,
        size: tuple[int, int],
        ends: tuple[int, int],
    ) -> None:
        super().__init__()
        check(skeleton, cell)
        (width, depth), (C, num_classes) = size, ends
        self.head, self.layers = head, nn.Sequential()
        for step in SKELETONS[skeleton].split():
            if step == "cells":
                self.layers.extend(nn.Sequential(*(_Cell(cell, C) for _ in range(depth))))
                continue
            C_in, C = C, width * int(step.rstrip("/"))
            layers: list[nn.Module] = [nn.ReLU()] if len(self.layers) else []
            layers.append(nn.Conv2d(C_in, C, 3, padding=1, bias=False))
            if step.endswith("/"):
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            self.layers.append(nn.Sequential(*layers, nn.BatchNorm2d(C)))
        self.classifier = nn.Linear(C, num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        x = self.layers(images).relu()
        return self.classifier(x.amax((2, 3)) if self.head == "max" else x.mean((2, 3))), None
