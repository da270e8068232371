"""Keeping copies of an image, and the images of a group, from both sides of a split."""

import collections
import hashlib

import numpy as np
from torch import Tensor

from image_files import Catalog, Source


def units(*keys: np.ndarray) -> np.ndarray:
    """A number for each image, shared by all that are linked through an equal value in any key."""
    parent = list(range(len(keys[0])))

    def root(n: int) -> int:
        while parent[n] != n:
            parent[n] = parent[parent[n]]
            n = parent[n]
        return n

    for key in keys:
        first: dict[int, int] = {}
        for n, value in enumerate(key.tolist()):
            parent[root(n)] = root(first.setdefault(value, n))
    return np.array(list(map(root, range(len(parent)))))


def hold_out(unit: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A mask of whole units, in their order, with about `wanted` images of each class.

    Every class keeps some images outside it, and has some inside if it can.
    """
    contents: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for one, label in zip(unit.tolist(), labels.tolist(), strict=True):
        contents[one][label] += 1
    total, goal, held, chosen = np.bincount(labels).tolist(), wanted.tolist(), [0] * len(wanted), []
    for last_resort in False, True:
        for one in sorted(contents, key=lambda one: contents[one].total() * last_resort):
            counts = contents[one].items()
            gain = sum(abs(goal[c] - held[c]) - abs(goal[c] - held[c] - n) for c, n in counts)
            needed = any(not held[c] for c, _ in counts) if last_resort else gain > 0
            if needed and all(held[c] + n < total[c] for c, n in counts):
                chosen.append(one)
                for label, count in contents.pop(one).items():
                    held[label] += count
    return np.isin(unit, chosen)


def unseen(source: Source, seen: Tensor) -> np.ndarray:
    """The places of those of a split's images that a network has not been trained on."""
    return (
        np.flatnonzero(~np.isin(source.contents(), seen.numpy()))
        if len(seen)
        else np.arange(len(source))
    )


def repeats(pixels: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """For val and test, a mask of the images whose pixels an earlier split has too."""
    earlier: set[bytes] = set()
    masks = {}
    for split in filter(pixels.__contains__, ("train", "val", "test")):
        digests = [hashlib.blake2b(x.data, digest_size=12).digest() for x in pixels[split].numpy()]
        masks[split] = np.array([digest in earlier for digest in digests])
        earlier.update(digests)
    return {split: mask for split, mask in masks.items() if mask.any()}


def settle(found: Catalog, pixels: dict[str, Tensor], may_drop: bool) -> np.ndarray:
    """Leave repeats out of the splits that we drew, and warn of the others.

    These are copies that only decoding has shown. Returns the contents of dropped test images.
    """
    dropped = np.empty(0, np.int64)
    for split, mask in repeats(pixels).items():
        source, others = found.splits[split], "training"
        others += " or validation" * (split == "test" and "val" in pixels)
        if may_drop and split in found.ours and not mask.all():
            found.left_out.append(f"{mask.sum():,} {split} images that repeat {others} images")
            dropped = source.subset(np.flatnonzero(mask)).contents() if split == "test" else dropped
            found.splits[split], pixels[split] = (
                source.subset(np.flatnonzero(~mask)),
                pixels[split][~mask],
            )
        else:
            found.notes.append(
                f"warning: {mask.sum():,} of the {len(mask):,} {split} images are copies of "
                f"{others} images, so the accuracy on them is too high"
            )
    return dropped
