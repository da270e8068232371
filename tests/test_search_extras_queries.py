"""Tests of search_extras/queries.py, and of what a budget and a table's columns mean."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import genotypes
import nasbench
import utils
from loading import score_columns
from runtime.run_files import read_history
from search_extras import queries
from support import SEARCH, noise, populations, refusal, usable, words
from train_search import main, search

OPS = ["skip_connect", "nor_conv_3x3"]
SMALL = {"space": "nb201", "primitives": OPS}
CELLS = [str(genotypes.Genotype201(ops)) for ops in itertools.product(OPS, repeat=6)]


def counting(calls, score=lambda cell: str(cell).count("conv_3x3")):
    return lambda cell: calls.append(cell) or score(cell)


@pytest.mark.parametrize("preset", ["paper", "fast", "demo"])
def test_the_budget_ends_the_search_whatever_the_preset_and_can_be_raised(preset):
    fitness = counting(calls := [], noise)
    settings = {"space": "nb201", "algo": "regularized", "preset": preset, "fitness": fitness}
    search(**settings, max_queries=80, save="run")
    assert len(calls) == 80
    assert "shortfall" not in search(fitness=fitness, resume="run", max_queries=120)
    assert len(set(calls)) == 120
    with pytest.raises(ValueError, match="has scored 120 cells already"):
        search(fitness=fitness, resume="run", max_queries=100)


@pytest.mark.usefixtures("_unchecked")
def test_whole_networks_spend_their_budget_too():
    own = usable(SEARCH | {"preset": "own", "finalist_steps": 1, "max_madds": 0.1, "pop_size": 4})
    del own["generations"]
    assert len(search(**own, max_queries=3, no_flip=True, save="run")["finalists"]) == 3
    assert len(search(resume="run", max_queries=4)["finalists"]) == 4
    assert "has no more networks" in search(resume="run", max_queries=50)["shortfall"]


def test_a_cell_is_one_query_however_its_entries_are_ordered():
    ops = ["skip_connect", "sep_conv_3x3", "max_pool_3x3"]
    search(fitness=counting(calls := []), nodes=2, pop_size=20, max_queries=200, primitives=ops)
    assert len(calls) == len({frozenset(genotypes.connections(cell)) for cell in calls}) == 200


def test_a_table_finds_a_cell_in_any_order():
    cell = genotypes.EvNAS_A
    Path("t.csv").write_text(f'arch,acc\n"{cell}",97\n')
    swapped = cell._replace(normal=[cell.normal[n ^ 1] for n in range(8)])
    assert nasbench.Table("t.csv").value(swapped, "acc") == 97


def test_the_history_has_only_the_generations_that_met_a_new_cell():
    def interrupted(cell):
        if len(calls) == 150:
            calls.append(cell)
            raise KeyboardInterrupt
        return counting(calls)(cell)

    calls, settings = [], {"space": "nb201", "algo": "regularized", "max_queries": 200}
    search(**settings, fitness=counting([]), save="whole")
    history = read_history(Path("whole"))
    assert len(history) <= 200 < history[-1]["generation"]
    with pytest.raises(KeyboardInterrupt):
        search(**settings, fitness=interrupted, save="cut")
    search(fitness=interrupted, resume="cut")
    assert populations("cut") == populations("whole")


def test_a_search_that_falls_short_says_why(monkeypatch, capsys):
    monkeypatch.setattr(queries, "_PATIENCE", 20)
    stalled = search(**SMALL, fitness=noise, pop_size=4, mutate_rate=0, max_queries=60)
    assert "stalled" in stalled["shortfall"] and "a higher --mutate_rate" in capsys.readouterr().out
    cut = search(**SMALL, fitness=noise, pop_size=4, generations=2, max_queries=60, save="cut")
    assert "--generations 2 ended it" in cut["shortfall"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"fitness": lambda cell: -np.inf, "generations": 2}, "returned -inf.*a looser function"),
        ({"fitness": noise, "max_queries": 1}, "no path.*a higher --max_queries"),
    ],
)
def test_a_search_with_nothing_to_return_says_what_can_help(settings, advice):
    dead = str(genotypes.Genotype201(("none",) * 6))
    with pytest.raises(ValueError, match=advice) as error:
        search(space="nb201", start_from=dead, **settings)
    assert not hasattr(error.value, "__notes__")  # resuming as it is would fail again


def test_a_function_is_seeded_in_numpy_and_random_and_leaves_them_as_they_were():
    def fitness(cell):
        return np.random.normal() + random.random()

    settings = SMALL | {"fitness": fitness, "pop_size": 6, "generations": 2}
    before = np.random.get_state()[1].tolist(), random.getstate()
    first, second = (search(**settings)["folder"] for _ in range(2))
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before
    assert populations(first) == populations(second)
    assert len({member["fitness"] for member in populations(first)[0]}) > 1
    search(fitness=fitness, resume=first, generations=3)


def test_a_function_that_is_noisy_even_so_resumes(capsys):
    def fitness(cell):
        return np.random.default_rng().normal()

    first = populations(
        search(**SMALL, fitness=fitness, pop_size=4, generations=1, save="a")["folder"]
    )
    search(fitness=fitness, resume="a", generations=2)
    assert populations("a")[:1] == first and "is noisy" in capsys.readouterr().out


def table(**columns):
    """Each column is a function of a cell's number of convolutions."""
    rows = [[cell, *(str(f(cell.count("conv"))) for f in columns.values())] for cell in CELLS]
    utils.write_csv(Path("t.csv"), [["arch", *columns], *rows])
    return SMALL | {"table": "t.csv", "algo": "surrogate", "max_queries": 64}


@pytest.mark.parametrize(
    ("name", "flags", "convolutions"),
    [
        ("valid_error", {}, 0),
        ("Val Loss", {}, 0),
        ("top1_err", {}, 0),
        ("cifar10_valid_12ep", {}, 6),
        ("result", {"minimise": "result"}, 0),
        ("result", {"maximise": ["Result"]}, 6),
        ("valid_error", {"maximise": "valid_error"}, 6),
    ],
)
def test_a_column_is_optimised_in_its_own_direction(name, flags, convolutions, capsys):
    found = search(**table(**{name: lambda n: 10 + 5 * n}), fitness=name, **flags)
    assert found["genotype"].count("conv") == convolutions
    assert "rank 1 of 64" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["result", "acc_per_second", "images_per_s", "valid_acc_std"])
def test_an_unclear_column_is_asked_about(name):
    settings = table(**{name: lambda n: n}) | {"fitness": name, "primitives": " ".join(OPS)}
    assert f"Add --minimise {name} or --maximise {name}" in refusal(main, *words(settings))
    assert not Path("runs").exists()


def test_a_cost_is_an_objective_or_is_left_alone(capsys):
    settings = table(cifar10_valid=lambda n: 60 + n, train_seconds=lambda n: 90 + 200 * n)
    search(**settings, fitness="cifar10_valid")
    assert "train_seconds: 1290, rank 64 of 64" in capsys.readouterr().out
    front = search(**settings, fitness="cifar10_valid", objectives="accuracy train_seconds")[
        "front"
    ]
    assert {member["train_seconds"] for member in front} == {90 + 200 * n for n in range(7)}
    assert "neither --fitness nor" in refusal(main, *words(SEARCH), "--minimise", "train_seconds")


def test_a_column_that_lacks_cells_is_refused_before_the_search():
    settings = table(acc=lambda n: n or "")
    with pytest.raises(ValueError, match="use a complete table"):
        search(**settings, fitness="acc")
    assert not Path("runs").exists()


def test_the_table_of_twelve_epochs_loads(shared):
    twelve = nasbench.Table(shared / "data/nb201_12_epochs.csv")
    assert twelve.columns == ["cifar10_valid_12ep", "cost_s"] and len(twelve.cells()) == 15625


@pytest.mark.parametrize(
    ("entries", "comma"),
    [(["1,5", "1,250"], "."), (["1,250", "3,100,000"], ""), (["1,250", "980"], None), (["7"], ".")],
)
def test_a_comma_in_a_cost_is_read_only_where_it_is_plain(entries, comma):
    assert score_columns.meaning_of_comma("params", entries) == comma


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("preset", ["own", "fast"])
def test_with_a_cost_the_winner_is_on_the_front(preset):
    settings = SEARCH | {"preset": preset, "objectives": "accuracy madds"}
    settings |= {"finalists": 6, "finalist_steps": 1, "max_madds": 0.3, "pop_size": 6}
    settings |= (
        {"algo": "nevonas", "final_channels": 2, "final_num_cells": 1} if preset == "fast" else {}
    )
    found = search(**usable(settings), no_flip=True)
    assert (found["genotype"], found["madds"]) in [
        (x["genotype"], x["madds"]) for x in found["front"]
    ]
