"""The splits and the scoring of --preset authors. Its settings are in runtime/presets.py.

It does what the authors' programs do, except where those look at test images.
"""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from runtime import datasets, devices
from runtime.batches import Augmentation
from runtime.datasets import Catalog
from runtime.fitness import Fitness, Training


def splits(flags: Any) -> Catalog | None:
    """Return the authors' split of the whole of CIFAR, or None where we cannot use theirs.

    In NAS-Bench-201's space they validate CIFAR-100 on test images. We take their list for the
    DARTS space to be each class's first 400 images, which we could not check.
    """
    portion = {"cifar10": 0.5, "cifar100": 0.8 if flags.space == "darts" else None}
    if not flags.named_set or flags.max_images or flags.train_portion != portion.get(flags.dataset):
        return None
    catalog = datasets.open_named(flags.dataset, Path(flags.data))
    images = catalog.splits["train"]
    if flags.dataset == "cifar100":
        trains = datasets.first_of_each_class(images, flags.train_portion, catalog.classes)
    else:
        order = list(range(len(images)))
        if flags.algo == "nevonas" or flags.space == "nb201":
            random.Random(1021).shuffle(order)
        trains = np.isin(np.arange(len(images)), order[: len(order) // 2])
    return catalog.holding_out("val", images, ~trains)


class _Reshuffled:
    """Validation images that are shuffled, and perhaps augmented, anew for each individual."""

    def __init__(self, images: Any, augmentation: Augmentation | None) -> None:
        self.images, self.augmentation, self.device = images, augmentation, images.device

    def __len__(self) -> int:
        return len(self.images)

    def batches(self, indices: list[Tensor]) -> Any:
        order = torch.randperm(len(self))
        return self.images.batches([order[batch] for batch in indices], self.augmentation)


class Scoring(Fitness):
    """Scores each individual on the supernet separately, even if another is equal to it."""

    def __init__(self, supernet: Any) -> None:
        super().__init__(supernet.flags, supernet.device)
        self.supernet, self.backend, self.generation = supernet, supernet.backend, 0
        images = supernet.valid_images
        augmentation = (
            supernet.learner.augmentation(images) if self.flags.space == "darts" else None
        )
        supernet.valid_images = _Reshuffled(images, augmentation)

    def train(self, genes: np.ndarray, generation: int) -> Training:
        self.generation = generation
        return self.supernet.train(genes, generation)

    def score(self, genes: np.ndarray) -> np.ndarray:
        supernet, count = self.supernet, len(self.supernet.valid_images)
        alphas = supernet.alphas(genes, "fitness")

        def correct(n: int) -> Tensor:
            torch.manual_seed(utils.mix_seed(self.flags.seed, self.generation, n, 1))
            return supernet.count_correct(alphas[n], 0, count)

        with supernet.keeping_statistics():
            hits = devices.measure_each(correct, range(len(genes)), self.device, self.scoring)
        return 100 * hits / count

    def state_dict(self) -> dict[str, Any]:
        return self.supernet.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.supernet.load_state_dict(state)
