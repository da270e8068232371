"""Makes a search's fitness out of its supernet, as the flags of flags.py ask."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from genotypes import Cell
from runtime import devices
from runtime.fitness import Fitness
from runtime.search_state import Search
from search_extras.fitnesses import CellFitness
from search_extras.queries import Queries
from utils import DeadEnd
from weight_sharing import baselines, scoring, trained
from weight_sharing.pretraining import Pretraining
from weight_sharing.scoring import FrozenSupernet


def of_supernet(flags: Any, supernet: Any) -> Fitness:
    """`supernet` is a new `train_search.Supernet`, or a frozen one that several searches share."""
    if isinstance(supernet, FrozenSupernet):
        return Queries(FrozenFitness(flags, supernet))
    if flags.score == "loss":
        scoring.score_by_loss(supernet)
    if flags.supernet:
        trained.load_into(supernet)
    if flags.learns_alpha:
        return baselines.BASELINES[flags.algo](supernet)
    if flags.scores_are_fixed:
        return Queries(FrozenFitness(flags, FrozenSupernet(supernet)))
    return supernet


class FrozenFitness(CellFitness):
    """The scores of a supernet that --supernet names, or that the search trains first."""

    def __init__(self, flags: Any, frozen: FrozenSupernet) -> None:
        super().__init__(flags, frozen.supernet.device)
        self.frozen, self.backend = frozen, frozen.supernet.backend
        self.pretraining = None if flags.supernet else Pretraining(frozen.supernet)
        self.scoring.estimates_time = False  # later generations have far fewer new cells

    def prepare(self, run: Search) -> None:
        if self.pretraining:
            self.pretraining.run(run)

    def measure_all(self, cells: Sequence[Cell]) -> np.ndarray:
        self.frozen.supernet.scoring = self.scoring
        return self.frozen.scores(cells)

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        """--minutes end the evolution, once it has had a generation."""
        if not (self.flags.minutes and history[-1]["population"]):
            return False
        seconds = sum(line["train_seconds"] + line["fitness_seconds"] for line in history)
        return devices.gather(seconds)[0] >= 60 * self.flags.minutes

    @cached_property
    def fingerprint(self) -> int:
        return trained.fingerprint(self.flags.supernet)

    def state_dict(self) -> dict[str, Any]:
        if self.pretraining:
            return self.pretraining.state_dict() | super().state_dict()
        return {"supernet": self.fingerprint} | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.pretraining:
            self.pretraining.load_state_dict(state)
        elif state["supernet"] != self.fingerprint:
            raise DeadEnd(f"the weights of {self.flags.supernet} have changed: start a new run")
        super().load_state_dict(state)
