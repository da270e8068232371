"""Tests of train_final.py."""

import collections
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import checkpoints
import evaluate
import genotypes
import train_final
import train_imagenet
from runtime import batches, evaluation
from runtime.run_files import read_history
from support import (
    CELL_201,
    TRAIN,
    TRAIN_201,
    finish,
    image_folder,
    load_data,
    refusal,
    start,
    torchrun,
    wait_for,
    weights,
    words,
)
from train_final import TrainFlags, train
from train_imagenet import ImageNetFlags

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = TRAIN_201 | {"arch": CELL_201, "max_images": None}


def test_keep_best_keeps_the_epoch_that_validates_best_and_resumes_from_the_last(monkeypatch):
    def scripted(net, images, batch_size, outcomes=evaluation.outcomes):
        found = outcomes(net, images, batch_size)
        if len(images) == 10:  # val
            found.predicted[:] = np.where(np.arange(10) < right.pop(0), found.labels, -1)
        return found

    def epoch(run, original=train_final.Trainer.epoch):
        if len(run.history) == 3 and not stops.pop():
            raise KeyboardInterrupt
        line = original(run)
        states.append({key: x.clone() for key, x in run.net.state_dict().items()})
        return line

    for split, count in ("train", 10), ("val", 5), ("test", 3):
        image_folder(f"set/{split}", count=count, seed=count)
    right, stops, states = [3, 9, 5, 4] * 2, [1, 1, 0], []
    monkeypatch.setattr(evaluation, "outcomes", scripted)
    monkeypatch.setattr(train_final.Trainer, "epoch", epoch)
    settings = SMALL | {"dataset": "set", "epochs": 4}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, keep="best", save="best")
    found = train(resume="best")
    train(**settings, save="last")
    history = read_history(Path("best"))
    assert [line["val_top1"] for line in history] == [30, 90, 50, 40]
    assert (found["epoch"], found["val_top1"], found["top1"]) == (2, 90, history[1]["top1"])
    torch.testing.assert_close(weights("best"), states[1], atol=0, rtol=0)
    torch.testing.assert_close(weights("last"), states[3], atol=0, rtol=0)


def test_more_epochs_extend_a_finished_training():
    train(**SMALL | {"max_images": 20}, save="run")
    train_final.main(["--resume", "run", "--epochs", "2"])
    assert [line["learning_rate"] for line in read_history(Path("run"))] == pytest.approx(
        [0.1, 0.05]
    )


def test_balancing_draws_each_class_equally(monkeypatch, capsys):
    x, y, drawn = np.random.default_rng(0).random((50, 8, 8)), [0] * 40 + [1] * 10, []
    np.savez("set.npz", x=x, y=y)
    loss = train_final.Trainer.loss
    monkeypatch.setattr(
        train_final.Trainer, "loss", lambda *a: (drawn.extend(a[3].tolist()), loss(*a))[1]
    )
    train(**SMALL | {"dataset": "set.npz"}, balance_classes=True)
    assert collections.Counter(drawn) == {0: 20, 1: 20}
    assert "per class: from 8 (1) to 32 (0)" in capsys.readouterr().out


def test_fine_tuning_keeps_the_image_size():
    train(**SMALL | {"max_images": 10, "image_size": 12}, save="first")
    for name, size, side in ("kept", {}, 12), ("told", {"image_size": 8}, 8):
        train(weights="first", dataset="shapes", max_images=10, epochs=1, save=name, **size)
        assert checkpoints.load(name).spec.shape == (3, side, side)


EVNAS_A = {"arch": str(genotypes.EvNAS_A)}


def test_the_recipes_and_their_rates():
    f = TrainFlags.resolve({})
    assert (f.epochs, f.batch_size, f.init_channels, f.layers) == (600, 96, 36, 20)
    assert (f.weight_decay, f.drop_path_prob, f.auxiliary_weight, f.cutout) == (
        3e-4,
        0.2,
        0.4,
        True,
    )
    assert [f.rate(e) for e in (0, 200, 300)] == pytest.approx([0.025, 0.01875, 0.0125])

    f = TrainFlags.resolve({"arch": CELL_201})
    assert (f.epochs, f.batch_size, f.nesterov, f.weight_decay) == (200, 256, True, 5e-4)
    assert not (f.cutout or f.grad_clip or f.auxiliary)
    assert [f.rate(e) for e in (0, 100)] == pytest.approx([0.1, 0.05])

    f = ImageNetFlags.resolve({})
    assert (f.epochs, f.batch_size, f.init_channels, f.layers) == (250, 256, 48, 14)
    assert (f.weight_decay, f.label_smooth, f.drop_path_prob, f.cutout) == (3e-5, 0.1, 0, False)
    shares = [1, 0.6, 1 / 245, 1 / 245, 1 / 1225]
    assert [f.rate(e) / 0.1 for e in (0, 98, 244, 245, 249)] == pytest.approx(shares)

    f = ImageNetFlags.resolve({"batch_size": 1024, "learning_rate": 0.5})
    warm = [0.5 * (245 - e) / 245 * min(1, (e + 1) / 5) for e in range(7)]
    assert [f.rate(e) for e in range(7)] == pytest.approx(warm)


def test_the_result_is_the_last_epochs_and_evaluate_agrees(monkeypatch):
    result = train(**TRAIN | {"epochs": 2, "max_images": 200}, save="run")
    history = read_history(Path("run"))
    assert [line["epoch"] for line in history] == [1, 2]
    measured = evaluate.evaluate(weights="run/checkpoint.pt")
    assert all(measured[key] == result[key] for key in ("params", "madds", "top1", "top5"))

    scores = iter([90.0, 40.0])
    monkeypatch.setattr("runtime.evaluation.Outcomes.top", lambda *_: {"top1": next(scores)})
    assert train(**TRAIN | {"epochs": 2}, save="falling")["top1"] == 40


def new_trainer(device, **settings):
    flags = TrainFlags.resolve(TRAIN | EVNAS_A | settings)
    return train_final.Trainer(flags, load_data(flags, device, "darts"), device)


def test_the_batch_loop_never_reads_from_the_device_and_drop_path_rises():
    run = new_trainer(torch.device("meta"), epochs=4, max_images=20)
    assert run.train_epoch(3).is_meta
    assert run.net.drop_path_prob == pytest.approx(0.15)
    assert run.net.stem[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_accumulated_steps_are_the_whole_batchs(monkeypatch):
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda bn, x: x)  # its statistics are a part's
    monkeypatch.setattr(batches, "crop", lambda x, *_, **__: x)
    plain = {"no_flip": True, "cutout": False, "backend": "plain"}
    runs = [new_trainer(torch.device("cpu"), accumulate=n, **plain) for n in (1, 3)]
    before = runs[0].net.classifier.bias.clone()
    losses = [run.train_epoch(0) for run in runs]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(run.net.state_dict() for run in runs))
    assert not torch.allclose(before, runs[0].net.classifier.bias)


def test_sigkill_and_resume_give_the_same_weights():
    settings = TRAIN | {"epochs": 8}
    process = start("train_final.py", *words(settings), "--save", "cut")
    wait_for("cut/checkpoint.pt", process)
    process.kill()
    process.communicate()
    assert not Path("cut/result.json").exists()
    train_final.main(["--resume", "cut"])
    train(**settings, save="whole")
    torch.testing.assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_train_survive_a_kill_and_count_each_image_once(shared):
    settings = {"dataset": shared / "data/imagenette_mini", "max_images": 41, "image_size": 32}
    settings |= {"init_channels": 2, "layers": 3, "epochs": 6, "batch_size": 16, "workers": 0}
    settings |= {"learning_rate": 0.02, "device": "cpu", "save": "run", "backend": "plain"}
    process = torchrun("train_imagenet.py", *words(settings), "--resume", "run")
    wait_for("run/checkpoint.pt", process)
    children = subprocess.check_output(["pgrep", "-P", str(process.pid), "-f", "train_imagenet"])
    os.kill(int(children.split()[-1]), signal.SIGKILL)
    output = finish(process)
    assert "resuming run" in output
    history = read_history(Path("run"))
    assert [line["epoch"] for line in history] == [1, 2, 3, 4, 5, 6]
    assert output.count("epoch 6/6") == 1 and "41 test" in output
    alone = evaluate.evaluate(weights="run", workers=0)
    assert (alone["top1"], alone["top5"]) == (history[-1]["top1"], history[-1]["top5"])


def test_two_processes_learn():
    settings = TRAIN_201 | {"dataset": image_folder("images", count=40), "max_images": 80}
    settings |= {"arch": CELL_201, "init_channels": 4, "epochs": 10, "batch_size": 16}
    finish(start("train_final.py", *words(settings), "--save", "run", processes=2))
    assert min(line["loss"] for line in read_history(Path("run"))) < 0.35  # ln 2 is chance


@pytest.mark.parametrize("script", [train_final, train_imagenet], ids=["final", "imagenet"])
def test_fine_tuning_keeps_the_features_and_replaces_the_classifier(script):
    more = {"workers": 0} if script is train_imagenet else {}
    script.train(**TRAIN | more, arch="DARTS_V2", save="first")
    tuned = {"weights": "first", "epochs": 1, "learning_rate": 1e-9, "image_size": 8} | more
    script.train(**tuned, dataset=image_folder("images", "xyz"), save="other")
    script.train(**tuned, dataset="shapes", max_images=20, save="same")
    first, other, same = map(weights, ["first", "other", "same"])
    key = "cells.2.preprocess1.op.1.weight"
    torch.testing.assert_close(other[key], first[key])
    torch.testing.assert_close(same["classifier.weight"], first["classifier.weight"])
    assert len(other["classifier.weight"]) == 3
    assert checkpoints.load("other").spec.classes == ["x", "y", "z"]
    assert "another cell" in refusal(script.main, "--weights", "first", "--arch", "EvNAS_A")


@pytest.mark.usefixtures("_unchecked")
def test_a_default_length_gives_enough_steps(monkeypatch):
    monkeypatch.setattr(train_final, "FEWEST_STEPS", 33)
    toy = {"dataset": "shapes", "max_images": 20, "image_size": 8, "init_channels": 2}
    train(**toy, arch="PlainCNN", save="run")  # whose 30 epochs have one step each
    assert len(read_history(Path("run"))) == 33


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_resumed_run_keeps_its_precision(precision, monkeypatch):
    used = []

    def train_epoch(trainer, epoch):
        used.append(trainer.backend.options.dtype)
        return right(trainer, epoch)

    right = train_final.Trainer.train_epoch
    monkeypatch.setattr(train_final.Trainer, "train_epoch", train_epoch)
    train_final.train(**TRAIN_201, arch=CELL_201, precision=precision, backend="plain", save="run")
    train_final.train(resume="run", epochs=2)
    assert used == 2 * [torch.float32 if precision == "auto" else torch.bfloat16]
