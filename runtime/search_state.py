"""A search's bookkeeping: its parts, its history, and the checkpoint after each generation."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

import evolution
import novelty
import utils
from runtime import provenance
from runtime.datasets import Data
from runtime.fitness import Fitness, Training
from runtime.members import Member
from runtime.selection import Selection
from runtime.spaces import Space
from utils import DeadEnd, say

_SHORT_HISTORY = 1000  # a history of up to this many members is saved after every generation


class Search:
    """Every search is one of these. What differs is its parts:

    space       the genes and their cells, with any limit on their size
    algorithm   breeds and selects the genes
    fitness     scores them, within any budget
    measures    the other figures that each member gets, such as its size, by name
    selection   chooses the result at the end
    """

    def __init__(
        self,
        flags: Any,
        fitness: Fitness,
        data: Data | None,
        folder: Any,
        space: Space | None = None,
        measures: dict[str, Fitness] | None = None,
        selection: Selection | None = None,
    ) -> None:
        """`folder` is a RunFolder, or None for a search that neither saves nor prints."""
        self.flags, self.fitness, self.data, self.folder = flags, fitness, data, folder
        self.space = space or fitness.space
        self.algorithm = flags.algorithm_class.from_flags(flags, self.space.gene_shape)
        self.measures = measures or {}
        self.selection = selection or Selection()
        self.objectives: list[str] = flags.objective_names
        self._signs = [-1 if x in flags.minimised_objectives else 1 for x in self.objectives]
        self.archive = novelty.Archive()
        self.history: list[dict[str, Any]] = []
        self.generations_done = 0  # which a fitness may have left out of the history

    # The steps of a generation.

    def generations_left(self) -> Iterator[int]:
        if self.folder and self.folder.is_finished():
            return
        for generation in range(self.generations_done, self.flags.generations):
            if self.fitness.is_exhausted(self.history):
                return
            self._generation_began = time.perf_counter()
            yield generation

    def admit(self, offspring: np.ndarray) -> np.ndarray:
        """Fit new individuals to any size limit and budget. The papers have neither."""
        offspring = self.space.admit(offspring, self.generations_done, self.algorithm.rng)
        return self.fitness.within_budget(offspring)

    def members(self, genes: np.ndarray, figures: dict[str, np.ndarray]) -> list[Member]:
        """Return the individuals as members, with these figures and those of the measures."""
        measured = {name: measure.score(genes) for name, measure in self.measures.items()}
        return self.fitness.members(genes, figures | measured)

    def scores(self, members: list[Member]) -> np.ndarray:
        """Return the (members, objectives) array that the algorithm maximises.

        Costs are negated, and a member that is ruled out comes last in every objective.
        """
        scores = np.array([[member[name] for name in self.objectives] for member in members], float)
        scores *= self._signs
        allowed = np.array([not member.ruled_out for member in members])
        worst = scores[allowed].min(0, initial=0)
        return np.where(allowed[:, None], scores, worst - abs(worst) - 1)

    def end_generation(self, scored: list[Member], kept: np.ndarray, training: Training) -> None:
        """Record, save and print a generation. `kept` has the indices of its surviving members."""
        population = [scored[n] for n in kept]
        self.generations_done += 1
        self.fitness.end_generation(scored, population)
        if self.fitness.is_idle():
            return  # a resumed run repeats it, which costs nothing
        seconds = time.perf_counter() - self._generation_began
        self.record(
            {
                "generation": self.generations_done,
                "population": [member.stored() for member in population],
                "loss": training.loss,
                "train_seconds": training.seconds,
                "fitness_seconds": seconds - training.seconds,
            }
        )
        if self.folder:
            self._print_generation(population, training, seconds)

    def record(self, line: dict[str, Any], may_wait: bool = True) -> None:
        """Add a line to the history, and save the search. Unless it `may_wait`, do so at once."""
        self.history.append(line)
        if self.folder:
            self.checkpoint(may_wait)
            self.folder.log(line)

    def _print_generation(self, members: list[Member], training: Training, seconds: float) -> None:
        done, generations = self.generations_done, self.flags.generations
        fitness = [m["fitness"] for m in members if m["fitness"] > -math.inf] or [-math.inf]
        figures = f"best fitness {max(fitness):.4g}, mean {np.mean(fitness):.4g}"
        if training.loss is not None:
            figures = f"loss {training.loss:.3f}, {figures}"
        if spent := self.fitness.budget_spent():
            say(f"generation {done}: {figures}; {spent}")
        else:
            left = utils.duration((generations - done) * seconds)
            say(f"generation {done}/{generations}: {figures}; {left} left")

    # Looking back.

    def population(self, generation: int = -1) -> list[Member]:
        return list(map(Member.read, self.history[generation]["population"]))

    def non_dominated(self, members: list[Member]) -> list[Member]:
        return [members[n] for n in evolution.non_dominated_sort(self.scores(members))[0]]

    def conclude(self) -> dict[str, Any]:
        """Choose the result and write result.json, unless the run had finished already."""
        if self.folder.is_finished():
            return utils.read_json(self.folder.path / "result.json")
        result = self.selection.result(self)
        if shortfall := self.fitness.shortfall():
            result["shortfall"] = shortfall
        return self.folder.write_result(result)

    def report(self, result: dict[str, Any]) -> None:
        """Print the result and the command that trains it, and draw the pictures."""
        if shortfall := result.get("shortfall"):
            say(f"\nnote: {shortfall}.")
        self.selection.describe(self, result)
        self.folder.draw()
        if isinstance(self.flags.dataset, str):
            say(f"\nto train it:\n{self._how_to_train(result)}")

    def _how_to_train(self, result: dict[str, Any]) -> str:
        settings = {"arch": str(self.folder.path)} | self.flags.for_training()
        settings = {
            name: x for name, x in settings.items() if name not in result.get("training", {})
        }
        if provenance.affects_training(self.folder.code["own"]):
            keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items())
            return f"train_final.train({keywords})  # in a program that has your own code"
        arguments: list[Any] = []
        for name, value in settings.items():
            arguments += [f"--{name}"] if value is True else [f"--{name}", value]
        return utils.command("train_final", *arguments)

    # Saving and resuming.

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the run's folder for this block. A resumed run loads its state from it."""
        with ExitStack() as stack:
            stack.enter_context(self.folder.open(self.fitness.device, self.data, self))
            for scorer in self.fitness, *self.measures.values():
                stack.enter_context(scorer.running_in(self.folder))
            yield

    def checkpoint(self, may_wait: bool = True) -> None:
        if self.fitness.backend:
            self.folder.record(fast_paths=self.fitness.backend.in_use())
        is_long = len(self.history) * self.flags.pop_size > _SHORT_HISTORY
        if is_long and may_wait and self.fitness.saves_may_wait:
            self.folder.save_soon(self.state_dict())
        else:
            self.folder.save(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        try:
            algorithm = self.algorithm.state_dict()
        except TypeError as error:
            raise DeadEnd(f"--algo {self.flags.algo} could not be resumed: {error}") from None
        return {
            **self.fitness.state_dict(),
            **self.selection.state_dict(),
            "algorithm": algorithm,
            "history": self.history.copy(),
            "generations_done": self.generations_done,
            "archive": list(map(list, self.archive)),
            "measures": {name: measure.state_dict() for name, measure in self.measures.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitness.load_state_dict(state)
        self.selection.load_state_dict(state)
        self.algorithm.load_state_dict(state["algorithm"])
        self.history = state["history"]
        self.generations_done = state.get("generations_done", len(self.history))
        self.archive.extend(state["archive"])
        for name, measured in state.get("measures", {}).items():
            if name in self.measures:
                self.measures[name].load_state_dict(measured)
