"""Other ways to score: a user's function, a table's column, proxy.py's formula, and a race."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import genotypes
import utils
from genotypes import Cell, Genotype, Genotype201
from runtime.datasets import Data
from runtime.searches import Fitness, Member
from runtime.spaces import Space
from runtime.training import Work, backend_for
from search_extras import authors, proxy
from utils import DeadEnd, UserError

if TYPE_CHECKING:
    from train_search import SearchFlags

_PROXY_IMAGES, _PROXY_SIDE = 16, 16
_RACE_START, _RACE_LEAST = 1 / 24, 1024  # of the validation set; images


def make(flags: "SearchFlags", data: Data, device: torch.device, supernet: Any) -> Fitness:
    if supernet:
        return authors.Scoring(supernet)
    if callable(function := flags.chosen_fitness):
        return CellFitness(flags, device, "the fitness", function)
    if function == "proxy":
        return ProxyFitness(flags, data, device)
    return TableFitness(flags, device, open_table(flags))


def open_table(flags: "SearchFlags") -> Any:
    import nasbench

    table = nasbench.Table(flags.table or "")
    table.check(flags.space)
    return table


def encode(space: Space, cell: Cell) -> np.ndarray:
    """Genes of this space from which the cell derives."""
    try:
        if (genes := genotypes.encode(cell, space.primitives)).shape != space.gene_shape:
            raise ValueError("it is of another --space, or has another number of --nodes")
    except ValueError as error:
        raise UserError(f"the supernet does not contain {cell}: {error}") from None
    return genes


def score_cells(fitness: Fitness, cells: Sequence[Cell]) -> np.ndarray:
    if isinstance(fitness, CellFitness):
        return fitness.score_cells(cells)
    return fitness.score(np.stack([encode(fitness.space, cell) for cell in cells]))


class CellFitness(Fitness):
    """A function of an individual's cell. Nothing is trained, so each cell is measured once."""

    def __init__(
        self, flags: "SearchFlags", device: torch.device, name: str, function: Any
    ) -> None:
        super().__init__(flags, device)
        self.name, self.function = name, function
        self.known: dict[str, float] = {}

    def _measure(self, cell: Cell) -> float | Tensor:
        torch.manual_seed(utils.mix_seed(self.flags.seed))  # a resumed run draws the same
        try:
            value = float(self.function(cell))
        except Exception as error:
            raise UserError(f"{self.name} failed with {error!r} for {cell}") from error
        if not value < math.inf:  # -inf rules a cell out
            raise UserError(f"{self.name} returned {value} for {cell}")
        self.known[str(cell)] = value  # at once, in case the next call fails
        return value

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.score_cells([self.space.derive(one) for one in genes])

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        new = {str(cell): cell for cell in cells if str(cell) not in self.known}
        device = self.device
        if self.function and device.type != "cuda":  # Apple's GPU would round a user's scores
            device = torch.device("cpu")
        values = utils.measure_each(self._measure, list(new.values()), device, self.scoring)
        self.known.update(zip(new, values.tolist(), strict=True))
        return np.array([self.known[str(cell)] for cell in cells])

    def state_dict(self) -> dict[str, Any]:
        return {"known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A user's function may have been edited, and must still give the scores that it gave."""
        known = {cell: -math.inf if x is None else x for cell, x in state["known"].items()}
        ranked = sorted(known, key=known.__getitem__)
        if self.function and self.name != "latency" and ranked and not self.known:
            for text in dict.fromkeys([ranked[-1], ranked[0], ranked[len(ranked) // 2]]):
                before, now = known[text], self._measure(Member(text, {}).cell)
                if not math.isclose(before, now, rel_tol=1e-6):
                    raise DeadEnd(
                        f"{self.name} now gives {now:.6g} for {text}, and gave {before:.6g} in "
                        "this run: restore the function, or start a new run"
                    )
        self.known = self.known | known


class TableFitness(CellFitness):
    def __init__(self, flags: "SearchFlags", device: torch.device, table: Any) -> None:
        self.table, column = table, flags.fitness.lower()
        table.check(flags.space, column)
        super().__init__(flags, device, "the fitness", partial(table.accuracy, column=column))

    def _measure(self, cell: Cell) -> float:
        return self.function(cell)


class ProxyFitness(CellFitness):
    def __init__(self, flags: "SearchFlags", data: Data, device: torch.device) -> None:
        super().__init__(flags, device, "the fitness", None)
        self.spec, train = data.spec, data.splits["train"]
        chosen = np.random.default_rng(flags.seed).permutation(len(train))[:_PROXY_IMAGES]
        images, self.labels = next(train.batches([torch.from_numpy(chosen)]))
        self.images = F.avg_pool2d(images, max(1, min(images.shape[2:]) // _PROXY_SIDE))
        # Each cell has a network of its own, so all operations are checked before the first.
        work = Work(device, self.images.shape[1:])
        for cell in _with_every_operation(self.space):
            self.backend = backend_for(self._network(cell), work, flags.backend)

    def _network(self, cell: Cell) -> nn.Module:
        flags, classes, channels = self.flags, len(self.spec.classes), self.spec.shape[0]
        torch.manual_seed(utils.mix_seed(flags.seed))
        return self.space.network(flags.init_channels, classes, flags.depth, False, cell, channels)

    def _measure(self, cell: Cell) -> Tensor:
        backend = type(self.backend)(self._network(cell), self.backend.work)
        images = self.images.to(memory_format=backend.layout)
        return proxy.proxy_fitness(backend.network(), images, self.labels)


def _with_every_operation(space: Space) -> Iterator[Cell]:
    """A few cells that have them all. In DARTS's, every edge leaves an input, to have a stride."""
    names = [name for name in space.primitives if name != "none"]
    edges = 8 if space.name == "darts" else 6
    for start in range(0, len(names), edges):
        ops = [names[(start + n) % len(names)] for n in range(edges)]
        entries, nodes = [(op, n % 2) for n, op in enumerate(ops)], [2, 3, 4, 5]
        if space.name == "darts":
            yield Genotype(entries, nodes, entries, nodes)
        else:
            yield Genotype201(tuple(ops))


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
