"""Tests of search_extras/algorithms.py and gaussian_process.py."""

import numpy as np
import pytest

import genotypes
from genotypes import DARTS_V2, PRIMITIVES, PRIMITIVES_201
from search_extras import algorithms, gaussian_process
from support import SEARCH, noise, populations, usable
from train_search import search

pytestmark = pytest.mark.usefixtures("_unchecked")
BOTH = ["regularized", "surrogate"]


def items(cell):
    return set(genotypes.connections(cell))


@pytest.mark.parametrize("seed", range(10))
def test_a_mutation_makes_one_change_and_a_child_has_only_its_parents_parts(seed):
    rng = np.random.default_rng(seed)
    for derive, shape, names in (
        (genotypes.derive, (2, 14, 8), PRIMITIVES),
        (genotypes.derive_201, (6, 5), PRIMITIVES_201),
    ):
        cell, other = derive(rng.random(shape)), derive(rng.random(shape))
        for _ in range(20):
            child = algorithms.mutated(cell, names, rng)
            assert len(items(child) - items(cell)) == 1
            cell = algorithms.crossed(child, other, rng)
            assert items(cell) <= items(child) | items(other)
            assert derive(genotypes.encode(cell)) == cell


def test_in_regularized_evolution_the_oldest_dies_and_a_winner_breeds():
    found = search(algo="regularized", space="nb201", fitness=noise, tsize=20, generations=30)
    history = [[member["genotype"] for member in x] for x in populations(found["folder"])]
    for before, after in zip(history, history[1:], strict=False):  # noqa: RUF007
        best, child = map(genotypes.parse, (max(before, key=noise), after[-1]))
        assert after[:-1] == before[1:] and len(items(child) - items(best)) == 1


def test_the_surrogate_needs_fewer_queries_and_wastes_none():
    def like_darts(cell):
        asked.append(frozenset(items(cell)))
        return len(items(cell) & items(DARTS_V2))

    found = {}
    for algo in BOTH:
        asked = []
        found[algo] = search(algo=algo, fitness=like_darts, max_queries=80)["fitness"]
        assert len(asked) == len(set(asked)) == 80
    assert found["surrogate"] >= found["regularized"] + 3


def test_the_model_learns_a_sum_over_edges():
    rng = np.random.default_rng(0)
    worth, genes = rng.normal(size=(6, 5)), rng.random((160, 6, 5))
    cells, scores = list(map(genotypes.derive_201, genes)), worth[range(6), genes.argmax(2)].sum(1)
    model = gaussian_process.Model(cells[:60], scores[:60], cells[60:])
    assert np.corrcoef(model.mean, scores[60:])[0, 1] > 0.9
    before = model.covariance[0, 0]
    model.assume_scored(0)
    assert 0 <= model.covariance[0, 0] < before


def test_the_surrogate_keeps_to_a_limit_and_spreads_over_a_front():
    def convolutions(cell):
        return cell.ops.count("nor_conv_3x3") + cell.ops.count("nor_conv_1x1") / 2

    settings = {"algo": "surrogate", "space": "nb201", "fitness": convolutions, "max_queries": 50}
    found = search(**settings, max_params=0.6, objectives=["accuracy", "params"])
    assert max(m["params"] for x in populations(found["folder"]) for m in x) <= 0.6e6
    assert len({member["fitness"] for member in found["front"]}) >= 5 and found["fitness"] >= 3.5


@pytest.mark.parametrize("algo", BOTH)
@pytest.mark.parametrize("fitness", ["supernet", noise])
def test_a_resumed_search_is_the_unbroken_one(algo, fitness):
    settings = usable(
        SEARCH | {"algo": algo, "fitness": fitness, "learning_rate_min": 0.025, "max_images": 20}
    )
    search(**settings | {"generations": 4}, save="whole")
    search(**settings, save="run")
    search(resume="run", fitness=fitness, generations=4)
    assert populations("run") == populations("whole")


def test_a_space_that_runs_out_of_cells():
    few = {"primitives": ["skip_connect", "nor_conv_3x3"], "space": "nb201", "fitness": noise}
    found = search(**few, algo="surrogate", max_queries=64)
    assert search(**few, algo="surrogate", generations=50)["fitness"] == found["fitness"]
