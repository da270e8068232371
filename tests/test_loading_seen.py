"""Tests of loading/seen.py and summary.py: what a network remembers, and what the user is told."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import evaluate
import train_final
import train_imagenet
import train_search
import utils
from loading import mirrors
from support import (
    SEARCH,
    TRAIN,
    TRAIN_201,
    count_tested,
    image_folder,
    loaded_set,
    npz,
    save_noise,
    split_sizes,
    stored_splits,
)
from train_final import train

pytestmark = pytest.mark.usefixtures("_unchecked")
FIRST = TRAIN_201 | {"arch": "PlainCNN", "max_images": None}
TUNING = {"epochs": 1, "device": "cpu"}


@pytest.mark.parametrize(("in_train", "extension"), [(12, "png"), (3, "jpg"), (1, "png")])
def test_separate_photographs_in_a_jig_stay_in_a_users_test(in_train, extension, capsys):
    rng = np.random.default_rng(0)
    for number, design in enumerate(rng.integers(40, 200, (10, 4, 4)).repeat(16, 1).repeat(16, 2)):
        for kind in "good", "defect":
            for n in range(in_train + 2):
                x = design + rng.normal(0, 4, design.shape)
                y, z = rng.integers(4, 56, 2)
                x[y : y + 4, z : z + 4] += 100 * (kind == "defect")
                folder = Path("set", "train" if n < in_train else "test", kind)
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(x.clip(0, 255).astype("u1")).save(
                    folder / f"{number}_{n}.{extension}"
                )
    shutil.copy(f"set/train/good/0_0.{extension}", f"set/test/good/again.{extension}")
    train(**FIRST | {"dataset": "set"}, no_flip=True, save="run")
    assert len(stored_splits("run")["test"]) == count_tested(dataset="set/test") == 40
    assert "may be other photographs, and stay" in capsys.readouterr().out
    assert split_sizes(loaded_set(as_is=True))["test"] == 41


def visit(month, patients, pattern="{c}/patient{p}/{month}_{n}.png"):
    names = (pattern.format(c=p % 2, p=p, month=month, n=n) for p in patients for n in range(3))
    save_noise(*(f"{month}/{name}" for name in names))
    return f"set/{month}"


def patients(run, split):
    return {int(name.split("patient")[1].split("/")[0]) for name in stored_splits(run)[split]}


def test_groups_and_tests_pass_through_any_number_of_fine_tunings():
    train(**FIRST | {"dataset": visit("may", range(20))}, save="first")
    train(**TUNING, dataset=visit("june", range(100, 110)), weights="first", save="second")
    shutil.copy("second/checkpoint.pt", "alone.pt")
    train(
        **TUNING,
        dataset=visit("july", [*range(20), *range(200, 210)]),
        weights="alone.pt",
        save="run",
    )
    assert patients("run", "test") & {*range(20)} == patients("first", "test")
    assert len(patients("run", "train") & {*range(200, 210)}) == 8
    august = visit("august", [*patients("first", "train"), *patients("second", "train"), 300, 301])
    assert count_tested(dataset=august) == 6
    assert count_tested(dataset=august, groups="none") == 3 * 26
    with pytest.raises(ValueError, match=r"groups that the network was trained on.*--groups none"):
        count_tested(dataset=visit("september", patients("first", "train")))


def test_evaluate_knows_groups_by_the_trainings_pattern():
    pattern = "{c}/P{p}_{month}{n}.png"
    train(**FIRST | {"dataset": visit("may", range(10), pattern)}, groups=r"^P(\d+)_", save="run")
    assert count_tested(dataset=visit("june", range(12), pattern)) == 3 * 4


def test_a_users_own_test_loses_the_groups_that_the_weights_know():
    train(**FIRST | {"dataset": visit("may", range(10))}, save="first")
    visit("june/train", range(100, 106))
    visit("june/test", [*patients("first", "train"), 200, 201], "{c}/patient{p}/{n}.png")
    train(**TUNING, dataset="set/june", weights="first", save="run")
    assert patients("run", "test") == {200, 201}


def test_new_images_are_trained_on_and_old_tests_stay_tests():
    train(**FIRST | {"dataset": image_folder("set/all", count=50)}, save="first")
    train(**TUNING, dataset=image_folder("other", count=10, seed=1), weights="first", save="second")
    save_noise(*(f"all/{c}/new{n}.png" for c in "ab" for n in range(10)))
    train(**TUNING, dataset="set/all", weights="second", save="run")
    new = {split: sum("new" in x for x in names) for split, names in stored_splits("run").items()}
    old_tests = {name for name in stored_splits("run")["test"] if "new" not in name}
    assert new == {"train": 16, "test": 4} and old_tests == set(stored_splits("first")["test"])


def test_an_earlier_releases_network_knows_its_groups_by_its_list_of_splits():
    train(**FIRST | {"dataset": visit("may", range(10))}, save="run")
    newer = "seen_sizes", "seen_groups", "seen_tests", "seen_test_groups"
    state = {k: x for k, x in torch.load("run/checkpoint.pt").items() if k not in newer}
    torch.save(state | {"format": 3}, "run/checkpoint.pt")
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"format": 5', '"format": 3'))
    assert count_tested(dataset=visit("june", range(12))) == 3 * 4


def test_the_flips_are_measured_again_when_the_classes_change(monkeypatch):
    measured = []
    monkeypatch.setattr(mirrors, "measure", lambda *_: measured.append(1) or [])
    x = np.random.default_rng(0).integers(256, size=(160, 8, 8), dtype="u1")
    names = np.array(["box", "arrow", "left"])
    train(**FIRST | {"dataset": npz(x, names[np.arange(160) % 2])}, save="run")
    for labels, wanted in (
        (np.arange(160) % 2, 1),
        (np.arange(160) % 3, 2),
        (np.arange(160) // 80, 3),
    ):
        train(arch="run", dataset=npz(x, names[labels]), device="cpu")
        assert len(measured) == wanted


def test_evaluate_follows_data_that_a_resume_has_found_elsewhere():
    train(**FIRST | {"dataset": image_folder("old")}, save="run")
    train(resume="run", dataset=str(Path("old").rename("new")))
    assert count_tested() == 2


def test_how_the_data_was_read_passes_on_to_later_runs_on_it():
    image_folder("set", ["EU", "NA", "junk"], count=10)
    flags = {"is_class": "NA", "leave_out": "junk"}
    train_search.search(**SEARCH | {"dataset": "set", "max_images": None}, **flags, save="search")
    Path("set").rename("moved")
    train(**FIRST | {"dataset": "moved", "arch": "search"}, save="run")
    assert evaluate.evaluate(weights="run")["classes"] == ["EU", "NA"]
    assert count_tested(dataset=image_folder("next", ["EU", "NA"], seed=5)) == 12
    train(**TUNING, dataset="next", weights="run")


@pytest.mark.parametrize("script", ["train_final", "train_imagenet", "train_search"])
def test_a_dry_run_lists_every_file_with_its_reason_and_trains_nothing(script, monkeypatch, capsys):
    image_folder("set", count=40)
    shutil.copy("set/a/1.png", "set/a/again.png")
    Image.new("L", (8, 8)).save("set/b/2_mask.png")
    save_noise("=stray.png")
    Path("set/b/notes.txt").write_text("")
    monkeypatch.setattr(torch.optim.Optimizer, "__init__", None)
    run = {
        "train_final": lambda **x: train_final.train(**TRAIN | x),
        "train_imagenet": lambda **x: train_imagenet.train(**TRAIN | x, workers=0),
        "train_search": lambda **x: train_search.search(preset="own", **x),
    }[script]
    assert run(dataset="set", max_images=60, dry_run=True, save="run") == {"folder": "run"}
    assert [path.name for path in Path("run").iterdir()] == ["files.csv"]
    with open("run/files.csv", encoding="utf-8-sig") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert len(rows) == 84 and all(row["split"] or row["reason"] for row in rows.values())
    assert rows["b/2_mask.png"]["reason"] == "left out: it is the mask of b/2.png"
    assert (
        "no image file" in rows["b/notes.txt"]["reason"]
        and "class" in rows["'=stray.png"]["reason"]
    )
    assert rows["a/again.png"]["reason"] in (
        "joined to a/1.png, which it looks like",
        "left out: --max_images",
    )
    assert "2 classes: a, b" in capsys.readouterr().out


def test_as_is_uses_every_image_and_flips_none():
    image_folder("set", ["Cat", "cat", "NA"], count=20)
    Image.new("L", (8, 8)).save("set/cat/2_mask.png")
    train(**FIRST | {"dataset": "set"}, as_is=True, save="run")
    spec = utils.read_json(Path("run/config.json"))["splits"]["spec"]
    assert (spec["classes"], spec["mirrors"]) == (["Cat", "NA", "cat"], [])
    assert sum(map(len, stored_splits("run").values())) == 61 and Path("run/files.csv").exists()
