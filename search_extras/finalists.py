"""Successive halving among the cells of --finalists, until validation can tell no more."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import model
from genotypes import Cell
from runtime.batches import Split
from runtime.datasets import Data
from runtime.flags import Settings
from runtime.searches import Member
from search_extras import verdicts
from search_extras.sizes import Sizes
from search_extras.trials import Trials
from utils import say

if TYPE_CHECKING:
    from train_search import SearchFlags


class Round(NamedTuple):
    steps: float  # as a share of a finalist's longest training
    seeds: Sequence[int]
    keep: float  # the share of all finalists that goes on


_ROUNDS = [Round(1 / 4, [0], 1 / 2), Round(1 / 2, [1], 1 / 4)]
_ROUNDS += [Round(1, [2, 3], 1 / 8), Round(1, [2, 3, 4, 5], 0)]
# The standard errors by which a finalist must beat the default. A shrunk network flatters light
# cells, whose early lead the full one's longer training takes back, so there they need more.
_MARGIN, _MARGIN_IF_FLATTERED = 1, 3


def _halved(images: Any) -> Split:
    parts = images.pixels.split(1024)
    pixels = torch.cat([F.avg_pool2d(part.float(), 2).to(part.dtype) for part in parts])
    spec = replace(images.spec, shape=tuple(pixels.shape[1:]))
    return Split(pixels, images.labels, spec, images.device)


class Contest(Trials):
    """Of cells in the papers' skeleton, all shrunk alike to what the device can afford."""

    def __init__(self, flags: "SearchFlags", data: Data, cells: list[Member], verdict: Any) -> None:
        super().__init__(flags, data, verdict)
        final, shape = Sizes(self.space, self.classes, data.final_shape), data.final_shape
        sizes = (model.sizes(final.network(member.cell), shape) for member in cells)
        self.finalists = [Member(m.genotype, m.figures | next(sizes)) for m in cells]
        self.steps = flags.finalist_steps or min(500, 25 * -(-len(self.train) // flags.batch_size))
        self.width, self.depth = self.space.final_size
        self.largest = self._shrink(max(self.finalists, key=lambda member: member["madds"]).cell)
        trained_at = [self.width, self.depth, *self.train.spec.shape]
        self.shrunk = bool(np.less(trained_at, [*self.space.final_size, *shape]).any())
        size = f"{self.width} channels and --{self.space.depth_flag} {self.depth}"
        _, height, width = self.train.spec.shape
        say(f"\ntraining {len(cells)} finalists with {size}, on {height}x{width} pixels")

    def settings(self, member: Member) -> Settings:
        return {"init_channels": self.width, self.space.depth_flag: self.depth}

    def madds(self, member: Member) -> float:
        return self.largest

    def _shrink(self, largest: Cell) -> int:
        """The width, the images, the depth, until its MACs are within the budget."""
        budget = self.flags.finalist_madds or (5 if self.train.device.type == "cpu" else 600)
        while True:
            shape = self.train.spec.shape
            net = self.space.network(self.width, self.classes, self.depth, False, largest, shape[0])
            madds = model.count_madds(net, shape)
            if madds <= 1e6 * budget:
                return madds
            if self.width > 8:
                self.width = max(8, self.width // 16 * 8)
            elif min(shape[1:]) >= 28:
                self.train, self.val = _halved(self.train), _halved(self.val)
            elif self.depth > (3 if self.space.depth_flag == "layers" else 1):
                self.depth -= 1
            else:
                return madds

    def decide(self, save: Callable[[], None]) -> dict[str, Any]:
        """The winner's entries of result.json. `save` is called after every training."""
        running, images = self.finalists, len(self.val)
        kept = self.finalists[:1] if self.flags.preset == "own" else []  # the default, to the end
        for share, seeds, keep in _ROUNDS:
            first_round, full_length = share == _ROUNDS[0].steps, share == 1
            places = max(2, math.ceil(len(self.finalists) * keep))
            if not full_length and len(running) <= places:
                continue
            self.run(dict.fromkeys(running, math.ceil(share * self.steps)), seeds, save)
            # By the summed validation loss so far, which tells cells apart before accuracy does.
            rivals = sorted(running, key=lambda member: sum(self.losses[member].values()))
            best = max(rivals, key=lambda member: member["val_top1"])
            worst = min(member["val_top1"] for member in rivals[:places])
            failure = verdicts.nothing_learned(best["val_top1"], self.val.labels)
            tied = not failure and verdicts.are_tied(best["val_top1"], worst, images)
            if (tied and not first_round) or (failure and full_length):
                break
            if not failure or not first_round:
                running = list(dict.fromkeys([*kept, *rivals[:places]]))
        winner, verdict = (self.finalists[0], failure) if failure else self._winner(best, kept)
        if tied and len(rivals) > 1:
            tie = f"The {images:,} validation images cannot tell the best finalists apart."
            verdict = f"{tie} {verdict}"
        ranked = sorted(
            self.finalists, key=lambda m: (m is not winner, -len(self.losses[m]), -m["val_top1"])
        )
        return winner.stored() | {"finalists": [m.stored() for m in ranked], "verdict": verdict}

    def _winner(self, best: Member, kept: list[Member]) -> tuple[Member, str]:
        if not kept or best is kept[0]:
            return best, "The winner had the highest validation accuracy."
        flattered = self.shrunk and best["params"] < 0.9 * kept[0]["params"]
        errors = _MARGIN_IF_FLATTERED if flattered else _MARGIN
        return verdicts.against_the_default(kept[0], best, len(self.val), errors)
