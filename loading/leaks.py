"""Links the images that a drawn split must not divide: groups, look-alikes and neighbours."""

import collections
import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import utils
from loading import image_files, naming, near_duplicates, neighbours
from runtime import devices
from runtime.datasets import Catalog, ImageList

_ROBOFLOW = re.compile(r"([^/]+_[A-Za-z]{3,4})\.rf\.[0-9A-Za-z]+\.\w+$")  # an augmented copy
# Decoded images of up to _SMALL bytes are kept for later, up to _CACHE bytes for a split.
_SMALL, _CACHE = 2**14, 2**28
_LOSSLESS = (".png", ".bmp", ".ppm", ".pgm", ".pbm", ".tif", ".tiff")
# What is measured of each image. The size is 0 unless it is a file of a lossless format.
_MEASURED = np.dtype([("sketch", "f4", 44), ("texture", "i1", 256), ("lossless_size", "i8")])
_BATCH = 256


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


def measured(images: ImageList, flatten: bool) -> np.ndarray:
    """Return a record of the kind `_MEASURED` for each image. Each is decoded only once."""
    records = images.cache.setdefault("measured", {})
    new = [n for n, name in enumerate(images.names) if name not in records]
    mine, ours = new[devices.rank() :: devices.world_size()], dict[str, bytes]()
    batches = [mine[start : start + _BATCH] for start in range(0, len(mine), _BATCH)]
    for batch in utils.Progress("looking for duplicates")(batches, len(batches)):
        rows = _measure(images, batch, flatten)
        ours |= {images.names[n]: row.tobytes() for n, row in zip(batch, rows, strict=True)}
    for part in devices.gather(ours):
        records.update(part)
    return np.frombuffer(b"".join(map(records.get, images.names)), _MEASURED)


def _measure(images: ImageList, batch: list[int], flatten: bool) -> np.ndarray:
    rows, thumbnails = np.zeros(len(batch), _MEASURED), torch.empty(len(batch), 3, 32, 32)
    for place, n in enumerate(batch):
        x, name = image_files.read(images, n, flatten, near_duplicates.detail), images.names[n]
        if isinstance(images.origin, Path) and x.nbytes <= min(_SMALL, _CACHE / len(images)):
            image_files.keep_decoded(images, name, x)
        if name.lower().endswith(_LOSSLESS):
            rows["lossless_size"][place] = x.shape[1] << 32 | x.shape[2]
        thumbnails[place] = near_duplicates.thumbnail(x)
    rows["sketch"] = near_duplicates.sketches(thumbnails)
    rows["texture"] = np.rint(127 * near_duplicates.textures(thumbnails))
    return rows


def originals(images: ImageList, classes: list[str]) -> np.ndarray:
    """Return each image's hash, but one hash for all of Roboflow's variants of an image."""
    hashes = contents(images)
    for n, name in enumerate(images.names):
        if ".rf." in name and (variant := _ROBOFLOW.search(name)):
            named = naming.key(classes[images.labels[n]]) + variant[1]
            hashes[n] = numbers([digest(named.encode(errors="replace"))])[0]
    return hashes


def with_links(catalog: Catalog, images: ImageList, flags: Any) -> tuple[Catalog, Any, Any]:
    """Link those of these images that belong together, and note that in the catalog.

    Also returns two numbers for each image: one that its group and its look-alikes share, and one
    that its whole run of neighbours shares too.
    """
    groups = [group or n for n, group in enumerate(images.groups)]
    alone = np.arange(len(images))
    alike = alone if flags.as_is else _look_alikes(images, catalog.classes, flags.flatten)
    firm = cluster = linked([groups, alike.tolist()])
    runs = [] if flags.as_is or flags.groups or any(images.groups) else _runs(images, firm, flags)
    if runs:
        cluster = linked([firm.tolist()], [(run[0], n) for run in runs for n in run])
    reasons, notes = _store_links(images, cluster, alike, runs), []
    if count := len(set(images.groups) - {""}):
        notes.append(f"{count:,} groups, each kept within one split")
    if count := len(images) - len(np.unique(alike)):
        notes.append(f"{count:,} images look like others, and are kept in the same split as those")
    if runs:
        notes.append(
            f"neighbouring images are related, so {len(runs):,} runs of them are each kept within "
            "one split (--groups overrides that)"
        )
    return (
        replace(catalog, notes=catalog.notes + notes, reasons=catalog.reasons | reasons),
        firm,
        cluster,
    )


def _look_alikes(images: ImageList, classes: list[str], flatten: bool) -> np.ndarray:
    """Return a number for each image, which its near-duplicates share, at any exposure."""
    sketches = measured(images, flatten)["sketch"]
    forms = sketches, near_duplicates.without_exposure(sketches)
    pairs = np.concatenate([near_duplicates.pairs(rows, images.labels) for rows in forms])
    return linked([contents(images).tolist(), originals(images, classes).tolist()], pairs.tolist())


def _runs(images: ImageList, cluster: np.ndarray, flags: Any) -> list[np.ndarray]:
    textures = measured(images, flags.flatten)["texture"]
    return neighbours.runs(images.names, images.labels, textures, cluster)


def _store_links(
    images: ImageList, cluster: np.ndarray, alike: np.ndarray, runs: list[np.ndarray]
) -> dict[str, str]:
    """Fill `images.links`, and return each linked image's reason. A group needs no link."""
    has_look_alike = np.bincount(alike)[alike] > 1
    is_joined = has_look_alike.copy()
    for run in runs:
        is_joined[run] = True
    is_joined = np.isin(cluster, cluster[is_joined]) & (np.bincount(cluster)[cluster] > 1)
    first, first_alike, reasons = dict[int, str](), dict[int, str](), {}
    for n in sorted(np.flatnonzero(is_joined), key=lambda n: images.names[n]):
        name = images.names[n]
        images.links[name] = first.setdefault(cluster[n], name)
        if (other := first_alike.setdefault(alike[n], name)) != name:
            reasons[name] = f"joined to {other}, which it looks like"
        elif images.links[name] != name:
            why = "its group" if images.groups[n] else "a run of related neighbours"
            reasons[name] = f"joined to {images.links[name]}, through {why}"
    return reasons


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


def hold_out(
    cluster: np.ndarray, labels: np.ndarray, wanted: np.ndarray, has_some: Collection[int] = ()
) -> np.ndarray:
    """Mark whole clusters, in their order, until each class has about `wanted` marked images.

    Every class keeps some unmarked images, and gets some marked ones if it can, unless it
    `has_some` from elsewhere.
    """
    classes_in: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for one, label in zip(cluster.tolist(), labels.tolist(), strict=True):
        classes_in[one][label] += 1
    total, goal = np.bincount(labels, minlength=len(wanted)).tolist(), wanted.tolist()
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
        if any(not (held[label] or label in has_some) for label in classes_in[one]):
            take_if_it_can_be_spared(one)
    return np.isin(cluster, chosen)
