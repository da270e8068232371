"""Decoding users' images, and bringing them to a network's shape.

An image is a (channels, height, width) tensor of bytes, or of floats in which 1 is white.
"""

import collections
import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from loading import arrays
from runtime.batches import Spec
from runtime.datasets import Source
from utils import UserError

_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"]  # not EPS: it is a program
_UPRIGHT = {  # for each of EXIF's orientations
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_Share = Callable[[int, int], float]  # of an image's height and width, how much detail is needed


def paths(images: Source) -> list[str]:
    """Of a split's files, if it has any."""
    return list(map(images.item, range(len(images)))) if isinstance(images.origin, Path) else []


def read(images: Source, n: int, share: _Share | None = None) -> Tensor:
    if isinstance(item := images.item(n), str):
        return read_image(item, share=share)
    return as_image(item, f"the image {images.names[n]}")


def prepared(image: Any, spec: Spec) -> Tensor:
    """A path or a tensor, as a test image of a network. It is not normalised yet."""
    channels, height, width = spec.shape
    if isinstance(image, str):
        image = read_image(image, share=partial(_needed, spec), scale=spec.scale)
    return with_channels(fit(image, height, width, spec.zoom), channels)


def read_prepared(images: Source, n: int, spec: Spec) -> Tensor:
    return prepared(images.item(n) if isinstance(images.origin, Path) else read(images, n), spec)


def _needed(spec: Spec, height: int, width: int) -> float:
    """How much of a test image's resolution is decoded."""
    return spec.zoom * max(spec.shape[1] / height, spec.shape[2] / width) if spec.draft else 1


def _open(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        # Some malformed EXIF stops Pillow from opening a good JPEG. Renamed, it is passed over.
        before, found, after = Path(path).read_bytes().partition(b"Exif\0\0")
        if not found:
            raise
        return Image.open(io.BytesIO(before + b"None\0\0" + after), formats=["JPEG"])


def read_image(
    path: str, header_only: bool = False, share: _Share | None = None, scale: str | None = None
) -> Any:
    """With `share`, a JPEG is decoded at a half, a quarter or an eighth where that is enough.

    `scale` is that of the network that will be given the image.
    """
    try:
        with _open(path) as image:
            if share and image.format in ("JPEG", "MPO"):
                width, height = image.size
                needed = share(width, height) if _orientation(image) > 4 else share(height, width)
                image.draft(None, (math.ceil(needed * width), math.ceil(needed * height)))
            pixels = None if header_only else _pixels(image, scale)
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"cannot read the image {path}: {error}") from None
    return None if pixels is None else _checked(pixels, path)


def losses(paths: list[str]) -> list[str]:
    """What reading these files leaves out, by their headers."""
    counts: collections.Counter[str] = collections.Counter()
    for path in (path for path in paths if not path.lower().endswith((".jpg", ".jpeg"))):
        with suppress(Exception), Image.open(path, formats=_FORMATS) as image:  # see read_image
            deep = image.mode[0] not in "IF" and bool(re.search(";16[BLN]", str(image.tile)))
            counts["the lower 8 of 16 bits in {:,} colour images"] += deep
            counts["{:,} further pages or frames"] += getattr(image, "n_frames", 1) - 1
    return [what.format(count) for what, count in counts.items() if count]


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # malformed EXIF can raise anything, and the picture is still good
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _pixels(image: Image.Image, scale: str | None = None) -> Tensor:
    image.load()  # which turns a TIFF upright
    if (orientation := _orientation(image)) > 1:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode[0] in "IF":  # 16-bit integers, or floats
        deep = torch.from_numpy(np.array(image, np.float32))[None]
        if scale in ("as is", "0 to 255"):  # it was trained on arrays of such numbers
            return torch.from_numpy(arrays.on_scale(deep.numpy(), scale))
        return deep if image.mode == "F" else deep / 65535
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = np.array(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    grey = all((x == x[:1]).all() for x in (rgb[:, ::16, ::16], rgb))  # a few pixels mostly tell
    return torch.from_numpy(rgb[:1] if grey else rgb)


def as_image(image: Any, name: str, scale: str | None = None) -> Tensor:
    """From a PIL image, or an array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return _checked(_pixels(image, scale), name)
    x = image.detach().cpu() if isinstance(image, Tensor) else np.asarray(image)
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.array(x, np.uint8 if x.dtype == np.uint8 else np.float32))
    if x.dim() not in (2, 3):
        raise UserError(f"{name} has shape {tuple(x.shape)}, which is not an image's")
    x = x[None] if x.dim() == 2 else x.permute(2, 0, 1) if _channels_last(x.shape) else x
    return _checked(x if x.dtype == torch.uint8 else x.float(), name)


def _channels_last(shape: Sequence[int]) -> bool:
    """Sides are at least 8. If that does not decide, a square image does, or the shorter axis."""
    first, middle, last = shape
    if min(first, last) >= 8 and middle in (first, last):
        return first == middle
    return last <= first


def _checked(x: Tensor, name: str) -> Tensor:
    if x.is_floating_point() and not x.isfinite().all():
        raise UserError(f"{name} has NaN or infinite pixels")
    return x


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Grey to colour, or colour to grey."""
    if len(x) == channels or len(x) == 1:
        return x.expand(channels, -1, -1)
    if (len(x), channels) != (3, 1):
        raise UserError(f"an image has {len(x)} channels where {channels} are needed")
    grey = (x * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)
    return grey if x.is_floating_point() else grey.round().to(x.dtype)


def fit(x: Tensor, height: int, width: int, zoom: float = 1.0) -> Tensor:
    """Resize an image until it covers height x width, `zoom` times over, and keep its centre."""
    scale = zoom * max(height / x.shape[1], width / x.shape[2])
    h, w = (int(side * scale + 1e-6) for side in x.shape[1:])
    if (h, w) != x.shape[1:]:
        x = F.interpolate(x[None], (h, w), mode="bilinear", antialias=True)[0]
    top, left = round((h - height) / 2), round((w - width) / 2)
    return x[:, top : top + height, left : left + width]
