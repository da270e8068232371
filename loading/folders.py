"""The layouts in which folders of images are distributed. `LAYOUTS` lists them.

A layout is a function that returns each split's paths and classes, or {} if it does not apply.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from loading import arrays, extra_images, groups, labels, naming
from loading.flags import LoadingFlags
from loading.naming import Listing, ReaderState
from loading.tables import NoSuchImage
from loading.tree import Folder, is_image
from utils import UserError, quoted

_Files = tuple[list[str], list[str]]  # the images' paths, and their classes
_Splits = dict[str, _Files]
_BY_FOLDER = "labels: the names of the folders"


def _unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Step past the single folders that unpacking an archive wraps around the classes."""
    while len(folder.filled) == 1 and folder.filled[0].filled and not _has_own_images(folder):
        if folder.filled[0].name in classes:  # a split that has only this one
            break
        folder = folder.filled[0]
    return folder


def _has_own_images(folder: Folder) -> bool:
    return any(map(is_image, folder.files))


def _classes(folder: Folder, may_lack_some: bool = False) -> _Files:
    for one in folder.folders:
        if not one.images and (one.all_files or not may_lack_some):
            others = f", only {', '.join(one.left_out([]))}" if one.all_files else ""
            raise UserError(f"class {one.name!r} is empty: no images in {one.path}{others}")
    if not folder.folders:
        raise UserError(
            f"{folder.path} has no class folders: put images in {folder.path / 'CLASS'}/, or "
            "list their classes in a labels.csv, with the columns image and label"
        )
    folder.reader.notes.append(_BY_FOLDER)
    paths = [path for one in folder.folders for path in one.images]
    return paths, [one.name for one in folder.folders for _ in one.images]


def _split_folders(root: Folder) -> dict[str, Folder]:
    """Return the folders that are splits. One without folders may be a class, like "test tube"."""
    candidates: dict[str, list[Folder]] = {}
    for folder in root.filled:
        inner = {naming.split_of(one.name, alone=True) for one in folder.filled}
        wraps = {"train"} < inner and None not in inner  # as in train_data/{train,test}/
        if (split := naming.split_of(folder.name, alone=not folder.filled)) and not wraps:
            candidates.setdefault(split, []).append(folder)
    count = sum(map(len, candidates.values()))
    plain_train = any(one.name.lower() == "train" and one.filled for one in root.filled)
    # Among classes, a lone train/ without folders holds images of trains.
    several = "train" in candidates and len(candidates) > 1
    if not (count == len(root.filled) or plain_train or several):
        return {}
    by_split = {}
    for split, folders in candidates.items():
        plain = [one for one in folders if one.name.lower() == split] or folders
        if len(plain) > 1:
            raise UserError(
                f"{root.path} has both {plain[0].name}/ and {plain[1].name}/: "
                f"name the one to use {split}"
            )
        by_split[split] = plain[0]
    return naming.settled(by_split)


def _by_table(root: Folder) -> _Splits:
    """Read train_images/ with train.csv, or images/ with labels.csv."""
    holders = all(
        naming.split_of(one.name) or naming.HOLDERS & {*naming.words(one.name)}
        for one in root.filled
    )
    sorted_already = any(
        naming.split_of(one.name) and len(_unwrapped(one).filled) > 1 for one in root.filled
    )
    if sorted_already or not (holders or len(root.filled) == 1):
        return {}
    return root.reader.tables.read(root)


def _splits_of_classes(root: Folder) -> _Splits:
    """Read train/CLASS/, with perhaps val/ and test/ beside train/."""
    splits: _Splits = {}
    tables = root.reader.tables
    for split, folder in _split_folders(root).items():
        known = set(splits.get("train", ([], []))[1])
        inner = _unwrapped(folder, known)
        names = [one.name for one in inner.filled]
        flat = len(names) < 2 and known.isdisjoint(names)  # it has no folders of classes
        unsorted = flat and known  # unlike train/
        if annotations := folder.ending("_annotations.txt"):
            splits[split] = labels.annotated(folder, annotations[0])
        elif flat and (listed := tables.read_inside(folder, split)):
            splits |= listed
        elif unsorted and split == "val" and not tables.label_some(root, folder):
            raise UserError(
                f"{folder.path} is not sorted by class, as ImageNet's is not when it comes: move "
                f"each image into {folder.path / 'CLASS'}/, or move the folder away"
            )
        elif not unsorted:  # or else it is a test set without labels
            splits[split] = _classes(inner, split != "train")
    return splits


def _classes_of_splits(root: Folder) -> _Splits:
    """Read CLASS/train/, with perhaps val/ and test/ beside each train/."""
    inside = {one: _split_folders(one) for one in root.filled}
    if len(inside) < 2 or not any("train" in splits for splits in inside.values()):
        return {}
    by_split: _Splits = {}
    root.reader.notes.append(_BY_FOLDER)
    for one, splits in inside.items():
        if "train" not in splits:
            raise UserError(f"some folders of {root.path} have a train/, but {one.name}/ has none")
        if len(splits["train"].filled) > 1:
            raise UserError(
                f"{root.path} seems to hold several data sets, each with its own splits: "
                f"name one, such as {one.path}"
            )
        for split, folder in splits.items():
            paths, names = by_split.setdefault(split, ([], []))
            paths += folder.images
            names += [one.name] * len(folder.images)
    return by_split


def _wrapped(root: Folder) -> _Splits:
    """Read any of the layouts inside one more folder."""
    if len(root.filled) != 1 or not (root.filled[0].filled or root.filled[0].ending(".csv")):
        return {}
    return by_layout(root.filled[0])


def _plain_classes(root: Folder) -> _Splits:
    """Read one folder for each class."""
    return {"train": _classes(root)}


LAYOUTS = [_by_table, _splits_of_classes, _classes_of_splits, _wrapped, _plain_classes]


def by_layout(root: Folder) -> _Splits:
    return naming.settled(next(splits for layout in LAYOUTS if (splits := layout(root))))


def read(
    path: Path,
    memory: float,
    scale: str | None,
    flags: LoadingFlags,
    known: list[str],
    caution: groups.Caution,
) -> Listing:
    """List the images, labels and groups of a folder. `known` are a network's classes."""
    reader = ReaderState(flags.groups, labels.Tables(), flags.label_column)
    root = whole = Folder(path, reader)
    if not root.images and (files := root.ending(".npy")):
        listing = arrays.read(path, memory, scale, flags.groups)
        listing.left_out += root.left_out(file for file in root.files if Path(file) in files)
        return listing
    reasons, left_out = extra_images.find(root, flags)
    if reasons:
        reader.set_aside = extra_images.with_folders(root, set(reasons))
        root = Folder(path, reader)
    splits, folder_classes = _with_tables(root)
    if not flags.as_is:
        _refuse_a_data_set_as_a_class(root, splits, [*known, *(flags.is_class or [])])
    images = [image for files, _ in splits.values() for image in files]
    if not reader.group_of and re.fullmatch(r"(subfolders?(:\d+)?)?", flags.groups or ""):
        names = [name for _, names in splits.values() for name in names]
        classes = [folder_classes.get(image, "") for image in images]
        by_class = len({*zip(classes, names, strict=True)}) == len({*classes}) == len({*names})
        folder_names = classes if by_class else names
        if len(splits) > 1:  # the user has held out groups already, however few there are
            caution = caution._replace(has_precedent=True)
        each, note = groups.by_folder(root.names(images), folder_names, flags.groups, caution)
        reader.group_of = dict(zip(images, each, strict=False))
        reader.notes += [note] if note else []
    listing = listed(root, splits)
    listing.left_out += left_out + root.left_out([*images, *root.consulted()])
    listing.has_class_folders = _BY_FOLDER in reader.notes
    listing.groups_by, listing.applied = reader.groups_by, reader.applied
    listing.reasons = _reasons(whole, images, root.consulted(), reasons)
    return listing


def _reasons(root: Folder, used: list[str], tables: list[str], known: dict[str, str]) -> Any:
    """Say why each of the other files is not among the images, by its name."""
    others, reasons = sorted(set(root.all_files).difference(used)), {}
    for path, name in zip(others, root.names(others), strict=True):
        usual = "no folder or table gives it a class" if is_image(path) else "it is no image file"
        reasons[name] = (
            "a table that is read" if path in tables else f"left out: {known.get(path, usual)}"
        )
    return reasons


def _refuse_a_data_set_as_a_class(root: Folder, splits: _Splits, confirmed: list[str]) -> None:
    """A repository may have its classes in Dataset/, and a few pictures in Examples/ beside it."""
    classes = {name for _, names in splits.values() for name in names}
    for one in _unwrapped(root).filled:
        if one.name not in classes or one.name in confirmed or len(one.filled) < 2:
            continue
        is_most = len(one.images) > 0.9 * len(root.images) and len(one.filled) > 2
        is_of_groups = groups.usual(folder.name for folder in one.filled)
        if (is_most and not is_of_groups) or re.fullmatch("data|dataset|images", one.name.lower()):
            inner = ", ".join(folder.name for folder in one.filled[:3])
            raise UserError(
                f"{one.name}/ may be a class, or may hold the classes, such as {inner}. Add "
                f"--is_class {quoted(one.name)} for the first, or use --dataset {quoted(one.path)}"
            )


def _with_tables(root: Folder) -> tuple[_Splits, dict[str, str]]:
    """Return the splits, in which tables override folders, and each image's class by its folder."""
    reader, failure = root.reader, None
    labels.refuse_workbooks(root, any_name=False)
    try:
        splits = by_layout(root)
    except NoSuchImage:
        raise
    except UserError as error:
        splits, failure = {}, error
    folder_classes = {image: x for both in splits.values() for image, x in zip(*both, strict=True)}
    rows = reader.tables.beside(root)
    if failure and 2 * sum(bool(row.label) for row in rows) <= len(root.images):
        labels.refuse_workbooks(root, any_name=True)
        raise UserError(f"{reader.unmatched}. And {failure}" if reader.unmatched else failure)
    if rows:
        splits = naming.settled(labels.overruled(root, splits, rows))
        labelled = {row.image for row in rows if row.label}
        if all(labelled.issuperset(files) for files, _ in splits.values()):
            reader.notes[:] = [note for note in reader.notes if note != _BY_FOLDER]
    if len({label for _, names in splits.values() for label in names}) < 2:
        labels.refuse_workbooks(root, any_name=True)
        if reader.unmatched:
            raise UserError(reader.unmatched)
    return splits, folder_classes


def listed(root: Folder, splits: _Splits) -> Listing:
    listing, group_of = Listing(root.path, notes=root.reader.notes), root.reader.group_of
    for split, (images, names) in splits.items():
        listing.splits[split] = root.names(images), names
        if group_of:
            listing.groups[split] = [group_of.get(image, naming.NONE) for image in images]
    return listing
