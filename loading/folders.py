"""The layouts in which folders of images are distributed. `LAYOUTS` is the table of them."""

import os
from collections.abc import Collection
from pathlib import Path

from loading import arrays, labels, naming, tree
from loading.naming import Found, Reading
from loading.tree import Folder, is_image
from utils import UserError

_Listing = tuple[list[str], list[str]]  # paths, and their classes
_Splits = dict[str, _Listing]
_BY_FOLDER = "labels: the names of the folders"
_HOLDERS = {"image", "images", "img", "imgs"}  # words in the name of a folder that is no class


def _unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Past the folders that unpacking wraps around the classes."""
    while len(folder.filled) == 1 and folder.filled[0].filled and not _has_own_images(folder):
        if folder.filled[0].name in classes:  # a split that has only this one
            break
        folder = folder.filled[0]
    return folder


def _has_own_images(folder: Folder) -> bool:
    return any(map(is_image, folder.files))


def _classes(folder: Folder, may_lack_some: bool = False) -> _Listing:
    for one in folder.folders:
        if not one.images and (one.all_files or not may_lack_some):
            others = f", only {', '.join(one.left_out([]))}" if one.all_files else ""
            raise UserError(f"class {one.name!r} is empty: no images in {one.path}{others}")
    if not folder.folders:
        raise UserError(
            f"{folder.path} has no class folders: put images in {folder.path / 'CLASS'}/, or "
            "list their classes in a labels.csv, with the columns image and label"
        )
    folder.reading.notes.append(_BY_FOLDER)
    paths = [path for one in folder.folders for path in one.images]
    return paths, [one.name for one in folder.folders for _ in one.images]


def _split_folders(root: Folder) -> dict[str, Folder]:
    """Its folders that are splits. One with no folders in it could be the class "test tube"."""
    candidates: dict[str, list[Folder]] = {}
    for folder in root.filled:
        inner = {naming.split_of(one.name, alone=True) for one in folder.filled}
        wraps = {"train"} < inner and None not in inner  # as in train_data/{train,test}/
        if (split := naming.split_of(folder.name, alone=not folder.filled)) and not wraps:
            candidates.setdefault(split, []).append(folder)
    count = sum(map(len, candidates.values()))
    plain_train = any(one.name.lower() == "train" and one.filled for one in root.filled)
    # Among classes, a lone train/ without folders holds pictures of trains.
    several = "train" in candidates and len(candidates) > 1
    if not (count == len(root.filled) or plain_train or several):
        return {}
    found = {}
    for split, folders in candidates.items():
        plain = [one for one in folders if one.name.lower() == split] or folders
        if len(plain) > 1:
            raise UserError(
                f"{root.path} has both {plain[0].name}/ and {plain[1].name}/: "
                f"name the one to use {split}"
            )
        found[split] = plain[0]
    return naming.settled(found)


def _by_table(root: Folder) -> _Splits:
    """train_images/ with train.csv, or images/ with labels.csv."""
    holders = all(
        naming.split_of(one.name) or _HOLDERS & {*naming.words(one.name)} for one in root.filled
    )
    sorted_already = any(
        naming.split_of(one.name) and len(_unwrapped(one).filled) > 1 for one in root.filled
    )
    if sorted_already or not (holders or len(root.filled) == 1):
        return {}
    return root.reading.tables.read(root)


def _splits_of_classes(root: Folder) -> _Splits:
    """train/CLASS/, with perhaps val/ and test/ beside train/."""
    splits: _Splits = {}
    tables = root.reading.tables
    for split, folder in _split_folders(root).items():
        known = set(splits.get("train", ([], []))[1])
        inner = _unwrapped(folder, known)
        names = [one.name for one in inner.filled]
        unsorted = known and len(names) < 2 and known.isdisjoint(names)
        if annotations := folder.ending("_annotations.txt"):
            splits[split] = labels.annotated(folder, annotations[0])
        elif (unsorted or not (known or names[1:])) and (
            listed := tables.read_inside(folder, split)
        ):
            splits |= listed
        elif unsorted and split == "val":
            raise UserError(
                f"{folder.path} is not sorted by class, as ImageNet's is not when it comes: move "
                f"each image into {folder.path / 'CLASS'}/, or move the folder away"
            )
        elif not unsorted:  # or else it is a test set without labels
            splits[split] = _classes(inner, split != "train")
    return splits


def _classes_of_splits(root: Folder) -> _Splits:
    """CLASS/train/, with perhaps val/ and test/ beside each train/."""
    inside = {one: _split_folders(one) for one in root.filled}
    if len(inside) < 2 or not any("train" in splits for splits in inside.values()):
        return {}
    found: _Splits = {}
    root.reading.notes.append(_BY_FOLDER)
    for one, splits in inside.items():
        if "train" not in splits:
            raise UserError(f"some folders of {root.path} have a train/, but {one.name}/ has none")
        if len(splits["train"].filled) > 1:
            raise UserError(
                f"{root.path} seems to hold several data sets, each with its own splits: "
                f"name one, such as {one.path}"
            )
        for split, folder in splits.items():
            paths, names = found.setdefault(split, ([], []))
            paths += folder.images
            names += [one.name] * len(folder.images)
    return found


def _wrapped(root: Folder) -> _Splits:
    """Any of these, inside one more folder."""
    if len(root.filled) != 1 or not (root.filled[0].filled or root.filled[0].ending(".csv")):
        return {}
    return _listing(root.filled[0])


def _plain_classes(root: Folder) -> _Splits:
    """CLASS/."""
    return {"train": _classes(root)}


LAYOUTS = [_by_table, _splits_of_classes, _classes_of_splits, _wrapped, _plain_classes]


def _listing(root: Folder) -> _Splits:
    return naming.settled(next(splits for layout in LAYOUTS if (splits := layout(root))))


def subfolder(image: str, label: str) -> str:
    """The folder inside its class's that an image lies in or, without class folders, its own."""
    *folders, _ = tree.text(image).split(os.sep)
    if label not in folders:
        return folders[-1]
    inside = folders[len(folders) - folders[::-1].index(label) :]
    wraps = (x for x in inside if x.lower() not in _HOLDERS and not naming.split_of(x, alone=True))
    return next(wraps, "")


def read(path: Path, memory: float, scale: str | None, reading: Reading) -> Found:
    reading.tables = reading.tables or labels.Tables()
    root = Folder(path, reading)
    if not root.images and (files := root.ending(".npy")):
        found = arrays.read(path, memory, scale, reading.groups)
        found.left_out += root.left_out(file for file in root.files if Path(file) in files)
        return found
    try:
        splits = _listing(root)
    except UserError as error:
        raise UserError(
            f"{reading.unmatched}. And {error}" if reading.unmatched else error
        ) from None
    if reading.unmatched and len({label for _, names in splits.values() for label in names}) < 2:
        raise UserError(reading.unmatched)
    used = [file for files, _ in splits.values() for file in files]
    found = Found(path, left_out=root.left_out([*used, *root.consulted()]), notes=reading.notes)
    for split, (images, names) in splits.items():
        found.splits[split] = root.names(images), names
        if reading.group_of:
            found.groups[split] = [reading.group_of.get(image, "") for image in images]
        elif reading.groups in ("subfolder", "subfolders"):
            found.groups[split] = list(map(subfolder, images, names))
    return found
