"""NEvoNAS's architecture novelty (equations 1 to 3 of that paper).

An architecture is any collection of hashable items, such as `genotypes.connections(cell)`.
"""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

Architecture = Iterable[Hashable]


def dissimilarity(first: Architecture, second: Architecture) -> float:
    """Equations 1 and 2: 0 for equal architectures, 1 for two with no item in common."""
    a, b = set(first), set(second)
    return 1 - len(a & b) / len(a | b)


def novelty(
    population: Sequence[Architecture],
    archive: Iterable[Architecture],
    k: int = 5,
    survivors: int = 0,
) -> np.ndarray:
    """Equation 3: each member's mean dissimilarity to its k nearest neighbours.

    The neighbours are the other members and the whole archive. As in the authors' program, one
    that is in both counts twice. The first `survivors` members were archived when they were
    born, and are no neighbours of their own.
    """
    pool = [*population, *archive]
    rows: list[int] = []
    columns: list[int] = []
    column_of: dict[Hashable, int] = {}
    for row, architecture in enumerate(pool):
        for item in architecture:
            rows.append(row)
            columns.append(column_of.setdefault(item, len(column_of)))
    has = np.zeros((len(pool), len(column_of)), np.float32)
    has[rows, columns] = 1
    common, size = has[: len(population)] @ has.T, has.sum(1, float)  # common: (members, pool)
    distance = 1 - common / (size[: len(population), None] + size - common)
    np.fill_diagonal(distance, np.inf)
    for to_archive in distance[:survivors, len(population) :]:
        to_archive[np.flatnonzero(to_archive == 0)[:1]] = np.inf
    nearest = np.sort(distance)[:, :k]
    found = np.isfinite(nearest)  # there may be fewer than k
    return np.where(found, nearest, 0).sum(1) / np.maximum(found.sum(1), 1)


class Archive(set[frozenset[Hashable]]):
    """Every distinct architecture met so far. It has no threshold and no size limit."""

    def extend(self, population: Iterable[Architecture]) -> None:
        self.update(map(frozenset, population))
