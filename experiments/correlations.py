"""Rank correlations between cells' scores and their trained accuracies."""

import math

import numpy as np

_RESAMPLES = 1000


def _order(x: np.ndarray) -> np.ndarray:
    """Return 1, 0 or -1 for each pair of entries, as the first is larger, equal or smaller."""
    return (x[:, None] > x).astype(np.float32) - (x[:, None] < x)


def ranks(x: np.ndarray) -> np.ndarray:
    """Return each entry's rank, from 1 for the smallest. Equal entries share their mean rank."""
    return (len(x) + 1 + _order(x).sum(1, dtype=float)) / 2


def kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Return Kendall's tau-b, which allows for ties. It is 0 if either array is constant."""
    return float(_weighted_taus(a, b, np.ones((1, len(a))))[0])


def _weighted_taus(a: np.ndarray, b: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return tau-b for each row of `counts`, which says how often each entry is taken."""

    def over_pairs(values: np.ndarray) -> np.ndarray:
        return ((counts @ values) * counts).sum(1)

    first, second = _order(a), _order(b)
    untied = over_pairs(abs(first)) * over_pairs(abs(second))
    return over_pairs(first * second) / np.sqrt(np.maximum(untied, 1))


def resampled_taus(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the taus of a bootstrap. It draws the same cells for any scores, so they pair up."""
    cells = len(truth)
    counts = np.random.default_rng(0).multinomial(cells, np.full(cells, 1 / cells), _RESAMPLES)
    return _weighted_taus(scores, truth, counts.astype(float))


def interval(resampled: np.ndarray) -> dict[str, float]:
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return {"95 % from": low, "to": high}


def spearman(a: np.ndarray, b: np.ndarray) -> float:
    """Return Spearman's rho. It is 0 if either array is constant."""
    first, second = (ranks(x) - (len(x) + 1) / 2 for x in (a, b))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale else 0.0


def tau_at_equal_size(scores: np.ndarray, truth: np.ndarray, params: np.ndarray) -> float | None:
    """Return the mean agreement over the pairs of one size, or None if there are none."""
    pairs = (params[:, None] == params) & (_order(truth) != 0)
    return float((_order(scores) * _order(truth))[pairs].mean()) if pairs.any() else None


def figures(scores: np.ndarray, truth: np.ndarray, params: np.ndarray) -> dict[str, float]:
    """Return a line of the ranking's table. Higher is better in both `scores` and `truth`."""
    best = np.argsort(-truth, kind="stable")[: max(2, math.ceil(len(truth) / 10))]
    line = {"tau": kendall_tau(scores, truth)} | interval(resampled_taus(scores, truth))
    line["rho"] = spearman(scores, truth)
    line["tau, best tenth"] = kendall_tau(scores[best], truth[best])
    line["rho, best tenth"] = spearman(scores[best], truth[best])
    if (at_equal_size := tau_at_equal_size(scores, truth, params)) is not None:
        line["tau, equal size"] = at_equal_size
    return line
