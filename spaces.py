"""Each search space as one object, which the scripts are handed, and size limits within it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

import genotypes
import model
import model_search
from genotypes import Cell
from runtime import UserError


@dataclass(frozen=True, eq=False)
class Space:
    name: str
    primitives: list[str]
    row_kinds: np.ndarray  # a label per row of genes; an operation's size is the same within one
    derive: Callable[[np.ndarray], Cell]
    decode: Callable[[np.ndarray, float], np.ndarray]
    encode: Callable[[Any], np.ndarray]  # a cell to genes from which it derives
    supernet: Callable[..., nn.Module]  # (C, num_classes, depth, in_channels)
    network: Callable[..., nn.Module]  # (C, num_classes, depth, auxiliary, cell, in_channels)
    batch_bn_in_stem: bool  # whether `--bn batch` also covers the BN outside cells
    depth_flag: str  # the setting that gives `depth`
    final_size: tuple[int, int]  # (C, depth) of the network that train_final.py builds

    @property
    def gene_shape(self) -> tuple[int, ...]:
        return (*self.row_kinds.shape, len(self.primitives))

    def final_network(self, cell: Cell, num_classes: int, in_channels: int) -> nn.Module:
        C, depth = self.final_size
        return self.network(C, num_classes, depth, False, cell, in_channels)


def _network_201(
    C: int, num_classes: int, depth: int, auxiliary: bool, cell: Any, in_channels: int = 3
) -> nn.Module:
    return model.Network201(C, num_classes, depth, cell, in_channels)


def _encode(primitives: list[str], rows: tuple[int, ...], cell: Cell) -> np.ndarray:
    try:
        if (genes := genotypes.encode(cell, primitives)).shape[:-1] != rows:
            raise ValueError("it is of another --space, or has another number of --nodes")
    except ValueError as error:
        raise UserError(f"the supernet does not contain {cell}: {error}") from None
    return genes


def darts_space(primitives: list[str], nodes: int) -> Space:
    edges = genotypes.darts_edges(nodes)
    return Space(
        name="darts",
        primitives=primitives,
        # In a reduction cell, the edges that leave an input have stride 2.
        row_kinds=np.array([[0] * len(edges), [2 if source < 2 else 1 for source, _ in edges]]),
        derive=partial(genotypes.derive, primitives=primitives),
        decode=partial(genotypes.decode, primitives=primitives),
        encode=partial(_encode, primitives, (2, len(edges))),
        supernet=partial(model_search.Network, primitives=primitives, nodes=nodes),
        network=model.NetworkCIFAR,
        batch_bn_in_stem=True,
        depth_flag="layers",
        final_size=(36, 20),
    )


def nb201_space(primitives: list[str]) -> Space:
    return Space(
        name="nb201",
        primitives=primitives,
        row_kinds=np.zeros(6, int),
        derive=partial(genotypes.derive_201, primitives=primitives),
        decode=partial(genotypes.decode_201, primitives=primitives),
        encode=partial(_encode, primitives, (6,)),
        supernet=partial(model_search.Network201, primitives=primitives),
        network=_network_201,
        batch_bn_in_stem=False,
        depth_flag="num_cells",
        final_size=(16, 5),
    )


DARTS, NB201 = darts_space(genotypes.PRIMITIVES, 4), nb201_space(genotypes.PRIMITIVES_201)
SPACES = {space.name: space for space in (DARTS, NB201)}


def space_of(cell: Cell) -> Space:
    return NB201 if isinstance(cell, genotypes.Genotype201) else DARTS


class Sizes:
    """(params, madds) of any individual's final network, as a sum over its operations."""

    def __init__(self, space: Space, num_classes: int, image_shape: tuple[int, ...]) -> None:
        self.space, self.num_classes, self.image_shape = space, num_classes, image_shape

    def network(self, cell: Cell) -> nn.Module:
        return self.space.final_network(cell, self.num_classes, self.image_shape[0])

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """A reference cell's size, and what each gene's operation adds: (*gene_shape, 2)."""
        space = self.space

        def measure(genes: np.ndarray) -> np.ndarray:
            net = self.network(space.derive(genes))
            return np.array([*model.sizes(net, self.image_shape).values()])

        base = measure(np.zeros(space.gene_shape))
        extra = np.full((*space.gene_shape, 2), np.inf)  # where the column is never chosen
        for kind in np.unique(space.row_kinds):
            for column in range(len(space.primitives)):
                genes = np.zeros(space.gene_shape)
                gene = (*np.argwhere(space.row_kinds == kind)[0], column)
                genes[gene] = 1
                if space.decode(genes, 1)[gene]:
                    extra[space.row_kinds == kind, column] = measure(genes) - base
        return base, extra

    def __call__(self, genes: np.ndarray) -> np.ndarray:
        base, extra = self._table
        return base + extra[self.space.decode(genes, 1) > 0].sum(0)

    def smallest(self) -> np.ndarray:
        """The size of the cell with the cheapest operation on every edge."""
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
