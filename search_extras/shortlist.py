"""Which of the cells that a search has scored become its finalists."""

import collections
import math
from collections.abc import Hashable

import numpy as np

import genotypes
import novelty
from genotypes import Cell, Genotype201
from runtime.members import Member, distinct, living


def _items(member: Member) -> frozenset[Hashable]:
    return frozenset(genotypes.connections(member.cell))


def function_key(cell: Cell) -> Hashable:
    """Return a key that is equal for cells that compute the same function.

    Edges that lead nowhere, skip connections and the order of the nodes make no difference to it.
    """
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


def choose(front: list[Member], scored: list[Member], count: int) -> list[Member]:
    """Choose the fittest of the front, then the rest of the front, then other scored cells.

    Each place goes to the cell that is most unlike those chosen so far. Only the fittest cells
    compete for the first places, and all of them for the last.
    """
    chosen, seen = [front[0]], {function_key(front[0].cell)}
    for members in front[1:], distinct(living(scored)):
        pool = []
        for member in members:
            if function_key(member.cell) not in seen:
                pool.append(member)
                seen.add(function_key(member.cell))
        items = {member: _items(member) for member in (*chosen, *pool)}
        places = min(count - len(chosen), len(pool))
        for place in range(1, places + 1):
            eligible = pool[: math.ceil(len(pool) * place / places)]
            apart = [
                min(novelty.dissimilarity(items[a], items[b]) for b in chosen) for a in eligible
            ]
            chosen.append(pool.pop(int(np.argmax(apart))))
    return chosen
