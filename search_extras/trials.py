"""Training a search's finalists alone, at a size that the device can afford."""

import collections
import math
import multiprocessing
import os
import signal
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

import model
import networks
import utils
from genotypes import Cell
from runtime import testing
from runtime.batches import Split
from runtime.datasets import Data
from runtime.searches import Member
from runtime.training import Verdict
from search_extras import designs
from search_extras.designs import Designer
from search_extras.sizes import Sizes
from train_final import Trainer, TrainFlags
from utils import say

if TYPE_CHECKING:
    from train_search import SearchFlags

_SMALL = 60e6  # MACs up to which a second thread adds little, so that each core takes a finalist
_STAGES = 8  # of a finalist's schedule, each at one learning rate
_VALIDATION_IMAGES = 4000


def _halved(images: Any) -> Split:
    parts = images.pixels.split(1024)
    pixels = torch.cat([F.avg_pool2d(part.float(), 2).to(part.dtype) for part in parts])
    spec = replace(images.spec, shape=tuple(pixels.shape[1:]))
    return Split(pixels, images.labels, spec, images.device)


class Trials:
    """`done` holds the validation (loss, top-1) of each training, and is filled in here."""

    def __init__(
        self, flags: "SearchFlags", data: Data, members: list[Member], done: Any, verdict: Any
    ) -> None:
        self.flags, self.space, self.data, self.done = flags, flags.search_space, data, done
        self.classes, self.verdict = len(data.spec.classes), verdict or Verdict()
        val: Any = data.splits["val"]
        first = val.pixels[:_VALIDATION_IMAGES], val.labels[:_VALIDATION_IMAGES]
        self.train, self.val = data.splits["train"], Split(*first, val.spec, val.device)
        self.losses: dict[Member, dict[str, float]] = collections.defaultdict(dict)  # by training
        self.may_win: Callable[[Member], bool] = lambda member: True
        self.shrunk = False
        madds, what = self._networks(members) if flags.chooses_network else self._cells(members)
        # These stay to the end: the default, which must be beaten, and the plain CNN.
        self.kept = self.finalists[:1] if flags.preset == "own" or flags.chooses_network else []
        self.kept += [member for member in self.finalists if designs.is_plain_cnn(member)]
        self.fork = madds <= _SMALL and can_fork()
        _, height, width = self.train.spec.shape
        say(f"\ntraining {len(self.finalists)} {what}, on {height}x{width} pixels")
        # The back end is checked for all of them here, so that one verdict holds in every fork.
        for member in self.finalists:
            self._trainer(member, 0, 1)

    def _networks(self, members: list[Member]) -> tuple[float, str]:
        """The finalists are whole networks at their real size. Returns their MACs and a name."""
        designer = Designer(self.flags, self.data)
        self.finalists = designer.finalists(members, self.flags.finalists)
        self.may_win = designer.fits
        scale = (self.flags.finalist_steps or 0) / designer.steps(self.finalists[0]) or 1
        self.steps = {m: max(1, round(scale * designer.steps(m))) for m in self.finalists}
        return self.finalists[0]["madds"], "whole networks"

    def _cells(self, members: list[Member]) -> tuple[float, str]:
        """Or they are cells in the papers' skeleton, all shrunk alike."""
        flags, shape = self.flags, self.data.final_shape
        final = Sizes(self.space, self.classes, shape)
        sizes = (model.sizes(final.network(m.cell), shape) for m in members)
        self.finalists = [Member(m.genotype, m.figures | next(sizes)) for m in members]
        steps = flags.finalist_steps or min(500, 25 * -(-len(self.train) // flags.batch_size))
        self.steps = dict.fromkeys(self.finalists, steps)
        self.width, self.depth = self.space.final_size
        madds = self._shrink(max(self.finalists, key=lambda member: member["madds"]).cell)
        trained_at = [self.width, self.depth, *self.train.spec.shape]
        self.shrunk = bool(np.less(trained_at, [*self.space.final_size, *shape]).any())
        depth = f"--{self.space.depth_flag} {self.depth}"
        return madds, f"finalists with {self.width} channels and {depth}"

    def summed_loss(self, member: Member) -> float:
        return sum(self.losses[member].values())

    def rank(self, member: Member) -> int:
        """Higher for a finalist that has come further."""
        return len(self.losses[member])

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

    def _name(self, member: Member) -> str:
        """What tells its trainings from others in the checkpoint."""
        size = "x".join(map(str, member.training.values() or (self.width, self.depth)))
        return f"{member.genotype} {size}@{self.train.spec.shape[1]}"

    def run(self, members: list[Member], share: float, seeds: Sequence[int], save: Any) -> None:
        """Train each with every seed, unless that is done, and give them their mean figures."""
        steps = {member: math.ceil(share * self.steps[member]) for member in members}
        jobs = {f"{self._name(m)} {steps[m]} {n}": (m, n, steps[m]) for m in members for n in seeds}
        waiting, start = [key for key in jobs if key not in self.done], time.perf_counter()
        for now in _share_out(lambda k: self._train(*jobs[k]), waiting, self.fork):
            self.done.update(now)
            save()
            share = sum(key in self.done for key in waiting) / len(waiting)
            left = utils.duration((time.perf_counter() - start) * (1 / share - 1))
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

    def _trainer(self, member: Member, seed: int, steps: int) -> Trainer:
        """By its own recipe or else train_final.py's, on a schedule of this many steps."""
        flags, stages = self.flags, min(_STAGES, steps)
        shared = "batch_size", "accumulate", "precision", "mirror", "no_flip", "no_crop", "backend"
        settings = {name: getattr(flags, name) for name in shared}
        settings |= member.training or {
            "init_channels": self.width,
            self.space.depth_flag: self.depth,
        }
        settings["epochs"] = stages
        if member.training:
            settings |= {"warmup_epochs": 2, "learning_rate": networks.learning_rate(steps)}
        settings |= {"arch": member.genotype, "seed": utils.mix_seed(flags.seed, seed)}
        recipe = TrainFlags.resolve(settings, space=self.space.name)
        data = replace(self.data, spec=self.train.spec, splits={"train": self.train})
        return Trainer(recipe, data, self.train.device, self.verdict)

    def _train(self, member: Member, seed: int, steps: int) -> list[float]:
        flags, trainer = self.flags, self._trainer(member, seed, steps)
        trainer.progress.told, stages = True, trainer.flags.epochs
        for stage in range(stages):
            trainer.images_an_epoch = len(range(stage, steps, stages)) * flags.batch_size
            trainer.train_epoch(stage)
        outcomes = testing.outcomes(trainer.backend, self.val, flags.eval_batch_size or 128)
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
    allowed = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return (
        allowed
        and utils.world_size() == 1
        and _cores() > 1
        and not torch.accelerator.is_available()
    )


def _cores() -> int:
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))


def _stop_quietly(worker: int) -> None:
    """A cluster's SIGTERM reaches the forks too, whose death would hide our advice."""

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loader may send another
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)


def _share_out(task: Callable[[str], Any], keys: list[str], fork: bool) -> Iterator[dict[str, Any]]:
    """Yields {key: task(key)} as they get done, by a fork for each core or torchrun's processes."""
    if fork and keys:
        yield from DataLoader(  # its workers have one thread each, and end when we do
            cast(Dataset[str], keys),
            batch_size=None,
            collate_fn=lambda key: {key: task(cast(str, key))},
            num_workers=min(len(keys), _cores()),
            worker_init_fn=_stop_quietly,
            multiprocessing_context="fork",
        )
        return
    for first in range(0, len(keys), utils.world_size()):
        mine = keys[first + utils.rank() :][:1]
        with _alone():
            done = {key: task(key) for key in mine}
        yield {key: value for part in utils.gather(done) for key, value in part.items()}
