"""Data sets as a run sees them: split, sized, kept on the device, and augmented by the batch."""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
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
from image_files import Catalog, Source
from utils import UserError

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these
_TEST_PORTION = 0.2


@dataclass
class Spec:
    """What a network takes and gives. A checkpoint stores it."""

    classes: list[str]
    shape: tuple[int, ...]  # (channels, height, width)
    mean: list[float]
    std: list[float]
    zoom: float = 1.0  # test images are resized to this multiple of the shape, then cropped
    draft: bool = False  # whether JPEGs are decoded no larger than that needs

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
        # Floats may have any range, so their darkest value stands in for black.
        darkest = self.pixels.amin((0, 2, 3), keepdim=True) * pixels.is_floating_point()
        self.black = normalise(darkest, self.moments)[0]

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
                x = crop(x, min(x.shape[2:]) // 8, self.black)
                x = flip(x) if augmentation.flip else x
                x = cutout(x, augmentation.cutout) if augmentation.cutout else x
            yield x.contiguous(memory_format=torch.channels_last), self.labels[batch]


@dataclass
class Data:
    spec: Spec
    splits: dict[str, Any]  # train, test and, for a search, val
    fingerprint: str  # changes when the data does
    final_shape: tuple[int, ...] = ()  # the images' shape in train_final.py, at its defaults


def _memory(device: torch.device) -> float:
    """The bytes that images may take: half of the machine's, the container's or the GPU's."""
    limits = [float("inf")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if (group := Path("/sys/fs/cgroup/memory.max")).exists() and group.read_text()[0].isdigit():
        limits.append(int(group.read_text()))
    limits = [min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))]
    if device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory)
    return min(limits) / 2


def _balanced_order(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A shuffle of the images, and each one's turn within its class.

    Its seed is fixed, not --seed, so that every run on a data set has the same splits.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    by_class = np.argsort(labels[order], kind="stable")
    ordered = labels[order][by_class]
    turn = np.empty(len(labels), int)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return order, turn


def _divide(source: Source, portion: float, classes: list[str], why: str) -> tuple[Source, Source]:
    """`portion` of each class, and the rest; each has at least one image of every class."""
    counts = np.bincount(source.labels, minlength=len(classes))
    if counts.min() < 2:
        raise UserError(
            f"class {classes[counts.argmin()]!r} is too small to split: it has {counts.min()} "
            f"training image left, and one more must {why}; add images or raise --max_images"
        )
    order, turn = _balanced_order(source.labels)
    first = turn < np.clip(np.rint(counts * portion), 1, counts - 1)[source.labels[order]]
    return source.subset(order[first]), source.subset(order[~first])


def open_splits(flags: DataFlags, device: torch.device) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    if not isinstance(flags.dataset, str):
        found = image_files.from_dataset(flags.dataset)
    elif flags.dataset == IN_MEMORY:
        raise UserError("that run's images were a Dataset object: pass it again, from Python")
    elif flags.dataset in NAMED_SETS:
        with parallel.main_first():
            found = named_sets.open_named(flags.dataset, Path(flags.data))
    elif (path := Path(flags.dataset)).is_dir():
        found = image_files.from_folder(path)
    elif path.is_file():
        found = image_files.from_npz(path, _memory(device))
    else:
        raise UserError(f"--dataset {path} does not exist and is none of {', '.join(NAMED_SETS)}")
    classes, splits = found.classes, found.splits
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    elif "test" not in splits:
        splits["test"], splits["train"] = _divide(splits["train"], _TEST_PORTION, classes, "test")
    if flags.max_images:
        if flags.max_images < len(classes):
            raise UserError(
                f"--max_images {flags.max_images} is fewer than the {len(classes)} classes"
            )
        for name, source in splits.items():
            order, turn = _balanced_order(source.labels)
            splits[name] = source.subset(order[np.argsort(turn, kind="stable")[: flags.max_images]])
    return found


def sample(source: Source) -> list[Tensor]:
    """A few images from all over a split."""
    return [source[n] for n in np.unique(np.linspace(0, len(source) - 1, 32).astype(int))]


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
    counts: list[int], shape: tuple[int, ...], dtype: torch.dtype, memory: float
) -> None:
    each = int(np.prod(shape)) * dtype.itemsize
    if (needed := sum(counts) * each) > memory:
        side = int(min(shape[1:]) * (memory / needed) ** 0.5) - 1
        smaller = f"--image_size {side} or " if side >= 8 else ""
        raise UserError(
            f"the images need {needed / 1e9:.1f} GB and {memory / 1e9:.1f} GB fit in memory; "
            f"use {smaller}--max_images {int(memory / each / len(counts))}"
        )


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


def fingerprint(found: Catalog, content: list[Any]) -> str:
    value = zlib.crc32(repr(found.classes).encode())
    for array in (*(source.labels for source in found.splits.values()), *content):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def describe(flags: DataFlags, found: Catalog, spec: Spec, note: str) -> None:
    counts = ", ".join(
        f"{len(found.splits[name]):,} {name}"
        for name in ("train", "val", "test")
        if name in found.splits
    )
    names = ", ".join(spec.classes[:10]) + (", ..." if len(spec.classes) > 10 else "")
    channels, height, width = spec.shape
    utils.say(f"data: {flags.dataset if isinstance(flags.dataset, str) else 'a Dataset'}: {counts}")
    utils.say(f"  {len(spec.classes)} classes: {names}")
    utils.say(f"  {height}x{width} pixels, {channels} channel{'s' * (channels > 1)}{note}")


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
    examples = sample(splits["train"])
    sizes = [tuple(x.shape[1:]) for x in examples]
    shape = shape_for(examples, flags.image_size, SEARCH_SIDE if train_portion else FINAL_SIDE)
    if train_portion is None:
        splits.pop("val", None)
    elif "val" not in splits:
        splits["train"], splits["val"] = _divide(
            splits["train"], train_portion, found.classes, "validate"
        )
    else:  # shuffled, so that a race's first images are a fair sample
        splits["val"] = splits["val"].subset(_balanced_order(splits["val"].labels)[0])

    def check(shape: tuple[int, ...], dtype: torch.dtype) -> None:
        _check_memory([len(source) for source in splits.values()], shape, dtype, _memory(device))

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
    spec = Spec(found.classes, tuple(train.shape[1:]), mean, std)
    before = "mixed sizes" if len(set(sizes)) > 1 else "{}x{}".format(*sizes[0])
    describe(flags, found, spec, "" if set(sizes) == {shape[1:]} else f", resized from {before}")
    images = {
        name: Images(x, torch.from_numpy(splits[name].labels).long(), spec, device)
        for name, x in pixels.items()
        if name != "test" or train_portion is None  # a search only checks that they can be read
    }
    content = [pixels[name].numpy() for name in images]
    final_shape = (spec.shape[0], *shape_for(examples, None)[1:])
    return Data(spec, images, fingerprint(found, content), final_shape)
