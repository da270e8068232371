"""From --dataset to a catalog of its images, in the splits that it comes with. None is decoded."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loading import arrays, folders, groups, naming, torch_datasets
from loading.flags import LoadingFlags
from loading.naming import Listing
from runtime import datasets
from runtime.datasets import Catalog, ImageList
from runtime.run_flags import IN_MEMORY, NAMED_SETS
from utils import UserError


def memory_for_images(device: torch.device | None = None) -> float:
    """Return the bytes that images may take: half of the GPU's memory, or of this process's."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits.append(memory / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if device and device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory)
    return min(limits) / 2


def path_of(flags: LoadingFlags) -> Path:
    if flags.dataset == IN_MEMORY:
        raise UserError("that run's images were a Dataset object: pass it again, from Python")
    if not (path := Path(flags.dataset)).exists():
        moved = "; if it has moved, name its new place" if getattr(flags, "resume", None) else ""
        raise UserError(
            f"--dataset {path} does not exist and is none of {', '.join(NAMED_SETS)}{moved}"
        )
    return path


def read(flags: LoadingFlags, to_test: bool = False, scale: str | None = None) -> Catalog:
    """List a data set. With `to_test`, list only the test images, at the network's `scale`."""
    if flags.named_set:
        named = datasets.open_named(flags.dataset, Path(flags.data))
        named.splits = {"test": named.splits["test"]} if to_test else named.splits
        return named
    if not isinstance(flags.dataset, str):
        where, listing = "the Dataset", torch_datasets.from_dataset(flags.dataset)
    elif (path := path_of(flags)).is_dir():
        where, listing = str(path), folders.read(path, memory_for_images(), scale, flags.groups)
    else:
        where, listing = str(path), arrays.read(path, memory_for_images(), scale, flags.groups)
    return of(groups.settled(_in_one_spelling(listing, where), flags.groups), where, to_test)


def _in_one_spelling(listing: Listing, where: str) -> Listing:
    """Give each class one name, and leave out the images whose label says that they have none."""
    labels = {k: _plain_labels(y, f"{where} ({k})") for k, (_, y) in listing.splits.items()}
    if listing.classes is not None:
        labels = {k: [listing.classes[n] for n in numbers] for k, numbers in labels.items()}
    spelled = naming.spellings([x for texts in labels.values() for x in texts if type(x) is str])
    changed = {label: name for label, name in spelled.items() if label != name}
    if not changed or any(len(listing.splits[k][0]) != len(x) for k, x in labels.items()):
        return listing
    splits, kept_groups, unlabelled = {}, {}, 0
    for split, texts in labels.items():
        kept = [n for n, label in enumerate(texts) if spelled[label] is not None]
        unlabelled += len(texts) - len(kept)
        if kept:
            names = [listing.splits[split][0][n] for n in kept]
            splits[split] = names, [spelled[texts[n]] for n in kept]
        if kept and split in listing.groups:
            kept_groups[split] = [listing.groups[split][n] for n in kept]
    notes = [f"{label!r} counts as {name!r}" for label, name in changed.items() if name]
    marks = " or ".join(repr(label) for label, name in changed.items() if not name)
    left_out = [f"{unlabelled:,} images labelled {marks}"] if marks else []
    notes, left_out = listing.notes + notes[:10], listing.left_out + left_out
    return Listing(listing.origin, splits, left_out, listing.scale, notes, kept_groups)


def of(listing: Listing, where: object, to_test: bool = False) -> Catalog:
    """Check a listing, number its classes, and make a catalog of it."""
    source_of = {
        split: split for split in listing.splits
    }  # for each new split, its name in the listing
    if to_test and source_of:
        source_of = {
            "test": next(split for split in ("test", "val", "train") if split in source_of)
        }
    elif "train" not in source_of:
        raise UserError(f"{where} has {' and '.join(source_of) or 'no'} images but no train split")
    labels = {
        k: _plain_labels(listing.splits[x][1], f"{where} ({k})") for k, x in source_of.items()
    }
    values = sorted(set(labels["test" if to_test else "train"]))
    number = {value: n for n, value in enumerate(values)}

    def name(value: Any) -> Any:
        return value if listing.classes is None else listing.classes[value]

    splits, digests, cache = {}, dict[str, str](), dict[Any, Any]()
    for split_name, split in source_of.items():
        names = np.array(listing.splits[split][0], object)
        if len(names) != len(labels[split_name]) or not len(names):
            counts = f"{len(names)} images and {len(labels[split_name])} labels"
            raise UserError(f"{where}: its {split_name} split has {counts}")
        if unknown := set(labels[split_name]) - set(values):
            first = name(min(unknown, key=str))
            raise UserError(
                f"{where}: class {first!r} is in the {split_name} split but not in train"
            )
        image_groups = np.asarray(listing.groups.get(split, [""] * len(names)), str).astype(object)
        if len(image_groups) != len(names):
            raise UserError(
                f"{where} needs one group for each {split_name} image, and has {len(image_groups)}"
            )
        numbers = np.array([number[value] for value in labels[split_name]])
        splits[split_name] = ImageList(names, numbers, image_groups, listing.origin, digests, cache)
    if len(values) < 2 and not to_test:
        raise UserError(f"{where} has only class {values[0]!r}; at least two are needed")
    catalog = Catalog([str(name(value)) for value in values], splits, scale=listing.scale)
    catalog.notes, catalog.left_out = listing.notes, listing.left_out
    listed = [(k, x.names.tolist(), x.labels.tolist()) for k, x in sorted(splits.items())]
    text = ascii([catalog.classes, listed])
    catalog.listing = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return catalog


def _plain_labels(labels: Any, where: str) -> list[Any]:
    y = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.ndim == 0 or y.size != len(y):
        raise UserError(f"{where} needs one label per image; its labels have shape {y.shape}")
    if y.dtype.kind == "f":
        if not np.isfinite(y).all():
            raise UserError(f"{where}: label {np.isfinite(y).argmin()} is NaN or infinite")
        y = y.astype(int) if (y == y.round()).all() else y
    return (np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y).ravel().tolist()
