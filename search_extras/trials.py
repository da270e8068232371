"""Training a search's candidates alone and briefly, side by side where the machine allows."""

import collections
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import networks
import utils
from runtime import testing
from runtime.batches import Split
from runtime.datasets import Data
from runtime.flags import Settings
from runtime.searches import Member
from runtime.training import Verdict
from train_final import Trainer, TrainFlags
from utils import say

if TYPE_CHECKING:
    from train_search import SearchFlags

_SMALL = 100e6  # MACs up to which a second thread adds little, so that each core takes a finalist
_STAGES = 8  # of a finalist's schedule, each at one learning rate
_VALIDATION_IMAGES = 4000


def shape_at(data: Data, side: int | None) -> tuple[int, ...]:
    """The images' shape in a training with this --image_size."""
    spec = data.spec
    if side in (None, min(spec.shape[1:])):
        return spec.shape
    from loading import reading

    sides = [x.shape[1:] for x in reading.examples(data.catalog.splits["train"], spec.flatten)]
    return spec.shape[0], *reading.sides_for(sides, side, 0, spec.resize)


def _resized(images: Any, shape: tuple[int, ...]) -> Split:
    if shape == images.spec.shape:
        return images
    pixels = F.interpolate(images.pixels.cpu(), shape[1:], mode="bilinear", antialias=True)
    return Split(pixels, images.labels, replace(images.spec, shape=shape), images.device)


class Trials:
    """Short trainings, each by a member's own settings."""

    def __init__(self, flags: "SearchFlags", data: Data, verdict: Verdict | None = None) -> None:
        self.flags, self.space, self.data = flags, flags.search_space, data
        self.classes, self.verdict = len(data.spec.classes), verdict or Verdict()
        val: Any = data.splits["val"]
        first = val.pixels[:_VALIDATION_IMAGES], val.labels[:_VALIDATION_IMAGES]
        self.train, self.val = data.splits["train"], Split(*first, val.spec, val.device)
        self.done: dict[str, list[float]] = {}  # the validation (loss, top-1) of each training
        self.losses: dict[Member, dict[str, float]] = collections.defaultdict(dict)  # by training
        self.numbers: dict[str, int] = {}  # by name
        self.resized: dict[int | None, list[Split]] = {}  # by --image_size

    def settings(self, member: Member) -> Settings:
        return member.training

    def madds(self, member: Member) -> float:
        return member["madds"]

    def _images(self, member: Member) -> list[Split]:
        """Those to train on, and those to validate on."""
        if (side := member.training.get("image_size")) is None:
            return [self.train, self.val]
        if side not in self.resized:
            shape = shape_at(self.data, side)
            self.resized[side] = [_resized(x, shape) for x in (self.train, self.val)]
        return self.resized[side]

    def _name(self, member: Member) -> str:
        """What tells its trainings from others in the checkpoint."""
        size = "x".join(map(str, self.settings(member).values()))
        return f"{member.genotype} {size}@{self.train.spec.shape[1]}"

    def run(self, steps: dict[Member, int], seeds: Sequence[int], save: Any = None) -> None:
        """Train each with every seed, unless that is done, and give them their mean figures."""
        jobs = {f"{self._name(m)} {steps[m]} {n}": (m, n, steps[m]) for m in steps for n in seeds}
        waiting = [key for key in jobs if key not in self.done]
        for member in steps:
            self.numbers.setdefault(self._name(member), len(self.numbers) + 1)
        # The back end is checked for all of them here, so that one verdict holds in every fork.
        for member in dict.fromkeys(jobs[key][0] for key in waiting):
            self._trainer(member, 0, 1)
        fork = all(self.madds(member) <= _SMALL for member in steps) and can_fork()
        start = time.perf_counter()
        for now in _share_out(lambda k: self._train(*jobs[k]), waiting, fork):
            self.done.update(now)
            left = ""
            if save:
                save()
                share = sum(key in self.done for key in waiting) / len(waiting)
                seconds = (time.perf_counter() - start) * (1 / share - 1)
                left = f"; {utils.duration(seconds)} left in this round"
            for key, (_, top1) in now.items():
                who = f"finalist {self.numbers[self._name(jobs[key][0])]}, {jobs[key][2]} steps"
                say(f"{who}: val top-1 {top1:.1f} %{left}")
        for member in steps:
            keys = [key for key in jobs if jobs[key][0] is member]
            loss, top1 = np.array([self.done[key] for key in keys]).T
            self.losses[member].update(zip(keys, loss, strict=True))
            member.figures |= {"steps": steps[member], "seeds": len(seeds)}
            member.figures |= {"val_loss": float(loss.mean()), "val_top1": float(top1.mean())}
            if len(seeds) > 1:
                member.figures["val_deviation"] = float(top1.std(ddof=1))

    def _trainer(self, member: Member, seed: int, steps: int) -> Trainer:
        """By its own recipe or else train_final.py's, on a schedule of this many steps."""
        flags, (train, _) = self.flags, self._images(member)
        shared = "batch_size", "accumulate", "precision", "mirror", "no_flip", "no_crop", "backend"
        settings = {name: getattr(flags, name) for name in shared} | self.settings(member)
        settings["epochs"] = min(_STAGES, steps)
        if member.training:
            settings |= {"warmup_epochs": 2, "learning_rate": networks.learning_rate(steps)}
        settings |= {"arch": member.genotype, "seed": utils.mix_seed(flags.seed, seed)}
        recipe = TrainFlags.resolve(settings, space=self.space.name)
        data = replace(self.data, spec=train.spec, splits={"train": train})
        return Trainer(recipe, data, train.device, self.verdict)

    def _train(self, member: Member, seed: int, steps: int) -> list[float]:
        flags, trainer = self.flags, self._trainer(member, seed, steps)
        _, val = self._images(member)
        trainer.progress.told, stages = True, trainer.flags.epochs
        for stage in range(stages):
            trainer.images_an_epoch = len(range(stage, steps, stages)) * flags.batch_size
            trainer.train_epoch(stage)
        outcomes = testing.outcomes(trainer.backend, val, flags.eval_batch_size or 128)
        worst = 10 * math.log(self.classes)  # stands for a training that has diverged
        return [float(np.fmin(outcomes.loss.mean(), worst)), outcomes.top(self.classes)["top1"]]


@contextmanager
def _alone() -> Iterator[None]:
    """Within this, a process of torchrun works as if there were no others."""
    if (count := utils.world_size()) > 1:
        os.environ["WORLD_SIZE"] = "1"
    try:
        yield
    finally:
        if count > 1:
            os.environ["WORLD_SIZE"] = str(count)


def can_fork() -> bool:
    """Whether copies of this process could train side by side. None can once autograd saw a GPU."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    return utils.world_size() == 1 and _cores() > 1 and not torch.accelerator.is_available()


def _cores() -> int:
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))


def _share_out(task: Callable[[str], Any], keys: list[str], fork: bool) -> Iterator[dict[str, Any]]:
    """Yields {key: task(key)} as they get done, by a fork for each core or torchrun's processes."""
    if fork and keys:
        yield from DataLoader(  # its workers have one thread each, and end when we do
            cast(Dataset[str], keys),
            batch_size=None,
            collate_fn=lambda key: {key: task(cast(str, key))},
            num_workers=min(len(keys), _cores()),
            worker_init_fn=utils.stop_quietly,
            multiprocessing_context="fork",
        )
        return
    for first in range(0, len(keys), utils.world_size()):
        mine = keys[first + utils.rank() :][:1]
        with _alone():
            done = {key: task(key) for key in mine}
        yield {key: value for part in utils.gather(done) for key, value in part.items()}
