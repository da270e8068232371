"""What a search measures of each member beside its fitness: costs, and a user's objectives."""

from typing import Any

import numpy as np
import torch

from genotypes import Cell
from runtime.fitness import Fitness
from search_extras.fitnesses import CellFitness, FunctionFitness
from search_extras.sizes import Sizes


class Size(Fitness):
    """The `params` or `madds` of the network that will be trained."""

    def __init__(self, flags: Any, device: torch.device, sizes: Sizes, name: str) -> None:
        super().__init__(flags, device)
        self.sizes, self.column = sizes, ("params", "madds").index(name)

    def score(self, genes: np.ndarray) -> np.ndarray:
        return np.array([self.sizes(one)[self.column] for one in genes], np.int64)


class Latency(CellFitness):
    """The milliseconds that the network takes for one image, on the search's device."""

    def __init__(self, flags: Any, device: torch.device, sizes: Sizes) -> None:
        super().__init__(flags, device)
        self.sizes = sizes

    def measure(self, cell: Cell) -> float:
        from backends import latency

        return latency.milliseconds(self.sizes.network(cell), self.sizes.image_shape, self.device)


def functions(flags: Any, device: torch.device) -> dict[str, FunctionFitness]:
    """Return the objectives that are a user's functions, by name."""
    named = zip(flags.objective_names, flags.objectives, strict=True)
    return {name: FunctionFitness(flags, device, x, name) for name, x in named if callable(x)}


def costs(flags: Any, device: torch.device, sizes: Sizes) -> dict[str, Fitness]:
    """Return the costs that the objectives and the size limits need, by name."""
    measures: dict[str, Fitness] = {}
    if "latency" in flags.objectives:
        measures["latency"] = Latency(flags, device, sizes)
    if flags.max_params or flags.max_madds or {"params", "madds"}.intersection(flags.objectives):
        measures |= {name: Size(flags, device, sizes, name) for name in ("params", "madds")}
    return measures
