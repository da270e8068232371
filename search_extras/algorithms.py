"""Regularised evolution and the surrogate, which breed cells and not genes; and the ladder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.random import Generator

import evolution
import genotypes
from genotypes import Cell, Genotype, Genotype201
from search_extras import gaussian_process

# The surrogate scores some random cells first. Then it breeds many children of the best few.
_RANDOM_CELLS, _PARENTS, _CHILDREN = 6, 6, 100


def mutated(cell: Cell, primitives: list[str], rng: Generator) -> Cell:
    """Return the cell with another operation on one edge or, in DARTS, with one edge rewired."""
    if isinstance(cell, Genotype201):
        ops, edge = list(cell.ops), rng.integers(len(cell.ops))
        ops[edge] = _another(primitives, [ops[edge]], rng) or ops[edge]
        return Genotype201(tuple(ops))
    kind = ("normal", "reduce")[rng.integers(2)]
    entries = list(getattr(cell, kind))
    op, source = entries[n := int(rng.integers(len(entries)))]
    if n >= 2 and rng.random() < 0.5:  # the first node reads both of its states already
        source = _another(range(2 + n // 2), [source, entries[n ^ 1][1]], rng)
    else:
        op = _another(primitives, [op, "none"], rng) or op
    entries[n] = op, source
    return genotypes.in_order(cell._replace(**{kind: entries}))


def _another(choices: Any, taken: list[Any], rng: Generator) -> Any:
    others = [x for x in choices if x not in taken]
    return others[rng.integers(len(others))] if others else None


def crossed(first: Any, second: Any, rng: Generator) -> Cell:
    """Return a child that takes each edge or, in DARTS, each node from either parent."""

    def mixed(ours: Any, theirs: Any, step: int) -> list[Any]:
        coins = (rng.random(len(ours) // step) < 0.5).tolist()
        return [(ours if coins[n // step] else theirs)[n] for n in range(len(ours))]

    if isinstance(first, Genotype201):
        return Genotype201(tuple(mixed(first.ops, second.ops, 1)))
    normal, reduce = mixed(first.normal, second.normal, 2), mixed(first.reduce, second.reduce, 2)
    return Genotype(normal, first.normal_concat, reduce, first.reduce_concat)


@dataclass(eq=False)
class Breeder(evolution.Algorithm):
    """The base of algorithms that change cells directly. Genes only carry them to the search."""

    parents_compete = True

    primitives: Any = None  # as --primitives

    @property
    def _names(self) -> list[str]:
        is_darts = len(self.shape) == 3
        return self.primitives or (genotypes.PRIMITIVES if is_darts else genotypes.PRIMITIVES_201)

    def _cell(self, genes: np.ndarray) -> Cell:
        derive = genotypes.derive if len(self.shape) == 3 else genotypes.derive_201
        return genotypes.in_order(derive(genes, self._names))

    def _genes(self, cells: list[Cell]) -> np.ndarray:
        return np.stack([genotypes.encode(cell, self._names) for cell in cells])

    def _draw(self) -> np.ndarray:
        return self._genes(list(map(self._cell, super()._draw())))


@dataclass(eq=False)
class RegularizedEvolution(Breeder):
    """Real et al. 2019: a tournament's winner has a mutated child, and the oldest member dies."""

    tsize: int | None = None  # by default half of the population
    children: int = 1  # in a generation

    @classmethod
    def from_flags(cls, flags: Any, shape: tuple[int, ...]) -> Self:
        algorithm = super().from_flags(flags, shape)
        if flags.round_robin:  # which trains for an epoch in each generation: too much for one
            algorithm.children = flags.pop_size // 2
        return algorithm

    def _breed(self) -> np.ndarray:
        size, count = self.tsize or max(2, self.pop_size // 2), self.children
        winners = [evolution.tournament(self.scores[:, 0], size, self.rng) for _ in range(count)]
        parents = (self._cell(self.population[n]) for n in winners)
        return self._genes([mutated(cell, self._names, self.rng) for cell in parents])

    def _survive(self, scores: np.ndarray) -> np.ndarray:
        return np.arange(len(scores))[-self.pop_size :]


@dataclass(eq=False)
class Surrogate(Breeder):
    """Breeds many children, and asks to score only those that a Gaussian process rates highest.

    With several objectives, each child is chosen by its own random weighting of them, as in ParEGO
    (Knowles 2006).
    """

    known: dict[str, list[float]] = field(default_factory=dict)  # each cell's latest scores
    fits: Callable[[np.ndarray], Any] | None = None  # whether genes are within the size limits

    def tell(self, genes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        rows = np.reshape(scores, (len(genes), -1)).tolist()
        self.known |= zip((str(self._cell(one)) for one in genes), rows, strict=True)
        return super().tell(genes, scores)

    def _survive(self, scores: np.ndarray) -> np.ndarray:
        fronts = evolution.non_dominated_sort(scores)
        by_crowding = (x[np.argsort(-evolution.crowding_distance(scores[x]))] for x in fronts)
        return np.concatenate(list(by_crowding))[: self.pop_size]

    def _breed(self) -> np.ndarray:
        if len(self.known) < _RANDOM_CELLS:
            return self._draw()
        cells, chosen = list(map(gaussian_process.parsed, self.known)), list[Cell]()
        ranks = gaussian_process.ranks(np.array([*self.known.values()]))
        while len(chosen) < self.pop_size:
            if not chosen or ranks.shape[1] > 1:
                weights = self.rng.dirichlet(np.ones(ranks.shape[1]))
                merit = (weights * ranks).min(1) + 0.05 * ranks @ weights
                children = self._children([cells[n] for n in np.argsort(-merit)[:_PARENTS]])
                model = gaussian_process.Model(cells, merit, children)
            chosen.append(self._best(model, children, chosen))
        return self._genes(chosen)

    def _children(self, parents: list[Cell]) -> list[Cell]:
        """Breed cells that have not been scored yet. If there are none, return the parents."""
        children, rng = {}, self.rng
        # The parents are in order, and scaling a pair's places down favours the best.
        pairs = rng.integers(len(parents), size=(_CHILDREN, 2)) * rng.random((_CHILDREN, 1))
        for first, second in pairs.astype(int):
            child = crossed(parents[first], parents[second], rng)
            for _ in range(rng.geometric(0.6)):
                child = mutated(child, self._names, rng)
            children[str(child)] = child
        children |= {str(cell): cell for cell in map(self._cell, self._draw())}
        return [cell for text, cell in children.items() if text not in self.known] or parents

    def _best(
        self, model: gaussian_process.Model, children: list[Cell], chosen: list[Cell]
    ) -> Cell:
        order = np.argsort(-model.upper_bound()).tolist()
        fresh = (n for n in order if children[n] not in chosen)
        fitting = (n for n in fresh if not self.fits or self.fits(self._genes([children[n]])[0]))
        model.assume_scored(best := next(fitting, order[0]))
        return children[best]


@dataclass(eq=False)
class Ladder(evolution.Algorithm):
    """Breeds nothing, but goes through the fixed list of networks in whole_networks/ladder.py."""

    waiting: Callable[[], list[int]] = (
        list  # returns the places in that list that are still to come
    )

    def ask(self) -> np.ndarray:
        return np.array(self.waiting()[: self.pop_size], float)[:, None]


ALGORITHMS: dict[str, Any] = {"regularized": RegularizedEvolution, "surrogate": Surrogate}
