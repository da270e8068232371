"""Tests of search_extras/shortlist.py."""

import collections
import itertools

import numpy as np
import pytest

import genotypes
from runtime.members import Member, living
from search_extras import shortlist

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_cells_have_one_key_exactly_if_they_compute_one_function():
    def outputs(cell):
        """For every way to hand out two different layers of each kind, up to rounding."""
        edges, found = [edge[1:] for edge in genotypes.live_connections(cell)], set()
        for order in itertools.permutations(
            [n for n, edge in enumerate(edges) if "conv" in edge[2]]
        ):
            nodes = collections.defaultdict(float, {0: 0.3})
            for n, (source, target, op) in enumerate(edges):
                phase = 1 + order.index(n) if n in order else 0
                y = nodes[source]
                nodes[target] += (
                    y if op == "skip_connect" else np.sin(2 * y + phase + len(op) + ("3" in op))
                )
            found.add(round(nodes[3], 9))
        return frozenset(found)

    names = ["none", "skip_connect", "nor_conv_3x3"]
    cells = living(
        [Member(str(genotypes.Genotype201(ops)), {}) for ops in itertools.product(names, repeat=6)]
    )
    pairs = {(shortlist.function_key(member.cell), outputs(member.cell)) for member in cells}
    assert (
        len(pairs) == len({key for key, _ in pairs}) == len({x for _, x in pairs}) < len(cells) / 3
    )
    swapped = genotypes.EvNAS_A._replace(
        normal=genotypes.EvNAS_A.normal[1::-1] + genotypes.EvNAS_A.normal[2:]
    )
    assert (
        shortlist.function_key(swapped)
        == shortlist.function_key(genotypes.EvNAS_A)
        != shortlist.function_key(genotypes.EvNAS_B)
    )
