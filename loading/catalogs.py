"""From --dataset to a catalog of its images, in the splits that it comes with. None is decoded."""

import hashlib
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loading import arrays, classes, folders, groups, torch_datasets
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


def read(
    flags: LoadingFlags, to_test: bool = False, scale: str | None = None, network: Any = None
) -> Catalog:
    """List a data set. With `to_test`, list only the test images, at the network's `scale`.

    `network` is the checkpoints.Classifier that will get the images, if it is trained already.
    Its classes, and that it knows groups, then need no confirming.
    """
    if flags.named_set:
        named = datasets.open_named(flags.dataset, Path(flags.data))
        named.splits = {"test": named.splits["test"]} if to_test else named.splits
        return named
    known = network.spec.classes if network and network.data else []
    has_precedent = bool(network and len((network.seen or {}).get("seen_groups", [])))
    caution = groups.Caution(withholds=not to_test, has_precedent=has_precedent)
    if flags.as_is and not flags.groups:
        flags = replace(LoadingFlags.of(vars(flags)), groups="none")
    if not isinstance(flags.dataset, str):
        where, listing = "the Dataset", torch_datasets.from_dataset(flags.dataset)
    elif (path := path_of(flags)).is_dir():
        where = str(path)
        listing = folders.read(path, memory_for_images(), scale, flags, known, caution)
    else:
        where, listing = str(path), arrays.read(path, memory_for_images(), scale, flags.groups)
    listing = classes.settled(listing, flags, known, where)
    for name in "label_column", "leave_out", "is_class":
        values = [flags.label_column] if name == "label_column" else getattr(flags, name) or []
        if absent := [x for x in values if x and x not in listing.applied]:
            raise groups.Absent(f"--{name} {absent[0]} cannot be used: {where} has no such name")
    return of(groups.settled(listing, flags.groups, caution), where, to_test)


def of(listing: Listing, where: object, to_test: bool = False) -> Catalog:
    """Check a listing, number its classes, and make a catalog of it."""
    source_of = {split: split for split in listing.splits}  # each split's name in the listing
    if to_test and source_of:
        source_of = {
            "test": next(split for split in ("test", "val", "train") if split in source_of)
        }
    elif "train" not in source_of:
        raise UserError(f"{where} has {' and '.join(source_of) or 'no'} images but no train split")
    labels = {
        k: classes.plain_labels(listing.splits[x][1], f"{where} ({k})")
        for k, x in source_of.items()
    }
    values = sorted(set(labels["test" if to_test else "train"]))
    number = {value: n for n, value in enumerate(values)}

    def name(value: Any) -> Any:
        return value if listing.classes is None else listing.classes[value]

    splits, shared = {}, (dict[str, str](), dict[Any, Any](), dict[str, str]())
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
        splits[split_name] = ImageList(names, numbers, image_groups, listing.origin, *shared)
    if len(values) < 2 and not to_test:
        raise UserError(f"{where} has only class {values[0]!r}; at least two are needed")
    catalog = Catalog([str(name(value)) for value in values], splits, scale=listing.scale)
    catalog.notes, catalog.left_out = listing.notes, listing.left_out
    catalog.reasons = listing.reasons
    listed = [(k, x.names.tolist(), x.labels.tolist()) for k, x in sorted(splits.items())]
    text = ascii([catalog.classes, listed])
    catalog.listing = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return catalog
