"""A fitness whose scores never change: the cells that it has scored, and --max_queries."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from runtime.fitness import Fitness
from runtime.members import Member
from runtime.presets import GENERATIONS_PER_QUERY
from runtime.run_folder import RunFolder
from search_extras.fitnesses import CellFitness, key_of, key_of_text
from utils import UserError

_PATIENCE = 2000  # a search has stalled after so many generations in a row without a new cell


class Queries(Fitness):
    """Scores by `source`. A query is one distinct cell, and scoring a cell again is free."""

    saves_may_wait = True

    def __init__(self, source: CellFitness) -> None:
        super().__init__(source.flags, source.device)
        self.source, self.backend, self.budget = source, source.backend, source.flags.max_queries
        self.queried: set[str] = set()  # the cells of all finished generations
        # The members that never joined a population, and so are not in the history.
        self.passed_over: dict[str, Any] = {}
        self.idle_generations = 0  # since the last new cell
        source.scoring.estimates_time = not self.budget  # or the number of generations is unknown

    def prepare(self, run: Any) -> None:
        self.source.prepare(run)

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.source.score(genes)

    def within_budget(self, offspring: np.ndarray) -> np.ndarray:
        """New cells beyond the budget become copies of the first individual, which cost nothing."""
        if not self.budget:
            return offspring
        new: set[str] = set()
        offspring = offspring.copy()
        for n, cell in enumerate(key_of(self.space.derive(genes)) for genes in offspring):
            if cell in self.queried or cell in new:
                continue
            if len(self.queried) + len(new) < self.budget:
                new.add(cell)
            else:
                offspring[n] = offspring[0]
        return offspring

    def end_generation(self, scored: list[Member], population: list[Member]) -> None:
        new = {key_of_text(member.genotype) for member in scored} - self.queried
        self.queried |= new
        self.idle_generations = 0 if new else self.idle_generations + 1
        if not self.is_idle():
            self.passed_over |= {m.genotype: m.stored() for m in scored if m not in population}

    def is_idle(self) -> bool:
        return bool(self.budget and self.idle_generations)

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        if self.source.is_exhausted(history):
            return True
        return bool(self.budget) and (len(self.queried) >= self.budget or self._has_stalled())

    def _has_stalled(self) -> bool:
        return self.idle_generations >= _PATIENCE

    def budget_spent(self) -> str | None:
        return f"{len(self.queried)} of {self.budget} cells" if self.budget else None

    def shortfall(self) -> str | None:
        if not self.budget or len(self.queried) >= self.budget:
            return None
        flags = self.flags
        scored = f"the search scored only {len(self.queried):,} of --max_queries {self.budget:,}"
        if not self._has_stalled() and flags.minutes:
            return f"{scored}, because its time or its generations ran out: resume with more"
        if not self._has_stalled() and flags.generations < GENERATIONS_PER_QUERY * self.budget:
            return f"{scored}, because --generations {flags.generations} ended it: resume with more"
        remedies = ["a larger --pop_size"]
        if "mutate_rate" in (arguments := flags.algorithm_class.arguments()):
            remedies.append("a higher --mutate_rate")
        if "tsize" in arguments:
            remedies.append("a smaller --tsize")
        if flags.algo in ("random", "surrogate"):  # which draw random cells in every generation
            remedies = ["more --primitives"]
        if flags.max_params or flags.max_madds:
            remedies.append("a wider size limit")
        return (
            f"{scored}: it has stalled, and breeds hardly any cell that it does not know. To meet "
            f"more cells, start a new run with {' or '.join(remedies)}"
        )

    def state_dict(self) -> dict[str, Any]:
        own = {"passed_over": self.passed_over.copy(), "idle_generations": self.idle_generations}
        return self.source.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state)
        self.passed_over = state.get("passed_over", {})
        self.idle_generations = state.get("idle_generations", 0)
        kept = {member["genotype"] for line in state["history"] for member in line["population"]}
        self.queried = set(map(key_of_text, kept | self.passed_over.keys()))
        if self.budget and self.budget < len(self.queried):
            raise UserError(
                f"--max_queries {self.budget} contradicts this run, which has scored "
                f"{len(self.queried)} cells already"
            )

    def running_in(self, folder: RunFolder) -> AbstractContextManager[None]:
        return self.source.running_in(folder)
