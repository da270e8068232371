"""A member of a population: a cell, and what has been measured of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import genotypes


@dataclass(eq=False)
class Member:
    genotype: str
    figures: dict[str, float]  # the fitness, and perhaps novelty, sizes or a finalist's accuracy

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["genotype"], {k: x for k, x in stored.items() if k != "genotype"})

    def stored(self) -> dict[str, Any]:
        """As a run's files hold it."""
        return {"genotype": self.genotype, **self.figures}

    @cached_property
    def cell(self) -> genotypes.Cell:
        return genotypes.parse(self.genotype, any_operation=True)

    def __getitem__(self, name: str) -> float:
        return self.figures[name]
