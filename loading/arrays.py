"""Reads images and labels that are arrays, in an .npz file or as .npy files."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from loading import groups as grouping
from loading import naming, scales, tree
from loading.naming import Listing
from runtime.datasets import rows
from utils import UserError

_ROLES = {
    "y": {"y", "label", "labels", "target", "targets"},
    "x": {"x", "image", "images", "img", "imgs", "input", "inputs", "data"},
}


@contextmanager
def _plain(path: Path) -> Iterator[None]:
    """Turn any failure to read arrays, such as a pickled object among them, into a UserError."""
    try:
        yield
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UserError(f"cannot read {path} as plain arrays: {error}") from None


def _check_size(path: Path, size: int, memory: float) -> None:
    if size > memory:
        raise UserError(
            f"{path} unpacks to {size / 1e9:.1f} GB, and {memory / 1e9:.1f} GB fit in memory; "
            "save its images as files, which --image_size and --max_images reduce as they are read"
        )


@contextmanager
def opened(path: Path, memory: float) -> Iterator[tuple[list[str], Callable[[str], Any]]]:
    """Open an .npz or a folder of .npy files. Yields the arrays' names, and a loading function."""
    if path.suffix.lower() in (".npy", ".csv", ".tsv") and not path.is_dir():
        raise UserError(f"{path} is only a part of a data set: name its folder, {path.parent}")
    if path.is_dir():
        files = {file.stem: file for file in tree.Folder(path).ending(".npy")}
        _check_size(path, sum(file.stat().st_size for file in files.values()), memory)

        def load(name: str) -> np.ndarray:
            with _plain(files[name]):
                return np.load(files[name], allow_pickle=False)

        yield list(files), load
        return
    with _plain(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()), memory)
        with np.load(path, allow_pickle=False) as file:
            yield list(file), file.__getitem__


def read(path: Path, memory: float, scale: str | None = None, groups: str | None = None) -> Listing:
    with opened(path, memory) as (names, load):
        return _read(path, names, load, scale, groups)


def _names(where: Path, names: list[str]) -> dict[str, dict[str, str]]:
    """Return the names of each split's images (x) and labels (y). The simplest name wins."""
    candidates: dict[tuple[str, str], list[str]] = {}
    for name in names:
        words = set(naming.words(name))
        if role := next((role for role, forms in _ROLES.items() if words & forms), None):
            candidates.setdefault((naming.split_of(name) or "", role), []).append(name)
    if ("train", "x") not in candidates:  # a bare x and y
        bare = {("train", role): x for (split, role), x in candidates.items() if not split}
        candidates = bare | candidates
    splits: dict[str, dict[str, str]] = {}
    for (split, role), matches in candidates.items():
        matches.sort(key=lambda name: (name.lower() != f"{role}_{split}", len(naming.words(name))))
        alike = len(matches) > 1 and len(naming.words(matches[0])) == len(naming.words(matches[1]))
        if split and alike and matches[0].lower() != f"{role}_{split}":
            raise UserError(
                f"{where} has both {matches[0]} and {matches[1]}: "
                f"name the one to use {role}_{split}"
            )
        splits.setdefault(split, {})[role] = matches[0]
    return naming.settled(splits)


def _array_of_groups(names: list[str], groups: str, split: str) -> str | None:
    """Find a split's array of groups. Of several, the shortest name wins."""
    wanted = {*naming.words(groups)}
    ours = [name for name in names if (naming.split_of(name) or "train") == split]
    named = [name for name in ours if wanted and wanted <= {*naming.words(name)}]
    return min(named, key=len, default=None)


def _read(
    where: Path, names: list[str], load: Callable[[str], Any], scale: str | None, groups: str | None
) -> Listing:
    listing, used, splits = Listing({}), set[str](), _names(where, names)
    if not groups and (name := grouping.usual(names)):
        groups = " ".join(word for word in naming.words(name) if not naming.split_of(word))
    for split, pair in splits.items():
        if len(pair) < 2 and (split, *pair) != ("test", "x"):  # which are unlabelled images
            (has,), (lacks,) = pair.values(), _ROLES.keys() - pair.keys()
            raise UserError(f"{where} has {has}, but no array {lacks}_{split} to go with it")
        if len(pair) == 2:
            x = load(pair["x"])
            if x.ndim not in (3, 4) or x.dtype.kind not in "buif" or not x.size:
                raise UserError(
                    f"{where}: {pair['x']} is not images of numbers: {x.dtype} {x.shape}"
                )
            listing.scale = scale = scale or scales.scale_of(x)  # the training images come first
            listing.origin[pair["x"]] = scales.on_scale(x, scale)
            listing.splits[split] = rows(pair["x"], len(x)), load(pair["y"])
            used |= {*pair.values()}
            if groups and (name := _array_of_groups(names, groups, split)):
                listing.groups[split] = load(name).ravel()
                used.add(name)
    if not listing.splits:
        raise UserError(f"{where} has no array x_train or y_train; it has {', '.join(names[:10])}")
    listing.notes = [f"labels: the array {pair['y']}" for pair in splits.values() if "y" in pair][
        :1
    ]
    if listing.groups:
        listing.notes.append(f"groups: the array {groups}")
        listing.groups_by = groups
    listing.left_out = [f"the array {name}" for name in names if name not in used]
    listing.reasons = {x: "left out: this array is not used" for x in names if x not in used}
    return listing
