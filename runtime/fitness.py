"""What a search needs from a fitness. The papers' fitness is `Supernet` in train_search.py."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

import utils
from runtime.members import Member
from runtime.run_folder import RunFolder


class Training(NamedTuple):
    """The mean loss and the duration of a generation's training."""

    loss: float | None = None
    seconds: float = 0.0


class Fitness:
    """Scores individuals. A subclass must define `score`; the other methods are optional."""

    backend: Any = None  # the back end of its network, if it has one
    saves_may_wait = False  # whether a long search may skip checkpoints, being quick to repeat

    def __init__(self, flags: Any, device: torch.device) -> None:
        self.flags, self.space, self.device = flags, flags.search_space, device
        self.scoring = utils.Progress("scoring", flags.generations)

    def prepare(self, run: Any) -> None:
        """Do whatever must come before the evolution of `run`, a Search."""

    def train(self, genes: np.ndarray, generation: int) -> Training:
        """Train on a generation's individuals, before they are scored."""
        return Training()

    def score(self, genes: np.ndarray) -> np.ndarray:
        """Return each individual's fitness. Higher is better."""
        raise NotImplementedError

    def members(self, genes: np.ndarray, figures: dict[str, np.ndarray]) -> list[Member]:
        """Return each individual as its cell, with its entry of every array in `figures`."""
        return [
            Member(str(self.space.derive(one)), {name: x[n].item() for name, x in figures.items()})
            for n, one in enumerate(genes)
        ]

    # A fitness may have a budget, such as a number of cells to score.

    def within_budget(self, offspring: np.ndarray) -> np.ndarray:
        """Replace the individuals that the budget cannot pay for."""
        return offspring

    def end_generation(self, scored: list[Member], population: list[Member]) -> None:
        """Take note of the members that a generation has scored, and of those that it keeps."""

    def is_idle(self) -> bool:
        """Tell whether the last generation spent none of the budget. It is then not recorded."""
        return False

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        """Tell whether the search must end before it has run all of its generations."""
        return False

    def budget_spent(self) -> str | None:
        """Say how much of the budget is spent, for a generation's line of output."""
        return None

    def shortfall(self) -> str | None:
        """Say why the search has ended before it spent its budget, if it has."""
        return None

    # Saving and resuming.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def running_in(self, folder: RunFolder) -> AbstractContextManager[None]:
        """Return a context that surrounds the whole search, once its folder is open."""
        return nullcontext()
