"""Train a cell's network on large images, by P-DARTS's recipe for ImageNet's mobile setting.

    torchrun --nproc_per_node 8 train_imagenet.py --arch EvNAS_A --dataset /datasets/imagenet
    python train_imagenet.py --dataset shapes --image_size 32 --layers 3 --epochs 2

The data set's folder holds train/ and val/, each with one folder per class. The images are read
from disk as they are needed, so the data set need not fit into memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import train_final
import utils
from loading import image_stream
from loading.flags import ImageFlags
from runtime.datasets import Data, DataRequest
from runtime.flags import SPEED, flag, like
from runtime.run_folder import Log
from train_final import TrainFlags


@dataclass
class ImageNetFlags(ImageFlags, TrainFlags):
    """train_final.py's flags, with the defaults of the ImageNet recipe."""

    SCRIPT = "train_imagenet"
    PRESETS = []  # noqa: RUF012
    IMAGENET = True

    dataset: Any = like(
        TrainFlags,
        "dataset",
        "imagenet",
        "the images: a folder or an .npz file. imagenet means the folder --data if that has a "
        "train/, and otherwise imagenet/ inside it.",
    )
    image_size: int | None = like(
        ImageFlags, "image_size", 224, "the side of the square crops that the network sees"
    )
    epochs: int = like(TrainFlags, "epochs", 250)
    init_channels: int = like(TrainFlags, "init_channels", 48)
    layers: int = like(TrainFlags, "layers", 14)
    batch_size: int = like(TrainFlags, "batch_size", 256)
    learning_rate: float = like(
        TrainFlags, "learning_rate", 0.1, "the initial learning rate; use 0.5 with a batch of 1024"
    )
    weight_decay: float = like(TrainFlags, "weight_decay", 3e-5)
    cutout: bool = like(TrainFlags, "cutout", False)
    drop_path_prob: float = like(TrainFlags, "drop_path_prob", 0.0)
    label_smooth: float = like(TrainFlags, "label_smooth", 0.1)
    lr_scheduler: str = like(TrainFlags, "lr_scheduler", "linear")
    warmup_epochs: int | None = like(
        TrainFlags,
        "warmup_epochs",
        None,
        "the number of epochs over which the learning rate rises (default: 5 for a batch above "
        "256, else 0)",
    )
    workers: int | None = flag(
        None,
        "the number of processes that read images for each GPU (default: one per core, up to 8)",
        SPEED,
        low=0,
        on_resume="free",
    )
    draft: bool = flag(
        True,
        "load faster, by decoding large JPEGs at a reduced size and by a quicker colour jitter",
        SPEED,
    )

    def __post_init__(self) -> None:
        if self.dataset == "imagenet":
            self.dataset = imagenet_folder(Path(self.data))
        if self.warmup_epochs is None:
            self.warmup_epochs = 5 if self.batch_size > 256 else 0
        super().__post_init__()

    def unused(self) -> dict[str, str]:
        return super().unused() | {"crop_padding": "this script's random crop needs no padding"}

    def load_data(self, device: torch.device, request: DataRequest) -> Data:
        return image_stream.load(self, device, request)


def imagenet_folder(data: Path) -> str:
    """Find ImageNet. DARTS's --data is the folder that holds imagenet/, and P-DARTS's is that."""
    return str(data if (data / "train").is_dir() else data / "imagenet")


def train(*, log: Log | None = None, **settings: Any) -> dict[str, Any]:
    """Train a network, and return the content of its result.json, with the run's `folder` added."""
    return train_final.run(ImageNetFlags, settings, log)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        train(**ImageNetFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
