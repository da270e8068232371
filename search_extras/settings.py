"""The settings that go beyond the papers' search: their defaults, and what is refused."""

from pathlib import Path
from typing import TYPE_CHECKING

import evolution
import utils
from genotypes import Cell
from operations import OPS
from runtime.flags import Settings
from runtime.searches import OBJECTIVES
from runtime.spaces import read_arch
from search_extras import algorithms, authors, fitnesses
from utils import UserError

if TYPE_CHECKING:
    from train_search import SearchFlags


def defaults(flags: "SearchFlags") -> Settings:
    """Those that follow from the other settings."""
    found = authors.settings(flags) if flags.preset == "authors" else {}
    fixed_scores = flags.chosen_fitness != "supernet"
    if flags.algo == "regularized" and flags.preset != "demo":
        found |= {"pop_size": 20, "generations": 1000 if fixed_scores else 50}
    if flags.algo == "surrogate" and flags.preset != "demo":
        found |= {"pop_size": 2 if fixed_scores else 10}
    if flags.max_queries:  # which then ends the search, unless it stalls
        found["generations"] = 100 * flags.max_queries
    return found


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
    _check_algorithm(flags)
    _check_fitness(flags)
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


def _check_algorithm(flags: "SearchFlags") -> None:
    if flags.algo not in (known := evolution.ALGORITHMS | algorithms.ALGORITHMS):
        raise UserError(f"--algo must be one of {', '.join(known)}, not {flags.algo!r}")
    if flags.algo == "regularized" and len(flags.objectives) > 1:
        raise UserError("--algo regularized has one objective; nevonas and surrogate take several")
    if flags.preset == "authors" and (flags.race or flags.chosen_fitness != "supernet"):
        raise UserError("--preset authors scores with a supernet, and does not --race")


def _check_fitness(flags: "SearchFlags") -> None:
    fitness = flags.chosen_fitness
    if not (callable(fitness) or fitness in ("supernet", "proxy") or flags.table):
        raise UserError(
            f"--fitness must be supernet, proxy or a column of --table, not {fitness!r}"
        )
    if flags.max_queries and fitness == "supernet":
        raise UserError("--max_queries needs a --fitness whose scores are fixed, as a table's are")
    cells = len(flags.primitives) ** 6
    if flags.space == "nb201" and (flags.max_queries or 0) > cells:
        raise UserError(f"--max_queries {flags.max_queries} is more than the {cells:,} cells")
    ablation = flags.objectives == ["novelty"] and not callable(fitness)  # as in the NEvoNAS paper
    if not ({"accuracy", fitness} & {*flags.objectives} or ablation or flags.resume):
        raise UserError("no objective selects on the fitness: add accuracy, which stands for it")


def start_from(flags: "SearchFlags") -> list[str]:
    """The text of each of that flag's cells."""
    one = isinstance(flags.start_from, str | Path | Cell)
    cells = [read_arch(arch).cell for arch in ([flags.start_from] if one else flags.start_from)]
    if len(cells) > flags.pop_size:
        raise UserError(f"--start_from has more cells than --pop_size {flags.pop_size}")
    for cell in cells:
        fitnesses.encode(flags.search_space, cell)
    return list(map(str, cells))
