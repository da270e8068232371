"""The splits of a new run: the data set's own, and those that we draw."""

import os
import re
from dataclasses import replace

import numpy as np

from loading import catalogs, groups, image_files, inheritance, leaks, stored, tree
from loading.inheritance import Earlier
from runtime import datasets
from runtime.datasets import Catalog, Source, Use, first_of_each_class, shuffled
from runtime.flags import DataFlags
from utils import UserError

_TEST_PORTION = 0.2  # of the training images, where there is no split to test on


def open_splits(flags: DataFlags, use: Use, earlier: Earlier | None = None) -> Catalog:
    if flags.named_set and flags.groups not in (None, "none"):
        raise UserError(f"--groups {flags.groups} cannot be used: {flags.dataset} has no groups")
    if use.stored and not flags.named_set:
        return stored.resumed(use.stored, flags)
    found = datasets.named_splits(flags, use) if flags.named_set else _drawn(flags, use, earlier)
    if use.stored:
        return found
    if not is_published(found, flags):
        found = leaks.without_copies(found, flags.flatten, use.weights and use.weights.seen)
    return inheritance.with_known_classes(found, use.weights)


def is_published(found: Catalog, flags: DataFlags) -> bool:
    """A set that goes by a name, or ImageNet: it keeps its splits and the papers' augmentation."""
    wordnet = all(re.fullmatch(r"n\d{8}", name) for name in found.classes)
    streamed = getattr(flags, "IMAGENET", False)
    return flags.named_set or (streamed and wordnet and "test" not in found.drawn)


def _drawn(flags: DataFlags, use: Use, earlier: Earlier | None) -> Catalog:
    found = catalogs.read(flags)
    if inheritance.shares_classes(found, use.weights) and found.scale:
        found = catalogs.read(flags, scale=use.weights.spec.scale)
    if earlier and (same := earlier.as_it_was(found)):
        return same
    found = datasets.limited(with_test(found, flags, earlier), flags.max_images)
    if "val" in found.splits:
        if use.train_portion:  # shuffled, so that a race's first images are fair
            return replace(found, splits=found.splits | {"val": shuffled(found.splits["val"])})
    elif use.train_portion:
        images = _in_a_stable_order(found.splits["train"], flags)
        held = ~first_of_each_class(images, use.train_portion, found.classes)
        return _holding_out(found, "val", images, held, flags)
    elif use.needs_val:
        images = shuffled(found.splits["train"])
        held = first_of_each_class(images, datasets.VAL_PORTION, found.classes)
        return _holding_out(found, "val", images, held, flags)
    return found


def with_test(found: Catalog, flags: DataFlags, earlier: Earlier | None = None) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    groups.check_sides(found)
    splits = found.splits
    if "test" not in splits and "val" in splits:
        found = replace(found, splits={"train": splits["train"], "test": splits["val"]})
    elif "test" not in splits:
        images = _in_a_stable_order(splits["train"], flags)
        held = first_of_each_class(images, _TEST_PORTION, found.classes)
        found = _holding_out(found, "test", images, held, flags)
    return earlier.keeping_sides(found) if earlier else found


def _in_a_stable_order(images: Source, flags: DataFlags) -> Source:
    """By each file's name, or each array's content, so that a new image barely moves the others."""
    if not isinstance(flags.dataset, str):  # a Dataset's images may be new at every reading
        return shuffled(images)
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _holding_out(
    found: Catalog, split: str, images: Source, held: np.ndarray, flags: DataFlags
) -> Catalog:
    """About as many of each class as `held` has, but with copies and groups kept whole."""
    if is_published(found, flags) and split == "val":
        return found.holding_out(split, images, held)
    unit = leaks.units(images, found.classes, flags.flatten)
    if (count := len(np.unique(unit))) < len(images):
        wanted = np.bincount(images.labels[held], minlength=len(found.classes))
        held, grouped = leaks.hold_out(unit, images.labels, wanted), any(images.groups)
        if not held.any():
            what = "group" if grouped else "picture"
            how = f"add groups, {groups.OR_NONE}" if grouped else "add images that are no copies"
            raise UserError(
                f"no {what} can be held out to {'test' if split == 'test' else 'validate'}: "
                f"every class must keep one to train on, so {how}"
            )
        what = f"{count:,} groups" if grouped else f"{len(images) - count:,} copies of other images"
        if not found.drawn:  # a second draw has nothing new to say
            note = f"{what}, each kept on one side of the splits"
            found = replace(found, notes=[*found.notes, note])
    return found.holding_out(split, images, held)
