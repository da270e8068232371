"""Keeps near-duplicates, and the images of one group, from being in two splits."""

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
from loading import image_files, naming, near_duplicates
from runtime import devices
from runtime.datasets import Catalog, ImageList
from utils import DeadEnd

_ROBOFLOW = re.compile(r"([^/]+_[A-Za-z]{3,4})\.rf\.[0-9A-Za-z]+\.\w+$")  # an augmented copy
# Decoded images of up to _SMALL bytes are kept for later, up to _CACHE bytes for a split.
_SMALL, _CACHE = 2**14, 2**28
Seen = dict[str, Tensor]  # what `signatures` gives, under the names that a checkpoint has for it


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def numbers(digests: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(digests)), ">i8").astype(np.int64)


def contents(images: ImageList) -> np.ndarray:
    """Return a hash of each image's content, by which it is recognised wherever it has moved."""
    for n, name in enumerate(images.names):
        if name in images.digests:
            continue
        if isinstance(images.origin, Path):
            images.digests[name] = digest(Path(images.item(n)).read_bytes())
        else:
            images.digests[name] = digest(image_files.read(images, n, False).numpy().tobytes())
    return numbers([images.digests[name] for name in images.names])


def _sketches(images: ImageList, flatten: bool) -> np.ndarray:
    def thumbnail(n: int) -> Tensor:
        x = image_files.read(images, n, flatten, near_duplicates.detail)
        if isinstance(images.origin, Path) and x.nbytes <= min(_SMALL, _CACHE / len(images)):
            images.cache[images.names[n], "pixels"] = x  # so that it is not decoded twice
        return near_duplicates.thumbnail(x)

    keys = [(name, "sketch") for name in images.names]
    new = [n for n, key in enumerate(keys) if key not in images.cache]
    mine, rows = new[devices.rank() :: devices.world_size()], {}
    batches = [mine[start : start + 256] for start in range(0, len(mine), 256)]
    for batch in utils.Progress("looking for near-duplicates")(batches, len(batches)):
        sketches = near_duplicates.sketches(torch.stack(list(map(thumbnail, batch))))
        rows.update({keys[n]: row for n, row in zip(batch, sketches, strict=True)})
    for part in devices.gather(rows):
        images.cache.update(part)
    return np.stack([images.cache[key] for key in keys])


def signatures(images: ImageList, classes: list[str], flatten: bool) -> Seen:
    """Return each image's hash, that of its Roboflow original, its sketch and its class."""
    keys = [naming.key(name).encode(errors="replace") for name in classes]
    digests = contents(images)
    originals = digests.copy()
    for n, name in enumerate(images.names):
        if variant := _ROBOFLOW.search(name):
            named = keys[images.labels[n]] + variant[1].encode(errors="replace")
            originals[n] = numbers([digest(named)])[0]
    signature = {
        "seen": digests,
        "seen_originals": originals,
        "seen_sketches": _sketches(images, flatten),
        "seen_classes": np.array(list(map(zlib.crc32, keys)))[images.labels],
    }
    return {name: torch.from_numpy(x) for name, x in signature.items()}


def together(parts: Sequence[Seen]) -> Seen:
    names = sorted({name for part in parts for name in part})
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def linked(keys: Iterable[Sequence[Any]], pairs: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Number the connected components of items that equal keys, or `pairs`, link together."""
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


def _duplicate_sets(signature: Seen) -> np.ndarray:
    """Return a number for each image, which its near-duplicates share."""
    pairs = near_duplicates.pairs(
        signature["seen_sketches"].numpy(), signature["seen_classes"].numpy()
    )
    return linked(
        [signature["seen_originals"].tolist(), signature["seen"].tolist()], pairs.tolist()
    )


def clusters(images: ImageList, classes: list[str], flatten: bool) -> np.ndarray:
    """Return a number for each image, which its near-duplicates and its group share."""
    groups = [group or n for n, group in enumerate(images.groups)]
    return linked([_duplicate_sets(signatures(images, classes, flatten)).tolist(), groups])


def hold_out(cluster: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Mark whole clusters, in their order, until each class has about `wanted` marked images.

    Every class keeps some unmarked images, and gets some marked ones if it can.
    """
    classes_in: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for one, label in zip(cluster.tolist(), labels.tolist(), strict=True):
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
    return np.isin(cluster, chosen)


def unseen(images: ImageList, seen: Seen | None) -> ImageList:
    """Return the images that are not, byte for byte, among the `seen`."""
    if not seen or not len(seen["seen"]):
        return images
    return images.subset(~np.isin(contents(images), seen["seen"].numpy()))


def without_duplicates_of(
    seen: Seen | None, images: ImageList, classes: list[str], flatten: bool
) -> ImageList:
    """Return the images that are neither among the `seen` nor near-duplicates of them."""
    if not len(images := unseen(images, seen)) or not seen or "seen_sketches" not in seen:
        return images
    # Of images that it inherited from weights without sketches, a network has only the digests.
    sketched = seen | {"seen": seen["seen"][-len(seen["seen_sketches"]) :]}
    duplicate_set = _duplicate_sets(together([signatures(images, classes, flatten), sketched]))
    return images.subset(~np.isin(duplicate_set[: len(images)], duplicate_set[len(images) :]))


def without_duplicates(catalog: Catalog, flatten: bool, seen: Seen | None) -> Catalog:
    """Remove from val and test the near-duplicates of earlier splits, and from test the `seen`."""
    splits, left_out = catalog.splits.copy(), catalog.left_out.copy()

    def leave(split: str, originals: Seen | None, what: str) -> None:
        fresh = without_duplicates_of(originals, splits[split], catalog.classes, flatten)
        if not len(fresh):
            raise DeadEnd(f"all of the {split} images are {what}: add a {split} split of new ones")
        if gone := len(splits[split]) - len(fresh):
            left_out.append(f"{gone:,} {split} images that are {what}")
        splits[split] = fresh

    earlier = [signatures(splits["train"], catalog.classes, flatten)]
    if "val" in splits:
        leave("val", earlier[0], "near-duplicates of training images")
        earlier.append(signatures(splits["val"], catalog.classes, flatten))
    others = "training or validation" if "val" in splits else "training"
    leave("test", together(earlier), f"near-duplicates of {others} images")
    leave("test", seen, "near-duplicates of what the weights were trained on")
    return replace(catalog, splits=splits, left_out=left_out)
