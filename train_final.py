"""Train a cell's network on small images: the papers' 600-epoch CIFAR recipe or, for a
NAS-Bench-201 cell, that benchmark's.

    python train_final.py --arch EvNAS_A
    python train_final.py --arch EvNAS_A --dataset shapes --init_channels 8 --layers 5 --epochs 5
"""

from collections.abc import Sequence
from typing import Any

import trainer
from runtime import messages
from trainer import TrainFlags


def train(**settings: Any) -> dict[str, Any]:
    """Train a network; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label).
    """
    return trainer.run(TrainFlags, settings, TrainFlags.load_data)


def main(argv: Sequence[str] | None = None) -> None:
    with messages.one_line_errors():
        train(**TrainFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
