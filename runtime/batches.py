"""Batches of images: how they are kept on the device, normalised and augmented."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ZOOM = 256 / 224  # ImageNet's test images are resized to 256 pixels, and cropped to 224
MIRRORS: dict[str, Callable[[Tensor], Tensor]] = {
    "left-right": lambda x: x.flip(-1),
    "up-down": lambda x: x.flip(-2),
    "diagonal": lambda x: x.mT,
}
Batches = Iterator[tuple[Tensor, Tensor]]  # of (images, labels)


@dataclass
class InputSpec:
    """The images that a network takes, and the classes that it gives. A checkpoint stores it."""

    classes: list[str]
    shape: tuple[int, ...]  # (channels, height, width)
    mean: list[float]
    std: list[float]
    zoom: float = 1.0  # test images are resized to this multiple of the shape, then cropped
    draft: bool = False  # whether large JPEGs are decoded at a reduced size
    scale: str | None = None  # how arrays are read: see loading/scales.py
    resize: str = "stretch"  # as --resize; "never" refuses a file of another aspect ratio
    flatten: bool = False  # as --flatten
    mirrors: list[str] | None = None  # the flips chosen for these images; None is left-right

    def __post_init__(self) -> None:
        self.shape = tuple(self.shape)

    def moments(self, device: torch.device) -> Tensor:
        """Return the mean and the standard deviation, as a (2, channels, 1, 1) tensor."""
        return torch.tensor([self.mean, self.std])[..., None, None].to(device)


@dataclass
class Augmentation:
    mirrors: Sequence[str]
    cutout: int  # the blanked square's side
    crop: bool = True
    padding: str = "black"  # or "edge"


def as_float(x: Tensor) -> Tensor:
    """Return an image as floats in which 1 is white. It may have come as bytes."""
    return x / 255 if x.dtype == torch.uint8 else x


def normalise(images: Tensor, moments: Tensor) -> Tensor:
    # Row by row, because a CPU is slow along an axis as short as the channels.
    x = images.permute(0, 2, 3, 1).contiguous().to(torch.float32, copy=True)
    rows = x.flatten(2).div_(255) if images.dtype == torch.uint8 else x.flatten(2)
    mean, std = moments.flatten(1).repeat(1, x.shape[2])
    rows.sub_(mean).div_(std)
    return x.permute(0, 3, 1, 2)


def crop(x: Tensor, padding: int, black: Tensor, edge: bool = False) -> Tensor:
    """Pad each image with `black`, (channels, 1, 1), or with its edge, and crop it at random."""
    (n, C, h, w), border = x.shape, [padding] * 4
    padded = F.pad(x, border, "replicate") if edge else F.pad(x - black, border) + black
    top, left = torch.randint(2 * padding + 1, (2, n, 1, 1), device=x.device)
    row, along = (torch.arange(size, device=x.device) for size in (h, w * C))
    places = ((top + row.view(-1, 1)) * padded.shape[3] + left) * C + along  # (n, h, w * C)
    windows = padded.permute(0, 2, 3, 1).flatten(1).gather(1, places.flatten(1))
    return windows.view(n, h, w, C).permute(0, 3, 1, 2)


def cutout(x: Tensor, length: int) -> Tensor:
    """Zero a square around a random pixel of each image, clipped at the border."""

    def covered(side: int) -> Tensor:  # (n, 1, side)
        start = torch.randint(side, (len(x), 1, 1), device=x.device) - length // 2
        offset = torch.arange(side, device=x.device) - start
        return (offset >= 0) & (offset < length)

    return x.masked_fill(covered(x.shape[2])[..., None] & covered(x.shape[3])[:, :, None], 0)


class Split(ABC):
    """The labelled images of the train, val or test split."""

    labels: Tensor
    spec: InputSpec
    device: torch.device

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> Batches:
        """Yield normalised (images, labels) on the device, one batch for each tensor of indices."""

    def draw(self, count: int, balanced: bool, rng: np.random.Generator) -> Tensor:
        """Draw `count` indices with few repeats. If `balanced`, every class gets equally many."""
        labels = self.labels.cpu().numpy() if balanced else np.zeros(len(self))
        classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        each = math.ceil(count / len(classes))
        drawn = [np.resize(rng.permutation(members), each) for members in classes]
        return torch.from_numpy(rng.permutation(np.concatenate(drawn))[:count])


class TensorSplit(Split):
    """A split that is kept on the device, as bytes if its images came as bytes."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, spec: InputSpec, device: torch.device
    ) -> None:
        self.pixels, self.labels = pixels.to(device), labels.to(device)
        self.spec, self.device, self.moments = spec, device, spec.moments(device)
        # What the crop pads with. Floats may have any range, so there it is the mean.
        black = normalise(self.pixels.new_zeros(1, pixels.shape[1], 1, 1), self.moments)[0]
        self.black = torch.zeros_like(black) if pixels.is_floating_point() else black

    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> Batches:
        if not indices:
            return
        for batch in torch.cat(indices).to(self.device).split([len(i) for i in indices]):
            x = normalise(self.pixels[batch], self.moments)
            if augmentation:
                x = self._augmented(x, augmentation)
            yield x.contiguous(memory_format=torch.channels_last), self.labels[batch]

    def _augmented(self, x: Tensor, augmentation: Augmentation) -> Tensor:
        if augmentation.crop:
            x = crop(x, min(x.shape[2:]) // 8, self.black, edge=augmentation.padding == "edge")
        for name in augmentation.mirrors:
            flipped = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
            x = torch.where(flipped, MIRRORS[name](x), x)
        if augmentation.cutout:
            x = cutout(x, augmentation.cutout)
        return x
