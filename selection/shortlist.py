"""Which of the cells that a search has met are worth training."""

import collections
import math
from collections.abc import Hashable

import numpy as np

import genotypes
import novelty
from genotypes import Cell, Genotype201
from runtime.members import Member


def _items(member: Member) -> frozenset[Hashable]:
    return frozenset(genotypes.connections(member.cell))


def function(cell: Cell) -> Hashable:
    """The same for cells that compute the same: dead ends, skips and the nodes' order drop out."""
    edges, outputs, layers = genotypes.connections(cell), [], set()
    for kind in dict.fromkeys(edge[0] for edge in edges):
        inputs = 1 if isinstance(cell, Genotype201) else 2
        # For each state, the terms of its sum, and the edges with weights that they go through.
        terms = collections.defaultdict(list, {n: [str(n)] for n in range(inputs)})
        through: dict[int, set[Hashable]] = collections.defaultdict(set)
        for n, (_, source, target, op) in enumerate(edge for edge in edges if edge[0] == kind):
            if op != "none" and terms[source]:
                plain = op == "skip_connect" and not (kind == "reduce" and source < 2)
                terms[target] += terms[source] if plain else [f"{op}({sorted(terms[source])})"]
                through[target] |= through[source] | (
                    set() if plain or "pool" in op else {(kind, n)}
                )
        last = getattr(cell, f"{kind}_concat", [3])
        outputs.append(sorted(sorted(terms[state]) for state in last))
        layers |= set().union(*(through[state] for state in last))
    return str(outputs), len(layers)  # two equal terms may be one layer used twice, or two layers


def living(members: list[Member]) -> list[Member]:
    return [m for m in members if not (m.ruled_out or genotypes.is_dead(m.cell))]


def distinct(members: list[Member]) -> list[Member]:
    """One member for each cell, fittest first."""
    found: dict[frozenset[Hashable], Member] = {}
    for member in sorted(members, key=lambda member: -member["fitness"]):
        found.setdefault(_items(member), member)
    return list(found.values())


def choose(front: list[Member], met: list[Member], count: int) -> list[Member]:
    """The fittest of the front, the rest of it, and then others that the search has met.

    Each place goes to the cell most unlike those chosen. The first places are open only to the
    fittest, and the last to all.
    """
    chosen, seen = [front[0]], {function(front[0].cell)}
    for members in front[1:], distinct(living(met)):
        pool = []
        for member in members:
            pool += [] if function(member.cell) in seen else [member]
            seen.add(function(member.cell))
        items = {member: _items(member) for member in (*chosen, *pool)}
        places = min(count - len(chosen), len(pool))
        for place in range(1, places + 1):
            eligible = pool[: math.ceil(len(pool) * place / places)]
            apart = [
                min(novelty.dissimilarity(items[a], items[b]) for b in chosen) for a in eligible
            ]
            chosen.append(pool.pop(int(np.argmax(apart))))
    return chosen
