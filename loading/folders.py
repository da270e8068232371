"""The layouts in which folders of images are distributed. `LAYOUTS` is the table of them."""

from collections.abc import Collection
from pathlib import Path

from loading import arrays, groups, labels, naming, strays
from loading.naming import Found, Reading
from loading.tables import NoSuchImage
from loading.tree import Folder, is_image
from utils import UserError

_Listing = tuple[list[str], list[str]]  # paths, and their classes
_Splits = dict[str, _Listing]
_BY_FOLDER = "labels: the names of the folders"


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
        naming.split_of(one.name) or naming.HOLDERS & {*naming.words(one.name)}
        for one in root.filled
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
    return listing(root.filled[0])


def _plain_classes(root: Folder) -> _Splits:
    """CLASS/."""
    return {"train": _classes(root)}


LAYOUTS = [_by_table, _splits_of_classes, _classes_of_splits, _wrapped, _plain_classes]


def listing(root: Folder) -> _Splits:
    return naming.settled(next(splits for layout in LAYOUTS if (splits := layout(root))))


def read(path: Path, memory: float, scale: str | None, asked: str | None) -> Found:
    """`asked` is --groups."""
    reading = Reading(asked, labels.Tables())
    root = Folder(path, reading)
    if not root.images and (files := root.ending(".npy")):
        found = arrays.read(path, memory, scale, asked)
        found.left_out += root.left_out(file for file in root.files if Path(file) in files)
        return found
    reading.set_aside, left_out = strays.find(root)
    root = Folder(path, reading) if reading.set_aside else root
    splits, by_layout = _with_tables(root)
    images = [image for files, _ in splits.values() for image in files]
    if not reading.group_of and asked in (None, "subfolder", "subfolders"):
        names = [name for _, names in splits.values() for name in names]
        classes = [by_layout.get(image, "") for image in images]
        by_class = len({*zip(classes, names, strict=True)}) == len({*classes}) == len({*names})
        folder_names = classes if by_class else names
        if each := groups.by_folder(root.names(images), folder_names, bool(asked)):
            reading.group_of = dict(zip(images, each, strict=True))
            reading.notes.append("groups: the subfolders")
    found = listed(root, splits)
    found.left_out += left_out + root.left_out([*images, *root.consulted()])
    return found


def _with_tables(root: Folder) -> tuple[_Splits, dict[str, str]]:
    """Its listing, in which tables beat folders; and each image's class by the layout alone."""
    reading, failure = root.reading, None
    labels.refuse_workbooks(root, any_name=False)
    try:
        splits = listing(root)
    except NoSuchImage:
        raise
    except UserError as error:
        splits, failure = {}, error
    by_layout = {image: x for both in splits.values() for image, x in zip(*both, strict=True)}
    rows = reading.tables.beside(root)
    if failure and 2 * sum(bool(row.label) for row in rows) <= len(root.images):
        labels.refuse_workbooks(root, any_name=True)
        raise UserError(f"{reading.unmatched}. And {failure}" if reading.unmatched else failure)
    if rows:
        splits = naming.settled(labels.overruled(root, splits, rows))
        labelled = {row.image for row in rows if row.label}
        if all(labelled.issuperset(files) for files, _ in splits.values()):
            reading.notes[:] = [note for note in reading.notes if note != _BY_FOLDER]
    if len({label for _, names in splits.values() for label in names}) < 2:
        labels.refuse_workbooks(root, any_name=True)
        if reading.unmatched:
            raise UserError(reading.unmatched)
    return splits, by_layout


def listed(root: Folder, splits: _Splits) -> Found:
    found, group_of = Found(root.path, notes=root.reading.notes), root.reading.group_of
    for split, (images, names) in splits.items():
        found.splits[split] = root.names(images), names
        if group_of:
            found.groups[split] = [group_of.get(image, naming.NONE) for image in images]
    return found
