"""The fitness of `--preset fast`: one backward pass through the cell's own untrained network.

A cell does well when it has much to learn with, keeps the image's detail, and both hands the
learning signal on and transforms it. With f the gradient's fidelity, from 0 to 1:

    fitness = capacity * sharpness * (1 + 4 f (1 - f))

All three are measured on the network and the images. No operation is known here by name.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_Pass = tuple[list[Tensor], Tensor]  # a cell's input states and its output, with their gradients


def proxy_fitness(net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Return the fitness of `net`, an untrained network of model.py."""
    passes = _trace(net, images, labels)
    f = torch.stack([_fidelity(*one) for one in passes]).mean().clamp(0, 1)
    sharpness = torch.stack([_sharpness(output.detach()) for _, output in passes]).mean()
    return _capacity(net) * sharpness * (1 + 4 * f * (1 - f))


def _capacity(net: nn.Module) -> Tensor:
    """Count the weights, in millions, of the layers that the last backward pass reached."""
    reached = [p.numel() * p.grad.any() for p in net.parameters() if p.grad is not None]
    return torch.stack(reached).sum() / 1e6


def _sharpness(x: Tensor) -> Tensor:
    """Return about 1 minus the correlation of neighbouring pixels: 1 for noise, 0 for a blur."""
    x = x - x.mean((2, 3), keepdim=True)
    steps = x.diff(dim=2).square().mean() + x.diff(dim=3).square().mean()
    return steps / (4 * x.square().mean() + 1e-20)


def _fidelity(states: list[Tensor], output: Tensor) -> Tensor:
    """The cosine between the loss's gradient after a cell and before it.

    It is 1 for a cell that hands the gradient on as it is, and 0 for one that scrambles it.
    """
    before: Any = sum(x.grad for x in states if x.grad is not None)
    after: Any = output.grad
    after = sum(after.split(before.shape[1], 1))  # a DARTS cell's output joins several nodes
    return F.cosine_similarity(before.flatten(), after.flatten(), 0, eps=1e-20)


def _trace(net: Any, images: Tensor, labels: Tensor) -> list[_Pass]:
    """Run forward and backward. Cells that halve the map are left out: their gradients differ."""
    inputs: list[Tensor] = []
    passes: list[_Pass] = []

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
    return passes
