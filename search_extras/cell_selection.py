"""The result of a search for a cell, chosen from all cells with fixed scores, or by finalists."""

from typing import Any

from runtime.members import Member, living, table
from runtime.search_state import Search
from runtime.selection import Selection
from search_extras import shortlist
from search_extras.queries import Queries
from utils import UserError, say

_SORTED_AT_ONCE = 500  # members, since the non-dominated sort takes quadratic memory


class CellSelection(Selection):
    def __init__(self, lookup_table: Any) -> None:
        """The report looks the result up in `lookup_table`, if there is one."""
        self.lookup_table = lookup_table
        self.trainings: dict[str, list[float]] = {}  # the outcomes of the finalists' trainings

    def candidates(self, run: Search) -> list[Member]:
        """Scores that never change can be compared across generations, so all cells take part."""
        if run.flags.preset == "authors" and len(run.objectives) == 1:
            return run.population()  # their program may return a cell that has no path through it
        if not (run.flags.round_robin or run.flags.scores_are_fixed):
            return run.population()  # DARTS and GDAS return their last alpha's cell, whatever it is
        front = super().candidates(run)
        if isinstance(run.fitness, Queries) and (scored := living(_all_scored(run))):
            # One member for each row of scores, so that ties do not swell the front.
            by_scores = dict(zip(map(tuple, run.scores(scored)), scored, strict=True))
            last = {member.genotype for member in front}
            earlier = [member for member in by_scores.values() if member.genotype not in last]
            for start in range(0, len(earlier), _SORTED_AT_ONCE):
                front = run.non_dominated(front + earlier[start : start + _SORTED_AT_ONCE])
        return front

    def advice_if_empty(self, run: Search, members: list[Member]) -> str:
        flags = run.flags
        if all(member.ruled_out for member in members):
            return "Start a new run with a looser function, or --start_from a cell that it allows"
        if flags.max_params or flags.max_madds:
            return "Start a new run with a wider size limit, or --start_from a cell that fits"
        if flags.max_queries:
            return "Resume it with a higher --max_queries"
        return super().advice_if_empty(run, members)

    def result(self, run: Search) -> dict[str, Any]:
        flags, result = run.flags, super().result(run)
        if not (run.data and flags.finalists):
            return result
        from search_extras import finalists  # which needs train_final.py

        # With a cost, a cell that is not on the front would be a worse answer than one that is.
        others = [] if flags.trades_off_cost else _all_scored(run)
        chosen = shortlist.choose(self.front(run), others, flags.finalists)
        checks = run.fitness.backend.options.checks if run.fitness.backend else None
        trials = finalists.FinalistTrials(flags, run.data, chosen, checks)
        trials.outcomes = self.trainings
        result |= finalists.choose(trials, run.checkpoint)
        return result | {"training": flags.for_result()} if flags.keep_fittest else result

    def describe(self, run: Search, result: dict[str, Any]) -> None:
        super().describe(run, result)
        if "finalists" in result:
            finalists = list(map(Member.read, result["finalists"]))
            say(f"\nthe finalists, winner first:\n{table(finalists)}\n{result['verdict']}")
        if self.lookup_table:
            minimised = {name: run.flags.minimises(name) for name in run.flags.searched_columns}
            try:
                say(self.lookup_table.report(Member.read(result).cell, minimised))
            except UserError as error:  # the table lacks this cell, which is the result even so
                say(f"note: {error}")

    def state_dict(self) -> dict[str, Any]:
        return {"trainings": self.trainings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainings = state.get("trainings", {})  # a search of the core alone stores none


def _all_scored(run: Search) -> list[Member]:
    """Return every cell of the search, with its figures from the last population that had it."""
    latest = {x["genotype"]: x for line in run.history for x in line["population"]}
    if isinstance(run.fitness, Queries):
        for text, member in run.fitness.passed_over.items():
            latest.setdefault(text, member)
    return list(map(Member.read, latest.values()))
