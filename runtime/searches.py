"""A search's state: saved after each generation, and made into a result."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

import evolution
import genotypes
import novelty
import utils
from runtime.datasets import Data
from runtime.run_folder import RunFolder, write_json
from utils import DeadEnd, UserError, say

OBJECTIVES = ("accuracy", "novelty", "params", "madds", "latency")


@dataclass(eq=False)
class Member:
    """Of a population: a cell, and what has been measured of it."""

    genotype: str
    figures: dict[str, float]  # the fitness, and perhaps novelty, sizes or a finalist's accuracy
    training: dict[str, Any] = field(default_factory=dict)  # a finalist's flags for train_final.py

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        figures = {k: x for k, x in stored.items() if k not in ("genotype", "training")}
        figures = {k: -math.inf if x is None else x for k, x in figures.items()}  # as in JSON
        return cls(stored["genotype"], figures, stored.get("training", {}))

    def stored(self) -> dict[str, Any]:
        training = {"training": self.training} if self.training else {}
        return {"genotype": self.genotype, **self.figures, **training}

    @cached_property
    def cell(self) -> genotypes.Cell:
        return genotypes.parse(self.genotype, any_operation=True)

    @property
    def ruled_out(self) -> bool:
        """A user's function does that by returning -inf."""
        return -math.inf in self.figures.values()

    def __getitem__(self, name: str) -> float:
        return self.figures[name]


def living(members: list[Member]) -> list[Member]:
    return [m for m in members if not (m.ruled_out or genotypes.is_dead(m.cell))]


def distinct(members: list[Member]) -> list[Member]:
    """One member for each cell, fittest first."""
    found: dict[frozenset[Any], Member] = {}
    for member in sorted(members, key=lambda member: -member["fitness"]):
        found.setdefault(frozenset(genotypes.connections(member.cell)), member)
    return list(found.values())


class Training(NamedTuple):
    loss: float | None = None
    seconds: float = 0.0


class Fitness:
    """What scores individuals. It may train first, and has a state that the run saves."""

    backend: Any = None
    state_dict: Any
    load_state_dict: Any

    def __init__(self, flags: Any, device: torch.device) -> None:
        self.flags, self.space, self.device = flags, flags.search_space, device
        self.scoring = utils.Progress("scoring", flags.generations)

    def train(self, genes: np.ndarray, generation: int) -> Training:
        return Training()

    def score(self, genes: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Search:
    """As the papers have it. search_extras/ has a subclass with limits, costs and finalists."""

    def __init__(
        self, flags: Any, algorithm: Any, fitness: Fitness, data: Data | None, folder: RunFolder
    ) -> None:
        self.flags, self.algorithm, self.fitness, self.data = flags, algorithm, fitness, data
        self.folder, self.space, self.archive = folder, flags.search_space, novelty.Archive()
        self.objectives = ["fitness" if x == "accuracy" else x for x in flags.objectives]
        self.history: list[dict[str, Any]] = []

    def opened(self) -> AbstractContextManager[None]:
        """Within this the folder is ours, and a stopped run has been taken up."""
        return self.folder.open(self.fitness.device, self.data, self)

    def state_dict(self) -> dict[str, Any]:
        try:
            state = {"algorithm": self.algorithm.state_dict(), "history": self.history.copy()}
        except TypeError as error:
            raise DeadEnd(f"--algo {self.flags.algo} could not be resumed: {error}") from None
        return self.fitness.state_dict() | state | {"archive": list(map(list, self.archive))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitness.load_state_dict(state)
        self.algorithm.load_state_dict(state["algorithm"])
        self.archive.extend(state["archive"])
        self.history = state["history"]

    def generations_left(self) -> Iterator[int]:
        for generation in range(len(self.history), self.flags.generations):
            self._began = time.perf_counter()
            yield generation

    def admit(self, offspring: np.ndarray) -> np.ndarray:
        """Where size limits and --start_from come in."""
        return offspring

    def members(self, genes: np.ndarray, cells: list[Any], figures: dict[str, Any]) -> list[Member]:
        rows = [{name: x[n].item() for name, x in figures.items()} for n in range(len(cells))]
        return list(map(Member, map(str, cells), rows))

    def scores(self, members: list[Member]) -> np.ndarray:
        """(members, objectives). All are maximised."""
        return np.array([[member[name] for name in self.objectives] for member in members], float)

    def population(self, generation: int = -1) -> list[Member]:
        return list(map(Member.read, self.history[generation]["population"]))

    def save(self, population: list[Member], training: Training) -> None:
        """A generation ends: store it, and say how it went."""
        done, seconds = len(self.history) + 1, time.perf_counter() - self._began
        line = {"generation": done, "population": [member.stored() for member in population]}
        line |= {"loss": training.loss, "train_seconds": training.seconds}
        self.history.append(line | {"fitness_seconds": seconds - training.seconds})
        if self.fitness.backend:
            self.folder.record(fast_paths=self.fitness.backend.in_use())
        self.checkpoint()
        fitness = [m["fitness"] for m in population if m["fitness"] > -math.inf] or [-math.inf]
        loss = "" if training.loss is None else f"loss {training.loss:.3f}, "
        figures = f"{loss}best fitness {max(fitness):.4g}, mean {np.mean(fitness):.4g}"
        self.announce(done, figures, seconds)

    def announce(self, done: int, figures: str, seconds: float) -> None:
        left = utils.duration((self.flags.generations - done) * seconds)
        say(f"generation {done}/{self.flags.generations}: {figures}; {left} left")

    def checkpoint(self) -> None:
        self.folder.save(self.state_dict())

    def unbeaten(self, members: list[Member]) -> list[Member]:
        return [members[n] for n in evolution.non_dominated_sort(self.scores(members))[0]]

    def contenders(self) -> list[Member]:
        """The last generation with a living cell: a supernet's earlier scores do not compare."""
        generations = map(self.population, reversed(range(len(self.history))))
        return next(filter(None, map(living, generations)), [])

    def front(self) -> list[Member]:
        """The cells that no other beats, fittest first. Unlike in the papers, none is dead."""
        if not (contenders := self.contenders()):
            raise UserError(
                "no cell of this search has a path from its input to its output, and is not ruled "
                "out: raise --generations or, in a new run, --pop_size or the size limit"
            )
        return distinct(self.unbeaten(contenders))

    def result(self) -> dict[str, Any]:
        front = [member.stored() for member in self.front()]
        several = isinstance(self.algorithm, evolution.NSGA2) or len(self.objectives) > 1
        return front[0] | {"front": front} if several else front[0]

    def conclude(self) -> dict[str, Any]:
        path = self.folder.path / "result.json"  # which is there if nothing has been amended
        return utils.read_json(path) if path.exists() else write_json(path, self.result())

    def report(self, result: dict[str, Any]) -> None:
        self.describe(result)
        self.folder.draw()
        if isinstance(self.flags.dataset, str):
            arguments = ["--arch", self.folder.path]
            for name, value in self.flags.for_training().items():
                if name not in result.get("training", {}):
                    arguments += [f"--{name}"] if value is True else [f"--{name}", value]
            say(f"\nto train it:\n{utils.command('train_final', *arguments)}")

    def listing(self, front: list[dict[str, Any]]) -> str:
        lines = (f"fitness {member['fitness']:6.2f}  {member['genotype']}" for member in front)
        return "\n".join(f"{n:2}  {line}" for n, line in enumerate(lines, 1))

    def describe(self, result: dict[str, Any]) -> None:
        if "front" in result:
            say(f"\nthe front:\n{self.listing(result['front'])}")
        if len(result.get("front", [])) > 1 and "finalists" not in result:
            member = utils.quoted(f"{self.folder.path}:N")
            say(f"The front is the result. Its cell N is --arch {member}.")
            say("To let validation images choose among them, resume this run with --finalists K.")
        if self.flags.algo == "random" and self.flags.chosen_fitness == "supernet":
            say("\nAs in the paper's Rand, the result is the best of the last generation alone.")
        say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")
