"""From --dataset to a run's images. CIFAR and `shapes` are read here, and others in loading/."""

import os
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import utils
from runtime.batches import Spec, Split, as_float
from runtime.flags import DataFlags
from utils import UserError, say

VAL_PORTION = 0.1  # of the training images, for --keep best
# (mean, deviation) as each space's reference programs have them. Other sets are measured.
_IMAGENET16 = np.divide([[122.68, 116.66, 104.01], [63.22, 61.26, 65.09]], 255)
NORMALISATION: dict[tuple[str, str], Any] = {
    ("darts", "cifar10"): [
        [0.49139968, 0.48215827, 0.44653124],
        [0.24703233, 0.24348505, 0.26158768],
    ],
    ("darts", "cifar100"): [[0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]],
    ("darts", "imagenet"): [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]],
    ("darts", "imagenet16-120"): _IMAGENET16,
    ("nb201", "cifar10"): np.divide([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]], 255),
    ("nb201", "cifar100"): np.divide([[129.3, 124.1, 112.4], [68.2, 65.4, 70.4]], 255),
    ("nb201", "imagenet16-120"): _IMAGENET16,
}
Arrays = tuple[Any, Any, list[str] | None]  # train's and test's (images, labels); the classes


@dataclass
class Source:
    """One split: a list of images, none of which is read yet."""

    names: np.ndarray  # a file's path inside the data set, or an array's row, such as train[12]
    labels: np.ndarray
    groups: np.ndarray  # names, or "" for an image in none
    origin: Any = None  # the data set's folder, or its arrays by name
    digests: dict[str, str] = field(default_factory=dict)  # by name, for those that have been read
    cache: dict[Any, Any] = field(default_factory=dict)  # by name and kind: see loading/leaks.py

    def __len__(self) -> int:
        return len(self.labels)

    def item(self, n: int) -> Any:
        """A file's whole path, or an image."""
        if isinstance(self.origin, Path):
            return os.path.join(self.origin, self.names[n])
        array, _, row = self.names[n].rpartition("[")
        return self.origin[array][int(row[:-1])]

    def subset(self, chosen: np.ndarray) -> Self:
        names, labels, groups = self.names[chosen], self.labels[chosen], self.groups[chosen]
        return replace(self, names=names, labels=labels, groups=groups)


@dataclass
class Catalog:
    """Which images are in which split. A run stores it."""

    classes: list[str]
    splits: dict[str, Source]  # train, and perhaps val and test
    listing: str = ""  # tells whether a data set still has the same images and labels
    drawn: list[str] = field(default_factory=list)  # the splits that were taken out of train
    scale: str | None = None  # of its arrays, if it has any: see loading/scales.py
    spec: dict[str, Any] | None = None  # the Spec that the run gives its images
    notes: list[str] = field(default_factory=list)  # for the opening lines
    left_out: list[str] = field(default_factory=list)  # likewise

    def holding_out(self, split: str, images: Source, held: np.ndarray) -> Self:
        """With these training images divided, by a mask, between train and a new split."""
        splits = self.splits | {"train": images.subset(~held), split: images.subset(held)}
        return replace(self, splits=splits, drawn=[*self.drawn, split])

    def within(self, origin: Any) -> Self:
        return replace(self, splits={k: replace(x, origin=origin) for k, x in self.splits.items()})


@dataclass
class Use:
    """What a run wants of a data set."""

    space: str = "darts"  # whose reference program gives the normalisation
    stored: Catalog | None = None  # the splits of a run that is resumed
    train_portion: float | None = None  # in a search, which validates on the rest and never tests
    needs_val: bool = False
    channels: int | None = None
    full_size: bool = True  # or else large images are shrunk further than in a training
    weights: Any = None  # the checkpoints.Classifier that it starts from


@dataclass
class Data:
    spec: Spec
    splits: dict[str, Split]
    catalog: Catalog
    fingerprint: str  # changes when the data does
    final_shape: tuple[int, ...]  # the images' shape in train_final.py, at its defaults
    # By which its training images are known again: see loading/leaks.py.
    seen: dict[str, Tensor] = field(default_factory=lambda: {"seen": torch.empty(0).long()})


def load(flags: DataFlags, device: torch.device, use: Use) -> Data:
    """Read a data set onto the device."""
    converts = flags.image_size or flags.groups or use.channels or use.weights
    if converts or not flags.named_set:
        utils.need("loading/", "using images of your own, resizing, grouping or fine-tuning")
        from loading import reading

        return reading.load(flags, device, use)
    found = named_splits(flags, use)
    images = {split: [*map(x.item, range(len(x)))] for split, x in found.splits.items()}
    pixels = {split: torch.from_numpy(np.array(x, order="C")) for split, x in images.items()}
    return on_device(flags, device, use, found, pixels)


def on_device(
    flags: DataFlags, device: torch.device, use: Use, found: Catalog, pixels: dict[str, Tensor]
) -> Data:
    shape = tuple(pixels["train"].shape[1:])
    if not found.spec:
        mean, std = normalisation(flags, use, pixels["train"])
        found = replace(found, spec=asdict(Spec(found.classes, shape, mean, std, scale="bytes")))
    spec = Spec(**found.spec or {})
    describe(flags, found, shape)
    if use.train_portion:
        pixels = {split: x for split, x in pixels.items() if split != "test"}
    labels = {split: torch.from_numpy(found.splits[split].labels).long() for split in pixels}
    splits = {k: Split(x, labels[k], spec, device) for k, x in pixels.items()}
    content = (part[split].numpy() for part in (labels, pixels) for split in sorted(pixels))
    return Data(spec, splits, found, fingerprint(found, content), shape)


def normalisation(flags: DataFlags, use: Use, pixels: Tensor) -> list[list[float]]:
    known = NORMALISATION.get((use.space, str(flags.dataset))) if pixels.shape[1] == 3 else None
    return measure(pixels) if known is None else np.array(known).tolist()


def measure(pixels: Tensor) -> list[list[float]]:
    """Each channel's mean and deviation, from about 2,000 of the images."""
    chosen = pixels[:: max(1, len(pixels) // 2000)]
    parts = [torch.var_mean(as_float(x).double(), (1, 2), correction=0) for x in chosen]
    variances, means = (torch.stack(values) for values in zip(*parts, strict=True))
    std = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    return [means.mean(0).tolist(), torch.where(std > 0, std, 1).tolist()]


def fingerprint(found: Catalog, content: Iterable[np.ndarray]) -> str:
    value = zlib.crc32(repr(found.classes).encode())
    for array in content:
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def describe(flags: DataFlags, found: Catalog, shape: tuple[int, ...]) -> None:
    classes, splits = found.classes, found.splits
    totals = ", ".join(f"{len(splits[x]):,} {x}" for x in ("train", "val", "test") if x in splits)
    counts = np.bincount(splits["train"].labels, minlength=len(classes))
    least, most = (f"{counts[n]:,} ({classes[n]})" for n in (counts.argmin(), counts.argmax()))
    sizes = f"from {least} to {most}" if np.ptp(counts) else f"{counts[0]:,}"
    say(f"data: {flags.dataset if isinstance(flags.dataset, str) else 'a Dataset'}: {totals}")
    say(f"  {len(classes)} classes: {', '.join(classes[:10])}{', ...' if classes[10:] else ''}")
    say(f"  training images a class: {sizes}")
    say(f"  {shape[1]}x{shape[2]} pixels, {shape[0]} channel{'s' if shape[0] > 1 else ''}")


# Drawing splits. No seed of a run enters, so all runs on a data set have the same.


def named_splits(flags: DataFlags, use: Use) -> Catalog:
    found = open_named(flags.dataset, Path(flags.data))
    if use.stored:
        return use.stored.within(found.splits["train"].origin)
    found = limited(found, flags.max_images)
    images = shuffled(found.splits["train"])
    if use.train_portion:
        held = ~first_of_each_class(images, use.train_portion, found.classes)
    elif use.needs_val:
        held = first_of_each_class(images, VAL_PORTION, found.classes)
    else:
        return found
    return found.holding_out("val", images, held)


def shuffled(images: Source) -> Source:
    return images.subset(np.random.default_rng(0).permutation(len(images)))


def _turns(labels: np.ndarray) -> np.ndarray:
    """For each image, how many of its class come before it."""
    by_class, turns = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    turns[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return turns


def first_of_each_class(images: Source, portion: float, classes: list[str]) -> np.ndarray:
    """A mask. Every class has some images inside it, and some outside."""
    counts = np.bincount(images.labels, minlength=len(classes))
    if counts.min() < 2:
        raise UserError(
            f"class {classes[counts.argmin()]!r} is too small to split: it has {counts.min()} "
            "training image left, and one more must be held out; add images, or raise --max_images"
        )
    return _turns(images.labels) < np.clip(np.rint(counts * portion), 1, counts - 1)[images.labels]


def limited(found: Catalog, most: int | None) -> Catalog:
    """With a class-balanced subset of each split."""
    if not most:
        return found
    if most < len(found.classes):
        raise UserError(f"--max_images {most} is fewer than the {len(found.classes)} classes")
    splits = {}
    for split, images in found.splits.items():
        images = shuffled(images)
        splits[split] = images.subset(np.argsort(_turns(images.labels), kind="stable")[:most])
    return replace(found, splits=splits)


# The named sets, as arrays of (images, channels, height, width) bytes.


def rows(array: str, count: int) -> np.ndarray:
    return np.array([f"{array}[{n}]" for n in range(count)], object)


def open_named(name: str, root: Path) -> Catalog:
    with utils.main_first():
        if name in ("cifar10", "cifar100", "shapes"):
            train, test, names = _shapes() if name == "shapes" else _cifar(name, root)
        else:
            utils.need("loading/", f"--dataset {name}")
            from loading import catalogs

            train, test, names = catalogs.named_arrays(name, root)
    origin, values, splits = {"train": train[0], "test": test[0]}, np.unique(train[1]), {}
    for split, labels in ("train", train[1]), ("test", test[1]):
        numbers, no_groups = np.searchsorted(values, labels), np.full(len(labels), "", object)
        splits[split] = Source(rows(split, len(labels)), numbers, no_groups, origin)
    return Catalog([names[n] if names else str(n) for n in values], splits, listing=name)


def _cifar(name: str, root: Path) -> Arrays:
    from torchvision import datasets  # slow to import

    kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    # torchvision checks each file's MD5 before it unpickles it. Damaged files are left as they are.
    unpacked, archive = root / kind.base_folder, root / kind.filename
    present = unpacked.exists()
    try:
        train, test = kind(root, True, download=not present), kind(root, False)
    except Exception as error:  # from the network, the archive or the check
        cause = f"{unpacked} is incomplete or damaged; remove it, or" if present else ""
        cause = cause or f"cannot download {name} ({error});"
        raise UserError(f"{cause} fetch {kind.url} and unpack it in {archive.parent}") from None
    first, second = ((x.data.transpose(0, 3, 1, 2), np.array(x.targets)) for x in (train, test))
    return first, second, train.classes


def _shapes() -> Arrays:
    """Five figures, filled or hollow, of any colour, size, place and angle, on noise and blots."""
    count, side = 5000, 16
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 10
    rows, columns = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")

    def uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (count, channels, 1, 1))

    def positions(reach: float) -> np.ndarray:  # each pixel as a complex number, from a centre
        return columns - uniform(-reach, reach) + 1j * (rows - uniform(-reach, reach))

    z = positions(0.2) * np.exp(1j * uniform(-0.4, 0.4)) / uniform(0.6, 0.85)
    x, y = abs(z.real), abs(z.imag)
    gauges = {  # 1 on the figure's edge, less inside
        "circle": abs(z),
        "square": 1.2 * np.maximum(x, y),
        "triangle": np.maximum(1.6 * z.imag, 1.5 * x - 0.9 * z.imag),
        "cross": np.maximum(np.maximum(x, y), 2.2 * np.minimum(x, y)),
        "bar": np.maximum(0.9 * x, 2 * y),
    }
    gauge = np.stack(list(gauges.values()))[labels // 2, np.arange(count)]
    hole = (labels % 2).reshape(-1, 1, 1, 1) * np.clip(8 * (0.6 - gauge), 0, 1)
    images = uniform(0, 0.4, 3) + uniform(0.25, 0.6, 3) * (np.clip(8 * (1 - gauge), 0, 1) - hole)
    for _ in range(2):
        images += uniform(-0.3, 0.3, 3) * (abs(positions(1)) < 0.25)
    images = (255 * np.clip(images + rng.normal(0, 0.06, images.shape), 0, 1)).astype(np.uint8)
    names = [f"{style} {figure}" for figure in gauges for style in ("filled", "hollow")]
    return (images[:4000], labels[:4000]), (images[4000:], labels[4000:]), names
