"""The papers' fitness (EvNAS, section 3.3): train one supernet for all, then score each with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import backends
import learner
import parallel
from backends import Work
from genotypes import Cell
from image_data import Data
from loops import scoring, testing
from loops.scoring import ProxyFitness, race
from runtime import machine, run_folder, say
from runtime.messages import Progress
from search_flags import SearchFlags

_CALIBRATION_IMAGES = 64


class SupernetFitness:
    """Top-1 accuracy, in percent, of the supernet run with an individual's decoded genes."""

    def __init__(self, flags: SearchFlags, data: Data, device: torch.device) -> None:
        self.flags, self.space, self.device = flags, flags.search_space, device
        self.train_images, self.valid_images = data.splits["train"], data.splits["val"]
        torch.manual_seed(run_folder.mix_seed(flags.seed))
        classes, channels = len(data.spec.classes), data.spec.shape[0]
        self.net = self.space.supernet(flags.init_channels, classes, flags.depth, channels)
        dtype = machine.choose_dtype(flags.precision, device)
        work = Work(device, data.spec.shape, dtype, gene_shape=self.space.gene_shape, bn=flags.bn)
        work = replace(work, batch_bn_in_stem=self.space.batch_bn_in_stem)
        self.backend = backends.choose(self.net, work, flags.backend)
        self.learner = learner.Learner(self.net, flags, device, backend=self.backend)
        steps = self.learner.steps(len(self.train_images))
        if len(steps) < flags.pop_size:
            say(
                f"warning: a generation has {len(steps)} batches for {flags.pop_size} individuals, "
                "so some are never trained; lower --batch_size or --pop_size"
            )
        fixed = torch.cat(steps)[:_CALIBRATION_IMAGES]
        self.calibration, _ = next(self.train_images.batches([fixed]))
        # With batch statistics the batch's size is part of the score, so it is the authors'.
        asked = flags.eval_batch_size or (1024 if flags.bn == "batch" else None)
        self.batch_size = testing.eval_batch_size(asked, device, data.spec.shape)
        self.learner.rehearsal = self._try_scoring
        self.training = Progress("training the supernet", flags.generations)
        self.scoring = Progress("scoring", flags.generations)
        self.scoring.told = flags.race  # a race's first round does not foretell the others
        self.state_dict = self.learner.state_dict
        self.load_state_dict = self.learner.load_state_dict

    def _alphas(self, genes: np.ndarray, stage: str) -> np.ndarray:
        """What the supernet is given: the decoded genes, except in the paper's ablations."""
        if self.flags.decode in ("both", stage):
            genes = np.stack([self.space.decode(one, self.flags.decode_k) for one in genes])
        return genes.astype(np.float32)

    def _loss(self, alpha: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.backend(images, alpha), labels)

    def train_epoch(self, genes: np.ndarray, generation: int) -> Tensor:
        """The round robin: batch i trains the shared weights as individual i mod N uses them."""
        flags, images = self.flags, self.train_images
        alphas = torch.from_numpy(self._alphas(genes, "train")).to(self.device)
        ends = flags.learning_rate, flags.learning_rate_min
        rate = self.backend.scalar(learner.cosine(*ends, generation, flags.generations))
        step, total = self.learner.step_for(self._loss), alphas.new_zeros(())
        for i, batch in enumerate(self.learner.batches(images, generation, self.training)):
            individual = alphas[i % len(alphas)]
            total += step(rate, individual, *batch)
        return total / len(images)

    def train(self, genes: np.ndarray, generation: int) -> float | None:
        loss = self.train_epoch(genes, generation)
        parallel.copy_from_main(self.net.state_dict().values())  # GPUs of two kinds would drift
        return self.learner.finite(loss)

    def score(self, genes: np.ndarray) -> np.ndarray:
        """Each individual's accuracy on the validation images. Equal ones are scored once."""
        distinct, copy_of = np.unique(self._alphas(genes, "fitness"), axis=0, return_inverse=True)
        alphas, images = torch.from_numpy(distinct).to(self.device), len(self.valid_images)

        def count(who: np.ndarray, start: int, stop: int) -> np.ndarray:
            measure = partial(self.count_correct, start=start, stop=stop)
            return scoring.shared(measure, [alphas[n] for n in who], self.device, self.scoring)

        with self._keeping_statistics():
            if self.flags.race:  # which is not in the papers
                return race(count, len(alphas), images)[copy_of.ravel()]
            return 100 * count(np.arange(len(alphas)), 0, images)[copy_of.ravel()] / images

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        return self.score(np.stack([self.space.encode(cell) for cell in cells]))

    @torch.no_grad()
    def count_correct(self, alpha: Tensor, start: int, stop: int) -> Tensor:
        """One candidate's hits among a range of the validation images. It overwrites BN's state."""
        chosen = self.valid_images, torch.arange(start, stop), self.batch_size
        with self.learner.autocast():
            rows = testing.judge(self.backend.scorer(alpha, self.calibration), *chosen)
        # Half precision can overflow, as it does for some nearly one-hot alphas. This is the one
        # wait for the device in a candidate's scoring.
        if self.learner.dtype != torch.float32 and not rows.isfinite().all():
            rows = testing.judge(self.backend.exact().scorer(alpha, self.calibration), *chosen)
        return (rows[:, 0] == rows[:, 1]).sum()  # the label, and the prediction

    @contextmanager
    def _keeping_statistics(self) -> Iterator[None]:
        statistics = [buffer.clone() for buffer in self.net.buffers()]
        yield
        for buffer, saved in zip(self.net.buffers(), statistics, strict=True):
            buffer.copy_(saved)

    def _try_scoring(self) -> None:
        alpha = torch.zeros(self.space.gene_shape, device=self.device)
        with self._keeping_statistics():
            for _ in range(self.backend.calls_to_replay):
                self.count_correct(alpha, 0, min(self.batch_size, len(self.valid_images)))


FITNESS: dict[str, Any] = {"supernet": SupernetFitness, "proxy": ProxyFitness}
