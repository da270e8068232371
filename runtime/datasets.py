"""A run's images and their splits. named_sets.py and loading/ supply the pixels."""

import os
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import utils
from runtime import devices, extensions, named_sets
from runtime.batches import InputSpec, Split, TensorSplit, as_float
from runtime.run_flags import DataFlags
from utils import UserError, say

VAL_PORTION = 0.1  # the share of the training images that --keep best validates on


@dataclass
class ImageList:
    """The names, labels and groups of one split's images. It holds no decoded pixels."""

    names: np.ndarray  # a file's path inside the data set, or an array's row, such as train[12]
    labels: np.ndarray
    groups: np.ndarray  # each image's patient or the like, or "" if it has none
    origin: Any = None  # the data set's folder, or its arrays by name
    digests: dict[str, str] = field(default_factory=dict)  # a hash of each image read, by name
    cache: dict[Any, Any] = field(default_factory=dict)  # decoded pixels and sketches: see leaks.py
    # For each image that must share a split with others, the name of the first of them.
    links: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def item(self, n: int) -> Any:
        """Return image n: its file's full path, or its pixels if it is a row of an array."""
        if isinstance(self.origin, Path):
            return os.path.join(self.origin, self.names[n])
        array, _, row = self.names[n].rpartition("[")
        return self.origin[array][int(row[:-1])]

    def units(self) -> np.ndarray:
        """Return a name that all linked images, or all of a group, share. A lone image has ""."""
        pairs = zip(self.names, self.groups, strict=True)
        return np.array([self.links.get(name, group) for name, group in pairs], object)

    def subset(self, chosen: np.ndarray) -> Self:
        names, labels, groups = self.names[chosen], self.labels[chosen], self.groups[chosen]
        return replace(self, names=names, labels=labels, groups=groups)

    @staticmethod
    def joined(parts: list["ImageList"]) -> "ImageList":
        """Return one list of all the images in these splits of one data set."""
        columns = zip(*((x.names, x.labels, x.groups) for x in parts), strict=True)
        names, labels, groups = map(np.concatenate, columns)
        return replace(parts[0], names=names, labels=labels, groups=groups)


@dataclass
class Catalog:
    """The list of a data set's images, by split. A run stores it as splits.csv."""

    classes: list[str]
    splits: dict[str, ImageList]  # train, and perhaps val and test
    listing: str = ""  # a hash of the images' names and labels, which shows any change of them
    drawn: list[str] = field(default_factory=list)  # the splits that were taken out of train
    scale: str | None = None  # the range of its arrays' values: see loading/scales.py
    spec: dict[str, Any] | None = None  # the run's InputSpec, once it has been measured
    notes: list[str] = field(default_factory=list)  # what the run prints about the data
    left_out: list[str] = field(default_factory=list)  # what it prints about the unused files
    reasons: dict[str, str] = field(default_factory=dict)  # why a file is left out or linked

    def holding_out(self, split: str, images: ImageList, held: np.ndarray) -> Self:
        """Return a catalog in which the `held` training images form a new split."""
        splits = self.splits | {"train": images.subset(~held), split: images.subset(held)}
        return replace(self, splits=splits, drawn=[*self.drawn, split])

    def within(self, origin: Any) -> Self:
        """Return a catalog whose images are read from this folder, or from these arrays."""
        return replace(self, splits={k: replace(x, origin=origin) for k, x in self.splits.items()})


@dataclass
class DataRequest:
    """What a run needs from a data set."""

    space: str = "darts"  # the search space, whose reference program gives CIFAR's normalisation
    stored: Catalog | None = None  # the splits that a resumed run began with
    train_portion: float | None = None  # of a search, which validates on the rest and never tests
    needs_val: bool = False  # whether a training needs a validation split
    full_size: bool = True  # False in a search for a cell, which shrinks large images further
    pretrained: Any = None  # the checkpoints.Classifier that a fine-tuning starts from


@dataclass
class Data:
    """A run's images, ready to be trained on."""

    spec: InputSpec
    splits: dict[str, Split]
    catalog: Catalog
    fingerprint: str  # changes when the data does
    final_shape: tuple[int, ...]  # the images' shape in train_final.py, at its defaults
    # Hashes by which the training images can be recognised later: see loading/seen.py.
    seen: dict[str, Tensor] = field(default_factory=lambda: {"seen": torch.empty(0).long()})

    def classes_to_train(self) -> Tensor | None:
        """Return the classes that have training images, or None if all do.

        Only a fine-tuning can lack some: it keeps every class of the network that it starts from.
        """
        if "train" not in self.catalog.splits:
            return None
        present = np.unique(self.catalog.splits["train"].labels)
        return None if len(present) == len(self.spec.classes) else torch.from_numpy(present)


def load(flags: DataFlags, device: torch.device, request: DataRequest) -> Data:
    """Read a data set onto the device."""
    if extensions.reads_images(flags):
        return extensions.read_images(flags, device, request)
    catalog = named_splits(flags, request)
    images = {split: [*map(x.item, range(len(x)))] for split, x in catalog.splits.items()}
    pixels = {split: torch.from_numpy(np.array(x, order="C")) for split, x in images.items()}
    return on_device(flags, device, request, catalog, pixels)


def on_device(
    flags: DataFlags,
    device: torch.device,
    request: DataRequest,
    catalog: Catalog,
    pixels: dict[str, Tensor],
) -> Data:
    shape = tuple(pixels["train"].shape[1:])
    if not catalog.spec:
        mean, std = normalisation(flags, request, pixels["train"])
        catalog = replace(
            catalog, spec=asdict(InputSpec(catalog.classes, shape, mean, std, scale="bytes"))
        )
    spec = InputSpec(**catalog.spec or {})
    describe(flags, catalog, shape)
    if request.train_portion:
        pixels = {split: x for split, x in pixels.items() if split != "test"}
    labels = {split: torch.from_numpy(catalog.splits[split].labels).long() for split in pixels}
    splits: dict[str, Split] = {
        k: TensorSplit(x, labels[k], spec, device) for k, x in pixels.items()
    }
    content = (part[split].numpy() for part in (labels, pixels) for split in sorted(pixels))
    return Data(spec, splits, catalog, fingerprint(catalog, content), shape)


def normalisation(flags: DataFlags, request: DataRequest, pixels: Tensor) -> list[list[float]]:
    known = (
        named_sets.NORMALISATION.get((request.space, str(flags.dataset)))
        if pixels.shape[1] == 3
        else None
    )
    return measure(pixels) if known is None else np.array(known).tolist()


def measure(pixels: Tensor) -> list[list[float]]:
    """Measure each channel's mean and standard deviation on about 2,000 of the images."""
    chosen = pixels[:: max(1, len(pixels) // 2000)]
    parts = [torch.var_mean(as_float(x).double(), (1, 2), correction=0) for x in chosen]
    variances, means = (torch.stack(values) for values in zip(*parts, strict=True))
    std = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    return [means.mean(0).tolist(), torch.where(std > 0, std, 1).tolist()]


def fingerprint(catalog: Catalog, content: Iterable[np.ndarray]) -> str:
    value = zlib.crc32(repr(catalog.classes).encode())
    for array in content:
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def describe(flags: DataFlags, catalog: Catalog, shape: tuple[int, ...]) -> None:
    """Print the sizes of the splits, the classes and the images' shape."""
    classes, splits = catalog.classes, catalog.splits
    totals = ", ".join(f"{len(splits[x]):,} {x}" for x in ("train", "val", "test") if x in splits)
    counts = np.bincount(splits["train"].labels, minlength=len(classes))
    least, most = (f"{counts[n]:,} ({classes[n]})" for n in (counts.argmin(), counts.argmax()))
    sizes = f"from {least} to {most}" if np.ptp(counts) else f"{counts[0]:,}"
    say(f"data: {flags.dataset if isinstance(flags.dataset, str) else 'a Dataset'}: {totals}")
    say(f"  {len(classes)} classes: {', '.join(classes[:10])}{', ...' if classes[10:] else ''}")
    say(f"  training images per class: {sizes}")
    say(f"  {shape[1]}x{shape[2]} pixels, {shape[0]} channel{'s' if shape[0] > 1 else ''}")


# Drawing splits. They do not depend on --seed, so all runs on a data set get the same splits.


def named_splits(flags: DataFlags, request: DataRequest) -> Catalog:
    """Open a named data set, and hold out a validation split if the run needs one."""
    catalog = open_named(flags.dataset, Path(flags.data))
    if request.stored:
        return request.stored.within(catalog.splits["train"].origin)
    catalog = limited(catalog, flags.max_images)
    images = shuffled(catalog.splits["train"])
    if request.train_portion:
        held = ~first_of_each_class(images, request.train_portion, catalog.classes)
    elif request.needs_val:
        held = first_of_each_class(images, VAL_PORTION, catalog.classes)
    else:
        return catalog
    return catalog.holding_out("val", images, held)


def shuffled(images: ImageList) -> ImageList:
    return images.subset(np.random.default_rng(0).permutation(len(images)))


def _places_in_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each image, how many images of its class come before it."""
    by_class, places = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    places[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return places


def first_of_each_class(images: ImageList, portion: float, classes: list[str]) -> np.ndarray:
    """Mark the first `portion` of each class, but at least one image and never all of them."""
    counts = np.bincount(images.labels, minlength=len(classes))
    if counts.min() < 2:
        raise UserError(
            f"class {classes[counts.argmin()]!r} is too small to split: it has {counts.min()} "
            "training image left, and one more must be held out; add images, or raise --max_images"
        )
    return (
        _places_in_class(images.labels)
        < np.clip(np.rint(counts * portion), 1, counts - 1)[images.labels]
    )


def limited(catalog: Catalog, most: int | None) -> Catalog:
    """Cut each split down to at most `most` images, with equally many of each class."""
    if not most:
        return catalog
    if most < len(catalog.classes):
        raise UserError(f"--max_images {most} is fewer than the {len(catalog.classes)} classes")
    splits = {}
    for split, images in catalog.splits.items():
        images = shuffled(images)
        splits[split] = images.subset(
            np.argsort(_places_in_class(images.labels), kind="stable")[:most]
        )
    return replace(catalog, splits=splits)


def rows(array: str, count: int) -> np.ndarray:
    """Return the names of an array's images, such as train[0] and train[1]."""
    return np.array([f"{array}[{n}]" for n in range(count)], object)


def open_named(name: str, root: Path) -> Catalog:
    if name == "shapes":
        train, test, names = named_sets.shapes()
    else:
        read = named_sets.cifar if name in ("cifar10", "cifar100") else extensions.named_arrays
        # The first run downloads the files, and any that start beside it wait for that.
        is_downloaded = name != "imagenet16-120"
        lock = utils.locked(root / f".{name}.lock") if is_downloaded else nullcontext()
        with devices.main_first(), lock:
            train, test, names = read(name, root)
    origin, values, splits = {"train": train[0], "test": test[0]}, np.unique(train[1]), {}
    for split, labels in ("train", train[1]), ("test", test[1]):
        numbers, no_groups = np.searchsorted(values, labels), np.full(len(labels), "", object)
        splits[split] = ImageList(rows(split, len(labels)), numbers, no_groups, origin)
    return Catalog([names[n] if names else str(n) for n in values], splits, listing=name)
