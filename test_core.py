"""The cells and the algorithms, in seconds and with numpy alone: python -m pytest test_core.py"""

import json

import numpy as np
import pytest

import evolution
import genotypes
import novelty


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_edges_compete_after_the_softmax():
    alpha = np.zeros((2, 14, 8))
    alpha[0, 2, [0, 4]] = 9, 3  # the largest raw value, but `none` takes nearly all of its row
    alpha[0, 3, 5], alpha[0, 4, 6] = 1, 2
    assert genotypes.derive(alpha).normal[2:4] == [("dil_conv_3x3", 2), ("sep_conv_5x5", 1)]


def test_ties_go_to_the_lower_index():
    assert (
        genotypes.derive(np.zeros((2, 14, 8))).reduce == [("max_pool_3x3", n) for n in (0, 1)] * 4
    )


def test_decoding_marks_the_derived_cell(rng):
    for alpha in rng.random((100, 2, 14, 8)):
        decoded = genotypes.decode(alpha, 2)
        marked = {
            (("normal", "reduce")[kind], *genotypes.EDGES[row], genotypes.PRIMITIVES[column])
            for kind, row, column in np.argwhere(decoded)
        }
        assert marked == set(genotypes.connections(genotypes.derive(alpha)))
        assert decoded.sum() == 32 and not decoded[..., 0].any()


def test_a_benchmark_cell_by_hand():
    alpha = np.eye(5)[[4, 2, 1, 0, 1, 3]] * 0.5 + 0.1
    assert str(genotypes.derive_201(alpha)) == (
        "|avg_pool_3x3~0|+|nor_conv_1x1~0|skip_connect~1|+|none~0|skip_connect~1|nor_conv_3x3~2|"
    )
    assert (genotypes.decode_201(alpha, 5) == 5 * (alpha > 0.5)).all()


def test_text_round_trip(rng):
    cells = [*genotypes.PUBLISHED.values(), *map(genotypes.derive, rng.random((50, 2, 14, 8)))]
    for cell in [*cells, *map(genotypes.derive_201, rng.random((50, 6, 5)))]:
        assert genotypes.parse(str(cell)) == cell


def test_damaged_text_gives_a_cell_or_a_value_error(rng):
    refused = 0
    for cell in [genotypes.EvNAS_A, genotypes.derive_201(rng.random((6, 5)))] * 300:
        text = list(str(cell))
        text[rng.integers(len(text))] = rng.choice(["", *"()[],'~|+09x -"])
        try:
            parsed = genotypes.parse("".join(text))
            assert genotypes.parse(str(parsed)) == parsed
        except ValueError:
            refused += 1
    assert refused > 400


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("('sep_conv_5x5', 2)", "('noise', 2)", "unknown operation 'noise' in normal entry 2"),
        ("('sep_conv_5x5', 2)", "('sep_conv_5x5', 3)", "normal entry 2.*from 0 to 2"),
        ("('sep_conv_5x5', 2)", "'sep_conv_5x5'", "normal entry 2"),
        ("reduce_concat=[2, 3, 4, 5]", "reduce_concat=[6]", "reduce_concat"),
        ("reduce_concat=[2, 3, 4, 5]", "reduce_concat=exit()", "not a plain list"),
    ],
)
def test_a_faulty_entry_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        genotypes.parse(str(genotypes.EvNAS_A).replace(old, new))


def test_crossover_inherits_whole_rows_from_either_parent(rng):
    child = evolution.row_crossover(np.zeros((4000, 8)), np.ones((4000, 8)), rng)
    assert (child == child[:, :1]).all()
    assert child.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("rate", [0, 0.1, 1])
def test_mutation_redraws_whole_rows(rng, rate):
    changed = evolution.row_mutation(np.full((4000, 8), 2.0), rate, rng) < 1
    assert (changed == changed[:, :1]).all()
    assert changed.mean() == pytest.approx(rate, abs=0.015)


def test_chosen_parents_are_fitter_than_their_population(rng):
    fitness = rng.permutation(50)
    winners = fitness[[evolution.tournament(fitness, 10, rng) for _ in range(2000)]]
    assert winners.mean() == pytest.approx(10 * 51 / 11 - 1, abs=0.4)  # the largest of 10 ranks
    assert winners.min() >= 9
    duels = evolution.binary_tournaments(fitness[:, None], np.zeros(50), 2000, rng)
    assert fitness[duels].mean() == pytest.approx(2 * 51 / 3 - 1, abs=1)


def test_crowding_decides_a_duel_that_dominance_does_not(rng):
    scores = np.array([[0, 1], [1, 0]])
    assert (evolution.binary_tournaments(scores, np.array([1, 2]), 20, rng) == 1).all()


def test_the_elite_passes_on_and_the_ablations_hold(rng):
    genes = rng.random((20, 6, 5))

    def children(**settings):
        algorithm = evolution.GeneticAlgorithm((6, 5), 20, rng, **settings)
        algorithm.tell(genes, np.arange(20))
        bred = algorithm.ask()
        assert (bred[0] == genes[19]).all()
        return (bred[:, None] == genes).all(-1)  # (child, parent, row)

    assert children(mutate_rate=0, crossover=False).all(-1).any(-1).all()  # copies
    crossed = children(mutate_rate=0)
    assert crossed.any(1).all() and not crossed.all(-1).any(-1).all()
    assert not children(mutate_rate=1)[1:].any()


def test_fronts_and_crowding_by_hand():
    scores = np.array([[0, 4], [1, 3], [3, 2], [4, 0], [1, 3], [1, 1], [0, 0]], float)
    fronts = evolution.non_dominated_sort(scores)
    assert [front.tolist() for front in fronts] == [[0, 1, 2, 3, 4], [5], [6]]
    crowding = evolution.crowding_distance(scores[:5])
    assert crowding.tolist() == [np.inf, (3 + 2) / 8, (3 + 3) / 8, np.inf, 0]


def evolve(algorithm, generations, objectives):
    for _ in range(generations):
        genes = np.concatenate([algorithm.survivors(), algorithm.ask()])
        algorithm.tell(genes, objectives(genes))
    return algorithm


def test_nsga2_spreads_along_a_known_front(rng):
    def objectives(x):  # the front: the first gene anything, the others 0
        return np.stack([x[:, 0], 1 - x[:, 0]], 1) - x[:, 1:].sum(1, keepdims=True)

    population = evolve(evolution.NSGA2((4,), 20, rng), 100, objectives).population
    assert population[:, 1:].mean() < 0.02
    assert np.diff(np.sort([0, *population[:, 0], 1])).max() < 0.2


@pytest.mark.parametrize("kind", ["RandomSearch", "GeneticAlgorithm", "NSGA2"])
def test_a_saved_state_continues_exactly(kind):
    first, second = (
        getattr(evolution, kind)((6, 5), 7, np.random.default_rng(seed)) for seed in (0, 1)
    )
    evolve(first, 3, lambda x: x.sum((1, 2)))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (first.ask() == second.ask()).all()


def test_the_papers_dissimilarity_example():
    # Two cells of six edges, which agree on 0 to 3 and on 1 to 3.
    a, b = "nor_conv_3x3", "skip_connect"
    cells = (a, a, a, a, a, a), (b, b, b, a, a, b)
    first, second = (genotypes.connections(genotypes.Genotype201(ops)) for ops in cells)
    assert novelty.dissimilarity(first, second) == pytest.approx(0.8)


def test_novelty_is_the_mean_distance_to_the_nearest(rng):
    cells = [genotypes.connections(genotypes.derive_201(x)) for x in rng.random((40, 6, 5))]
    population, archive = cells[:10], novelty.Archive()
    archive.extend(cells[8:] * 2)
    assert len(archive) == 32
    for n, value in enumerate(novelty.novelty(population, archive, 5)):
        others = [*population[:n], *population[n + 1 :], *archive]
        nearest = sorted(novelty.dissimilarity(population[n], other) for other in others)[:5]
        assert value == pytest.approx(np.mean(nearest))
