"""Reading a data set into memory: its images' shape, their scale, and whether they fit."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from loading import arrays, catalogs, image_files, leaks, splitting, summary
from runtime import datasets
from runtime.batches import as_float
from runtime.datasets import Catalog, Data, Source, Use
from runtime.flags import DataFlags
from utils import UserError

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these


def load(flags: DataFlags, device: torch.device, use: Use) -> Data:
    found = splitting.open_splits(flags, use)
    examples = _outlines(found.splits["train"])
    shrunk = found.shape and tuple(found.shape[1:]) != shape_for(examples, flags.image_size)[1:]
    if use.train_portion and use.full_size and shrunk:  # it is resumed with --finalists
        raise UserError("that search shrank its images: choose among networks in a new one")
    pixels = decode(found, flags.image_size, use, catalogs.memory_for_images(device))
    if not flags.named_set:  # a published set keeps its published splits
        found, pixels = leaks.without_repeats(found, pixels)
    data = datasets.on_device(flags, device, use, found, pixels)
    spec = data.spec
    spec.scale = scale(found, pixels["train"])
    if (sizes := {tuple(x.shape[1:]) for x in examples}) != {spec.shape[1:]}:
        before = "mixed sizes" if len(sizes) > 1 else "{}x{}".format(*min(sizes))
        utils.say(f"  resized from {before}")
    summary.of(found)
    for split, x in pixels.items():
        summary.warn(split, map(as_float, x[:: max(1, len(x) // 256)]), spec.mean, spec.std)
    if not flags.named_set:  # so that splits.csv has the digest of every image
        for images in found.splits.values():
            leaks.contents(images)
    data.seen = splitting.seen_in_training(found, use, remember=not flags.named_set)
    if use.train_portion and not use.full_size:
        data.final_shape = (spec.shape[0], *shape_for(examples, None)[1:])
    return data


def decode(found: Catalog, side: int | None, use: Use, memory: float) -> dict[str, Tensor]:
    """Each split as one tensor."""
    splits, examples = found.splits, _outlines(found.splits["train"])
    shape = found.shape or shape_for(examples, side, FINAL_SIDE if use.full_size else SEARCH_SIDE)
    shape = (use.channels or shape[0], *shape[1:])
    dtype = torch.float32 if any(x.is_floating_point() for x in examples) else torch.uint8
    check = partial(check_memory, [*map(len, splits.values())], len(found.classes), memory=memory)
    check(shape, dtype)
    train = _read(splits["train"], torch.empty(shape, dtype=dtype), use.channels is None, check)
    return {
        k: train if k == "train" else _read(x, train[0], False, check) for k, x in splits.items()
    }


def spread_over(images: Source) -> list[int]:
    """The places of a few images from all over a split."""
    return np.unique(np.linspace(0, len(images) - 1, 32).astype(int)).tolist()


def examples(images: Source) -> Iterator[Tensor]:
    return (image_files.read(images, n) for n in spread_over(images))


def _outlines(images: Source) -> list[Tensor]:
    """Their shapes and types alone: photographs are large."""
    return [x.to("meta") for x in examples(images)]


def dimensions(flags: DataFlags, side: int | None = None) -> tuple[int, tuple[int, ...]]:
    """The number of classes and the images' shape in train_final.py, from as little as tells."""
    if flags.named_set:
        classes, own = catalogs.SIZES[flags.dataset]
        return classes, (1 if flags.dataset in catalogs.GREY else 3, side or own, side or own)
    found = datasets.limited(splitting.with_test(flags), flags.max_images)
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


def check_memory(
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


@utils.if_out_of_memory("lower --image_size or --max_images")
def _read(source: Source, like: Tensor, may_widen: bool, check: Any) -> Tensor:
    """A split in one tensor. Its images are like `like`, until one has colour or finer values."""
    pixels = like.new_empty(len(source), *like.shape)
    for n in utils.Progress("reading the images")(range(len(source)), len(source)):
        x = image_files.fit(image_files.read(source, n), *like.shape[1:])
        if may_widen and pixels.shape[1] == 1 and len(x) > 1:
            check((len(x), *like.shape[1:]), pixels.dtype)
            pixels = pixels.repeat(1, len(x), 1, 1)
        if x.is_floating_point() and not pixels.is_floating_point():
            check(pixels.shape[1:], x.dtype)
            pixels = pixels / 255
        x = image_files.with_channels(x, pixels.shape[1])
        pixels[n] = as_float(x) if pixels.is_floating_point() else x
    return pixels


def scale(found: Catalog, pixels: Tensor) -> str:
    """Only arrays are ever divided by 255, so other images beyond 1 are measurements."""
    ends = torch.stack(pixels.aminmax()).numpy()
    sample = 65535 * pixels[:32].double()
    if (
        not found.scale
        and pixels.is_floating_point()
        and isinstance(found.splits["train"].origin, Path)
        and ends.max() <= 1
        and (sample - sample.round()).abs().max() < 0.01
    ):
        return "16 bits"
    return found.scale or ("bytes" if arrays.scale_of(ends) == "bytes" else "as is")
