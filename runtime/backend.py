"""A back end runs a network on a device. This one runs its modules as they are written.

backends/ has subclasses that compute the same results faster.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import model_search
from runtime import extensions

Scorer = Callable[[Tensor], Tensor]  # gives one candidate's logits for a batch of images


@dataclass
class CheckResults:
    """What the checks of the fast paths have shown so far. A run's networks share one."""

    checked: set[Hashable] = field(default_factory=set)  # the layers and the edits met so far
    failed: set[str] = field(default_factory=set)  # the fast paths that gave wrong results


@dataclass(frozen=True)
class BackendOptions:
    """How a network will be run. The back end is chosen and checked for these options."""

    device: torch.device
    image_shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32  # the precision of autocast
    trains: bool = True
    # For a supernet, which is also scored:
    gene_shape: tuple[int, ...] = ()
    bn: str = "frozen"  # as --bn
    checks: CheckResults = field(default_factory=CheckResults)
    record_edits: bool = False  # as --backend record_edits
    trial: bool = False  # True during the check, which needs every failure as an exception

    def autocast(self) -> Any:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        # CUDA graphs need the cache to be off.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)


class Backend(nn.Module):
    """Runs `net` on the device. Call it as you would call the network."""

    layout: ClassVar[torch.memory_format] = torch.contiguous_format  # of the feature maps
    weight_layout: ClassVar[torch.memory_format] = torch.contiguous_format

    def __init__(self, net: nn.Module, options: BackendOptions) -> None:
        super().__init__()
        self.net, self.options = net.to(options.device, memory_format=self.weight_layout), options  # type: ignore[call-overload]

    def in_use(self) -> list[str]:
        """Return the names of the fast paths that it uses now."""
        return []

    def network(self) -> nn.Module:
        """Return the module that computes the next pass. A fast back end gives a faster copy."""
        return self.net

    def forward(self, images: Tensor, *alpha: Tensor) -> Any:
        return self.network()(images.to(memory_format=self.layout), *alpha)

    def step_of(self, learner: Any, memory_probe: Any) -> Callable[..., Tensor]:
        """Return a function that does what `learner.step` does, perhaps faster."""
        return learner.step

    def check_again(self, images: Tensor) -> None:
        """Compare any fast paths with the modules. Each epoch begins with this."""

    def scalar(self, value: float) -> float | Tensor:
        """Convert a number into an argument of the training step. CUDA graphs need a tensor."""
        return value

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        """Return the supernet as one candidate. It is valid until the next call.

        This overwrites the running statistics of the batch norm layers.
        """
        self.settle_bn(alpha, calibration)
        return lambda images: self(images, alpha)

    def settle_bn(self, alpha: Tensor, calibration: Tensor) -> None:
        """Prepare the batch norm layers for scoring one candidate, as --bn says."""
        if self.options.bn == "frozen":
            return model_search.calibrate(self, calibration, alpha)
        # In NAS-Bench-201's space, the authors' program uses a batch's statistics only in cells.
        only_in_cells = isinstance(self.net, model_search.Network201) and not self.net.runs_one_path
        for bn in self.eval().modules():
            if self.options.bn == "batch" and isinstance(bn, nn.BatchNorm2d):
                bn.train(not (bn.affine and only_in_cells))

    def exact(self) -> "Backend":
        """Return a back end that scores this network in float32, outside autocast."""
        return self


def backend_for(net: nn.Module, options: BackendOptions, asked: str = "auto") -> Backend:
    """Return the back end that --backend asks for."""
    if asked == "record_edits":
        extensions.need("backends/", "--backend record_edits")
        options = replace(options, record_edits=True)
    fast = None if asked == "plain" else extensions.fast_backend(net, options)
    return Backend(net, options) if fast is None else fast
