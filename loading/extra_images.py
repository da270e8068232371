"""Finds the images in a folder that are not to be classified: masks, and copies of the data set."""

import collections
import os
import re
from collections.abc import Iterator

import numpy as np
import torch

from loading import decoding, naming, near_duplicates
from loading.tree import Folder
from runtime.batches import as_float

_WORDS = "masks?|seg|segmentations?|gt|ground[ _]?truth"
_MASK = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])", re.IGNORECASE)


def find(root: Folder) -> tuple[set[str], list[str]]:
    """Return the paths of those files and of the folders that they fill, and notes for the user."""
    files = _masks(root)
    notes = [f"{len(files):,} masks"] if files else []
    for copy in _copies(root, files):
        files.update(copy.images)
        notes.append(f"{copy.path.relative_to(root.path)}/, which is a copy of the other images")
    return files | set(_filled_by(root, files) if files else []), notes


def _filled_by(folder: Folder, files: set[str]) -> Iterator[str]:
    for one in folder.filled:
        if files.issuperset(one.images):
            yield str(one.path)
        else:
            yield from _filled_by(one, files)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _some(paths: list[str]) -> list[str]:
    return paths[:: -(-len(paths) // 12)]


def _masks(root: Folder) -> set[str]:
    """Find the masks: files that are named after another image, and have flat regions."""
    named: dict[str, list[str]] = collections.defaultdict(list)  # by folder
    others = set()
    for path, name in zip(root.images, root.names(root.images), strict=True):
        if _MASK.search(os.path.splitext(name)[0]):
            named[os.path.dirname(path)].append(path)
        else:
            others.add(_stem(path))
    masks = set()
    for paths in named.values():
        paired = [path for path in paths if not others.isdisjoint(_of_what(path))]
        if paired and all(map(_is_flat, _some(paired))):
            masks.update(paired)
    return masks


def _of_what(mask: str) -> list[str]:
    """Return the possible names of a mask's image: NAME for NAME_mask, NAME_mask_1 or mask_NAME."""
    return [part.strip("-_. ") for part in _MASK.split(_stem(mask))[::2]]


def _is_flat(path: str) -> bool:
    """Tell whether most pixels equal their neighbours, and have one of a few values."""
    x = as_float(decoding.read(path, flatten=True)).sum(0)
    commonest = x.unique(return_counts=True)[1].sort().values[-16:]
    return bool((x[1:] == x[:-1]).float().mean() > 0.7 and commonest.sum() > 0.9 * x.numel())


def _copies(folder: Folder, masks: set[str]) -> Iterator[Folder]:
    """Yield the folders that repeat all that lies beside them. Of two, the shorter name stays."""
    rest = [path for path in folder.images if path not in masks]
    for one in sorted(folder.filled, key=lambda one: (len(one.images), -len(one.name))):
        inside = set(one.images)
        # A class or a split has too few images for that, and is not worth listing the others.
        if len(inside) > len(rest) / 5 and not naming.split_of(one.name, alone=True):
            outside = [path for path in rest if path not in inside]
            ours = [path for path in one.images if path not in masks]
            spread = len(set(map(os.path.dirname, outside))) > 1
            if spread and ours and _repeats(ours, outside) and _repeats(outside, ours):
                rest = outside
                yield one
                continue
        if one.filled:
            yield from _copies(one, masks)


def _repeats(paths: list[str], originals: list[str]) -> bool:
    """Tell whether nearly all `originals` are among `paths`, under the same name."""
    named = collections.defaultdict(list)
    for path in paths:
        named[_stem(path)].append(path)
    sample, missing = _some(originals), 0
    for original in sample:
        twins = named[_stem(original)][:200]
        if not (twins and near_duplicates.alike(_sketches([original]), _sketches(twins)).any()):
            missing += 1
        if missing > len(sample) / 6:
            return False
    return True


def _sketches(paths: list[str]) -> np.ndarray:
    images = (decoding.read(path, True, near_duplicates.detail) for path in paths)
    return near_duplicates.sketches(torch.stack(list(map(near_duplicates.thumbnail, images))))
