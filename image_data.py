"""Data sets as a run sees them: split, sized, kept on the device, and augmented by the batch."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import image_files
import named_sets
import parallel
import utils
from flags import IN_MEMORY, NAMED_SETS, DataFlags
from formats import arrays, folders, legacy, summary
from image_files import Catalog, Source
from utils import UserError

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these
_TEST_PORTION, _VAL_PORTION = 0.2, 0.1  # of the training images, where such a split is missing


@dataclass
class Spec:
    """What a network takes and gives. A checkpoint stores it."""

    classes: list[str]
    shape: tuple[int, ...]  # (channels, height, width)
    mean: list[float]
    std: list[float]
    zoom: float = 1.0  # test images are resized to this multiple of the shape, then cropped
    draft: bool = False  # whether JPEGs are decoded no larger than that needs
    scale: str | None = None  # how arrays are read: see formats/arrays.py

    def prepare(self, image: Tensor) -> Tensor:
        """Any image, as a test image of this shape. It is not normalised yet."""
        channels, height, width = self.shape
        return image_files.with_channels(image_files.fit(image, height, width, self.zoom), channels)

    def _share(self, height: int, width: int) -> float:
        """How much of a test image's resolution is decoded."""
        return self.zoom * max(self.shape[1] / height, self.shape[2] / width) if self.draft else 1

    def moments(self, device: torch.device) -> Tensor:
        """The mean and the deviation: (2, channels, 1, 1)."""
        return torch.tensor([self.mean, self.std])[..., None, None].to(device)


@dataclass
class Augmentation:
    flip: bool
    cutout: int  # the blanked square's side
    crop: bool = True


def normalise(images: Tensor, moments: Tensor) -> Tensor:
    # Row by row, because a CPU is slow along an axis as short as the channels.
    x = images.permute(0, 2, 3, 1).contiguous().to(torch.float32, copy=True)
    rows = x.flatten(2).div_(255) if images.dtype == torch.uint8 else x.flatten(2)
    mean, deviation = moments.flatten(1).repeat(1, x.shape[2])
    rows.sub_(mean).div_(deviation)
    return x.permute(0, 3, 1, 2)


def crop(x: Tensor, padding: int, black: Tensor) -> Tensor:
    """A random window of each image, after a border of `black`, (channels, 1, 1), is added."""
    n, _, h, w = x.shape
    padded = F.pad(x - black, [padding] * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * padding + 1, (2, n, 1, 1), device=x.device)
    image, row, column = (torch.arange(size, device=x.device) for size in (n, h, w))
    windows = padded[image.view(-1, 1, 1), top + row.view(-1, 1), left + column]  # (n, h, w, C)
    return windows.permute(0, 3, 1, 2) + black


def flip(x: Tensor) -> Tensor:
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def cutout(x: Tensor, length: int) -> Tensor:
    """Zero a square around a random pixel of each image, clipped at the border."""

    def covered(side: int) -> Tensor:  # (n, 1, side)
        start = torch.randint(side, (len(x), 1, 1), device=x.device) - length // 2
        offset = torch.arange(side, device=x.device) - start
        return (offset >= 0) & (offset < length)

    return x.masked_fill(covered(x.shape[2])[..., None] & covered(x.shape[3])[:, :, None], 0)


class Images:
    """A split that lives on the device, as bytes where it came as bytes."""

    def __init__(self, pixels: Tensor, labels: Tensor, spec: Spec, device: torch.device) -> None:
        self.pixels, self.labels = pixels.to(device), labels.to(device)
        self.spec, self.device, self.moments = spec, device, spec.moments(device)
        # What the crop pads with. Floats may have any range, so there it is the mean.
        black = normalise(self.pixels.new_zeros(1, pixels.shape[1], 1, 1), self.moments)[0]
        self.black = torch.zeros_like(black) if pixels.is_floating_point() else black

    def __len__(self) -> int:
        return len(self.labels)

    def batches(
        self, indices: list[Tensor], augmentation: Augmentation | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Normalised (images, labels) for each tensor of indices."""
        if not indices:
            return
        for batch in torch.cat(indices).to(self.device).split([len(i) for i in indices]):
            x = normalise(self.pixels[batch], self.moments)
            if augmentation:
                x = crop(x, min(x.shape[2:]) // 8, self.black) if augmentation.crop else x
                x = flip(x) if augmentation.flip else x
                x = cutout(x, augmentation.cutout) if augmentation.cutout else x
            yield x.contiguous(memory_format=torch.channels_last), self.labels[batch]


class _Subset:
    """Some images of a split, perhaps with repeats, as a split."""

    def __init__(self, images: Any, chosen: Tensor) -> None:
        self.images, self.chosen = images, chosen
        self.spec, self.device, self.labels = images.spec, images.device, images.labels[chosen]

    def __len__(self) -> int:
        return len(self.chosen)

    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> Any:
        return self.images.batches([self.chosen[i] for i in indices], augmentation)


def _draw(images: Any, count: int, balanced: bool, rng: np.random.Generator) -> _Subset:
    """`count` images, with as few repeats as can be. If `balanced`, as many of each class."""
    labels = images.labels.cpu().numpy()
    groups = [np.arange(len(labels))]
    if balanced:
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    drawn = [np.resize(rng.permutation(group), -(-count // len(groups))) for group in groups]
    return _Subset(images, torch.from_numpy(rng.permutation(np.concatenate(drawn))[:count]))


@dataclass
class Data:
    spec: Spec
    splits: dict[str, Any]  # train, test and, for a search, val
    fingerprint: str  # changes when the data does
    final_shape: tuple[int, ...] = ()  # the images' shape in train_final.py, at its defaults
    # Where we drew the test images: the contents of the others, so that none is ever tested on.
    seen: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))


def _memory(device: torch.device) -> float:
    """The bytes that images may take: half of the job's, or of the GPU's."""
    limits = [parallel._memory()]
    if device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory)
    return min(limits) / 2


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
    order = np.argsort(source._names(), kind="stable") if by_name else None
    order, turn = _balanced_order(source.labels, order)
    first = turn < np.clip(np.rint(counts * portion), 1, counts - 1)[source.labels[order]]
    return source.subset(order[first]), source.subset(order[~first])


def _open(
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
        return image_files._catalog(path, legacy.read(path), to_test)
    read = folders.read if path.is_dir() else arrays.from_npz
    return image_files._catalog(path, read(path, _memory(device), scale), to_test)


def _limit(found: Catalog, most: int | None) -> None:
    if most and most < len(found.classes):
        raise UserError(f"--max_images {most} is fewer than the {len(found.classes)} classes")
    for name, source in found.splits.items() if most else []:
        order, turn = _balanced_order(source.labels)
        found.splits[name] = source.subset(order[np.argsort(turn, kind="stable")[:most]])


def open_splits(flags: DataFlags, device: torch.device) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    found = _open(flags, device)
    splits = found.splits
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    elif "test" not in splits:
        splits["test"], splits["train"] = _divide(flags, found, _TEST_PORTION, "test")
        found.drawn = True
    _limit(found, flags.max_images)
    return found


def _for_training(flags: DataFlags, found: Catalog) -> Tensor:
    """Gives --keep best a val split if it needs one, and returns `Data.seen`."""
    splits, seen = found.splits, np.empty(0, np.int64)
    if found.drawn:  # a test image that has a copy among the others stays one
        seen = np.setdiff1d(splits["train"]._contents(), splits["test"]._contents())
    if getattr(flags, "keep", None) == "best" and "val" not in splits:
        splits["val"], splits["train"] = _divide(flags, found, _VAL_PORTION, "validate", False)
    return torch.from_numpy(seen)


def _examples(source: Source, share: Any = None) -> Iterator[Tensor]:
    chosen = np.unique(np.linspace(0, len(source) - 1, 32).astype(int))
    return (source._read(n, share) for n in chosen)


def sample(source: Source) -> list[Tensor]:
    """A few images from all over a split."""
    return list(_examples(source))


def _outlines(source: Source) -> list[Tensor]:
    """Their shapes and types alone: photographs are large."""
    return [x.to("meta") for x in _examples(source)]


def _dimensions(flags: DataFlags, side: int | None = None) -> tuple[int, tuple[int, ...]]:
    """The number of classes and the images' shape in train_final.py, from as little as tells."""
    if isinstance(flags.dataset, str) and flags.dataset in named_sets.SIZES:
        classes, own = named_sets.SIZES[flags.dataset]
        return classes, (1 if flags.dataset in named_sets._GREY else 3, side or own, side or own)
    found = open_splits(flags, torch.device("cpu"))
    return len(found.classes), shape_for(_outlines(found.splits["train"]), side)


def shape_for(examples: list[Tensor], side: int | None, limit: int = FINAL_SIDE) -> tuple[int, ...]:
    """(channels, height, width) with `side` as the shorter. Mixed sizes become squares."""
    sizes = [x.shape[1:] for x in examples]
    height, width = sizes[0]
    if len(set(sizes)) > 1:
        height = width = int(np.median([min(size) for size in sizes]))
    shorter = min(height, width)
    side = side or max(8, min(shorter, limit))
    return max(map(len, examples)), round(height * side / shorter), round(width * side / shorter)


def _check_memory(
    counts: list[int], classes: int, shape: tuple[int, ...], dtype: torch.dtype, memory: float
) -> None:
    each = int(np.prod(shape)) * dtype.itemsize
    if (needed := sum(counts) * each) > memory:
        side = int(min(shape[1:]) * (memory / needed) ** 0.5) - 1
        most = int(memory / each / len(counts))
        ways = [f"--image_size {side}"] if side >= 8 else []
        ways += [f"--max_images {most}"] if most >= 2 * classes else []  # enough to split
        raise UserError(
            f"the images need {needed / 1e9:.1f} GB and {memory / 1e9:.1f} GB fit in memory; "
            f"use {' or '.join(ways) or 'a smaller --image_size together with --max_images'}"
        )


@utils._if_out_of_memory("lower --image_size or --max_images")
def _read(source: Source, like: Tensor, may_widen: bool, check: Any) -> Tensor:
    """A split in one tensor. Its images are like `like`, until one has colour or finer values."""
    pixels = like.new_empty(len(source), *like.shape)
    for n in utils.Progress("reading the images")(range(len(source)), len(source)):
        x = image_files.fit(source[n], *like.shape[1:])
        if may_widen and pixels.shape[1] == 1 and len(x) > 1:
            check((len(x), *like.shape[1:]), pixels.dtype)
            pixels = pixels.repeat(1, len(x), 1, 1)
        if x.is_floating_point() and not pixels.is_floating_point():
            check(pixels.shape[1:], x.dtype)
            pixels = pixels / 255
        x = image_files.with_channels(x, pixels.shape[1])
        pixels[n] = image_files.as_float(x) if pixels.is_floating_point() else x
    return pixels


def measure(pixels: Tensor) -> list[list[float]]:
    """Each channel's mean and deviation, from about 2,000 of the images."""
    chosen = pixels[:: max(1, len(pixels) // 2000)]
    parts = [torch.var_mean(image_files.as_float(x).double(), (1, 2), correction=0) for x in chosen]
    variances, means = (torch.stack(values) for values in zip(*parts, strict=True))
    std = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    return [means.mean(0).tolist(), torch.where(std > 0, std, 1).tolist()]


def _scale(found: Catalog, pixels: Tensor) -> str:
    """Only arrays are ever divided by 255, so other images beyond 1 are measurements."""
    ends = torch.stack(pixels.aminmax()).numpy()
    return found.scale or ("bytes" if arrays.scale_of(ends) == "bytes" else "as is")


def fingerprint(found: Catalog, content: Iterable[Any]) -> str:
    value = zlib.crc32(repr(found.classes).encode())
    for array in itertools.chain((source.labels for source in found.splits.values()), content):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def _as_fingerprinted(flags: DataFlags, found: Catalog) -> Catalog:
    """A training's splits. evnas 0.1 did not read val."""
    splits = {name: x for name, x in found.splits.items() if name != "val" or flags.legacy != "all"}
    return Catalog(found.classes, splits)


def describe(flags: DataFlags, found: Catalog, spec: Spec, note: str) -> None:
    name = flags.dataset if isinstance(flags.dataset, str) else "a Dataset"
    paths = [path for source in found.splits.values() for path in source._paths()]
    labels = {split: source.labels for split, source in found.splits.items()}
    summary.describe(name, labels, spec.classes, spec.shape, note)
    summary.left_out(found.left_out, image_files._losses(paths) if utils.is_main() else [])


def load(
    flags: DataFlags,
    device: torch.device,
    space: str,
    train_portion: float | None = None,
    channels: int | None = None,
) -> Data:
    """Read a data set onto the device. With `train_portion` it is for a search, and has a val."""
    found = open_splits(flags, device)
    splits = found.splits
    examples = _outlines(splits["train"])
    sizes = [tuple(x.shape[1:]) for x in examples]
    shape = shape_for(examples, flags.image_size, SEARCH_SIDE if train_portion else FINAL_SIDE)
    if train_portion is None:
        seen = _for_training(flags, found)
    elif "val" not in splits:
        splits["train"], splits["val"] = _divide(flags, found, train_portion, "validate")
    else:  # shuffled, so that a race's first images are a fair sample
        splits["val"] = splits["val"].subset(_balanced_order(splits["val"].labels)[0])

    def check(shape: tuple[int, ...], dtype: torch.dtype) -> None:
        counts = [len(source) for source in splits.values()]
        _check_memory(counts, len(found.classes), shape, dtype, _memory(device))

    dtype = torch.float32 if any(x.is_floating_point() for x in examples) else torch.uint8
    shape = (channels or shape[0], *shape[1:])
    check(shape, dtype)
    train = _read(splits["train"], torch.empty(shape, dtype=dtype), channels is None, check)
    pixels = {
        name: train if name == "train" else _read(source, train[0], False, check)
        for name, source in splits.items()
    }
    known = named_sets.NORMALISATION.get((space, str(flags.dataset))) if shape[0] == 3 else None
    mean, std = measure(train) if known is None else np.array(known).tolist()
    spec = Spec(found.classes, tuple(train.shape[1:]), mean, std, scale=_scale(found, train))
    before = "mixed sizes" if len(set(sizes)) > 1 else "{}x{}".format(*sizes[0])
    describe(flags, found, spec, "" if set(sizes) == {shape[1:]} else f", resized from {before}")
    for name, x in pixels.items():
        summary.warn(name, map(image_files.as_float, x[:: max(1, len(x) // 256)]), mean, std)
    images = {
        name: Images(x, torch.from_numpy(splits[name].labels).long(), spec, device)
        for name, x in pixels.items()
        if name != "test" or train_portion is None  # a search only checks that they can be read
    }
    counted = found if train_portion else _as_fingerprinted(flags, found)
    content = [pixels[name].numpy() for name in images if name in counted.splits]
    final_shape = (spec.shape[0], *shape_for(examples, None)[1:])
    data = Data(spec, images, fingerprint(counted, content), final_shape)
    if train_portion is None:
        data.seen = seen
    return data
