"""The fitness of `--preset fast`: one backward pass through the cell's own untrained network.

A cell does well when it has much to learn with, and when it both hands the learning signal on and
transforms it. With f the gradient's fidelity, from 0 to 1:

    fitness = capacity * (1 + 4 f (1 - f))

Both are measured on the network and the images. No operation is known here by name.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def proxy_fitness(net: Any, images: Tensor, labels: Tensor) -> Tensor:
    """`net` is a new network of model.py."""
    f = gradient_fidelity(net, images, labels).clamp(0, 1)
    return capacity(net) * (1 + 4 * f * (1 - f))


def capacity(net: nn.Module) -> Tensor:
    """Millions of weights in the layers that the last backward pass reached."""
    reached = [p.numel() * p.grad.any() for p in net.parameters() if p.grad is not None]
    return torch.stack(reached).sum() / 1e6


def gradient_fidelity(net: Any, images: Tensor, labels: Tensor) -> Tensor:
    """The cosine between the loss's gradient after a cell and before it, averaged over the cells.

    It is 1 for a cell that hands the gradient on as it is, and 0 for one that scrambles or blocks
    it. Cells that halve the map are left out, since their two gradients differ in shape.
    """
    inputs: list[Tensor] = []
    passes: list[tuple[list[Tensor], Tensor]] = []

    def record(cell: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        states = inputs.copy() or [arguments[0]]
        inputs.clear()
        if states[0].shape[2:] == output.shape[2:]:
            passes.append((states, output))
            for x in (*states, output):
                x.retain_grad()

    for cell in net.cells:
        for name, child in cell.named_children():
            if name.startswith("preprocess"):  # a DARTS cell's operations begin after these
                child.register_forward_hook(lambda module, arguments, x: inputs.append(x))
        cell.register_forward_hook(record)
    F.cross_entropy(net.train()(images)[0], labels).backward()

    cosines = []
    for states, output in passes:
        before: Any = sum(x.grad for x in states if x.grad is not None)
        after: Any = output.grad
        after = sum(after.split(before.shape[1], 1))  # a DARTS cell's output joins several nodes
        cosines.append(F.cosine_similarity(before.flatten(), after.flatten(), 0, eps=1e-20))
    return torch.stack(cosines).mean()
