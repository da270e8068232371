"""How uncertain a measured accuracy is: its standard error, and 95 % intervals."""

import math

import numpy as np

_Z = 1.96  # 95 % of a normal distribution lie within this many standard deviations


def student_t(degrees_of_freedom: int) -> float:
    """Approximate Student's t for a 95 % interval. From two degrees on it is within 3 %."""
    return _Z + 2.4 / degrees_of_freedom + 4.6 / degrees_of_freedom**2


def standard_error(accuracy: float, images: int) -> float:
    """Return the standard error of an accuracy in percent, in points.

    Two hits and two misses are added (Agresti and Coull 1998), so that it is never 0.
    """
    share = (accuracy / 100 * images + 2) / (images + 4)
    return 100 * math.sqrt(share * (1 - share) / images)


def margin_of_difference(first: list[float], second: list[float]) -> float:
    """Return half the 95 % interval of the difference of two means, over equally many seeds."""
    error = math.sqrt((np.var(first, ddof=1) + np.var(second, ddof=1)) / len(first))
    return student_t(2 * len(first) - 2) * error


def wilson(hits: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return Wilson's 95 % interval of a weighted accuracy, in percent.

    The images of one group, such as a patient, tend to succeed or fail together, which widens it.
    """
    weights = weights / weights.sum()
    share = weights @ hits
    images = _effective_size(hits, groups, weights) if any(groups) else 1 / np.square(weights).sum()
    z2 = _Z**2 / images
    half = math.sqrt(max(0, z2 * share * (1 - share)) + z2**2 / 4)
    return np.clip(100 * (share + z2 / 2 + np.array([-half, half])) / (1 + z2), 0, 100).tolist()


def _effective_size(hits: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> float:
    """Return how many independent images would measure this as well (Korn and Graubard 1998)."""
    names = [f"+{group}" if group else str(n) for n, group in enumerate(groups)]
    cluster = np.unique(names, return_inverse=True)[1]  # an image without a group is its own
    clusters, share = cluster.max() + 1, weights @ hits
    smallest = 1 / np.square(np.bincount(cluster, weights)).sum()  # if each group were one image
    if clusters < 3 or hits.all() or not hits.any():  # nothing shows how much the groups differ
        return smallest
    residuals = np.bincount(cluster, weights * (hits - share))
    variance = np.square(residuals).sum() * clusters / (clusters - 1)
    measured = share * (1 - share) / (variance + 1e-12) * (_Z / student_t(clusters - 1)) ** 2
    return np.clip(measured, smallest, 1 / np.square(weights).sum())
