"""Scoring a population: by a supernet's validation accuracy, as in the papers, or by proxy.py.

A user's function of a cell can stand in for either. Every kind has `train(genes, generation)`,
`score(genes)` and a state dict. Under torchrun the processes share the candidates of `score`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import backends
import learner
import parallel
import proxy
import utils
from backends import Backend, Work
from genotypes import Cell
from image_data import Data
from search_flags import SearchFlags
from utils import UserError

_CALIBRATION_IMAGES = 64
_RACE_START, _RACE_LEAST = 1 / 24, 1024  # of the validation set; images
_PROXY_IMAGES, _PROXY_SIDE = 16, 16


def _shared(
    measure: Callable[[Any], Any], items: Sequence[Any], device: Any, progress: utils.Progress
) -> np.ndarray:
    """measure(item) for every item, each computed by one of the processes."""
    finest = torch.float32 if torch.device(device).type == "mps" else torch.float64
    values = torch.zeros(len(items), dtype=finest, device=device)
    mine = range(parallel.rank(), len(items), parallel.world_size())
    for n in progress(mine, len(mine)):
        values[n] = measure(items[n])
    return parallel.total(values).cpu().double().numpy()


def race(
    count_correct: Callable[[np.ndarray, int, int], np.ndarray], candidates: int, images: int
) -> np.ndarray:
    """Accuracies by successive halving: score all, keep the better half, double the images.

    count_correct(who, start, stop) scores some candidates on a range of the images. The last two
    see them all. One who leaves keeps the accuracy it had, capped below those who went on.
    """
    correct, accuracy = np.zeros(candidates), np.zeros(candidates)
    running, rounds = np.arange(candidates), []
    seen, stop = 0, max(_RACE_LEAST, round(images * _RACE_START))
    while seen < images:
        stop = images if len(running) <= 2 else min(stop, images)
        correct[running] += count_correct(running, seen, stop)
        accuracy[running] = 100 * correct[running] / stop
        seen, stop = stop, 2 * stop
        if seen < images:
            ranked = running[np.argsort(-correct[running], kind="stable")]
            running, leaving = np.split(ranked, [-(-len(ranked) // 2)])
            rounds.append((running, leaving))
    for stayed, left in reversed(rounds):
        accuracy[left] -= max(0, accuracy[left].max() - accuracy[stayed].min() + 1e-6)
    return accuracy


class SupernetFitness:
    """Top-1 accuracy, in percent, of the supernet run with an individual's decoded genes."""

    def __init__(self, flags: SearchFlags, data: Data, device: torch.device) -> None:
        self.flags, self.space, self.device = flags, flags._space, device
        self.train_images, self.valid_images = data.splits["train"], data.splits["val"]
        torch.manual_seed(utils.mix_seed(flags.seed))
        classes, channels = len(data.spec.classes), data.spec.shape[0]
        self.net = self.space.supernet(flags.init_channels, classes, flags.depth, channels)
        work = Work(
            device,
            data.spec.shape,
            learner._dtype(flags.precision, device),
            gene_shape=self.space.gene_shape,
            bn=flags.bn,
            batch_bn_in_stem=self.space.batch_bn_in_stem,
        )
        self.backend = backends.choose(self.net, work, flags.backend)
        self.learner = learner.Learner(self.net, flags, device, backend=self.backend)
        steps = self.learner.steps(len(self.train_images))
        if len(steps) < flags.pop_size:
            utils.say(
                f"warning: a generation has {len(steps)} batches for {flags.pop_size} individuals, "
                "so some are never trained; lower --batch_size or --pop_size"
            )
        fixed = torch.cat(steps)[:_CALIBRATION_IMAGES]
        self.calibration, _ = next(self.train_images.batches([fixed]))
        # With batch statistics the batch's size is part of the score, so it is the authors'.
        asked = flags.eval_batch_size or (1024 if flags.bn == "batch" else None)
        self.batch_size = learner.eval_batch_size(asked, device, data.spec.shape)
        self.learner.rehearsal = self._try_scoring
        self.training = utils.Progress("training the supernet", flags.generations)
        self.scoring = utils.Progress("scoring", flags.generations)
        self.scoring.told = flags.race  # a race's first round does not foretell the others
        self.state_dict = self.learner.state_dict
        self.load_state_dict = self.learner.load_state_dict

    def _alphas(self, genes: np.ndarray, stage: str) -> np.ndarray:
        if self.flags.decode in ("both", stage):
            genes = np.stack([self.space.decode(one, self.flags.decode_k) for one in genes])
        return genes.astype(np.float32)

    def train_epoch(self, genes: np.ndarray, generation: int) -> Tensor:
        """Round robin: batch b trains the weights as individual b mod N uses them."""
        flags, alphas = self.flags, torch.from_numpy(self._alphas(genes, "train")).to(self.device)
        rate = learner.cosine(
            flags.learning_rate, flags.learning_rate_min, generation, flags.generations
        )
        return self.learner.train_epoch(
            self.train_images, generation, rate, self._loss, self.training, alphas.unbind()
        )

    def _loss(self, alpha: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.backend(images, alpha), labels)

    def train(self, genes: np.ndarray, generation: int) -> float | None:
        loss = self.train_epoch(genes, generation)
        parallel.copy_from_main(self.net.state_dict().values())  # GPUs of two kinds would drift
        return self.learner.finite(loss)

    def count_correct(self, alpha: Tensor, start: int, stop: int) -> Tensor:
        """One candidate's hits among a range of the validation images. It overwrites BN's state."""
        with self.learner.autocast():
            hits, finite = self._count(self.backend, alpha, start, stop)
        # Half precision can overflow, as it does for some nearly one-hot alphas. This is the one
        # wait for the device in a candidate's scoring.
        if self.learner.dtype != torch.float32 and not finite:
            hits, _ = self._count(self.backend.exact(), alpha, start, stop)
        return hits

    @torch.no_grad()
    def _count(self, backend: Backend, alpha: Tensor, start: int, stop: int) -> list[Tensor]:
        """The hits, and whether all logits were finite."""
        scorer, total = backend.scorer(alpha, self.calibration), alpha.new_zeros(())

        def logits_of(images: Tensor) -> Tensor:
            total.add_((logits := scorer(images)).sum(dtype=total.dtype))
            return logits

        indices = torch.arange(start, stop)
        hits = learner.count_correct(logits_of, self.valid_images, indices, self.batch_size)
        return [hits[0], total.isfinite()]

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

    def score(self, genes: np.ndarray) -> np.ndarray:
        distinct, copy_of = np.unique(self._alphas(genes, "fitness"), axis=0, return_inverse=True)
        alphas, images = torch.from_numpy(distinct).to(self.device), len(self.valid_images)

        def count(who: np.ndarray, start: int, stop: int) -> np.ndarray:
            def measure(n: int) -> Tensor:
                return self.count_correct(alphas[n], start, stop)

            return _shared(measure, who.tolist(), self.device, self.scoring)

        with self._keeping_statistics():
            if self.flags.race:
                accuracy = race(count, len(alphas), images)
            else:
                accuracy = 100 * count(np.arange(len(alphas)), 0, images) / images
        return accuracy[copy_of.ravel()]

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        return self.score(np.stack([self.space.encode(cell) for cell in cells]))


class _CellFitness:
    """A function of an individual's cell. Nothing is trained, so a score is kept."""

    def __init__(self, flags: SearchFlags, device: torch.device) -> None:
        self.flags, self.space, self.device = flags, flags._space, device
        self.known: dict[str, float] = {}
        self.scoring = utils.Progress("scoring", flags.generations)

    def _measure(self, cell: Cell) -> float | Tensor:
        raise NotImplementedError

    def train(self, genes: np.ndarray, generation: int) -> float | None:
        return None

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.score_cells([self.space.derive(one) for one in genes])

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        new = {str(cell): cell for cell in cells if str(cell) not in self.known}
        values = _shared(self._measure, list(new.values()), self.device, self.scoring)
        self.known.update(zip(new, values.tolist(), strict=True))
        return np.array([self.known[str(cell)] for cell in cells])

    def state_dict(self) -> dict[str, Any]:
        return {"known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.known = state["known"]


class ProxyFitness(_CellFitness):
    """proxy.py's fitness."""

    def __init__(self, flags: SearchFlags, data: Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.spec, train = data.spec, data.splits["train"]
        chosen = np.random.default_rng(flags.seed).permutation(len(train))[:_PROXY_IMAGES]
        images, self.labels = next(train.batches([torch.from_numpy(chosen)]))
        self.images = F.avg_pool2d(images, max(1, min(images.shape[2:]) // _PROXY_SIDE))
        # Each cell has a network of its own, so the back end is checked on a random one.
        example = self.space.derive(np.random.default_rng(0).random(self.space.gene_shape))
        work = Work(device, self.images.shape[1:])
        self.backend = backends.choose(self._network(example), work, flags.backend)

    def _network(self, cell: Cell) -> nn.Module:
        flags, spec = self.flags, self.spec
        torch.manual_seed(utils.mix_seed(flags.seed))
        return self.space.network(
            flags.init_channels, len(spec.classes), flags.depth, False, cell, spec.shape[0]
        )

    def _measure(self, cell: Cell) -> Tensor:
        backend = self.backend.like(self._network(cell))
        return proxy.proxy_fitness(backend.network(), backend.laid_out(self.images), self.labels)


class _FunctionFitness(_CellFitness):
    """A user's function, which is called once for each distinct cell."""

    def __init__(
        self, flags: SearchFlags, device: torch.device, name: str, function: Callable[[Cell], Any]
    ) -> None:
        super().__init__(flags, device if device.type == "cuda" else torch.device("cpu"))
        self.name, self.function = name, function

    def _measure(self, cell: Cell) -> float:
        torch.manual_seed(utils.mix_seed(self.flags.seed))  # so that a resumed run draws the same
        try:
            value = float(self.function(cell))
        except Exception as error:
            raise UserError(f"{self.name} failed with {error!r} for {cell}") from error
        if not math.isfinite(value):
            raise UserError(f"{self.name} returned {value} for {cell}")
        return value


FITNESS: dict[str, type[SupernetFitness | ProxyFitness]] = {
    "supernet": SupernetFitness,
    "proxy": ProxyFitness,
}
