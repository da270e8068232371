"""Keeping copies of an image, and the images of a group, from both sides of a split."""

import collections
import hashlib
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from loading import image_files, naming, pictures
from runtime.datasets import Catalog, Source
from utils import DeadEnd

_ROBOFLOW = re.compile(r"([^/]+_[A-Za-z]{3,4})\.rf\.[0-9A-Za-z]+\.\w+$")  # a variant of one picture
_SMALL, _CACHE = 2**14, 2**28  # bytes: of an image that is never decoded in part, and of a split
Seen = dict[str, Tensor]  # what `known_by` gives, under the names that a checkpoint has for it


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
            images.digests[name] = digest(image_files.read(images, n, False).numpy().tobytes())
    return numbers([images.digests[name] for name in images.names])


def _sketches(images: Source, flatten: bool) -> np.ndarray:
    def thumbnail(n: int) -> Tensor:
        x = image_files.read(images, n, flatten, pictures.detail)
        if isinstance(images.origin, Path) and x.nbytes <= min(_SMALL, _CACHE / len(images)):
            images.cache[images.names[n], "pixels"] = x  # so that it is not decoded twice
        return pictures.thumbnail(x)

    keys = [(name, "sketch") for name in images.names]
    new = [n for n, key in enumerate(keys) if key not in images.cache]
    mine, rows = new[utils.rank() :: utils.world_size()], {}
    batches = [mine[start : start + 256] for start in range(0, len(mine), 256)]
    for batch in utils.Progress("looking for copies")(batches, len(batches)):
        found = pictures.sketches(torch.stack(list(map(thumbnail, batch))))
        rows.update({keys[n]: row for n, row in zip(batch, found, strict=True)})
    for part in utils.gather(rows):
        images.cache.update(part)
    return np.stack([images.cache[key] for key in keys])


def known_by(images: Source, classes: list[str], flatten: bool) -> Seen:
    """For each image: its content's digest, its original's, its sketch, and its class."""
    keys = [naming.key(name).encode(errors="replace") for name in classes]
    digests = contents(images)
    originals = digests.copy()
    for n, name in enumerate(images.names):
        if variant := _ROBOFLOW.search(name):
            named = keys[images.labels[n]] + variant[1].encode(errors="replace")
            originals[n] = numbers([digest(named)])[0]
    known = {
        "seen": digests,
        "seen_originals": originals,
        "seen_sketches": _sketches(images, flatten),
        "seen_classes": np.array(list(map(zlib.crc32, keys)))[images.labels],
    }
    return {name: torch.from_numpy(x) for name, x in known.items()}


def together(parts: Sequence[Seen]) -> Seen:
    names = sorted({name for part in parts for name in part})
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def linked(keys: Iterable[Sequence[Any]], pairs: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """A number for each item, shared by all that a chain of equal keys and of pairs joins."""
    columns, links = list(keys), list(pairs)
    parent = list(range(len(columns[0])))

    def root(n: int) -> int:
        while parent[n] != n:
            parent[n] = parent[parent[n]]
            n = parent[n]
        return n

    for column in columns:
        first: dict[object, int] = {}
        links += [(n, first.setdefault(value, n)) for n, value in enumerate(column)]
    for one, other in links:
        parent[root(one)] = root(other)
    return np.array(list(map(root, range(len(parent)))))


def _pictures(known: Seen) -> np.ndarray:
    """A number for each image, shared by its copies."""
    pairs = pictures.copies(known["seen_sketches"].numpy(), known["seen_classes"].numpy())
    return linked([known["seen_originals"].tolist(), known["seen"].tolist()], pairs.tolist())


def units(images: Source, classes: list[str], flatten: bool) -> np.ndarray:
    """A number for each image, shared by all that are linked as copies or through their groups."""
    groups = [group or n for n, group in enumerate(images.groups)]
    return linked([_pictures(known_by(images, classes, flatten)).tolist(), groups])


def hold_out(unit: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A mask of whole units, in their order, with about `wanted` images of each class.

    Every class keeps some images outside it, and has some inside if it can.
    """
    classes_in: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for one, label in zip(unit.tolist(), labels.tolist(), strict=True):
        classes_in[one][label] += 1
    total, goal = np.bincount(labels).tolist(), wanted.tolist()
    held, chosen = [0] * len(goal), []

    def take_if_it_can_be_spared(one: int) -> None:
        if all(held[c] + n < total[c] for c, n in classes_in[one].items()):
            chosen.append(one)
            for label, count in classes_in.pop(one).items():
                held[label] += count

    for one, counts in list(classes_in.items()):
        gain = sum(abs(goal[c] - held[c]) - abs(goal[c] - held[c] - n) for c, n in counts.items())
        if gain > 0:
            take_if_it_can_be_spared(one)
    # A class that still has none gets its smallest unit, however far that is from its goal.
    for one in sorted(classes_in, key=lambda one: classes_in[one].total()):
        if any(not held[label] for label in classes_in[one]):
            take_if_it_can_be_spared(one)
    return np.isin(unit, chosen)


def unseen(images: Source, seen: Seen | None) -> Source:
    """Those of a split's images that are not, byte for byte, among the seen."""
    if not seen or not len(seen["seen"]):
        return images
    return images.subset(~np.isin(contents(images), seen["seen"].numpy()))


def without_copies_of(
    seen: Seen | None, images: Source, classes: list[str], flatten: bool
) -> Source:
    """Nor in any other form."""
    if not len(images := unseen(images, seen)) or not seen or "seen_sketches" not in seen:
        return images
    # Of images that it inherited from weights without sketches, a network has only the digests.
    sketched = seen | {"seen": seen["seen"][-len(seen["seen_sketches"]) :]}
    picture = _pictures(together([known_by(images, classes, flatten), sketched]))
    return images.subset(~np.isin(picture[: len(images)], picture[len(images) :]))


def without_copies(found: Catalog, flatten: bool, seen: Seen | None) -> Catalog:
    """Val and test lose the copies of earlier splits' images. Test also loses the `seen`."""
    splits, left_out = found.splits.copy(), found.left_out.copy()

    def leave(split: str, copies_of: Seen | None, what: str) -> None:
        fresh = without_copies_of(copies_of, splits[split], found.classes, flatten)
        if not len(fresh):
            raise DeadEnd(f"all of the {split} images are {what}: add a {split} split of new ones")
        if gone := len(splits[split]) - len(fresh):
            left_out.append(f"{gone:,} {split} images that are {what}")
        splits[split] = fresh

    earlier = [known_by(splits["train"], found.classes, flatten)]
    if "val" in splits:
        leave("val", earlier[0], "copies of training images")
        earlier.append(known_by(splits["val"], found.classes, flatten))
    others = "training or validation" if "val" in splits else "training"
    leave("test", together(earlier), f"copies of {others} images")
    leave("test", seen, "copies of what the weights were trained on")
    return replace(found, splits=splits, left_out=left_out)
