"""A data set as batches: kept on the device, normalised and augmented. loading/ reads it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import image_files
import legacy
import named_sets
from flags import NAMED_SETS, DataFlags
from formats import summary
from loading import leaks, reading, splitting
from runtime import machine, messages, say

SEARCH_SIDE, FINAL_SIDE, shape_for = reading.SEARCH_SIDE, reading.FINAL_SIDE, reading.shape_for
open_splits, measure, fingerprint = splitting.open_splits, reading.measure, reading.fingerprint
_Batches = Iterator[tuple[Tensor, Tensor]]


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

    def share(self, height: int, width: int) -> float:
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
    padding: str = "black"  # or "edge"


def normalise(images: Tensor, moments: Tensor) -> Tensor:
    # Row by row, because a CPU is slow along an axis as short as the channels.
    x = images.permute(0, 2, 3, 1).contiguous().to(torch.float32, copy=True)
    rows = x.flatten(2).div_(255) if images.dtype == torch.uint8 else x.flatten(2)
    mean, deviation = moments.flatten(1).repeat(1, x.shape[2])
    rows.sub_(mean).div_(deviation)
    return x.permute(0, 3, 1, 2)


def crop(x: Tensor, padding: int, black: Tensor, edge: bool = False) -> Tensor:
    """A random window of each image, with a border of `black`, (channels, 1, 1), or its `edge`."""
    n, _, h, w = x.shape
    padded = F.pad(x - black, [padding] * 4, "replicate" if edge else "constant").permute(
        0, 2, 3, 1
    )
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


class Split(ABC):
    """Labelled images, which come in batches."""

    spec: Spec
    device: torch.device
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> _Batches:
        """Normalised (images, labels) for each tensor of indices."""

    def subset(self, chosen: Tensor) -> "Split":
        return _Subset(self, chosen)

    def draw(self, count: int, balanced: bool, rng: np.random.Generator) -> "Split":
        """`count` images, with as few repeats as can be. If `balanced`, as many of each class."""
        labels = self.labels.cpu().numpy() * bool(balanced)
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        drawn = [np.resize(rng.permutation(group), -(-count // len(groups))) for group in groups]
        return self.subset(torch.from_numpy(rng.permutation(np.concatenate(drawn))[:count]))


class Images(Split):
    """A split that lives on the device, as bytes where it came as bytes."""

    def __init__(self, pixels: Tensor, labels: Tensor, spec: Spec, device: torch.device) -> None:
        self.pixels, self.labels = pixels.to(device), labels.to(device)
        self.spec, self.device, self.moments = spec, device, spec.moments(device)
        # What the crop pads with. Floats may have any range, so there it is the mean.
        black = normalise(self.pixels.new_zeros(1, pixels.shape[1], 1, 1), self.moments)[0]
        self.black = torch.zeros_like(black) if pixels.is_floating_point() else black

    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> _Batches:
        if not indices:
            return
        for batch in torch.cat(indices).to(self.device).split([len(i) for i in indices]):
            x = normalise(self.pixels[batch], self.moments)
            if augmentation:
                edge = augmentation.padding == "edge"
                x = crop(x, min(x.shape[2:]) // 8, self.black, edge) if augmentation.crop else x
                x = flip(x) if augmentation.flip else x
                x = cutout(x, augmentation.cutout) if augmentation.cutout else x
            yield x.contiguous(memory_format=torch.channels_last), self.labels[batch]


class _Subset(Split):
    def __init__(self, images: Split, chosen: Tensor) -> None:
        self.images, self.chosen = images, chosen
        self.spec, self.device, self.labels = images.spec, images.device, images.labels[chosen]

    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> _Batches:
        return self.images.batches([self.chosen[i] for i in indices], augmentation)


@dataclass
class Data:
    spec: Spec
    splits: dict[str, Split]  # train, test and, for a search, val
    fingerprint: str  # changes when the data does
    final_shape: tuple[int, ...] = ()  # the images' shape in train_final.py, at its defaults
    # The contents of the images that are trained on, so that none is ever tested on.
    seen: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    drew_val: bool = False  # whether a search took its validation images from the training ones
    catalog: image_files.Catalog | None = None  # which the splits were read from


def sample(source: image_files.Source) -> list[Tensor]:
    return list(reading.examples(source))


def describe(flags: DataFlags, found: image_files.Catalog, spec: Spec, note: str) -> None:
    name = flags.dataset if isinstance(flags.dataset, str) else "a Dataset"
    paths = [path for source in found.splits.values() for path in source.paths()]
    labels = {split: source.labels for split, source in found.splits.items()}
    summary.describe(name, labels, spec.classes, spec.shape, note)
    for line in dict.fromkeys(found.notes):
        say(f"  {line}")
    summary.doubts(labels, spec.classes)
    summary.left_out(found.left_out, image_files.losses(paths) if messages.is_main() else [])


def load(
    flags: DataFlags,
    device: torch.device,
    space: str,
    train_portion: float | None = None,
    channels: int | None = None,
    to_search: bool | None = None,
    full_size: bool = False,
) -> Data:
    """Read a data set onto the device, for a training or, without its test images, `to_search`.

    A search shrinks large images further than a training does, unless it needs their `full_size`.
    """
    to_search = train_portion is not None if to_search is None else to_search  # as released
    found, seen = splitting.open_splits(flags, device), torch.empty(0, dtype=torch.long)
    splits = found.splits
    examples = reading.outlines(splits["train"])
    sizes = [tuple(x.shape[1:]) for x in examples]
    shape = shape_for(
        examples, flags.image_size, SEARCH_SIDE if to_search and not full_size else FINAL_SIDE
    )
    own = not (isinstance(flags.dataset, str) and flags.dataset in NAMED_SETS)
    drew_val = to_search and "val" not in splits
    if to_search:
        splitting.for_search(flags, found, train_portion or 0.5)
    else:
        seen = splitting.for_training(flags, found, remember=own and not flags.old_rules)
    counts, memory = [*map(len, splits.values())], machine.memory_for_images(device)
    check = partial(reading.check_memory, counts, len(found.classes), memory=memory)
    dtype = torch.float32 if any(x.is_floating_point() for x in examples) else torch.uint8
    shape = (channels or shape[0], *shape[1:])
    check(shape, dtype)
    train = reading.read(splits["train"], torch.empty(shape, dtype=dtype), channels is None, check)
    pixels = {
        name: train if name == "train" else reading.read(source, train[0], False, check)
        for name, source in splits.items()
    }
    if own:  # a published set keeps its published splits
        dropped = leaks.settle(found, pixels, may_drop=not flags.old_rules)
        seen = torch.cat([seen, torch.from_numpy(dropped)])
    known = named_sets.NORMALISATION.get((space, str(flags.dataset))) if shape[0] == 3 else None
    mean, std = measure(train) if known is None else np.array(known).tolist()
    spec = Spec(found.classes, tuple(train.shape[1:]), mean, std, scale=reading.scale(found, train))
    before = "mixed sizes" if len(set(sizes)) > 1 else "{}x{}".format(*sizes[0])
    describe(flags, found, spec, "" if set(sizes) == {shape[1:]} else f", resized from {before}")
    for name, x in pixels.items():
        summary.warn(name, map(image_files.as_float, x[:: max(1, len(x) // 256)]), mean, std)
    images: dict[str, Split] = {
        name: Images(x, torch.from_numpy(splits[name].labels).long(), spec, device)
        for name, x in pixels.items()
        if name != "test" or not to_search  # a search only checks that they can be read
    }
    counted = [*splits] if to_search else legacy.fingerprinted(flags.legacy, splits)
    content = [pixels[name].numpy() for name in images if name in counted]
    final_shape = spec.shape if full_size else (spec.shape[0], *shape_for(examples, None)[1:])
    return Data(
        spec, images, fingerprint(found, content, counted), final_shape, seen, drew_val, found
    )
