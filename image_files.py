"""Reading users' images: folders of files, .npz arrays and Dataset objects.

Each becomes a `Catalog`, which knows every image's class but reads none until asked. An image is
a (channels, height, width) tensor of bytes, or of floats in which 1 is white.
"""

import math
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from utils import UserError

_EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm".split()
)
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"]  # not EPS: it is a program
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_Share = Callable[[int, int], float]  # of an image's height and width, how much detail is needed


@dataclass
class Source:
    """One split: image n is items[indices[n]], a file's path or an image, of class labels[n]."""

    name: str
    items: Any
    labels: np.ndarray
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, n: int) -> Tensor:
        return self._read(n)

    def _read(self, n: int, share: _Share | None = None) -> Tensor:
        item = self.items[int(self.indices[n])]
        if isinstance(item, str):
            return read_image(item, share=share)
        return as_image(item, f"image {self.indices[n]} of {self.name}")

    def subset(self, chosen: np.ndarray) -> "Source":
        return Source(self.name, self.items, self.labels[chosen], self.indices[chosen])


@dataclass
class Catalog:
    classes: list[str]
    splits: dict[str, Source]  # train, and perhaps val and test


def catalog(where: str, splits: dict[str, tuple[Any, Any]], names: Any = None) -> Catalog:
    """From each split's (items, labels). `names` names the labels 0, 1, ... if they are numbers."""
    found = {split: _plain_labels(y, f"{where} ({split})") for split, (_, y) in splits.items()}
    values = sorted(set(found["train"]))
    for split, (items, _) in splits.items():
        if len(items) != len(found[split]) or not len(items):
            counts = f"{len(items)} images and {len(found[split])} labels"
            raise UserError(f"{where}: its {split} split has {counts}")
        for value in sorted(set(found[split]) ^ set(values), key=str):
            has, lacks = ("train", split) if value in values else (split, "train")
            raise UserError(f"{where}: class {value!r} is in the {has} split but not in {lacks}")
    if len(values) < 2:
        raise UserError(f"{where} has only class {values[0]!r}; at least two are needed")
    number = {value: n for n, value in enumerate(values)}
    sources = {
        split: Source(
            f"{where} ({split})",
            items,
            np.array([number[v] for v in found[split]]),
            np.arange(len(items)),
        )
        for split, (items, _) in splits.items()
    }
    return Catalog([str(value if names is None else names[value]) for value in values], sources)


def _plain_labels(labels: Any, where: str) -> list[Any]:
    y = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.ndim == 0 or y.size != len(y):
        raise UserError(f"{where} needs one label an image; its labels have shape {y.shape}")
    if y.dtype.kind == "f":
        if not np.isfinite(y).all():
            raise UserError(f"{where}: label {np.isfinite(y).argmin()} is NaN or infinite")
        y = y.astype(int) if (y == y.round()).all() else y
    return (np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y).ravel().tolist()


def _visible(folder: Path) -> list[Path]:
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=_name)


def _name(path: Path) -> str:
    """As text, with each accent in one form whichever system saved it."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def image_paths(folder: Path) -> list[str]:
    """The image files in and under a folder, in a fixed order."""
    paths = []
    for path in _visible(folder):
        if path.is_dir():
            paths += image_paths(path)
        elif path.name.lower().endswith(_EXTENSIONS):
            paths.append(str(path))
    return paths


def from_folder(root: Path) -> Catalog:
    """root/CLASS/..., or root/train/CLASS/... with perhaps val/ and test/ beside it."""

    def listing(folder: Path) -> tuple[list[str], list[str]]:
        paths, labels = [], []
        for class_folder in filter(Path.is_dir, _visible(folder)):
            if not (found := image_paths(class_folder)):
                raise UserError(
                    f"class {_name(class_folder)!r} is empty: no images in {class_folder}"
                )
            paths += found
            labels += [_name(class_folder)] * len(found)
        if not paths:
            raise UserError(f"{folder} has no class folders: put images in {folder / 'CLASS'}/")
        return paths, labels

    folders = [p for p in _visible(root) if p.is_dir()]
    splits = {_SPLITS[p.name.lower()]: p for p in folders if p.name.lower() in _SPLITS}
    # A train/ with no folders in it, among other classes, holds pictures of trains.
    if "train" not in splits or (
        len(splits) < len(folders) and not any(map(Path.is_dir, _visible(splits["train"])))
    ):
        if splits and len(splits) == len(folders):
            raise UserError(f"{root} has {' and '.join(splits)} images but no train/ folder")
        splits = {"train": root}
    return catalog(str(root), {split: listing(folder) for split, folder in splits.items()})


def from_npz(path: Path, memory: float) -> Catalog:
    """x_train and y_train, with perhaps x_val, y_val, x_test and y_test."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= memory:
            with np.load(path, allow_pickle=False) as file:
                arrays = {k.lower(): file[k] for k in file if k.lower().startswith(("x_", "y_"))}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UserError(f"cannot read {path} as an .npz of plain arrays: {error}") from None
    if size > memory:
        raise UserError(
            f"{path} unpacks to {size / 1e9:.1f} GB, and {memory / 1e9:.1f} GB fit in memory; "
            "save its images as files, which --image_size and --max_images reduce as they are read"
        )
    splits = {}
    for name, split in _SPLITS.items():
        keys = [f"x_{name}", f"y_{name}"]
        if missing := [key for key in keys if key not in arrays]:
            if name == "train" or len(missing) == 1:
                raise UserError(f"{path} has no array {' or '.join(missing)}")
            continue
        x, y = (arrays[key] for key in keys)
        if x.ndim not in (3, 4) or x.dtype.kind not in "buif" or not x.size:
            raise UserError(f"{path}: {keys[0]} is not images of numbers: {x.dtype} {x.shape}")
        splits[split] = x, y
    # Byte values often come as wider integers or as floats. The training images decide.
    train = splits["train"][0]
    if train.dtype != np.uint8 and train.min() >= 0 and 1 < train.max() <= 255:
        splits = {split: (_from_byte_scale(x), y) for split, (x, y) in splits.items()}
    return catalog(str(path), splits)


def _from_byte_scale(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        as_bytes = x.astype(np.uint8)
    return as_bytes if (as_bytes == x).all() else x.astype(np.float32) / 255


class _ImagesOf:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, n: int) -> Any:
        return self.dataset[n][0]


def from_dataset(dataset: Any) -> Catalog:
    """A map-style Dataset of (image, label), or a dict of them by split name."""
    datasets = dataset if isinstance(dataset, dict) else {"train": dataset}
    if "train" not in datasets or datasets.keys() - _SPLITS.keys():
        raise UserError("a dict of Datasets needs 'train', and may have 'val' and 'test'")
    splits = {
        _SPLITS[name]: (_ImagesOf(d), np.array([np.asarray(d[n][1]) for n in range(len(d))]))
        for name, d in datasets.items()
    }
    numbered = splits["train"][1].dtype.kind == "i"
    return catalog(
        "the Dataset", splits, getattr(datasets["train"], "classes", None) if numbered else None
    )


def read_image(path: str, header_only: bool = False, share: _Share | None = None) -> Any:
    """With `share`, a JPEG is decoded at a half, a quarter or an eighth where that is enough."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if share and image.format in ("JPEG", "MPO"):
                width, height = image.size
                turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                needed = share(width, height) if turned else share(height, width)
                image.draft(None, (math.ceil(needed * width), math.ceil(needed * height)))
            pixels = None if header_only else _pixels(image)
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"cannot read the image {path}: {error}") from None
    return None if pixels is None else _checked(pixels, path)


def _pixels(image: Image.Image) -> Tensor:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # 16-bit integers, or floats
        deep = torch.from_numpy(np.array(image, np.float32))[None]
        return deep if image.mode == "F" else deep / 65535
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = np.array(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    grey = all((x == x[:1]).all() for x in (rgb[:, ::16, ::16], rgb))  # a few pixels mostly tell
    return torch.from_numpy(rgb[:1] if grey else rgb)


def as_image(image: Any, name: str) -> Tensor:
    """From a PIL image, or an array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return _checked(_pixels(ImageOps.exif_transpose(image)), name)  # which copies it
    x = image.detach().cpu() if isinstance(image, Tensor) else np.asarray(image)
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.array(x, np.uint8 if x.dtype == np.uint8 else np.float32))
    if x.dim() not in (2, 3):
        raise UserError(f"{name} has shape {tuple(x.shape)}, which is not an image's")
    x = x[None] if x.dim() == 2 else x.permute(2, 0, 1) if _channels_last(x.shape) else x
    return _checked(x if x.dtype == torch.uint8 else x.float(), name)


def _channels_last(shape: Sequence[int]) -> bool:
    """Sides are at least 8. If that does not decide, a square image does, or the shorter axis."""
    first, middle, last = shape
    if min(first, last) >= 8 and middle in (first, last):
        return first == middle
    return last <= first


def _checked(x: Tensor, name: str) -> Tensor:
    if x.is_floating_point() and not x.isfinite().all():
        raise UserError(f"{name} has NaN or infinite pixels")
    return x


def as_float(x: Tensor) -> Tensor:
    return x / 255 if x.dtype == torch.uint8 else x


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Grey to colour, or colour to grey."""
    if len(x) == channels or len(x) == 1:
        return x.expand(channels, -1, -1)
    if (len(x), channels) != (3, 1):
        raise UserError(f"an image has {len(x)} channels where {channels} are needed")
    grey = (x * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)
    return grey if x.is_floating_point() else grey.round().to(x.dtype)


def fit(x: Tensor, height: int, width: int, zoom: float = 1.0) -> Tensor:
    """Resize an image until it covers height x width, `zoom` times over, and keep its centre."""
    scale = zoom * max(height / x.shape[1], width / x.shape[2])
    h, w = (int(side * scale + 1e-6) for side in x.shape[1:])
    if (h, w) != x.shape[1:]:
        x = F.interpolate(x[None], (h, w), mode="bilinear", antialias=True)[0]
    top, left = round((h - height) / 2), round((w - width) / 2)
    return x[:, top : top + height, left : left + width]
