"""How a supernet scores cells: on which images, by which measure, and once it is frozen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import genotypes
from genotypes import Cell
from runtime import devices
from runtime.batches import TensorSplit
from runtime.blueprints import read_arch
from runtime.datasets import Data
from runtime.evaluation import Outcomes
from search_extras.fitnesses import key_of
from weight_sharing.paths import PathSizes

_REFERENCE_CELLS = 48  # the random cells whose scores give --size_weight its unit
_SHRUNK_AT_ONCE = 1024  # images


def reduced(data: Data, side: int | None, val_images: int | None) -> Data:
    """Return the data with at most this shorter side, and at most so many validation images."""
    channels, *sides = data.spec.shape
    factor = min(1, (side or min(sides)) / min(sides))
    sides = [round(length * factor) for length in sides]
    spec, splits = replace(data.spec, shape=(channels, *sides)), dict(data.splits)
    for name in "train", "val":
        split: Any = splits[name]
        pixels, labels = split.pixels, split.labels
        if name == "val":  # shuffled, or a batch's statistics could be those of one class
            chosen = np.random.default_rng(0).permutation(len(labels))[:val_images]
            pixels, labels = pixels[chosen], labels[chosen]
        if factor < 1:
            pixels = torch.cat([_shrunk(x, sides) for x in pixels.cpu().split(_SHRUNK_AT_ONCE)])
        splits[name] = TensorSplit(pixels, labels, spec, split.device)
    return replace(data, spec=spec, splits=splits)


def _shrunk(pixels: Tensor, sides: list[int]) -> Tensor:
    means = F.interpolate(pixels.float(), sides, mode="area")
    return means if pixels.is_floating_point() else means.round().to(pixels.dtype)


def score_by_loss(supernet: Any) -> None:
    """Make a `train_search.Supernet` score by the negative validation loss."""

    def negative_loss(alpha: Tensor) -> Tensor:
        losses = Outcomes(*supernet.predict(alpha, 0, len(supernet.valid_images)).T).loss
        return -losses.mean()

    def negative_losses(alphas: np.ndarray) -> np.ndarray:
        candidates = list(torch.from_numpy(alphas).to(supernet.device))
        with supernet.keeping_statistics():
            return devices.measure_each(
                negative_loss, candidates, supernet.device, supernet.scoring
            )

    supernet.accuracies = negative_losses


class FrozenSupernet:
    """A trained supernet. `score(cell)` is the fitness that a search on it gives that cell."""

    def __init__(self, supernet: Any) -> None:
        """`supernet` is a `train_search.Supernet`, which must not train once it has scored."""
        self.supernet, self.net, self.space = supernet, supernet.net, supernet.space
        self.size_of = PathSizes(self.net, self.space)
        self._validated: dict[str, float] = {}

    def score(self, cell: Any) -> float:
        """Score a cell, its text, or a published cell's name."""
        with devices.running(self.supernet.device):
            return float(self.scores([read_arch(cell).cell])[0])

    def scores(self, cells: Sequence[Cell]) -> np.ndarray:
        return self.validation_scores(cells) + self.size_bonuses(cells)

    def validation_scores(self, cells: Sequence[Cell]) -> np.ndarray:
        if new := {key_of(cell): cell for cell in cells if key_of(cell) not in self._validated}:
            genes = np.stack([self._genes(cell) for cell in new.values()])
            self._validated.update(zip(new, self.supernet.score(genes).tolist(), strict=True))
        return np.array([self._validated[key_of(cell)] for cell in cells])

    def size_bonuses(self, cells: Sequence[Cell]) -> np.ndarray:
        """Shared weights underrate large cells, which --size_weight makes up for."""
        if not (weight := self.supernet.flags.size_weight):
            return np.zeros(len(cells))
        sizes = [self.size_of(self.space.decode(self._genes(cell), 1)) for cell in cells]
        return weight * self._spread * np.array(sizes)

    def _genes(self, cell: Cell) -> np.ndarray:
        return self.space.encode(genotypes.in_order(cell))

    @cached_property
    def _spread(self) -> float:
        """The interquartile range of some random cells' validation scores."""
        genes = np.random.default_rng(1).random((_REFERENCE_CELLS, *self.space.gene_shape))
        lower, upper = np.percentile(
            self.validation_scores([*map(self.space.derive, genes)]), [25, 75]
        )
        return upper - lower
