"""The surrogate's model: a Gaussian process over cells, fitted to the ranks of their scores."""

import functools
from statistics import NormalDist

import numpy as np

import genotypes
from genotypes import Cell

# A cell is described by six lists of features, its views. Each row of _WEIGHTS is one way to weigh
# them in the distance between two cells, and the model takes the row that fits the scores best.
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
_LENGTHS, _NOISES = (3, 10), (0.003, 0.05)  # the length scales and noise levels that are tried
_OPTIMISM = 2.0  # the standard deviations that the upper confidence bound adds
Items = tuple[list[str], ...]  # a cell's features in each view
_MOST = 300  # the most cells that the model is fitted to: the best, and the latest


@functools.lru_cache(4096)
def parsed(text: str) -> Cell:
    return genotypes.parse(text, any_operation=True)


def ranks(scores: np.ndarray) -> np.ndarray:
    """Return ranks between 0 and 1, so that a few very bad cells do not set the scale."""
    below, equal = (scores[:, None] > scores).sum(1), (scores[:, None] == scores).sum(1)
    return (below + (equal + 1) / 2) / (len(scores) + 1)


@functools.lru_cache(50_000)
def items(text: str) -> Items:
    """Return a cell's features in each view. Live edges lie on a path from input to output."""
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
    """Return the squared distances in each view, as (views, cells, cells).

    They are in units of their mean among the first `count` cells.
    """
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
    """Predicts the merits of `new` cells from those of the `known` ones."""

    def __init__(self, known: list[Cell], merits: np.ndarray, new: list[Cell]) -> None:
        kept = sorted({*np.argsort(-merits)[: _MOST // 2], *range(len(known))[-_MOST // 2 :]})
        y = np.array(list(map(NormalDist().inv_cdf, ranks(merits[kept]))))
        cells = [*(known[k] for k in kept), *new]
        n, views = len(kept), _distances([items(str(cell)) for cell in cells], len(kept))
        choices = [
            (w / w.sum() / x, noise) for w in _WEIGHTS for x in _LENGTHS for noise in _NOISES
        ]
        inner = views[:, :n, :n].astype(float)
        kernels = np.stack([np.exp(-np.tensordot(w, inner, 1)) + x * np.eye(n) for w, x in choices])
        targets = np.broadcast_to(y[:, None], (len(choices), n, 1))
        scales = np.linalg.solve(kernels, targets)[..., 0] @ y / n + 1e-9
        best = np.argmin(n * np.log(scales) + np.linalg.slogdet(kernels)[1])  # by likelihood
        weights, self.noise = choices[best]
        rows = np.exp(-np.tensordot(weights, views[:, n:], 1))
        solved = np.linalg.solve(kernels[best], rows[:, :n].T)
        self.mean, self.scale = y @ solved, scales[best]
        self.covariance = rows[:, n:] - rows[:, :n] @ solved

    def upper_bound(self) -> np.ndarray:
        """Return an upper confidence bound of each new cell's merit."""
        return self.mean + _OPTIMISM * np.sqrt(self.scale * self.covariance.diagonal().clip(0))

    def assume_scored(self, n: int) -> None:
        """Lower the uncertainty of the cells that resemble new cell n, which will be scored."""
        column = self.covariance[n]
        self.covariance = self.covariance - np.outer(column, column) / (column[n] + self.noise)
