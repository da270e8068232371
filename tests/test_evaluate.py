"""Tests of evaluate.py."""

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
from loading import image_files, splitting
from runtime.datasets import DataRequest
from support import (
    CELL_201,
    CPU,
    TRAIN_201,
    ImageRunFlags,
    image_folder,
    load_data,
    refusal,
)
from train_final import train

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = TRAIN_201 | {"arch": CELL_201, "max_images": None}


def count_tested(**settings):
    return np.sum(evaluate.evaluate(weights="run", **settings)["confusion"])


@pytest.mark.pictures
def test_class_figures_are_those_counted_from_predictions(capsys):
    image_folder("set/train", "abc", 8)
    image_folder("set/test", "abc", 5, seed=1)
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


def test_its_own_data_keeps_its_test_split_and_of_other_data_all_new_images_count():
    def split(name):
        found = splitting.open_splits(ImageRunFlags(dataset="set"), DataRequest())[0]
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
    assert count_tested() == 18
    shutil.copytree("set", "copy")
    assert count_tested(dataset="copy") == 18 + 8
    image_folder("new", "ac", 7, shape=(9, 9, 3))
    image_folder("only/test", "b", 4, shape=(9, 9, 3))
    assert (count_tested(dataset="new"), count_tested(dataset="only")) == (14, 4)


@pytest.mark.parametrize("kind", [np.uint8, np.float32, np.int64])
def test_one_scale_for_training_testing_and_predicting(kind):
    x, y = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3)), np.arange(12) % 2
    np.savez("set.npz", x_train=x.astype(kind), y_train=y, x_test=x[:, ::-1] * 1.0, y_test=y)
    splits = load_data(ImageRunFlags(dataset="set.npz"), CPU, "darts").splits
    assert torch.equal(splits["test"].pixels.flip(2), splits["train"].pixels)
    train(**SMALL | {"dataset": "set.npz"}, save="run")
    wanted = (net := checkpoints.load("run")).probabilities(x.astype(np.uint8))
    for same in x, x.astype(float), torch.tensor(x) + 1e-4, *[x / 255] * (kind == np.uint8):
        torch.testing.assert_close(net.probabilities(same), wanted)


def test_an_unreadable_file_does_not_stop_predictions(capsys):
    train(**SMALL | {"dataset": image_folder("set")}, save="run")
    Path("set/a/0.png").write_text("no picture")
    found = evaluate.evaluate(weights="run", predict=["set"])
    assert len(found["predictions"]) == 11 and found["unreadable"] == ["set/a/0.png"]
    assert "cannot read the image set/a/0.png" in capsys.readouterr().out


def test_sizes_need_no_data(capsys):
    evaluate.main(["--arch", "evnas-a", "--dataset", "imagenet", "--json"])
    assert json.loads(capsys.readouterr().out) == {"params": 5_136_640, "madds": 569_701_440}
    assert evaluate.evaluate(arch="EvNAS_A", dataset="cifar100")["params"] == 3_678_400


def test_new_images_get_class_names(capsys):
    folder = image_folder("images", ["dark", "=bright $x$"], count=20)
    train(**TRAIN_201 | {"dataset": folder, "epochs": 10}, arch=CELL_201, save="run")
    named = evaluate.evaluate(weights="run", predict=[folder])["predictions"]
    assert len(named) == 40
    assert sum(Path(file).parent.name == name for file, name in named.items()) > 32
    Path("bad.png").write_text("no picture")
    assert "bad.png" in refusal(evaluate.main, "--weights", "run", "--predict", "bad.png")
