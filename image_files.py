"""Reading users' images: files and arrays, which formats/ finds, and Dataset objects.

Each becomes a `Catalog`, which knows every image's class but reads none until asked. An image is
a (channels, height, width) tensor of bytes, or of floats in which 1 is white.
"""

import collections
import hashlib
import io
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from formats import SPLITS, Found, arrays, folders, torch_datasets, tree
from runtime import UserError

_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"]  # not EPS: it is a program
_UPRIGHT = {  # for each of EXIF's orientations
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_Share = Callable[[int, int], float]  # of an image's height and width, how much detail is needed


@dataclass
class Source:
    """One split: image n is items[indices[n]], a file's path or an image, of class labels[n]."""

    name: str
    items: Any
    labels: np.ndarray
    indices: np.ndarray
    groups: np.ndarray | None = None  # of the items, by number; below 0 for none
    scale: str | None = None  # of the network that will be given them: see formats/arrays.py
    digests: dict[int, int] = field(default_factory=dict)  # of the items, as far as they are known

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, n: int, share: _Share | None = None) -> Tensor:
        item = self.items[int(self.indices[n])]
        if isinstance(item, str):
            return read_image(item, share=share, scale=self.scale)
        return as_image(item, f"image {self.indices[n]} of {self.name}")

    __getitem__ = read

    def subset(self, chosen: np.ndarray) -> "Source":
        return replace(self, labels=self.labels[chosen], indices=self.indices[chosen])

    def paths(self) -> list[str]:
        items = [self.items[n] for n in self.indices] if isinstance(self.items, list) else []
        return [item for item in items if isinstance(item, str)]

    def names(self) -> np.ndarray:
        """A number for each image that no other image affects: from its file's name, or itself."""
        stems = (os.path.splitext(os.path.basename(path))[0] for path in self.paths())
        numbers = [_digest(tree.text(stem).encode()) for stem in stems]
        return np.array(numbers, np.int64) if numbers else self.contents()

    def contents(self) -> np.ndarray:
        """A number by which each image is known again, wherever it has moved."""
        paths = self.paths()
        for n, index in enumerate(self.indices.tolist()):
            if index not in self.digests:
                content = Path(paths[n]).read_bytes() if paths else self[n].numpy().tobytes()
                self.digests[index] = _digest(content)
        return np.array([self.digests[index] for index in self.indices.tolist()], np.int64)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


@dataclass
class Catalog:
    classes: list[str]
    splits: dict[str, Source]  # train, and perhaps val and test
    left_out: list[str] = field(default_factory=list)
    scale: str | None = None  # of its arrays, if it has any: see formats/arrays.py
    drawn: bool = False  # whether its test images were drawn from among the others
    notes: list[str] = field(default_factory=list)  # for the opening lines
    ours: set[str] = field(
        default_factory=set
    )  # the splits that were drawn from the training images


def catalog(where: str, splits: dict[str, tuple[Any, Any]], names: Any = None) -> Catalog:
    """From each split's (items, labels). `names` names the labels 0, 1, ... if they are numbers."""
    found = {split: _plain_labels(y, f"{where} ({split})") for split, (_, y) in splits.items()}
    values = sorted(set(found["train" if "train" in found else "test"]))
    for split, (items, _) in splits.items():
        if len(items) != len(found[split]) or not len(items):
            counts = f"{len(items)} images and {len(found[split])} labels"
            raise UserError(f"{where}: its {split} split has {counts}")
        for value in sorted(set(found[split]) - set(values), key=str):
            name = value if names is None else names[value]
            raise UserError(f"{where}: class {name!r} is in the {split} split but not in train")
    if len(values) < 2 and "train" in splits:
        raise UserError(f"{where} has only class {values[0]!r}; at least two are needed")
    number = {value: n for n, value in enumerate(values)}
    sources = {}
    for split, (items, _) in splits.items():
        labels = np.array([number[value] for value in found[split]])
        sources[split] = Source(f"{where} ({split})", items, labels, np.arange(len(items)))
    return Catalog([str(value if names is None else names[value]) for value in values], sources)


def catalog_of(where: object, found: Found, to_test: bool = False, names: Any = None) -> Catalog:
    """`to_test`: only the images to test on, which without a split for that are all of them."""
    splits = found.splits
    if to_test and splits:
        splits = {"test": next(splits[name] for name in ("test", "val", "train") if name in splits)}
    elif "train" not in splits:
        raise UserError(f"{where} has {' and '.join(splits) or 'no'} images but no train split")
    result = catalog(str(where), splits, names)
    result.left_out, result.scale, result.notes = found.left_out, found.scale, found.notes
    if not to_test and (groups := found.groups.get("train")) is not None:
        if len(groups) != len(result.splits["train"]):
            raise UserError(
                f"{where} needs one group for each training image, and has {len(groups)}"
            )
        groups = np.asarray(groups, str)
        result.splits["train"].groups = np.where(
            groups == "", -1, np.unique(groups, return_inverse=True)[1]
        )
    result.drawn = to_test and list(found.splits) == ["train"]
    return result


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


def image_paths(folder: Path) -> list[str]:
    """The image files in and under a folder, in a fixed order."""
    return tree.Folder(folder).images


def from_folder(root: Path) -> Catalog:
    """In any of the layouts of formats/folders.py."""
    return catalog_of(root, folders.read(root, math.inf))


def from_npz(path: Path, memory: float) -> Catalog:
    """x_train and y_train, with perhaps those of val and test, under these or other usual names."""
    return catalog_of(path, arrays.from_npz(path, memory))


class _ImagesOf:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, n: int) -> Any:
        return self.dataset[n][0]


def from_dataset(dataset: Any, to_test: bool = False, old_rules: bool = False) -> Catalog:
    """A map-style Dataset of (image, label), or a dict of them by split name."""
    datasets = dataset if isinstance(dataset, dict) else {"train": dataset}
    if not (to_test or "train" in datasets) or not datasets or datasets.keys() - SPLITS.keys():
        raise UserError("a dict of Datasets needs 'train', and may have 'val' and 'test'")
    splits: dict[str, tuple[Any, Any]] = {
        SPLITS[name]: (_ImagesOf(d), np.array([np.asarray(d[n][1]) for n in range(len(d))]))
        for name, d in datasets.items()
    }
    images, labels = splits.get("train") or next(iter(splits.values()))
    numbered = all(y.dtype.kind in "iu" and y.ndim == 1 and len(y) for _, y in splits.values())
    names = getattr(images.dataset, "classes", None) if labels.dtype.kind == "i" else None
    if numbered and not old_rules:
        numbers, names = torch_datasets.by_name({k: (x.dataset, y) for k, (x, y) in splits.items()})
        splits = {split: (x, numbers[split]) for split, (x, _) in splits.items()}
    found = Found(
        splits, notes=[f"labels: the Dataset's {'numbers' if names is None else 'classes'}"]
    )
    return catalog_of("the Dataset", found, to_test, names)


def _open(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        # Some malformed EXIF stops Pillow from opening a good JPEG. Renamed, it is passed over.
        before, found, after = Path(path).read_bytes().partition(b"Exif\0\0")
        if not found:
            raise
        return Image.open(io.BytesIO(before + b"None\0\0" + after), formats=["JPEG"])


def read_image(
    path: str, header_only: bool = False, share: _Share | None = None, scale: str | None = None
) -> Any:
    """With `share`, a JPEG is decoded at a half, a quarter or an eighth where that is enough.

    `scale` is that of the network that will be given the image.
    """
    try:
        with _open(path) as image:
            if share and image.format in ("JPEG", "MPO"):
                width, height = image.size
                needed = share(width, height) if _orientation(image) > 4 else share(height, width)
                image.draft(None, (math.ceil(needed * width), math.ceil(needed * height)))
            pixels = None if header_only else _pixels(image, scale)
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"cannot read the image {path}: {error}") from None
    return None if pixels is None else _checked(pixels, path)


def losses(paths: list[str]) -> list[str]:
    """What reading these files leaves out, by their headers."""
    counts: collections.Counter[str] = collections.Counter()
    for path in (path for path in paths if not path.lower().endswith((".jpg", ".jpeg"))):
        with suppress(Exception), Image.open(path, formats=_FORMATS) as image:  # see read_image
            deep = image.mode[0] not in "IF" and bool(re.search(";16[BLN]", str(image.tile)))
            counts["the lower 8 of 16 bits in {:,} colour images"] += deep
            counts["{:,} further pages or frames"] += getattr(image, "n_frames", 1) - 1
    return [what.format(count) for what, count in counts.items() if count]


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # malformed EXIF can raise anything, and the picture is still good
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _pixels(image: Image.Image, scale: str | None = None) -> Tensor:
    image.load()  # which turns a TIFF upright
    if (orientation := _orientation(image)) > 1:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode[0] in "IF":  # 16-bit integers, or floats
        deep = torch.from_numpy(np.array(image, np.float32))[None]
        if scale in ("as is", "0 to 255"):  # it was trained on arrays of such numbers
            return torch.from_numpy(arrays.on_scale(deep.numpy(), scale))
        return deep if image.mode == "F" else deep / 65535
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = np.array(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    grey = all((x == x[:1]).all() for x in (rgb[:, ::16, ::16], rgb))  # a few pixels mostly tell
    return torch.from_numpy(rgb[:1] if grey else rgb)


def as_image(image: Any, name: str, scale: str | None = None) -> Tensor:
    """From a PIL image, or an array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return _checked(_pixels(image, scale), name)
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
