"""--preset authors: what the authors' programs do, except where they look at test images."""

import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import utils
from runtime import datasets
from runtime.batches import Augmentation
from runtime.datasets import Catalog
from runtime.flags import Settings
from runtime.searches import Fitness, Training

if TYPE_CHECKING:
    from train_search import SearchFlags

# By whether it is NEvoNAS, and the space.
_SETTINGS: dict[tuple[bool, str], Settings] = {
    (False, "darts"): {"bn": "batch", "seed": 18},
    (False, "nb201"): {"bn": "running", "seed": 18, "cutout": False},
    (True, "darts"): {"bn": "running", "stale_survivors": True, "knn": 3},
    (True, "nb201"): {"bn": "batch", "stale_survivors": True},
}


def settings(flags: "SearchFlags") -> Settings:
    common = {"precision": "float32", "eval_batch_size": 1024}
    return common | _SETTINGS[flags.algo == "nevonas", flags.space]


def splits(flags: "SearchFlags") -> Catalog | None:
    """Of CIFAR, whole. In NAS-Bench-201's space they validate CIFAR-100 on test images."""
    portion = {"cifar10": 0.5, "cifar100": 0.8 if flags.space == "darts" else None}
    if not flags.named_set or flags.max_images or flags.train_portion != portion.get(flags.dataset):
        return None
    found = datasets.open_named(flags.dataset, Path(flags.data))
    images = found.splits["train"]
    if flags.dataset == "cifar100":
        trains = datasets.first_of_each_class(images, flags.train_portion, found.classes)
    else:
        order = list(range(len(images)))
        if flags.algo == "nevonas" or flags.space == "nb201":
            random.Random(1021).shuffle(order)
        trains = np.isin(np.arange(len(images)), order[: len(order) // 2])
    return found.holding_out("val", images, ~trains)


class _Reshuffled:
    """Validation images in another order and, in the DARTS space, augmented as in training."""

    def __init__(self, images: Any, augmentation: Augmentation | None) -> None:
        self.images, self.augmentation, self.device = images, augmentation, images.device

    def __len__(self) -> int:
        return len(self.images)

    def batches(self, indices: list[Tensor]) -> Any:
        order = torch.randperm(len(self))
        return self.images.batches([order[batch] for batch in indices], self.augmentation)


class Scoring(Fitness):
    """The supernet, on which each individual is scored anew, even if another is equal to it."""

    def __init__(self, supernet: Any) -> None:
        super().__init__(supernet.flags, supernet.device)
        self.supernet, self.backend, self.generation = supernet, supernet.backend, 0
        self.state_dict, self.load_state_dict = supernet.state_dict, supernet.load_state_dict
        images = supernet.valid_images
        changes = supernet.learner.augmentation(images) if self.flags.space == "darts" else None
        supernet.valid_images = _Reshuffled(images, changes)

    def train(self, genes: np.ndarray, generation: int) -> Training:
        self.generation = generation
        return self.supernet.train(genes, generation)

    def score(self, genes: np.ndarray) -> np.ndarray:
        supernet, count = self.supernet, len(self.supernet.valid_images)
        alphas = torch.from_numpy(supernet.decoded(genes, "fitness")).to(self.device)

        def correct(n: int) -> Tensor:
            torch.manual_seed(utils.mix_seed(self.flags.seed, self.generation, n, 1))
            return supernet.count_correct(alphas[n], 0, count)

        with supernet.keeping_statistics():
            hits = utils.measure_each(correct, range(len(genes)), self.device, self.scoring)
        return 100 * hits / count
