"""Images and labels as arrays, in an .npz or as .npy files, and the scale of their values."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from loading import naming, tree
from loading.naming import Found
from runtime.datasets import rows
from utils import UserError

_ROLES = {
    "y": {"y", "label", "labels", "target", "targets"},
    "x": {"x", "image", "images", "img", "imgs", "input", "inputs", "data"},
}


def scale_of(x: np.ndarray) -> str:
    """What training images say about the scale of all that their network will meet."""
    if x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1):
        return "bytes"
    return "0 to 255" if x.min() >= 0 and x.max() <= 255 else "as is"


def on_scale(x: np.ndarray, scale: str | None) -> np.ndarray:
    """As bytes, or as floats in which 1 is white if anything is.

    bytes      white is 255 or, where the values leave no doubt, 1
    0 to 255   white is 255, whatever the type
    16 bits    white is 65,535 or, where the values leave no doubt, 1
    as is      the numbers are measurements, whatever the type
    """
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


@contextmanager
def _plain(path: Path) -> Iterator[None]:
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
    """Of an .npz, or a folder of .npy files: the arrays' names, and a function that loads one."""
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


def read(path: Path, memory: float, scale: str | None = None, groups: str | None = None) -> Found:
    with opened(path, memory) as (names, load):
        return _read(path, names, load, scale, groups)


def _names(where: Path, names: list[str]) -> dict[str, dict[str, str]]:
    """For each split, the name of its x and of its y. Of several, the plainest counts."""
    candidates: dict[tuple[str, str], list[str]] = {}
    for name in names:
        words = set(naming.words(name))
        if role := next((role for role, forms in _ROLES.items() if words & forms), None):
            candidates.setdefault((naming.split_of(name) or "", role), []).append(name)
    if ("train", "x") not in candidates:  # a bare x and y
        bare = {("train", role): x for (split, role), x in candidates.items() if not split}
        candidates = bare | candidates
    splits: dict[str, dict[str, str]] = {}
    for (split, role), found in candidates.items():
        found.sort(key=lambda name: (name.lower() != f"{role}_{split}", len(naming.words(name))))
        alike = len(found) > 1 and len(naming.words(found[0])) == len(naming.words(found[1]))
        if split and alike and found[0].lower() != f"{role}_{split}":
            raise UserError(
                f"{where} has both {found[0]} and {found[1]}: name the one to use {role}_{split}"
            )
        splits.setdefault(split, {})[role] = found[0]
    return naming.settled(splits)


def _read(
    where: Path, names: list[str], load: Callable[[str], Any], scale: str | None, groups: str | None
) -> Found:
    found, used, splits = Found({}), set[str](), _names(where, names)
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
            found.scale = scale = scale or scale_of(x)  # the training images come first
            found.origin[pair["x"]] = on_scale(x, scale)
            found.splits[split] = rows(pair["x"], len(x)), load(pair["y"])
            used |= {*pair.values()}
            for name in names:
                named = groups and {*naming.words(groups)} <= {*naming.words(name)}
                if named and (naming.split_of(name) or "train") == split:
                    found.groups[split] = load(name).ravel()
                    used.add(name)
    if not found.splits:
        raise UserError(f"{where} has no array x_train or y_train; it has {', '.join(names[:10])}")
    found.notes = [f"labels: the array {pair['y']}" for pair in splits.values() if "y" in pair][:1]
    found.left_out = [f"the array {name}" for name in names if name not in used]
    return found
