"""Training a search's finalists alone, at a size that the device can afford."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import model
import networks
from backends import Backend
from genotypes import Cell
from image_data import Data, Images
from loops import testing
from runtime import machine, messages, run_folder, say
from runtime.members import Member
from search_flags import SearchFlags
from selection import designs
from selection.designs import Designer
from spaces import Sizes
from trainer import Trainer, TrainFlags

_SMALL = 60e6  # MACs up to which a second thread adds little, so that each core takes a finalist
_STAGES = 8  # of a finalist's schedule, each at one learning rate
_VALIDATION_IMAGES = 4000


def _halved(images: Any) -> Images:
    parts = images.pixels.split(1024)
    pixels = torch.cat([F.avg_pool2d(part.float(), 2).to(part.dtype) for part in parts])
    spec = replace(images.spec, shape=tuple(pixels.shape[1:]))
    return Images(pixels, images.labels, spec, images.device)


class Trials:
    """`done` holds the validation (loss, top-1) of each training, and is filled in here."""

    def __init__(self, flags: SearchFlags, data: Data, members: list[Member], done: Any) -> None:
        self.flags, self.space, self.done = flags, flags.search_space, done
        self.train, self.val = data.splits["train"], data.splits["val"]
        self.classes = len(data.spec.classes)
        self.backend: Backend | None = None  # checked in the first training
        self.losses: dict[Member, dict[str, float]] = collections.defaultdict(dict)  # by training
        self.may_win: Callable[[Member], bool] = lambda member: True
        if flags.chooses_network:
            designer = Designer(flags, data)
            self.finalists, self.may_win = (
                designer.finalists(members, flags.finalists),
                designer.fits,
            )
            scale = (flags.finalist_steps or 0) / designer.steps(self.finalists[0]) or 1
            self.steps = {m: max(1, round(scale * designer.steps(m))) for m in self.finalists}
            madds, self.shrunk, what = self.finalists[0]["madds"], False, "whole networks"
        else:
            final = Sizes(self.space, self.classes, data.final_shape)
            sizes = (model.sizes(final.network(m.cell), data.final_shape) for m in members)
            self.finalists = [Member(m.genotype, m.figures | next(sizes)) for m in members]
            steps = flags.finalist_steps or min(500, 25 * -(-len(self.train) // flags.batch_size))
            self.steps = dict.fromkeys(self.finalists, steps)
            self.width, self.depth = self.space.final_size
            madds = self._shrink(max(self.finalists, key=lambda member: member["madds"]).cell)
            trained_at = [self.width, self.depth, *self.train.spec.shape]
            self.shrunk = bool(
                np.less(trained_at, [*self.space.final_size, *data.final_shape]).any()
            )
            what = (
                f"finalists with {self.width} channels and --{self.space.depth_flag} {self.depth}"
            )
        # These stay to the end: the default, which must be beaten, and the plain CNN.
        self.kept = self.finalists[:1] if flags.preset == "own" or flags.chooses_network else []
        self.kept += [member for member in self.finalists if designs.is_plain_cnn(member)]
        self.fork = madds <= _SMALL and machine.can_fork()
        self.val = self.val.subset(torch.arange(len(self.val))[:_VALIDATION_IMAGES])
        _, height, width = self.train.spec.shape
        say(f"\ntraining {len(self.finalists)} {what}, on {height}x{width} pixels")
        if self.fork:  # one step, to compile and check the back end here and not in every fork
            self._train(self.finalists[0], 0, 1)

    def summed_loss(self, member: Member) -> float:
        return sum(self.losses[member].values())

    def rank(self, member: Member) -> int:
        """Higher for a finalist that has come further."""
        return len(self.losses[member])

    def _shrink(self, largest: Cell) -> int:
        """The width, the images, the depth, until its MACs are within the budget."""
        while True:
            shape = self.train.spec.shape
            net = self.space.network(self.width, self.classes, self.depth, False, largest, shape[0])
            madds = model.count_madds(net, shape)
            if madds <= 1e6 * (self.flags.finalist_madds or math.inf):
                return madds
            if self.width > 8:
                self.width = max(8, self.width // 16 * 8)
            elif min(shape[1:]) >= 28:
                self.train, self.val = _halved(self.train), _halved(self.val)
            elif self.depth > (3 if self.space.depth_flag == "layers" else 1):
                self.depth -= 1
            else:
                return madds

    def _name(self, member: Member) -> str:
        """What tells its trainings from others in the checkpoint."""
        size = "x".join(map(str, member.training.values() or (self.width, self.depth)))
        return f"{member.genotype} {size}@{self.train.spec.shape[1]}"

    def run(self, members: list[Member], share: float, seeds: Sequence[int], save: Any) -> None:
        """Train each with every seed, unless that is done, and give them their mean figures."""
        steps = {member: math.ceil(share * self.steps[member]) for member in members}
        jobs = {f"{self._name(m)} {steps[m]} {n}": (m, n, steps[m]) for m in members for n in seeds}
        waiting, start = [key for key in jobs if key not in self.done], time.perf_counter()
        for now in machine.share_out(lambda k: self._train(*jobs[k]), waiting, self.fork):
            self.done.update(now)
            save()
            share = sum(key in self.done for key in waiting) / len(waiting)
            left = messages.duration((time.perf_counter() - start) * (1 / share - 1))
            for key, (_, top1) in now.items():
                who = f"finalist {self.finalists.index(jobs[key][0]) + 1}, {jobs[key][2]} steps"
                say(f"{who}: val top-1 {top1:.1f} %; {left} left in this round")
        for member in members:
            keys = [key for key in jobs if jobs[key][0] is member]
            loss, top1 = np.array([self.done[key] for key in keys]).T
            self.losses[member].update(zip(keys, loss, strict=True))
            member.figures |= {"steps": steps[member], "seeds": len(seeds)}
            member.figures |= {"val_loss": float(loss.mean()), "val_top1": float(top1.mean())}
            if len(seeds) > 1:
                member.figures["val_deviation"] = float(top1.std(ddof=1))

    def _train(self, member: Member, seed: int, steps: int) -> list[float]:
        """By its own recipe or else train_final.py's, on a schedule of this many steps."""
        flags, stages = self.flags, min(_STAGES, steps)
        shared = "batch_size", "accumulate", "precision", "no_flip", "no_crop", "backend"
        settings = {name: getattr(flags, name) for name in shared}
        settings |= member.training or {
            "init_channels": self.width,
            self.space.depth_flag: self.depth,
        }
        settings["epochs"] = stages
        if member.training:
            settings |= {"warmup_epochs": 2, "learning_rate": networks.learning_rate(steps)}
        settings |= {"arch": member.genotype, "seed": run_folder.mix_seed(flags.seed, seed)}
        recipe = TrainFlags.resolve(settings, space=self.space.name)
        data = Data(self.train.spec, {"train": self.train}, "")
        trainer = Trainer(recipe, data, self.train.device, self.backend)
        trainer.progress.told = True
        self.backend = trainer.backend.like(nn.Identity())  # which keeps no memory
        for stage in range(stages):
            trainer.images_an_epoch = len(range(stage, steps, stages)) * flags.batch_size
            trainer.train_epoch(stage)
        outcomes = testing.outcomes(trainer.backend, self.val, flags.eval_batch_size or 128)
        worst = 10 * math.log(self.classes)  # stands for a training that has diverged
        return [float(np.fmin(outcomes.loss.mean(), worst)), outcomes.top(self.classes)["top1"]]
