"""Checking the settings that go beyond the papers' search, before anything is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING

import utils
from genotypes import Cell
from operations import OPS
from runtime.searches import OBJECTIVES
from runtime.spaces import read_arch
from search_extras import fitnesses
from utils import UserError

if TYPE_CHECKING:
    from train_search import SearchFlags


def needs_sizes(flags: "SearchFlags") -> bool:
    asked = {"params", "madds", "latency"}.intersection(flags.objectives)
    return bool(asked or flags.max_params or flags.max_madds)


def check(flags: "SearchFlags") -> None:
    names = [x for x in (flags.fitness, *flags.objectives) if isinstance(x, str)]
    if missing := [name for name in names if name.endswith("()")]:
        raise UserError(f"that run used the function {missing[0]}: pass it again, from Python")
    if not flags.objectives or not all(x in OBJECTIVES or callable(x) for x in flags.objectives):
        text = " ".join(map(str, flags.objectives))
        raise UserError(f"--objectives takes {', '.join(OBJECTIVES)}, not {text!r}")
    sized = flags.final_channels or flags.final_layers or flags.final_num_cells
    if flags.final_network == "any" and sized:
        raise UserError("--final_network any chooses the size: leave out the other --final flags")
    if flags.race and flags.chosen_fitness != "supernet":
        raise UserError("--race needs --fitness supernet")
    if (unknown := set(flags.primitives) - OPS.keys()) and needs_sizes(flags):
        raise UserError(f"the operation {min(unknown)!r} is not in operations.OPS: it has no size")
    if flags.finalists:
        utils.need("networks/", "--finalists")
    if flags.table:
        utils.need("nasbench.py", "--table")
        utils.need("loading/", "--table")
    if "latency" in flags.objectives:
        utils.need("backends/", "--objectives latency")


def start_from(flags: "SearchFlags") -> list[str]:
    """The text of each of that flag's cells."""
    one = isinstance(flags.start_from, str | Path | Cell)
    cells = [read_arch(arch).cell for arch in ([flags.start_from] if one else flags.start_from)]
    if len(cells) > flags.pop_size:
        raise UserError(f"--start_from has more cells than --pop_size {flags.pop_size}")
    for cell in cells:
        fitnesses.encode(flags.search_space, cell)
    return list(map(str, cells))
