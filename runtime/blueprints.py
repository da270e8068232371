"""From --arch to a cell, and from a cell and its sizes to a network."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import genotypes
import model
import utils
from genotypes import Cell
from runtime import extensions
from runtime.spaces import DARTS, space_of
from utils import UserError


@dataclass
class Blueprint:
    """A network's architecture and size. A checkpoint stores it."""

    genotype: str
    init_channels: int
    depth: int  # the number of cells or, in the nb201 space, of cells per stage
    imagenet: bool = False
    # The layers around the cells. All but the papers' are in whole_networks/skeletons.py.
    skeleton: str = "papers"
    head: str = "max"
    stem: str = "plain"
    views: bool = False

    def build(self, classes: int, channels: int, auxiliary: bool = False) -> Any:
        cell: Any = parse_cell(self.genotype, "the network's cell")
        if self.imagenet and space_of(cell) is not DARTS:
            raise UserError("the ImageNet network takes DARTS cells; use train_final for this one")
        if self.skeleton != "papers":
            return extensions.skeleton_network(self, cell, classes, channels)
        network = model.NetworkImageNet if self.imagenet else space_of(cell).network
        return network(self.init_channels, classes, self.depth, auxiliary, cell, channels)


def parse_cell(text: str, where: object) -> Cell:
    """Read a cell's text. An error message begins with `where`."""
    try:
        return genotypes.parse(text)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


class Arch(NamedTuple):
    """The cell that --arch names, and what comes with it."""

    cell: Cell
    training: dict[str, Any]  # settings of train_final.py that come with it
    run: Path | None = None  # the folder of the run that it comes from


def read_arch(arch: Any) -> Arch:
    """Read a published cell's name, a cell's text, a run's folder or a file with a cell."""
    text = str(arch).strip()
    if text in genotypes.PUBLISHED:
        return Arch(genotypes.PUBLISHED[text], {})
    with suppress(ValueError):
        return Arch(genotypes.parse(text), {})
    with suppress(OSError, ValueError, KeyError, TypeError):
        folder = Path(os.path.expanduser(text))
        result = utils.read_json(folder / "result.json")
        if "top1" not in result:  # which only a training's result has
            cell = genotypes.parse(str(result["genotype"]))
            return Arch(cell, result.get("training", {}), folder)
    return extensions.read_cell_file(text)
