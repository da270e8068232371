"""Trains a single-path supernet on a sampler's paths, before a search begins on it."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

import utils
from runtime import devices
from runtime.search_state import Search
from runtime.training import cosine
from utils import UserError, say
from weight_sharing.paths import PathSizes
from weight_sharing.samplers import SAMPLERS

# Without --supernet_epochs it trains for this many steps, but a small data set for fewer.
_STEPS, _MOST_EPOCHS = 14_000, 150
_SHARE_OF_MINUTES = 0.85  # the rest of --minutes is left for the evolution


class Pretraining:
    def __init__(self, supernet: Any) -> None:
        """`supernet` is a `train_search.Supernet`, whose network runs one path at a time."""
        self.supernet, self.flags, self.space = supernet, supernet.flags, supernet.space
        flags, self.learner = self.flags, supernet.learner
        self.learner.loss = self.loss
        self.sampler = flags.sampling if callable(flags.sampling) else SAMPLERS[flags.sampling]
        self.size_of = PathSizes(supernet.net, self.space)
        self.steps_per_epoch = len(self.learner.steps(len(supernet.train_images)))
        usual = min(_MOST_EPOCHS, math.ceil(_STEPS / self.steps_per_epoch))
        self.epochs = flags.supernet_epochs or usual
        self.bar = utils.Progress("training the supernet", self.epochs)
        self.bar.estimates_time = not flags.minutes
        self.epochs_done, self.seconds, self.is_finished = 0, 0.0, False
        self.draw(np.random.default_rng(0))  # which refuses a faulty sampler at once

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        paths = self.sampler(self.space, rng)
        if {np.shape(path) for path in paths} != {self.space.gene_shape}:
            raise UserError(
                f"a sampler must return a list of paths, each of the shape {self.space.gene_shape}"
            )
        return np.array(paths, np.float32)

    def loss(self, paths: Tensor, images: Tensor, labels: Tensor) -> Any:
        return sum(self.supernet.loss(path, images, labels) for path in paths)

    def rate(self, paths: np.ndarray, progress: float) -> float:
        """Return a step's learning rate. `progress` runs from 0 to 1."""
        start, end = self.flags.learning_rate, self.flags.learning_rate_min
        if not (spread := self.flags.size_schedule):
            return cosine(start, end, progress, 1)
        # As in DYNAS (Jeon et al. 2025), a small path's rate falls sooner than a large one's.
        size = float(np.mean([self.size_of(path) for path in paths]))
        return start * (1 - progress) ** (spread + size * (1 / spread - spread))

    def progress(self, step: int, seconds: float) -> float:
        """Return the share of the training that is done, so far into the current epoch."""
        if not self.flags.minutes:
            return (self.epochs_done + step / self.steps_per_epoch) / self.epochs
        allowed = _SHARE_OF_MINUTES * 60 * self.flags.minutes
        return devices.gather((self.seconds + seconds) / allowed)[0]  # by one process's clock

    def epoch(self) -> float:
        """Train for one epoch, or until --minutes end it, and return the mean loss."""
        learner, began = self.learner, time.perf_counter()
        rng = np.random.default_rng([self.flags.seed, self.epochs_done, 1])
        total, images = torch.zeros((), device=self.supernet.device), 0
        batches = learner.batches(self.supernet.train_images, self.epochs_done, self.bar)
        for step, batch in enumerate(batches):
            progress = min(1, self.progress(step, time.perf_counter() - began))
            paths = self.draw(rng)
            total += learner.fast_step(self.rate(paths, progress), torch.from_numpy(paths), batch)
            images += batch.size * len(paths)
            if progress == 1:
                break
        devices.copy_from_main(self.supernet.net.state_dict().values())
        self.epochs_done += 1
        self.seconds += time.perf_counter() - began
        self.is_finished = self.progress(0, 0) >= 1
        return learner.finite(total / images)

    def run(self, search: Search) -> None:
        """Train the epochs that are left. Each gets a line of the search's history."""
        while not self.is_finished:
            before = self.seconds
            line = {"generation": 0, "population": [], "loss": self.epoch()}
            line |= {"train_seconds": self.seconds - before, "fitness_seconds": 0.0}
            search.record(line | {"epoch": self.epochs_done}, may_wait=False)
            done = min(1, self.progress(0, 0))
            left = utils.duration(self.seconds / done - self.seconds)
            number = self.epochs_done if self.flags.minutes else f"{self.epochs_done}/{self.epochs}"
            say(f"supernet epoch {number}: loss {line['loss']:.3f}; {left} left")

    def state_dict(self) -> dict[str, Any]:
        names = "epochs", "epochs_done", "seconds", "is_finished"
        return self.supernet.state_dict() | {"pretraining": {x: getattr(self, x) for x in names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.supernet.load_state_dict(state)
        vars(self).update(state["pretraining"])
