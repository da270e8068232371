"""Compiles kernels.c on first use, and calls it.

Nothing depends on it. On a GPU, in another precision or without a C compiler, torch does the work.
"""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backends import plan
from utils import UserError

_Window = tuple[int, int, int]  # kernel size, stride, dilation


@functools.cache
def _library(narrow: bool = False) -> ctypes.CDLL | None:
    """Compile the kernels. `narrow` ones do without AVX-512, for maps of few channels."""
    # Built anew by each process, in a few seconds: a cached build could meet another processor.
    compiler, source = os.environ.get("CC", "cc"), Path(__file__).with_name("kernels.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    if narrow:
        flags.append("-DNARROW")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = f"{folder}/kernels.so"
        try:
            command = [*compiler.split(), *flags, str(source), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return _go_without(f"no C compiler with OpenMP (CC={compiler})")
        try:
            return ctypes.CDLL(built)
        except OSError as error:
            advice = "if programs may not run from that folder, set TMPDIR to another"
            return _go_without(f"the compiled kernels cannot be loaded ({error}; {advice})")


def _go_without(cause: str) -> Any:
    print(f"note: {cause}; using torch's kernels", file=sys.stderr)


def available() -> bool:
    return _library() is not None


def _library_for(x: Tensor, narrow: bool = False) -> Any:
    library = _library()
    if library and library.lanes() > 8 and (narrow or 8 <= x.shape[1] < library.lanes()):
        return _library(True)
    return library


def takes_values(x: Tensor) -> bool:
    in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and in_float32 and x.dim() == 4 and len(x) > 0 and available()


def _lanes(x: Tensor) -> int:
    """Return the kernels' vector width, or 0 if they cannot take this feature map."""
    lanes = _library_for(x).lanes() if takes_values(x) else 0
    return lanes if x.shape[1] >= lanes else 0


def takes(x: Tensor) -> bool:
    """Tell whether the training kernels take this feature map."""
    return _lanes(x) > 0


def takes_whole(x: Tensor) -> bool:
    """Tell whether the scoring kernels take this feature map: it must fill whole vectors."""
    lanes = _lanes(x)
    return lanes > 0 and x.shape[1] % lanes == 0


def takes_batch_norm(x: Tensor, bn: Any) -> bool:
    """Tell whether the kernel can train this batch norm on this feature map."""
    if not (bn.training and bn.momentum is not None and takes(x) and x.numel() > x.shape[1]):
        return False
    vectors = (v for v in (bn.running_mean, bn.running_var, bn.weight, bn.bias) if v is not None)
    return all(
        v.shape == x.shape[1:2] and v.dtype == x.dtype and v.is_contiguous() for v in vectors
    )


def require(condition: bool, x: Tensor) -> None:
    """C checks no bounds, so layers that do not fit each other must fail before it is called."""
    if not condition:
        raise RuntimeError(f"a tensor of the shape {tuple(x.shape)} does not fit its layer")


def is_map(y: Tensor, x: Tensor, stride: int = 1) -> bool:
    """Tell whether y can take the output of an operation on x that keeps the channels."""
    size = (*x.shape[:2], *(-(-side // stride) for side in x.shape[2:]))
    return y.shape == size and y.is_contiguous(memory_format=torch.channels_last)


def first_derivative_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse create_graph=True. torch's once_differentiable would let `grad` drop some terms."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError("the C kernels have no second derivative: use --backend plain")
        return backward(*arguments)

    return checked


@functools.cache
def _shape(size: torch.Size, window: _Window, threads: int) -> Any:
    out_h, out_w = (-(-side // window[1]) for side in size[2:])
    return (ctypes.c_int64 * 10)(*size, out_h, out_w, *window, threads)


def call(
    name: str, x: Tensor, *arguments: Any, window: _Window = (1, 1, 1), narrow: bool = False
) -> None:
    x = dense(x)
    require(all(a.is_cpu and a.dtype == x.dtype for a in arguments if isinstance(a, Tensor)), x)
    shape = _shape(x.shape, window, torch.get_num_threads())
    plain = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in (x, *arguments)]
    getattr(_library_for(x, narrow), name)(shape, *plain)


def dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def new_map(x: Tensor, stride: int = 1, channels: int = 0) -> Tensor:
    size = (len(x), channels or x.shape[1], *(-(-side // stride) for side in x.shape[2:]))
    return torch.empty(size, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


class Separable:
    """A depthwise and a 1x1 convolution of channels_last maps. `separables` runs them in C."""

    def __init__(self, depthwise: nn.Conv2d, pointwise: Tensor, dtype: torch.dtype) -> None:
        self.conv, self.weight = depthwise, depthwise.weight.detach().to(dtype)
        self.taps = self.weight[:, 0].permute(1, 2, 0).contiguous()  # (k, k, C)
        self.window = depthwise.kernel_size[0], depthwise.stride[0], depthwise.dilation[0]
        self.matrix = pointwise.flatten(1).T.contiguous().to(dtype)  # (C_in, C_out)
        k, self.channels = self.window[0], depthwise.groups
        require(self.taps.shape == (k, k, self.channels), self.weight)
        require(self.matrix.shape == (self.channels, self.channels), pointwise)

    def __call__(self, x: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
        """Compute it by torch on a rectified x: as a new map with `bias`, or added to `into`."""
        conv = self.conv
        out = new_map(x, conv.stride[0]) if into is None else into
        x = F.conv2d(x, self.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
        pixels = out.permute(0, 2, 3, 1).view(-1, conv.groups)
        x = x.permute(0, 2, 3, 1).reshape(pixels.shape)
        torch.addmm(pixels if bias is None else bias, x, self.matrix, out=pixels)
        return out


def separables(x: Tensor, steps: Sequence[tuple[Separable, Tensor | None, Tensor | None]]) -> None:
    """Run several convolutions of x, each with its bias and output: see `Step` in kernels.c."""
    fields, stride = [], steps[0][0].window[1]
    outputs = {id(out): out for _, _, out in steps if out is not None}.values()
    require({conv.channels for conv, _, _ in steps} == {x.shape[1]}, x)
    require(all(is_map(out, x, stride) for out in outputs), x)
    for conv, *given in steps:
        fields += [*conv.window[::2], conv.taps.data_ptr(), conv.matrix.data_ptr()]
        fields += [0 if tensor is None else tensor.data_ptr() for tensor in given]
    k, _, dilation = max((conv.window for conv, _, _ in steps), key=lambda w: w[0] // 2 * w[2])
    table, window = (ctypes.c_uint64 * len(fields))(*fields), (k, stride, dilation)
    call("separables", x, ctypes.c_int64(len(steps)), table, window=window)


class _SeparableFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, depthwise: Tensor, pointwise: Tensor, conv: Any) -> Tensor:
        ctx.step, out = Separable(conv, pointwise, x.dtype), new_map(x, conv.stride[0])
        ctx.save_for_backward(x, pointwise)
        separables(x, [(ctx.step, x.new_zeros(x.shape[1]), out)])
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (x, pointwise), taps = ctx.saved_tensors, ctx.step.taps
        given = taps, taps.flip(0, 1), pointwise.contiguous(), dense(grad)
        grads = new_map(x), *(x.new_empty(len(x), *w.shape) for w in (taps, pointwise))
        call("separable_backward", x, *given, *grads, window=ctx.step.window)
        return grads[0], grads[1].sum(0).permute(2, 0, 1).unsqueeze(1), grads[2].sum(0), None


def separable(x: Tensor, depthwise: nn.Conv2d, pointwise: nn.Conv2d) -> Tensor:
    """Compute pointwise(depthwise(relu(x))), with gradients."""
    return _SeparableFunction.apply(x, depthwise.weight, pointwise.weight, depthwise)


class _NormaliseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, into: Any, x: Tensor, scale: Tensor, shift: Any, bn: Any) -> Tensor:
        out, moments = new_map(x) if into is None else into, x.new_empty(2, x.shape[1])
        running = *map(ctypes.c_double, (bn.momentum, bn.eps)), bn.running_mean, bn.running_var
        call("normalise", x, scale, shift, into, *running, moments, out)
        ctx.save_for_backward(x, scale, moments)
        if into is not None:
            ctx.mark_dirty(into)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, moments), grad = ctx.saved_tensors, dense(grad)
        grads = new_map(x), torch.empty_like(scale), torch.empty_like(scale)
        call("normalise_backward", x, scale, moments, grad, *grads)
        pairs = zip((grad, *grads, None), ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in pairs)


def normalise(x: Tensor, bn: Any, scale: Tensor, shift: Tensor | None, into: Any = None) -> Tensor:
    """Compute scale * batch_norm(x) + shift, with gradients, and add it to `into` if given."""
    return _NormaliseFunction.apply(None if into is None else dense(into), x, scale, shift, bn)


def pointwise(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """Apply a ReLU, a (C_in, C_out) matrix as a 1x1 convolution, and a bias without gradient."""
    fits = matrix.dtype == x.dtype and matrix.shape == (x.shape[1], len(bias))
    if not (fits and 0 < _lanes(x) <= len(bias)):
        return F.conv2d(x.relu(), matrix.T[:, :, None, None], bias)
    return _PointwiseFunction.apply(x, matrix, bias)


class _PointwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        out = new_map(x, channels=len(bias))
        call("pointwise", x, ctypes.c_int64(len(bias)), matrix.contiguous(), bias, out)
        ctx.save_for_backward(x, matrix)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, matrix = ctx.saved_tensors
        (C_in, C_out), lanes, parts = matrix.shape, _lanes(x), min(32, len(x))
        grads = new_map(x), x.new_zeros(parts, C_out, -(-C_in // lanes) * lanes)
        given = *map(ctypes.c_int64, (C_out, parts)), matrix.T.contiguous(), dense(grad)
        call("pointwise_backward", x, *given, *grads)
        return grads[0], grads[1].sum(0)[:, :C_in].T, None


def pool_slot(op: nn.Module) -> int | None:
    """Return which of the three terms of `add_pools` this operation is, if any."""
    return {"max": 0, "mean": 1, "identity": 2}.get(plan.kind(op))


def add_pools(x: Tensor, scales: Tensor, nodes: list[Tensor], reverse: bool = False) -> None:
    """Add x's 3x3 maximum, its average and x to each node, times scales: (nodes, 3, channels)."""
    stride = 1 if x.shape == nodes[0].shape else 2
    require(all(is_map(node, x, stride) for node in nodes), x)
    require(scales.shape[-2:] == (3, x.shape[1]), x)
    pointers = (ctypes.c_void_p * len(nodes))(*(node.data_ptr() for node in nodes))
    counts = map(ctypes.c_int64, (len(nodes), reverse))
    call("pools", x, *counts, scales, pointers, window=(3, stride, 1))


class AddMeans(torch.autograd.Function):
    """`add_pools` at stride 1 and without the maximum, with gradients for x and the nodes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, *nodes: Tensor) -> tuple[Tensor, ...]:
        add_pools(x, scales, list(nodes))
        ctx.scales = scales
        ctx.mark_dirty(*nodes)
        return nodes

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = new_map(grads[0]).zero_()
        for grad, scales in zip(grads, ctx.scales, strict=True):
            add_pools(grad, scales, [grad_x], reverse=True)
        return grad_x, None, *grads
