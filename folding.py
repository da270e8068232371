"""Score one candidate of a supernet quickly, in a loop of your own.

calibrate(net, fixed_batch, alpha)
with folded(net):
    logits = net(images, alpha)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from backends import plan
from backends.folded import fold
from backends.plain import calibrate

__all__ = ["calibrate", "folded"]


@contextmanager
def folded(net: nn.Module) -> Iterator[None]:
    """Within this, the supernet runs in eval mode, with BN and alpha folded into its weights."""
    plans = plan.plans(net.eval())
    last: dict[str, Any] = {}

    def forward(images: Tensor, alpha: Tensor) -> Tensor:
        if not last or not torch.equal(alpha, last["alpha"]):
            last.update(alpha=alpha.clone(), twin=fold(net, plans))
        return type(net).forward(last["twin"], images, alpha)

    net.forward = forward
    try:
        with torch.no_grad():
            yield
    finally:
        del net.forward
