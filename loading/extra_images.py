"""Finds the files in a folder that are not to be classified: masks, and copies of the data set."""

import collections
import filecmp
import fnmatch
import os
import re
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from loading import decoding, naming, near_duplicates
from loading.flags import LoadingFlags
from loading.tree import Folder
from runtime.batches import as_float
from utils import UserError, quoted

_WORDS = "masks?|seg|segmentations?|gt|ground[ _]?truth|labels?|annotations?"
_MASK = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])", re.IGNORECASE)


def find(root: Folder, flags: LoadingFlags) -> tuple[dict[str, str], list[str]]:
    """Return the reason for leaving out each such file, by its path, and a summary of them."""
    reasons, summary = dict[str, str](), []
    names = dict(zip(root.all_files, root.names(root.all_files), strict=True))
    for pattern in flags.leave_out or []:
        if named := [path for path, name in names.items() if _is_meant(name, pattern)]:
            reasons |= dict.fromkeys(named, f"--leave_out {pattern}")
            summary.append(f"{len(named):,} files, by --leave_out {pattern}")
            root.reader.applied.add(pattern)
    if flags.as_is:
        return reasons, summary
    confirmed = {*(flags.is_class or [])}
    images = {x: names[x] for x in root.images if x not in reasons}
    if masks := _masks({x: name for x, name in images.items() if not _is_in(name, confirmed)}):
        reasons |= {mask: f"it is the mask of {names[image]}" for mask, image in masks.items()}
        summary.append(f"{len(masks):,} masks")
    for copy in _copies(root, set(reasons), confirmed, root):
        reasons |= dict.fromkeys(copy.images, "its folder is a copy of the other images")
        summary.append(f"{copy.path.relative_to(root.path)}/, which is a copy of the other images")
    return reasons, summary


def _is_meant(name: str, pattern: str) -> bool:
    """A pattern names a file or a folder by its path inside the data set, perhaps with a *."""
    pattern = pattern.replace("\\", "/").rstrip("/")
    return f"{name}/".startswith(f"{pattern}/") or (
        "*" in pattern and fnmatch.fnmatch(name, pattern)
    )


def _is_in(name: str, classes: set[str]) -> bool:
    return bool(classes) and not classes.isdisjoint(name.split("/")[:-1])


def with_folders(root: Folder, files: set[str]) -> set[str]:
    """Return these paths, and those of the folders that have no other images."""
    emptied = (one for one in root.filled if files.issuperset(one.images))
    inside = (with_folders(one, files) for one in root.filled if not files.issuperset(one.images))
    return {str(one.path) for one in emptied}.union(*inside, files.intersection(root.files))


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _some(paths: list[str]) -> list[str]:
    return paths[:: -(-len(paths) // 12)]


# Masks.


def _masks(names: dict[str, str]) -> dict[str, str]:
    """Return each mask's image. A mask has few values, and its image's name and size."""
    masks: dict[str, str] = {}
    for pairs in _possible_masks(names):
        sample = _some(list(pairs))
        is_named = _MASK.search(names[sample[0]])
        if not all(map(_is_flat, sample)):
            continue
        if not is_named and any(_is_flat(pairs[mask]) for mask in sample):
            continue  # they may be one drawing in two formats
        for mask, image in pairs.items():
            if _size(mask) != _size(image):
                pattern = f"{os.path.dirname(names[mask])}/*{os.path.splitext(mask)[1]}"
                pattern = f"*{is_named[0]}*" if is_named else pattern
                raise UserError(
                    f"{names[mask]} looks like a mask of {names[image]}, but has another size. If "
                    f"such files are masks, add --leave_out {quoted(pattern)}; if not, add --as_is"
                )
        masks |= pairs
    return masks


def _possible_masks(names: dict[str, str]) -> list[dict[str, str]]:
    """Return files that are named after another image, each with that, by their folder and form."""
    # An image's possible masks are beside it, or anywhere if their path says that they are masks.
    parts = {path: os.path.splitext(name)[0].rpartition("/") for path, name in names.items()}
    beside, anywhere = collections.defaultdict(list), collections.defaultdict(list)
    named_as_masks = {path for path, name in names.items() if _MASK.search(name)}
    for path, (folder, _, stem) in parts.items():
        beside[folder, stem].append(path)
        if named_as_masks and path not in named_as_masks:
            anywhere[stem].append(path)
    by_form: dict[object, dict[str, str]] = collections.defaultdict(dict)
    for path, (folder, _, stem) in parts.items():
        base = re.sub(r"[-_. ][A-Za-z]+$", "", stem)  # as in 12_m.png
        images = [x for x in (*beside.get((folder, base), ()), *beside[folder, stem]) if x != path]
        if not images and path in named_as_masks:
            images = [x for part in _MASK.split(stem)[::2] for x in anywhere[part.strip("-_. ")]]
        if images:
            nearest = max(
                images, key=lambda x: len({*parts[x][0].split("/")} & {*folder.split("/")})
            )
            form = folder, os.path.splitext(path)[1], stem == _stem(nearest)
            by_form[form][path] = nearest
    return list(by_form.values())


def _size(path: str) -> list[int]:
    with Image.open(path, formats=decoding.FORMATS) as image:
        return sorted(image.size)  # whatever its EXIF rotation


def _is_flat(path: str) -> bool:
    """Tell whether most pixels equal their neighbours, and have one of a few values."""
    x = as_float(decoding.read(path, flatten=True)).sum(0)
    commonest = x.unique(return_counts=True)[1].sort().values[-16:]
    return bool((x[1:] == x[:-1]).float().mean() > 0.7 and commonest.sum() > 0.9 * x.numel())


# Copies.


def _copies(folder: Folder, gone: set[str], classes: set[str], root: Folder) -> Iterator[Folder]:
    """Yield the folders that repeat all that lies beside them. Of two, the shorter name stays."""
    rest = [path for path in folder.images if path not in gone]
    for one in sorted(folder.filled, key=lambda one: (len(one.images), -len(one.name))):
        ours = [path for path in one.images if path not in gone]
        is_half = 0.4 < len(ours) / max(1, len(rest)) < 0.6
        if is_half and one.name not in classes and not naming.split_of(one.name, alone=True):
            outside = sorted(set(rest).difference(ours))
            spread = len(set(map(os.path.dirname, outside))) > 1
            if spread and _resemble(outside, ours) and _resemble(ours, outside):
                _require_equal_files(one, ours, outside, root)
                rest = outside
                yield one
                continue
        if one.filled:
            yield from _copies(one, gone, classes, root)


def _by_stem(paths: list[str]) -> dict[str, list[str]]:
    named = collections.defaultdict(list)
    for path in paths:
        named[_stem(path)].append(path)
    return named


def _resemble(paths: list[str], others: list[str]) -> bool:
    """Tell whether nearly all `paths` look like one of the `others` that has the same name."""
    named, sample, missing = _by_stem(others), _some(paths), 0
    for path in sample:
        twins = named[_stem(path)][:200]
        if not (twins and near_duplicates.alike(_sketches([path]), _sketches(twins)).any()):
            missing += 1
        if missing > len(sample) / 6:
            return False
    return True


def _require_equal_files(folder: Folder, paths: list[str], others: list[str], root: Folder) -> None:
    named = _by_stem(others)
    for path in paths:
        if not any(filecmp.cmp(path, twin, shallow=False) for twin in named[_stem(path)]):
            inside = folder.path.relative_to(root.path).as_posix()
            raise UserError(
                f"{inside}/ looks like a copy of the other images, but no other file equals "
                f"{root.names([path])[0]}. If it is a copy, add --leave_out {quoted(inside)}; if "
                f"it is a class, add --is_class {quoted(folder.name)}"
            )


def _sketches(paths: list[str]) -> np.ndarray:
    images = (decoding.read(path, True, near_duplicates.detail) for path in paths)
    return near_duplicates.sketches(torch.stack(list(map(near_duplicates.thumbnail, images))))
