"""Train a cell's network on large images, in ImageNet's mobile setting: P-DARTS's recipe.

    torchrun --nproc_per_node 8 train_imagenet.py --arch EvNAS_A --dataset /datasets/imagenet
    python train_imagenet.py --dataset shapes --image_size 32 --layers 3 --epochs 2

A data set's folder holds train/ and val/, each with a folder per class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import train_final
import utils
from runtime.datasets import Data, Use
from runtime.flags import LAYERS, WIDTH, flag


@dataclass
class ImageNetFlags(train_final.TrainFlags):
    SCRIPT = "train_imagenet"
    IMAGENET = True
    OVERRIDES = []  # noqa: RUF012

    dataset: Any = flag("imagenet", "a folder or an .npz; imagenet is --data, or imagenet/ in it")
    image_size: int | None = flag(224, "the side of the square crops", low=8, high=4096)
    epochs: int = flag(250, "passes over the training images", low=1)
    init_channels: int = flag(48, "the first cell's width", **WIDTH)
    layers: int = flag(14, "cells; two of them reduce", **LAYERS)
    batch_size: int = flag(256, "images a training step, over all processes", low=2)
    learning_rate: float = flag(0.1, "the initial rate; 0.5 suits a batch of 1024", above=0)
    weight_decay: float = flag(3e-5, "on every parameter", low=0)
    cutout: bool = flag(False, "blank a random square of each training image")
    drop_path_prob: float = flag(0.0, "what drop-path rises to", low=0, high=0.99)
    label_smooth: float = flag(0.1, "the share of a target spread over all classes", low=0, high=1)
    lr_scheduler: str = flag("linear", "how the rate falls to 0", choices=("cosine", "linear"))
    warmup_epochs: int | None = flag(None, "(default: 5 for a batch above 256, else 0)", low=0)
    workers: int | None = flag(None, "loaders a process (default: up to 8)", low=0, free=True)
    draft: bool = flag(True, "decode JPEGs no larger than needed, and jitter colours quickly")

    def __post_init__(self) -> None:
        if self.dataset == "imagenet":
            self.dataset = imagenet_folder(Path(self.data))
        if self.warmup_epochs is None:
            self.warmup_epochs = 5 if self.batch_size > 256 else 0
        super().__post_init__()

    def load_data(self, device: torch.device, use: Use) -> Data:
        utils.need("loading/", "train_imagenet.py")
        from loading import image_stream

        return image_stream.load(self, device, use)


def imagenet_folder(data: Path) -> str:
    """DARTS's --data is the folder that holds imagenet/. P-DARTS's is that folder itself."""
    return str(data if (data / "train").is_dir() else data / "imagenet")


def train(**settings: Any) -> dict[str, Any]:
    """Train a network; returns result.json's content, and the run's `folder`."""
    return train_final.run(ImageNetFlags, settings)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        train(**ImageNetFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
