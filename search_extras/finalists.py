"""--finalists: train some of a search's cells on their own, and let validation images choose."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import model
from genotypes import Cell
from runtime.backend import CheckResults
from runtime.batches import TensorSplit
from runtime.datasets import Data
from runtime.members import Member
from runtime.presets import Settings
from search_extras.judging import Judge, Round
from search_extras.sizes import Sizes
from search_extras.trials import Trials
from utils import say

_ROUNDS = [
    Round(length=1 / 4, seeds=[0], share=1 / 2),
    Round(length=1 / 2, seeds=[1], share=1 / 4),
    Round(length=1, seeds=[2, 3], share=1 / 8),
    Round(length=1, seeds=[2, 3, 4, 5], share=0),
]
_EPOCHS, _MOST_STEPS = 25, 500  # the longest training, unless --finalist_steps is given
_CPU_MADDS, _GPU_MADDS = 5, 600  # in millions, unless --finalist_madds is given
_NARROWEST, _SMALLEST_SIDE = 8, 14  # the channels and the pixels below which nothing is shrunk
# A shrunk network flatters light cells: the full-size training takes their early lead back. So
# with --keep_fittest, a rival with under _LIGHT of the parameters needs a wider lead. The rule was
# set with CIFAR-10 in view.
_LIGHT, _STANDARD_ERRORS_IF_LIGHT = 0.9, 3


class FinalistTrials(Trials):
    """Trains cells in the papers' network, all shrunk alike to what the device can afford."""

    def __init__(
        self, flags: Any, data: Data, cells: list[Member], checks: CheckResults | None
    ) -> None:
        super().__init__(flags, data, checks)
        final = Sizes(self.space, self.classes, data.final_shape)
        self.finalists = []
        for member in cells:
            sizes = model.sizes(final.network(member.cell), data.final_shape)
            self.finalists.append(Member(member.genotype, member.figures | sizes))
        self.width, self.depth = self.space.final_size
        largest = max(self.finalists, key=lambda member: member["madds"])
        self.most_madds = self._shrink(largest.cell)
        trained_at = [self.width, self.depth, *self.train.spec.shape]
        self.is_shrunk = np.less(trained_at, [*self.space.final_size, *data.final_shape]).any()
        size = f"{self.width} channels and --{self.space.depth_flag} {self.depth}"
        _, height, width = self.train.spec.shape
        say(f"\ntraining {len(cells)} finalists with {size}, on {height}x{width} pixels")

    def settings(self, member: Member) -> Settings:
        return {"init_channels": self.width, self.space.depth_flag: self.depth}

    def madds(self, member: Member) -> float:
        return self.most_madds

    def usual_steps(self, member: Member) -> int:
        steps_per_epoch = math.ceil(len(self.train) / self.flags.batch_size)
        return self.flags.finalist_steps or min(_MOST_STEPS, _EPOCHS * steps_per_epoch)

    def _shrink(self, largest: Cell) -> int:
        """Reduce the width, then the images, then the depth, until this cell is affordable.

        Returns the multiply-adds that its network then has.
        """
        on_cpu = self.train.device.type == "cpu"
        budget = 1e6 * (self.flags.finalist_madds or (_CPU_MADDS if on_cpu else _GPU_MADDS))
        shallowest = 3 if self.space.depth_flag == "layers" else 1
        while True:
            shape = self.train.spec.shape
            net = self.space.network(self.width, self.classes, self.depth, False, largest, shape[0])
            madds = model.count_madds(net, shape)
            if madds <= budget:
                return madds
            if self.width > _NARROWEST:
                self.width = max(_NARROWEST, self.width // 16 * 8)  # half, as a multiple of 8
            elif min(shape[1:]) >= 2 * _SMALLEST_SIDE:
                self.train, self.val = _halved(self.train), _halved(self.val)
            elif self.depth > shallowest:
                self.depth -= 1
            else:
                return madds


def _halved(images: TensorSplit) -> TensorSplit:
    parts = images.pixels.split(1024)
    pixels = torch.cat([F.avg_pool2d(part.float(), 2).to(part.dtype) for part in parts])
    spec = replace(images.spec, shape=tuple(pixels.shape[1:]))
    return TensorSplit(pixels, images.labels, spec, images.device)


def choose(trials: FinalistTrials, save: Callable[[], None]) -> dict[str, Any]:
    """Hold the rounds, and return the entries of result.json that describe their outcome."""
    finalists = trials.finalists  # the first has the best fitness
    judge = Judge(trials, finalists, defends_first=trials.flags.keep_fittest)
    standing = judge.hold(_ROUNDS, save)
    is_flattered = trials.is_shrunk and standing.best["params"] < _LIGHT * finalists[0]["params"]
    winner, verdict = judge.winner(standing, _STANDARD_ERRORS_IF_LIGHT if is_flattered else 1)
    if standing.is_tied and len(standing.leaders) > 1:
        images = len(trials.val)
        verdict = (
            f"The {images:,} validation images cannot tell the best finalists apart. {verdict}"
        )

    def rank(member: Member) -> tuple[bool, int, float]:
        return member is not winner, -len(trials.losses[member]), -member["val_top1"]

    ranked = [member.stored() for member in sorted(finalists, key=rank)]
    return winner.stored() | {"finalists": ranked, "verdict": verdict}
