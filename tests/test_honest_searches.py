"""Searches and experiments lose no result, and mix none up."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import experiment
import genotypes
import train_final
import utils
from experiments import searches
from support import SEARCH, TRAIN, image_folder, populations, refusal, words
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")
TOY = words(SEARCH | {"generations": 1, "max_images": 20})


def noise(cell):
    return np.random.default_rng(list(str(cell).encode())).random()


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
    first, *_, last = ([m["fitness"] == -np.inf for m in x] for x in populations(found["folder"]))
    assert "avg_pool" not in str(found) and sum(last) < sum(first)


def test_too_many_generations_can_be_taken_back():
    def stopping(cell):
        if len(stop) and len(populations("run")) == 4:
            raise KeyboardInterrupt
        return noise(cell)

    stop = []
    search(fitness=stopping, generations=3, pop_size=6, mutate_rate=1, save="run")
    stop.append(True)
    with pytest.raises(KeyboardInterrupt):
        search(fitness=stopping, generations=40_000, resume="run")
    stop.clear()
    with pytest.raises(ValueError, match="has 4 already"):
        search(fitness=stopping, generations=3, resume="run")
    search(fitness=stopping, generations=6, resume="run")
    assert len(populations("run")) == 6 and Path("run/result.json").exists()


def test_a_finished_comparison_notices_new_data():
    line = [
        "compare",
        "--arch",
        "ResNet",
        *words(TRAIN | {"dataset": image_folder("set")}),
        "--seeds",
        "0",
    ]
    experiment.main(line)
    shutil.rmtree("set")
    image_folder("set", count=7)
    assert "the data has changed" in refusal(experiment.main, *line)


def test_an_experiments_seeds_add_up_and_its_table_explains_itself(monkeypatch, capsys):
    def train(**settings):
        asked.append(settings)
        tables.append(Path("e/table.md").exists())
        return {"top1": 1, "params": 1}

    asked, tables = [], []
    monkeypatch.setattr(searches, "train", train)
    experiment.main(["evnas_ablations", *TOY, "--preset", "demo", "--seeds", "0", "--save", "e"])
    assert len(capsys.readouterr().out.splitlines()) < 60 and tables == [False] + [True] * 6
    assert asked[0]["image_size"] == 8 and "layers" not in asked[0]
    table = Path("e/table.md").read_text("utf-8")
    assert all(f"- {x}: " in table for x in ("fitness", "trained top1", "search (min)", "NDF"))
    assert "generation 1/1" in Path("e/1-EvNAS/seed0/log.txt").read_text("utf-8")
    experiment.main(["custom", "--settings", "", *TOY, "--seeds", "0", "1", "--save", "f"])
    experiment.main(["--resume", "f", "--seeds", "2"])
    assert len(utils.read_json(Path("f/results.json"))["rows"]["defaults"]) == 3


def test_the_demo_offers_a_small_training(capsys):
    main(["--preset", "demo", "--generations", "1", "--pop_size", "2", "--max_images", "20"])
    given = train_final.TrainFlags.parse(
        None, shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
    )
    assert (given["epochs"], given["layers"], given["init_channels"]) == (4, 3, 8)
