"""How well a fitness ranks cells, against their trained accuracies."""

from typing import Any

import numpy as np

import model
from fitness import FITNESS
from genotypes import Cell
from runtime import machine
from runtime.messages import Progress
from search_flags import SearchFlags
from selection import search


def kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Tau-b, which allows for ties. It is 0 where one side is constant."""
    pairs = [np.sign(x[:, None] - x) for x in (a, b)]
    untied = np.count_nonzero(pairs[0]) * np.count_nonzero(pairs[1])
    return float((pairs[0] * pairs[1]).sum() / np.sqrt(untied)) if untied else 0.0


def compare(fitness: np.ndarray, params: np.ndarray, truth: np.ndarray) -> dict[str, list[float]]:
    """[tau, low, high]. The 95 % intervals resample the cells, the same ones for both scores."""

    def taus(cells: np.ndarray) -> list[float]:
        first, second = (kendall_tau(x[cells], truth[cells]) for x in (fitness, params))
        return [first, second, first - second]

    resamples = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    low, high = np.percentile([taus(cells) for cells in resamples], [2.5, 97.5], axis=0)
    rows = np.stack([taus(np.arange(len(truth))), low, high], 1).tolist()
    return dict(zip(("fitness", "parameter count", "difference"), rows, strict=True))


def measure(flags: SearchFlags, state: Any, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """The cells' fitness, as a search would give it from this checkpoint, and parameter counts."""
    device, space = machine.choose_device(flags.gpu, flags.device), flags.search_space
    data = search.load_data(flags, device)
    fitness = FITNESS[flags.fitness](flags, data, device)
    fitness.scoring = Progress("scoring the sample")
    if state:
        fitness.load_state_dict(state)
    nets = (space.final_network(cell, len(data.spec.classes), data.spec.shape[0]) for cell in cells)
    return fitness.score_cells(cells), np.array([model.count_params(net) for net in nets])
