"""Tests of search_extras/fitnesses.py."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import genotypes
import visualize
from search_extras import racing
from support import (
    SEARCH,
    cell_of,
    dilated,
    noise,
    populations,
    refusal,
    usable,
)
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")


def edited(body):
    exec(f"def score(cell):\n    return {body}", names := {"noise": noise})
    return names["score"]


def test_an_edited_function_resumes_only_if_its_scores_are_the_same():
    search(fitness=edited("noise(cell)"), generations=1, pop_size=6, save="run")
    with pytest.raises(ValueError, match="now gives"):
        search(fitness=edited("noise(cell) / 9"), generations=2, resume="run")
    search(fitness=edited("float(noise(cell))"), generations=2, resume="run")


def test_a_failure_loses_no_score():
    def dear(cell):
        calls.append(str(cell))
        return noise(cell) / (len(calls) != 49)

    calls = []
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        search(fitness=dear, generations=1, save="run")
    search(fitness=dear, resume="run")
    assert len(calls) == 51 + 3 and not Path("run/scores.json").exists()


@pytest.mark.pictures
@pytest.mark.parametrize("algo", ["evnas", "nevonas"])
def test_minus_infinity_rules_a_cell_out(algo):
    def without_pooling(cell):
        return -np.inf if "avg_pool_3x3" in cell.ops else noise(cell) - 5

    found = search(fitness=without_pooling, space="nb201", algo=algo, generations=6, pop_size=12)
    first, *_, last = ([m["fitness"] is None for m in x] for x in populations(found["folder"]))
    assert "avg_pool" not in str(found) and sum(last) < sum(first)


def poolings(cell):
    return cell.ops.count("avg_pool_3x3")


def test_a_function_is_searched_to_its_optimum_without_any_data(monkeypatch):
    monkeypatch.delattr("runtime.datasets.open_named")
    found = search(
        fitness=dilated, generations=30, pop_size=30, max_params=9, final_channels=2, final_layers=3
    )
    assert found["fitness"] == 8 == dilated(genotypes.parse(found["genotype"]))
    assert len(populations(found["folder"])) == 30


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
        return search(**usable(own | settings))

    last, settings = [], SEARCH | {"generations": 4, "mutate_rate": 0.8}
    with pytest.raises(ValueError, match=r"ZeroDivisionError|returned nan") as error:
        run(5, **settings, save="cut")
    assert last[0] in str(error.value) and 1 <= len(populations("cut")) < 4
    assert "resume='cut'" in error.value.__notes__[0]
    assert "noisy(): pass it again" in refusal(main, "--resume", "cut")
    run(None, resume="cut")
    run(None, **settings, save="whole")
    assert populations("cut") == populations("whole")


def test_a_race_finds_the_best_and_ranks_leavers_below_stayers():
    rng = np.random.default_rng(0)
    right, used = rng.random((50, 25_000)) < rng.permutation(np.linspace(0.5, 0.8, 50))[:, None], []

    def count(who, start, stop):
        used.append((who, stop - start))
        return right[who, start:stop].sum(1)

    raced = racing.race(count, 50, 25_000)
    assert raced.argmax() == right.sum(1).argmax()
    assert raced.max() == pytest.approx(100 * right.mean(1).max())
    assert [len(who) for who, _ in used] == [50, 25, 13, 7, 4, 2]
    for who, _ in used:
        assert set(np.argsort(-raced)[: len(who)]) == set(who)
