"""Searches on single paths and on frozen supernets, and the five baselines."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checkpoints
import genotypes
import train_search
import utils
from runtime.run_files import read_history
from runtime.spaces import DARTS, NB201
from support import (
    CELL_201,
    CPU,
    DARTS_SEARCH,
    SEARCH,
    image_folder,
    populations,
    stored_splits,
    usable,
    weights,
)
from train_search import SearchFlags, search
from weight_sharing import baselines, samplers
from weight_sharing.pretraining import Pretraining

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = {"supernet_epochs": 2, "batch_size": 10}
OURS = SEARCH | SMALL | {"preset": "single_path"}
EVOLUTION = {"pop_size": 4, "generations": 2, "device": "cpu"}


def new_search(**settings):
    flags = SearchFlags.resolve(usable(SEARCH | SMALL | settings))
    return train_search.new_search(flags, flags.load_data(CPU), CPU, None)


def stopping_at(count):
    lines = []

    def log(line):
        lines.append(line)
        if len(lines) == count:
            raise KeyboardInterrupt

    return log


def without_times(folder):
    return [{k: x for k, x in y.items() if "seconds" not in k} for y in read_history(Path(folder))]


WAYS = [{"algo": name} for name in baselines.BASELINES]
WAYS += [{"sampling": "population"}, {"preset": "single_path", "algo": "nevonas"}]


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "-".join(way.values()))
@pytest.mark.parametrize("toy", [SEARCH, DARTS_SEARCH], ids=["nb201", "darts"])
def test_each_way_resumes_exactly(way, toy):
    settings = usable(toy | SMALL | {"max_images": 20, "batch_size": 3} | way)
    whole = search(**settings, save="whole")
    with pytest.raises(KeyboardInterrupt):
        search(**settings, save="broken", log=stopping_at(1))
    if len(read_history(Path("whole"))) > 2:  # once more, after the supernet is frozen
        with pytest.raises(KeyboardInterrupt):
            search(resume="broken", log=stopping_at(2))
    assert search(resume="broken") | {"folder": "whole"} == whole
    assert without_times("broken") == without_times("whole")
    torch.testing.assert_close(weights("broken"), weights("whole"), atol=0, rtol=0)


def test_operations_that_do_not_run_neither_decay_nor_coast():
    cells = [genotypes.Genotype201((op,) * 6) for op in ("nor_conv_3x3", "nor_conv_1x1")]
    training = new_search(sampling=lambda *_: [NB201.encode(cells[0])]).fitness.source.pretraining
    training.epoch()
    before = {name: p.clone() for name, p in training.supernet.net.named_parameters()}
    cells.reverse()
    training.epoch()
    for name, p in training.supernet.net.named_parameters():
        assert torch.equal(p, before[name]) == ("._ops.3.op" in name), name


def test_a_fair_step_adds_up_its_paths_gradients():
    training = new_search(algo="fairnas").fitness.source.pretraining
    net, x, y = training.supernet.net, torch.randn(4, 3, 8, 8), torch.arange(4)
    paths = torch.from_numpy(training.draw(np.random.default_rng(0)))
    (ours,) = torch.autograd.grad(training.loss(paths, x, y), net.classifier.weight)
    each = [
        torch.autograd.grad(F.cross_entropy(net(x, p), y), net.classifier.weight) for p in paths
    ]
    assert len(each) == 5
    torch.testing.assert_close(ours, sum(one for (one,) in each), atol=1e-4, rtol=0)


def test_the_rate_falls_sooner_for_a_small_path():
    ours, spos = (new_search(**x).fitness.source.pretraining for x in (OURS, {"algo": "spos"}))
    small, large = (np.eye(5)[[[n] * 6]] for n in (1, 3))
    assert ours.rate(small, 0.5) == pytest.approx(0.02 * 0.5**4)
    assert ours.rate(large, 0.5) == pytest.approx(0.02 * 0.5**0.25)
    assert spos.rate(small, 0.5) == spos.rate(large, 0.5) == pytest.approx(0.013)


class TwoOperations(torch.nn.Module):
    """Two classes. The first one's logit is 3 w0 + 1 w1, with the weights of the first edge."""

    def __init__(self, softmax):
        super().__init__()
        self.softmax = softmax

    def forward(self, images, alpha):
        w = alpha[0].softmax(-1) if self.softmax else alpha[0] * (alpha[0] != 0)
        return torch.stack([3 * w[0] + w[1], 0 * w[0]])[None]


def alpha_gradient(algo, progress):
    run = new_search(algo=algo, primitives=["skip_connect", "avg_pool_3x3"]).fitness
    run.exact = TwoOperations(softmax=algo == "darts")
    run.alpha.detach()[0] = torch.tensor([np.log(3), 0])
    run.alpha_step(progress, [(None, torch.tensor([1]))])
    assert not run.alpha.grad[1:].any()
    return run.alpha.grad[0].tolist()


def test_the_gradient_of_darts_by_hand():
    # The weights are 3/4 and 1/4, so the logit is 2.5, and the loss's slope is its sigmoid.
    # A softmax weight's slope is 3/4 * 1/4, and the two operations differ by 2.
    slope = 1 / (1 + np.exp(-2.5)) * 2 * 3 / 16
    assert alpha_gradient("darts", 0) == pytest.approx([slope, -slope])


def test_the_gradient_of_gdas_by_hand(monkeypatch):
    # Noise of 0 and log 9 makes the odds 3 to 9, so the second operation runs: the logit is 1.
    noise = torch.tensor([1, 1 / 9])
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda x: x.copy_(noise))
    # At a temperature of 2, its soft weight is 3^(1/2) / (1 + 3^(1/2)).
    soft = 3**0.5 / (1 + 3**0.5)
    slope = 1 / (1 + np.exp(-1)) * soft * (1 - soft) / 2
    assert alpha_gradient("gdas", 8 / 9.9) == pytest.approx([-slope, slope], rel=1e-4)


@pytest.mark.parametrize("toy", [SEARCH, DARTS_SEARCH | {"space": "darts"}], ids=["nb201", "darts"])
def test_darts_gets_the_plain_supernets_gradient_from_the_kernels(toy):
    run = new_search(**toy | {"algo": "darts", "init_channels": 8}).fitness
    x, y = torch.randn(6, 3, 8, 8), torch.arange(6) % 3
    (wanted,) = torch.autograd.grad(F.cross_entropy(run.supernet.net(x, run.alpha), y), run.alpha)
    run.alpha_step(0, [(x, y)])
    assert (run.alpha.grad - wanted).norm() < 0.02 * wanted.norm()


def test_gdas_draws_one_operation_an_edge_by_alpha():
    run = new_search(algo="gdas").fitness
    run.alpha.detach()[:] = torch.tensor([1.0, 1, 1, 1, 6]).log()
    torch.manual_seed(0)
    paths = torch.stack([run.mixture(0).detach() for _ in range(500)])
    assert {*paths.unique().tolist()} == {0, 1} and (paths.sum(-1) == 1).all()
    assert paths.mean((0, 1)).tolist() == pytest.approx([0.1] * 4 + [0.6], abs=0.03)


def test_spos_breeds_from_the_best_of_all_generations():
    spos = baselines.SPOS((6, 5), 20, np.random.default_rng(0))
    best = []
    for _ in range(15):
        genes = np.concatenate([spos.survivors(), spos.ask()])
        spos.tell(genes, genes[..., 0].sum(1))
        best.append(spos.scores.max())
        assert len({*spos.scores[:, 0]}) == 4
    assert best == sorted(best) and best[-1] > 5.4


def test_the_published_settings():
    def settings(algo, space, names):
        flags = SearchFlags.resolve({"algo": algo, "space": space})
        return [getattr(flags, name) for name in names.split()]

    sgd = "generations nesterov weight_decay cutout arch_learning_rate"
    assert settings("darts", "darts", sgd) == [50, False, 3e-4, False, 3e-4]
    assert settings("gdas", "nb201", sgd) == [250, True, 5e-4, False, 3e-4]
    assert settings("rsps", "nb201", "sampling pop_size val_images") == ["uniform", 100, 512]
    assert settings("fairnas", "nb201", "sampling supernet_epochs") == ["fair", 200]


def test_the_preset_follows_the_device():
    names = "init_channels", "num_cells", "supernet_image_size"
    on = [
        SearchFlags.resolve({"preset": "single_path"} | x) for x in ({"device": "cpu"}, {"gpu": 0})
    ]
    assert [[getattr(flags, x) for x in names] for flags in on] == [[8, 2, 16], [16, 5, None]]


def test_only_the_supernet_gets_small_images():
    run = new_search(**OURS | {"image_size": 32, "val_images": 7})
    supernet = run.fitness.source.frozen.supernet
    assert supernet.train_images.pixels.shape[2:] == (16, 16) and len(supernet.valid_images) == 7
    means = F.avg_pool2d(run.data.splits["train"].pixels.float(), 2)
    assert (supernet.train_images.pixels - means).abs().max() <= 0.5


def test_the_score_is_the_negative_loss_with_each_batchs_own_statistics_and_a_bonus():
    frozen = new_search(**OURS | {"size_weight": 2}).fitness.source.frozen
    images, cell = frozen.supernet.valid_images, genotypes.parse(CELL_201)
    x, y = next(images.batches([torch.arange(len(images))]))
    loss = F.cross_entropy(frozen.net.train()(x, torch.Tensor(NB201.encode(cell))), y).item()
    assert frozen.validation_scores([cell]) == pytest.approx([-loss], rel=1e-4)
    largest = genotypes.Genotype201(("nor_conv_3x3",) * 6)
    share = frozen.size_of(NB201.encode(cell))
    (whole,) = frozen.size_bonuses([largest])
    assert whole > 0 and frozen.score(CELL_201) == pytest.approx(share * whole - loss, rel=1e-4)


def test_minutes_end_the_training_and_the_evolution(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks))
    search(**usable(OURS | {"minutes": 1, "generations": 1000}), save="run")
    history = read_history(Path("run"))
    seconds = [line["train_seconds"] + line["fitness_seconds"] for line in history]
    assert 51 <= sum(line["train_seconds"] for line in history) < 55
    assert sum(seconds[:-1]) < 60 <= sum(seconds)
    before = weights("run")
    search(resume="run", minutes=2)  # the supernet stays frozen
    assert len(read_history(Path("run"))) > len(history)
    torch.testing.assert_close(weights("run"), before, atol=0, rtol=0)


def test_limits_and_costs():
    more = {"algo": "nevonas", "objectives": "accuracy params", "max_params": 0.3}
    front = search(**OURS | more, save="run")["front"]
    assert front and all(x["params"] <= 3e5 for line in populations("run") for x in line)


@pytest.mark.parametrize(
    "first",
    [OURS, SEARCH, usable(SEARCH | {"algo": "gdas"}), DARTS_SEARCH | {"decode_k": 3}],
    ids=["ours", "paper", "gdas", "darts"],
)
def test_a_trained_supernet_is_an_input(first):
    search(**first, save="first", seed=5)
    before, frozen = Path("first/checkpoint.pt").read_bytes(), checkpoints.load_supernet("first")
    for n, algo in enumerate(["surrogate", "spos"]):
        search(supernet="first", algo=algo, max_queries=6, pop_size=4, seed=n, save=algo)
        members = [member for line in populations(algo) for member in line]
        assert 2 <= len({x["genotype"] for x in members}) <= 6
        assert [frozen.score(x["genotype"]) for x in members] == [x["fitness"] for x in members]
        assert stored_splits(algo) == stored_splits("first")
    assert Path("first/checkpoint.pt").read_bytes() == before
    if "algo" not in first:
        last = populations("first")[-1]
        assert [frozen.score(x["genotype"]) for x in last] == [x["fitness"] for x in last]
    cell = members[0]["genotype"]
    assert checkpoints.load_supernet("spos").score(cell) == frozen.score(cell)


@pytest.mark.parametrize("algo", ["darts", "gdas"])
def test_alpha_can_be_learnt_on_frozen_weights(algo):
    search(**OURS, save="first")
    search(supernet="first", algo=algo, generations=1, save="second")
    learnt = [name for name in weights("first") if name.endswith(("weight", "bias"))]
    assert all(torch.equal(weights("first")[x], weights("second")[x]) for x in learnt)
    assert torch.load("second/checkpoint.pt")["adam"]["state"][0]["step"] > 0


def test_a_supernet_keeps_to_its_own_images():
    image_folder("set", count=20)
    toy = {name: x for name, x in OURS.items() if name != "max_images"}
    search(**toy | {"dataset": "set", "train_portion": 0.7}, save="first")
    shutil.move("set", "moved")
    search(supernet="first", dataset="moved", **EVOLUTION, save="second")
    assert stored_splits("second") == stored_splits("first")
    with pytest.raises(ValueError, match=r"changed|not the images"):
        search(supernet="first", dataset=image_folder("other", count=20, seed=1), **EVOLUTION)


def test_a_search_does_not_continue_on_other_weights():
    search(**SEARCH, save="first")
    search(supernet="first", **EVOLUTION, save="second")
    search(resume="second", generations=3)
    search(resume="first", generations=3)
    with pytest.raises(ValueError, match="have changed"):
        search(resume="second", generations=4)


@pytest.mark.parametrize("space", [DARTS, NB201], ids=["darts", "nb201"])
def test_a_bare_state_dict(space):
    net = space.supernet(4, 4, 3 if space is DARTS else 2)
    data = {name: SEARCH[name] for name in ("dataset", "max_images", "image_size")}
    classes = len(new_search().data.spec.classes)
    net.classifier = torch.nn.Linear(net.classifier.in_features, classes)
    state = {f"module.{key}": x for key, x in net.state_dict().items()}
    torch.save(state, "weights.pt")
    frozen = checkpoints.load_supernet("weights.pt", **data)
    torch.testing.assert_close(frozen.net.state_dict(), net.state_dict())
    assert 0 <= frozen.score("EvNAS_A" if space is DARTS else CELL_201) <= 100
    del state["module.classifier.bias"]
    torch.save(state, "weights.pt")
    with pytest.raises(ValueError, match=r"lacks classifier\.bias"):
        checkpoints.load_supernet("weights.pt", **data)


def test_a_sampler_from_python_is_needed_again_to_resume():
    def two(space, rng):
        return samplers.uniform(space, rng) * 2

    with pytest.raises(KeyboardInterrupt):
        search(**OURS, sampling=two, save="run", log=stopping_at(1))
    with pytest.raises(ValueError, match=r"two\(\): pass it again"):
        search(resume="run")
    found = search(resume="run", sampling=two)
    assert "--sampling two" in utils.read_json(Path("run/config.json"))["code"]["own"]
    assert checkpoints.load_supernet("run").score(found["genotype"]) == found["fitness"]


def test_a_subclass_s_loss_trains_the_paths(monkeypatch):
    class Raised(train_search.Supernet):
        def loss(self, alpha, images, labels):
            return 100 + super().loss(alpha, images, labels)

    monkeypatch.setattr(train_search, "Supernet", Raised)
    assert Pretraining(new_search(**OURS).fitness.source.frozen.supernet).epoch() > 100


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling": "heavy"}, "one of population, uniform"),
        ({"sampling": lambda space, rng: np.zeros(3)}, "a list of paths"),
        ({"sampling": "uniform", "decode_k": 2}, "mixes nothing"),
        ({"sampling": "uniform", "race": True}, "--race would have no effect"),
        ({"sampling": "uniform", "backend": "record_edits"}, "path changes"),
        ({"sampling": "uniform", "preset": "authors"}, "the papers' supernet"),
        ({"sampling": "population", "max_queries": 5}, "scores are fixed"),
        ({"sampling": "population", "minutes": 1}, "--minutes needs"),
        ({"supernet_epochs": 3}, "no supernet is trained before"),
        ({"size_weight": 1}, "not frozen"),
        ({"algo": "darts"}, "--pop_size would have no effect"),
        ({"algo": "gdas", "fitness": "proxy"}, "needs --fitness supernet"),
        ({"algo": "spos", "objectives": "accuracy params"}, "one objective"),
        ({"algo": "enas"}, "darts, gdas, rsps"),
        ({"supernet": "nowhere"}, "has no weights"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        search(**SEARCH | settings)
    assert not Path("runs").exists()


def test_what_contradicts_a_supernet_is_refused():
    search(**SEARCH, save="first")
    for name, value in {"init_channels": 4, "train_portion": 0.6, "sampling": "fair"}.items():
        with pytest.raises(ValueError, match=f"--{name} {value} contradicts"):
            search(supernet="first", **{name: value})
    with pytest.raises(ValueError, match="frozen"):
        search(supernet="first", learning_rate=0.1)
    search(fitness="params", space="nb201", **EVOLUTION, save="no_supernet")
    with pytest.raises(ValueError, match="holds no supernet"):
        search(supernet="no_supernet")
