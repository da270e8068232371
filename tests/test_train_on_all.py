"""Tests of --train_on_all, and of the recipe that a fine-tuning inherits."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import evaluate
import experiment
import train_final
import train_imagenet
import utils
import visualize
from runtime.run_files import read_history
from support import TRAIN, TRAIN_201, image_folder, refusal, stored_splits, words
from train_final import train

pytestmark = pytest.mark.usefixtures("_unchecked")
ON_SET = TRAIN_201 | {"dataset": "set", "max_images": None, "no_flip": True}


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


@pytest.mark.pictures
@pytest.mark.parametrize("splits", [[""], ["train", "val", "test"]])
def test_it_trains_on_every_image_and_later_runs_know_that(splits, capsys):
    for seed, split in enumerate(splits):
        image_folder(f"set/{split}", count=10, seed=seed)
    train(**ON_SET | {"epochs": 2}, arch="PlainCNN", save="tested")
    capsys.readouterr()
    result = train(arch="tested", dataset="set", train_on_all=True, epochs=2, save="all")
    assert "top-1" not in capsys.readouterr().out and Path("all/training.png").exists()
    assert not [name for name in [*result, *read_history(Path("all"))[-1]] if "top" in name]
    assert {k: len(x) for k, x in stored_splits("all").items()} == {"train": 20 * len(splits)}
    assert config("all")["orthogonal"] and len(train(resume="all", epochs=3)) == len(result)

    shutil.copy("all/checkpoint.pt", "alone.pt")
    for weights in "all", "alone.pt":
        assert "trained on all of the images" in refusal(evaluate.main, "--weights", weights)
    assert "trained on" in refusal(train_final.main, "--weights", "all", "--dataset", "set")
    assert "no accuracy" in refusal(visualize.main, "tested", "all", "both.png")
    train(arch="all", dataset="set", epochs=1, save="again")  # from scratch, so it may test
    assert stored_splits("again") == stored_splits("tested")

    image_folder("new", count=3, seed=9)
    for name in "ab":
        shutil.copytree(f"new/{name}", f"set/{splits[-1]}/{name}/new")
    for dataset in "new", None:
        assert np.sum(evaluate.evaluate(weights="all", dataset=dataset)["confusion"]) == 6


def test_images_that_are_read_as_the_training_goes():
    settings = TRAIN | {"dataset": image_folder("set"), "image_size": 16, "no_flip": True}
    assert "top1" not in train_imagenet.train(**settings, workers=0, train_on_all=True, save="all")
    assert len(stored_splits("all")["train"]) == 12


def test_it_is_refused_where_images_must_be_held_out():
    flags = [*words(TRAIN), "--train_on_all"]
    assert "published splits" in refusal(train_final.main, *flags)
    assert "--keep best" in refusal(train_final.main, *flags, "--keep", "best")
    assert "leave out" in refusal(experiment.main, "compare", "--arch", "ResNet", "--train_on_all")
    assert "leave out" in refusal(
        experiment.main, "custom", "--settings", "", "--train=--train_on_all"
    )


@pytest.mark.parametrize("weights", ["first", "alone.pt"])
def test_a_fine_tuning_keeps_the_recipe_but_for_the_given_flags(weights):
    image_folder("set")
    recipe = {"epochs": 4, "warmup_epochs": 2, "label_smooth": 0.2, "cutout": True}
    train(**ON_SET | recipe, arch="PlainCNN", save="first")
    shutil.copy("first/checkpoint.pt", "alone.pt")
    names = train_final.TrainFlags.with_extensions().describing("recipe")
    wanted = {name: config("first")[name] for name in names}
    train(weights=weights, dataset="set", save="same")
    assert wanted.items() <= config("same").items() and wanted["orthogonal"]
    train(weights="same", dataset="set", epochs=2, learning_rate=0.001, save="short")
    changed = {"epochs": 2, "warmup_epochs": 1, "learning_rate": 0.001}
    assert (wanted | changed).items() <= config("short").items()
