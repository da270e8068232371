"""The two search spaces, DARTS's and NAS-Bench-201's, each as one object."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

import genotypes
import model
import model_search
from genotypes import Cell
from utils import UserError


def _as_they_are(offspring: np.ndarray, generation: int, rng: np.random.Generator) -> np.ndarray:
    return offspring


@dataclass(frozen=True, eq=False)
class Space:
    """A search space: its genes, the cells that they stand for, and the networks of those cells."""

    name: str
    primitives: list[str]
    gene_shape: tuple[int, ...]
    derive: Callable[[np.ndarray], Cell]
    decode: Callable[[np.ndarray, float], np.ndarray]
    supernet: Callable[..., nn.Module]  # (C, num_classes, depth, in_channels)
    network: Callable[..., nn.Module]  # (C, num_classes, depth, auxiliary, cell, in_channels)
    depth_flag: str  # the name of the flag that sets `depth`
    final_size: tuple[int, int]  # (C, depth) of the network that train_final.py builds
    # Changes new individuals before they are scored, for example to keep to a size limit.
    admit: Callable[[np.ndarray, int, np.random.Generator], np.ndarray] = _as_they_are

    def encode(self, cell: Cell) -> np.ndarray:
        """Return genes from which this cell derives."""
        try:
            if (genes := genotypes.encode(cell, self.primitives)).shape != self.gene_shape:
                raise ValueError("it is of another --space, or has another number of --nodes")
        except ValueError as error:
            raise UserError(f"the search space does not contain {cell}: {error}") from None
        return genes


def darts_space(primitives: list[str], nodes: int) -> Space:
    return Space(
        name="darts",
        primitives=primitives,
        gene_shape=(2, len(genotypes.darts_edges(nodes)), len(primitives)),
        derive=partial(genotypes.derive, primitives=primitives),
        decode=partial(genotypes.decode, primitives=primitives),
        supernet=partial(model_search.Network, primitives=primitives, nodes=nodes),
        network=lambda *arguments: model.NetworkCIFAR(*arguments),  # which a script may replace
        depth_flag="layers",
        final_size=(36, 20),
    )


def nb201_space(primitives: list[str]) -> Space:
    return Space(
        name="nb201",
        primitives=primitives,
        gene_shape=(len(genotypes.EDGES_201), len(primitives)),
        derive=partial(genotypes.derive_201, primitives=primitives),
        decode=partial(genotypes.decode_201, primitives=primitives),
        supernet=partial(model_search.Network201, primitives=primitives),
        network=lambda C, classes, depth, _, *rest: model.Network201(C, classes, depth, *rest),
        depth_flag="num_cells",
        final_size=(16, 5),
    )


DARTS, NB201 = darts_space(genotypes.PRIMITIVES, 4), nb201_space(genotypes.PRIMITIVES_201)
SPACES = {space.name: space for space in (DARTS, NB201)}


def with_settings(space: Space, primitives: list[str], nodes: int) -> Space:
    """Return a space with these --primitives and --nodes. A user's own space stays as it is."""
    if space is DARTS:
        return darts_space(primitives, nodes)
    if space is NB201:
        return nb201_space(primitives)
    if primitives != list(space.primitives):
        raise UserError(
            f"your own space {space.name} has fixed operations: leave --primitives out, and "
            "build the space with the operations that you want"
        )
    return space


def space_of(cell: Cell) -> Space:
    return NB201 if isinstance(cell, genotypes.Genotype201) else DARTS
