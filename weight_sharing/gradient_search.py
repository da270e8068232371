"""What DARTS and GDAS share: steps of SGD on the weights alternate with steps of Adam on alpha."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import utils
from runtime import devices
from runtime.fitness import Fitness, Training
from runtime.search_state import Search
from runtime.training import cosine

_Parts = list[tuple[Tensor, Tensor]]  # the (images, labels) of one step, in --accumulate parts


class GradientSearch(Fitness):
    """A generation is one epoch, and its only individual is alpha."""

    def __init__(self, supernet: Any) -> None:
        """`supernet` is a `train_search.Supernet`."""
        super().__init__(flags := supernet.flags, supernet.device)
        self.supernet, self.learner, self.backend = supernet, supernet.learner, supernet.backend
        self.exact = self.backend.exact()  # a GPU's faster passes have no gradient for alpha
        generator = torch.Generator().manual_seed(utils.mix_seed(flags.seed))
        noise = torch.randn(self.space.gene_shape, generator=generator)
        self.alpha = (1e-3 * noise).to(self.device).requires_grad_()
        self.adam = torch.optim.Adam(
            [self.alpha],
            flags.arch_learning_rate,
            betas=(0.5, 0.999),
            weight_decay=flags.arch_weight_decay,
        )

    def mixture(self, progress: float) -> Tensor:
        """Return what the supernet takes beside the images. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def alpha_step(self, progress: float, parts: _Parts) -> None:
        """Take a step on alpha, down the gradient of the validation loss."""
        mixture, count = self.mixture(progress), sum(len(labels) for _, labels in parts)
        towards = mixture.detach().requires_grad_()
        gradient = torch.zeros_like(towards)
        for images, labels in parts:
            loss = F.cross_entropy(self.exact(images, towards), labels, reduction="sum") / count
            gradient += torch.autograd.grad(loss, towards, materialize_grads=True)[0]
        (self.alpha.grad,) = torch.autograd.grad(mixture, self.alpha, gradient)
        self.adam.step()

    def epoch(self, number: int) -> Training:
        flags, images, began = self.flags, self.supernet.train_images, time.perf_counter()
        rate = cosine(flags.learning_rate, flags.learning_rate_min, number, flags.generations)
        rate, total = self.backend.scalar(rate), torch.zeros((), device=self.device)
        progress, validation = number / max(1, flags.generations - 1), self._validation(number)
        # DARTS's program takes alpha's step first, and NAS-Bench-201's takes it second.
        alpha_is_first = flags.algo == flags.space == "darts"
        for batch in self.learner.batches(images, number, self.supernet.training):
            if alpha_is_first:
                self.alpha_step(progress, next(validation))
            if not flags.supernet:  # whose weights are frozen
                total += self.learner.fast_step(rate, self.mixture(progress).detach(), batch)
            if not alpha_is_first:
                self.alpha_step(progress, next(validation))
        devices.copy_from_main([self.alpha.detach(), *self.supernet.net.state_dict().values()])
        loss = self.learner.finite(total / len(images) + 0 * self.alpha.detach().sum())
        return Training(None if flags.supernet else loss, time.perf_counter() - began)

    def _validation(self, epoch: int) -> Iterator[_Parts]:
        """Yield augmented validation batches, without end."""
        images, parts = self.supernet.valid_images, self.flags.accumulate
        for step in itertools.cycle(self.learner.steps(len(images), epoch)):
            indices = list(step.tensor_split(parts))
            yield list(images.batches(indices, self.learner.augmentation(images)))

    def prepare(self, run: Search) -> None:
        """Run the whole search, which leaves no generation to an evolution."""
        for number in run.generations_left():
            training = self.epoch(number)
            genes = self.alpha.detach().cpu().double().numpy()[None]
            # GDAS runs its most likely path. DARTS logs the accuracy of the whole mixture.
            alphas = self.supernet.decoded(genes, "fitness") if self.flags.runs_paths else genes
            fitness = self.supernet.accuracies(alphas.astype(np.float32))
            run.end_generation(run.members(genes, {"fitness": fitness}), np.arange(1), training)

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.supernet.score(genes)

    def state_dict(self) -> dict[str, Any]:
        own = {"alpha": self.alpha.detach(), "adam": self.adam.state_dict()}
        return self.supernet.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.supernet.load_state_dict(state)
        self.alpha.detach().copy_(state["alpha"])
        self.adam.load_state_dict(state["adam"])
