"""What a network remembers of its images, and the removal of those from the images that test it.

The memory is a dict of tensors in the checkpoint, and passes through any number of fine-tunings:

    seen                a hash of each image that it was trained on
    seen_originals      the same, but one hash for all of Roboflow's variants of an image
    seen_sketches       each image's sketch: see near_duplicates.py
    seen_sizes          each image's size if its file is lossless, or else 0
    seen_classes        a hash of each image's class
    seen_groups         a hash of each group that it was trained on
    seen_tests, seen_test_groups      hashes of the images and the groups that it was tested on
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from loading import leaks, naming, near_duplicates
from runtime.datasets import Catalog, ImageList
from utils import DeadEnd

Seen = dict[str, Tensor]
_OF_EACH_SKETCH = "seen_originals", "seen_sketches", "seen_sizes", "seen_classes"
# Saving an image again or resizing it moves its sketch by less than this: three grey levels.
_RESAVED = 3 / 255


def of_training(images: ImageList, classes: list[str], flatten: bool) -> Seen:
    keys = [naming.key(name).encode(errors="replace") for name in classes]
    measured = leaks.measured(images, flatten)
    memory = {
        "seen": leaks.contents(images),
        "seen_originals": leaks.originals(images, classes),
        "seen_sketches": measured["sketch"].copy(),
        "seen_sizes": measured["lossless_size"].copy(),
        "seen_classes": np.array(list(map(zlib.crc32, keys)))[images.labels],
        "seen_groups": np.unique(hashes(filter(None, images.groups))),
    }
    return {name: torch.from_numpy(x) for name, x in memory.items()}


def of_test(images: ImageList) -> Seen:
    groups = np.unique(hashes(filter(None, images.groups)))
    tests = torch.from_numpy(leaks.contents(images))
    return {"seen_tests": tests, "seen_test_groups": torch.from_numpy(groups)}


def hashes(groups: Iterable[str]) -> np.ndarray:
    keys = (naming.key(group.lower()).encode(errors="replace") for group in groups)
    return leaks.numbers(list(map(leaks.digest, keys)))


def together(parts: Sequence[Seen]) -> Seen:
    names = sorted({name for part in parts for name in part})
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def among(numbers: np.ndarray, seen: Seen | None, name: str) -> np.ndarray:
    return np.isin(numbers, seen[name].numpy() if seen and name in seen else [])


def in_groups(images: ImageList, seen: Seen | None, name: str = "seen_groups") -> np.ndarray:
    distinct, which = np.unique(images.groups, return_inverse=True)
    return among(hashes(distinct), seen, name)[which]


def duplicates(
    images: ImageList, classes: list[str], seen: Seen, flatten: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the true duplicates of the `seen` images, and the images that only look like some.

    A true duplicate has the same content, or is the one look-alike of an image and differs from
    it no more than a resaved file does. Where several look alike, as parts in a jig do, or where
    two lossless files of one size differ, they are separate photographs.
    """
    is_duplicate = among(leaks.contents(images), seen, "seen")
    if "seen_sketches" not in seen:
        return is_duplicate, np.zeros(len(images), bool)
    ours, count = of_training(images, classes, flatten), len(images)
    is_duplicate |= among(ours["seen_originals"].numpy(), seen, "seen_originals")
    sketches, sizes, labels = (
        torch.cat([ours[name], seen[name]]).numpy() for name in _OF_EACH_SKETCH[1:]
    )
    look = leaks.linked([range(len(labels))], near_duplicates.pairs(sketches, labels).tolist())
    looks_alike = np.isin(look[:count], look[count:])
    theirs: dict[int, dict[bytes, int]] = {one: {} for one in look[:count][looks_alike].tolist()}
    for n in (count + np.flatnonzero(np.isin(look[count:], list(theirs)))).tolist():
        theirs[look[n]][sketches[n].tobytes()] = n
    for n in np.flatnonzero(looks_alike).tolist():
        other, *more = theirs[look[n]].values()
        is_close = np.linalg.norm(sketches[n] - sketches[other]) < _RESAVED
        is_resaved = is_close and not more and not 0 < sizes[n] == sizes[other]
        is_duplicate[n] |= is_resaved or sketches[n].tobytes() in theirs[look[n]]
    return is_duplicate, looks_alike & ~is_duplicate


def unseen(images: ImageList, seen: Seen | None) -> ImageList:
    """Return the images that are not, byte for byte, among the `seen`."""
    if not seen or not len(seen["seen"]):
        return images
    return images.subset(~among(leaks.contents(images), seen, "seen"))


def without(catalog: Catalog, split: str, gone: np.ndarray, what: str, advice: str = "") -> Catalog:
    """Leave some images of a split out, and say why. `what` completes "images that are"."""
    images = catalog.splits[split]
    if not gone.any():
        return catalog
    if gone.all():
        raise DeadEnd(f"all of the {split} images are {what}: add new ones to test on{advice}")
    return replace(
        catalog,
        splits=catalog.splits | {split: images.subset(~gone)},
        left_out=[*catalog.left_out, f"{gone.sum():,} {split} images that are {what}"],
        reasons=catalog.reasons | dict.fromkeys(images.names[gone], f"left out of {split}: {what}"),
    )


def without_duplicates(
    catalog: Catalog, split: str, seen: Seen, of_what: str, flatten: bool
) -> Catalog:
    images = catalog.splits[split]
    is_duplicate, looks_alike = duplicates(images, catalog.classes, seen, flatten)
    if count := looks_alike.sum():
        note = (
            f"{count:,} {split} images look like {of_what}, but may be other photographs, and stay"
        )
        reasons = dict.fromkeys(images.names[looks_alike], f"it stays, but looks like {of_what}")
        catalog = replace(catalog, notes=[*catalog.notes, note], reasons=catalog.reasons | reasons)
    advice = ", or use --as_is if they are separate photographs"
    return without(catalog, split, is_duplicate, f"duplicates of {of_what}", advice)


def without_leaks(catalog: Catalog, flatten: bool) -> Catalog:
    """Remove the duplicates of earlier splits from a user's own val and test."""
    for split, earlier in ("val", ["train"]), ("test", ["train", "val"]):
        if split in catalog.splits and split not in catalog.drawn:
            parts = [catalog.splits[name] for name in earlier if name in catalog.splits]
            seen = together([of_training(part, catalog.classes, flatten) for part in parts])
            of_what = "training images" if len(parts) == 1 else "training or validation images"
            catalog = without_duplicates(catalog, split, seen, of_what, flatten)
    return catalog


def without_trained(catalog: Catalog, seen: Seen | None, flatten: bool, as_is: bool) -> Catalog:
    """Remove from the test split what a network was trained on: its images, and its groups."""
    if not seen or not len(seen["seen"]):
        return catalog
    if as_is:  # equal bytes are no guess
        seen = {name: x for name, x in seen.items() if name not in _OF_EACH_SKETCH}
    catalog = without_duplicates(catalog, "test", seen, "what the network was trained on", flatten)
    of_known_groups = in_groups(catalog.splits["test"], seen)
    examples = ", ".join(sorted(set(catalog.splits["test"].groups[of_known_groups]))[:3])
    what = f"of groups that the network was trained on, such as {examples}"
    return without(catalog, "test", of_known_groups, what, ", or use --groups none to test on them")
