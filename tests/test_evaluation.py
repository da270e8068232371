"""Steering a training, and figures that can be believed."""

import collections
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import checkpoints
import evaluate
import genotypes
import model
import train_final
from loading import image_files, splitting
from runtime import batches, testing
from runtime.datasets import Use
from runtime.flags import DataFlags
from runtime.run_folder import read_history
from support import CELL_201, TRAIN, image_folder, load_data, refusal, weights
from train_final import train

pytestmark = pytest.mark.usefixtures("_unchecked")

CPU = torch.device("cpu")
SMALL = TRAIN | {"arch": CELL_201, "max_images": None}


def count_tested(**settings):
    return np.sum(evaluate.evaluate(weights="run", **settings)["confusion"])


def test_keep_best_keeps_the_epoch_that_validates_best_and_resumes_from_the_last(monkeypatch):
    def scripted(net, images, batch_size, outcomes=testing.outcomes):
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
        image_folder(f"set/{split}", count=count)
    right, stops, states = [3, 9, 5, 4] * 2, [1, 1, 0], []
    monkeypatch.setattr(testing, "outcomes", scripted)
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
    assert "a class: from 8 (1) to 32 (0)" in capsys.readouterr().out


def test_floats_are_padded_with_their_mean_or_not_at_all():
    np.savez("set.npz", x=np.tile([-5.0, 3.0], (20, 8, 4)), y=np.arange(20) % 2)
    images = load_data(DataFlags(dataset="set.npz"), CPU, "darts").splits["train"]
    for crop, values in (True, {-1, 0, 1}), (False, {-1, 1}):
        x, _ = next(images.batches([torch.arange(16)], batches.Augmentation(False, 0, crop)))
        assert set(x.round(decimals=3).flatten().tolist()) == values


@pytest.mark.pictures
def test_class_figures_are_those_counted_from_predictions(capsys):
    image_folder("set/train", "abc", 8)
    image_folder("set/test", "abc", 5)
    Path("set/test/b/0.png").unlink()
    train(**SMALL | {"dataset": "set", "epochs": 2}, save="run")
    capsys.readouterr()
    evaluate.main("--weights run --json --dataset set --predict set/test --latency".split())
    found = json.loads(capsys.readouterr().out)
    pairs = collections.Counter((Path(f).parent.name, x) for f, x in found["predictions"].items())
    assert found["confusion"] == [[pairs[true, said] for said in "abc"] for true in "abc"]
    assert found["per_class"] == {
        x: 100 * pairs[x, x] / n for x, n in zip("abc", (5, 4, 5), strict=True)
    }
    assert found["balanced"] == pytest.approx(sum(found["per_class"].values()) / 3)
    best = checkpoints.load("run").probabilities(found["predictions"]).amax(1)
    assert [*found["confidences"].values()] == pytest.approx(best.tolist())
    assert found["latency"] > 0 and Path("run/confusion.png").exists()


def test_trained_images_are_never_tested_on_and_new_ones_all_are():
    def split(name):
        found = splitting.open_splits(DataFlags(dataset="set"), Use())
        return set(image_files.paths(found.splits[name]))

    image_folder("set", "abc", 30)
    train(**SMALL | {"dataset": "set"}, save="run")
    trained, held_out = split("train"), split("test")
    assert count_tested() == 18
    for n in range(8):
        Image.new("RGB", (8, 8), (n, 9, 9)).save(f"set/a/00{n}.png")
        assert len(split("test") ^ held_out) <= 2
        held_out = split("test")
    assert held_out & trained  # by today's draw, which the run's own splits overrule
    assert count_tested() == 18 + len({path for path in held_out if "/00" in path})
    shutil.copytree("set", "copy")
    assert count_tested(dataset="copy") == 18 + 8
    image_folder("new", "ac", 7, shape=(9, 9, 3))
    image_folder("only/test", "b", 4, shape=(9, 9, 3))
    assert (count_tested(dataset="new"), count_tested(dataset="only")) == (14, 4)


@pytest.mark.parametrize("kind", [np.uint8, np.float32, np.int64])
def test_one_scale_for_training_testing_and_predicting(kind):
    x, y = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3)), np.arange(12) % 2
    np.savez("set.npz", x_train=x.astype(kind), y_train=y, x_test=x.astype(float), y_test=y)
    splits = load_data(DataFlags(dataset="set.npz"), CPU, "darts").splits
    assert torch.equal(splits["test"].pixels, splits["train"].pixels)
    train(**SMALL | {"dataset": "set.npz"}, save="run")
    wanted = (net := checkpoints.load("run")).probabilities(x.astype(np.uint8))
    for same in x, x.astype(float), torch.tensor(x) + 1e-4, *[x / 255] * (kind == np.uint8):
        torch.testing.assert_close(net.probabilities(same), wanted)


def test_fine_tuning_keeps_the_image_size():
    train(**SMALL | {"max_images": 10, "image_size": 12}, save="first")
    for name, size, side in ("kept", {}, 12), ("told", {"image_size": 8}, 8):
        train(weights="first", dataset="shapes", max_images=10, epochs=1, save=name, **size)
        assert checkpoints.load(name).spec.shape == (3, side, side)


def test_a_checkpoint_with_a_hole_is_refused_and_thops_counts_are_not():
    state = model.NetworkCIFAR(16, 10, 3, False, genotypes.DARTS_V2).state_dict()
    state |= {key: torch.zeros(1) for key in ("total_ops", "cells.0.total_params")}
    torch.save(state, "net.pt")
    assert checkpoints.load("net.pt", "DARTS_V2").blueprint.depth == 3
    content = bytearray(Path("net.pt").read_bytes())
    start = content.index(state["classifier.weight"].numpy().tobytes())
    content[start : start + 8192] = bytes(8192)
    Path("net.pt").write_bytes(content)
    assert "damaged" in refusal(evaluate.main, "--weights", "net.pt", "--arch", "DARTS_V2")


def test_an_unreadable_file_does_not_stop_predictions(capsys):
    train(**SMALL | {"dataset": image_folder("set")}, save="run")
    Path("set/a/0.png").write_text("no picture")
    found = evaluate.evaluate(weights="run", predict=["set"])
    assert len(found["predictions"]) == 11 and found["unreadable"] == ["set/a/0.png"]
    assert "cannot read the image set/a/0.png" in capsys.readouterr().out
