"""Tests of search_extras/sizes.py."""

from pathlib import Path

import numpy as np
import pytest

import genotypes
import model
import utils
from runtime.spaces import DARTS, NB201, SPACES
from search_extras.sizes import Sizes
from support import (
    SEARCH,
    final_network,
    populations,
)
from train_search import search


@pytest.mark.parametrize("space", [DARTS, NB201], ids=lambda space: space.name)
def test_sizes_add_up_and_shrinking_meets_any_possible_limit(space):
    rng, sizes = np.random.default_rng(0), Sizes(space, 7, (1, 9, 12))
    for genes in rng.random((4, *space.gene_shape)):
        built = model.sizes(final_network(space, space.derive(genes), 7, 1), (1, 9, 12))
        assert sizes(genes).tolist() == list(built.values())
    least = sizes.smallest()
    for genes in rng.random((40, *space.gene_shape)).round(1):  # rounded, so with ties
        assert (sizes(genes) >= least).all()
        limits = least + rng.choice([0, 0.3, 0.8, 1], 2) * (sizes(genes) - least)
        shrunk = sizes.shrink(genes, limits, rng)
        assert (sizes(shrunk) <= limits).all() and 0 <= shrunk.min() <= shrunk.max() <= 1
        assert (shrunk == genes).all() == (sizes(genes) <= limits).all()


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("fitness", ["supernet", "proxy"])
def test_size_limits_hold_for_everyone(fitness):
    settings = {"max_params": 0.4, "max_madds": 10, "fitness": fitness, "pop_size": 6}
    search(**SEARCH | settings | {"algo": "nevonas", "objectives": "accuracy params"}, save="run")
    for member in sum(populations("run"), []):  # noqa: RUF017
        net = final_network(SPACES["nb201"], genotypes.parse(member["genotype"]), 10, 3)
        assert model.count_params(net) == member["params"] <= 400_000
        assert model.count_madds(net, (3, 16, 16)) == member["madds"] <= 10_000_000
    front = utils.read_json(Path("run/result.json"))["front"]
    assert [m["params"] for m in front] == sorted((m["params"] for m in front), reverse=True)
