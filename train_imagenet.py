"""Train a cell's network on large images, in ImageNet's mobile setting: P-DARTS's recipe.

    torchrun --nproc_per_node 8 train_imagenet.py --arch EvNAS_A --dataset /datasets/imagenet
    python train_imagenet.py --dataset shapes --image_size 32 --layers 3 --epochs 2

A data set's folder holds train/ and val/, each with a folder per class.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

import image_stream
import trainer
from flags import LAYERS, WIDTH, flag
from image_data import Data
from runtime import messages


@dataclass
class ImageNetFlags(trainer.TrainFlags):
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
    _: KW_ONLY
    draft: bool = flag(True, "decode JPEGs no larger than needed, and jitter colours quickly")

    def __post_init__(self) -> None:
        if self.dataset == "imagenet":
            self.dataset = image_stream.imagenet_folder(Path(self.data))
        if self.warmup_epochs is None:
            self.warmup_epochs = 5 if self.batch_size > 256 else 0
        super().__post_init__()

    def load_data(self, device: torch.device) -> Data:
        return image_stream.load(self, device, self.workers, self.in_channels)


def train(**settings: Any) -> dict[str, Any]:
    """Train a network; returns result.json's content, and the run's `folder`."""
    return trainer.run(ImageNetFlags, settings, ImageNetFlags.load_data)


def main(argv: Sequence[str] | None = None) -> None:
    with messages.one_line_errors():
        train(**ImageNetFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
