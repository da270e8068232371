"""Dense 3x3 convolutions on the CPU by Winograd's F(4x4, 3x3), with their ReLU and max pooling.

That takes a quarter of the multiplications. The results differ from torch's by a few millionths.
"""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends import kernels

_LANES = 8  # for fewer channels torch is faster; more are padded to a multiple of this
_WIDEST = 256 * 256  # beyond so many weights a tap, their transforms no longer fit the cache
_FEWEST_PIXELS = 256  # of a batch; for fewer, transforming the weights costs more than it saves


def is_dense(conv: nn.Conv2d) -> bool:
    """Tell whether it is a 3x3 convolution that keeps the map's size and mixes all channels."""
    return conv.stride == conv.dilation == conv.padding == (1, 1) and conv.groups == 1


def takes(x: Tensor, weight: Tensor) -> bool:
    """Tell whether Winograd's algorithm is faster than torch for this convolution."""
    C_out, C_in, *window = weight.shape
    if not (kernels.takes_values(x) and window == [3, 3] and x.shape[1] == C_in):
        return False
    n, _, h, w = x.shape
    has_widths = min(C_in, C_out) >= _LANES and C_in * C_out <= _WIDEST
    return has_widths and min(h, w) > 2 and n * h * w >= _FEWEST_PIXELS


def convolve(x: Tensor, weight: Tensor, pool: bool = False) -> Tensor:
    """Convolve relu(x), with gradients. The pooling is 2x2, and keeps a last odd row or column."""
    C_out, C_in = weight.shape[:2]
    if C_in % _LANES or C_out % _LANES:
        x = F.pad(x.permute(0, 2, 3, 1), (0, -C_in % _LANES)).permute(0, 3, 1, 2)
        weight = F.pad(weight, (0, 0, 0, 0, 0, -C_in % _LANES, 0, -C_out % _LANES))
    out = _Convolution.apply(x, weight, pool)
    return out[:, :C_out] if C_out % _LANES else out


def add_to(node: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add the convolution of relu(x) to `node`, which is in channels_last, without gradients."""
    if len(weight) % _LANES or len(weight) != x.shape[1] or not kernels.is_map(node, x):
        node += convolve(x, weight)
    else:
        _call("dense", x, weight, False, ctypes.c_int64(1), _taps(weight), node, None)


def _taps(weight: Tensor) -> Tensor:
    return weight.permute(2, 3, 1, 0).contiguous()


def _call(name: str, x: Tensor, weight: Tensor, pool: bool, *arguments: Any) -> None:
    narrow = any(width % 16 for width in weight.shape[:2])
    window = 3, 2 if pool else 1, 1
    kernels.call(name, x, ctypes.c_int64(len(weight)), *arguments, window=window, narrow=narrow)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pool: bool) -> Tensor:
        x, out = kernels.dense(x), kernels.new_map(x, 2 if pool else 1, len(weight))
        which = torch.empty_like(out) if pool else None
        _call("dense", x, weight, pool, ctypes.c_int64(0), _taps(weight), out, which)
        ctx.save_for_backward(x, weight, which)
        return out

    @staticmethod
    @kernels.first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, which = ctx.saved_tensors
        grad_x = kernels.new_map(x) if ctx.needs_input_grad[0] else None
        grad_taps = x.new_empty(torch.get_num_threads(), 3, 3, x.shape[1], len(weight))
        given = _taps(weight.transpose(0, 1)), kernels.dense(grad), which
        _call("dense_backward", x, weight, which is not None, *given, grad_x, grad_taps)
        return grad_x, grad_taps.sum(0).permute(3, 2, 0, 1), None
