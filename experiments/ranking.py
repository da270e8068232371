"""How well a fitness ranks cells, against their trained accuracies."""

from typing import Any

import numpy as np

import model
import train_search
import utils
from genotypes import Cell
from runtime import devices
from search_extras import cell_search
from search_extras.queries import Queries


def kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Return Kendall's tau-b, which allows for ties. It is 0 if either array is constant."""
    pairs = [np.sign(x[:, None] - x) for x in (a, b)]
    untied = np.count_nonzero(pairs[0]) * np.count_nonzero(pairs[1])
    return float((pairs[0] * pairs[1]).sum() / np.sqrt(untied)) if untied else 0.0


def compare(fitness: np.ndarray, params: np.ndarray, truth: np.ndarray) -> dict[str, list[float]]:
    """Return [tau, low, high] for the fitness, the parameter count and their difference.

    The 95 % intervals come from a bootstrap, which resamples the same cells for both scores.
    """

    def taus(cells: np.ndarray) -> list[float]:
        first, second = (kendall_tau(x[cells], truth[cells]) for x in (fitness, params))
        return [first, second, first - second]

    resamples = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    low, high = np.percentile([taus(cells) for cells in resamples], [2.5, 97.5], axis=0)
    rows = np.stack([taus(np.arange(len(truth))), low, high], 1).tolist()
    return dict(zip(("fitness", "parameter count", "difference"), rows, strict=True))


def fitness_and_size(flags: Any, run: Any, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells' fitness, with the supernet of `run` if any, and their parameter counts."""
    device = devices.choose_device(flags.gpu, flags.device)
    with devices.running(device):
        data = flags.load_data(device, run.splits(flags) if run else None)
        fitness = train_search.new_search(flags, data, device, folder=None).fitness
        if run:
            fitness.load_state_dict(run.checkpoint)
        if isinstance(fitness, Queries):  # it can score any cell, even one outside the space
            fitness.source.scoring = utils.Progress("scoring the sample")
            scores = fitness.source.score_cells(cells)
        else:
            fitness.scoring = utils.Progress("scoring the sample")
            scores = fitness.score(np.stack(list(map(fitness.space.encode, cells))))
    sizes = cell_search.final_sizes(flags, data)
    return scores, np.array([model.count_params(sizes.network(cell)) for cell in cells])
