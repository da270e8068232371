"""Which of the cells that a search has met are worth training."""

import collections
import math
from collections.abc import Hashable

import numpy as np

import genotypes
import novelty
from genotypes import Cell, Genotype201
from runtime.searches import Member, distinct, living


def _items(member: Member) -> frozenset[Hashable]:
    return frozenset(genotypes.connections(member.cell))


def function(cell: Cell) -> Hashable:
    """The same for cells that compute the same: dead ends, skips and the nodes' order drop out."""
    sums, layers = [], 0
    for kind, states in genotypes.outputs(cell).items():
        inputs = 1 if isinstance(cell, Genotype201) else 2
        terms = collections.defaultdict(list, {n: [str(n)] for n in range(inputs)})  # of a state
        for its_kind, source, target, op in genotypes.live_connections(cell):
            if its_kind != kind:
                continue
            if op == "skip_connect" and not (kind == "reduce" and source < 2):
                terms[target] += terms[source]
            else:
                terms[target].append(f"{op}({sorted(terms[source])})")
                if "pool" not in op:
                    layers += 1
        sums.append(sorted(sorted(terms[state]) for state in states))
    return str(sums), layers  # two equal terms may be one layer used twice, or two layers


def choose(front: list[Member], met: list[Member], count: int) -> list[Member]:
    """The fittest of the front, the rest of it, and then others that the search has met.

    Each place goes to the cell most unlike those chosen. The first places are open only to the
    fittest, and the last to all.
    """
    chosen, seen = [front[0]], {function(front[0].cell)}
    for members in front[1:], distinct(living(met)):
        pool = []
        for member in members:
            if function(member.cell) not in seen:
                pool.append(member)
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
