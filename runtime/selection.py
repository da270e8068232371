"""How a finished search chooses its result, and reports it."""

from typing import TYPE_CHECKING, Any

import evolution
import utils
from runtime.members import Member, distinct, living, table
from utils import UserError, say

if TYPE_CHECKING:
    from runtime.search_state import Search


class Selection:
    """The papers' choice: the fittest cell and, for NEvoNAS, the Pareto front."""

    def candidates(self, run: "Search") -> list[Member]:
        """Return the usable cells of the last generation that has any.

        Generations are not mixed, because a supernet's scores rise as it trains. Unlike in the
        papers, a cell with no path from its input to its output is never the result.
        """
        for generation in reversed(range(len(run.history))):
            if members := living(run.population(generation)):
                return members
        return []

    def front(self, run: "Search") -> list[Member]:
        """Return the candidates that no other dominates, fittest first."""
        if not (candidates := self.candidates(run)):
            raise UserError(
                "every cell of this search is ruled out, or has no path from its input to its "
                "output: raise --generations or, in a new run, --pop_size or the size limit"
            )
        return distinct(run.non_dominated(candidates))

    def result(self, run: "Search") -> dict[str, Any]:
        """Return the content of result.json."""
        front = [member.stored() for member in self.front(run)]
        has_front = isinstance(run.algorithm, evolution.NSGA2) or len(run.objectives) > 1
        return front[0] | {"front": front} if has_front else front[0]

    def describe(self, run: "Search", result: dict[str, Any]) -> None:
        front = list(map(Member.read, result.get("front", [])))
        if front:
            say(f"\nthe front:\n{table(front)}")
        if len(front) > 1 and "finalists" not in result:
            member = utils.quoted(f"{run.folder.path}:N")
            say(f"The front is the result. To train its cell number N, use --arch {member}.")
            say("To choose by a short training of K cells, resume this run with --finalists K.")
        if run.flags.algo == "random" and run.flags.uses_supernet:
            say("\nAs in the paper's Rand, the result is the best of the last generation alone.")
        say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
