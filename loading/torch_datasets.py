"""A torch Dataset's images, and the names of its classes, however it is wrapped."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from loading.naming import SPLITS, Found
from runtime.datasets import rows
from utils import UserError


class _ImagesOf:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, n: int) -> Any:
        return self.dataset[n][0]


def dataset_origin(dataset: Any) -> dict[str, _ImagesOf]:
    """Of a map-style Dataset of (image, label), or a dict of them by split name."""
    datasets = dataset if isinstance(dataset, dict) else {"train": dataset}
    if not datasets or datasets.keys() - SPLITS.keys():
        raise UserError("a dict of Datasets needs 'train', and may have 'val' and 'test'")
    return {SPLITS[name]: _ImagesOf(one) for name, one in datasets.items()}


def as_labelled(dataset: Any) -> Found:
    """With the labels as they come, and any `classes` of the first Dataset."""
    found = Found(dataset_origin(dataset))
    for split, images in found.origin.items():
        labels = np.array([np.asarray(images.dataset[n][1]) for n in range(len(images.dataset))])
        found.splits[split] = rows(split, len(labels)), labels
    first = "train" if "train" in found.splits else next(iter(found.splits))
    if found.splits[first][1].dtype.kind == "i":
        found.classes = getattr(found.origin[first].dataset, "classes", None)
    return found


def from_dataset(dataset: Any, verify: bool = True) -> Found:
    """To `verify` is to keep the numbers where a target_transform has changed the labels."""
    found = as_labelled(dataset)
    parts = {split: (found.origin[split].dataset, y) for split, (_, y) in found.splits.items()}
    if all(y.dtype.kind in "iu" and y.ndim == 1 and len(y) for _, y in parts.values()):
        numbers, found.classes = _by_name(parts, verify)
        for split, (names, _) in found.splits.items():
            found.splits[split] = names, numbers[split]
    found.notes = [f"labels: the Dataset's {'numbers' if found.classes is None else 'classes'}"]
    return found


def _classes(dataset: Any, n: int, label: int, verify: bool) -> Sequence[Any] | None:
    """The `classes` of the Dataset that image n comes from, if they fit its label."""
    if (classes := getattr(dataset, "classes", None)) is not None:
        own = getattr(dataset, "targets", None) if verify else None
        changed = getattr(dataset, "target_transform", None) if own is None else own[n] != label
        return classes if 0 <= label < len(classes) and not (verify and changed) else None
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, n)
        n -= [0, *dataset.cumulative_sizes][part]
        return _classes(dataset.datasets[part], n, label, verify)
    inner: list[Any] = [
        x for x in getattr(dataset, "__dict__", {}).values() if isinstance(x, Dataset)
    ]
    if len(inner) != 1 or not (hasattr(dataset, "indices") or len(inner[0]) == len(dataset)):
        return None
    n = int(dataset.indices[n]) if hasattr(dataset, "indices") else n
    targets = getattr(inner[0], "targets", None)  # a wrapper may have numbered the classes anew
    return _classes(inner[0], n, label, verify) if targets is None or targets[n] == label else None


def _by_name(splits: dict[str, Any], verify: bool) -> tuple[dict[str, np.ndarray], Any]:
    """Each split's labels as places in one list of names; and that list, if there are names."""
    names: dict[Any, int] = {}
    numbers = {}
    for split, (dataset, labels) in sorted(splits.items(), key=lambda item: item[0] != "train"):
        lists = [_classes(dataset, n, label, verify) for n, label in enumerate(labels.tolist())]
        if any(classes is None for classes in lists):  # it goes by the training images' numbers
            if not names or not 0 <= labels.min() <= labels.max() < len(names):
                return {split: labels for split, (_, labels) in splits.items()}, None
            numbers[split] = labels
            continue
        distinct = {id(classes): classes or [] for classes in lists}.values()
        for name in itertools.chain(*sorted(distinct, key=str)):
            names.setdefault(name, len(names))
        numbers[split] = np.array([names[(x or [])[y]] for x, y in zip(lists, labels, strict=True)])
    return numbers, list(names)
