"""From --dataset to a catalog of its images as they come. None is decoded yet."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loading import arrays, folders, formats, groups, naming, torch_datasets
from loading.naming import Found
from runtime import datasets
from runtime.datasets import Arrays, Catalog, Source
from runtime.flags import IN_MEMORY, NAMED_SETS, DataFlags
from utils import UserError

# Known without the data at hand: (classes, image side).
SIZES = {"cifar10": (10, 32), "cifar100": (100, 32), "svhn": (10, 32), "shapes": (10, 16)}
SIZES |= {"mnist": (10, 28), "fashionmnist": (10, 28)}
SIZES |= {"imagenet16-120": (120, 16), "imagenet": (1000, 224)}
GREY = ("mnist", "fashionmnist")


def memory_for_images(device: torch.device | None = None) -> float:
    """In bytes: half of this process's share of the machine's memory, or half of the GPU's."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits.append(memory / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if device and device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory)
    return min(limits) / 2


def path_of(flags: DataFlags) -> Path:
    if flags.dataset == IN_MEMORY:
        raise UserError("that run's images were a Dataset object: pass it again, from Python")
    if not (path := Path(flags.dataset)).exists():
        moved = "; if it has moved, name its new place" if getattr(flags, "resume", None) else ""
        raise UserError(
            f"--dataset {path} does not exist and is none of {', '.join(NAMED_SETS)}{moved}"
        )
    return path


def read(flags: DataFlags, to_test: bool = False, scale: str | None = None) -> Catalog:
    """`to_test`: only the images for that, or else all. `scale` is then the network's."""
    if flags.named_set:
        named = datasets.open_named(flags.dataset, Path(flags.data))
        named.splits = {"test": named.splits["test"]} if to_test else named.splits
        return named
    if not isinstance(flags.dataset, str):
        where, found = "the Dataset", torch_datasets.from_dataset(flags.dataset)
    elif (path := path_of(flags)).is_dir():
        where, found = str(path), folders.read(path, memory_for_images(), scale, flags.groups)
    else:
        where, found = str(path), arrays.read(path, memory_for_images(), scale, flags.groups)
    return of(groups.settled(_in_one_spelling(found, where), flags.groups), where, to_test)


def _in_one_spelling(found: Found, where: str) -> Found:
    """With one name for each class, and without the images whose label says that they have none."""
    labels = {k: _plain_labels(y, f"{where} ({k})") for k, (_, y) in found.splits.items()}
    if found.classes is not None:
        labels = {k: [found.classes[n] for n in numbers] for k, numbers in labels.items()}
    spelled = naming.spellings([x for texts in labels.values() for x in texts if type(x) is str])
    changed = {label: name for label, name in spelled.items() if label != name}
    if not changed or any(len(found.splits[k][0]) != len(x) for k, x in labels.items()):
        return found
    splits, kept_groups, unlabelled = {}, {}, 0
    for split, texts in labels.items():
        kept = [n for n, label in enumerate(texts) if spelled[label] is not None]
        unlabelled += len(texts) - len(kept)
        if kept:
            names = [found.splits[split][0][n] for n in kept]
            splits[split] = names, [spelled[texts[n]] for n in kept]
        if kept and split in found.groups:
            kept_groups[split] = [found.groups[split][n] for n in kept]
    notes = [f"{label!r} counts as {name!r}" for label, name in changed.items() if name]
    marks = " or ".join(repr(label) for label, name in changed.items() if not name)
    left_out = [f"{unlabelled:,} images labelled {marks}"] if marks else []
    notes, left_out = found.notes + notes[:10], found.left_out + left_out
    return Found(found.origin, splits, left_out, found.scale, notes, kept_groups)


def of(found: Found, where: object, to_test: bool = False) -> Catalog:
    sides = {split: split for split in found.splits}  # what each of its splits is called here
    if to_test and sides:
        sides = {"test": next(split for split in ("test", "val", "train") if split in sides)}
    elif "train" not in sides:
        raise UserError(f"{where} has {' and '.join(sides) or 'no'} images but no train split")
    labels = {k: _plain_labels(found.splits[x][1], f"{where} ({k})") for k, x in sides.items()}
    values = sorted(set(labels["test" if to_test else "train"]))
    number = {value: n for n, value in enumerate(values)}

    def name(value: Any) -> Any:
        return value if found.classes is None else found.classes[value]

    splits, digests, cache = {}, dict[str, str](), dict[Any, Any]()
    for side, split in sides.items():
        names = np.array(found.splits[split][0], object)
        if len(names) != len(labels[side]) or not len(names):
            counts = f"{len(names)} images and {len(labels[side])} labels"
            raise UserError(f"{where}: its {side} split has {counts}")
        if unknown := set(labels[side]) - set(values):
            first = name(min(unknown, key=str))
            raise UserError(f"{where}: class {first!r} is in the {side} split but not in train")
        among = np.asarray(found.groups.get(split, [""] * len(names)), str).astype(object)
        if len(among) != len(names):
            raise UserError(f"{where} needs one group for each {side} image, and has {len(among)}")
        numbers = np.array([number[value] for value in labels[side]])
        splits[side] = Source(names, numbers, among, found.origin, digests, cache)
    if len(values) < 2 and not to_test:
        raise UserError(f"{where} has only class {values[0]!r}; at least two are needed")
    catalog = Catalog([str(name(value)) for value in values], splits, scale=found.scale)
    catalog.notes, catalog.left_out = found.notes, found.left_out
    listed = [(k, x.names.tolist(), x.labels.tolist()) for k, x in sorted(splits.items())]
    text = ascii([catalog.classes, listed])
    catalog.listing = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return catalog


def _plain_labels(labels: Any, where: str) -> list[Any]:
    y = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.ndim == 0 or y.size != len(y):
        raise UserError(f"{where} needs one label an image; its labels have shape {y.shape}")
    if y.dtype.kind == "f":
        if not np.isfinite(y).all():
            raise UserError(f"{where}: label {np.isfinite(y).argmin()} is NaN or infinite")
        y = y.astype(int) if (y == y.round()).all() else y
    return (np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y).ravel().tolist()


def named_arrays(name: str, root: Path) -> Arrays:
    return _imagenet16(root) if name == "imagenet16-120" else _digits_or_fashion(name, root)


def _digits_or_fashion(name: str, root: Path) -> Arrays:
    from torchvision import datasets

    try:
        if name == "svhn":
            parts = [datasets.SVHN(root, split, download=True) for split in ("train", "test")]
            train, test = ((part.data, part.labels) for part in parts)
        else:
            kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
            parts = [kind(root, train, download=True) for train in (True, False)]
            train, test = ((part.data.numpy()[:, None], part.targets.numpy()) for part in parts)
    except ImportError:
        raise UserError("svhn's files need one more package: pip install scipy") from None
    except Exception as error:  # from the network, the archive or the check
        why = " ".join(str(error).split())
        raise UserError(f"cannot fetch {name} into {root} through torchvision: {why}") from None
    return train, test, parts[0].classes if name == "fashionmnist" else None


def _imagenet16(root: Path) -> Arrays:
    files = {"train": [f"train_data_batch_{n}" for n in range(1, 11)], "test": ["val_data"]}
    folder = root if (root / "val_data").exists() else root / "ImageNet16"
    for file in (*files["train"], *files["test"]):
        if not (folder / file).is_file():
            raise UserError(
                f"{folder / file} is missing: put ImageNet16's train_data_batch_1 to _10 and "
                f"val_data, from the NAS-Bench-201 authors' download, in {folder}"
            )

    def batch_of(path: Path) -> tuple[np.ndarray, np.ndarray]:
        with path.open("rb") as file:
            batch = formats.unpickle(file, path, formats.NUMPY_GLOBALS)
        try:
            labels = np.array(batch["labels"])
            return batch["data"].reshape(-1, 3, 16, 16)[labels <= 120], labels[labels <= 120] - 1
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{path} is damaged: it is not a batch of ImageNet16") from None

    splits = {}
    for split, names in files.items():
        images, labels = zip(*(batch_of(folder / name) for name in names), strict=True)
        splits[split] = np.concatenate(images), np.concatenate(labels)
    return splits["train"], splits["test"], None
