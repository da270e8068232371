"""Each search space as one object, and the way from --arch to a cell's network."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

import genotypes
import model
import model_search
import utils
from genotypes import Cell
from utils import UserError


@dataclass(frozen=True, eq=False)
class Space:
    name: str
    primitives: list[str]
    gene_shape: tuple[int, ...]
    derive: Callable[[np.ndarray], Cell]
    decode: Callable[[np.ndarray, float], np.ndarray]
    supernet: Callable[..., nn.Module]  # (C, num_classes, depth, in_channels)
    network: Callable[..., nn.Module]  # (C, num_classes, depth, auxiliary, cell, in_channels)
    depth_flag: str  # the setting that gives `depth`
    final_size: tuple[int, int]  # (C, depth) of the network that train_final.py builds


def darts_space(primitives: list[str], nodes: int) -> Space:
    return Space(
        name="darts",
        primitives=primitives,
        gene_shape=(2, len(genotypes.darts_edges(nodes)), len(primitives)),
        derive=partial(genotypes.derive, primitives=primitives),
        decode=partial(genotypes.decode, primitives=primitives),
        supernet=partial(model_search.Network, primitives=primitives, nodes=nodes),
        network=model.NetworkCIFAR,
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


def space_of(cell: Cell) -> Space:
    return NB201 if isinstance(cell, genotypes.Genotype201) else DARTS


@dataclass
class Blueprint:
    """With the images' channels and the number of classes, all that building a network takes."""

    genotype: str
    init_channels: int
    depth: int  # layers or, in nb201, cells a stage
    imagenet: bool = False
    skeleton: str = "papers"  # or one of networks/pooled.py
    head: str = "max"  # of those, as are the next two
    stem: str = "plain"
    views: bool = False

    def build(self, classes: int, channels: int, auxiliary: bool = False) -> Any:
        cell: Any = parse_cell(self.genotype, "the network's cell")
        if self.imagenet and space_of(cell) is not DARTS:
            raise UserError("the ImageNet network takes DARTS cells; use train_final for this one")
        if self.skeleton != "papers":
            utils.need("networks/", f"--skeleton {self.skeleton}")
            from networks import pooled

            sizes = (self.init_channels, self.depth), (channels, classes)
            return pooled.Network(cell, self.skeleton, self.head, *sizes, self.stem, self.views)
        network = model.NetworkImageNet if self.imagenet else space_of(cell).network
        return network(self.init_channels, classes, self.depth, auxiliary, cell, channels)


def parse_cell(text: str, where: object) -> Cell:
    try:
        return genotypes.parse(text)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


class Arch(NamedTuple):
    """What --arch names."""

    cell: Cell
    training: dict[str, Any]  # settings of train_final.py that come with it
    run: Path | None = None  # the folder that it comes from


def read_arch(arch: Any) -> Arch:
    """A published name, a cell's text, a finished search's folder, or what cell_files.py reads."""
    text = str(arch).strip()
    if text in genotypes.PUBLISHED:
        return Arch(genotypes.PUBLISHED[text], {})
    with suppress(ValueError):
        return Arch(genotypes.parse(text), {})
    with suppress(OSError, ValueError, KeyError, TypeError):
        folder = Path(os.path.expanduser(text))
        result = utils.read_json(folder / "result.json")
        if "top1" not in result:  # or else it is a training's
            cell = genotypes.parse(str(result["genotype"]))
            return Arch(cell, result.get("training", {}), folder)
    utils.need("loading/", f"--arch {text}, which is no published name, cell or finished search,")
    from loading import cell_files

    return cell_files.read(text)
