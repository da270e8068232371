"""Tests of loading/parent_run.py."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import experiment
import utils
from support import SEARCH, TRAIN_201, image_folder, save_noise, stored_splits, write_table
from train_final import train
from train_search import search

pytestmark = pytest.mark.usefixtures("_unchecked")
OWN = TRAIN_201 | {"dataset": "set", "max_images": None}
BARE = {"dataset": "set", "epochs": 1, "device": "cpu"}


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


def units(names, week=1):
    save_noise(*(f"images/{week}_{n}.png" for n in names))
    write_table("image,unit,label", (f"{week}_{n}.png,U{n // 4},{n % 2}" for n in names))


@pytest.mark.parametrize("arch", ["search", "search:1"])
def test_a_training_and_a_comparison_treat_the_images_as_their_search_did(arch):
    units(range(40))
    asked = {"groups": "unit", "no_flip": True, "no_crop": True, "resize": "crop"}
    search(
        **SEARCH | {"dataset": "set", "algo": "nevonas", "max_images": None}, **asked, save="search"
    )
    train(**OWN, arch=arch, save="run")
    flags = "--dataset set --seeds 0 --epochs 1 --params 0.001 --num_cells 1 --save compared"
    experiment.main(["compare", "--arch", arch, *flags.split()])
    for folder in "run", *Path("compared").glob("*/seed0"):
        assert asked.items() <= config(folder).items()
        assert sorted(stored_splits(folder)["test"]) == sorted(stored_splits("search")["test"])
    train(**OWN | {"dataset": image_folder("other")}, arch=arch, save="elsewhere")
    assert config("elsewhere")["groups"] is None


def test_new_images_of_known_groups_stay_on_their_groups_side():
    units(range(40))
    train(**OWN, arch="ResNet", groups="unit", save="run")
    shutil.rmtree("set")
    units(range(40), week=7)
    train(**BARE, weights="run", save="tuned")
    before, now = (stored_splits(run)["test"] for run in ("run", "tuned"))
    assert sorted(name.replace("7_", "1_") for name in now) == sorted(before)
    units([n for n in range(40) if f"images/1_{n}.png" not in before], week=8)
    with pytest.raises(ValueError, match=r"trained on all of the images and groups.*--groups none"):
        train(**BARE, weights="run")


def test_a_trainings_folder_means_that_network():
    image_folder("set")
    first = train(**BARE, arch="PlainCNN", init_channels=4, save="run")
    again = train(**BARE, arch="run", save="again")
    assert again | {"folder": "run"} == first and config("again")["orthogonal"]


@pytest.mark.parametrize("batch", ["ab", "Bbd"])
def test_fine_tuning_keeps_the_classes_that_a_batch_lacks(batch):
    def colours(name, classes, seed):
        labels, rng = np.repeat([*classes], 30), np.random.default_rng(seed)
        tints = {"a": (1, 0, 0), "b": (0, 1, 0), "c": (0, 0, 1), "d": (1, 1, 0)}
        x = 150 * np.array([tints[x.lower()] for x in labels])[:, None, None]
        names = np.char.add(labels, "-class")
        np.savez(name, x=(x + rng.integers(100, size=(len(x), 8, 8, 3))).astype("u1"), y=names)
        return np.load(name)["x"]

    x = colours("set.npz", "abc", 0)
    common = {"epochs": 4, "batch_size": 16, "device": "cpu", "no_flip": True}
    train(**common, dataset="set.npz", arch="ResNet", init_channels=4, num_cells=1, save="run")
    colours("batch.npz", batch, 1)
    train(
        **common,
        dataset="batch.npz",
        weights="run",
        learning_rate=0.01,
        merge_spellings=True,
        save="tuned",
    )
    before, tuned = checkpoints.load("run"), checkpoints.load("tuned")
    assert tuned.spec.classes == before.spec.classes + ["d-class"] * ("d" in batch)
    assert tuned.spec.mean == before.spec.mean
    assert tuned.predict(x[60:]).count("c-class") >= 27
    assert train(resume="tuned", epochs=5)["top1"] > 60


@pytest.mark.parametrize("named", ["search", "search/splits.csv", "search/checkpoint.pt"])
def test_splits_of_keeps_the_sides_of_renamed_images(named):
    search(**SEARCH | {"dataset": image_folder("set", count=20), "max_images": None}, save="search")
    for path in [*Path("set").glob("*/*.png")]:
        path.rename(path.with_stem(f"new{path.stem}"))
    train(**OWN, arch="ResNet", splits_of=named, save="run")
    tested = [name.replace("new", "") for name in stored_splits("run")["test"]]
    assert sorted(tested) == sorted(stored_splits("search")["test"])


@pytest.mark.parametrize("named", ["nowhere", "set", "lone.pt", "splits.csv"])
def test_splits_of_refuses_what_has_no_splits(named):
    image_folder("set")
    train(**OWN, arch="ResNet", save="run")
    shutil.copy("run/checkpoint.pt", "lone.pt")
    shutil.copy("run/splits.csv", "splits.csv")
    with pytest.raises(ValueError, match=f"--splits_of {named} holds no run"):
        train(**OWN, arch="ResNet", splits_of=named, save="new")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("pattern", "saved_as"),
    [(",", ";"), ("[0-9a-f]{16}", "1.23457E+15"), ("\ntest,.*", ""), ("\ntrain,", "\nTrain,")],
)
def test_a_list_of_splits_that_a_spreadsheet_has_changed_is_refused(pattern, saved_as):
    search(**SEARCH | {"dataset": image_folder("set", count=20), "max_images": None}, save="search")
    path = Path("search/splits.csv")
    path.write_text(re.sub(pattern, saved_as, path.read_text("utf-8")), "utf-8")
    for start in {"arch": "search"}, {"arch": "ResNet", "splits_of": "search"}:
        with pytest.raises(ValueError, match=r"splits.csv is not as the run wrote it"):
            train(**OWN, **start)
    with pytest.raises(ValueError, match=r"splits.csv is not as the run wrote it"):
        search(resume="search")
    path.unlink()  # as the message advises
    assert search(resume="search", generations=3) and stored_splits("search")["test"]


def patients(week):
    save_noise(*(f"{n % 2}/P{n // 4}_{week}{n}.png" for n in range(40)))


@pytest.mark.parametrize("dataset", ["set", "moved"])
def test_a_name_outside_the_pattern_does_not_end_inherited_groups(dataset):
    patients(week=1)
    train(**OWN, arch="ResNet", groups=r"^(P\d+)_", save="run")
    patients(week=2)
    save_noise("0/extra.png")
    Path("set").rename(dataset)
    for start in {"weights": "run"}, {"arch": "run"}:
        with pytest.raises(ValueError, match=r"does not match the name of 0/extra.png"):
            train(**BARE | {"dataset": dataset}, **start)
    train(**BARE | {"dataset": dataset}, weights="run", groups="none", save="ungrouped")
    assert config("ungrouped")["groups"] == "none"


def test_groups_that_a_runs_own_data_has_lost_are_missed():
    units(range(40))
    train(**OWN, arch="ResNet", groups="unit", save="run")
    write_table("image,ward,label", (f"1_{n}.png,U{n // 4},{n % 2}" for n in range(40)))
    with pytest.raises(ValueError, match="--groups unit cannot be used"):
        train(**BARE, weights="run")
    train(**BARE, weights="run", groups="ward", save="tuned")
    assert sorted(stored_splits("tuned")["test"]) == sorted(stored_splits("run")["test"])


def test_groups_none_follows_its_data_and_no_other():
    def with_patients(week):
        save_noise(*(f"{n % 2}/patient{n // 4}/{week}_{n}.png" for n in range(40)))

    def patients_on_both_sides(folder):
        sides = stored_splits(folder)
        train, test = ({name.split("/")[1] for name in sides[x]} for x in ("train", "test"))
        return train & test

    with_patients(week=1)
    train(**OWN, arch="ResNet", groups="none", save="run")
    Path("set").rename("moved")
    train(**BARE | {"dataset": "moved"}, weights="run", save="same")
    assert stored_splits("same") == stored_splits("run") and patients_on_both_sides("same")
    with_patients(week=2)
    Path("set").rename("other")
    train(**BARE | {"dataset": "other"}, weights="run", save="tuned")
    assert not patients_on_both_sides("tuned")


@pytest.mark.parametrize(
    ("run", "toy"), [(train, OWN | {"arch": "ResNet"}), (search, SEARCH | {"dataset": "set"})]
)
def test_splits_of_alone_keeps_new_images_with_their_groups(run, toy):
    def tested(folder):
        return {name.partition("_")[0] for name in stored_splits(folder)["test"]}

    patients(week=1)
    train(**OWN, arch="ResNet", groups=r"^(P\d+)_", save="run")
    patients(week=2)
    run(**toy | {"max_images": None}, splits_of="run", save="new")
    assert tested("new") == tested("run")
    assert len(stored_splits("new")["test"]) == 2 * len(stored_splits("run")["test"])
    assert run(resume="new")["folder"] == "new"
