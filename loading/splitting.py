"""The splits of a new run: the data set's own, and those drawn from its training images."""

import os
import re
from dataclasses import replace

import numpy as np

from loading import catalogs, groups, image_files, leaks, parent_run, stored, tree
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from runtime import datasets
from runtime.datasets import Catalog, DataRequest, ImageList, first_of_each_class, shuffled
from utils import UserError

_TEST_PORTION = 0.2  # of the training images, where there is no split to test on


def open_splits(flags: LoadingFlags, request: DataRequest) -> tuple[Catalog, ParentRun | None]:
    """Return a run's images by split, and the earlier run whose splits it keeps to, if any."""
    parent = None if request.stored else parent_run.parent_of(flags)
    return _splits(flags, request, parent), parent


def _splits(flags: LoadingFlags, request: DataRequest, parent: ParentRun | None) -> Catalog:
    if flags.named_set and flags.groups not in (None, "none"):
        raise UserError(f"--groups {flags.groups} cannot be used: {flags.dataset} has no groups")
    if request.stored and not flags.named_set:
        return stored.resumed(request.stored, flags)
    catalog = (
        datasets.named_splits(flags, request) if flags.named_set else _drawn(flags, request, parent)
    )
    if request.stored:
        return catalog
    if not is_published(catalog, flags):
        catalog = leaks.without_duplicates(
            catalog, flags.flatten, request.pretrained and request.pretrained.seen
        )
    return parent_run.with_known_classes(catalog, request.pretrained)


def is_published(catalog: Catalog, flags: LoadingFlags) -> bool:
    """Tell whether this is a named set or ImageNet, which keep their splits and augmentation."""
    wordnet = all(re.fullmatch(r"n\d{8}", name) for name in catalog.classes)
    streamed = getattr(flags, "IMAGENET", False)
    return flags.named_set or (streamed and wordnet and "test" not in catalog.drawn)


def _drawn(flags: LoadingFlags, request: DataRequest, parent: ParentRun | None) -> Catalog:
    catalog = catalogs.read(flags)
    if parent_run.shares_classes(catalog, request.pretrained) and catalog.scale:
        catalog = catalogs.read(flags, scale=request.pretrained.spec.scale)
    if parent and (same := parent.same_splits(catalog)):
        return same
    catalog = datasets.limited(with_test(catalog, flags, parent), flags.max_images)
    if "val" in catalog.splits:
        if request.train_portion:  # shuffled, so that a race's first images are fair
            return replace(
                catalog, splits=catalog.splits | {"val": shuffled(catalog.splits["val"])}
            )
    elif request.train_portion:
        images = _in_a_stable_order(catalog.splits["train"], flags)
        held = ~first_of_each_class(images, request.train_portion, catalog.classes)
        return _holding_out(catalog, "val", images, held, flags)
    elif request.needs_val:
        images = shuffled(catalog.splits["train"])
        held = first_of_each_class(images, datasets.VAL_PORTION, catalog.classes)
        return _holding_out(catalog, "val", images, held, flags)
    return catalog


def with_test(catalog: Catalog, flags: LoadingFlags, parent: ParentRun | None = None) -> Catalog:
    """Give a data set a test split: its own, or else its val split, or else a drawn one."""
    groups.check_splits(catalog)
    splits = catalog.splits
    if "test" not in splits and "val" in splits:
        catalog = replace(catalog, splits={"train": splits["train"], "test": splits["val"]})
    elif "test" not in splits:
        images = _in_a_stable_order(splits["train"], flags)
        held = first_of_each_class(images, _TEST_PORTION, catalog.classes)
        catalog = _holding_out(catalog, "test", images, held, flags)
    return parent.keeping_splits(catalog) if parent else catalog


def _in_a_stable_order(images: ImageList, flags: LoadingFlags) -> ImageList:
    """Shuffle by a hash of each name or content, so that a new image barely moves the others."""
    if not isinstance(flags.dataset, str):  # a Dataset's images may be new at every reading
        return shuffled(images)
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _holding_out(
    catalog: Catalog, split: str, images: ImageList, held: np.ndarray, flags: LoadingFlags
) -> Catalog:
    """Hold out about as many of each class as `held` has, without dividing any cluster."""
    if is_published(catalog, flags) and split == "val":
        return catalog.holding_out(split, images, held)
    cluster = leaks.clusters(images, catalog.classes, flags.flatten)
    if (count := len(np.unique(cluster))) < len(images):
        wanted = np.bincount(images.labels[held], minlength=len(catalog.classes))
        held, grouped = leaks.hold_out(cluster, images.labels, wanted), any(images.groups)
        if not held.any():
            what = "group" if grouped else "image"
            how = (
                f"add groups, {groups.OR_NONE}"
                if grouped
                else "add images that are not near-duplicates"
            )
            raise UserError(
                f"no {what} can be held out to {'test' if split == 'test' else 'validate'}: "
                f"every class must keep one to train on, so {how}"
            )
        what = (
            f"{count:,} groups"
            if grouped
            else f"{len(images) - count:,} near-duplicates of other images"
        )
        if not catalog.drawn:  # a second draw has nothing new to say
            note = f"{what}, each kept within one split"
            catalog = replace(catalog, notes=[*catalog.notes, note])
    return catalog.holding_out(split, images, held)
