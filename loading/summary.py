"""What a run says about the data that it found."""

import numpy as np

from runtime.datasets import Catalog
from utils import say


def of(found: Catalog) -> None:
    for line in dict.fromkeys(found.notes):
        say(f"  {line}")
    for split, images in found.splits.items():
        lacking = [found.classes[n] for n in np.setdiff1d(range(len(found.classes)), images.labels)]
        if lacking:
            listed = ", ".join(lacking[:10])
            say(f"  {split} has no images of {len(lacking)} of the classes: {listed}")
    left_out(found.left_out)


def left_out(unused: list[str]) -> None:
    if unused:
        more = f"; and {len(unused) - 12} more kinds" if len(unused) > 12 else ""
        say(f"  left out: {'; '.join(unused[:12])}{more}")
