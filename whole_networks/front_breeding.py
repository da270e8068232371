"""Breeds whole networks for a front of accuracy and cost, as --algo surrogate does there.

Each child is bred for a budget, from the network of the front that it would have to beat. A linear
model of all trainings so far picks it among its siblings. That model tells the effect of a trait
from that of size, so what helps a cheap network is soon tried in the expensive ones too.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

import evolution
import genotypes
from search_extras.algorithms import Surrogate
from whole_networks.designs import Design

_SIBLINGS = 20  # among which each child is chosen
_NARROWEST = 4  # a child that has to be narrower than this to meet its budget is passed over
# The model predicts the logarithm of the error, in which a short training has about this noise.
_NOISE = 0.1
# How large the model expects effects to be before it has seen any, as standard deviations.
_OF_SIZE, _OF_A_TRAIT, _OF_A_TRAIT_BY_SIZE = 3.0, 0.1, 0.04
_TRAITS = ("skeleton", "depth", "side", "stem", "head", "views")
_DEPEND_ON_SIZE = ("skeleton", "side", "stem")


@dataclass(eq=False)
class FrontBreeder(Surrogate):
    """Its `space` is a `Designs`. Its scores are the accuracy and the negated costs."""

    def _breed(self) -> np.ndarray:
        designs = list(map(self.space.parsed, self.known))
        scores = np.array([*self.known.values()])
        is_accuracy = np.array(self.space.flags.objective_names) == "fitness"
        accuracies, front = scores[:, is_accuracy][:, 0], evolution.non_dominated_sort(scores)[0]
        children: list[Design] = []
        while len(children) < self.pop_size:
            costs = -self.rng.choice(scores[:, ~is_accuracy], axis=1)
            # The wider a gap between two networks of the front, the more budgets fall into it.
            cheapest, default = costs[front].min(), costs[0]
            budget = cheapest * (default / cheapest) ** self.rng.random()
            parent = max((n for n in front if costs[n] <= budget), key=lambda n: accuracies[n])
            madds = self.space.member(designs[parent])["madds"] * budget / costs[parent]

            siblings = self.siblings(designs[parent], [designs[n] for n in front])
            log_costs = np.log2([*costs, *[budget] * len(siblings)])
            errors = predicted_errors([*designs, *siblings], log_costs, accuracies, self.rng)
            ranked = (siblings[n] for n in np.argsort(errors))
            resized = (self.space.near(x, madds / (2 if x.views else 1)) for x in ranked)
            taken = set(map(self.space.member, [*designs, *children]))
            wide = (x for x in resized if x and x.width >= min(_NARROWEST, designs[parent].width))
            new = (x for x in wide if self.space.member(x) not in taken)
            children.append(next(new, designs[parent]))
        return self._genes(children)

    def siblings(self, parent: Design, front: list[Design]) -> list[Design]:
        """Return the parent, and children that it has alone or with others of the front."""
        siblings, rng = [parent], self.rng
        for _ in range(_SIBLINGS):
            child = parent
            if rng.random() < 0.5:
                child = self.space.crossed(parent, front[rng.integers(len(front))], rng)
            siblings.append(self.space.mutated(child, rng))
        return siblings


def predicted_errors(
    designs: list[Design], log_costs: np.ndarray, accuracies: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Predict the log errors of the designs after the first ones, whose accuracies are known.

    This is Bayesian linear regression. Its weights are drawn from their posterior (Thompson
    sampling), so a trait that has hardly been tried sometimes looks best.
    """
    sizes = log_costs - log_costs.mean()
    rows = [_features(design, size) for design, size in zip(designs, sizes, strict=True)]
    names = sorted({name for row in rows for name in row})
    features = np.array([[row.get(name, 0) for name in names] for row in rows])
    known, new = features[: len(accuracies)], features[len(accuracies) :]
    log_errors = np.log(101 - accuracies)  # the extra point keeps a perfect score finite
    covariance = np.linalg.inv(known.T @ known / _NOISE**2 + np.eye(len(names)))
    mean = covariance @ known.T @ (log_errors - log_errors.mean()) / _NOISE**2
    return new @ (mean + np.linalg.cholesky(covariance) @ rng.standard_normal(len(names)))


def _features(design: Design, size: float) -> dict[str, float]:
    """Return a design's features, each scaled by the effect that is expected of it."""
    features = {f"size^{power}": _OF_SIZE * (size / 4) ** power for power in range(3)}
    for name in _TRAITS:
        trait = f"{name} {getattr(design, name)}"
        features[trait] = _OF_A_TRAIT
        if name in _DEPEND_ON_SIZE:
            features[f"{trait} by size"] = _OF_A_TRAIT_BY_SIZE * size
    operations = Counter(op for *_, op in genotypes.live_connections(design.cell))
    return features | {op: _OF_A_TRAIT * count**0.5 for op, count in operations.items()}
