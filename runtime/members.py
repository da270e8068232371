"""The members of a search's population, and the table in which they are printed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import genotypes
import utils

COSTS = ("params", "madds", "latency")  # the objectives that are minimised


@dataclass(eq=False)
class Member:
    """A cell, and what has been measured of it."""

    genotype: str
    figures: dict[str, float]  # its fitness, and perhaps its novelty, sizes or trained accuracy
    training: dict[str, Any] = field(default_factory=dict)  # its own flags for train_final.py

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        """Read a member from history.jsonl or result.json, which have null for -inf."""
        figures = {k: x for k, x in stored.items() if k not in ("genotype", "training")}
        figures = {k: -math.inf if x is None else x for k, x in figures.items()}
        return cls(stored["genotype"], figures, stored.get("training", {}))

    def stored(self) -> dict[str, Any]:
        training = {"training": self.training} if self.training else {}
        return {"genotype": self.genotype, **self.figures, **training}

    @cached_property
    def cell(self) -> genotypes.Cell:
        return genotypes.parse(self.genotype, any_operation=True)

    @property
    def ruled_out(self) -> bool:
        """Whether a user's function has excluded this cell, by returning -inf."""
        return -math.inf in self.figures.values()

    def __getitem__(self, name: str) -> float:
        return self.figures[name]


def living(members: list[Member]) -> list[Member]:
    """Return the members that are not ruled out, and whose input has a path to their output."""
    return [m for m in members if not (m.ruled_out or genotypes.is_dead(m.cell))]


def distinct(members: list[Member]) -> list[Member]:
    """Return one member for each cell, fittest first."""
    by_connections: dict[frozenset[Any], Member] = {}
    for member in sorted(members, key=lambda member: -member["fitness"]):
        by_connections.setdefault(frozenset(genotypes.connections(member.cell)), member)
    return list(by_connections.values())


def table(
    members: list[Member],
    columns: list[str] | None = None,
    describe: Callable[[Member], str] = lambda member: member.genotype,
) -> str:
    """Format numbered rows. Each has a member's figures, or these `columns`, and then its text."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return utils.millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    columns = columns or list(dict.fromkeys(name for m in members for name in m.figures))
    rows = [["", *columns]]
    for number, member in enumerate(members, 1):
        rows.append([str(number), *(entry(name, member.figures.get(name)) for name in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    texts = ["architecture", *map(describe, members)]
    lines = ([*map(str.rjust, row, widths), text] for row, text in zip(rows, texts, strict=True))
    return "\n".join(map("  ".join, lines))
