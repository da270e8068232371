"""Prints what a run has found in its data, and what it has left out."""

import numpy as np

from runtime.datasets import Catalog
from utils import say


def of(catalog: Catalog) -> None:
    for line in dict.fromkeys(catalog.notes):
        say(f"  {line}")
    for split, images in catalog.splits.items():
        lacking = [
            catalog.classes[n] for n in np.setdiff1d(range(len(catalog.classes)), images.labels)
        ]
        if lacking:
            listed = ", ".join(lacking[:10])
            say(f"  {split} has no images of {len(lacking)} of the classes: {listed}")
    left_out(catalog.left_out)


def left_out(unused: list[str]) -> None:
    if unused:
        more = f"; and {len(unused) - 12} more kinds" if len(unused) > 12 else ""
        say(f"  left out: {'; '.join(unused[:12])}{more}")
