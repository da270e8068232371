"""What a run says about the data it found: all that could otherwise go wrong in silence."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from runtime import say


def describe(
    name: str, labels: dict[str, np.ndarray], classes: list[str], shape: tuple[int, ...], note: str
) -> None:
    splits = [f"{len(labels[x]):,} {x}" for x in ("train", "val", "test") if x in labels]
    names = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    counts = np.bincount(labels["train"], minlength=len(classes))
    smallest, largest = (
        f"{counts[n]:,} ({classes[n]})" for n in (counts.argmin(), counts.argmax())
    )
    sizes = f"from {smallest} to {largest}" if np.ptp(counts) else f"{counts[0]:,}"
    channels, height, width = shape
    say(f"data: {name}: {', '.join(splits)}")
    say(f"  {len(classes)} classes: {names}")
    say(f"  training images a class: {sizes}")
    say(f"  {height}x{width} pixels, {channels} channel{'s' if channels > 1 else ''}{note}")


def left_out(unused: list[str], losses: list[str]) -> None:
    if unused:
        more = f"; and {len(unused) - 12} more kinds" if len(unused) > 12 else ""
        say(f"  left out: {'; '.join(unused[:12])}{more}")
    for loss in losses:
        say(f"  warning: reading leaves out {loss}")


def warn(split: str, images: Iterable[Tensor], mean: list[float], std: list[float]) -> None:
    """Of a sample that is blank, or far from the training images' mean and deviation."""
    centre, unit = (torch.tensor(x)[:, None, None] for x in (mean, std))
    rows = [
        (y.std((1, 2), correction=0).max(), y.mean(), y.square().mean())
        for y in ((x - centre) / unit for x in images)
    ]
    spread, first, second = np.array(rows).T
    if (blank := np.mean(spread < 0.01)) > 0.02:
        say(
            f"  warning: {blank:.0%} of the {split} images are nearly of one colour "
            "(transparency is laid on white, and colour keeps 8 bits)"
        )
    elif not 1 / 400 < second.mean() - first.mean() ** 2 < 400 or abs(first.mean()) > 10:
        say(f"  warning: the {split} images' values are on another scale than in training")
