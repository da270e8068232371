"""Tests of search_extras/search.py."""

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


def test_a_fitness_that_is_no_objective_is_warned_of(capsys):
    search(fitness=noise, objectives=["params"], space="nb201", generations=1, pop_size=2)
    assert "does not select on it" in capsys.readouterr().out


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
