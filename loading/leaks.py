"""Keeping copies of an image, and the images of a group, from both sides of a split."""

import collections
import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from loading import image_files
from runtime.datasets import Catalog, Source


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def numbers(digests: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(digests)), ">i8").astype(np.int64)


def contents(images: Source) -> np.ndarray:
    """A number by which each image is known again, wherever it has moved."""
    for n, name in enumerate(images.names):
        if name in images.digests:
            continue
        if isinstance(images.origin, Path):
            images.digests[name] = digest(Path(images.item(n)).read_bytes())
        else:
            images.digests[name] = digest(image_files.read(images, n).numpy().tobytes())
    return numbers([images.digests[name] for name in images.names])


def units(images: Source) -> np.ndarray:
    """A number for each image, shared by all that are linked as copies or through their groups."""
    parent = list(range(len(images)))

    def root(n: int) -> int:
        while parent[n] != n:
            parent[n] = parent[parent[n]]
            n = parent[n]
        return n

    for key in contents(images).tolist(), [group or n for n, group in enumerate(images.groups)]:
        first: dict[object, int] = {}
        for n, value in enumerate(key):
            parent[root(n)] = root(first.setdefault(value, n))
    return np.array(list(map(root, range(len(parent)))))


def hold_out(unit: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A mask of whole units, in their order, with about `wanted` images of each class.

    Every class keeps some images outside it, and has some inside if it can.
    """
    classes_in: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for one, label in zip(unit.tolist(), labels.tolist(), strict=True):
        classes_in[one][label] += 1
    total, goal, held, chosen = np.bincount(labels).tolist(), wanted.tolist(), [0] * len(wanted), []
    size = {one: counts.total() for one, counts in classes_in.items()}.__getitem__
    for last_resort in False, True:
        for one in sorted(classes_in, key=size) if last_resort else list(classes_in):
            counts = classes_in[one].items()
            gain = sum(abs(goal[c] - held[c]) - abs(goal[c] - held[c] - n) for c, n in counts)
            needed = any(not held[c] for c, _ in counts) if last_resort else gain > 0
            if needed and all(held[c] + n < total[c] for c, n in counts):
                chosen.append(one)
                for label, count in classes_in.pop(one).items():
                    held[label] += count
    return np.isin(unit, chosen)


def unseen(images: Source, seen: Tensor | None) -> Source:
    """Those of a split's images that a network has not been trained on."""
    if seen is None or not len(seen):
        return images
    return images.subset(~np.isin(contents(images), seen.numpy()))


def repeats(pixels: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """For val and test, a mask of the images whose pixels an earlier split has too."""
    earlier: set[bytes] = set()
    masks = {}
    for split in filter(pixels.__contains__, ("train", "val", "test")):
        digests = [hashlib.blake2b(x.data, digest_size=12).digest() for x in pixels[split].numpy()]
        masks[split] = np.array([digest in earlier for digest in digests])
        earlier.update(digests)
    return {split: mask for split, mask in masks.items() if mask.any()}


def without_repeats(found: Catalog, pixels: dict[str, Tensor]) -> tuple[Catalog, dict[str, Tensor]]:
    """Leave the copies that only decoding has shown out of the drawn splits. Warn of the others."""
    found = replace(found, splits=found.splits.copy())
    pixels, left_out, notes = pixels.copy(), [], []
    for split, mask in repeats(pixels).items():
        images = found.splits[split]
        others = "training or validation" if split == "test" and "val" in pixels else "training"
        if split in found.drawn and not mask.all() and not found.stored:
            left_out.append(f"{mask.sum():,} {split} images that repeat {others} images")
            found.splits[split], pixels[split] = images.subset(~mask), pixels[split][~mask]
            if split == "test":
                found.repeats = contents(images.subset(mask)).tolist()
        else:
            notes.append(
                f"warning: {mask.sum():,} of the {len(mask):,} {split} images are copies of "
                f"{others} images, so the accuracy on them is too high"
            )
    return replace(found, left_out=found.left_out + left_out, notes=found.notes + notes), pixels
