"""What a fitness is, those that need no supernet, and how the scoring of a population is shared."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import backends
import parallel
import proxy
from genotypes import Cell
from image_data import Data
from runtime import UserError, functions, run_folder, say
from runtime.members import Member
from runtime.messages import DeadEnd, Progress
from search_flags import SearchFlags

_RACE_START, _RACE_LEAST = 1 / 24, 1024  # of the validation set; images
_PROXY_IMAGES, _PROXY_SIDE = 16, 16


class Fitness(Protocol):
    scoring: Progress

    def train(self, genes: np.ndarray, generation: int) -> float | None: ...
    def score(self, genes: np.ndarray) -> np.ndarray: ...
    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def shared(measure: Any, items: Sequence[Any], device: torch.device, bar: Progress) -> np.ndarray:
    """measure(item) for every item, each computed by one of the processes."""
    finest = torch.float32 if device.type == "mps" else torch.float64
    values = torch.zeros(len(items), dtype=finest, device=device)
    mine = range(parallel.rank(), len(items), parallel.world_size())
    for n in bar(mine, len(mine)):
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


class CellFitness:
    """A function of an individual's cell. Nothing is trained, so each cell is measured once."""

    def __init__(self, flags: SearchFlags, device: torch.device, name: str, function: Any) -> None:
        self.flags, self.space, self.name, self.function = flags, flags.search_space, name, function
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self.known: dict[str, float] = {}
        self.code = functions.digest(function) if function and name != "latency" else None
        self.scoring = Progress("scoring", flags.generations)

    def _measure(self, cell: Cell) -> float | Tensor:
        torch.manual_seed(run_folder.mix_seed(self.flags.seed))  # a resumed run draws the same
        try:
            value = float(self.function(cell))
        except Exception as error:
            raise UserError(f"{self.name} failed with {error!r} for {cell}") from error
        if not value < math.inf:  # -inf rules a cell out
            raise UserError(f"{self.name} returned {value} for {cell}")
        self.known[str(cell)] = value  # at once, in case the next call fails
        return value

    def train(self, genes: np.ndarray, generation: int) -> float | None:
        return None

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.score_cells([self.space.derive(one) for one in genes])

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        new = {str(cell): cell for cell in cells if str(cell) not in self.known}
        values = shared(self._measure, list(new.values()), self.device, self.scoring)
        self.known.update(zip(new, values.tolist(), strict=True))
        return np.array([self.known[str(cell)] for cell in cells])

    def state_dict(self) -> dict[str, Any]:
        return {"known": self.known, "code": self.code}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A function that has been edited must still give the scores that it gave."""
        ranked = sorted(state["known"], key=state["known"].get)
        edited = self.code and state.get("code") != self.code
        for text in (
            dict.fromkeys(ranked[-1:] + ranked[:1] + ranked[len(ranked) // 2 :][:1])
            if edited
            else []
        ):
            before, now = state["known"][text], self._measure(Member(text, {}).cell)
            if not math.isclose(before, now, rel_tol=1e-6):
                change = (
                    f"{self.name} now gives {now:.6g} for {text}, and gave {before:.6g} in this run"
                )
                if "code" in state:
                    raise DeadEnd(f"{change}: restore the function, or start a new run")
                say(f"warning: {change}")
                break
        self.known = self.known | state["known"]


class ProxyFitness(CellFitness):
    """proxy.py's fitness."""

    def __init__(self, flags: SearchFlags, data: Data, device: torch.device) -> None:
        super().__init__(flags, device, "the fitness", None)
        self.spec, self.device, train = data.spec, device, data.splits["train"]
        chosen = np.random.default_rng(flags.seed).permutation(len(train))[:_PROXY_IMAGES]
        images, self.labels = next(train.batches([torch.from_numpy(chosen)]))
        self.images = F.avg_pool2d(images, max(1, min(images.shape[2:]) // _PROXY_SIDE))
        # Each cell has a network of its own, so the back end is checked on a random one.
        example = self.space.derive(np.random.default_rng(0).random(self.space.gene_shape))
        work = backends.Work(device, self.images.shape[1:])
        self.backend = backends.choose(self._network(example), work, flags.backend)

    def _network(self, cell: Cell) -> nn.Module:
        flags, classes, channels = self.flags, len(self.spec.classes), self.spec.shape[0]
        torch.manual_seed(run_folder.mix_seed(flags.seed))
        return self.space.network(flags.init_channels, classes, flags.depth, False, cell, channels)

    def _measure(self, cell: Cell) -> Tensor:
        backend = self.backend.like(self._network(cell))
        return proxy.proxy_fitness(backend.network(), backend.laid_out(self.images), self.labels)
