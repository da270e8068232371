"""The scale of an image's values says which number is white. A network stores one of these:

bytes      white is 255 or, where the values leave no doubt, 1
0 to 255   white is 255, whatever the type
16 bits    white is 65,535 or, where the values leave no doubt, 1
as is      the numbers are measurements or have been normalised, whatever the type
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runtime.batches import InputSpec, as_float
from utils import UserError

_FAR = 20  # standard deviations of the training images


def scale_of(x: np.ndarray) -> str:
    """Return the scale of training arrays. All later input of their network is read on it."""
    if x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1):
        return "bytes"
    return "0 to 255" if x.min() >= 0 and x.max() <= 255 else "as is"


def of_decoded(pixels: Tensor, from_files: bool) -> str:
    """Return the scale of decoded files or of a Dataset, whose values have not been divided."""
    ends = torch.stack(pixels.aminmax()).numpy()
    if scale_of(ends) != "bytes":
        return "as is"
    sample = 65535 * pixels[:32].double()
    deep = from_files and pixels.is_floating_point()
    return "16 bits" if deep and (sample - sample.round()).abs().max() < 0.01 else "bytes"


def on_scale(x: np.ndarray, scale: str | None) -> np.ndarray:
    """Convert an array to bytes, or to floats in which 1 is white. "as is" keeps its numbers."""
    if x.dtype == np.uint8 or scale in (None, "as is"):
        return x.astype(np.float32) if scale == "as is" and x.dtype == np.uint8 else x
    if scale == "16 bits":
        return x.astype(np.float32) / 65535 if x.max() > 1 else x
    with np.errstate(invalid="ignore"):
        as_bytes = x.astype(np.uint8)
    whole = (as_bytes == x).all()
    if scale == "bytes" and not (x.max() > 1 and (whole or x.mean(dtype=float) > 1)):
        return x
    return as_bytes if whole else x.astype(np.float32) / 255


def check(images: Sequence[Tensor], spec: InputSpec, what: str) -> None:
    """Refuse prepared images that are on another scale than the training images."""
    x = torch.stack(list(map(as_float, images)))
    mean, std = spec.moments(x.device)
    z, low, high = (x - mean) / std, x.min(), x.max()
    far = z.mean().abs() > _FAR / 2 or z.std() > _FAR or (len(x) >= 8 and 0 < z.std() < 1 / _FAR)
    if spec.scale == "as is":  # pixels do not lie far from normalised values
        took_pixels = 0.15 < mean.mean() < 0.85 and std.mean() < 0.5
        far = far or (low >= 0 and high <= 1 and high - low > 0.25 and not took_pixels)
    elif low < -0.5:
        far = True
    if far:
        raise UserError(
            f"the values of {what}, from {low:.3g} to {high:.3g}, are on another scale than in "
            f"training, where the mean was {mean.mean():.3g} and the standard deviation "
            f"{std.mean():.3g}: scale and normalise them as the training images were"
        )
