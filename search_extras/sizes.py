"""The size of the network that an individual's cell makes, and how to shrink it to a limit."""

from functools import cached_property

import numpy as np
from torch import nn

import genotypes
import model
from genotypes import Cell
from runtime.spaces import Space


def _row_kinds(space: Space) -> np.ndarray:
    """Label each row of genes. An operation adds the same size on all rows with one label."""
    if space.name != "darts":
        return np.zeros(space.gene_shape[:-1], int)
    # In a reduction cell, the edges that leave an input have stride 2.
    edges = genotypes.darts_edges(len(space.derive(np.zeros(space.gene_shape))[0]) // 2)
    return np.array([[0] * len(edges), [2 if source < 2 else 1 for source, _ in edges]])


class Sizes:
    """Called with an individual's genes, it returns the (params, madds) of its final network.

    It adds up the sizes of the operations, which is much faster than building the network.
    """

    def __init__(self, space: Space, num_classes: int, image_shape: tuple[int, ...]) -> None:
        self.space, self.num_classes, self.image_shape = space, num_classes, image_shape

    def network(self, cell: Cell) -> nn.Module:
        C, depth = self.space.final_size
        return self.space.network(C, self.num_classes, depth, False, cell, self.image_shape[0])

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The size of a reference cell, and what each gene's operation adds: (*gene_shape, 2)."""
        space, kinds = self.space, _row_kinds(self.space)

        def measure(genes: np.ndarray) -> np.ndarray:
            net = self.network(space.derive(genes))
            return np.array([*model.sizes(net, self.image_shape).values()])

        base = measure(np.zeros(space.gene_shape))
        extra = np.full((*space.gene_shape, 2), np.inf)  # where the column is never chosen
        for kind in np.unique(kinds):
            for column in range(len(space.primitives)):
                genes = np.zeros(space.gene_shape)
                gene = (*np.argwhere(kinds == kind)[0], column)
                genes[gene] = 1
                if space.decode(genes, 1)[gene]:
                    extra[kinds == kind, column] = measure(genes) - base
        return base, extra

    def __call__(self, genes: np.ndarray) -> np.ndarray:
        base, extra = self._table
        return base + extra[self.space.decode(genes, 1) > 0].sum(0)

    def smallest(self) -> np.ndarray:
        """Return the size of the cell that has the cheapest operation on every edge."""
        return self(np.eye(len(self.space.primitives))[self._table[1].sum(-1).argmin(-1)])

    def shrink(self, genes: np.ndarray, limits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Exchange random operations for smaller ones until the individual is within the limits."""
        genes, extra = genes.copy(), self._table[1]
        while (self(genes) > limits).any():
            exchanges = [
                (tuple(row), column, smaller)
                for *row, column in np.argwhere(self.space.decode(genes, 1))
                for smaller, size in enumerate(extra[tuple(row)])
                if (size <= extra[*row, column]).all() and (size < extra[*row, column]).any()
            ]
            if not exchanges:
                raise ValueError(f"no cell is within {limits} (params, madds)")
            row, column, smaller = exchanges[rng.integers(len(exchanges))]
            # A swap keeps the row's softmax, and so the wiring. The nudge settles a tie.
            genes[row][[column, smaller]] = genes[row][[smaller, column]]
            genes[row] *= 1 - 1e-9
            genes[row][smaller] += 1e-9
        return genes
