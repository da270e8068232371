"""Lists a torch Dataset's images, and finds the names of its classes however it is wrapped."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from loading.naming import SPLITS, Listing
from runtime.datasets import rows
from utils import UserError

_Classes = Sequence[Any] | None  # a Dataset's list of class names


class _ImagesOf:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, n: int) -> Any:
        return self.dataset[n][0]


def dataset_origin(dataset: Any) -> dict[str, _ImagesOf]:
    """Return the images by split, of a Dataset of (image, label) or of a dict of Datasets."""
    datasets = dataset if isinstance(dataset, dict) else {"train": dataset}
    if not datasets or datasets.keys() - SPLITS.keys():
        raise UserError("a dict of Datasets needs 'train', and may have 'val' and 'test'")
    return {SPLITS[name]: _ImagesOf(one) for name, one in datasets.items()}


def as_labelled(dataset: Any) -> Listing:
    """List the images with their labels as they come, and any `classes` of the first Dataset."""
    listing = Listing(dataset_origin(dataset))
    for split, images in listing.origin.items():
        labels = np.array([np.asarray(images.dataset[n][1]) for n in range(len(images.dataset))])
        listing.splits[split] = rows(split, len(labels)), labels
    first = "train" if "train" in listing.splits else next(iter(listing.splits))
    if listing.splits[first][1].dtype.kind == "i":
        listing.classes = getattr(listing.origin[first].dataset, "classes", None)
    return listing


def from_dataset(dataset: Any) -> Listing:
    """List a Dataset's images, with the names of their classes if those can be trusted."""
    listing = as_labelled(dataset)
    if has_class_numbers(listing):
        listing = with_class_names(listing, {x: _class_lists(listing, x) for x in listing.splits})
    listing.has_class_folders = listing.classes is not None
    listing.notes = [f"labels: the Dataset's {'numbers' if listing.classes is None else 'classes'}"]
    return listing


def has_class_numbers(listing: Listing) -> bool:
    return all(y.dtype.kind in "iu" and y.ndim == 1 and len(y) for _, y in listing.splits.values())


def _class_lists(listing: Listing, split: str) -> list[_Classes]:
    """Return each image's list of class names, unless a target_transform has changed its label."""
    lists: list[_Classes] = []
    names_of: dict[int, _Classes] = {}  # by the owner's identity
    for n, label in enumerate(listing.splits[split][1].tolist()):
        owner, index = source_of(listing.origin[split].dataset, n, label)
        targets = getattr(owner, "targets", None)
        if targets is None:
            is_changed = getattr(owner, "target_transform", None)
        else:
            is_changed = targets[index] != label
        if owner is not None and id(owner) not in names_of:
            names_of[id(owner)] = _names_by_number(owner)
        lists.append(None if owner is None or is_changed else names_of[id(owner)])
    return lists


def _names_by_number(owner: Any) -> _Classes:
    """Return a Dataset's class names in the order of its labels, which `class_to_idx` may set."""
    if not isinstance(numbers := getattr(owner, "class_to_idx", None), dict) or not numbers:
        return owner.classes
    names: list[list[str]] = [[] for _ in range(max(len(owner.classes), *numbers.values()) + 1)]
    for name, number in numbers.items():
        names[number].append(name)
    if names[: len(owner.classes)] == [[name] for name in owner.classes]:
        return owner.classes
    last = max(numbers.values())  # several folders may share a number, and a number may have none
    return [" or ".join(map(str, x)) or str(n) for n, x in enumerate(names[: last + 1])]


def source_of(dataset: Any, n: int, label: int) -> tuple[Any, int]:
    """Find the Dataset with `classes` that image n comes from, and the image's index in it.

    That Dataset is None if there is none, or if its classes do not fit the label.
    """
    if (classes := getattr(dataset, "classes", None)) is not None:
        fits = 0 <= label < len(classes) or label in getattr(dataset, "class_to_idx", {}).values()
        return dataset if fits else None, n
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, n)
        n -= [0, *dataset.cumulative_sizes][part]
        return source_of(dataset.datasets[part], n, label)
    attributes = getattr(dataset, "__dict__", {}).values()
    inner: list[Any] = [x for x in attributes if isinstance(x, Dataset)]
    if len(inner) != 1 or not (hasattr(dataset, "indices") or len(inner[0]) == len(dataset)):
        return None, n
    n = int(dataset.indices[n]) if hasattr(dataset, "indices") else n
    targets = getattr(inner[0], "targets", None)  # a wrapper may have numbered the classes anew
    return source_of(inner[0], n, label) if targets is None or targets[n] == label else (None, n)


def with_class_names(listing: Listing, class_lists: dict[str, list[_Classes]]) -> Listing:
    """Number all labels by one list of names. `class_lists` has each image's own, by split."""
    number_of: dict[Any, int] = {}
    splits = listing.splits.copy()
    for split in sorted(splits, key=lambda split: split != "train"):
        (images, labels), lists = splits[split], class_lists[split]
        if any(classes is None for classes in lists):  # it may share the training images' numbers
            if not number_of or not 0 <= labels.min() <= labels.max() < len(number_of):
                return replace(listing, classes=None)
            continue
        distinct = {id(classes): classes or [] for classes in lists}.values()
        for name in itertools.chain(*sorted(distinct, key=str)):
            number_of.setdefault(name, len(number_of))
        names = ((classes or [])[y] for classes, y in zip(lists, labels, strict=True))
        splits[split] = images, np.array([number_of[name] for name in names])
    return replace(listing, splits=splits, classes=list(number_of))
