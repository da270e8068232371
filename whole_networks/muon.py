"""Muon (Jordan et al. 2024), the optimiser of --orthogonal."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_RATE = 2.8  # Muon's learning rate, as a multiple of SGD's
_MOMENTUM = 0.6


def orthogonalise(sgd: torch.optim.SGD, net: nn.Module) -> None:
    """Update the dense convolutions by Muon, and leave the other parameters to SGD.

    Muon gives an update singular values near 1, so that all directions learn. Batch norm undoes the
    norm of these weights, so that is held fixed, and the learning rate is the share by which they
    turn. --momentum and --weight_decay apply only to the other parameters.
    """
    dense = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    # The first convolution has too few inputs for Muon, or is fixed.
    sgd.register_step_pre_hook(partial(turn, dense[1:]))


def turn(layers: list[nn.Conv2d], sgd: torch.optim.SGD, *_: Any) -> None:
    """Take Muon's step, and clear those gradients so that SGD skips them."""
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
    """Take three Newton-Schulz steps x <- p(x x') x, with Muon's coefficients.

    The three factors are multiplied first, on the shorter side of x, which is cheaper.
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
