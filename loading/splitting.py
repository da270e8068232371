"""A run's splits: those that it has stored, or else the data set's own and those that we draw."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from loading import catalogs, earlier_splits, folders, image_files, leaks, tree
from runtime import datasets, run_folder
from runtime.datasets import Catalog, Source, Use, first_of_each_class, shuffled
from runtime.flags import DataFlags
from utils import DeadEnd, UserError

_TEST_PORTION = 0.2  # of the training images, where there is no split to test on


def open_splits(flags: DataFlags, use: Use) -> Catalog:
    if flags.named_set and flags.groups:
        raise UserError(f"--groups {flags.groups} cannot be used: {flags.dataset} has no groups")
    if flags.named_set:
        found = datasets.named_splits(flags, use)
    elif use.stored:
        found = earlier_splits.resumed(use.stored, flags)
    else:
        found = _for_a_new_run(flags, use)
    return found if use.seen is None else _without_seen(found, use.seen)


def _for_a_new_run(flags: DataFlags, use: Use) -> Catalog:
    earlier = None
    if folder := getattr(flags, "splits_of", None):
        if not Path(folder).exists():
            raise UserError(f"--splits_of {folder} does not exist")
        earlier = earlier_splits.Earlier(run_folder.open_run(Path(folder)), flags)
        if earlier.same_data and earlier.same_settings():
            return replace(earlier.same_data, shape=None)
    found = datasets.limited(with_test(flags, earlier), flags.max_images)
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


def with_test(flags: DataFlags, earlier: earlier_splits.Earlier | None = None) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    found = catalogs.read(flags)
    splits = found.splits
    if flags.groups and not any(splits["train"].groups):
        why = "the data has no such subfolders, column or array"
        raise UserError(f"--groups {flags.groups} cannot be used: {why}")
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
    unit, notes = leaks.units(images), [] if flags.groups else _suggest_groups(found, images)
    if (count := len(np.unique(unit))) < len(images):
        wanted = np.bincount(images.labels[held], minlength=len(found.classes))
        if (whole := leaks.hold_out(unit, images.labels, wanted)).any():
            held, copies = whole, f"{len(images) - count:,} copies of other images"
            what = f"{count:,} groups" if flags.groups else copies
            notes.append(f"{what}, each kept on one side of the splits")
        elif flags.groups:
            raise UserError(
                f"with --groups {flags.groups}, no group can be held out to "
                f"{'test' if split == 'test' else 'validate'}: "
                "every class must keep one to train on, so add groups"
            )
    if not found.drawn:  # a second draw has nothing new to say
        found = replace(found, notes=found.notes + notes)
    return found.holding_out(split, images, held)


def _suggest_groups(found: Catalog, images: Source) -> list[str]:
    pairs = zip(map(os.path.dirname, image_files.paths(images)), images.labels, strict=False)
    named = {(folders.subfolder(f"{at}{os.sep}_", found.classes[n]), n) for at, n in set(pairs)}
    if len(named) <= len({label for _, label in named}):
        return []
    return [
        f"warning: the classes have subfolders, such as {max(named)[0]}/, which the splits "
        "cut across; if each is one patient, speaker or scene, use --groups subfolder"
    ]


def _without_seen(found: Catalog, seen: Tensor) -> Catalog:
    """A fine-tuned network is not tested on what it was trained on before."""
    test = found.splits["test"]
    if not len(fresh := leaks.unseen(test, seen)):
        raise DeadEnd(
            "the weights were trained on all of the test images: add a test split of new ones"
        )
    if len(fresh) == len(test):
        return found
    gone = f"{len(test) - len(fresh):,} test images that the weights were trained on"
    return replace(found, splits=found.splits | {"test": fresh}, left_out=[*found.left_out, gone])


def seen_in_training(found: Catalog, use: Use, remember: bool) -> Tensor:
    """`Data.seen`. It takes reading every file, so its own images count only to `remember`."""
    seen = [np.array(found.repeats, np.int64)] + ([] if use.seen is None else [use.seen.numpy()])
    if remember:
        ours = [x for k, x in found.splits.items() if k == "train" or k == "val" in found.drawn]
        trained = np.concatenate([leaks.contents(images) for images in ours])
        # A test image that has a copy among the others stays a test image.
        seen.append(np.setdiff1d(trained, leaks.contents(found.splits["test"])))
    return torch.from_numpy(np.unique(np.concatenate(seen)))
