"""Tests of genotypes.py. See also ../test_core.py."""

import itertools

import numpy as np
import pytest
import torch

import genotypes
import model
from genotypes import EvNAS_A

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_exactly_341_cells_are_dead():
    cells = list(map(genotypes.Genotype201, itertools.product(genotypes.PRIMITIVES_201, repeat=6)))
    dead = [cell for cell in cells if genotypes.is_dead(cell)]
    assert len(dead) == 341 and not any(map(genotypes.is_dead, genotypes.PUBLISHED.values()))
    rng, x = np.random.default_rng(0), torch.randn(2, 3, 8, 8)
    sparse = [cell for cell in cells if cell.ops.count("none") >= 3]
    for n in rng.permutation(len(sparse))[:60]:  # a dead network gives all images the same logits
        logits = model.Network201(4, 2, 1, sparse[n])(x)[0]
        assert torch.allclose(*logits, atol=1e-6) == (sparse[n] in dead)


def test_the_nested_form():
    nested = genotypes.nested(EvNAS_A)
    assert (
        nested.normal[1] == [("sep_conv_5x5", 2), ("sep_conv_3x3", 1)] and len(nested.reduce) == 4
    )
    assert genotypes.parse(str(nested)) == EvNAS_A
