"""Supernets that run only the operations of one path.

A *path* has the shape of the genes, with 1 for each operation that runs and 0 for the others.
`space.decode(genes, 1)` gives an individual's path.

    net = PathNetwork201(16, 10, 5)
    logits = net(images, path)

The operations that do not run get no gradient, so SGD neither decays their weights nor moves them
by momentum. The state dicts have the keys of model_search.py's networks.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import model_search
from model_search import MixedNodes, MixedOp
from operations import Zero
from runtime.spaces import Space
from utils import UserError


class PathEdge(MixedOp):
    def __init__(self, ops: nn.ModuleList, stride: int) -> None:
        super().__init__([])
        self._ops, self.stride = ops, stride

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        """Equation 1, without the operations whose weight is 0."""
        outputs = [weights[n] * self._ops[n](x) for n, w in enumerate(weights.tolist()) if w]
        if not outputs:
            return torch.zeros_like(x[:, :, :: self.stride, :: self.stride])
        return sum(outputs[1:], outputs[0])


class SinglePath(model_search.Mixing):
    """Makes a supernet take a path in the place of alpha."""

    runs_one_path = True

    def __init__(self, *arguments: Any, **more: Any) -> None:
        super().__init__(*arguments, **more)
        cells: list[Any] = [x for x in self.modules() if isinstance(x, MixedNodes)]
        for cell in cells:
            for row, (source, _) in enumerate(cell.edges):
                stride = 2 if cell.reduction and source < 2 else 1
                cell._ops[row] = PathEdge(cell._ops[row]._ops, stride)
        self.edges: list[tuple[int, int]] = cells[0].edges
        self.is_operation = [type(op) is not Zero for op in cells[0]._ops[0]._ops]

    def mixing_weights(self, alpha: Tensor) -> Tensor:
        """There is no softmax. The weights stay on the CPU, where they decide what runs."""
        path = alpha.cpu().float()
        return path * torch.from_numpy(self.live(path.detach().numpy()))

    def live(self, path: np.ndarray) -> np.ndarray:
        """Mark the operations of a path that lie between a cell's input and its output."""
        chosen = (path != 0) & self.is_operation
        for cell in chosen.reshape(-1, *chosen.shape[-2:]):
            cell[_dead_edges(self.edges, cell.any(1).tolist())] = False
        return chosen


def _dead_edges(edges: list[tuple[int, int]], has_operation: list[bool]) -> list[int]:
    """Return the rows of the edges that get no input, or whose output nothing reads."""
    inputs, last = edges[0][1], edges[-1][1]
    # A DARTS cell has two inputs, and its output joins all of its nodes.
    fed, read = set(range(inputs)), set(range(last + 1)) if inputs == 2 else {last}
    used = [edge for edge, is_used in zip(edges, has_operation, strict=True) if is_used]
    for source, target in used:
        if source in fed:
            fed.add(target)
    for source, target in reversed(used):
        if target in read:
            read.add(source)
    return [n for n, (source, target) in enumerate(edges) if not (source in fed and target in read)]


class PathNetwork(SinglePath, model_search.Network):
    """The DARTS-space supernet, one path at a time."""


class PathNetwork201(SinglePath, model_search.Network201):
    """The NAS-Bench-201 supernet, one path at a time."""


def with_single_paths(space: Space) -> Space:
    """Return the same space, with a supernet that runs one path at a time."""
    mixed: Any = space.supernet
    for network in PathNetwork, PathNetwork201:
        if getattr(mixed, "func", None) in network.__bases__:
            return replace(space, supernet=partial(network, **mixed.keywords))
    raise UserError(
        "single paths need a supernet of model_search.py, and yours is of another class: "
        "edit that file, or patch the methods of its networks"
    )


class PathSizes:
    """Called with a path, it returns its size, from 0 to 1 for the largest of the space.

    The size is logarithmic in the number of parameters of the path's live operations.
    """

    _SMALL = 0.05  # below this share of the largest path's parameters, it is about linear

    def __init__(self, net: nn.Module, space: Space) -> None:
        self.params = np.zeros(space.gene_shape)  # of each gene's operation, over all cells
        for cell in (x for x in net.modules() if isinstance(x, MixedNodes)):
            of_cell = self.params[int(cell.reduction)] if self.params.ndim == 3 else self.params
            for row, column, _, _, op in cell.operations():
                of_cell[row, column] += sum(p.numel() for p in op.parameters())
        largest = space.decode(self.params / max(1, self.params.max()), 1)
        self.most = max(1, (largest * self.params).sum())
        self.live = getattr(net, "live", lambda path: path)

    def __call__(self, path: np.ndarray) -> float:
        share = min(1, (self.live(path) * self.params).sum() / self.most)
        return float(np.log1p(share / self._SMALL) / np.log1p(1 / self._SMALL))
