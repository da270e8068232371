"""Faster depthwise convolutions on the CPU: compiles kernels.c on first use, and calls it.

Nothing depends on it. On a GPU, in lower precision or without a C compiler, torch does the work.
"""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@functools.cache
def _library() -> ctypes.CDLL | None:
    # Built anew by each process, in about a second: a cached build could meet another processor.
    compiler, source = os.environ.get("CC", "cc"), Path(__file__).with_name("kernels.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = f"{folder}/kernels.so"
        try:
            command = [*compiler.split(), *flags, str(source), "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            notice = (
                f"note: no C compiler with OpenMP (CC={compiler}); using torch's slower kernels"
            )
            print(notice, file=sys.stderr)
            return None


def _lanes(x: Tensor) -> int:
    """The kernels' vector width, or 0 if they cannot take this map."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return 0
    library = _library()
    lanes = library.lanes() if library else 0
    return lanes if x.shape[1] >= lanes else 0


def _new_output(conv: nn.Conv2d, x: Tensor) -> Tensor:
    size = (len(x), conv.out_channels, *(-(-side // conv.stride[0]) for side in x.shape[2:]))
    return torch.empty(size, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def takes_whole(x: Tensor) -> bool:
    """Whether the scoring kernels take this map: its channels fill whole vectors."""
    lanes = _lanes(x)
    return lanes > 0 and x.shape[1] % lanes == 0


def _window(conv: nn.Conv2d) -> tuple[int, int, int]:
    return conv.kernel_size[0], conv.stride[0], conv.dilation[0]


@functools.cache
def _shape(size: torch.Size, window: tuple[int, int, int], threads: int) -> Any:
    out_h, out_w = (-(-side // window[1]) for side in size[2:])
    return (ctypes.c_long * 10)(*size, out_h, out_w, *window, threads)


def _call(name: str, window: tuple[int, int, int], x: Tensor, *arguments: Any) -> None:
    x = x.contiguous(memory_format=torch.channels_last)
    shape = _shape(x.shape, window, torch.get_num_threads())
    plain = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in (x, *arguments)]
    getattr(_library(), name)(shape, *plain)


def _taps(weight: Tensor) -> Tensor:
    return weight[:, 0].permute(1, 2, 0).contiguous()  # (C, 1, k, k) to (k, k, C)


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        out = _new_output(conv, x)
        _call("depthwise", _window(conv), x, _taps(weight), out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        flipped = _taps(weight.flip(2, 3))
        grad_x = torch.empty_like(x, memory_format=torch.channels_last)
        grad_taps = x.new_empty(len(x), *flipped.shape)
        _call("depthwise_backward", _window(ctx.conv), x, flipped, grad, grad_x, grad_taps)
        return grad_x, grad_taps.sum(0).permute(2, 0, 1).unsqueeze(1), None


class _Depthwise(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _lanes(x) and x.dim() == 4 and x.shape[1] == self.in_channels:
            return _DepthwiseFunction.apply(x, self.weight, self)
        return super().forward(x)


def accelerate(net: nn.Module) -> None:
    """Route the network's square, size-keeping depthwise convolutions through the kernels."""
    for conv in net.modules():
        if type(conv) is nn.Conv2d and conv.groups == conv.in_channels == conv.out_channels:
            k, stride, dilation = _window(conv)
            geometry = [conv.kernel_size, conv.stride, conv.dilation, conv.padding]
            square = geometry == [(n, n) for n in (k, stride, dilation, dilation * (k // 2))]
            if square and k % 2 and conv.bias is None and conv.padding_mode == "zeros":
                conv.__class__ = _Depthwise


class Separable:
    """ReLU, a depthwise convolution and a 1x1 convolution, for inference on channels_last maps.

    Unless `takes_whole(x)`, the caller applies the ReLU.
    """

    def __init__(self, depthwise: nn.Conv2d, pointwise: Tensor, dtype: torch.dtype) -> None:
        self.conv, self.weight = depthwise, depthwise.weight.detach().to(dtype)
        self.taps, self.window = _taps(self.weight), _window(depthwise)
        self.matrix = pointwise.flatten(1).T.contiguous().to(dtype)  # (C_in, C_out)

    def __call__(self, x: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
        """The result plus `bias` as a new map, or the result added to the map `into`."""
        conv = self.conv
        out = _new_output(conv, x) if into is None else into
        if takes_whole(x):
            _call("separable", self.window, x, self.taps, self.matrix, bias, out)
            return out
        x = F.conv2d(x, self.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
        pixels = out.permute(0, 2, 3, 1).view(-1, conv.groups)
        x = x.permute(0, 2, 3, 1).reshape(pixels.shape)
        torch.addmm(pixels if bias is None else bias, x, self.matrix, out=pixels)
        return out


def pointwise(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """ReLU and a 1x1 convolution by a (C_in, C_out) matrix, for inference."""
    if not takes_whole(x) or len(bias) % _lanes(x):
        return F.conv2d(x.relu(), matrix.T[:, :, None, None], bias)
    out = x.new_empty(len(x), *x.shape[2:], len(bias))
    _call("pointwise", (1, 1, 1), x, ctypes.c_long(len(bias)), matrix, bias, out)
    return out.permute(0, 3, 1, 2)


def pool_slot(op: nn.Module) -> int | None:
    """Which of the three terms of `add_pools` this operation is, if any."""
    if type(op) is nn.MaxPool2d and (op.kernel_size, op.padding, op.dilation) == (3, 1, 1):
        return None if op.ceil_mode else 0
    if type(op) is nn.AvgPool2d and (op.kernel_size, op.padding) == (3, 1):
        return None if op.ceil_mode or op.count_include_pad or op.divisor_override else 1
    return 2 if type(op) is nn.Identity else None


def add_pools(x: Tensor, scales: Tensor, nodes: list[Tensor]) -> None:
    """Add x's 3x3 maximum, its average and x to each node, times scales: (nodes, 3, channels)."""
    stride = 1 if x.shape == nodes[0].shape else 2
    pointers = (ctypes.c_void_p * len(nodes))(*(node.data_ptr() for node in nodes))
    _call("pools", (3, stride, 1), x, ctypes.c_long(len(nodes)), scales, pointers)
