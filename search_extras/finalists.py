"""Successive halving among the finalists, until the validation images can tell no more."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import networks
import utils
from runtime.searches import Member
from search_extras import designs
from search_extras.trials import Trials
from utils import say


class Round(NamedTuple):
    steps: float  # as a share of a finalist's longest training
    seeds: Sequence[int]
    keep: float  # the share of all finalists that goes on


_ROUNDS = [Round(1 / 4, [0], 1 / 2), Round(1 / 2, [1], 1 / 4)]
_ROUNDS += [Round(1, [2, 3], 1 / 8), Round(1, [2, 3, 4, 5], 0)]
# The standard errors by which a finalist must beat the default. A shrunk network flatters light
# cells, whose early lead the full one's longer training takes back, so there they need more.
_MARGIN, _MARGIN_IF_FLATTERED = 1, 3


def decide(trials: Trials, save: Callable[[], None]) -> dict[str, Any]:
    """The winner's entries of result.json. `save` is called after every training."""
    running, images = trials.finalists, len(trials.val)
    chance = 100 * int(trials.val.labels.bincount().max()) / images
    enough = chance + max(3 * _error(chance, images), (100 - chance) / 10)
    enough = min(enough, (chance + 100) / 2)  # where one class has nearly all of the images
    for steps, seeds, keep in _ROUNDS:
        first_round, full_length = steps == _ROUNDS[0].steps, steps == 1
        places = max(2, math.ceil(len(trials.finalists) * keep))
        if not full_length and len(running) <= places:
            continue
        trials.run(running, steps, seeds, save)
        # By the summed validation loss so far, which tells cells apart before accuracy does.
        rivals = sorted(filter(trials.may_win, running), key=trials.summed_loss)
        best = max(rivals, key=lambda member: member["val_top1"])
        learned, worst = best["val_top1"] >= enough, min(m["val_top1"] for m in rivals[:places])
        tied = learned and best["val_top1"] - worst <= 2 * _error(worst, images)
        if (tied and not first_round) or (not learned and full_length):
            break
        if learned or not first_round:
            running = list(dict.fromkeys([*trials.kept, *rivals[:places]]))
    winner, verdict = _winner(best, trials)
    if not learned:
        winner = trials.finalists[0]
        verdict = (
            f"No finalist has learned much: the best has {best['val_top1']:.1f} %, and guessing "
            f"gives {chance:.1f} %. So this choice means little. Check the labels, or resume with "
            "a higher --finalist_steps."
        )
    elif tied and len(rivals) > 1:
        verdict = (
            f"The {images:,} validation images cannot tell the best finalists apart. {verdict}"
        )
    ranked = sorted(
        trials.finalists, key=lambda m: (m is not winner, -trials.rank(m), -m["val_top1"])
    )
    return winner.stored() | {"finalists": [m.stored() for m in ranked], "verdict": verdict}


def _error(top1: float, images: int) -> float:
    """The standard error of an accuracy. Two more hits and misses keep it above 0 at the ends."""
    share = (top1 / 100 * images + 2) / (images + 4)
    return 100 * math.sqrt(share * (1 - share) / images)


def _winner(best: Member, trials: Trials) -> tuple[Member, str]:
    if not trials.kept or best is trials.kept[0]:
        among = "" if all(map(trials.may_win, trials.finalists)) else " of those within the limits"
        return best, f"The winner had the highest validation accuracy{among}."
    default, sampling = trials.kept[0], _error(best["val_top1"], len(trials.val))
    of_seeds = [
        m.figures.get("val_deviation", sampling) / m["seeds"] ** 0.5 for m in (best, default)
    ]
    flattered = trials.shrunk and best["params"] < 0.9 * default["params"]
    margin = (_MARGIN_IF_FLATTERED if flattered else _MARGIN) * math.hypot(sampling, *of_seeds)
    lead = best["val_top1"] - default["val_top1"]
    name = "the default network" if default.training else "the cell with the best fitness"
    if lead > margin:
        return best, f"The winner replaces {name}, which it beat by {lead:.1f} points."
    return default, (
        f"The winner is {name}. Another was {lead:.1f} points ahead of it, "
        f"but a lead of under {margin:.1f} points may be luck."
    )


def _network(member: Member) -> str:
    """Its validation accuracy, its size and what it is."""
    params, madds = (utils.millions(member[name]) for name in ("params", "madds"))
    what = networks.describe(member.cell, member.training)
    return f"{member['val_top1']:.1f} %, with {params} parameters and {madds} MACs\n    {what}"


def report(result: dict[str, Any], folder: Path) -> None:
    winner, *others = map(Member.read, result["finalists"])
    say("\nValidation accuracy after a short training:")
    say(f"  the winner: {_network(winner)}")
    for plain in filter(designs.is_plain_cnn, others):
        say(f"  a plain CNN: {_network(plain)}")
    longest = [m for m in others if m["seeds"] == winner["seeds"] and not designs.is_plain_cnn(m)]
    for member in longest[:2]:
        say(f"  a runner-up: {_network(member)}")
    say(f"{result['verdict']}\nAll the finalists are in {folder / 'result.json'}.")
