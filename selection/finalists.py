"""Which cells become finalists, and how successive halving picks one of them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import genotypes
import novelty
from runtime import say
from runtime.members import Member
from selection.trials import Trials


class Round(NamedTuple):
    steps: float  # as a share of a full-length training
    seeds: Sequence[int]
    keep: float  # the share of all finalists that goes on; 0 in the last round


_ROUNDS = [Round(1 / 4, [0], 1 / 2), Round(1 / 2, [1], 1 / 4)]
_ROUNDS += [Round(1, [2], 1 / 8), Round(1, [2, 3, 4], 0)]
# Where seeds differ by more than the validation images can tell, the finals go on to these.
_NOISY_ROUNDS = [*_ROUNDS[:2], Round(1, [2, 3, 4], 1 / 8), Round(1, range(2, 8), 0)]
# The standard errors by which a finalist must beat the fast pick. A shrunk network flatters light
# cells, whose early lead the full one's longer training takes back, so there they need more.
_MARGIN, _MARGIN_IF_FLATTERED = 1, 3


def _items(member: Member) -> frozenset[Hashable]:
    return frozenset(genotypes.connections(member.cell))


def living(members: list[Member]) -> list[Member]:
    return [member for member in members if not genotypes.is_dead(member.cell)]


def distinct(members: list[Member]) -> list[Member]:
    """One member for each cell, fittest first."""
    found: dict[frozenset[Hashable], Member] = {}
    for member in sorted(members, key=lambda member: -member["fitness"]):
        found.setdefault(_items(member), member)
    return list(found.values())


def shortlist(front: list[Member], met: list[Member], count: int) -> list[Member]:
    """The fittest of the front, the rest of it, and then others that the search has met.

    Each place goes to the cell most unlike those chosen. The first places are open only to the
    fittest, and the last to all.
    """
    chosen = {_items(front[0]): front[0]}
    for members in front, distinct(living(met)):
        pool = {items: member for member in members if (items := _items(member)) not in chosen}
        places = min(count - len(chosen), len(pool))
        for place in range(1, places + 1):
            eligible = list(pool)[: math.ceil(len(pool) * place / places)]
            items = max(eligible, key=lambda a: min(novelty.dissimilarity(a, b) for b in chosen))
            chosen[items] = pool.pop(items)
    return list(chosen.values())


def decide(trials: Trials, save: Callable[[], None]) -> dict[str, Any]:
    """The winner's entries of result.json. `save` is called after every training."""
    fast = trials.finalists[0] if trials.flags.preset == "own" else None  # it stays to the end
    running = _hold(_ROUNDS, trials, fast, save)
    if _seed_error(running) > _sampling_error(max(m["val_top1"] for m in running), trials):
        say("the seeds disagree, so the last two rounds get more of them")
        running = _hold(_NOISY_ROUNDS, trials, fast, save)
    winner, verdict = _winner(running, trials, fast)
    ranked = sorted(trials.finalists, key=lambda m: (-m["steps"], -m["seeds"], -m["val_top1"]))
    ranked.sort(key=lambda member: member is not winner)
    return winner.stored() | {"finalists": [m.stored() for m in ranked], "verdict": verdict}


def _hold(rounds: list[Round], trials: Trials, fast: Member | None, save: Any) -> list[Member]:
    """Returns those who are in the last round."""
    running, trials.losses = trials.finalists, {member: {} for member in trials.finalists}
    chance = 100 * int(trials.val.labels.bincount().max()) / len(trials.val)
    above_chance = chance + 3 * _sampling_error(chance, trials)
    for steps, seeds, keep in rounds:
        places = max(2, math.ceil(len(trials.finalists) * keep))
        if keep and len(running) <= places:
            continue
        trials.run(running, math.ceil(steps * trials.steps), seeds, save)
        learning = max(m["val_top1"] for m in running) >= above_chance
        if keep and (learning or steps >= 1 / 2):
            # By the summed validation loss so far, which tells cells apart before accuracy does.
            order = {m: (m is not fast, sum(trials.losses[m].values())) for m in running}
            running = sorted(running, key=order.__getitem__)[:places]
    return running


def _seed_error(running: list[Member]) -> float:
    """Of a finalist's mean, from all their deviations."""
    return math.sqrt(np.mean([m["val_deviation"] ** 2 / m["seeds"] for m in running]))


def _sampling_error(top1: float, trials: Trials) -> float:
    return math.sqrt(top1 * (100 - top1) / len(trials.val))


def _winner(running: list[Member], trials: Trials, fast: Member | None) -> tuple[Member, str]:
    best = max(running, key=lambda member: member["val_top1"])
    if not fast:
        return best, "The first did best on the validation images."
    if best is fast:
        return fast, "The fast pick stays: it did best on the validation images."
    flattered = trials.shrunk and best["params"] < 0.9 * fast["params"]
    errors = math.sqrt(2) * _seed_error(running), _sampling_error(best["val_top1"], trials)
    margin = (_MARGIN_IF_FLATTERED if flattered else _MARGIN) * math.hypot(*errors)
    lead = best["val_top1"] - fast["val_top1"]
    figures = f"it is {lead:.1f} points behind the best, and the margin is {margin:.1f}"
    if lead > margin:
        return best, f"The fast pick is replaced: {figures}."
    return fast, f"The fast pick stays: {figures}."
