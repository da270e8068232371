"""Networks for NAS-Bench-201 cells that pool early, and so work on wide, small feature maps.

A skeleton is everything around the cells: where the network pools, and where it widens.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genotypes import Cell, Genotype201, live_connections
from operations import OPS
from runtime.batches import Split
from utils import UserError

# A number is a 3x3 convolution to that multiple of the width. After it, `/` adds a 2x2 max pooling,
# and `>` gives it a stride of 2. In a skeleton that begins with `1>`, a whitening stem takes the
# place of that convolution.
SKELETONS = {
    "plain": "1 2/ cells 4/ 4/ cells",
    "pool3": "2/ cells 4/ cells 8/ cells",
    "pool4": "1/ 2/ cells 4/ cells 8/ cells",
    "mobile": "1> 2> cells 4> cells",
    "mobile_deep": "1> 2 cells 3> cells 6> cells",
}
# In these, every 3x3 convolution but the first is depthwise-separable, in the cells too.
SEPARABLE = ("mobile", "mobile_deep")
_DIRECTIONS = 16  # the most principal directions that whitening keeps
_PIXELS = 2**19  # about so many pixels of the training images are used to find them


def check(skeleton: str, cell: Cell) -> None:
    if skeleton not in SKELETONS:
        raise UserError(
            f"--skeleton must be papers or one of {', '.join(SKELETONS)}, not {skeleton!r}"
        )
    if not isinstance(cell, Genotype201):
        raise UserError(f"--skeleton {skeleton} takes only NAS-Bench-201 cells")


def _separable(C_in: int, C_out: int, stride: int = 1) -> nn.Sequential:
    """A 3x3 convolution of each channel alone, and then a 1x1 convolution that mixes them."""
    depthwise = nn.Conv2d(C_in, C_in, 3, stride, 1, groups=C_in, bias=False)
    pointwise = nn.Conv2d(C_in, C_out, 1, bias=False)
    return nn.Sequential(nn.ReLU(), depthwise, pointwise, nn.BatchNorm2d(C_out))


def _dense(C_in: int, C_out: int, stride: int, pools: bool, is_first: bool) -> nn.Sequential:
    layers: list[nn.Module] = [] if is_first else [nn.ReLU()]
    layers.append(nn.Conv2d(C_in, C_out, 3, stride, 1, bias=False))
    if pools:
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, nn.BatchNorm2d(C_out))


class _Cell(nn.Module):
    def __init__(self, cell: Genotype201, C: int, separable: bool = False) -> None:
        super().__init__()
        self.edges = [edge[1:] for edge in live_connections(cell)]  # (source, target, operation)
        self.ops = nn.ModuleList(
            _separable(C, C) if separable and name == "nor_conv_3x3" else OPS[name](C, 1, True)
            for *_, name in self.edges
        )

    def forward(self, x: Tensor) -> Tensor:
        nodes = {0: x}
        for op, (source, target, _) in zip(self.ops, self.edges, strict=True):
            y = op(nodes[source])
            nodes[target] = nodes[target] + y if target in nodes else y
        return nodes[3] if self.edges else torch.zeros_like(x)


class Whiten(nn.Module):
    """Fixed filters that whiten 2x2 patches: their principal directions, at unit variance.

    Each filter comes with both signs, so the ReLU after them loses nothing (Jordan 2024).
    """

    def __init__(self, channels: int, standardise: bool, stride: int = 1) -> None:
        super().__init__()
        self.standardise, self.out_channels = standardise, 2 * min(4 * channels, _DIRECTIONS)
        self.conv = nn.Conv2d(channels, self.out_channels, 2, stride, bias=False)
        self.conv.requires_grad_(False)

    def _prepared(self, x: Tensor) -> Tensor:
        if self.standardise:  # the 0.1 keeps a blank image from becoming noise
            x = x - x.mean((1, 2, 3), keepdim=True)
            x = x / (x.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.1)
        return F.pad(x, (0, 1, 0, 1), "replicate")

    def forward(self, images: Tensor) -> Tensor:
        return self.conv(self._prepared(images))

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(self._prepared(images.cpu().double()), 2, stride=2)
        variances, directions = torch.linalg.eigh(patches.transpose(0, 1).flatten(1).cov())
        filters = (directions / (variances + 5e-3).sqrt()).T[-self.out_channels // 2 :]
        self.conv.weight.copy_(torch.cat([filters, -filters]).view(self.conv.weight.shape))


class Network(nn.Module):
    """`size` is (width, cells in each stage), and `ends` is (input channels, classes).

    `skeleton`, `head`, `stem` and `views` are as the flags of those names in flags.py.
    """

    def __init__(
        self,
        cell: Genotype201,
        skeleton: str,
        head: str,
        size: tuple[int, int],
        ends: tuple[int, int],
        stem: str = "plain",
        views: bool = False,
    ) -> None:
        super().__init__()
        check(skeleton, cell)
        (width, depth), (C, num_classes) = size, ends
        self.head, self.views, self.layers = head, views, nn.Sequential()
        steps, separable = SKELETONS[skeleton].split(), skeleton in SEPARABLE
        if stem != "plain":
            halves = steps[0] == "1>"
            self.layers.append(whiten := Whiten(C, stem == "standard", 2 if halves else 1))
            C, steps = whiten.out_channels, steps[1:] if halves else steps
        for step in steps:
            if step == "cells":
                self.layers.extend(
                    nn.Sequential(*(_Cell(cell, C, separable) for _ in range(depth)))
                )
                continue
            C_in, C = C, width * int(step.rstrip("/>"))
            stride, is_first = 2 if step.endswith(">") else 1, not len(self.layers)
            if separable and not is_first:
                self.layers.append(_separable(C_in, C, stride))
            else:
                self.layers.append(_dense(C_in, C, stride, step.endswith("/"), is_first))
        self.classifier = nn.Linear(5 * C if head == "quarters" else C, num_classes)
        self.classifier.weight.data[:, C:] = 0  # positions count only once they prove useful

    def adapt(self, train: Split) -> None:
        """Fit the stem to some images from all over the training split."""
        if isinstance(whiten := self.layers[0], Whiten):
            count = min(len(train), max(16, _PIXELS // math.prod(train.spec.shape[1:])))
            whiten.fit(next(train.batches([torch.linspace(0, len(train) - 1, count).long()]))[0])

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        logits = self._logits(images)
        if self.views and not self.training:
            logits = (logits + self._logits(images.flip(3))) / 2
        return logits, None

    def _logits(self, images: Tensor) -> Tensor:
        x = self.layers(images).relu()
        features = x.amax((2, 3)) if self.head == "max" else x.mean((2, 3))
        if self.head == "quarters":
            features = torch.cat([features, _quarters(x).flatten(1) / 2], 1)
        return self.classifier(features)


def _quarters(x: Tensor) -> Tensor:
    """Compute adaptive_avg_pool2d(x, 2), which on odd sizes neither exports nor repeats on CUDA."""
    h, w = map(int, x.shape[2:])
    window, stride = ((h + 1) // 2, (w + 1) // 2), (max(1, h // 2), max(1, w // 2))
    return F.avg_pool2d(x, window, stride).expand(-1, -1, 2, 2)
