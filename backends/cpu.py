"""The CPU back end, which runs convolutions and batch norm through the C kernels."""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from backends import kernels, layers, plan
from backends.fast import FastBackend
from runtime.backend import BackendOptions


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands a step's maps back to the system, and the next step pays to get them again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, where glibc's own choice ends
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


class Cpu(FastBackend):
    # The kernels arrange the weights themselves, and tools such as pruning need `weight.view(-1)`.
    weight_layout = torch.contiguous_format

    def __init__(self, net: nn.Module, options: BackendOptions) -> None:
        super().__init__(net, options)
        _keep_freed_memory()

    def stand_ins(self) -> dict[nn.Module, Callable[..., Any]]:
        parts = super().stand_ins()
        for module in self.net.modules():
            if (kind := plan.kind(module)) in layers.CHAINS:
                parts[module] = functools.partial(layers.chain, module, kind)
            elif plan.is_block(module):
                parts[module] = functools.partial(layers.run_block, module)
            elif plan.is_separable_block(module):
                parts[module] = functools.partial(layers.run_separable_block, module)
            elif type(module) is nn.BatchNorm2d and plan.is_usual(module):
                parts[module] = functools.partial(layers.normalise, bn=module)
        return parts

    def in_use(self) -> list[str]:
        in_c = self.options.dtype == torch.float32 and kernels.available()
        in_c = in_c and not self.runs_plainly()
        return [*super().in_use(), "C kernels"] if in_c else super().in_use()
