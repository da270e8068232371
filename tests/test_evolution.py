"""Tests of evolution.py against outside oracles. See also ../test_core.py."""

import numpy as np
import pytest
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM
from pymoo.operators.survival.rank_and_crowding.metrics import calc_crowding_distance
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from scipy import stats

import evolution
import genotypes
import nasbench

COUNT = 6000
PROBLEM = Problem(n_var=3, xl=0.0, xu=1.0)


@pytest.mark.parametrize("seed", range(20))
def test_sorting_and_crowding(seed):
    rng = np.random.default_rng(seed)
    scores = rng.random((40, 2 + seed % 2))
    for x in scores, scores.round(1):  # the second has ties and repeats
        theirs = [sorted(front) for front in NonDominatedSorting().do(-x)]
        assert [front.tolist() for front in evolution.non_dominated_sort(x)] == theirs
    for front in evolution.non_dominated_sort(scores):
        if len(front) > 2:
            theirs = calc_crowding_distance(-scores[front])
            assert evolution.crowding_distance(scores[front]) == pytest.approx(theirs)


def assert_alike(ours, theirs):
    for gene in range(ours.shape[1]):
        assert stats.ks_2samp(ours[:, gene], theirs[:, gene]).pvalue > 1e-3


def test_sbx():
    parents = np.array([[0.2, 0.01, 0.9], [0.7, 0.4, 0.99]])
    ours = evolution.sbx(*parents[:, None].repeat(COUNT, 1), np.random.default_rng(0))
    pairs = np.tile([0, 1], (COUNT, 1))
    theirs = SBX(prob=0.7, eta=15).do(
        PROBLEM, Population.new(X=parents), pairs, random_state=np.random.default_rng(1)
    )
    theirs = theirs.get("X").reshape(2, COUNT, 3)
    assert_alike(ours[0], theirs[0])
    assert_alike(ours[1], theirs[1])
    # Most genes stay near a parent, which would hide a wrong spread: compare the steps alone too.
    steps = [abs(x[0][:, 0, None] - parents[:, 0]).min(1) for x in (ours, theirs)]
    assert_alike(*(x[x > 0, None] for x in steps))


def test_polynomial_mutation():
    genes = np.tile([0.02, 0.5, 0.9], (COUNT, 1))
    ours = evolution.polynomial_mutation(genes, 0.2, np.random.default_rng(0))
    mutation = PM(prob=1.0, prob_var=0.2, eta=20)
    population = Population.new(X=genes.copy())
    theirs = mutation.do(PROBLEM, population, random_state=np.random.default_rng(1)).get("X")
    assert_alike(ours, theirs)
    for n in range(3):
        assert_alike(*(x[x[:, n] != genes[0, n], n, None] for x in (ours, theirs)))


def test_the_genetic_algorithm_finds_the_best_cells_given_true_accuracies(shared):
    table, picks = nasbench.Table(shared / "data/nas_bench_201.csv"), []
    for seed in range(20):
        algorithm = evolution.GeneticAlgorithm((6, 5), 50, np.random.default_rng(seed))
        for _ in range(10):
            genes = algorithm.ask()
            cells = [genotypes.derive_201(x) for x in genes]
            algorithm.tell(genes, [table.value(cell, "cifar10_valid") for cell in cells])
        picks.append(table.value(cells[algorithm.front()[0]], "cifar10_test"))
    assert np.mean(picks) >= 94.2
