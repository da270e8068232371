"""The search of --preset own: its parts, how it chooses a network, and what it reports."""

from dataclasses import replace
from typing import Any

import torch

import utils
from runtime.datasets import Data
from runtime.fitness import Fitness
from runtime.members import Member, table
from runtime.run_folder import RunFolder
from runtime.search_state import Search
from runtime.selection import Selection
from search_extras import judging, measures
from utils import DeadEnd, say
from whole_networks import recipe
from whole_networks.accuracy import DUEL, TrainedAccuracy


def new_search(flags: Any, data: Data, device: torch.device, folder: RunFolder) -> Search:
    fitness = TrainedAccuracy(flags, data, device, folder.started)
    functions: dict[str, Fitness] = dict(measures.functions(flags, device))
    for function in functions.values():
        function.space = fitness.space  # so that it gets the cell out of a network's genes
    selection = NetworkSelection(fitness)
    run = Search(flags, fitness, data, folder, measures=functions, selection=selection)
    run.algorithm.waiting = fitness.waiting
    return run


class NetworkSelection(Selection):
    """The default network is the result, unless another beats it by more than the noise."""

    def __init__(self, fitness: TrainedAccuracy) -> None:
        self.fitness = fitness

    def result(self, run: Search) -> dict[str, Any]:
        def stored(member: Member) -> dict[str, Any]:
            return member.stored() | {"training": run.flags.for_result() | member.training}

        ranked = sorted(self.fitness.trained, key=lambda member: -member["fitness"])
        allowed = [x for x in ranked if not (x.ruled_out or self.fitness.is_flattered(x))]
        if not allowed:
            budget = "--max_queries" if run.flags.max_queries else "--finalists"
            raise DeadEnd(
                "every network of this search is ruled out, because your function returned -inf "
                f"for it. Resume with a higher {budget}, or start anew with a looser function"
            )
        winner, verdict = self._winner(run, allowed[0])
        if self.fitness.is_flattered(ranked[0]):
            verdict += (
                " The network without the random crop does not count: short trainings flatter it, "
                "so it needs a wider lead."
            )
        front = self._front_of(run, allowed) if len(run.objectives) > 1 else []
        if front and winner not in front:
            winner = _replacement_on_front(run, winner, front)
            verdict += " A network of the front is as accurate and costs less, so it wins instead."
        result = stored(winner) | ({"front": list(map(stored, front))} if front else {})
        finalists = [winner, *(member for member in ranked if member is not winner)]
        return result | {"finalists": list(map(stored, finalists)), "verdict": verdict}

    def _winner(self, run: Search, best: Member) -> tuple[Member, str]:
        """The best may have been lucky among so many, so it and the default may train again."""
        fitness, trials = self.fitness, self.fitness.trials
        if fitness.default.ruled_out:
            return best, "The winner had the highest validation accuracy of those not ruled out."
        # The duel trains copies, so that all networks keep figures that can be compared.
        pair = [fitness.default, best]
        copies = [replace(member, figures=member.figures.copy()) for member in pair]
        has_learned = not judging.failure_to_learn(best["fitness"], trials.val.labels)
        cost, rounds = fitness.duel_trainings(), []
        if has_learned and cost and fitness.has_time_for(cost, run.history):
            say("\ntraining the default and the best network again, for longer and with new seeds")
            rounds = [DUEL]
        judge = judging.Judge(trials, copies, defends_first=True)
        # Without the duel, the best's lead still has the luck by which it came first.
        standard_errors = 1 if rounds else 2
        winner, verdict = judge.winner(judge.hold(rounds, run.checkpoint), standard_errors)
        if has_learned and fitness.all_are_tied():
            images = len(trials.val)
            verdict = f"The {images:,} validation images cannot tell the networks apart. {verdict}"
        return pair[copies.index(winner)], verdict

    def _front_of(self, run: Search, members: list[Member]) -> list[Member]:
        """A network that only guesses is left out, however cheap it is."""
        best, *others = run.non_dominated(members)
        labels = self.fitness.trials.val.labels
        return [best, *(x for x in others if not judging.failure_to_learn(x["fitness"], labels))]

    def describe(self, run: Search, result: dict[str, Any]) -> None:
        winner, *others = map(Member.read, result["finalists"])
        say(f"\nValidation accuracy after a short training:\n  the winner: {_summary(winner)}")
        for member in [x for x in others if x["seeds"] == winner["seeds"]][:2]:
            say(f"  another: {_summary(member)}")
        say(f"{result['verdict']}\nAll the networks are in {run.folder.path / 'result.json'}.")
        front = list(map(Member.read, result.get("front", [])))
        if front and front[0].training:
            columns = dict.fromkeys(["val_top1", "params", "madds", *run.objectives])
            columns.pop("fitness", None)  # which is val_top1
            say(f"\nThe front:\n{table(front, list(columns), _in_words)}")
            member_n = utils.quoted(f"{run.folder.path}:N")
            say(f"To train its network number N, use --arch {member_n}.")


def _replacement_on_front(run: Search, member: Member, front: list[Member]) -> Member:
    """Return the most accurate network of the front that is as good as this in every objective."""
    is_as_good = (run.scores(front) >= run.scores([member])).all(1)
    return front[int(is_as_good.argmax())]


def _in_words(member: Member) -> str:
    return recipe.describe(member.cell, member.training)


def _summary(member: Member) -> str:
    params, madds = (utils.millions(member[name]) for name in ("params", "madds"))
    size = f"{params} parameters and {madds} multiply-adds"
    return f"{member['val_top1']:.1f} %, with {size}\n    {_in_words(member)}"
