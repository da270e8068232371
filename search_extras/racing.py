"""--race: score a supernet's candidates faster, by successive halving over the images."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_FIRST_SHARE = 1 / 24  # of the validation images, on which everyone is scored
_FEWEST_IMAGES = 1024  # in the first round


def enable(supernet: Any) -> None:
    """Make a `train_search.Supernet` measure its accuracies by a race."""

    def accuracies(alphas: np.ndarray) -> np.ndarray:
        def count_correct(who: np.ndarray, start: int, stop: int) -> np.ndarray:
            return supernet.count_each(alphas[who], start, stop)

        return race(count_correct, len(alphas), len(supernet.valid_images))

    supernet.accuracies = accuracies
    supernet.scoring.estimates_time = False  # the first round says little about the others


def race(
    count_correct: Callable[[np.ndarray, int, int], np.ndarray], candidates: int, images: int
) -> np.ndarray:
    """Return accuracies: score everyone, keep the better half, double the images, and repeat.

    `count_correct(who, start, stop)` scores some candidates on a range of the images. The last two
    candidates see all images. One that drops out keeps the accuracy that it had, capped below those
    that went on.
    """
    correct, accuracy = np.zeros(candidates), np.zeros(candidates)
    running, rounds = np.arange(candidates), []
    seen, stop = 0, max(_FEWEST_IMAGES, round(images * _FIRST_SHARE))
    while seen < images:
        stop = images if len(running) <= 2 else min(stop, images)
        correct[running] += count_correct(running, seen, stop)
        accuracy[running] = 100 * correct[running] / stop
        seen, stop = stop, 2 * stop
        if seen < images:
            ranked = running[np.argsort(-correct[running], kind="stable")]
            running, leaving = np.split(ranked, [math.ceil(len(ranked) / 2)])
            rounds.append((running, leaving))
    for stayed, left in reversed(rounds):
        accuracy[left] -= max(0, accuracy[left].max() - accuracy[stayed].min() + 1e-6)
    return accuracy
