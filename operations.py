"""The operations of both search spaces, and drop-path.

`OPS[name](C, stride, affine)` builds one that keeps C channels and divides each side by the
stride, rounding up. The positions of the layers give DARTS's checkpoint keys.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

OPS: dict[str, Callable[[int, int, bool], nn.Module]] = {
    "none": lambda C, stride, affine: Zero(stride),
    "max_pool_3x3": lambda C, stride, affine: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda C, stride, affine: AvgPool(stride),
    "skip_connect": lambda C, stride, affine: (
        nn.Identity() if stride == 1 else FactorizedReduce(C, C, affine)
    ),
    "sep_conv_3x3": lambda C, stride, affine: SepConv(C, 3, stride, affine),
    "sep_conv_5x5": lambda C, stride, affine: SepConv(C, 5, stride, affine),
    "sep_conv_7x7": lambda C, stride, affine: SepConv(C, 7, stride, affine),
    "dil_conv_3x3": lambda C, stride, affine: DilConv(C, 3, stride, affine),
    "dil_conv_5x5": lambda C, stride, affine: DilConv(C, 5, stride, affine),
    "conv_7x1_1x7": lambda C, stride, affine: nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(C, C, (1, 7), (1, stride), (0, 3), bias=False),
        nn.Conv2d(C, C, (7, 1), (stride, 1), (3, 0), bias=False),
        nn.BatchNorm2d(C, affine=affine),
    ),
    "nor_conv_1x1": lambda C, stride, affine: ReLUConvBN(C, C, 1, stride, affine),
    "nor_conv_3x3": lambda C, stride, affine: ReLUConvBN(C, C, 3, stride, affine),
}


class Chain(nn.Module):
    """Layers, in `op`, that run one after another."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.op = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class ReLUConvBN(Chain):
    def __init__(
        self, C_in: int, C_out: int, kernel_size: int, stride: int = 1, affine: bool = True
    ) -> None:
        conv = nn.Conv2d(C_in, C_out, kernel_size, stride, kernel_size // 2, bias=False)
        super().__init__(nn.ReLU(), conv, nn.BatchNorm2d(C_out, affine=affine))


def _separable(C: int, k: int, stride: int, dilation: int, affine: bool) -> list[nn.Module]:
    return [
        nn.Conv2d(C, C, k, stride, dilation * (k // 2), dilation, groups=C, bias=False),
        nn.Conv2d(C, C, 1, bias=False),
        nn.BatchNorm2d(C, affine=affine),
    ]


class SepConv(Chain):
    def __init__(self, C: int, kernel_size: int, stride: int, affine: bool = True) -> None:
        super().__init__(
            nn.ReLU(),
            *_separable(C, kernel_size, stride, 1, affine),
            nn.ReLU(inplace=True),
            *_separable(C, kernel_size, 1, 1, affine),
        )


class DilConv(Chain):
    def __init__(self, C: int, kernel_size: int, stride: int, affine: bool = True) -> None:
        super().__init__(nn.ReLU(), *_separable(C, kernel_size, stride, 2, affine))


class AvgPool(nn.AvgPool2d):
    """The mean of those of a 3x3 window's pixels that lie inside the map."""

    def __init__(self, stride: int) -> None:
        super().__init__(3, stride, 1, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return super().forward(x)
        # As a convolution: before torch 2.14, a padded pooling's gradient is wrong on CUDA in
        # channels_last (pytorch#188344).
        ones = x.new_ones(int(x.shape[1]), 1, 3, 3)
        inside = F.conv2d(torch.ones_like(x[:1, :1]), ones[:1], None, self.stride, 1)
        return F.conv2d(x, ones, None, self.stride, 1, 1, int(x.shape[1])) / inside


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0.0


class FactorizedReduce(nn.Module):
    """Halve the map with two 1x1 convolutions, one on the even pixels and one on the odd."""

    def __init__(self, C_in: int, C_out: int, affine: bool = True) -> None:
        super().__init__()
        self.conv_1 = nn.Conv2d(C_in, C_out // 2, 1, bias=False)
        self.conv_2 = nn.Conv2d(C_in, C_out - C_out // 2, 1, bias=False)
        self.bn = nn.BatchNorm2d(C_out, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % 2 or x.shape[3] % 2:  # DARTS cannot take odd sides; zeros complete them
            x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        # Slices instead of strides: on the CPU, torch 2.14 crashes in the backward pass of a
        # strided 1x1 convolution on a large channels_last map of few channels.
        even, odd = x[:, :, ::2, ::2].relu(), x[:, :, 1::2, 1::2].relu()
        return self.bn(concat([self.conv_1(even), self.conv_2(odd)]))


class ResidualBlock(nn.Module):
    """The block between NAS-Bench-201's stages, which doubles the channels and halves the size."""

    def __init__(self, C_in: int) -> None:
        super().__init__()
        self.conv_a = ReLUConvBN(C_in, 2 * C_in, 3, 2)
        self.conv_b = ReLUConvBN(2 * C_in, 2 * C_in, 3)
        self.downsample = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(C_in, 2 * C_in, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_b(self.conv_a(x)) + self.downsample(x)


def stem(C_in: int, C_out: int, stride: int = 1) -> nn.Sequential:
    """The convolution and BN with which every network begins."""
    return nn.Sequential(nn.Conv2d(C_in, C_out, 3, stride, 1, bias=False), nn.BatchNorm2d(C_out))


def preprocess(C_in: int, C_out: int, halve: bool, affine: bool = True) -> nn.Module:
    """Bring a DARTS cell's input to the cell's width and, after a reduction, to its size."""
    return FactorizedReduce(C_in, C_out, affine) if halve else ReLUConvBN(C_in, C_out, 1, 1, affine)


def concat(maps: list[Tensor]) -> Tensor:
    """Join maps along their channels."""
    return torch.cat(maps, 1)


def drop_path(x: Tensor, drop_prob: float | Tensor) -> Tensor:
    """Zero each sample with probability `drop_prob`, and scale the rest to keep the mean."""
    if not isinstance(drop_prob, Tensor) and drop_prob == 0:
        return x
    kept = x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - drop_prob)
    return x * kept.div_(1 - drop_prob)
