"""Reads a data set into memory, after working out its images' shape and whether they fit."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from loading import (
    catalogs,
    image_files,
    mirrors,
    other_named_sets,
    parent_run,
    scales,
    seen,
    splitting,
    summary,
)
from loading.flags import LoadingFlags, channels_asked
from loading.parent_run import ParentRun
from runtime import datasets, devices
from runtime.batches import InputSpec, as_float
from runtime.datasets import Catalog, Data, DataRequest, ImageList
from utils import UserError

SEARCH_SIDE, FINAL_SIDE = 32, 64  # without --image_size, larger images are shrunk to these


def load(flags: LoadingFlags, device: torch.device, request: DataRequest) -> Data:
    catalog, parent = splitting.open_splits(flags, request)
    spec = InputSpec(**catalog.spec) if catalog.spec else _planned(catalog, flags, request)
    sides = [x.shape[1:] for x in examples(catalog.splits["train"], spec.flatten)]
    final_sides = sides_for(sides, None, FINAL_SIDE, spec.resize)
    searches_networks = request.train_portion and request.full_size
    if searches_networks and not flags.image_size and spec.shape[1:] != final_sides:
        raise UserError(
            "that search shrank its images, so it cannot go on with whole networks: start a new one"
        )
    may_widen = not (catalog.spec or channels_asked(flags))
    pixels = decode(catalog, spec, may_widen, catalogs.memory_for_images(device))
    if not catalog.spec:
        spec = _measured(spec, catalog, pixels["train"], flags, request)
        samples = {split: x[spread_over(x)] for split, x in pixels.items()}
        spec = completed(spec, catalog, samples, flags, request, parent)
    data = datasets.on_device(flags, device, request, replace(catalog, spec=asdict(spec)), pixels)
    if {*sides} != {spec.shape[1:]}:
        before = "mixed sizes" if len({*sides}) > 1 else "{}x{}".format(*sides[0])
        utils.say(f"  resized from {before}{' and cropped' if spec.resize == 'crop' else ''}")
    describe(catalog, spec)
    data.seen = seen_in_training(catalog, flags, request, spec)
    if request.train_portion and not request.full_size:
        data.final_shape = (spec.shape[0], *final_sides)
    return data


def _planned(catalog: Catalog, flags: LoadingFlags, request: DataRequest) -> InputSpec:
    """Return a new run's spec, as far as a few images show it."""
    shapes = [x.shape for x in examples(catalog.splits["train"], flags.flatten)]
    inherited = (
        request.pretrained.spec if parent_run.shares_classes(catalog, request.pretrained) else None
    )
    # A Dataset's images may have been cropped or stretched, which we could not repeat for a file.
    transformed = not isinstance(flags.dataset, str) and len({*shapes}) == 1
    resize = flags.resize or ("never" if transformed else "stretch")
    if inherited and inherited.resize == "crop" and not flags.resize:
        resize = "crop"
    limit = FINAL_SIDE if request.full_size else SEARCH_SIDE
    sides = sides_for([shape[1:] for shape in shapes], flags.image_size, limit, resize)
    if inherited and flags.image_size == min(inherited.shape[1:]):
        sides = inherited.shape[1:]
    shape = (channels_asked(flags) or max(shapes)[0], *sides)
    return InputSpec(catalog.classes, shape, [], [], resize=resize, flatten=flags.flatten)


def _measured(
    spec: InputSpec, catalog: Catalog, train: Tensor, flags: LoadingFlags, request: DataRequest
) -> InputSpec:
    """Add the channels, the scale and the normalisation of the decoded training images."""
    from_files = isinstance(catalog.splits["train"].origin, Path)
    scale = catalog.scale or scales.of_decoded(train, from_files)
    mean, std = datasets.normalisation(flags, request, train)
    return replace(spec, shape=tuple(train.shape[1:]), mean=mean, std=std, scale=scale)


def completed(
    spec: InputSpec,
    catalog: Catalog,
    samples: dict[str, Tensor],
    flags: Any,
    request: DataRequest,
    parent: ParentRun | None,
) -> InputSpec:
    """Finish a new run's measured spec. `samples` has a few prepared images of each split."""
    if parent_run.shares_classes(catalog, request.pretrained):
        # A network that keeps its classes keeps its normalisation too, whatever these images are.
        old = request.pretrained.spec
        spec = replace(spec, mean=old.mean, std=old.std, scale=old.scale or spec.scale)
    for split, images in samples.items():
        scales.check(list(images), spec, f"the {split} images")
    return _with_mirrors(spec, catalog, flags, parent)


def _with_mirrors(
    spec: InputSpec, catalog: Catalog, flags: Any, parent: ParentRun | None
) -> InputSpec:
    """Add the flips that the user asked for, or that the parent run chose, or else measure them."""
    if flags.no_flip or flags.mirror:
        return replace(spec, mirrors=flags.mirrors(spec.shape))
    if splitting.is_published(catalog, flags):
        return spec
    if flags.as_is:
        return replace(spec, mirrors=[])
    if getattr(flags, "dry_run", False):  # measuring them takes a training
        return spec
    square, train = spec.shape[1] == spec.shape[2], catalog.splits["train"]
    if parent and (inherited := parent.mirrors(catalog)) is not None:
        return replace(spec, mirrors=[name for name in inherited if square or name != "diagonal"])
    if not mirrors.can_tell(train.labels):
        return replace(spec, mirrors=[])
    chosen = mirrors.chosen(train.labels)
    images = (mirrors.shrunk(image_files.read_prepared(train, n, spec)) for n in chosen)
    safe = mirrors.measure(torch.stack(list(images)), train.labels[chosen], square)
    return replace(spec, mirrors=devices.gather(safe)[0])


def describe(catalog: Catalog, spec: InputSpec) -> None:
    summary.of(catalog)
    if spec.mirrors is not None:
        utils.say(f"  mirroring: {', '.join(spec.mirrors) or 'none'} (--mirror overrides that)")


def seen_in_training(
    catalog: Catalog, flags: LoadingFlags, request: DataRequest, spec: InputSpec
) -> seen.Seen:
    """Return what the network will remember of this training and of all earlier ones."""
    parts = [(request.pretrained and request.pretrained.seen) or {"seen": torch.empty(0).long()}]
    if not (request.train_portion or splitting.is_published(catalog, flags)):
        ours = ["train", "val"] if "val" in catalog.drawn else ["train"]
        parts += [seen.of_training(catalog.splits[x], catalog.classes, spec.flatten) for x in ours]
        if "test" in catalog.splits:
            parts.append(seen.of_test(catalog.splits["test"]))
    return seen.together(parts)


def decode(catalog: Catalog, spec: InputSpec, may_widen: bool, memory: float) -> dict[str, Tensor]:
    """Decode each split into one tensor. If `may_widen`, grey becomes colour where needed."""
    splits = catalog.splits
    finer = any(x.is_floating_point() for x in examples(splits["train"], spec.flatten))
    dtype = torch.float32 if finer else torch.uint8
    check = partial(check_memory, [*map(len, splits.values())], len(catalog.classes), memory=memory)
    check(spec.shape, dtype)
    train = _read(splits["train"], spec, torch.empty(spec.shape, dtype=dtype), may_widen, check)
    return {
        k: train if k == "train" else _read(x, spec, train[0], False, check)
        for k, x in splits.items()
    }


def spread_over(images: ImageList | Tensor) -> list[int]:
    """Return the indices of a few images from all over a split."""
    return np.unique(np.linspace(0, len(images) - 1, 32).astype(int)).tolist()


def examples(images: ImageList, flatten: bool) -> Iterator[Tensor]:
    return (image_files.read(images, n, flatten) for n in spread_over(images))


def dimensions(flags: LoadingFlags, side: int | None = None) -> tuple[int, tuple[int, ...]]:
    """Return the number of classes and the images' shape in a training, reading few images."""
    if flags.named_set:
        classes, own = other_named_sets.SIZES[flags.dataset]
        return classes, (
            1 if flags.dataset in other_named_sets.GREY else 3,
            side or own,
            side or own,
        )
    catalog = catalogs.read(flags)
    return len(catalog.classes), _planned(
        catalog, replace(flags, image_size=side), DataRequest()
    ).shape


def sides_for(sizes: list[Any], side: int | None, limit: int, resize: str) -> tuple[int, ...]:
    """Return (height, width) with `side` as the shorter. Mixed sizes become square, unless long."""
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
def _read(source: ImageList, spec: InputSpec, like: Tensor, may_widen: bool, check: Any) -> Tensor:
    """Read a split into one tensor like `like`, which widens for colour or for finer values."""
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
