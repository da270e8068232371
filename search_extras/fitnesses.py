"""Scores that depend on the cell alone: a user's function, a table's column, or the proxy."""

import functools
import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import genotypes
import utils
from genotypes import Cell, Genotype, Genotype201
from runtime import devices, run_files
from runtime.backend import BackendOptions, backend_for
from runtime.datasets import Data
from runtime.fitness import Fitness
from runtime.run_folder import RunFolder
from runtime.spaces import Space
from search_extras import proxy
from utils import DeadEnd, UserError, say

_PROXY_IMAGES, _PROXY_SIDE = 16, 16  # the proxy's number of images, and their size in pixels
_TRIES_FOR_NOISE = 2  # the further calls that show whether a function's score varies


def key_of(cell: Cell) -> str:
    """Return the one text of a cell, in whichever order its nodes' entries are written."""
    return str(genotypes.in_order(cell))


@functools.lru_cache(4096)
def key_of_text(text: str) -> str:
    return key_of(genotypes.parse(text, any_operation=True))


class CellFitness(Fitness):
    """Nothing is trained, so each cell is measured once and its score is remembered."""

    def __init__(self, flags: Any, device: torch.device) -> None:
        super().__init__(flags, device)
        self.known: dict[str, float] = {}  # the scores so far, by the text that was measured
        self._text_of: dict[str, str] = {}  # those texts, by `key_of` their cells
        # Where the processes add up their scores. Apple's GPU would round them to float32.
        self.sum_on = device if device.type == "cuda" else torch.device("cpu")

    def measure(self, cell: Cell) -> float | Tensor:
        raise NotImplementedError

    def measure_all(self, cells: Sequence[Cell]) -> np.ndarray:
        return devices.measure_each(self.measure, cells, self.sum_on, self.scoring)

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.score_cells([self.space.derive(one) for one in genes])

    def score_cells(self, cells: Sequence[Cell]) -> np.ndarray:
        texts, new = [], dict[str, Cell]()
        for cell in cells:
            texts.append(text := self._text_of.setdefault(key_of(cell), str(cell)))
            if text not in self.known:
                new.setdefault(text, cell)
        values = self.measure_all(list(new.values()))
        self.known.update(zip(new, values.tolist(), strict=True))
        return np.array([self.known[text] for text in texts])

    def state_dict(self) -> dict[str, Any]:
        return {"known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = {cell: -math.inf if x is None else x for cell, x in state["known"].items()}
        if stored and not self.known:
            self.check_unchanged(stored)
        self.known = self.known | stored
        self._text_of |= {key_of_text(text): text for text in reversed(self.known)}

    def check_unchanged(self, stored: dict[str, float]) -> None:
        """Refuse to resume if the stored scores are no longer this fitness's."""


def _measure_three_again(fitness: CellFitness, stored: dict[str, float], name: str) -> None:
    """Refuse to resume if the best, the worst or the median cell has another score now."""
    ranked = sorted(stored, key=stored.__getitem__)
    for text in dict.fromkeys([ranked[-1], ranked[0], ranked[len(ranked) // 2]]):
        cell = genotypes.parse(text, any_operation=True)
        before, now = stored[text], fitness.measure(cell)
        if math.isclose(before, now, rel_tol=1e-6):
            continue
        if any(fitness.measure(cell) != now for _ in range(_TRIES_FOR_NOISE)):
            return say(f"note: {name} is noisy, so its stored scores are kept without a check")
        raise DeadEnd(
            f"{name} now gives {now:.6g} for {text}, and gave {before:.6g} in this run: "
            "restore it, or start a new run"
        )


@contextmanager
def _seeded(seed: int, cell: Cell) -> Iterator[None]:
    """Seed the global generators for a user's function, so that a resumed run draws the same.

    torch's starts alike for all cells, so that their trainings see the same batches. numpy's and
    Python's depend on the cell too, so that noise which is added to a score differs among cells.
    """
    of_cell = utils.mix_seed(seed, zlib.crc32(key_of(cell).encode()))
    before = np.random.get_state(), random.getstate()
    torch.manual_seed(utils.mix_seed(seed))
    np.random.seed(of_cell)
    random.seed(of_cell)
    try:
        yield
    finally:
        np.random.set_state(before[0])
        random.setstate(before[1])


class FunctionFitness(CellFitness):
    """A user's function of a cell, as the fitness or as the objective `name`."""

    def __init__(
        self, flags: Any, device: torch.device, function: Callable[[Cell], float], name: str
    ) -> None:
        super().__init__(flags, device)
        self.function, self.name = function, name

    def measure(self, cell: Cell) -> float:
        try:
            with _seeded(self.flags.seed, cell):
                value = float(self.function(cell))
        except Exception as error:
            raise UserError(f"the function {self.name} failed with {error!r} for {cell}") from error
        if not value < math.inf:  # NaN and inf are faults, but -inf rules a cell out
            raise UserError(f"the function {self.name} returned {value} for {cell}")
        self.known[str(cell)] = value  # at once, in case the next call fails
        return value

    def check_unchanged(self, stored: dict[str, float]) -> None:
        _measure_three_again(self, stored, f"the function {self.name}")

    @contextmanager
    def running_in(self, folder: RunFolder) -> Iterator[None]:
        """The function may be expensive, so scores.json keeps what a failed generation scored."""
        path = folder.path / "scores.json"

        def rescued() -> dict[str, Any]:
            return utils.read_json(path) if path.exists() else {}

        if state := rescued().get(self.name):
            self.load_state_dict(state)
        try:
            yield
        except BaseException:
            run_files.write_json(path, rescued() | {self.name: self.state_dict()})
            raise
        path.unlink(missing_ok=True)


class TableColumn(CellFitness):
    """A column of a `nasbench.Table`, times `sign`."""

    def __init__(
        self, flags: Any, device: torch.device, table: Any, column: str, sign: int = 1
    ) -> None:
        super().__init__(flags, device)
        self.table, self.column, self.sign = table, column.lower(), sign
        table.check(flags.space, self.column)

    def measure(self, cell: Cell) -> float:
        return self.sign * self.table.value(cell, self.column)

    def check_unchanged(self, stored: dict[str, float]) -> None:
        text, score = max(stored.items(), key=lambda item: abs(item[1]))
        if score and score == -self.measure(genotypes.parse(text, any_operation=True)):
            raise DeadEnd(f"this run has optimised {self.column} the wrong way: start a new one")
        _measure_three_again(self, stored, f"the table {self.table.path}")


class ProxyFitness(CellFitness):
    """The formula of proxy.py, on each cell's own untrained network."""

    def __init__(self, flags: Any, data: Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.spec, self.sum_on, train = data.spec, device, data.splits["train"]
        chosen = np.random.default_rng(flags.seed).permutation(len(train))[:_PROXY_IMAGES]
        images, self.labels = next(train.batches([torch.from_numpy(chosen)]))
        self.images = F.avg_pool2d(images, max(1, min(images.shape[2:]) // _PROXY_SIDE))
        # Each cell has a network of its own, so the back end is checked on all operations first.
        options = BackendOptions(device, self.images.shape[1:])
        for cell in _with_every_operation(self.space):
            self.backend = backend_for(self._network(cell), options, flags.backend)

    def _network(self, cell: Cell) -> nn.Module:
        flags, classes, channels = self.flags, len(self.spec.classes), self.spec.shape[0]
        torch.manual_seed(utils.mix_seed(flags.seed))
        return self.space.network(flags.init_channels, classes, flags.depth, False, cell, channels)

    def measure(self, cell: Cell) -> Tensor:
        backend = type(self.backend)(self._network(cell), self.backend.options)
        images = self.images.to(memory_format=backend.layout)
        return proxy.proxy_fitness(backend.network(), images, self.labels)


def _with_every_operation(space: Space) -> Iterator[Cell]:
    """Yield a few cells that together have every operation.

    In a DARTS cell each edge leaves one of the inputs, so that the reduction cell gives it a
    stride.
    """
    names = [name for name in space.primitives if name != "none"]
    edges = 8 if space.name == "darts" else 6
    for start in range(0, len(names), edges):
        ops = [names[(start + n) % len(names)] for n in range(edges)]
        entries, nodes = [(op, n % 2) for n, op in enumerate(ops)], [2, 3, 4, 5]
        if space.name == "darts":
            yield Genotype(entries, nodes, entries, nodes)
        else:
            yield Genotype201(tuple(ops))
