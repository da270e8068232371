"""Reading a data set into memory: its images' shape, their scale, and whether they fit."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from loading import catalogs, image_files, inheritance, leaks, mirrors, scales, splitting, summary
from loading.inheritance import Earlier
from runtime import datasets
from runtime.batches import Spec, as_float
from runtime.datasets import Catalog, Data, Source, Use
from runtime.flags import DataFlags
from utils import UserError

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these


def load(flags: DataFlags, device: torch.device, use: Use) -> Data:
    earlier = None if use.stored else inheritance.earlier_of(flags)
    found = splitting.open_splits(flags, use, earlier)
    spec = Spec(**found.spec) if found.spec else _planned(found, flags, use)
    sides = [x.shape[1:] for x in examples(found.splits["train"], spec.flatten)]
    final_sides = sides_for(sides, None, FINAL_SIDE, spec.resize)
    chooses_network = use.train_portion and use.full_size
    if chooses_network and not flags.image_size and spec.shape[1:] != final_sides:
        raise UserError("that search shrank its images: choose among networks in a new one")
    may_widen = not (found.spec or use.channels)
    pixels = decode(found, spec, may_widen, catalogs.memory_for_images(device))
    if not found.spec:
        spec = _measured(spec, found, pixels["train"], flags, use)
        check_scales(spec, {split: x[spread_over(x)] for split, x in pixels.items()})
        spec = with_mirrors(spec, found, flags, earlier)
    data = datasets.on_device(flags, device, use, replace(found, spec=asdict(spec)), pixels)
    if {*sides} != {spec.shape[1:]}:
        before = "mixed sizes" if len({*sides}) > 1 else "{}x{}".format(*sides[0])
        utils.say(f"  resized from {before}{' and cropped' if spec.resize == 'crop' else ''}")
    describe(found, spec)
    data.seen = seen_in_training(found, flags, use, spec)
    if use.train_portion and not use.full_size:
        data.final_shape = (spec.shape[0], *final_sides)
    return data


def _planned(found: Catalog, flags: DataFlags, use: Use) -> Spec:
    """A new run's, as far as a few images tell."""
    shapes = [x.shape for x in examples(found.splits["train"], flags.flatten)]
    kept = use.weights.spec if inheritance.shares_classes(found, use.weights) else None
    # A Dataset's images may have been cropped or stretched, which we could not repeat for a file.
    transformed = not isinstance(flags.dataset, str) and len({*shapes}) == 1
    resize = flags.resize or ("never" if transformed else "stretch")
    if kept and kept.resize == "crop" and not flags.resize:
        resize = "crop"
    limit = FINAL_SIDE if use.full_size else SEARCH_SIDE
    sides = sides_for([shape[1:] for shape in shapes], flags.image_size, limit, resize)
    if kept and flags.image_size == min(kept.shape[1:]):
        sides = kept.shape[1:]
    shape = (use.channels or max(shapes)[0], *sides)
    return Spec(found.classes, shape, [], [], resize=resize, flatten=flags.flatten)


def _measured(spec: Spec, found: Catalog, train: Tensor, flags: DataFlags, use: Use) -> Spec:
    """With its channels, its scale and its normalisation."""
    from_files = isinstance(found.splits["train"].origin, Path)
    scale = found.scale or scales.of_decoded(train, from_files)
    mean, std = datasets.normalisation(flags, use, train)
    spec = replace(spec, shape=tuple(train.shape[1:]), mean=mean, std=std, scale=scale)
    return keeping_scale(spec, found, use)


def keeping_scale(spec: Spec, found: Catalog, use: Use) -> Spec:
    """Weights that keep their classes keep their normalisation, whatever is in this batch."""
    if not inheritance.shares_classes(found, use.weights):
        return spec
    kept = use.weights.spec
    return replace(spec, mean=kept.mean, std=kept.std, scale=kept.scale or spec.scale)


def check_scales(spec: Spec, samples: dict[str, Tensor]) -> None:
    for split, images in samples.items():
        scales.check(list(images), spec, f"the {split} images")


def with_mirrors(spec: Spec, found: Catalog, flags: Any, earlier: Earlier | None) -> Spec:
    """Those that were asked for, or that an earlier run chose, or else those that are measured."""
    if flags.no_flip or flags.mirror:
        return replace(spec, mirrors=flags.mirrors(spec.shape))
    if splitting.is_published(found, flags):
        return spec
    square, train = spec.shape[1] == spec.shape[2], found.splits["train"]
    if earlier and (kept := earlier.mirrors(found)) is not None:
        return replace(spec, mirrors=[name for name in kept if square or name != "diagonal"])
    if not mirrors.can_tell(train.labels):
        return replace(spec, mirrors=[])
    chosen = mirrors.chosen(train.labels)
    images = (mirrors.shrunk(image_files.read_prepared(train, n, spec)) for n in chosen)
    safe = mirrors.measure(torch.stack(list(images)), train.labels[chosen], square)
    return replace(spec, mirrors=utils.gather(safe)[0])


def describe(found: Catalog, spec: Spec) -> None:
    summary.of(found)
    if spec.mirrors is not None:
        utils.say(f"  mirroring: {', '.join(spec.mirrors) or 'none'} (--mirror overrides that)")


def seen_in_training(found: Catalog, flags: DataFlags, use: Use, spec: Spec) -> leaks.Seen:
    """`Data.seen`. A search needs none."""
    parts = [(use.weights and use.weights.seen) or {"seen": torch.empty(0).long()}]
    if not (use.train_portion or splitting.is_published(found, flags)):
        ours = ["train", "val"] if "val" in found.drawn else ["train"]
        parts += [leaks.known_by(found.splits[x], found.classes, spec.flatten) for x in ours]
    return leaks.together(parts)


def decode(found: Catalog, spec: Spec, may_widen: bool, memory: float) -> dict[str, Tensor]:
    """Each split as one tensor. It may have more channels than the spec, if it `may_widen`."""
    splits = found.splits
    finer = any(x.is_floating_point() for x in examples(splits["train"], spec.flatten))
    dtype = torch.float32 if finer else torch.uint8
    check = partial(check_memory, [*map(len, splits.values())], len(found.classes), memory=memory)
    check(spec.shape, dtype)
    train = _read(splits["train"], spec, torch.empty(spec.shape, dtype=dtype), may_widen, check)
    return {
        k: train if k == "train" else _read(x, spec, train[0], False, check)
        for k, x in splits.items()
    }


def spread_over(images: Source | Tensor) -> list[int]:
    """The places of a few images from all over a split."""
    return np.unique(np.linspace(0, len(images) - 1, 32).astype(int)).tolist()


def examples(images: Source, flatten: bool) -> Iterator[Tensor]:
    return (image_files.read(images, n, flatten) for n in spread_over(images))


def dimensions(flags: DataFlags, side: int | None = None) -> tuple[int, tuple[int, ...]]:
    """The number of classes and the images' shape in train_final.py, from as little as tells."""
    if flags.named_set:
        classes, own = catalogs.SIZES[flags.dataset]
        return classes, (1 if flags.dataset in catalogs.GREY else 3, side or own, side or own)
    found = catalogs.read(flags)
    return len(found.classes), _planned(found, replace(flags, image_size=side), Use()).shape


def sides_for(sizes: list[Any], side: int | None, limit: int, resize: str) -> tuple[int, ...]:
    """With `side` as the shorter. Mixed sizes become squares, unless they are long strips."""
    height, width = sizes[0]
    if len(set(sizes)) > 1:
        height, width = np.median(sizes, 0)
        if resize == "crop" or max(height, width) <= 1.8 * min(height, width):
            height = width = np.median([min(size) for size in sizes])
    shorter = int(min(height, width))
    side = side or max(8, min(shorter, limit))
    return tuple(round(int(length) * side / shorter) for length in (height, width))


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
def _read(source: Source, spec: Spec, like: Tensor, may_widen: bool, check: Any) -> Tensor:
    """A split in one tensor. Its images are like `like`, until one has colour or finer values."""
    pixels = like.new_empty(len(source), *like.shape)
    for n in utils.Progress("reading the images")(range(len(source)), len(source)):
        x = image_files.fit(image_files.read(source, n, spec.flatten), spec)
        if may_widen and pixels.shape[1] == 1 and len(x) > 1:
            check((len(x), *like.shape[1:]), pixels.dtype)
            pixels = pixels.repeat(1, len(x), 1, 1)
        if x.is_floating_point() and not pixels.is_floating_point():
            check(pixels.shape[1:], x.dtype)
            pixels = pixels / 255
        x = image_files.with_channels(x, pixels.shape[1])
        pixels[n] = as_float(x) if pixels.is_floating_point() else x
    return pixels
