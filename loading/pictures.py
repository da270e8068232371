"""Knowing a picture again after it has been saved anew, resized or recompressed.

Its *sketch* is a few of its lowest spatial frequencies, which such changes barely move. Two images
of one class are copies if their sketches lie far closer together than that class's others do.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.batches import as_float

_SIDE = 32  # to which an image is resized first
_WAVES, _COLOUR_WAVES = 6, 2  # along each side
_COSINES = torch.cos(
    torch.pi * torch.outer(torch.arange(_WAVES), torch.arange(_SIDE) + 0.5) / _SIDE
)
_COSINES /= _COSINES.norm(dim=1, keepdim=True) * _SIDE**0.5
# Brightness, and two differences of colour, which count less since JPEG keeps them badly.
_PLANES = torch.tensor([[0.299, 0.587, 0.114], [0.25, -0.25, 0], [0, -0.25, 0.25]])
# How far a copy may lie, as a share of:
_OF_CONTRAST = 0.35  # the picture's own contrast
_OF_USUAL = 0.15  # the median distance to others
_OF_NEXT = 1 / 3  # the distance to the nearest that is no copy
_OF_CONTRAST_ALONE = 0.05  # where there are too few others to compare with
_FEWEST, _LEAF, _TREES = 8, 256, 4


def detail(height: int, width: int) -> float:
    """The share of a JPEG's resolution that a thumbnail needs."""
    return 4 * _SIDE / min(height, width)


def thumbnail(image: Tensor) -> Tensor:
    """(3, _SIDE, _SIDE), of any number of channels."""
    x = as_float(image)
    if x.shape[1:] != (_SIDE, _SIDE):
        x = F.interpolate(x[None], (_SIDE, _SIDE), mode="bilinear", antialias=True)[0]
    if len(x) in (1, 3):
        return x.expand(3, -1, -1)
    return F.adaptive_avg_pool3d(x[None], (3, _SIDE, _SIDE))[0]


def sketches(thumbnails: Tensor) -> np.ndarray:
    """A row for each. Column 0 is the mean brightness."""
    waves = torch.einsum("pc,ncuv->npuv", _PLANES, _COSINES @ thumbnails @ _COSINES.T)
    colour = waves[:, 1:, :_COLOUR_WAVES, :_COLOUR_WAVES]
    return torch.cat([waves[:, 0].flatten(1), colour.flatten(1)], 1).numpy()


def _contrast(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows[..., 1 : _WAVES**2], axis=-1)


def alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether these sketches are of one picture, as far as they alone can tell."""
    return np.linalg.norm(first - second, axis=-1) <= _OF_CONTRAST_ALONE * _contrast(first)


def copies(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(pairs, 2): indices of sketches that are of one picture. The time grows about linearly."""
    rng, pairs = np.random.default_rng(0), [np.empty((0, 2), int)]
    _, numbers, counts = np.unique(classes, return_inverse=True, return_counts=True)
    for members in np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1]):
        _, first, which = np.unique(rows[members], True, True, axis=0)
        distinct = members[first]
        pairs.append(np.stack([members, distinct[which.ravel()]], 1))
        pairs.append(distinct[_close_pairs(rows[distinct].astype(float), rng)])
    found = np.concatenate(pairs)
    return found[found[:, 0] != found[:, 1]]


def _close_pairs(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if len(rows) < _FEWEST:
        return np.argwhere(alike(rows[:, None], rows))
    others, distances, usual = _neighbours(rows, rng)
    near = distances < np.minimum(_OF_CONTRAST * _contrast(rows), _OF_USUAL * usual)[:, None]
    # A gap sets copies apart from images that merely shade into each other, as silences do.
    before_a_gap = near[:, :-1] & (distances[:, :-1] < _OF_NEXT * distances[:, 1:])
    one, place = np.nonzero(np.maximum.accumulate(before_a_gap[:, ::-1], axis=1)[:, ::-1])
    return np.stack([one, others[one, place]], 1)


def _neighbours(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each row's nearest others and their distances, in order; and its median distance."""
    count, trees = min(32, len(rows) - 1), 1 if len(rows) <= _LEAF else _TREES
    others = np.empty((len(rows), trees, count), int)
    distances, x = np.empty(others.shape), torch.from_numpy(rows)
    for tree in range(trees):
        for leaf in _leaves(rows, np.arange(len(rows)), rng):
            apart = torch.cdist(x[leaf], x[leaf]).fill_diagonal_(torch.inf)
            values, places = apart.topk(count, largest=False)
            distances[leaf, tree], others[leaf, tree] = values.numpy(), leaf[places.numpy()]
    others, distances = _sorted_by(others, others, distances)
    distances[:, 1:][others[:, 1:] == others[:, :-1]] = np.inf  # several trees have found it
    others, distances = _sorted_by(distances, others, distances)
    usual = torch.cdist(x, x[rng.permutation(len(rows))[:64]]).median(1).values.numpy()
    return others[:, :count], distances[:, :count], usual


def _sorted_by(key: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    order = key.reshape(len(key), -1).argsort(1)
    return [np.take_along_axis(x.reshape(len(key), -1), order, 1) for x in arrays]


def _leaves(rows: np.ndarray, part: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve a set along random directions. Close rows seldom get apart, and not in every tree."""
    if len(part) <= _LEAF:
        yield part
        return
    first, second = rows[rng.choice(part, 2, replace=False)]
    for half in np.array_split(part[np.argsort(rows[part] @ (first - second))], 2):
        yield from _leaves(rows, half, rng)
