"""Tests of runtime/spaces.py."""

from pathlib import Path

import numpy as np
import pytest

import genotypes
import model
import operations
import train_final
import utils
import visualize
from genotypes import EvNAS_A
from search_extras.sizes import Sizes
from support import (
    DARTS_SEARCH,
    SEARCH,
    TRAIN,
    cell_of,
    final_network,
    populations,
    refusal,
    start,
    wait_for,
    words,
)
from train_search import SearchFlags, main, search

pytestmark = pytest.mark.usefixtures("_unchecked")
THREE = ["sep_conv_3x3", "max_pool_3x3", "conv_7x1_1x7"]


@pytest.mark.pictures
def test_three_nodes_of_three_operations_killed_resumed_extended_trained_and_drawn():
    own = DARTS_SEARCH | {"nodes": 3, "generations": 4, "save": "run"}
    process = start("train_search.py", *words(own), "--primitives", *THREE)
    wait_for("run/checkpoint.pt", process)
    process.kill()
    process.communicate()
    assert not Path("run/result.json").exists()
    main(["--resume", "run"])
    search(**own | {"save": "whole"}, primitives=THREE)
    assert populations("run") == populations("whole")
    main(["--resume", "run", "--generations", "5"])
    assert len(populations("run")) == 5 and populations("run")[:4] == populations("whole")
    assert utils.read_json(Path("run/config.json"))["generations"] == 5
    cell = cell_of("run")
    assert len(cell.normal) == 6 and {op for op, _ in cell.normal + cell.reduce} <= set(THREE)
    assert train_final.train(**TRAIN, arch="run")["genotype"] == str(cell)
    visualize.main(["run", "cell.svg"])
    assert cell.normal[0][0] in Path("cell.svg").read_text()
    assert "has 5 already" in refusal(main, "--resume", "run", "--generations", 4)


def test_a_missing_operation_is_named_and_no_search_narrows_what_can_be_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(operations.OPS, "mine", operations.OPS["nor_conv_1x1"])
        search(**SEARCH, primitives=["mine", "skip_connect"], save="run")
    assert "the operation 'mine' is not in operations.OPS" in refusal(main, "--resume", "run")
    monkeypatch.setattr(genotypes, "PRIMITIVES", ["none", "skip_connect"])
    assert genotypes.parse(str(EvNAS_A)) == EvNAS_A


@pytest.mark.parametrize("seed", range(10))
def test_cells_genes_and_sizes_in_any_space(seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(operations.OPS))[: rng.integers(2, 5)].tolist()
    given = {"space": "darts" if seed < 8 else "nb201", "nodes": 2 + seed % 5, "primitives": names}
    given |= {"final_channels": 2, "final_layers": 3, "final_num_cells": 1}
    space = SearchFlags.resolve(given).search_space
    sizes = Sizes(space, 3, (1, 8, 8))
    for genes in rng.random((3, *space.gene_shape)):
        cell = space.derive(genes)
        assert space.derive(space.encode(cell)) == cell == genotypes.parse(str(cell))
        assert set(genotypes.connections(space.derive(space.decode(genes, 1)))) == set(
            genotypes.connections(cell)
        )
        assert sizes(genes).tolist() == [
            *model.sizes(final_network(space, cell, 3, 1), (1, 8, 8)).values()
        ]
