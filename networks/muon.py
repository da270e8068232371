"""The optimiser of --orthogonal."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_RATE, _MOMENTUM = 2.8, 0.6  # that rate is a multiple of the other weights'


def orthogonalise(sgd: torch.optim.SGD, net: nn.Module) -> None:
    """Move the dense convolutions by Muon (Jordan et al. 2024), and leave the rest to SGD.

    An update gets singular values near 1, so all directions learn. BN undoes the size of these
    weights, so holding it fixed makes the learning rate the share by which they turn.
    """
    dense = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    # The first has too few inputs, or is fixed.
    sgd.register_step_pre_hook(partial(turn, dense[1:]))


def turn(layers: list[nn.Conv2d], sgd: torch.optim.SGD, *_: Any) -> None:
    rate = _RATE * sgd.param_groups[0]["lr"]
    with torch.no_grad():
        for weight in (layer.weight for layer in layers):
            if weight.grad is not None:
                grad = weight.grad.where(weight.grad.norm().isfinite(), 0)  # float16 may overflow
                momentum = sgd.state[weight]["momentum_buffer"].mul_(_MOMENTUM).add_(grad)
                update = _orthogonal(grad.add(momentum, alpha=_MOMENTUM).flatten(1))
                weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(rate * update.view_as(weight))
                weight.grad = None


def _orthogonal(x: Tensor) -> Tensor:
    """Three steps of the Newton-Schulz iteration x <- p(x x') x, with Muon's coefficients.

    They are multiplied up on the small side of x, which then takes them all at once.
    """
    x = x / (x.norm() + 1e-12)
    gram = x @ x.T
    factor = p = _polynomial(gram)
    for _ in range(2):
        gram = p @ gram @ p
        p = _polynomial(gram)
        factor = p @ factor
    return factor @ x


def _polynomial(gram: Tensor) -> Tensor:
    p = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    p.diagonal().add_(3.4445)
    return p
