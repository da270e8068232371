"""Data sets as evnas 0.1 read them, faults included, so that its runs meet the same images."""

from pathlib import Path

import numpy as np

from formats import SPLITS, Found, arrays, tree


def _visible(folder: Path) -> list[Path]:
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=lambda path: tree.text(path.name))


def _folders(folder: Path) -> list[Path]:
    return list(filter(Path.is_dir, _visible(folder)))


def _images(path: Path) -> list[str]:
    if path.is_dir():
        return [image for inner in _visible(path) for image in _images(inner)]
    return [str(path)] if tree.is_image(path.name) else []


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    pairs = [(path, tree.text(one.name)) for one in _folders(folder) for path in _images(one)]
    return [path for path, _ in pairs], [label for _, label in pairs]


def read(path: Path) -> Found:
    if path.is_dir():
        folders = _folders(path)
        splits = {SPLITS[p.name.lower()]: p for p in folders if p.name.lower() in SPLITS}
        if "train" not in splits or (len(splits) < len(folders) and not _folders(splits["train"])):
            splits = {"train": path}
        return Found({split: _listing(folder) for split, folder in splits.items()})
    with arrays.plain(path), np.load(path, allow_pickle=False) as file:
        named = {key.lower(): key for key in file}
        pairs = {
            split: (file[named[f"x_{name}"]], file[named[f"y_{name}"]])
            for name, split in SPLITS.items()
            if {f"x_{name}", f"y_{name}"} <= named.keys()
        }
    wide = "train" in pairs and arrays.scale_of(pairs["train"][0]) == "0 to 255"
    scale = "0 to 255" if wide else None
    return Found({at: (arrays.on_scale(x, scale), y) for at, (x, y) in pairs.items()}, [], scale)
