"""A search space with size limits, whose first population may hold cells of the user's choice."""

from dataclasses import replace
from typing import Any

import numpy as np

import genotypes
from runtime.spaces import Space
from search_extras.sizes import Sizes
from utils import UserError


class Limits:
    """--max_params and --max_madds, for the network that will be trained."""

    def __init__(self, flags: Any, sizes: Sizes) -> None:
        self.sizes = sizes
        self.most = 1e6 * np.array([flags.max_params or np.inf, flags.max_madds or np.inf])
        width, depth = sizes.space.final_size
        self.size_text = f"--final_channels {width} --final_{sizes.space.depth_flag} {depth}"
        if ((least := sizes.smallest()) > self.most).any():
            params, madds = np.ceil(least) / 1e6
            raise UserError(
                f"no cell is within the size limit at {self.size_text}: the smallest has "
                f"{params} M parameters and {madds} M multiply-adds"
            )

    def allow(self, genes: np.ndarray) -> bool:
        return bool((self.sizes(genes) <= self.most).all())

    def repair(self, genes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.sizes.shrink(genes, self.most, rng)


def constrained(space: Space, start_from: list[str], limits: Limits | None) -> Space:
    """Return a space that starts with these cells, and shrinks any that are over the limits."""
    first = [space.encode(genotypes.parse(text, any_operation=True)) for text in start_from]
    for text, genes in zip(start_from, first, strict=True):
        if limits and not limits.allow(genes):
            raise UserError(f"--start_from {text} is over the size limit at {limits.size_text}")

    def admit(offspring: np.ndarray, generation: int, rng: np.random.Generator) -> np.ndarray:
        if first and generation == 0:
            offspring = np.concatenate([first, offspring[len(first) :]])
        if limits:
            offspring = np.stack([limits.repair(genes, rng) for genes in offspring])
        return offspring

    return replace(space, admit=admit)
