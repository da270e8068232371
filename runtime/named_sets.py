"""The data sets that the core reads itself: CIFAR, and `shapes`, which is generated."""

from pathlib import Path
from typing import Any

import numpy as np

from utils import UserError

# (mean, standard deviation) by space and data set, as in DARTS's and NAS-Bench-201's programs.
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
# The (images, labels) of train and of test, and the class names. Images are (N, C, H, W) bytes.
Arrays = tuple[Any, Any, list[str] | None]


def cifar(name: str, root: Path) -> Arrays:
    from torchvision import datasets  # slow to import

    kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    # torchvision checks each file's MD5 before it unpickles it. Damaged files are left as they are.
    unpacked, archive = root / kind.base_folder, root / kind.filename
    present = unpacked.exists()
    try:
        train, test = kind(root, True, download=not present), kind(root, False)
    except Exception as error:  # from the network, the archive or the check
        if present:
            cause = f"{unpacked} is incomplete or damaged; remove it, or"
        else:
            cause = f"cannot download {name} ({error});"
        raise UserError(f"{cause} fetch {kind.url} and unpack it in {archive.parent}") from None
    first, second = ((x.data.transpose(0, 3, 1, 2), np.array(x.targets)) for x in (train, test))
    return first, second, train.classes


def shapes() -> Arrays:
    """Draw five figures, filled or hollow, in any colour, size, place and angle, over noise."""
    count, side = 5000, 16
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
    return (images[:4000], labels[:4000]), (images[4000:], labels[4000:]), names
