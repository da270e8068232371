"""Tests of evaluate.py."""

import collections
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import checkpoints
import evaluate
import visualize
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
    assert Path("run/mistakes.csv").exists() and Path("run/mistakes.png").exists()


@pytest.mark.pictures
def test_the_mistakes_and_precisions_are_those_counted_from_predictions():
    classes = ["=1+1", "$é$"]
    image_folder("set/train", classes, 12)
    image_folder("set/test", classes, 5, seed=1)
    for n in range(3):  # wrong labels
        Path(f"set/test/{classes[0]}/{n}.png").rename(f"set/test/{classes[1]}/wrong{n}.png")
    train(**SMALL | {"dataset": "set", "epochs": 8, "as_is": True}, save="run")
    result = evaluate.evaluate(weights="run", predict="set/test", mistakes="wrong.csv")
    said = {Path(file).relative_to("set"): x for file, x in result["predictions"].items()}
    wrong = [file for file in said if file.parent.name != said[file]]
    wrong.sort(key=lambda file: -result["confidences"][f"set/{file}"])
    with Path("wrong.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [Path(row["image"]) for row in rows] == wrong and len(wrong) >= 3
    for row, file in zip(rows, wrong, strict=True):
        assert not row["prediction"].startswith("=") and not row["class"].startswith("=")
        assert (row["class"].lstrip("'"), row["prediction"].lstrip("'")) == (
            file.parent.name,
            said[file],
        )
        assert float(row["confidence"]) == pytest.approx(
            result["confidences"][f"set/{file}"], abs=1e-3
        )
    for name in set(said.values()):
        are_right = [file.parent.name == name for file in said if said[file] == name]
        assert result["precision"][name] == pytest.approx(100 * np.mean(are_right))
    assert Image.open("wrong.png").width > 400 and not Path("run/mistakes.csv").exists()
    assert "must end in .csv" in refusal(evaluate.main, "--weights", "run", "--mistakes", "x.png")


@pytest.mark.pictures
@pytest.mark.parametrize("channels", [0, 1, 5])
def test_a_contact_sheet_of_measurements_or_of_nothing(channels):
    images = [np.random.default_rng(0).normal(0, 50, (channels, 8, 20))] * bool(channels)
    mistakes = [{"class": "a" * 99, "prediction": "b", "confidence": 0.5}] * len(images)
    visualize.draw_mistakes(mistakes, images, "sheet.png")
    shades = np.unique(np.array(Image.open("sheet.png").convert("L"))[60:])
    assert (len(shades) > 50) == bool(channels)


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
