"""What a run says about the data it found: all that could otherwise go wrong in silence."""

import collections
import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from loading import image_files
from runtime.datasets import Catalog
from utils import is_main, say

_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-")


def of(found: Catalog) -> None:
    for line in dict.fromkeys(found.notes):
        say(f"  {line}")
    if "train" in found.splits:
        _doubts({split: images.labels for split, images in found.splits.items()}, found.classes)
    paths = [path for images in found.splits.values() for path in image_files.paths(images)]
    left_out(found.left_out, image_files.losses(paths) if is_main() else [])


def _doubts(labels: dict[str, np.ndarray], classes: list[str]) -> None:
    """Classes that may be none, and those that a split cannot measure."""
    alike = collections.defaultdict(list)
    for name in classes:
        alike[re.sub(r"[\s_]|(?<=\d)\.0*$", "", name.casefold())].append(name)
    for plain, names in alike.items():
        listed = " and ".join(map(repr, names))
        if len(names) > 1:
            say(
                f"  warning: {listed} count as different classes; if they are one, spell them alike"
            )
        if plain in _MISSING:
            say(f"  warning: {listed} counts as a class; if it means no label, leave it empty")
    for split in (split for split in labels if split != "train"):
        if lacking := [classes[n] for n in np.setdiff1d(labels["train"], labels[split])]:
            say(
                f"  note: {split} has no images of {len(lacking)} of the classes: "
                f"{', '.join(lacking[:10])}"
            )


def left_out(unused: list[str], losses: list[str]) -> None:
    if unused:
        more = f"; and {len(unused) - 12} more kinds" if len(unused) > 12 else ""
        say(f"  left out: {'; '.join(unused[:12])}{more}")
    for loss in losses:
        say(f"  warning: reading leaves out {loss}")


def _figures(images: Iterable[Tensor], mean: list[float], std: list[float]) -> tuple[float, bool]:
    """The share that is blank, and whether they are far from the training images' moments."""
    centre, unit = (torch.tensor(x)[:, None, None] for x in (mean, std))
    rows = [
        (y.std((1, 2), correction=0).max(), y.mean(), y.square().mean())
        for y in ((x - centre) / unit for x in images)
    ]
    spread, first, second = np.array(rows).T
    near = 1 / 400 < second.mean() - first.mean() ** 2 < 400 and abs(first.mean()) <= 10
    return float(np.mean(spread < 0.01)), not near


def warn(split: str, images: Iterable[Tensor], mean: list[float], std: list[float]) -> None:
    """Of a sample that is blank, or on another scale."""
    blank, far = _figures(images, mean, std)
    if blank > 0.02:
        say(
            f"  warning: {blank:.0%} of the {split} images are nearly of one colour "
            "(transparency is laid on white, and colour keeps 8 bits)"
        )
    elif far:
        say(f"  warning: the {split} images' values are on another scale than in training")


def warn_of_new(
    images: list[Tensor], scale: str | None, mean: list[float], std: list[float]
) -> bool:
    """Of images that a trained network is given. Returns whether it has warned."""
    # A network of normalised values is given plain pixels: their statistics would not show that.
    pixels = scale == "as is" and all(0 <= x.min() <= x.max() <= 1 for x in images)
    if doubtful := pixels or _figures(images, mean, std)[1]:
        say(
            "warning: these images seem to be on another scale than in training, where the mean "
            f"was {np.mean(mean):.3g} and the standard deviation {np.mean(std):.3g}; "
            "give arrays that are scaled and normalised as the training images were"
        )
    return doubtful
