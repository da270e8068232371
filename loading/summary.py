"""Tells the user what a run has found in its data, and what has become of each file."""

from pathlib import Path
from typing import Any

import numpy as np

import utils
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


def write_list(catalog: Catalog, folder: Path) -> None:
    """Write files.csv: every file that was found, and why any is left out or joined to another."""
    used = {
        name: [split, catalog.classes[label], group]
        for split, images in catalog.splits.items()
        for name, label, group in zip(images.names, images.labels, images.groups, strict=True)
    }
    names = sorted(used.keys() | catalog.reasons.keys())
    rows = ([x, *used.get(x, [""] * 3), catalog.reasons.get(x, "")] for x in names)
    folder.mkdir(parents=True, exist_ok=True)
    header = ["file", "split", "class", "group", "reason"]
    utils.write_csv(folder / "files.csv", [header, *rows], "utf-8-sig")


def end_dry_run(catalog: Catalog, folder: Path) -> dict[str, Any]:
    if utils.is_main():
        write_list(catalog, folder)
    say(f"Nothing was trained. {folder / 'files.csv'} lists every file.")
    return {"folder": str(folder)}
