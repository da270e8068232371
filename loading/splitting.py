"""Opening a data set, and drawing the splits that it lacks."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import image_files
import named_sets
import parallel
from flags import IN_MEMORY, NAMED_SETS, DataFlags
from formats import Reading, arrays, folders
from image_files import Catalog, Source
from legacy import readers
from loading import leaks
from runtime import UserError, machine

_TEST_PORTION, _VAL_PORTION = 0.2, 0.1  # of the training images, where such a split is missing


def _balanced_order(
    labels: np.ndarray, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A shuffle of the images, unless one is given, and each one's turn within its class.

    Its seed is fixed, not --seed, so that every run on a data set has the same splits.
    """
    order = np.random.default_rng(0).permutation(len(labels)) if order is None else order
    by_class = np.argsort(labels[order], kind="stable")
    ordered = labels[order][by_class]
    turn = np.empty(len(labels), int)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return order, turn


def _divide(
    flags: DataFlags,
    found: Catalog,
    portion: float,
    why: str,
    stable: bool = True,
    trains: bool = False,
) -> tuple[Source, Source]:
    """`portion` of each class of the training images, and the rest; neither lacks a class.

    If `stable`, the images' own names order them, so that a new one barely moves the others.
    If it `trains`, the portion is the side that is trained on.
    """
    source = found.splits["train"]
    counts = np.bincount(source.labels, minlength=len(found.classes))
    if counts.min() < 2:
        more = " or raise --max_images" if flags.max_images and why != "test" else ""
        raise UserError(
            f"class {found.classes[counts.argmin()]!r} is too small to split: it has "
            f"{counts.min()} training image left, and one more must {why}; add images{more}"
        )
    # A named set never grows, and a Dataset's images may be new at every reading.
    on_disk = isinstance(flags.dataset, str) and flags.dataset not in NAMED_SETS
    by_name = stable and on_disk and flags.legacy == "none"
    order = np.argsort(source.names(), kind="stable") if by_name else None
    order, turn = _balanced_order(source.labels, order)
    wanted = np.clip(np.rint(counts * portion), 1, counts - 1)
    first = turn < wanted[source.labels[order]]
    if not flags.old_rules and (on_disk or not isinstance(flags.dataset, str)):
        held = _whole_units(
            flags, found, source.subset(order), counts - wanted if trains else wanted, why
        )
        first = first if held is None else held ^ trains
    found.ours.add("test" if why == "test" else "val")
    return source.subset(order[first]), source.subset(order[~first])


def _whole_units(
    flags: DataFlags, found: Catalog, source: Source, wanted: np.ndarray, why: str
) -> Any:
    """Which images to hold out so that copies and groups stay whole, or None if there are none."""
    keys = [source.contents()]
    if source.groups is not None:
        groups = source.groups[source.indices]
        keys.append(np.where(groups < 0, -1 - source.indices, groups))
    elif not found.ours:
        _suggest_groups(found, source)
    unit = leaks.units(*keys)
    if (count := len(np.unique(unit))) == len(source):
        return None
    held = leaks.hold_out(unit, source.labels, wanted)
    if not held.any() and flags.groups:
        raise UserError(
            f"with --groups {flags.groups}, no group can be held out to {why}: "
            "every class must keep one to train on, so add groups"
        )
    if not found.ours and held.any():
        kept = (
            f"{count:,} groups"
            if flags.groups
            else f"{len(source) - count:,} copies of other images"
        )
        found.notes.append(f"{kept}, each kept on one side of the splits")
    return held if held.any() else None


def _suggest_groups(found: Catalog, source: Source) -> None:
    labels = [found.classes[n] for n in source.labels]
    pairs = {
        (os.path.dirname(path), label) for path, label in zip(source.paths(), labels, strict=False)
    }
    named = {(folders.subfolder(f"{at}{os.sep}_", label), label) for at, label in pairs}
    if len(named) > len({label for _, label in named}):
        found.notes.append(
            f"warning: the classes have subfolders, such as {max(named)[0]}/, which the splits "
            "cut across; if each is one patient, speaker or scene, use --groups subfolder"
        )


def open_catalog(
    flags: DataFlags, device: torch.device, to_test: bool = False, scale: str | None = None
) -> Catalog:
    """The data set as it comes or, `to_test`, just the images for that. `scale` is a network's."""
    if not isinstance(flags.dataset, str):
        return image_files.from_dataset(flags.dataset, to_test, flags.old_rules)
    if flags.dataset == IN_MEMORY:
        raise UserError("that run's images were a Dataset object: pass it again, from Python")
    if flags.dataset in NAMED_SETS:
        with parallel.main_first():
            return named_sets.open_named(flags.dataset, Path(flags.data))
    if not (path := Path(flags.dataset)).exists():
        moved = "; if it has moved, name its new place" if getattr(flags, "resume", None) else ""
        raise UserError(
            f"--dataset {path} does not exist and is none of {', '.join(NAMED_SETS)}{moved}"
        )
    if flags.legacy == "all":
        return image_files.catalog_of(path, readers.read(path), to_test)
    read = folders.read if path.is_dir() else arrays.from_npz
    found = read(
        path, machine.memory_for_images(device), scale, Reading(flags.groups, flags.old_rules)
    )
    return image_files.catalog_of(path, found, to_test)


def limit(found: Catalog, most: int | None) -> None:
    if most and most < len(found.classes):
        raise UserError(f"--max_images {most} is fewer than the {len(found.classes)} classes")
    for name, source in found.splits.items() if most else []:
        order, turn = _balanced_order(source.labels)
        found.splits[name] = source.subset(order[np.argsort(turn, kind="stable")[:most]])


def open_splits(flags: DataFlags, device: torch.device) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    found = open_catalog(flags, device)
    splits, groups = found.splits, found.splits["train"].groups
    if flags.groups and (groups is None or groups.max() < 0 or flags.old_rules):
        why = (
            "a run of an earlier release keeps its splits"
            if flags.old_rules
            else "the data has no such subfolders, column or array"
        )
        raise UserError(f"--groups {flags.groups} cannot be used: {why}")
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    elif "test" not in splits:
        splits["test"], splits["train"] = _divide(flags, found, _TEST_PORTION, "test")
        found.drawn = True
    limit(found, flags.max_images)
    return found


def for_search(flags: DataFlags, found: Catalog, train_portion: float) -> None:
    """Gives a search its val split. That is shuffled, so that a race's first images are fair."""
    splits = found.splits
    if "val" in splits:
        splits["val"] = splits["val"].subset(_balanced_order(splits["val"].labels)[0])
    else:
        splits["train"], splits["val"] = _divide(
            flags, found, train_portion, "validate", trains=True
        )


def for_training(flags: DataFlags, found: Catalog, remember: bool = False) -> Tensor:
    """Gives --keep best a val split if it needs one, and returns `Data.seen`.

    That takes reading every file, which is done where we drew the test images, or to `remember`.
    """
    splits, seen = found.splits, np.empty(0, np.int64)
    if found.drawn or remember:  # a test image that has a copy among the others stays one
        seen = np.setdiff1d(splits["train"].contents(), splits["test"].contents())
    if getattr(flags, "keep", None) == "best" and "val" not in splits:
        splits["val"], splits["train"] = _divide(flags, found, _VAL_PORTION, "validate", False)
    return torch.from_numpy(seen)
