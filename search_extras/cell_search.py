"""Puts a search for a cell together from the parts that its flags ask for."""

from typing import Any

import torch

from runtime import extensions
from runtime.datasets import Data
from runtime.fitness import Fitness
from runtime.members import COSTS
from runtime.search_state import Search
from search_extras import authors, limits, measures, racing, zero_cost
from search_extras.algorithms import Surrogate
from search_extras.cell_selection import CellSelection
from search_extras.fitnesses import CellFitness, FunctionFitness, ProxyFitness, TableColumn
from search_extras.flags import ExtraSearchFlags
from search_extras.queries import Queries
from search_extras.sizes import Sizes
from utils import say


def new_search(
    flags: ExtraSearchFlags,
    supernet: Any,
    data: Data | None,
    device: torch.device,
    folder: Any,
    table: Any = None,
) -> Search:
    """`supernet` is None for any other fitness. `table` is --table, if it has been read already."""
    table = table or _open_table(flags)
    functions = measures.functions(flags, device)
    measured: dict[str, Fitness] = dict(functions)
    if supernet:
        fitness = _by_supernet(flags, supernet)
    else:
        fitness = Queries(_of_cells(flags, data, device, table, functions))
    for name, column in flags.table_objectives.items():
        measured[name] = TableColumn(flags, device, table, column)
    if folder and table:
        _announce_columns(flags, table)
    size_limits = None
    if flags.needs_sizes:
        sizes = final_sizes(flags, data)
        measured |= measures.costs(flags, device, sizes)
        if flags.max_params or flags.max_madds:
            size_limits = limits.Limits(flags, sizes)
    space = limits.constrained(flags.search_space, flags.start_from or [], size_limits)
    run = Search(flags, fitness, data, folder, space, measured, CellSelection(table))
    if size_limits and isinstance(run.algorithm, Surrogate):
        run.algorithm.fits = size_limits.allow
    return run


def _open_table(flags: ExtraSearchFlags) -> Any:
    """Read --table now, so that a bad file is refused before the search."""
    if not flags.table:
        return None
    import nasbench

    table = nasbench.Table(flags.table)
    table.check(flags.space)
    return table


def _announce_columns(flags: ExtraSearchFlags, table: Any) -> None:
    """Say which way each searched column counts, and refuse one that lacks cells of the space."""
    for column in flags.searched_columns:
        table.check_complete(flags.search_space, column)
        is_negated = flags.minimises(column) and column == flags.fitness_column
        way = "minimising" if flags.minimises(column) else "maximising"
        say(f"{way} {column}{', so the fitness is its negative' if is_negated else ''}")
    for name in (name for name in COSTS if name in flags.objectives and name in table.columns):
        say(f"note: evnas measures {name} itself; for the table's, use --objectives table:{name}")
    if not flags.fitness_column and (name := flags.chosen_fitness) in table.columns:
        say(f"note: evnas measures {name} itself; for the table's, use --fitness table:{name}")


def _by_supernet(flags: ExtraSearchFlags, supernet: Any) -> Fitness:
    if flags.race:
        racing.enable(supernet)
    if extensions.has("weight_sharing/"):
        from weight_sharing import fitnesses

        supernet = fitnesses.of_supernet(flags, supernet)
    return authors.Scoring(supernet) if flags.preset == "authors" else supernet


def _of_cells(
    flags: ExtraSearchFlags,
    data: Data | None,
    device: torch.device,
    table: Any,
    functions: dict[str, FunctionFitness],
) -> CellFitness:
    chosen = flags.chosen_fitness
    if callable(chosen):
        # A function that is an objective too is still called only once for each cell.
        as_objective = (x for x in functions.values() if x.function is chosen)
        return next(as_objective, None) or FunctionFitness(flags, device, chosen, "fitness")
    if chosen == "proxy" and data:
        return ProxyFitness(flags, data, device)
    if chosen == "params":
        return zero_cost.ParameterCount(flags, device, final_sizes(flags, data))
    if column := flags.fitness_column:
        return TableColumn(flags, device, table, column, -1 if flags.minimises(column) else 1)
    assert data
    return zero_cost.UntrainedFitness(flags, data, device)


def final_sizes(flags: ExtraSearchFlags, data: Data | None) -> Sizes:
    """Return the sizes of the networks that train_final.py would build for these images."""
    if data:
        return Sizes(flags.search_space, len(data.spec.classes), data.final_shape)
    extensions.need("loading/", "a network's size without its images")
    from loading import reading

    images: Any = flags
    return Sizes(flags.search_space, *reading.dimensions(images))
