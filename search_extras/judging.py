"""Choosing among trained candidates, in rounds of successive halving.

The validation images are few, so a lead counts only if it is larger than their noise.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from runtime.intervals import standard_error
from runtime.members import Member
from search_extras.trials import Trials


class Round(NamedTuple):
    length: float  # of its trainings, as a multiple of a candidate's usual number of steps
    seeds: Sequence[int]
    share: float  # of all candidates, which goes on to the next round


class Standing(NamedTuple):
    """Where the candidates stand after a round."""

    leaders: list[Member]  # those that would go on
    best: Member  # the one with the highest validation accuracy
    is_tied: bool  # whether the validation images cannot tell the leaders apart
    failure: str | None  # a message, if even the best has hardly learned


class Judge:
    """If `defends_first`, the first candidate is a default that only a clear lead replaces."""

    def __init__(self, trials: Trials, candidates: list[Member], defends_first: bool) -> None:
        self.trials, self.candidates = trials, candidates
        self.default = candidates[0] if defends_first else None

    def hold(self, rounds: Sequence[Round], save: Callable[[], None]) -> Standing:
        """Hold rounds until more of them cannot help. `save` is called after every training."""
        running, standings = self.candidates, []
        for number, this_round in enumerate(rounds):
            places = max(2, math.ceil(len(self.candidates) * this_round.share))
            is_short = this_round.length < 1
            if is_short and len(running) <= places:
                continue  # nobody would drop out
            self._train(running, this_round, save)
            standings.append(standing := self._standing(running, places))
            # The first round is too short to show a tie, and a short one to show a failure.
            if (standing.is_tied and number > 0) or (standing.failure and not is_short):
                break
            if not (standing.failure and number == 0):
                running = self._going_on(standing)
        return standings[-1] if standings else self._standing(running, len(running))

    def _train(self, members: list[Member], this_round: Round, save: Callable[[], None]) -> None:
        steps = {m: math.ceil(this_round.length * self.trials.usual_steps(m)) for m in members}
        self.trials.run(steps, this_round.seeds, save)

    def _standing(self, members: list[Member], places: int) -> Standing:
        # The validation loss tells candidates apart before their accuracy does.
        ranked = sorted(members, key=self.trials.total_loss)
        best = max(ranked, key=lambda member: member["val_top1"])
        worst_leader = min(member["val_top1"] for member in ranked[:places])
        failure = failure_to_learn(best["val_top1"], self.trials.val.labels)
        is_close = are_tied(best["val_top1"], worst_leader, len(self.trials.val))
        return Standing(ranked[:places], best, is_close and not failure, failure)

    def _going_on(self, standing: Standing) -> list[Member]:
        """The default stays to the end, however it does."""
        default = [self.default] if self.default else []
        return list(dict.fromkeys([*default, *standing.leaders]))

    def winner(self, standing: Standing, standard_errors: float = 1) -> tuple[Member, str]:
        """Return the winner, and a sentence that says why it won.

        To replace the default, the best must lead it by this many standard errors.
        """
        if standing.failure:
            return self.candidates[0], standing.failure
        default, rival = self.default, standing.best
        if not default:
            return rival, "The winner had the highest validation accuracy."
        name = "the default network" if default.training else "the cell with the best fitness"
        if (lead := rival["val_top1"] - default["val_top1"]) <= 0:
            return default, f"The winner is {name}, which no other beat in their last trainings."
        if lead > (margin := standard_errors * self._error_of_lead(rival, default)):
            return rival, f"The winner replaces {name}, which it beat by {lead:.1f} points."
        return default, (
            f"The winner is {name}. Another was {lead:.1f} points ahead of it, "
            f"but a lead of under {margin:.1f} points may be luck."
        )

    def _error_of_lead(self, rival: Member, default: Member) -> float:
        """Return the standard error that the validation images and the seeds cause together."""
        of_images = standard_error(rival["val_top1"], len(self.trials.val))
        of_seeds = [
            member.figures.get("val_deviation", of_images) / math.sqrt(member["seeds"])
            for member in (rival, default)
        ]
        return math.hypot(of_images, *of_seeds)


def are_tied(best: float, worst: float, images: int) -> bool:
    """Tell whether two accuracies are within two standard errors of each other."""
    return best - worst <= 2 * standard_error(worst, images)


def failure_to_learn(best: float, labels: Tensor) -> str | None:
    """Return a message if an accuracy is hardly above guessing: with ten classes, below 19 %."""
    chance = 100 * int(labels.bincount().max()) / len(labels)
    enough = chance + max(3 * standard_error(chance, len(labels)), (100 - chance) / 10)
    halfway = (chance + 100) / 2  # which is lower if one class has nearly all of the images
    if best >= min(enough, halfway):
        return None
    return (
        f"No finalist has learned much: the best has {best:.1f} %, and guessing gives "
        f"{chance:.1f} %. So this choice means little. Check the labels, or resume with a higher "
        "--finalist_steps."
    )
