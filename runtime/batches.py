"""Images as batches: kept on the device, normalised and augmented."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ZOOM = 256 / 224  # of ImageNet's test images
MIRRORS: dict[str, Callable[[Tensor], Tensor]] = {"left-right": lambda x: x.flip(-1)}
MIRRORS |= {"up-down": lambda x: x.flip(-2), "diagonal": lambda x: x.mT}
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
    scale: str | None = None  # how arrays are read: see loading/scales.py
    resize: str = "stretch"  # as the flag, or "never" for a file of another aspect ratio
    flatten: bool = False  # as the flag
    mirrors: list[str] | None = None  # that were chosen for these images; None is the papers' way

    def __post_init__(self) -> None:
        self.shape = tuple(self.shape)

    def moments(self, device: torch.device) -> Tensor:
        """The mean and the deviation: (2, channels, 1, 1)."""
        return torch.tensor([self.mean, self.std])[..., None, None].to(device)


@dataclass
class Augmentation:
    mirrors: Sequence[str]
    cutout: int  # the blanked square's side
    crop: bool = True
    padding: str = "black"  # or "edge"


def as_float(x: Tensor) -> Tensor:
    """An image is bytes, or floats in which 1 is white."""
    return x / 255 if x.dtype == torch.uint8 else x


def normalise(images: Tensor, moments: Tensor) -> Tensor:
    # Row by row, because a CPU is slow along an axis as short as the channels.
    x = images.permute(0, 2, 3, 1).contiguous().to(torch.float32, copy=True)
    rows = x.flatten(2).div_(255) if images.dtype == torch.uint8 else x.flatten(2)
    mean, deviation = moments.flatten(1).repeat(1, x.shape[2])
    rows.sub_(mean).div_(deviation)
    return x.permute(0, 3, 1, 2)


def crop(x: Tensor, padding: int, black: Tensor, edge: bool = False) -> Tensor:
    """A random window of each image, with a border of `black`, (channels, 1, 1), or its `edge`."""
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


class Split:
    """Labelled images that live on the device, as bytes where they came as bytes."""

    def __init__(self, pixels: Tensor, labels: Tensor, spec: Spec, device: torch.device) -> None:
        self.pixels, self.labels = pixels.to(device), labels.to(device)
        self.spec, self.device, self.moments = spec, device, spec.moments(device)
        # What the crop pads with. Floats may have any range, so there it is the mean.
        black = normalise(self.pixels.new_zeros(1, pixels.shape[1], 1, 1), self.moments)[0]
        self.black = torch.zeros_like(black) if pixels.is_floating_point() else black

    def __len__(self) -> int:
        return len(self.labels)

    def draw(self, count: int, balanced: bool, rng: np.random.Generator) -> Tensor:
        """`count` indices, with as few repeats as can be. If `balanced`, as many of each class."""
        labels = self.labels.cpu().numpy() if balanced else np.zeros(len(self))
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        drawn = [np.resize(rng.permutation(group), -(-count // len(groups))) for group in groups]
        return torch.from_numpy(rng.permutation(np.concatenate(drawn))[:count])

    def batches(self, indices: list[Tensor], augmentation: Augmentation | None = None) -> _Batches:
        """Normalised (images, labels) for each tensor of indices."""
        if not indices:
            return
        for batch in torch.cat(indices).to(self.device).split([len(i) for i in indices]):
            x = normalise(self.pixels[batch], self.moments)
            if augmentation:
                edge = augmentation.padding == "edge"
                x = crop(x, min(x.shape[2:]) // 8, self.black, edge) if augmentation.crop else x
                for name in augmentation.mirrors:
                    half = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
                    x = torch.where(half, MIRRORS[name](x), x)
                x = cutout(x, augmentation.cutout) if augmentation.cutout else x
            yield x.contiguous(memory_format=torch.channels_last), self.labels[batch]
