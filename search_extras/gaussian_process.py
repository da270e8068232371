"""The surrogate's model: a Gaussian process over cells, fitted to the ranks of their scores."""

import functools
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

import genotypes
from genotypes import Cell

# How much each view of a cell counts in the distance between two. The scores choose a row.
_VIEWS = "live edges", "live counts", "paths", "edges", "counts", "wiring"
_WEIGHTS = np.array(
    [
        [1, 0.5, 0, 0, 0, 0],
        [1, 0.5, 1, 0, 0, 0],
        [0, 0, 0, 1, 0.2, 0],
        [0, 0, 0, 0.1, 1, 0],
        [0, 0, 0, 0.3, 0.3, 1],
    ]
)
_LENGTHS, _NOISES = (3, 10), (0.003, 0.05)
_OPTIMISM = 2.0  # standard deviations
Items = tuple[list[str], ...]  # for each view
_MOST = 300  # cells in the model: the best, and the latest


@functools.lru_cache(4096)
def parsed(text: str) -> Cell:
    return genotypes.parse(text, any_operation=True)


def ranks(scores: np.ndarray) -> np.ndarray:
    """Between 0 and 1, so that a few dead cells do not set the scale. Ties share a rank."""
    below, equal = (scores[:, None] > scores).sum(1), (scores[:, None] == scores).sum(1)
    return (below + (equal + 1) / 2) / (len(scores) + 1)


@functools.lru_cache(50_000)
def items(text: str) -> Items:
    """For each view, what the cell has. Live edges lie on a path from its input to its output."""
    cell = parsed(text)
    live, edges = genotypes.live_connections(cell), genotypes.connections(cell)
    paths: dict[tuple[str, int], list[str]] = {}  # the operations on each way to a state
    for kind, source, target, op in live:
        step = "" if op == "skip_connect" else f" {op}"
        ways = [path + step for path in paths.get((kind, source), [kind])]
        paths[kind, target] = paths.get((kind, target), []) + ways
    ends = [(kind, n) for kind, states in genotypes.outputs(cell).items() for n in states]
    return (
        list(map(str, live)),
        [f"{kind} {op}" for kind, *_, op in live],
        [path for end in ends for path in paths.get(end, [])],
        list(map(str, edges)),
        [f"{kind} {op}" for kind, *_, op in edges],
        [str(edge[:3]) for edge in edges],
    )


def _distances(cells: list[Items], count: int) -> np.ndarray:
    """(views, cells, cells): squared, and in units of their mean among the first `count`."""
    views = []
    for lists in zip(*cells, strict=True):
        columns: dict[str, int] = {}
        places = [columns.setdefault(x, len(columns)) for items in lists for x in items]
        has = np.zeros((len(cells), len(columns)), np.float32)
        owners = np.repeat(np.arange(len(cells)), [*map(len, lists)])
        np.add.at(has, (owners, np.array(places, int)), 1)
        sizes = np.square(has).sum(1)
        squared = sizes[:, None] + sizes - 2 * has @ has.T
        views.append(squared / (squared[:count, :count].mean() + 1e-9))
    return np.stack(views)


class Model:
    """What the known cells' merits say of some new cells."""

    def __init__(
        self, known: list[Cell], merits: np.ndarray, new: list[Cell], view: Callable[[Cell], Items]
    ) -> None:
        kept = sorted({*np.argsort(-merits)[: _MOST // 2], *range(len(known))[-_MOST // 2 :]})
        y = np.array(list(map(NormalDist().inv_cdf, ranks(merits[kept]))))
        cells = [*(known[k] for k in kept), *new]
        n, views = len(kept), _distances(list(map(view, cells)), len(kept))
        choices = [
            (w / w.sum() / x, noise) for w in _WEIGHTS for x in _LENGTHS for noise in _NOISES
        ]
        inner = views[:, :n, :n].astype(float)
        kernels = np.stack([np.exp(-np.tensordot(w, inner, 1)) + x * np.eye(n) for w, x in choices])
        targets = np.broadcast_to(y[:, None], (len(choices), n, 1))
        scales = np.linalg.solve(kernels, targets)[..., 0] @ y / n + 1e-9
        best = np.argmin(n * np.log(scales) + np.linalg.slogdet(kernels)[1])  # the likeliest
        weights, self.noise = choices[best]
        rows = np.exp(-np.tensordot(weights, views[:, n:], 1))
        solved = np.linalg.solve(kernels[best], rows[:, :n].T)
        self.mean, self.scale = y @ solved, scales[best]
        self.covariance = rows[:, n:] - rows[:, :n] @ solved

    def promise(self) -> np.ndarray:
        """An upper confidence bound for each new cell."""
        return self.mean + _OPTIMISM * np.sqrt(self.scale * self.covariance.diagonal().clip(0))

    def expect(self, n: int) -> None:
        """That cell will be scored, so those like it have less left to tell."""
        column = self.covariance[n]
        self.covariance = self.covariance - np.outer(column, column) / (column[n] + self.noise)
