"""How a finished search chooses its result, and reports it."""

from typing import TYPE_CHECKING, Any

import evolution
import utils
from runtime.members import Member, distinct, living, table
from utils import DeadEnd, say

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
            raise DeadEnd(self._why_nothing_is_left(run))
        return distinct(run.non_dominated(candidates))

    def _why_nothing_is_left(self, run: "Search") -> str:
        members = [m for n in range(len(run.history)) for m in run.population(n)]
        causes = []
        if any(member.ruled_out for member in members):
            causes.append("is ruled out, because your function returned -inf for it")
        if not all(member.ruled_out for member in members):
            causes.append("has no path from its input to its output")
        cause = f"every cell of this search {', or '.join(causes)}"
        return f"{cause}. {self.advice_if_empty(run, members)}"

    def advice_if_empty(self, run: "Search", members: list[Member]) -> str:
        """Say what can help a search none of whose `members` can be its result."""
        return "Resume it with more --generations, or start anew with a larger --pop_size"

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
        if run.flags.algo == "random" and run.flags.round_robin:
            say("\nAs in the paper's Rand, the result is the best of the last generation alone.")
        say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
