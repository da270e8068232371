"""Finds near-duplicates: the same image after it was saved again, resized or exposed anew.

An image's sketch is its 6x6 lowest spatial frequencies of brightness and 2x2 of colour, which such
changes barely move. Two images of one class are near-duplicates if their sketches lie far closer
together than those of that class's other images do.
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
# How far apart the sketches of near-duplicates may lie, as a share of:
_OF_CONTRAST = 0.35  # the image's own contrast
_OF_USUAL = 0.15  # the median distance to the other images of its class
_OF_NEXT = 1 / 3  # the distance to the nearest image that is not a near-duplicate
_OF_CONTRAST_ALONE = 0.05  # where there are too few others to compare with
_OF_BRIGHTNESS = 0.1  # the weight of the mean brightness, where the exposure is not to count
_FEWEST = 8  # images in a class, for such a comparison
# Neighbours are found by random projection trees. For a class of 50,000 images that takes 3 s on
# two cores, where torch.cdist in chunks takes 19 s.
_LEAF, _TREES = 256, 4


def detail(height: int, width: int) -> float:
    """Return the share of a JPEG's resolution that a thumbnail needs."""
    return 4 * _SIDE / min(height, width)


def thumbnail(image: Tensor) -> Tensor:
    """Resize an image of any number of channels to (3, _SIDE, _SIDE)."""
    x = as_float(image)
    if x.shape[1:] != (_SIDE, _SIDE):
        x = F.interpolate(x[None], (_SIDE, _SIDE), mode="bilinear", antialias=True)[0]
    if len(x) in (1, 3):
        return x.expand(3, -1, -1)
    return F.adaptive_avg_pool3d(x[None], (3, _SIDE, _SIDE))[0]


def sketches(thumbnails: Tensor) -> np.ndarray:
    """Return each thumbnail's sketch as a row. Column 0 is the mean brightness."""
    waves = torch.einsum("pc,ncuv->npuv", _PLANES, _COSINES @ thumbnails @ _COSINES.T)
    colour = waves[:, 1:, :_COLOUR_WAVES, :_COLOUR_WAVES]
    return torch.cat([waves[:, 0].flatten(1), colour.flatten(1)], 1).numpy()


def textures(thumbnails: Tensor) -> np.ndarray:
    """Return each thumbnail's 16x16 grey pixels without their shading, as a unit vector."""
    x = F.avg_pool2d(thumbnails.mean(1, keepdim=True), 2)
    x = (x - F.avg_pool2d(x, 7, 1, 3, count_include_pad=False)).flatten(1)
    return F.normalize(x - x.mean(1, keepdim=True), eps=1e-4).numpy()


def without_exposure(rows: np.ndarray) -> np.ndarray:
    """Scale sketches to one contrast, so that a brighter photograph of a scene has the same."""
    scaled = rows / (_contrast(rows)[:, None] + 1e-3)
    scaled[:, 0] *= _OF_BRIGHTNESS
    return scaled


def _contrast(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows[..., 1 : _WAVES**2], axis=-1)


def alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether two sketches are of one image, without others to compare with."""
    return np.linalg.norm(first - second, axis=-1) <= _OF_CONTRAST_ALONE * _contrast(first)


def pairs(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the indices of near-duplicates, as (pairs, 2). The time grows about linearly."""
    rng, parts = np.random.default_rng(0), [np.empty((0, 2), int)]
    _, numbers, counts = np.unique(classes, return_inverse=True, return_counts=True)
    for members in np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1]):
        _, first, which = np.unique(rows[members], True, True, axis=0)
        distinct = members[first]
        parts.append(np.stack([members, distinct[which.ravel()]], 1))
        parts.append(distinct[_close_pairs(rows[distinct].astype(float), rng)])
    joined = np.concatenate(parts)
    return joined[joined[:, 0] != joined[:, 1]]


def _close_pairs(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if len(rows) < _FEWEST:
        return np.argwhere(alike(rows[:, None], rows))
    x, some = torch.from_numpy(rows), rng.permutation(len(rows))[:64]
    usual = torch.cat([torch.cdist(part, x[some]).median(1).values for part in x.split(4096)])
    limits = np.minimum(_OF_CONTRAST * _contrast(rows), _OF_USUAL * usual.numpy())
    return _pairs_before_a_gap(rows, limits, np.zeros(len(rows)), rng)[0]


def _pairs_before_a_gap(
    rows: np.ndarray, limits: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs, and for each row whether a gap sets it and its look-alikes apart.

    A gap tells near-duplicates from images that merely shade into each other, as silences do. If
    all of a row's nearest neighbours are within its limit, the gap may lie beyond them. Then the
    row stands for those neighbours, which lie within its radius, and the search is repeated.
    """
    others, distances = _neighbours(rows, rng)
    reach = np.maximum(np.column_stack([radii, distances]), radii[:, None])  # its own comes first
    near = reach < limits[:, None]
    is_gap = near[:, :-1] & (reach[:, :-1] < _OF_NEXT * reach[:, 1:])
    one, place = np.nonzero(np.maximum.accumulate(is_gap[:, :0:-1], axis=1)[:, ::-1])
    found, has_gap = [np.stack([one, others[one, place]], 1)], is_gap.any(1)
    leader, radii = np.arange(len(rows)), radii.copy()
    is_taken = np.zeros(len(rows), bool)
    for n in np.flatnonzero(near[:, -1]):
        if not is_taken[n]:
            members = others[n][~is_taken[others[n]]]
            leader[members], is_taken[[n, *members]], radii[n] = n, True, reach[n, -1]
    kept = np.flatnonzero(leader == np.arange(len(rows)))
    if 1 < len(kept) < len(rows):
        among_kept, leads_a_set = _pairs_before_a_gap(rows[kept], limits[kept], radii[kept], rng)
        is_in_a_set = np.isin(leader, kept[leads_a_set])
        found += [kept[among_kept], np.stack([np.arange(len(rows)), leader], 1)[is_in_a_set]]
    joined = np.concatenate(found)
    has_gap[joined[joined[:, 0] != joined[:, 1]].ravel()] = True
    return joined, has_gap


def _neighbours(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return each row's nearest neighbours, and their distances."""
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
    return others[:, :count], distances[:, :count]


def _sorted_by(key: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    order = key.reshape(len(key), -1).argsort(1)
    return [np.take_along_axis(x.reshape(len(key), -1), order, 1) for x in arrays]


def _leaves(rows: np.ndarray, part: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve a set again and again along random directions. Close rows seldom get separated."""
    if len(part) <= _LEAF:
        yield part
        return
    first, second = rows[rng.choice(part, 2, replace=False)]
    for half in np.array_split(part[np.argsort(rows[part] @ (first - second))], 2):
        yield from _leaves(rows, half, rng)
