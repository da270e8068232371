"""What a back end is, and the plain one, which runs the definition as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runtime import say

Scorer = Callable[[Tensor], Tensor]  # one candidate's logits for a batch of images
_CALIBRATION_BATCH = 16


@dataclass(frozen=True)
class Work:
    """What a back end is chosen and checked for."""

    device: torch.device
    image_shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32  # of the autocast that it will be called in
    trains: bool = True
    # For a supernet, which is also scored:
    gene_shape: tuple[int, ...] = ()
    bn: str = "frozen"  # as the flag
    batch_bn_in_stem: bool = True
    without: frozenset[str] = frozenset()  # those of the back end's PARTS that it must not use
    trial: bool = False  # this is the check, which must hear of every failure

    def autocast(self) -> Any:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # so it records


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


class Backend(nn.Module):
    """Runs `net` on the device. Calling it is the training pass, over net's own parameters."""

    layout: ClassVar[torch.memory_format] = torch.contiguous_format
    calls_to_replay: ClassVar[int] = 1  # of a `replayed` function, until it runs as it always will
    # What it can do without, the most valuable first, and what the user should know of each loss.
    PARTS: ClassVar[dict[str, str]] = {}

    def __init__(self, net: nn.Module, work: Work) -> None:
        super().__init__()
        self.net, self.work = net.to(work.device, memory_format=self.layout), work  # type: ignore[call-overload]

    def like(self, net: nn.Module) -> "Backend":
        """The same back end for a similar network, without another check."""
        return type(self)(net, self.work)

    def in_use(self) -> list[str]:
        """The fast paths that it takes now."""
        return []

    @classmethod
    def report_loss(cls, part: str, why: str) -> None:
        say(f"note: going on without {part} ({why}), so {cls.PARTS[part]}.")

    def network(self) -> nn.Module:
        """The network, or a twin of it for one pass."""
        return self.net

    def forward(self, images: Tensor, *alpha: Tensor) -> Any:
        return self.network()(self.laid_out(images), *alpha)

    def laid_out(self, images: Tensor) -> Tensor:
        return images.to(memory_format=self.layout)

    def exact(self) -> "Backend":
        """A back end that scores this network in float32, outside autocast."""
        return self

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        """A supernet as one candidate, until the next. It overwrites BN's running statistics."""
        self.settle_bn(alpha, calibration)
        return lambda images: self(images, alpha)

    def settle_bn(self, alpha: Tensor, calibration: Tensor) -> None:
        if self.work.bn == "frozen":
            return calibrate(self, calibration, alpha)
        for bn in self.eval().modules():
            if self.work.bn == "batch" and isinstance(bn, nn.BatchNorm2d):
                bn.train(self.work.batch_bn_in_stem or not bn.affine)

    def replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that will be called many times. All that changes must be in its arguments."""
        return function

    def scalar(self, value: float) -> float | Tensor:
        """A number, as such an argument."""
        return value
