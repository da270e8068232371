"""The settings that go beyond the papers' search: their defaults, and what is refused."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

import evolution
import utils
from genotypes import Cell
from operations import OPS
from runtime.flags import Settings, words
from runtime.searches import OBJECTIVES
from runtime.spaces import read_arch
from search_extras import algorithms, authors, fitnesses
from utils import UserError

if TYPE_CHECKING:
    from train_search import SearchFlags


_FINAL_SIZE = ("final_channels", "final_layers", "final_num_cells")
_BY_PROXY: Settings = {"fitness": "proxy", "num_cells": 1, "generations": 30, "pop_size": 50}


def with_preset(given: Settings) -> Settings:
    """The given settings, on top of those of --preset fast or own."""
    found = _BY_PROXY
    if given["preset"] == "own":
        found = found | {"algo": "nevonas", "finalists": 24, "batch_size": 64, "train_portion": 0.8}
        keeps_skeleton = any(given.get(name) for name in (*_FINAL_SIZE, "table"))
        usual = "papers" if keeps_skeleton else "any"
        found["final_network"] = given.get("final_network") or usual
        if found["final_network"] == "any" and given.get("finalists") != 0:
            found |= _of_whole_networks(given)
    return found | {k: x for k, x in given.items() if x is not None or k not in found}


def _of_whole_networks(given: Settings) -> Settings:
    found: Settings = {"space": "nb201", "algo": "surrogate", "fitness": "training"}
    found["finalists"] = 24 if len(words(given.get("objectives") or [])) > 1 else 10
    if given.get("minutes"):  # which then ends the search
        found["finalists"] = 2000
    # The surrogate does best when it hears of each score at once, but each core wants a network.
    few = (given.get("algo") or "surrogate") == "surrogate"
    found["pop_size"] = min(8, max(2, torch.get_num_threads())) if few else 8
    return found | {"generations": 1000}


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
    if flags.final_network == "any" and any(getattr(flags, name) for name in _FINAL_SIZE):
        raise UserError("--final_network any chooses the size: leave out the other --final flags")
    if flags.race and flags.chosen_fitness != "supernet":
        raise UserError("--race needs --fitness supernet")
    if (unknown := set(flags.primitives) - OPS.keys()) and needs_sizes(flags):
        raise UserError(f"the operation {min(unknown)!r} is not in operations.OPS: it has no size")
    if flags.finalists:
        utils.need("networks/", "--finalists")
    if flags.chooses_network:
        utils.need("loading/", "a search of whole networks")
    elif flags.minutes:
        raise UserError("--minutes needs --preset own, without --final_channels or the like")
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
    if flags.chooses_network:
        if fitness != "training" and not flags.resume:
            raise UserError(
                "whole networks are scored by --fitness training, with accuracy among the "
                "objectives; to choose a cell by another fitness, give --final_network papers"
            )
    elif fitness == "training":
        raise UserError("--fitness training needs --preset own, with some --finalists")
    elif not (callable(fitness) or fitness in ("supernet", "proxy") or flags.table):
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
    if len(cells) > flags.pop_size and not flags.chooses_network:
        raise UserError(f"--start_from has more cells than --pop_size {flags.pop_size}")
    for cell in cells:
        fitnesses.encode(flags.search_space, cell)
    return list(map(str, cells))
