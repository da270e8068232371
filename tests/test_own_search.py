"""A researcher's own space, fitness, objectives and first cells."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import genotypes
import model
import novelty
import operations
import train_final
import utils
import visualize
from genotypes import EvNAS_A
from search_extras import fitnesses
from search_extras.sizes import Sizes
from support import (
    CELL_201,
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


def dilated(cell):
    return sum(op == "dil_conv_3x3" for op, _ in cell.normal)


def poolings(cell):
    return cell.ops.count("avg_pool_3x3")


@pytest.mark.pictures
def test_three_nodes_of_three_operations_killed_resumed_extended_trained_and_drawn():
    own = {"space": "darts", "layers": 3, "nodes": 3, "generations": 4, "save": "run"}
    process = start("train_search.py", *words(SEARCH | own), "--primitives", *THREE)
    wait_for("run/checkpoint.pt", process)
    process.kill()
    process.communicate()
    assert not Path("run/result.json").exists()
    main(["--resume", "run"])
    search(**SEARCH | own | {"save": "whole"}, primitives=THREE)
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
        assert space.derive(fitnesses.encode(space, cell)) == cell == genotypes.parse(str(cell))
        assert set(genotypes.connections(space.derive(space.decode(genes, 1)))) == set(
            genotypes.connections(cell)
        )
        assert sizes(genes).tolist() == [
            *model.sizes(final_network(space, cell, 3, 1), (1, 8, 8)).values()
        ]


def test_the_nested_form():
    nested = genotypes.nested(EvNAS_A)
    assert (
        nested.normal[1] == [("sep_conv_5x5", 2), ("sep_conv_3x3", 1)] and len(nested.reduce) == 4
    )
    assert genotypes.parse(str(nested)) == EvNAS_A


def test_a_function_is_searched_to_its_optimum_without_any_data(monkeypatch):
    monkeypatch.delattr("runtime.datasets.open_named")
    found = search(
        fitness=dilated, generations=40, pop_size=40, max_params=9, final_channels=2, final_layers=3
    )
    assert found["fitness"] == 8 == dilated(genotypes.parse(found["genotype"]))
    assert len(populations(found["folder"])) == 40


@pytest.mark.pictures
def test_a_front_trades_accuracy_for_a_function(capsys):
    settings = SEARCH | {"preset": "fast", "pop_size": 12, "generations": 5, "save": "run"}
    front = search(**settings, objectives=["accuracy", poolings])["front"]
    counts = [member["poolings"] for member in front]
    assert len(set(counts)) > 2 and counts == sorted(counts)  # as the fitness falls
    rows = capsys.readouterr().out.partition("the front:\n")[2].splitlines()[1:]
    for n, member in enumerate(front, 1):
        assert member["poolings"] == poolings(cell := cell_of(f"run:{n}"))
        assert rows[n - 1].split()[0] == str(n) and rows[n - 1].endswith(str(cell))
    assert "The front is the result" in rows[len(front)] and Path("run/front.png").exists()
    visualize.draw_front(front, front, "front.svg")
    assert (
        "<!-- 1 -->" in Path("front.svg").read_text() or "<!-- 1, " in Path("front.svg").read_text()
    )


@pytest.mark.parametrize("role", ["fitness", "objectives"])
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: float("nan")], ids=["raises", "nan"])
def test_a_failing_function_names_the_cell_and_the_run_resumes(role, fault):
    def run(failing_call, **settings):
        calls = itertools.count()

        def noisy(cell):
            last[:] = [str(cell)]
            return (
                fault() if next(calls) == failing_call else poolings(cell) + torch.rand(()).item()
            )

        own = {role: noisy if role == "fitness" else ["accuracy", noisy]}
        return search(**own, **settings)

    last, settings = [], SEARCH | {"generations": 6, "mutate_rate": 0.8}
    with pytest.raises(ValueError, match=r"ZeroDivisionError|returned nan") as error:
        run(5, **settings, save="cut")
    assert last[0] in str(error.value) and 1 <= len(populations("cut")) < 6
    assert "resume='cut'" in error.value.__notes__[0]
    assert "noisy(): pass it again" in refusal(main, "--resume", "cut")
    run(None, resume="cut")
    run(None, **settings, save="whole")
    assert populations("cut") == populations("whole")


def test_saves_that_wait_lose_nothing(monkeypatch):
    def failing(cell):
        return 1 / (calls.pop() and 1) * dilated(cell)

    calls, written = [0] + [1] * 1500, []
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: (written.append(1), save(state, file)))
    monkeypatch.setattr("time.monotonic", lambda: 1.0)  # so that no wait ever ends
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        search(fitness=failing, algo="random", pop_size=100, generations=20, save="run")
    assert len(populations("run")) == 15 and len(written) == 11


def test_start_from():
    search(fitness=dilated, start_from=["evnas-a", genotypes.DARTS_V2], generations=1, save="run")
    first = [member["genotype"] for member in populations("run")[0]]
    assert first[:2] == [str(EvNAS_A), str(genotypes.DARTS_V2)] and len(set(first)) == 50
    for flags, cause in (
        (["NASNet"], "sep_conv_7x7 is not among the searched"),
        (["EvNAS_A", "--nodes", 3], "another number of --nodes"),
        ([CELL_201], "does not contain"),
        (["EvNAS_A", "--max_params", 2, "--preset", "demo"], "over the size limit"),
    ):
        assert cause in refusal(main, "--start_from", *flags)


def test_a_survivor_is_not_its_own_neighbour(monkeypatch):
    a, b, c = {1, 2}, {2, 3}, {4, 5}
    assert novelty.novelty([a, b], [a, c], k=1).tolist() == pytest.approx([0, 2 / 3])
    assert novelty.novelty([a, b], [a, c], 1, survivors=1).tolist() == pytest.approx([2 / 3, 2 / 3])
    assert novelty.novelty([a, a], [a, c], 9, survivors=1).tolist() == pytest.approx([1 / 2, 1 / 3])
    settings = {"fitness": dilated, "algo": "nevonas", "knn": 1, "generations": 2, "pop_size": 4}
    first, second = populations(search(**settings, mutate_rate=1)["folder"])
    survivors = [m for m in second if m["genotype"] in {old["genotype"] for old in first}]
    assert survivors and all(member["novelty"] > 0 for member in survivors)


def test_numpy_numbers_are_settings():
    numbers = {"seed": np.int64(1), "mutate_rate": np.float32(0.5), "no_flip": np.True_}
    search(**SEARCH | numbers, preset="fast", decode="none", bn="batch", save="run")
    assert utils.read_json(Path("run/config.json"))["seed"] == 1
