"""Finds runs of related neighbours, such as a video's frames or the photographs of one part.

Those usually lie next to each other, in an array's rows or by the number in their files' names.
Whether the order means anything is measured: in a shuffled set, an image's neighbour is more like
it than another image is in half of the cases. In real sets with such runs it is about four fifths.
"""

import collections
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

_RUNS = 10  # into which a sequence is cut
_SHARE = 0.65  # of the neighbours must be the more alike,
_STANDARD_ERRORS = 4  # and that share must lie this far above a half
_FEWEST = 4  # images in a sequence that is measured and cut


def _by_name(name: str) -> Any:
    """Order scene2_10 after scene2_9, and an array's rows by their numbers."""
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", name))]


def _by_longest_number(name: str) -> Any:
    """Order exp3_num_853 by the camera's counter, and not by the exposure."""
    numbers = re.findall(r"[0-9]+", name.rpartition("/")[2])
    return int(max(reversed(numbers), key=len, default="0")), name


def _by_last_number(name: str) -> Any:
    """Order view2_part7 by the part, even where all numbers have one digit."""
    return [int(x) for x in reversed(re.findall(r"[0-9]+", name.rpartition("/")[2]))], name


def runs(
    names: np.ndarray, labels: np.ndarray, features: np.ndarray, cluster: np.ndarray
) -> list[np.ndarray]:
    """Return the indices of each run, or [] if no neighbours are related.

    `features` are unit vectors, up to a common factor. Images of one `cluster` stay together
    anyway, so they are no evidence. Each folder is a sequence of its own, so that a kind of defect,
    say, is never held out as a whole.
    """
    folders = collections.defaultdict(list)
    for n, (name, label) in enumerate(zip(names, labels.tolist(), strict=True)):
        folders[label, name.rpartition("/")[0]].append(n)
    sequences = [members for members in folders.values() if len(members) >= _FEWEST]

    def in_order(key: Callable[[str], Any]) -> list[np.ndarray]:
        return [np.array(sorted(members, key=lambda n: key(names[n]))) for members in sequences]

    has_several_numbers = any(re.search(r"[0-9][^0-9/]+[0-9][^/]*$", name) for name in names)
    keys = [_by_name, _by_longest_number, _by_last_number] if has_several_numbers else [_by_name]
    related: dict[int, tuple[float, list[np.ndarray]]] = {}  # by class: a share, and its sequences
    for ordered in map(in_order, keys):
        for label, evidence in _related(ordered, labels, features, cluster).items():
            related[label] = max(related.get(label, evidence), evidence, key=lambda x: x[0])
    return [run for _, ordered in related.values() for x in ordered for run in _cut(x, features)]


def _related(
    sequences: list[np.ndarray], labels: np.ndarray, features: np.ndarray, cluster: np.ndarray
) -> dict[int, tuple[float, list[np.ndarray]]]:
    """Return the classes whose neighbours are related. Small ones are judged all together."""
    rng = np.random.default_rng(0)
    wins: dict[int, list[bool]] = collections.defaultdict(list)
    of_class: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    for order in sequences:
        places = np.arange(len(order) - 1)
        others = order[(places + rng.integers(2, len(order), len(places))) % len(order)]
        first, neighbours = order[:-1], order[1:]
        lead = _likeness(features, first, neighbours) - _likeness(features, first, others)
        is_evidence = (cluster[first] != cluster[neighbours]) & (lead != 0)
        wins[labels[order[0]]] += (lead[is_evidence] > 0).tolist()
        of_class[labels[order[0]]].append(order)
    all_together = _is_clear(list(itertools.chain(*wins.values())))
    return {
        label: (sum(won) / max(1, len(won)), of_class[label])
        for label, won in wins.items()
        if all_together or _is_clear(won)
    }


def _likeness(features: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", features[first], features[second], dtype=np.int32)


def _is_clear(wins: list[bool]) -> bool:
    least = max(_SHARE, 0.5 + _STANDARD_ERRORS * 0.5 / max(1, len(wins)) ** 0.5)
    return sum(wins) > least * len(wins)


def _cut(order: np.ndarray, features: np.ndarray) -> list[np.ndarray]:
    """Cut into equal runs, moving each cut by up to half a run to where neighbours differ most."""
    likeness, count = _likeness(features, order[:-1], order[1:]), min(_RUNS, len(order) // 2)
    borders = [round((n + 0.5) * len(order) / count) for n in range(count)]
    windows = itertools.pairwise(borders)
    return np.split(order, [low + likeness[low - 1 : high - 1].argmin() for low, high in windows])
