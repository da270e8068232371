"""NEvoNAS's architecture novelty (equations 1 to 3 of that paper).

An architecture is any collection of hashable items, such as `genotypes.connections(cell)`.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

Architecture = Iterable[Hashable]


def dissimilarity(first: Architecture, second: Architecture) -> float:
    """Return 0 for two equal architectures, and 1 for two that have no item in common."""
    a, b = set(first), set(second)
    return 1 - len(a & b) / len(a | b)


def novelty(
    population: Sequence[Architecture],
    archive: Iterable[Any],
    k: int = 5,
    survivors: int = 0,
    count_twice: bool = False,
) -> np.ndarray:
    """Equation 3: each member's mean dissimilarity to its k nearest neighbours.

    The neighbours are the other members and the whole archive. The first `survivors` members are
    parents, which were archived when they were born. Each is a neighbour once, by its entry in the
    archive, unless told to `count_twice`. No member is a neighbour of its own.
    """
    pool, members = [*population, *archive], len(population)
    items = [(row, item) for row, architecture in enumerate(pool) for item in architecture]
    column_of = {item: n for n, item in enumerate({item for _, item in items})}
    has = np.zeros((len(pool), len(column_of)), np.float32)  # which architecture has which item
    has[[row for row, _ in items], [column_of[item] for _, item in items]] = 1
    common, size = has[:members] @ has.T, has.sum(1, float)  # common: (members, pool)
    # Equations 1 and 2, for all pairs at once: 1 - |intersection| / |union|.
    distance = 1 - common / (size[:members, None] + size - common)
    np.fill_diagonal(distance, np.inf)
    for parent in distance[:survivors]:
        to_parents, to_archive = parent[:survivors], parent[members:]
        if count_twice or to_parents.min() > 0:  # otherwise its entry stands for an equal parent
            to_archive[np.flatnonzero(to_archive == 0)[:1]] = np.inf
    if not count_twice:
        distance[:, :survivors] = np.inf
    nearest = np.sort(distance)[:, :k]
    exists = np.isfinite(nearest)  # there may be fewer than k
    return np.where(exists, nearest, 0).sum(1) / np.maximum(exists.sum(1), 1)


class Archive(set[frozenset[Hashable]]):
    """Every distinct architecture met so far. It has no threshold and no size limit."""

    def extend(self, population: Iterable[Architecture]) -> None:
        self.update(map(frozenset, population))
