"""Which paths a training step takes. A sampler is a function of (space, rng) that returns them.

The gradients of a step's paths are added up. paths.py says what a path is.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.random import Generator

import genotypes
from operations import OPS
from runtime.spaces import Space

Sampler = Callable[[Space, Generator], Sequence[np.ndarray]]
_LARGEST_IS_DRAWN = 2.5  # times as often as an operation without weights


def uniform(space: Space, rng: Generator) -> list[np.ndarray]:
    """One uniformly drawn cell (Li and Talwalkar 2019; Guo et al. 2020)."""
    return [space.decode(rng.random(space.gene_shape), 1)]


def fair(space: Space, rng: Generator) -> list[np.ndarray]:
    """As many paths as there are operations, with each once on each edge (Chu et al. 2021)."""
    *edges, operations = space.gene_shape
    orders = rng.permuted(np.tile(np.arange(operations), (*edges, 1)), axis=-1)
    return [np.eye(operations)[orders[..., n]] for n in range(operations)]


def by_size(space: Space, rng: Generator) -> list[np.ndarray]:
    """One cell that is not dead. Large operations learn more slowly, so they are drawn more."""
    odds = 1 + (_LARGEST_IS_DRAWN - 1) * np.sqrt(_relative_sizes(tuple(space.primitives)))
    if space.name == "darts":  # whose cells have no `none`
        odds = odds * [name != "none" for name in space.primitives]
    edges = space.gene_shape[:-1]
    while True:
        operations = rng.choice(len(odds), edges, p=odds / odds.sum())
        strengths = 1 + rng.random((*edges, 1))  # by which a DARTS node chooses its two edges
        genes = np.eye(len(odds))[operations] * strengths
        if not genotypes.is_dead(space.derive(genes)):
            return [space.decode(genes, 1)]


@functools.cache
def _relative_sizes(names: tuple[str, ...]) -> np.ndarray:
    """Return each operation's parameters at 16 channels, as a share of the largest's."""
    with torch.device("meta"):
        sizes = [sum(p.numel() for p in OPS[name](16, 1, False).parameters()) for name in names]
    return np.array(sizes) / max(1, *sizes)


SAMPLERS: dict[str, Sampler] = {"uniform": uniform, "fair": fair, "by_size": by_size}
