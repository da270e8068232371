"""A member of a population: a cell, and what has been measured of it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import genotypes


@dataclass(eq=False)
class Member:
    genotype: str
    figures: dict[str, float]  # the fitness, and perhaps novelty, sizes or a finalist's accuracy
    training: dict[str, Any] = field(default_factory=dict)  # a finalist's flags for train_final.py

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        figures = {k: x for k, x in stored.items() if k not in ("genotype", "training")}
        return cls(stored["genotype"], figures, stored.get("training", {}))

    def stored(self) -> dict[str, Any]:
        """As a run's files hold it."""
        training = {"training": self.training} if self.training else {}
        return {"genotype": self.genotype, **self.figures, **training}

    @cached_property
    def cell(self) -> genotypes.Cell:
        return genotypes.parse(self.genotype, any_operation=True)

    @property
    def ruled_out(self) -> bool:
        """A user's function does that by returning -inf."""
        return -math.inf in self.figures.values()

    def __getitem__(self, name: str) -> float:
        return self.figures[name]
