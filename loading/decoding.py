"""Decodes an image file. One that cannot be read in full is refused, unless --flatten is given."""

import io
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from loading import scales
from utils import UserError

# Maps an image's (height, width) to the share of its resolution that is needed.
Share = Callable[[int, int], float]
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"]  # not EPS: it is a program
_ORIENTATIONS = range(1, 9)  # of EXIF: 1 is upright, and from 5 on the image lies on its side
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_BACKGROUNDS = 255, 0, 128


def read(
    path: str,
    flatten: bool = False,
    share: Share | None = None,
    scale: str | None = None,
    header_only: bool = False,
) -> Any:
    """Return a file's pixels, as a (channels, height, width) tensor.

    With `share`, a JPEG is decoded at a half, a quarter or an eighth of its size where that is
    enough. `scale` is that of the network that will get the image: see scales.py.
    """
    try:
        # Given a name, Pillow would scramble an uncompressed TIFF that lies on its side.
        with open(path, "rb") as file, _open(file) as image:
            if not flatten:
                _refuse_what_would_be_lost(image)
            if header_only:
                return None
            if share and image.format in ("JPEG", "MPO"):
                width, height = image.size
                needed = share(width, height) if _orientation(image) > 4 else share(height, width)
                image.draft(None, (math.ceil(needed * width), math.ceil(needed * height)))
            if not flatten and image.mode[0] not in "IF" and re.search(";16[BLN]", str(image.tile)):
                return _from_16_bits_or_floats(_colour_of_16_bits(image, file), scale)
            return pixels(image, flatten, scale)
    except Exception as error:  # a damaged file can raise anything
        why = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"cannot read the image {path}: {why}") from None


def _open(file: IO[bytes]) -> Any:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        # Some malformed EXIF stops Pillow from opening a good JPEG. Renamed, it is passed over.
        file.seek(0)
        renamed = file.read().replace(b"Exif\0\0", b"None\0\0", 1)
        return Image.open(io.BytesIO(renamed), formats=["JPEG"])


def _refuse_what_would_be_lost(image: Any) -> None:
    if image.format != "MPO" and getattr(image, "is_animated", False):  # an MPO adds previews
        width = image.width
        image.seek(1)
        if image.width >= width:  # or else it is a thumbnail
            raise UserError(
                "it has several pages or frames; save them as an array's channels, "
                "or read only the first with --flatten"
            )
        image.seek(0)
    finer_ppm = image.format == "PPM" and image.mode == "RGB" and "ppm" in image.tile[0][0]
    if (finer_ppm and image.tile[0].args[-1] > 255) or (
        image.format == "TIFF" and _is_misread(image)
    ):
        raise UserError("Pillow would misread its channels or bit depth; save the images as arrays")


def _is_misread(tiff: Any) -> bool:
    """Tell whether a TIFF has a layout of channels or bits that Pillow gets wrong."""
    tag, base = tiff.tag_v2.get, ExifTags.Base
    bits, kind = tag(base.BitsPerSample, (1,))[0], tag(base.SampleFormat, (1,))[0]
    bands, unsigned = tag(base.SamplesPerPixel, 1), kind == 1
    if bands != len(tiff.getbands()) or tiff.mode == "RGBX":
        return True
    if bits <= 8:
        return not unsigned
    inverted = tag(base.PhotometricInterpretation) == 0
    in_planes = bands > 1 and tag(base.PlanarConfiguration) == 2
    swapped = tiff.tag_v2.prefix == b"MM" and tag(base.Compression, 1) != 1
    return inverted or in_planes or (bits > 16 if unsigned else swapped)


def _colour_of_16_bits(image: Image.Image, file: IO[bytes]) -> np.ndarray:
    """Read 16-bit colour, of which Pillow keeps only each value's upper byte.

    Decoding the file again with the opposite byte order gives the lower bytes.
    """

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return swapped(args[0]), *args[1:]
        return args[:-1] + _OTHER_ORDER[args[-1]]

    upper, again = np.array(_upright(image), np.float32), _open(file)
    if image.mode != "RGB" and (image.mode != "RGBA" or upper[..., 3].min() < 255):
        raise UserError(
            "it has 16 bits and is transparent or not RGB; read its upper 8 bits with --flatten"
        )
    again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
    return _grey_or_colour((256 * upper + np.array(_upright(again)))[..., :3])


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # malformed EXIF can raise anything, even in a good image
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in _ORIENTATIONS:
            return int(orientation)
    return 1


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF upright
    if _orientation(image) == 1:
        return image
    upright = image.copy()
    with suppress(Exception):  # Pillow turns the pixels, and may then fail to write malformed EXIF
        ImageOps.exif_transpose(upright, in_place=True)
    return upright


def pixels(image: Image.Image, flatten: bool = False, scale: str | None = None) -> Tensor:
    """Convert a PIL image: turned upright, with any transparency laid on a background."""
    image = _upright(image)
    if image.mode[0] in "IF":  # 16-bit integers, or floats
        return _from_16_bits_or_floats(
            np.array(image, np.float32)[None], scale, 1 if image.mode == "F" else 65535
        )
    if scale == "as is":
        raise UserError(
            "the network was trained on normalised values or measurements, and not on pixels; "
            "give it arrays on that scale"
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        shade = 255 if flatten else _background(np.array(image))
        image = Image.alpha_composite(Image.new("RGBA", image.size, (shade,) * 3), image)
    rgb = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return torch.from_numpy(_grey_or_colour(rgb))


def _from_16_bits_or_floats(x: np.ndarray, scale: str | None, white: int = 65535) -> Tensor:
    if scale in ("as is", "0 to 255"):  # the network was trained on arrays of such numbers
        return torch.from_numpy(scales.on_scale(x, scale))
    return torch.from_numpy(x) / white


def _background(rgba: np.ndarray) -> int:
    """Choose white, unless over a quarter of the drawing would vanish on it."""
    alpha, colour = rgba[..., 3], rgba[..., :3].astype(np.int16)
    lost = {x: alpha[(abs(colour - x) < 32).all(-1)].sum() for x in _BACKGROUNDS}
    return min(_BACKGROUNDS, key=lambda shade: max(lost[shade], alpha.sum() / 4))


def _grey_or_colour(rgb: np.ndarray) -> np.ndarray:
    """Move the channels first, and keep only one if all three are equal."""
    x = rgb.transpose(2, 0, 1)
    grey = all((part == part[:1]).all() for part in (x[:, ::16, ::16], x))  # a sample is quicker
    return x[:1] if grey else x
