"""The weight-sharing methods that the papers' tables compare with.

runtime/presets.py has their published settings, and samplers.py the paths that they train.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evolution
from weight_sharing.gradient_search import GradientSearch

# Methods that train a supernet first, and then search on its frozen weights.


@dataclass(eq=False)
class RSPS(evolution.RandomSearch):
    """Li and Talwalkar 2019, "Random Search and Reproducibility for Neural Architecture Search".

    It trains uniformly drawn paths, and returns the best of some random cells.
    """


@dataclass(eq=False)
class SPOS(evolution.Algorithm):
    """Guo et al. 2020, "Single Path One-Shot Neural Architecture Search with Uniform Sampling".

    It trains uniformly drawn paths. In its Algorithm 1, the best fifth of all cells so far have
    children: half by crossover, and half by mutation.
    """

    parents_compete = True

    mutate_rate: float = 0.1

    def _breed(self) -> np.ndarray:
        best, rng, half = self.population, self.rng, self.pop_size // 2
        parents = best[rng.integers(len(best), size=self.pop_size)]
        mates = best[rng.integers(len(best), size=half)]
        crossed = evolution.row_crossover(parents[:half], mates, rng)
        mutated = evolution.row_mutation(parents[half:], self.mutate_rate, rng)
        return np.concatenate([crossed, mutated])

    def _survive(self, scores: np.ndarray) -> np.ndarray:
        # Copies of a cell have one score, and must not crowd the other cells out.
        _, distinct = np.unique(-scores[:, 0], return_index=True)
        return distinct[: max(2, self.pop_size // 5)]


@dataclass(eq=False)
class FairNAS(SPOS):
    """Chu et al. 2021, "FairNAS: Rethinking Evaluation Fairness of Weight Sharing NAS".

    Each step trains every operation once on every edge. The evolution is then SPOS's, as in the
    published runs on NAS-Bench-201.
    """


# Methods that learn alpha by gradient descent, in turns with the weights.


class DARTS(GradientSearch):
    """Liu et al. 2019, "DARTS: Differentiable Architecture Search", to the first order."""

    def mixture(self, progress: float) -> Tensor:
        """The supernet mixes all operations by the softmax of alpha."""
        return self.alpha


class GDAS(GradientSearch):
    """Dong and Yang 2019, "Searching for a Robust Neural Architecture in Four GPU Hours"."""

    FIRST_TEMPERATURE, LAST_TEMPERATURE = 10, 0.1

    def mixture(self, progress: float) -> Tensor:
        """Each edge runs one operation, drawn by alpha. Its gradient is the Gumbel softmax's."""
        first, last = self.FIRST_TEMPERATURE, self.LAST_TEMPERATURE
        gumbel = -torch.empty_like(self.alpha).exponential_().clamp_min(1e-20).log()
        return straight_through(self.alpha + gumbel, first + (last - first) * progress)


def straight_through(logits: Tensor, temperature: float) -> Tensor:
    """Return exactly the one-hot of each row's largest logit, with the softmax's gradient."""
    soft = (logits / temperature).softmax(-1)
    return F.one_hot(logits.argmax(-1), logits.shape[-1]) + (soft - soft.detach())


BASELINES: dict[str, Any] = {
    "darts": DARTS,
    "gdas": GDAS,
    "rsps": RSPS,
    "spos": SPOS,
    "fairnas": FairNAS,
}
