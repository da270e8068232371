"""Converts a user's images, in any form, to the shape that a network takes.

An image here is a (channels, height, width) tensor of bytes, or of floats in which 1 is white.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from loading import decoding
from runtime.batches import InputSpec
from runtime.datasets import ImageList
from utils import UserError


def paths(images: ImageList) -> list[str]:
    """Return the paths of a split's files, or [] if its images are arrays."""
    return list(map(images.item, range(len(images)))) if isinstance(images.origin, Path) else []


def keep_decoded(images: ImageList, name: str, pixels: Tensor) -> None:
    """Keep an image for its next reading. As bytes it takes far less memory than as a tensor."""
    array = pixels.numpy()
    images.cache[name, "pixels"] = array.tobytes(), array.dtype, array.shape


def read(images: ImageList, n: int, flatten: bool, share: decoding.Share | None = None) -> Tensor:
    if (decoded := images.cache.pop((images.names[n], "pixels"), None)) is not None:
        content, dtype, shape = decoded
        return torch.from_numpy(np.frombuffer(bytearray(content), dtype).reshape(shape))
    if isinstance(item := images.item(n), str):
        return _checked(decoding.read(item, flatten, share), item)
    return as_image(item, f"the image {images.names[n]}", flatten)


def prepared(image: Any, spec: InputSpec, name: str = "an image") -> Tensor:
    """Prepare a path, a PIL image or a tensor as a network's test image, but for normalising it."""
    if isinstance(image, str):
        name, image = image, decoding.read(image, spec.flatten, partial(_needed, spec), spec.scale)
    elif isinstance(image, Image.Image):
        image = decoding.pixels(image, spec.flatten, spec.scale)
    (channels, height, width), (_, rows, columns) = spec.shape, image.shape
    if spec.resize == "never" and not 0.9 < rows / columns * width / height < 1.1:
        raise UserError(
            f"{name} has the shape {rows}x{columns}, where the Dataset gave {height}x{width}: "
            "pass it through that Dataset's transform, or give --resize stretch or crop"
        )
    return with_channels(fit(_checked(image, name), spec), channels)


def read_prepared(images: ImageList, n: int, spec: InputSpec) -> Tensor:
    on_disk = isinstance(images.origin, Path)
    return prepared(images.item(n) if on_disk else read(images, n, spec.flatten), spec)


def _needed(spec: InputSpec, height: int, width: int) -> float:
    """Return the share of a test image's resolution that must be decoded."""
    return spec.zoom * max(spec.shape[1] / height, spec.shape[2] / width) if spec.draft else 1


def as_image(image: Any, name: str, flatten: bool = False) -> Tensor:
    """Convert a PIL image, or an array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return _checked(decoding.pixels(image, flatten), name)
    x = image.detach().cpu() if isinstance(image, Tensor) else np.asarray(image)
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.array(x, np.uint8 if x.dtype == np.uint8 else np.float32))
    if x.dim() not in (2, 3):
        raise UserError(f"{name} has shape {tuple(x.shape)}, which is not an image's")
    x = x[None] if x.dim() == 2 else x.permute(2, 0, 1) if _channels_last(x.shape) else x
    return _checked(x if x.dtype == torch.uint8 else x.float(), name)


def _channels_last(shape: Sequence[int]) -> bool:
    """Guess where the channels are. An axis under 8 is no side, and two equal axes are sides."""
    first, middle, last = shape
    if min(first, last) >= 8 and middle in (first, last):
        return first == middle
    return last <= first


def _checked(x: Tensor, name: str) -> Tensor:
    if x.is_floating_point() and not x.isfinite().all():
        raise UserError(f"{name} has NaN or infinite pixels")
    return x


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Convert grey to colour, or colour to grey."""
    if len(x) == channels or len(x) == 1:
        return x.expand(channels, -1, -1)
    if (len(x), channels) != (3, 1):
        raise UserError(f"an image has {len(x)} channels where {channels} are needed")
    grey = (x * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)
    return grey if x.is_floating_point() else grey.round().to(x.dtype)


def fit(x: Tensor, spec: InputSpec) -> Tensor:
    """Stretch an image to the spec's shape, or resize it to cover that and crop its centre."""
    h, w = height, width = spec.shape[1:]
    if spec.resize == "crop":
        scale = spec.zoom * max(height / x.shape[1], width / x.shape[2])
        h, w = (int(side * scale + 1e-6) for side in x.shape[1:])
    if (h, w) != x.shape[1:]:
        x = F.interpolate(x[None], (h, w), mode="bilinear", antialias=True)[0]
    top, left = round((h - height) / 2), round((w - width) / 2)
    return x[:, top : top + height, left : left + width]
