"""Reads images from disk as they are needed, with ImageNet's augmentation.

Memory holds only the list of files and a few batches for each worker.
"""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

import utils
from loading import decoding, image_files, reading, scales, splitting
from loading.flags import channels_asked
from runtime import datasets, devices, extensions, named_sets
from runtime.batches import (
    MIRRORS,
    ZOOM,
    Augmentation,
    InputSpec,
    Split,
    as_float,
    cutout,
    normalise,
)
from runtime.datasets import Catalog, Data, DataRequest, ImageList
from utils import Progress, UserError

_Key = tuple[int, int, Augmentation | None]  # an image, a seed, and None in a test
_JITTER = [0.6, 1.4], [0.6, 1.4], [0.6, 1.4], [-0.2, 0.2]  # brightness, contrast, saturation, hue


class _Reader(Dataset[tuple[Tensor, int]]):
    """Each key carries a seed, so that the augmentation does not depend on the worker."""

    def __init__(self, source: ImageList, spec: InputSpec) -> None:
        self.source, self.spec = source, spec

    def __getitem__(self, key: _Key) -> tuple[Tensor, int]:
        n, seed, augmentation = key
        if augmentation is None:
            image = image_files.read_prepared(self.source, n, self.spec)
        else:
            with torch.random.fork_rng(devices=[]):
                image = self._augmented(n, utils.mix_seed(n, seed), augmentation)
        return image, int(self.source.labels[n])

    def _augmented(self, n: int, seed: int, augmentation: Augmentation) -> Tensor:
        from torchvision.transforms import v2  # slow to import, and only this needs it

        def box(height: int, width: int) -> tuple[int, int, int, int]:  # top, left and sides
            torch.default_generator.manual_seed(seed)
            like = torch.empty(height, width, device="meta")
            aspect = 1 if self.spec.resize == "crop" else width / height  # as the test stretches it
            aspects = aspect * 3 / 4, aspect * 4 / 3
            return v2.RandomResizedCrop.get_params(like, (0.08, 1), aspects)

        def share(height: int, width: int) -> float:
            if min(height, width) < 2 * min(sides):
                return 1  # no crop could do with half
            return max(a / b for a, b in zip(sides, box(height, width)[2:], strict=True))

        ops, (channels, *sides) = v2.functional, self.spec.shape
        if augmentation.crop:
            detail = share if self.spec.draft else None
            image = image_files.read(self.source, n, self.spec.flatten, detail)
            image = ops.resized_crop(image, *box(*image.shape[1:]), sides)
        else:
            torch.default_generator.manual_seed(seed)
            image = image_files.read_prepared(self.source, n, self.spec)
        image = image_files.with_channels(image, channels)
        for name in augmentation.mirrors:
            image = MIRRORS[name](image) if torch.rand(1) < 0.5 else image
        if len(image) not in (1, 3) or image.is_floating_point():  # jitter is for photographs
            return image
        order, *amounts = v2.ColorJitter.get_params(*_JITTER)
        if self.spec.draft and len(image) == 3:
            return _quick_jitter(image, order.tolist(), amounts)
        changes = ops.adjust_brightness, ops.adjust_contrast, ops.adjust_saturation, ops.adjust_hue
        for change in order.tolist():
            image = changes[change](image, amounts[change])
        return image


def _quick_jitter(image: Tensor, order: list[int], amounts: list[float]) -> Tensor:
    """Compute torchvision's ColorJitter, to within rounding, in a quarter of its time."""
    x = image.to(torch.float32, memory_format=torch.contiguous_format)
    for change in order:
        if change == 0:
            x.mul_(amounts[0])
        elif change == 3:
            x.copy_(torch.from_numpy(_turn_hue(x.numpy().astype(np.int16), amounts[3])))
        else:  # contrast moves away from the mean grey, and saturation from each pixel's own
            grey = (0.299 * x[0]).add_(x[1], alpha=0.587).add_(x[2], alpha=0.114)
            x.lerp_(grey.mean() if change == 1 else grey, 1 - amounts[change])
        x.clamp_(0, 255)
    return x.to(torch.uint8)


def _turn_hue(rgb: np.ndarray, turns: float) -> np.ndarray:
    red, green, blue = rgb
    top = rgb.max(0)
    span = top - rgb.min(0)
    # The hue is a place on a circle of 6 spans, with red at 0, green at 2 and blue at 4.
    place = np.where(top == green, blue - red + 2 * span, red - green + 4 * span)
    place = np.where(top == red, green - blue, place)
    place += np.rint(span * np.float32(6 * turns)).astype(np.int16)
    away = abs(np.stack([place, place - 2 * span, place - 4 * span]))
    away = np.minimum(away, abs(6 * span - away))
    # A channel is at the top within 1 span of its own place, and at the bottom beyond 2.
    return top - np.minimum(np.maximum(away, span) - span, span)


def _collate(pairs: list[tuple[Tensor, int]]) -> Any:
    """Keep a batch in bytes, which is a quarter of the traffic, unless it has finer images."""
    if any(image.is_floating_point() for image, _ in pairs):
        pairs = [(as_float(image), label) for image, label in pairs]
    return default_collate(pairs)


def _cores() -> int:
    """Return this process's share of the cores that its job may use."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return allowed // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class _SharedRows:
    """Some rows of an array, in memory that all workers share."""

    def __init__(self, array: np.ndarray, rows: list[int]) -> None:
        self.place_of = {row: place for place, row in enumerate(rows)}
        self.dtype, self.shape = array.dtype, array.shape[1:]
        as_bytes = np.ascontiguousarray(array[rows]).reshape(len(rows), -1).view(np.uint8)
        self.bytes = torch.from_numpy(as_bytes).share_memory_()

    def __getitem__(self, row: int) -> np.ndarray:
        return self.bytes[self.place_of[row]].numpy().view(self.dtype).reshape(self.shape)


def _in_shared_memory(images: ImageList) -> ImageList:
    """Return a split that holds only its own rows of the data set's arrays."""
    if not isinstance(images.origin, dict):
        return images
    rows: dict[str, list[int]] = {}
    for name in images.names:
        array, _, row = name.rpartition("[")
        rows.setdefault(array, []).append(int(row[:-1]))
    origin = {name: images.origin[name] for name in rows}
    arrays = {name: x for name, x in origin.items() if isinstance(x, np.ndarray)}
    shared = {name: _SharedRows(x, rows[name]) for name, x in arrays.items()}
    return replace(images, origin=origin | shared)


class _Keys:
    """Yields the batches of the current pass. The loader and its workers last over many passes."""

    batches: Iterable[list[_Key]] = ()

    def __iter__(self) -> Iterator[list[_Key]]:
        yield from self.batches


class Stream(Split):
    """A split that stays on disk."""

    def __init__(
        self, source: ImageList, spec: InputSpec, device: torch.device, workers: int | None
    ) -> None:
        self.source, self.spec, self.device = source, spec, device
        self.labels = torch.from_numpy(source.labels)
        self.workers = min(8, _cores()) if workers is None else workers
        if self.workers and device.type == "cpu" and extensions.has("backends/"):
            from backends import threads

            threads.sleep_when_crowded()  # or ours would spin on the workers' cores
        self._idle: list[Any] = []  # loaders: a second one starts only if two passes overlap

    def _loader(self) -> Any:
        # A fork shares the parent's memory. Any other worker is sent a copy of all that it needs.
        forks = sys.platform == "linux"  # where Python 3.14 no longer forks by default
        source = replace(self.source, cache={}, digests={})
        return DataLoader(
            _Reader(source if forks or not self.workers else _in_shared_memory(source), self.spec),
            multiprocessing_context="fork" if forks and self.workers else None,
            batch_sampler=_Keys(),
            num_workers=self.workers,
            collate_fn=_collate,
            worker_init_fn=utils.stop_quietly,
            persistent_workers=self.workers > 0,
            generator=torch.Generator(),  # or only a loader's first pass would draw from the run's
        )

    def batches(
        self, indices: list[Tensor], augmentation: Augmentation | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        seed = int(torch.randint(2**31, ()))
        loader = self._idle.pop() if self._idle else self._loader()
        loader.batch_sampler.batches = (
            [(n, seed, augmentation) for n in i.tolist()] for i in indices
        )
        moments, on_cuda = self.spec.moments(self.device), self.device.type == "cuda"
        try:
            for batch in loader:
                # Pinned here, since the loader's thread for that could break a CUDA recording.
                batch = [x.pin_memory() for x in batch] if on_cuda else batch
                # Apple's GPU would go on copying from memory that has been freed (pytorch#139550).
                images, labels = (x.to(self.device, non_blocking=on_cuda) for x in batch)
                x = normalise(images, moments)
                if augmentation and augmentation.cutout:
                    x = cutout(x, augmentation.cutout)
                yield x, labels
        except UserError as error:  # a worker's comes wrapped in its traceback
            raise UserError(str(error).split("UserError: ")[-1]) from None
        self._idle.append(loader)


def load(flags: Any, device: torch.device, request: DataRequest) -> Data:
    """Open a data set for streaming. Of ImageNet, only the files' headers are read beforehand."""
    catalog, parent = splitting.open_splits(flags, request)
    flatten = catalog.spec["flatten"] if catalog.spec else flags.flatten
    paths = [path for images in catalog.splits.values() for path in image_files.paths(images)]
    share = paths[devices.rank() :: devices.world_size()]
    for path in Progress("checking the files")(share, len(share)):
        decoding.read(path, flatten, header_only=True)
    if catalog.spec:
        spec = InputSpec(**catalog.spec)
    else:
        spec = measured(catalog, flags, channels_asked(flags), flatten)
        samples = {split: _sample(images, spec) for split, images in catalog.splits.items()}
        spec = reading.completed(spec, catalog, samples, flags, request, parent)
    datasets.describe(flags, catalog, spec.shape)
    utils.say("  cropped and resized as they are read")
    reading.describe(catalog, spec)
    splits: dict[str, Split] = {
        name: Stream(images, spec, device, flags.workers) for name, images in catalog.splits.items()
    }
    labels = [catalog.splits[split].labels for split in sorted(catalog.splits)]
    examples = (x.numpy() for x in reading.examples(catalog.splits["train"], flatten))
    fingerprint = datasets.fingerprint(catalog, itertools.chain(labels, examples))
    seen = reading.seen_in_training(catalog, flags, request, spec)
    return Data(spec, splits, replace(catalog, spec=asdict(spec)), fingerprint, spec.shape, seen)


def _sample(images: ImageList, spec: InputSpec) -> Tensor:
    places = reading.spread_over(images)
    return torch.stack([as_float(image_files.read_prepared(images, n, spec)) for n in places])


def measured(catalog: Catalog, flags: Any, channels: int | None, flatten: bool) -> InputSpec:
    """Return a new run's spec. Photographs get ImageNet's normalisation, and others their own."""
    train, side = catalog.splits["train"], flags.image_size or 224
    from_files = isinstance(train.origin, Path)
    channels = channels or (3 if from_files else len(image_files.read(train, 0, flatten)))
    shape = channels, side, side
    resize = flags.resize or ("crop" if splitting.is_published(catalog, flags) else "stretch")
    mean, std = named_sets.NORMALISATION["darts", "imagenet"]
    zoom = ZOOM if resize == "crop" else 1.0
    spec = InputSpec(catalog.classes, shape, mean, std, zoom, flags.draft, None, resize, flatten)
    examples = [image_files.prepared(x, spec).clone() for x in reading.examples(train, flatten)]
    pixels = torch.stack(list(map(as_float, examples)))
    if shape[0] != 3 or any(x.is_floating_point() for x in examples):
        spec.mean, spec.std = datasets.measure(pixels)
    return replace(spec, scale=catalog.scale or scales.of_decoded(pixels, from_files))
