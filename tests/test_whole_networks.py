"""What --preset own chooses beyond the cell, and how that choice reaches the other scripts."""

import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import backends
import checkpoints
import evaluate
import experiment
import genotypes
import model
import networks
import train_final
import utils
from networks import muon, pooled
from runtime import batches
from runtime.training import Work
from search_extras.trials import Trials
from stand_ins import Graph, pretend_cuda
from support import CELL_201, SEARCH, TRAIN, image_folder, refusal, weights, words
from train_search import SearchFlags, main, search

pytestmark = pytest.mark.usefixtures("_unchecked")
OWN = SEARCH | {
    "preset": "own",
    "pop_size": 6,
    "generations": 1,
    "finalists": 3,
    "finalist_steps": 2,
}
QUICK = {"dataset": "shapes", "max_images": 40, "epochs": 1}
CPU = torch.device("cpu")


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


def test_plain_cnn_is_the_usual_six_convolutions():
    def block(C_in, C_out, pool=False):
        conv = nn.Conv2d(C_in, C_out, 3, padding=1, bias=False)
        return [conv, *[nn.MaxPool2d(2)] * pool, nn.BatchNorm2d(C_out), nn.ReLU()]

    widths = [(3, 16), (16, 32, True), (32, 32), (32, 64, True), (64, 64, True), (64, 64)]
    layers = [layer for one in widths for layer in block(*one)]
    theirs = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    ours = pooled.Network(networks.CONVOLUTION, "plain", "max", (16, 1), (3, 10))
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    x = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(ours(x)[0], theirs(x))
    assert evaluate.evaluate(arch="PlainCNN") == model.sizes(ours, (3, 32, 32))


@pytest.mark.parametrize("seed", range(12))
def test_a_cell_without_its_dead_edges_is_the_papers_cell(seed):
    cell = genotypes.derive_201(
        np.random.default_rng(seed).random((6, 5)) + np.array([0.3, 0, 0, 0, 0])
    )
    theirs, ours = model._Cell201(cell, 4).eval(), pooled._Cell(cell, 4).eval()
    for op, (*edge, _) in zip(ours.ops, ours.edges, strict=True):
        op.load_state_dict(theirs._ops[genotypes.EDGES_201.index(tuple(edge))].state_dict())
    x = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("skeleton", pooled.SKELETONS)
def test_the_fast_path_on_each_skeleton(skeleton):
    torch.manual_seed(0)
    net = pooled.Network(genotypes.parse(CELL_201), skeleton, "mean", (8, 2), (1, 5))
    errors = backends.check.errors(backends.Cpu, net, Work(CPU, (1, 19, 28)))
    assert errors["logits"] < 1e-4 and errors["gradients"] < 0.02


def test_an_orthogonalised_gradient_keeps_its_directions_and_evens_their_sizes():
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(8, 30), full_matrices=False)
    found = u.T @ muon._orthogonal(u @ torch.logspace(0, -1.3, 8).diag() @ v) @ v.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < found.diag().min() < found.diag().max() < 1.25


@pytest.mark.parametrize("second", [[0.0, 0.0, 5.0], [0.0, 0.0, float("inf")]])
def test_two_steps_of_muon_by_hand(second):
    net = torch.nn.Sequential(*(torch.nn.Conv2d(3, out, 1, bias=False) for out in (3, 1)))
    first, weight = net.parameters()
    sgd = torch.optim.SGD([first, weight], 0.1)
    sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    muon.orthogonalise(sgd, net)
    start, weight.data = first.detach().clone(), torch.tensor([2.0, 0, 0]).view_as(weight)
    for grad in ([0.0, 10.0, 0.0], second):
        first.grad, weight.grad = torch.ones_like(first), torch.tensor(grad).view_as(weight)
        sgd.step()
    # A single row's update is its direction. Three iterations take its length from 1 to 0.7207.
    length, unit = 2.8 * 0.1 * 0.7207, lambda *x: torch.tensor(x) / torch.tensor(x).norm()
    nesterov = unit(0, 0.6 * 0.6 * 10, 1.6 * 5) if second[2] == 5 else unit(0, 1.0, 0)
    expected = unit(1, -length, 0) - length * nesterov
    torch.testing.assert_close(weight.detach().flatten(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(first.detach(), start - 0.2)


def test_the_recipe_is_recorded_and_replayed(monkeypatch):
    settings = QUICK | {"arch": "PlainCNN", "init_channels": 2, "batch_size": 8, "image_size": 8}
    train_final.train(**settings, backend="plain", save="plain")
    pretend_cuda(monkeypatch)
    train_final.train(**settings, save="replayed")
    assert Graph.replays == 3 and config("plain")["orthogonal"]
    torch.testing.assert_close(weights("replayed"), weights("plain"), atol=1e-2, rtol=1e-2)


def test_a_crop_can_repeat_the_edge():
    x = torch.ones(64, 1, 8, 8)
    black = torch.zeros(1, 1, 1)
    assert batches.crop(x, 2, black, True).min() == 1 > batches.crop(x, 2, black).min()


@pytest.mark.parametrize(
    ("given", "whole"),
    [
        ({}, True),
        ({"final_channels": 8}, False),
        ({"table": "t.csv"}, False),
        ({"preset": "fast", "finalists": 3}, False),
    ],
)
def test_when_the_whole_network_is_chosen(given, whole):
    assert SearchFlags.resolve({"preset": "own"} | given).chooses_network == whole


@pytest.mark.pictures
def test_from_a_search_to_an_exported_network(capsys):
    found = search(**OWN | {"max_params": 0.01}, no_flip=True, save="search")
    closing = capsys.readouterr().out.partition("Validation accuracy")[2]
    assert "the winner" in closing and "a plain CNN" in closing and "novelty" not in closing
    assert len(closing.splitlines()) < 15 and genotypes.parse(found["genotype"])
    command = shlex.split(closing.splitlines()[-1])[2:]
    assert command == ["--arch", "search", "--dataset", "shapes"]
    train_final.main([*command, *words(QUICK), "--save", "run"])
    assert "4 steps are too few" in capsys.readouterr().out
    assert (found["training"] | {"epochs": 1}).items() <= config("run").items()
    assert config("run")["no_flip"] and config("run")["image_size"] == 8
    trained = train_final.train(resume="run", epochs=2)
    assert (trained["params"], trained["madds"]) == (found["params"], found["madds"])
    assert found["params"] <= 10_000
    assert evaluate.evaluate(arch="search", dataset="shapes")["madds"] == found["madds"]
    assert evaluate.evaluate(weights="run")["top1"] == trained["top1"]
    assert Path("search/cell.png").exists() and Path("run/cell.png").exists()
    tuned = train_final.train(
        weights="run", **QUICK | {"dataset": image_folder("set")}, save="tuned"
    )
    assert config("tuned")["skeleton"] == found["training"]["skeleton"] and tuned["params"] < 10_000
    narrow = train_final.train(arch="search", **QUICK, init_channels=8, num_cells=1)
    assert narrow["params"] > found["params"]
    (classifier := checkpoints.load("run")).export_onnx("net.onnx")
    x = torch.randn(3, 3, 8, 8)
    (logits,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": x.numpy()})
    np.testing.assert_allclose(logits, classifier.net(x)[0].detach(), atol=1e-4)
    experiment.main(["compare", "--arch", "search", *words(QUICK), "--seeds", "0"])
    rows = [config(path) for path in sorted(Path("runs/compare").glob("*/seed0"))]
    assert rows[0]["init_channels"] == found["training"]["init_channels"]
    assert [row["orthogonal"] for row in rows] == [True] * 3 and rows[2]["skeleton"] == "plain"


@pytest.mark.parametrize(("limit", "wins"), [(None, True), (0.05, False)])
def test_the_plain_cnn_can_win_at_the_real_size_unless_it_is_too_large(limit, wins, monkeypatch):
    def trained(trials, member, seed, steps):
        assert trials.train.spec.shape == (3, 40, 40)
        return [1, 95 if member is trials.finalists[1] else 40]

    monkeypatch.setattr(Trials, "_train", trained)
    settings = OWN | {"dataset": image_folder("set", "abcd", 50, (40, 40, 3)), "finalists": 12}
    found = search(**settings | {"image_size": None, "max_images": None}, max_params=limit)
    assert (networks.PLAIN_CNN.items() <= found["training"].items()) == wins
    assert found["params"] <= 1e6 * (limit or 1) and found["fitness"] > 0
    chosen = [member["training"] for member in found["finalists"]]
    assert {x["skeleton"] for x in chosen} == {"papers", *pooled.SKELETONS}
    assert all(
        len({x[name] for x in chosen}) > 1 for name in ("head", "init_channels", "num_cells")
    )


def test_in_the_darts_space_it_chooses_a_size_and_a_recipe():
    found = search(
        **OWN | {"space": "darts", "layers": 3, "finalists": 1, "max_madds": 0.3}, save="search"
    )
    train_final.train(arch="search", **QUICK, save="run")
    assert utils.read_json(Path("run/result.json"))["madds"] == found["madds"] <= 300_000
    assert (config("run")["layers"], config("run")["batch_size"]) == (5, 10)


def test_refusals():
    assert "no network is within" in refusal(main, *words(OWN), "--max_params", 1e-5)
    assert not Path("runs").exists()
    assert "NAS-Bench-201 cells" in refusal(train_final.main, *words(TRAIN), "--skeleton", "plain")
