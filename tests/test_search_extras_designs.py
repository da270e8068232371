"""Tests of search_extras/designs.py."""

import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import checkpoints
import evaluate
import experiment
import genotypes
import model
import networks
import train_final
import utils
from networks import pooled
from search_extras.trials import Trials
from stand_ins import Graph, pretend_cuda
from support import SEARCH, TRAIN, image_folder, noise_images, npz, refusal, weights, words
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


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


def test_the_recipe_is_recorded_and_replayed(monkeypatch):
    settings = QUICK | {"arch": "PlainCNN", "init_channels": 2, "batch_size": 8, "image_size": 8}
    train_final.train(**settings, backend="plain", save="plain")
    pretend_cuda(monkeypatch)
    train_final.train(**settings, save="replayed")
    assert Graph.replays == 3 and config("plain")["orthogonal"]
    torch.testing.assert_close(weights("replayed"), weights("plain"), atol=1e-2, rtol=1e-2)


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
    assert (found["training"] | {"epochs": 1, "warmup_epochs": 1}).items() <= config("run").items()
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
    assert (config("run")["layers"], config("run")["batch_size"]) == (5, 64)


def test_refusals():
    assert "no network is within" in refusal(main, *words(OWN), "--max_params", 1e-5)
    assert not Path("runs").exists()
    assert "NAS-Bench-201 cells" in refusal(train_final.main, *words(TRAIN), "--skeleton", "plain")


def test_a_shorter_training_has_a_shorter_warm_up():
    train_final.train(**QUICK | {"epochs": 3}, arch="PlainCNN", init_channels=2, save="run")
    assert config("run")["warmup_epochs"] == 1  # and not 5, as of its own 30 epochs


def test_each_whole_network_is_timed_as_it_is(monkeypatch):
    monkeypatch.setattr("backends.latency.milliseconds", lambda net, *_: model.count_params(net))
    found = search(**OWN | {"finalists": 3, "finalist_steps": 1}, objectives="accuracy latency")
    assert all(one["latency"] == one["params"] for one in [found, *found["finalists"]])


def test_rare_classes_and_limits_leave_the_verdict_true(monkeypatch):
    monkeypatch.setattr("search_extras.trials.Trials._train", lambda *_: [0.1, 100.0])
    npz(noise_images(400, 8, 8), np.arange(400) < 20)
    own = {"dataset": "set.npz", "max_images": None, "finalists": 2, "max_params": 0.002}
    verdict = search(**OWN | own, no_flip=True)["verdict"]
    assert verdict.endswith("highest validation accuracy of those within the limits.")
