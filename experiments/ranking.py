"""How well a fitness ranks cells, against their trained accuracies."""

from typing import Any

import numpy as np

import model
import train_search
import utils
from genotypes import Cell
from search_extras import fitnesses
from search_extras.sizes import Sizes
from train_search import SearchFlags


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


def fitness_and_size(
    flags: SearchFlags, run: Any, cells: list[Cell]
) -> tuple[np.ndarray, np.ndarray]:
    """The cells' fitness, as a search gives it from where `run` ended, and parameter counts."""
    device = utils.choose_device(flags.gpu, flags.device)
    with utils.running(device):
        data = flags.load_data(device, run.splits(flags) if run else None)
        fitness = train_search.make_fitness(flags, data, device)
        fitness.scoring = utils.Progress("scoring the sample")
        if run:
            fitness.load_state_dict(run.checkpoint)
        scores = fitnesses.score_cells(fitness, cells)
    final = Sizes(flags.search_space, len(data.spec.classes), data.spec.shape)
    return scores, np.array([model.count_params(final.network(cell)) for cell in cells])
