"""Tests of search_extras/cell_search.py, and the parts that it puts together."""

import contextlib
import json
import math
from pathlib import Path

import pytest
import torch

import genotypes
from genotypes import EvNAS_A
from support import (
    CELL_201,
    SEARCH,
    dilated,
    noise,
    populations,
    refusal,
    write_table_of_cells,
)
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")


@pytest.mark.parametrize("algo", ["random", "nevonas"])
def test_the_front_comes_from_all_cells_met(algo):
    def first(cell):
        met.add(cell)
        return noise(cell)

    def second(cell):
        return 1 - noise(cell) + noise([cell]) / 20

    met = set()
    found = search(space="nb201", algo=algo, objectives=[first, second], pop_size=4, generations=15)
    rows = {str(x): (noise(x), second(x)) for x in met if not genotypes.is_dead(x)}
    wanted = {x for x, (a, b) in rows.items() if not any(c > a and d > b for c, d in rows.values())}
    assert {member["genotype"] for member in found["front"]} == wanted and len(wanted) > 4


def test_a_random_search_keeps_its_best_cell_or_says_that_it_does_not(capsys):
    found = search(fitness=noise, algo="random", pop_size=5, generations=20)
    best = [max(m["fitness"] for m in members) for members in populations(found["folder"])]
    assert found["fitness"] == max(best) > best[-1] and "Rand" not in capsys.readouterr().out
    search(**SEARCH | {"generations": 1}, algo="random")
    assert "best of the last generation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fitness", "objective"), [(noise, "params"), (noise, "novelty"), ("supernet", "madds")]
)
def test_a_fitness_that_is_no_objective_is_refused(fitness, objective):
    with pytest.raises(ValueError, match="no objective selects on the fitness"):
        search(fitness=fitness, objectives=[objective], space="nb201")


@pytest.mark.parametrize("algo", ["evnas", "nevonas", "random", "regularized", "surrogate"])
@pytest.mark.parametrize("queries", [1, 7, 33])
def test_a_budget_of_queries_is_spent_exactly_also_across_a_failure(algo, queries):
    def counted(cell):
        if len(cells) == 5 and failures.pop():
            raise RuntimeError
        cells.append(cell)
        return noise(cell)

    cells, failures = [], [0, 1]
    settings = {"space": "nb201", "fitness": counted, "save": "run", "resume": "run"}
    with contextlib.suppress(ValueError):
        search(**settings, algo=algo, max_queries=queries, pop_size=4)
    failures += [0] * 9
    found = search(**settings)
    alive = [cell for cell in cells if not genotypes.is_dead(cell)]
    assert len(set(cells)) == queries and found["fitness"] == max(map(noise, alive))


def test_a_column_of_a_table_is_a_fitness_that_needs_no_images(monkeypatch):
    valid, _ = write_table_of_cells("t.csv")
    monkeypatch.setattr("runtime.datasets.load", None)
    flags = "--space nb201 --table t.csv --max_queries 70 --save run --fitness".split()
    assert "has no cifar_valid" in refusal(main, *flags, "cifar_valid")
    assert "--fitness whose scores are fixed" in refusal(main, *flags, "supernet")
    main([*flags, "cifar10_valid"])
    scores = {m["genotype"]: m["fitness"] for members in populations("run") for m in members}
    assert len(scores) == 70 and scores.items() <= valid.items()


@pytest.mark.pictures
def test_a_cell_that_is_ruled_out_leaves_every_file_valid_json():
    def strict(cell):
        return -math.inf if "none" in cell.ops else noise(cell)

    search(fitness=strict, space="nb201", algo="nevonas", pop_size=8, generations=2, save="run")
    texts = [path.read_text() for path in Path("run").glob("*.json")]
    for text in texts + Path("run/history.jsonl").read_text().splitlines():
        json.loads(text, parse_constant=pytest.fail)
    assert None in [member["fitness"] for member in populations("run")[0]]


def test_saves_that_wait_lose_nothing(monkeypatch):
    def failing(cell):
        return 1 / (calls.pop() and 1) * dilated(cell)

    calls, written = [0] + [1] * 1500, []
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: (written.append(1), save(state, file)))
    monkeypatch.setattr("time.monotonic", lambda: 1.0)  # so that no wait ever ends
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        search(fitness=failing, algo="random", pop_size=100, generations=20, save="run")
    assert (
        len(populations("run")) == 15 and len(written) == 12
    )  # ten, one when the waits begin, and the last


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
