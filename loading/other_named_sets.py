"""The named data sets that the core does not read: MNIST, Fashion-MNIST, SVHN and ImageNet16."""

from pathlib import Path

import numpy as np

from loading import formats
from runtime.named_sets import Arrays
from utils import UserError

# The (classes, image side) of every named set, so that sizes can be counted without the data.
SIZES = {
    "cifar10": (10, 32),
    "cifar100": (100, 32),
    "svhn": (10, 32),
    "shapes": (10, 16),
    "mnist": (10, 28),
    "fashionmnist": (10, 28),
    "imagenet16-120": (120, 16),
    "imagenet": (1000, 224),
}
GREY = ("mnist", "fashionmnist")


def arrays(name: str, root: Path) -> Arrays:
    return _imagenet16(root) if name == "imagenet16-120" else _digits_or_fashion(name, root)


def _digits_or_fashion(name: str, root: Path) -> Arrays:
    from torchvision import datasets

    try:
        if name == "svhn":
            parts = [datasets.SVHN(root, split, download=True) for split in ("train", "test")]
            train, test = ((part.data, part.labels) for part in parts)
        else:
            kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
            parts = [kind(root, train, download=True) for train in (True, False)]
            train, test = ((part.data.numpy()[:, None], part.targets.numpy()) for part in parts)
    except ImportError:
        raise UserError("svhn's files need one more package: pip install scipy") from None
    except Exception as error:  # from the network, the archive or the check
        why = " ".join(str(error).split())
        raise UserError(f"cannot fetch {name} into {root} through torchvision: {why}") from None
    return train, test, parts[0].classes if name == "fashionmnist" else None


def _imagenet16(root: Path) -> Arrays:
    files = {"train": [f"train_data_batch_{n}" for n in range(1, 11)], "test": ["val_data"]}
    folder = root if (root / "val_data").exists() else root / "ImageNet16"
    for file in (*files["train"], *files["test"]):
        if not (folder / file).is_file():
            raise UserError(
                f"{folder / file} is missing: put ImageNet16's train_data_batch_1 to _10 and "
                f"val_data, from the NAS-Bench-201 authors' download, in {folder}"
            )

    def batch_of(path: Path) -> tuple[np.ndarray, np.ndarray]:
        with path.open("rb") as file:
            batch = formats.unpickle(file, path, formats.NUMPY_GLOBALS)
        try:
            labels = np.array(batch["labels"])
            return batch["data"].reshape(-1, 3, 16, 16)[labels <= 120], labels[labels <= 120] - 1
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{path} is damaged: it is not a batch of ImageNet16") from None

    splits = {}
    for split, names in files.items():
        images, labels = zip(*(batch_of(folder / name) for name in names), strict=True)
        splits[split] = np.concatenate(images), np.concatenate(labels)
    return splits["train"], splits["test"], None
