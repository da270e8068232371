"""The splits of a new run: the data set's own, and those drawn from its training images."""

import os
import re
from dataclasses import replace

import numpy as np

from loading import catalogs, groups, image_files, leaks, parent_run, seen, stored, tree
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from loading.seen import Seen
from runtime import datasets
from runtime.datasets import Catalog, DataRequest, ImageList, first_of_each_class, shuffled
from utils import UserError

_TEST_PORTION = 0.2  # of the training images, where there is no split to test on


def open_splits(flags: LoadingFlags, request: DataRequest) -> tuple[Catalog, ParentRun | None]:
    """Return a run's images by split, and the earlier run whose splits it keeps to, if any."""
    parent = None if request.stored else parent_run.parent_of(flags)
    return _splits(flags, request, parent), parent


def _splits(flags: LoadingFlags, request: DataRequest, parent: ParentRun | None) -> Catalog:
    if flags.named_set:
        flags.refuse_for_named_sets()
    if request.stored and not flags.named_set:
        return stored.resumed(request.stored, flags)
    if flags.named_set:
        catalog = datasets.named_splits(flags, request)
    else:
        catalog = _drawn(flags, request, parent)
    if request.stored:
        return catalog
    if is_published(catalog, flags):
        _refuse_to_train_on_all(flags)
    elif "test" in catalog.splits:
        catalog = catalog if flags.as_is else seen.without_leaks(catalog, flags.flatten)
        memory = _memory_of(request, catalog)
        catalog = seen.without_trained(catalog, memory, flags.flatten, flags.as_is)
    return parent_run.with_known_classes(catalog, request.pretrained)


def _refuse_to_train_on_all(flags: LoadingFlags) -> None:
    if getattr(flags, "train_on_all", False):
        raise UserError(
            "--train_on_all is for your own images: this set keeps its published splits"
        )


def _memory_of(request: DataRequest, catalog: Catalog) -> Seen | None:
    """Return what the weights have seen. Another task's patient 3 is not this task's patient 3."""
    memory = request.pretrained and request.pretrained.seen
    if not memory or parent_run.shares_classes(catalog, request.pretrained):
        return memory
    return {name: x for name, x in memory.items() if name != "seen_groups"}


def is_published(catalog: Catalog, flags: LoadingFlags) -> bool:
    """Tell whether this is a named set or ImageNet, which keep their splits and augmentation."""
    wordnet = all(re.fullmatch(r"n\d{8}", name) for name in catalog.classes)
    streamed = getattr(flags, "IMAGENET", False)
    return flags.named_set or (streamed and wordnet and "test" not in catalog.drawn)


def _drawn(flags: LoadingFlags, request: DataRequest, parent: ParentRun | None) -> Catalog:
    catalog = catalogs.read(flags, network=request.pretrained)
    if parent_run.shares_classes(catalog, request.pretrained) and catalog.scale:
        scale = request.pretrained.spec.scale
        catalog = catalogs.read(flags, scale=scale, network=request.pretrained)
    if getattr(flags, "train_on_all", False):
        everything = ImageList.joined(list(catalog.splits.values()))
        return limited(replace(catalog, splits={"train": everything}), flags.max_images)
    if parent and (same := parent.same_splits(catalog)):
        return same
    catalog = limited(with_test(catalog, flags, parent, request), flags.max_images)
    if "val" in catalog.splits:
        if request.train_portion:  # shuffled, so that a race's first images are fair
            val = shuffled(catalog.splits["val"])
            return replace(catalog, splits=catalog.splits | {"val": val})
    elif request.train_portion:
        images = _in_a_stable_order(catalog.splits["train"], flags)
        held = ~first_of_each_class(images, request.train_portion, catalog.classes)
        return _with_val(catalog, images, held, flags)
    elif request.needs_val:
        images = shuffled(catalog.splits["train"])
        held = first_of_each_class(images, datasets.VAL_PORTION, catalog.classes)
        return _with_val(catalog, images, held, flags)
    return catalog


def limited(catalog: Catalog, most: int | None) -> Catalog:
    """Apply --max_images, and note that reason for each image that it leaves out."""
    if not most:
        return catalog
    fewer, reasons = datasets.limited(catalog, most), catalog.reasons.copy()
    for split, images in catalog.splits.items():
        beyond = set(images.names).difference(fewer.splits[split].names)
        reasons |= dict.fromkeys(beyond, "left out: --max_images")
    return replace(fewer, reasons=reasons)


def with_test(
    catalog: Catalog, flags: LoadingFlags, parent: ParentRun | None, request: DataRequest
) -> Catalog:
    """Give a data set a test split: its own, or else its val split, or else a drawn one."""
    groups.check_splits(catalog)
    splits = catalog.splits
    if "test" not in splits and "val" not in splits:
        return _with_drawn_test(catalog, flags, parent, request)
    if "test" not in splits:
        catalog = replace(catalog, splits={"train": splits["train"], "test": splits["val"]})
    return parent.keeping_splits(catalog) if parent else catalog


def _in_a_stable_order(images: ImageList, flags: LoadingFlags) -> ImageList:
    """Shuffle by a hash of each name or content, so that a new image barely moves the others."""
    if not isinstance(flags.dataset, str):  # a Dataset's images may be new at every reading
        return shuffled(images)
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _with_drawn_test(
    catalog: Catalog, flags: LoadingFlags, parent: ParentRun | None, request: DataRequest
) -> Catalog:
    """Earlier test images stay test images, and a fifth of the new images joins them."""
    images = _in_a_stable_order(catalog.splits["train"], flags)
    catalog, firm, cluster = leaks.with_links(catalog, images, flags)
    trained, tested = _history(images, catalog, flags, parent, request)

    def spread(marked: np.ndarray, over: np.ndarray) -> np.ndarray:
        return np.isin(over, over[marked])

    # A group or a set of near-duplicates moves as one, and a run of neighbours decides only for
    # its new images. Where an image is linked to both splits, train wins.
    trained = spread(trained, firm)
    tested = spread(tested, firm) & ~trained
    trained |= spread(trained, cluster) & ~tested
    tested |= spread(tested, cluster) & ~trained
    if len(set(images.labels[~tested])) < len(catalog.classes):
        tested[:] = False  # this data is an earlier run's test split, and is now to be trained on
    held = _with_a_share_of_the_new(images, cluster, trained, tested, catalog.classes)
    if not held.any() and trained.any():
        if (memory := _memory_of(request, catalog)) and _is_all_seen(images, trained, memory):
            raise UserError(
                "the network was trained on all of the images and groups that could be held out "
                f"to test: add new ones, {groups.OR_NONE}"
            )
        nothing = np.zeros(len(images), bool)  # it is only a part of an earlier run's images
        held = _with_a_share_of_the_new(images, cluster, nothing, nothing, catalog.classes)
    return _holding_out(catalog, "test", images, held)


def _is_all_seen(images: ImageList, trained: np.ndarray, memory: Seen) -> bool:
    is_seen = seen.among(leaks.contents(images), memory, "seen") | seen.in_groups(images, memory)
    return bool(is_seen[trained].any())


def _history(
    images: ImageList,
    catalog: Catalog,
    flags: LoadingFlags,
    parent: ParentRun | None,
    request: DataRequest,
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the images that an earlier run trained on, and those that one tested on."""
    trained, tested = np.zeros((2, len(images)), bool)
    if parent and parent.splits:
        trained |= parent.were_in(images, ["train", "val"])
        tested |= parent.were_in(images, ["test"])
    if memory := request.pretrained and request.pretrained.seen:
        trained |= seen.duplicates(images, catalog.classes, memory, flags.flatten)[0]
        trained |= seen.in_groups(images, memory)
        tested |= seen.among(leaks.contents(images), memory, "seen_tests")
        tested |= seen.in_groups(images, memory, "seen_test_groups")
    return trained, tested


def _with_a_share_of_the_new(
    images: ImageList,
    cluster: np.ndarray,
    trained: np.ndarray,
    tested: np.ndarray,
    classes: list[str],
) -> np.ndarray:
    """Mark the test images: those that were `tested`, and some of those that have no past."""
    if (is_new := ~trained & ~tested).all():
        return _as_whole_clusters(
            first_of_each_class(images, _TEST_PORTION, classes), images, cluster
        )
    labels, held = images.labels[is_new], tested.copy()
    wanted = np.rint(_TEST_PORTION * np.bincount(labels, minlength=len(classes)))
    has_some = set(images.labels[tested].tolist())
    held[is_new] = leaks.hold_out(cluster[is_new], labels, wanted, has_some)
    return held


def _as_whole_clusters(held: np.ndarray, images: ImageList, cluster: np.ndarray) -> np.ndarray:
    """Mark about as many of each class as `held` does, without dividing any cluster."""
    if len(np.unique(cluster)) == len(images):
        return held
    wanted = np.bincount(images.labels[held], minlength=images.labels.max() + 1)
    return leaks.hold_out(cluster, images.labels, wanted)


def _with_val(
    catalog: Catalog, images: ImageList, held: np.ndarray, flags: LoadingFlags
) -> Catalog:
    if is_published(catalog, flags):
        return catalog.holding_out("val", images, held)
    if "test" not in catalog.drawn:
        catalog, *_ = leaks.with_links(catalog, images, flags)
    units = [unit or n for n, unit in enumerate(images.units())]
    return _holding_out(
        catalog, "val", images, _as_whole_clusters(held, images, leaks.linked([units]))
    )


def _holding_out(catalog: Catalog, split: str, images: ImageList, held: np.ndarray) -> Catalog:
    verb = "test" if split == "test" else "validate"
    if not held.any():
        what, how = (
            "image",
            "add images that do not look alike, or use --as_is if they are separate",
        )
        if any(images.groups):
            what, how = "group", f"add groups, {groups.OR_NONE}"
        raise UserError(
            f"no {what} can be held out to {verb}: every class must keep one to train on, so {how}"
        )
    if names := sorted(set(images.groups[held]) - {""}):
        more = f" and {len(names) - 10:,} more" if names[10:] else ""
        note = f"groups held out to {verb}: {', '.join(names[:10])}{more}"
        catalog = replace(catalog, notes=[*catalog.notes, note])
    return catalog.holding_out(split, images, held)
