"""A fitness whose scores never change: the cells that it has scored, and --max_queries."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from runtime.fitness import Fitness
from runtime.members import Member
from runtime.run_folder import RunFolder
from search_extras.fitnesses import CellFitness


class Queries(Fitness):
    """Scores by `source`. A query is one distinct cell, and scoring a cell again is free."""

    saves_may_wait = True

    def __init__(self, source: CellFitness) -> None:
        super().__init__(source.flags, source.device)
        self.source, self.backend, self.budget = source, source.backend, source.flags.max_queries
        self.queried: set[str] = set()  # the cells of all finished generations
        # The members that never joined a population, and so are not in the history.
        self.passed_over: dict[str, Any] = {}

    def score(self, genes: np.ndarray) -> np.ndarray:
        return self.source.score(genes)

    def within_budget(self, offspring: np.ndarray) -> np.ndarray:
        """New cells beyond the budget become copies of the first individual, which cost nothing."""
        if not self.budget:
            return offspring
        cells, offspring = self.queried.copy(), offspring.copy()
        for n, cell in enumerate(str(self.space.derive(genes)) for genes in offspring):
            if len(cells) < self.budget:
                cells.add(cell)
            elif cell not in cells:
                offspring[n] = offspring[0]
        return offspring

    def end_generation(self, scored: list[Member], population: list[Member]) -> None:
        self.queried |= {member.genotype for member in scored}
        self.passed_over |= {m.genotype: m.stored() for m in scored if m not in population}

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        return bool(self.budget) and len(self.queried) >= self.budget

    def budget_spent(self) -> str | None:
        return f"{len(self.queried)} of {self.budget} cells" if self.budget else None

    def state_dict(self) -> dict[str, Any]:
        return self.source.state_dict() | {"passed_over": self.passed_over.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state)
        self.passed_over = state.get("passed_over", {})
        kept = {member["genotype"] for line in state["history"] for member in line["population"]}
        self.queried = kept | self.passed_over.keys()

    def running_in(self, folder: RunFolder) -> AbstractContextManager[None]:
        return self.source.running_in(folder)
