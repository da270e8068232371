"""The data sets that go by a name: torchvision's, ImageNet16-120 and `shapes`."""

from pathlib import Path
from typing import Any

import numpy as np

import image_files
from image_files import Catalog
from runtime import UserError, storage

# (mean, deviation) as each space's reference programs have them. Other sets are measured.
_IMAGENET16 = np.divide([[122.68, 116.66, 104.01], [63.22, 61.26, 65.09]], 255)
NORMALISATION: dict[tuple[str, str], Any] = {
    ("darts", "cifar10"): [
        [0.49139968, 0.48215827, 0.44653124],
        [0.24703233, 0.24348505, 0.26158768],
    ],
    ("darts", "cifar100"): [[0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]],
    ("darts", "imagenet"): [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]],
    ("darts", "imagenet16-120"): _IMAGENET16,
    ("nb201", "cifar10"): np.divide([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]], 255),
    ("nb201", "cifar100"): np.divide([[129.3, 124.1, 112.4], [68.2, 65.4, 70.4]], 255),
    ("nb201", "imagenet16-120"): _IMAGENET16,
}
# Known without the data at hand: (classes, image side).
SIZES = {"cifar10": (10, 32), "cifar100": (100, 32), "svhn": (10, 32), "shapes": (10, 16)}
SIZES |= {"mnist": (10, 28), "fashionmnist": (10, 28)}
SIZES |= {"imagenet16-120": (120, 16), "imagenet": (1000, 224)}
GREY = ("mnist", "fashionmnist")
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()


def open_named(name: str, root: Path) -> Catalog:
    if name == "shapes":
        return _shapes()
    if name in (*GREY, "svhn"):
        return _digits_or_fashion(name, root)
    return _imagenet16(root) if name == "imagenet16-120" else _cifar(name, root)


def _digits_or_fashion(name: str, root: Path) -> Catalog:
    from torchvision import datasets

    try:
        if name == "svhn":
            parts = [datasets.SVHN(root, split, download=True) for split in ("train", "test")]
            train, test = ((part.data, part.labels) for part in parts)
        else:
            kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
            parts = [kind(root, train, download=True) for train in (True, False)]
            train, test = ((part.data.numpy(), part.targets.numpy()) for part in parts)
    except ImportError:
        raise UserError("svhn's files need one more package: pip install scipy") from None
    except Exception as error:  # from the network, the archive or the check
        why = " ".join(str(error).split())
        raise UserError(f"cannot fetch {name} into {root} through torchvision: {why}") from None
    names = parts[0].classes if name == "fashionmnist" else None
    return image_files.catalog(name, {"train": train, "test": test}, names)


def _cifar(name: str, root: Path) -> Catalog:
    from torchvision import datasets  # slow to import

    kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    # torchvision checks each file's MD5 before it unpickles it. Damaged files are left as they are.
    unpacked, archive = root / kind.base_folder, root / kind.filename
    present = unpacked.exists()
    try:
        train, test = kind(root, True, download=not present), kind(root, False)
    except Exception as error:  # from the network, the archive or the check
        cause = f"{unpacked} is incomplete or damaged; remove it, or" if present else ""
        cause = cause or f"cannot download {name} ({error});"
        raise UserError(f"{cause} fetch {kind.url} and unpack it in {archive.parent}") from None
    splits = {"train": (train.data, train.targets), "test": (test.data, test.targets)}
    return image_files.catalog(name, splits, train.classes)


def _imagenet16(root: Path) -> Catalog:
    files = {"train": [f"train_data_batch_{n}" for n in range(1, 11)], "test": ["val_data"]}
    folder = root if (root / "val_data").exists() else root / "ImageNet16"
    for name in (*files["train"], *files["test"]):
        if not (folder / name).is_file():
            raise UserError(
                f"{folder / name} is missing: put ImageNet16's train_data_batch_1 to _10 and "
                f"val_data, from the NAS-Bench-201 authors' download, in {folder}"
            )

    def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
        with path.open("rb") as file:
            batch = storage.unpickle(file, path, storage.NUMPY_GLOBALS)
        try:
            labels = np.array(batch["labels"])
            return batch["data"].reshape(-1, 3, 16, 16)[labels <= 120], labels[labels <= 120] - 1
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{path} is damaged: it is not a batch of ImageNet16") from None

    splits = {}
    for split, names in files.items():
        images, labels = zip(*(read(folder / name) for name in names), strict=True)
        splits[split] = np.concatenate(images), np.concatenate(labels)
    return image_files.catalog("imagenet16-120", splits)


def _shapes() -> Catalog:
    """Five figures, filled or hollow, of any colour, size, place and angle, on noise and blots."""
    count, side = 5000, SIZES["shapes"][1]
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 10
    rows, columns = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")

    def uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (count, channels, 1, 1))

    def positions(reach: float) -> np.ndarray:  # each pixel as a complex number, from a centre
        return columns - uniform(-reach, reach) + 1j * (rows - uniform(-reach, reach))

    z = positions(0.2) * np.exp(1j * uniform(-0.4, 0.4)) / uniform(0.6, 0.85)
    x, y = abs(z.real), abs(z.imag)
    gauges = {  # 1 on the figure's edge, less inside
        "circle": abs(z),
        "square": 1.2 * np.maximum(x, y),
        "triangle": np.maximum(1.6 * z.imag, 1.5 * x - 0.9 * z.imag),
        "cross": np.maximum(np.maximum(x, y), 2.2 * np.minimum(x, y)),
        "bar": np.maximum(0.9 * x, 2 * y),
    }
    gauge = np.stack(list(gauges.values()))[labels // 2, np.arange(count)]
    hole = (labels % 2).reshape(-1, 1, 1, 1) * np.clip(8 * (0.6 - gauge), 0, 1)
    images = uniform(0, 0.4, 3) + uniform(0.25, 0.6, 3) * (np.clip(8 * (1 - gauge), 0, 1) - hole)
    for _ in range(2):
        images += uniform(-0.3, 0.3, 3) * (abs(positions(1)) < 0.25)
    images = (255 * np.clip(images + rng.normal(0, 0.06, images.shape), 0, 1)).astype(np.uint8)
    names = [f"{style} {figure}" for figure in gauges for style in ("filled", "hollow")]
    splits = {"train": (images[:4000], labels[:4000]), "test": (images[4000:], labels[4000:])}
    return image_files.catalog("shapes", splits, names)
