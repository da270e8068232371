"""Opening a data set, and drawing the splits that it lacks."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import image_files
import named_sets
import parallel
from flags import IN_MEMORY, NAMED_SETS, DataFlags
from formats import arrays, folders
from image_files import Catalog, Source
from legacy import readers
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
    flags: DataFlags, found: Catalog, portion: float, why: str, stable: bool = True
) -> tuple[Source, Source]:
    """`portion` of each class of the training images, and the rest; neither lacks a class.

    If `stable`, the images' own names order them, so that a new one barely moves the others.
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
    first = turn < np.clip(np.rint(counts * portion), 1, counts - 1)[source.labels[order]]
    return source.subset(order[first]), source.subset(order[~first])


def open_catalog(
    flags: DataFlags, device: torch.device, to_test: bool = False, scale: str | None = None
) -> Catalog:
    """The data set as it comes or, `to_test`, just the images for that. `scale` is a network's."""
    if not isinstance(flags.dataset, str):
        return image_files.from_dataset(flags.dataset, to_test)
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
    found = read(path, machine.memory_for_images(device), scale)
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
    splits = found.splits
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
        splits["train"], splits["val"] = _divide(flags, found, train_portion, "validate")


def for_training(flags: DataFlags, found: Catalog) -> Tensor:
    """Gives --keep best a val split if it needs one, and returns `Data.seen`."""
    splits, seen = found.splits, np.empty(0, np.int64)
    if found.drawn:  # a test image that has a copy among the others stays one
        seen = np.setdiff1d(splits["train"].contents(), splits["test"].contents())
    if getattr(flags, "keep", None) == "best" and "val" not in splits:
        splits["val"], splits["train"] = _divide(flags, found, _VAL_PORTION, "validate", False)
    return torch.from_numpy(seen)
