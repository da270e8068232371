"""Tests of train_search.py."""

import collections
import dataclasses
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import evolution
import genotypes
import novelty
import train_final
import train_search
from runtime.spaces import SPACES
from runtime.training import Learner
from search_extras import racing
from support import (
    CPU,
    SEARCH,
    dilated,
    finish,
    load_data,
    noise,
    populations,
    refusal,
    start,
    usable,
    weights,
    words,
)
from train_search import SearchFlags, Supernet, main, search

pytestmark = pytest.mark.usefixtures("_unchecked")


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


def test_the_demo_offers_a_small_training(capsys):
    main(["--preset", "demo", "--generations", "1", "--pop_size", "2", "--max_images", "20"])
    given = train_final.TrainFlags.parse(
        None, shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
    )
    assert (given["epochs"], given["layers"], given["init_channels"]) == (4, 3, 8)


def test_a_survivor_is_not_its_own_neighbour(monkeypatch):
    a, b, c = {1, 2}, {2, 3}, {4, 5}
    assert novelty.novelty([a, b], [a, c], k=1).tolist() == pytest.approx([0, 2 / 3])
    assert novelty.novelty([a, b], [a, c], 1, survivors=1).tolist() == pytest.approx([2 / 3, 2 / 3])
    assert novelty.novelty([a, a], [a, c], 9, survivors=1).tolist() == pytest.approx([1 / 2, 1 / 2])
    twice = novelty.novelty([a, a], [a, c], 9, survivors=1, count_twice=True)
    assert twice.tolist() == pytest.approx([1 / 2, 1 / 3])
    assert novelty.novelty([a, a, b], [a, c], 1, survivors=2).tolist()[:2] == [0, 0]  # twins
    settings = {"fitness": dilated, "algo": "nevonas", "knn": 1, "generations": 2, "pop_size": 4}
    first, second = populations(search(**settings, mutate_rate=1)["folder"])
    survivors = [m for m in second if m["genotype"] in {old["genotype"] for old in first}]
    assert survivors and all(member["novelty"] > 0 for member in survivors)


def test_an_offsprings_novelty_does_not_depend_on_whether_its_parents_are_scored_again():
    def offspring(**more):
        settings = {"algo": "nevonas", "space": "nb201", "generations": 2} | more
        settings["fitness"] = lambda cell: cell.ops.count("nor_conv_3x3")
        first, second = populations(search(**settings)["folder"])
        parents = {member["genotype"] for member in first}
        return {m["genotype"]: m["novelty"] for m in second if m["genotype"] not in parents}

    ours, authors = offspring(), offspring(stale_survivors=True)
    assert (both := ours.keys() & authors) and all(ours[x] == authors[x] for x in both)
    twice = offspring(count_parents_twice=True)
    assert any(twice[cell] < ours[cell] for cell in twice.keys() & ours)


def scorer(device=CPU, **settings):
    flags = SearchFlags.resolve(SEARCH | {"layers": 3} | settings)
    data = load_data(flags, device, flags.space, flags.train_portion)
    return train_search.Supernet(flags, data, device)


def genes(count, space="nb201"):
    return np.random.default_rng(0).random((count, *SPACES[space].gene_shape))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, (50, 64, False, True, 0.1, 0.5)),
        ({"space": "nb201"}, (50, 64, True, True, 0.1, 0.5)),
        ({"algo": "nevonas", "dataset": "cifar100"}, (20, 64, False, False, 0.2, 0.8)),
        ({"algo": "nevonas", "space": "nb201"}, (20, 256, True, False, 0.2, 0.5)),
    ],
)
def test_the_defaults_are_the_papers(given, wanted):
    f = SearchFlags.resolve(given)
    assert (
        f.pop_size,
        f.batch_size,
        f.nesterov,
        f.cutout,
        f.mutate_rate,
        f.train_portion,
    ) == wanted
    assert (f.generations, f.tsize, f.decode_k) == (50, f.pop_size // 5, 1)
    assert (f.learning_rate, f.learning_rate_min, f.weight_decay) == (0.025, 0.001, 3e-4)


@pytest.mark.parametrize("algo", ["evnas", "nevonas"])
@pytest.mark.parametrize("space", SPACES)
def test_a_search_writes_its_folder_and_says_what_to_do_next(algo, space, capsys):
    main(
        words(
            usable(SEARCH | {"algo": algo, "space": space, "layers": 3, "nodes": 2, "save": "run"})
        )
    )
    result, last = json.loads(Path("run/result.json").read_text()), populations("run")[-1]
    assert result["format"] == 5 and len(last) == 3
    assert result["fitness"] == max(member["fitness"] for member in last)
    assert ("front" in result) == ("novelty" in last[0]) == (algo == "nevonas")
    assert torch.load("run/checkpoint.pt", weights_only=True)["history"][-1]["generation"] == 2
    output = capsys.readouterr().out
    assert result["genotype"] in output and "batches of 6 images, so that each of the 3" in output
    assert output.endswith("python train_final.py --arch run --dataset shapes\n")


def test_the_supernet_learns_and_cells_differ_on_shapes():
    settings = {"max_images": 2500, "image_size": 16, "init_channels": 8, "batch_size": 25}
    settings |= {"train_portion": 0.8, "learning_rate": 0.1, "generations": 3}
    search(**SEARCH | settings, save="run")
    assert max(member["fitness"] for member in populations("run")[-1]) > 30  # chance is 10
    assert len({member["fitness"] for member in populations("run")[0]}) > 1


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ({}, [{"seed": 1}, {"algo": "random"}, {"no_crossover": True}, {"mutate_rate": 0}]),
        (
            {},
            [
                {"decode": "none"},
                {"decode": "train"},
                {"decode": "fitness"},
                {"decode_k": 5},
                {"bn": "batch"},
                {"bn": "running"},
            ],
        ),
        (
            {"algo": "nevonas"},
            [
                {"objectives": "accuracy"},
                {"objectives": "novelty"},
                {"stale_survivors": True},
                {"knn": 1},
            ],
        ),
    ],
)
def test_one_seed_gives_one_history_and_each_ablation_another(base, changes, monkeypatch):
    monkeypatch.setattr(train_search, "_CALIBRATION_IMAGES", 16)  # one pass, and not four
    settings = SEARCH | base | {"pop_size": 5, "max_images": 100}
    histories = [
        json.dumps(populations(search(**settings | change, save=f"run{n}")["folder"]))
        for n, change in enumerate([{}, {}, *changes])
    ]
    assert histories[0] == histories[1]
    assert len(set(histories)) == 1 + len(changes)


def test_batches_go_round_the_population():
    run, seen = scorer(batch_size=4), []
    run.net.register_forward_pre_hook(lambda net, inputs: seen.append(inputs[1].numpy()))
    run.train(genes(3), 0)
    assert np.array_equal(seen, [genotypes.decode_201(x) for x in genes(3)[[0, 1, 2, 0, 1]]])


@pytest.mark.parametrize("bn", ["frozen", "batch", "running"])
def test_a_score_depends_on_nobody_else_and_leaves_the_supernet_alone(bn):
    run = scorer(bn=bn, max_images=400)
    run.train(genes(5), 0)
    before = {key: x.clone() for key, x in run.net.state_dict().items()}
    assert run.score(genes(5)).tolist() == [run.score(x[None])[0] for x in genes(5)]
    torch.testing.assert_close(run.net.state_dict(), before, atol=0, rtol=0)


def test_test_images_do_not_influence_a_search():
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(3, 40, 8, 8, 3), dtype=np.uint8), np.arange(40) % 2
    for n in 1, 2:
        np.savez(f"{n}.npz", x_train=x[0], y_train=y, x_test=x[n], y_test=np.roll(y, n))
        search(**SEARCH | {"dataset": f"{n}.npz", "save": f"run{n}"})
    assert populations("run1") == populations("run2")


def test_racing_scores_its_winner_exactly(monkeypatch):
    monkeypatch.setattr(racing, "_FEWEST_IMAGES", 20)
    supernet = scorer(max_images=400)
    full = supernet.score(genes(6))
    racing.enable(supernet)
    raced = supernet.score(genes(6))
    assert raced.max() == full[raced.argmax()] and (raced != full).any()


@pytest.mark.parametrize("space", SPACES)
def test_the_batch_loops_never_read_from_the_device(space, monkeypatch):
    monkeypatch.setattr(Learner, "finite", lambda learner, loss: loss)  # an epoch's one wait
    run = scorer(torch.device("meta"), space=space, nodes=2)  # any read of a meta tensor raises
    assert run.train(np.zeros((2, *run.space.gene_shape)), 0).loss.is_meta
    assert run.count_correct(torch.zeros(run.space.gene_shape, device="meta"), 0, 20).is_meta


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision(precision):
    exact, mixed, dtypes = (
        scorer(max_images=200),
        scorer(max_images=200, precision=precision),
        set(),
    )
    mixed.net.register_forward_hook(lambda net, inputs, logits: dtypes.add(logits.dtype))
    assert mixed.train(genes(2), 0).loss == pytest.approx(exact.train(genes(2), 0).loss, rel=0.05)
    mixed.load_state_dict(exact.state_dict())
    logits = []
    for run in exact, mixed:
        with torch.no_grad(), run.backend.options.autocast():
            alpha = torch.from_numpy(genes(1)[0]).float()
            logits.append(run.backend.scorer(alpha, run.calibration)(run.calibration).float())
    # Against the differences between images, which are what decides a prediction.
    error = (logits[1] - logits[0]).norm() / (logits[0] - logits[0].mean(0)).norm()
    assert 0 < error < (0.2 if precision == "bfloat16" else 0.03)
    assert mixed.score(genes(2)) == pytest.approx(exact.score(genes(2)), abs=3)
    assert dtypes == {getattr(torch, precision)}
    assert mixed.learner.scaler.is_enabled() == (precision == "float16")
    with pytest.raises(ValueError, match="--no_amp contradicts"):
        scorer(precision=precision, no_amp=True)


def test_loss_scaling_skips_a_step_that_overflows():
    run = scorer(precision="float16", batch_size=10)
    run.learner.scaler = torch.amp.GradScaler("cpu", 2.0**60)
    before = [p.clone() for p in run.net.parameters()]
    run.train(genes(2), 0)
    assert all(map(torch.equal, before, run.net.parameters()))
    assert run.learner.scaler.get_scale() == 2.0**58


def test_two_processes_search_as_one_does_and_name_one_folder():
    settings = SEARCH | {"algo": "nevonas", "max_images": 200}
    code = f"import os, train_search; found = train_search.search(**{settings})\n"
    Path("job.py").write_text(code + "open(os.environ['RANK'], 'w').write(found['folder'])")
    output = finish(start(Path("job.py").resolve(), processes=2))
    (two,) = Path("runs").iterdir()
    assert Path("0").read_text() == Path("1").read_text() == str(two)
    assert populations(two) == populations(search(**settings)["folder"])
    assert output.count("best cell") == 1 and "2 processes" in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tsize 4", "larger than --pop_size 3"),
        ("--mutate_rate 1.5", "--mutate_rate must be at most 1"),
        ("--mutate_rate nan", "finite"),
        ("--init_channels 1", "--init_channels must be at least 2"),
        ("--layers 2", "--layers must be at least 3"),
        ("--objectives accuracy novelty", "--algo nevonas"),
        ("--objectives speed", "speed"),
        ("--pop_sise 3", "--pop_sise"),
        ("--device cuda:99", "--device cpu"),
        ("--dataset nowhere", "nowhere does not exist"),
        ("--dataset imagenet16-120", "train_data_batch_1 is missing"),
        ("--max_params 0.05", "the smallest has 0.073306 M"),
        ("--table none.csv", "none.csv"),
        ("--resume nowhere", "holds no run"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(flags, cause):
    assert cause in refusal(main, *words(SEARCH), *flags.split())
    assert not list(Path().iterdir())


def test_an_absent_gpu():
    assert "--device cpu" in refusal(main, "--gpu", torch.cuda.device_count())


@dataclasses.dataclass
class Stateful(evolution.GeneticAlgorithm):
    knn: int = 0  # which is a flag's name
    notes: dict = dataclasses.field(default_factory=dict)

    def _breed(self):
        self.mutate_rate *= 0.9
        ages = self.notes.setdefault(("ages", 1), collections.deque(maxlen=2))
        ages.append(np.float32(self.rng.random()))
        self.notes.setdefault("rng", np.random.default_rng(self.knn))
        self.notes.setdefault("met", set()).add(self.population[0].tobytes())
        shift = sum(ages) + self.notes["rng"].random() + len(self.notes["met"])
        return (super()._breed() + shift) % 1


@pytest.mark.usefixtures("_unchecked")
def test_a_new_algorithm_gets_the_flags_the_training_and_exact_resuming(monkeypatch):
    monkeypatch.setitem(evolution.ALGORITHMS, "mine", Stateful)
    settings = {"algo": "mine", "fitness": noise, "pop_size": 6, "mutate_rate": 0.8, "knn": 2}
    search(**settings, generations=7, save="whole")
    search(**settings, generations=4, save="run")
    search(fitness=noise, generations=7, resume="run")
    assert populations("run") == populations("whole")
    assert torch.load("run/checkpoint.pt")["algorithm"]["knn"] == 2
    for theirs in "evnas", "nevonas":
        monkeypatch.setitem(
            evolution.ALGORITHMS, "same", type("Same", (evolution.ALGORITHMS[theirs],), {})
        )
        first, second = (search(**SEARCH, algo=algo)["folder"] for algo in ("same", theirs))
        assert populations(first) == populations(second)
        torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def test_state_that_cannot_be_stored_is_refused_at_the_first_save(monkeypatch):
    monkeypatch.setitem(evolution.ALGORITHMS, "mine", WithAModel)
    with pytest.raises(ValueError, match="cannot store the Linear in model"):
        search(algo="mine", fitness=noise, save="run")
    assert not Path("run/checkpoint.pt").exists()


class WithAModel(evolution.RandomSearch):
    def __init__(self, shape, pop_size, rng):
        super().__init__(shape, pop_size, rng)
        self.model = torch.nn.Linear(1, 1)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("pop_size", [2, 7, 10])
def test_every_individual_trains_in_every_generation(pop_size, monkeypatch):
    def loss(self, alpha, *batch, original=Supernet.loss):
        trained.add(alpha.numpy().tobytes())
        return original(self, alpha, *batch)

    trained = set()
    monkeypatch.setattr(Supernet, "loss", loss)
    search(**SEARCH | {"pop_size": pop_size, "generations": 1})
    assert len(trained) == pop_size
    for more in {"batch_size": 20}, {"pop_size": 11}:
        with pytest.raises(ValueError, match="some would never train"):
            search(**SEARCH | {"pop_size": pop_size} | more)


class Counting(Supernet):
    generations = 0

    def train(self, genes, generation):
        self.generations += 1
        return super().train(genes, generation)

    def state_dict(self):
        return super().state_dict() | {"generations": self.generations}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.generations = state["generations"]


def test_a_subclass_of_the_supernet_keeps_its_own_state(monkeypatch):
    monkeypatch.setattr(train_search, "Supernet", Counting)
    search(**SEARCH, save="run")
    search(resume="run", generations=3)
    assert torch.load("run/checkpoint.pt")["generations"] == 3


def test_an_algorithm_that_names_survivors_has_them_compete(monkeypatch):
    class KeepsOne(evolution.RandomSearch):
        def survivors(self):
            return self.population[:1]

    monkeypatch.setitem(evolution.ALGORITHMS, "mine", KeepsOne)
    first, second = populations(search(algo="mine", fitness=noise, generations=2)["folder"])
    assert second[0] == first[0] and len(second) == len(first) + 1
