"""--race: spending the validation images on the candidates that are still in contention."""

from collections.abc import Callable

import numpy as np

_START, _LEAST = 1 / 24, 1024  # of the validation set; images


def race(
    count_correct: Callable[[np.ndarray, int, int], np.ndarray], candidates: int, images: int
) -> np.ndarray:
    """Accuracies by successive halving: score all, keep the better half, double the images.

    count_correct(who, start, stop) scores some candidates on a range of the images. The last two
    see them all. One who leaves keeps the accuracy it had, capped below those who went on.
    """
    correct, accuracy = np.zeros(candidates), np.zeros(candidates)
    running, rounds = np.arange(candidates), []
    seen, stop = 0, max(_LEAST, round(images * _START))
    while seen < images:
        stop = images if len(running) <= 2 else min(stop, images)
        correct[running] += count_correct(running, seen, stop)
        accuracy[running] = 100 * correct[running] / stop
        seen, stop = stop, 2 * stop
        if seen < images:
            ranked = running[np.argsort(-correct[running], kind="stable")]
            running, leaving = np.split(ranked, [-(-len(ranked) // 2)])
            rounds.append((running, leaving))
    for stayed, left in reversed(rounds):
        accuracy[left] -= max(0, accuracy[left].max() - accuracy[stayed].min() + 1e-6)
    return accuracy
