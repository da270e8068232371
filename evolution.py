"""EvNAS's genetic algorithm and NEvoNAS's NSGA-II (Deb et al. 2002), over arrays in [0, 1].

Every algorithm maximises, and is driven by ask and tell:

    algorithm = GeneticAlgorithm((6, 5), 50, np.random.default_rng(0))
    for _ in range(10):
        genes = algorithm.ask()                      # (50, 6, 5)
        algorithm.tell(genes, genes.sum((1, 2)))     # a score each, or a row of objectives
    best = algorithm.population[algorithm.front()[0]]
"""

import inspect
import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator

# EvNAS's operators. A row, the genes of one edge, is always inherited or redrawn whole.


def tournament(fitness: np.ndarray, size: int, rng: Generator) -> int:
    """Return the index of the fittest of `size` individuals, drawn without replacement."""
    entrants = rng.choice(len(fitness), size, replace=False)
    return int(entrants[fitness[entrants].argmax()])


def row_crossover(first: np.ndarray, second: np.ndarray, rng: Generator) -> np.ndarray:
    """Equation 3: each row comes from either parent with equal probability."""
    return np.where(rng.random((*first.shape[:-1], 1)) < 0.5, first, second)


def row_mutation(genes: np.ndarray, rate: float, rng: Generator) -> np.ndarray:
    """Redraw each row with probability `rate`."""
    return np.where(rng.random((*genes.shape[:-1], 1)) < rate, rng.random(genes.shape), genes)


# NSGA-II's operators. `scores` is (individuals, objectives).


def _dominates(a: np.ndarray, b: np.ndarray) -> Any:
    return (a >= b).all(-1) & (a > b).any(-1)


def non_dominated_sort(scores: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each Pareto front, best front first."""
    beats = _dominates(scores[:, None], scores[None])
    beaten_by = beats.sum(0)
    fronts = []
    while len(front := np.flatnonzero(beaten_by == 0)):
        fronts.append(front)
        beaten_by -= beats[front].sum(0)
        beaten_by[front] = -1
    return fronts


def crowding_distance(scores: np.ndarray) -> np.ndarray:
    """Return how far each member of a front is from its neighbours. A repeated score gets 0."""
    if len(scores) <= 2:
        return np.full(len(scores), np.inf)
    distinct = np.sort(np.unique(scores, axis=0, return_index=True)[1])
    distance = np.zeros(len(scores))
    for objective in scores.T:
        order = distinct[np.argsort(objective[distinct], kind="stable")]
        values = objective[order]
        if values[-1] > values[0]:
            distance[order[1:-1]] += (values[2:] - values[:-2]) / (values[-1] - values[0])
            distance[order[[0, -1]]] = np.inf
    return distance / scores.shape[1]


def binary_tournaments(
    scores: np.ndarray, crowding: np.ndarray, count: int, rng: Generator
) -> np.ndarray:
    """Return `count` winners of pairs. Dominance decides, then crowding distance, then a coin."""
    shuffles = [rng.permutation(len(scores)) for _ in range(math.ceil(2 * count / len(scores)))]
    a, b = np.concatenate(shuffles)[: 2 * count].reshape(count, 2).T
    coin = np.where(rng.random(count) < 0.5, a, b)
    deciders = [_dominates(scores[a], scores[b]), _dominates(scores[b], scores[a])]
    deciders += [crowding[a] > crowding[b], crowding[b] > crowding[a]]
    return np.select(deciders, [a, b, a, b], coin)


def sbx(
    first: np.ndarray, second: np.ndarray, rng: Generator, rate: float = 0.7, eta: float = 15
) -> tuple[np.ndarray, np.ndarray]:
    """Bounded simulated binary crossover of (pairs, genes) arrays; `rate` is per pair."""
    low, high = np.minimum(first, second), np.maximum(first, second)
    crossed = (rng.random((len(first), 1)) < rate) & (rng.random(first.shape) < 0.5)
    crossed &= high - low > 1e-14
    gap = np.where(crossed, high - low, 1.0)
    u = rng.random(first.shape)

    def spread(room: np.ndarray) -> np.ndarray:  # room: from a parent to its bound
        ua = u * (2 - (1 + 2 * room / gap) ** -(eta + 1))
        return gap * np.where(ua <= 1, ua, 1 / (2 - ua)) ** (1 / (eta + 1))

    lower = np.clip((low + high - spread(low)) / 2, 0, 1)
    upper = np.clip((low + high + spread(1 - high)) / 2, 0, 1)
    swap = rng.random(first.shape) < 0.5
    return (
        np.where(crossed, np.where(swap, upper, lower), first),
        np.where(crossed, np.where(swap, lower, upper), second),
    )


def polynomial_mutation(
    genes: np.ndarray, rate: float, rng: Generator, eta: float = 20
) -> np.ndarray:
    """Bounded polynomial mutation; `rate` is per gene."""
    u, power = rng.random(genes.shape), eta + 1
    down = (2 * u + (1 - 2 * u) * (1 - genes) ** power) ** (1 / power) - 1
    up = 1 - (2 * (1 - u) + (2 * u - 1) * genes**power) ** (1 / power)
    mutated = np.clip(genes + np.where(u <= 0.5, down, up), 0, 1)
    return np.where(rng.random(genes.shape) < rate, mutated, genes)


@dataclass(eq=False)
class Algorithm:
    """The base of all algorithms. A subclass defines `_breed`, and perhaps `_survive`."""

    # Whether parents compete with their offspring, as in NSGA-II, or are replaced by them.
    parents_compete: ClassVar[bool] = False

    shape: tuple[int, ...]  # of one individual's genes
    pop_size: int
    rng: Generator

    def __post_init__(self) -> None:
        self.population = np.empty((0, *self.shape))
        self.scores = np.empty((0, 1))  # (individuals, objectives)

    def ask(self) -> np.ndarray:
        """Return the next generation's genes: (pop_size, *shape)."""
        return self._breed() if len(self.population) else self._draw()

    def tell(self, genes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Form the population from these candidates; return the indices of those who are in it."""
        scores = np.asarray(scores, dtype=np.float64)
        if len(scores) != len(genes) or not np.isfinite(scores).all():
            raise ValueError("tell needs finite scores, one or a row for each individual")
        scores = scores.reshape(len(genes), -1)
        chosen = self._survive(scores)
        self.population, self.scores = genes[chosen], scores[chosen]
        return chosen

    def survivors(self) -> np.ndarray:
        """Return the parents that compete with the offspring. Pass both to `tell`."""
        return self.population if self.parents_compete else self.population[:0]

    def front(self) -> np.ndarray:
        """Return the indices of the non-dominated members: with one objective, the best."""
        return non_dominated_sort(self.scores)[0]

    def state_dict(self) -> dict[str, Any]:
        """Return every attribute as plain data, from which `load_state_dict` continues exactly."""
        return {
            name: _stored(x, name) for name, x in vars(self).items() if not inspect.isroutine(x)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: _restored(x) for name, x in state.items()})

    def _draw(self) -> np.ndarray:
        return self.rng.random((self.pop_size, *self.shape))

    def _breed(self) -> np.ndarray:
        """Return the genes of the offspring, made from `population` and `scores`."""
        raise NotImplementedError

    def _survive(self, scores: np.ndarray) -> np.ndarray:
        """Return the indices of the candidates that form the next population."""
        return np.arange(len(scores))

    def __init_subclass__(cls) -> None:
        if "survivors" in vars(cls):  # a class that chooses which parents compete
            cls.parents_compete = True

    @classmethod
    def arguments(cls) -> set[str]:
        """Return the names of the constructor's arguments."""
        return set(inspect.signature(cls).parameters)

    @classmethod
    def from_flags(cls, flags: Any, shape: tuple[int, ...]) -> Self:
        """Construct it for a search. An argument that has a flag's name gets that flag's value."""
        offered = vars(flags) | {"crossover": not flags.no_crossover}
        names = (cls.arguments() & offered.keys()) - {"pop_size"}
        rng = np.random.default_rng(flags.seed)
        return cls(shape, flags.pop_size, rng, **{name: offered[name] for name in names})


@dataclass(eq=False)
class RandomSearch(Algorithm):
    """Draws a new uniform population in every generation: the EvNAS paper's ablation Rand."""

    def _breed(self) -> np.ndarray:
        return self._draw()


@dataclass(eq=False)
class GeneticAlgorithm(Algorithm):
    """Algorithm 1 of EvNAS: the elite, then mutated children of tournament winners."""

    tsize: int | None = None  # the size of a tournament; by default a fifth of the population
    mutate_rate: float = 0.1
    crossover: bool = True

    def _breed(self) -> np.ndarray:
        if self.scores.shape[1] != 1:
            raise ValueError("the genetic algorithm takes one objective; NSGA2 takes several")
        fitness, size = self.scores[:, 0], self.tsize or max(2, self.pop_size // 5)
        children = [self.population[fitness.argmax()]]
        while len(children) < self.pop_size:
            child = self.population[tournament(fitness, size, self.rng)]
            if self.crossover:
                mate = self.population[tournament(fitness, size, self.rng)]
                child = row_crossover(child, mate, self.rng)
            children.append(row_mutation(child, self.mutate_rate, self.rng))
        return np.stack(children)


@dataclass(eq=False)
class NSGA2(Algorithm):
    """NSGA-II with NEvoNAS's settings. Parents and offspring compete, so `tell` takes both:

    genes = np.concatenate([algorithm.survivors(), algorithm.ask()])
    """

    parents_compete = True

    mutate_rate: float = 0.2
    crossover: bool = True

    def _breed(self) -> np.ndarray:
        parents = self.population.reshape(len(self.population), -1)
        seen = {genes.tobytes() for genes in parents}
        children: list[np.ndarray] = []
        for _ in range(100):  # a copy of a member or sibling is bred again
            pairs = (self.pop_size - len(children) + 1) // 2
            bred = parents[binary_tournaments(self.scores, self.crowding, 2 * pairs, self.rng)]
            if self.crossover:
                bred = np.concatenate(sbx(bred[::2], bred[1::2], self.rng))
            for child in polynomial_mutation(bred, self.mutate_rate, self.rng):
                if child.tobytes() not in seen:
                    seen.add(child.tobytes())
                    children.append(child)
            if len(children) >= self.pop_size:
                break
        # Where the operators can make nothing new, copies fill the generation.
        return np.stack([*children, *parents][: self.pop_size]).reshape(-1, *self.shape)

    def _survive(self, scores: np.ndarray) -> np.ndarray:
        rank, crowding = np.empty(len(scores)), np.empty(len(scores))
        for number, front in enumerate(non_dominated_sort(scores)):
            rank[front], crowding[front] = number, crowding_distance(scores[front])
        chosen = np.lexsort((self.rng.random(len(scores)), -crowding, rank))[: self.pop_size]
        self.crowding = crowding[chosen]
        return chosen


# The algorithms that --algo can name.
ALGORITHMS: dict[str, Any] = {"evnas": GeneticAlgorithm, "nevonas": NSGA2, "random": RandomSearch}


# An algorithm's attributes as the plain lists and numbers that a checkpoint can hold.

_KINDS = list, tuple, set, frozenset, deque, dict, Counter, OrderedDict
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}


def _stored(x: Any, name: str) -> Any:
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf":
        return ["array", x.tolist(), x.dtype.str, x.shape]
    if isinstance(x, Generator):
        return ["generator", x.bit_generator.state]
    if type(x) in _CONTAINERS.values():
        items = [_stored(item, name) for item in (x.items() if isinstance(x, dict) else x)]
        return [type(x).__name__, items, *([x.maxlen] if isinstance(x, deque) else [])]
    if x is None or type(x) in (bool, int, float, str, bytes):
        return x
    raise TypeError(f"cannot store the {type(x).__name__} in {name}: keep it as arrays or lists")


def _restored(x: Any) -> Any:
    match x:
        case ["array", values, dtype, shape]:
            return np.array(values, dtype).reshape(shape)[()]
        case ["generator", state]:
            rng = np.random.default_rng()
            rng.bit_generator.state = state
            return rng
        case [kind, items, *more]:
            content = map(_restored, items)
            mapping = issubclass(_CONTAINERS[kind], dict)
            return _CONTAINERS[kind](dict(content) if mapping else content, *more)
    return x
