"""Short trainings of a search's candidates, each on its own and from scratch."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import train_final
import utils
from runtime import evaluation
from runtime.backend import CheckResults
from runtime.batches import TensorSplit
from runtime.datasets import Data
from runtime.members import Member
from runtime.presets import Settings
from search_extras import pool
from utils import say

# Up to this many multiply-adds a second thread adds little, so each core trains its own network.
_SMALL_NETWORK = 100e6
_STAGES = 8  # a training's schedule has this many parts, each at one learning rate
_VALIDATION_IMAGES = 4000  # the most that a training is scored on


class _Job(NamedTuple):
    member: Member
    seed: int
    steps: int


class Trials:
    """Trains candidates, and remembers each outcome so that no training is repeated."""

    def __init__(self, flags: Any, data: Data, checks: CheckResults | None = None) -> None:
        self.flags, self.space, self.data = flags, flags.search_space, data
        self.classes, self.checks = len(data.spec.classes), checks or CheckResults()
        train, val = data.splits["train"], data.splits["val"]
        assert isinstance(train, TensorSplit) and isinstance(val, TensorSplit)
        pixels, labels = val.pixels[:_VALIDATION_IMAGES], val.labels[:_VALIDATION_IMAGES]
        self.train, self.val = train, TensorSplit(pixels, labels, val.spec, val.device)
        self.outcomes: dict[str, list[float]] = {}  # [validation loss, top-1], by a job's key
        self.losses: dict[Member, dict[str, float]] = collections.defaultdict(dict)
        self._numbers: dict[str, int] = {}  # by which the output calls the candidates

    def settings(self, member: Member) -> Settings:
        """Return the flags of train_final.py that describe a candidate's network and recipe."""
        raise NotImplementedError

    def madds(self, member: Member) -> float:
        """Return the multiply-adds of the network that is trained for a candidate."""
        raise NotImplementedError

    def usual_steps(self, member: Member) -> int:
        raise NotImplementedError

    def schedule(self, steps: int) -> Settings:
        """Return the flags that depend on the length of a training."""
        return {"epochs": min(_STAGES, steps)}

    def images(self, member: Member) -> tuple[TensorSplit, TensorSplit]:
        """Return a candidate's training and validation images."""
        return self.train, self.val

    def total_loss(self, member: Member) -> float:
        """Return the sum of the validation losses of all of a candidate's trainings."""
        return sum(self.losses[member].values())

    def run(
        self, steps: dict[Member, int], seeds: Sequence[int], save: Callable[[], None] | None = None
    ) -> None:
        """Train each member with every seed, and add the mean outcome to its figures."""
        jobs: dict[str, _Job] = {}
        for member, length in steps.items():
            name = self._name(member)
            self._numbers.setdefault(name, len(self._numbers) + 1)
            jobs |= {f"{name} {length} {seed}": _Job(member, seed, length) for seed in seeds}
        may_fork = all(self.madds(member) <= _SMALL_NETWORK for member in steps)
        self._run_jobs(
            {k: job for k, job in jobs.items() if k not in self.outcomes}, may_fork, save
        )
        for member, length in steps.items():
            keys = [key for key, job in jobs.items() if job.member is member]
            loss, top1 = np.array([self.outcomes[key] for key in keys]).T
            self.losses[member].update(zip(keys, loss, strict=True))
            member.figures |= {"steps": length, "seeds": len(seeds)}
            member.figures |= {"val_loss": float(loss.mean()), "val_top1": float(top1.mean())}
            if len(seeds) > 1:
                member.figures["val_deviation"] = float(top1.std(ddof=1))

    def _name(self, member: Member) -> str:
        """Return the text that tells a candidate's trainings from others in the checkpoint."""
        size = "x".join(map(str, self.settings(member).values()))
        return f"{member.genotype} {size}@{self.train.spec.shape[1]}"

    def _run_jobs(
        self, jobs: dict[str, _Job], may_fork: bool, save: Callable[[], None] | None
    ) -> None:
        # Building a trainer checks the back end. Doing that here gives all processes one result.
        for member in dict.fromkeys(job.member for job in jobs.values()):
            self._trainer(member, 0, 1)
        start, fork = time.perf_counter(), may_fork and pool.can_fork()
        with closing(pool.run_all(lambda key: self._train(*jobs[key]), [*jobs], fork)) as finished:
            for outcomes in finished:
                self.outcomes.update(outcomes)
                time_left = ""
                if save:
                    save()
                    share_done = sum(key in self.outcomes for key in jobs) / len(jobs)
                    seconds = (time.perf_counter() - start) * (1 / share_done - 1)
                    time_left = f"; {utils.duration(seconds)} left in this round"
                for key, (_, top1) in outcomes.items():
                    number, steps = self._numbers[self._name(jobs[key].member)], jobs[key].steps
                    say(f"finalist {number}, {steps} steps: val top-1 {top1:.1f} %{time_left}")

    def _trainer(self, member: Member, seed: int, steps: int) -> train_final.Trainer:
        flags, (train, _) = self.flags, self.images(member)
        settings = flags.changed(flags.describing("images"))
        for name in "mirror", "batch_size", "accumulate", "precision", "backend":
            settings[name] = getattr(flags, name)
        settings |= self.settings(member) | self.schedule(steps)
        settings |= {"arch": member.genotype, "seed": utils.mix_seed(flags.seed, seed)}
        data = replace(self.data, spec=train.spec, splits={"train": train})
        training = train_final.TrainFlags.resolve(settings)
        return train_final.Trainer(training, data, train.device, self.checks, distributed=False)

    def _train(self, member: Member, seed: int, steps: int) -> list[float]:
        """Return the validation loss and accuracy after a training of this many steps."""
        trainer, (_, val) = self._trainer(member, seed, steps), self.images(member)
        trainer.progress.estimates_time = False
        trainer.learner.checks_each_epoch = False  # the stages are too short for that
        stages = trainer.flags.epochs  # each is an "epoch" of the trainer, with its share of steps
        for stage in range(stages):
            trainer.images_per_epoch = len(range(stage, steps, stages)) * self.flags.batch_size
            trainer.train_epoch(stage)
        batch_size = self.flags.eval_batch_size or 128
        outcomes = evaluation.outcomes(trainer.backend, val, batch_size, distributed=False)
        diverged = 10 * math.log(self.classes)  # the loss that stands for NaN, or anything worse
        loss = float(np.fmin(outcomes.loss.mean(), diverged))
        return [loss, outcomes.top(self.classes)["top1"]]
