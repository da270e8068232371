"""Reading a split into one tensor: its shape, its scale, and whether it fits in memory."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import image_files
import named_sets
from flags import DataFlags
from formats import arrays
from image_files import Catalog, Source
from loading import splitting
from runtime import UserError, messages

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these


def examples(source: Source, share: Any = None) -> Iterator[Tensor]:
    """A few images from all over a split."""
    chosen = np.unique(np.linspace(0, len(source) - 1, 32).astype(int))
    return (source.read(n, share) for n in chosen)


def outlines(source: Source) -> list[Tensor]:
    """Their shapes and types alone: photographs are large."""
    return [x.to("meta") for x in examples(source)]


def dimensions(flags: DataFlags, side: int | None = None) -> tuple[int, tuple[int, ...]]:
    """The number of classes and the images' shape in train_final.py, from as little as tells."""
    if isinstance(flags.dataset, str) and flags.dataset in named_sets.SIZES:
        classes, own = named_sets.SIZES[flags.dataset]
        return classes, (1 if flags.dataset in named_sets.GREY else 3, side or own, side or own)
    found = splitting.open_splits(flags, torch.device("cpu"))
    return len(found.classes), shape_for(outlines(found.splits["train"]), side)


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


@messages.if_out_of_memory("lower --image_size or --max_images")
def read(source: Source, like: Tensor, may_widen: bool, check: Any) -> Tensor:
    """A split in one tensor. Its images are like `like`, until one has colour or finer values."""
    pixels = like.new_empty(len(source), *like.shape)
    for n in messages.Progress("reading the images")(range(len(source)), len(source)):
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


def scale(found: Catalog, pixels: Tensor) -> str:
    """Only arrays are ever divided by 255, so other images beyond 1 are measurements."""
    ends = torch.stack(pixels.aminmax()).numpy()
    sample = 65535 * pixels[:32].double()
    if (
        not found.scale
        and pixels.is_floating_point()
        and found.splits["train"].paths()
        and ends.max() <= 1
        and (sample - sample.round()).abs().max() < 0.01
    ):
        return "16 bits"
    return found.scale or ("bytes" if arrays.scale_of(ends) == "bytes" else "as is")


def fingerprint(found: Catalog, content: Iterable[Any], splits: Iterable[str] = ()) -> str:
    """Of the classes, the labels of these splits or else of all, and some content."""
    value = zlib.crc32(repr(found.classes).encode())
    for array in itertools.chain((found.splits[x].labels for x in splits or found.splits), content):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"
