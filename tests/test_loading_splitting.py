"""Tests of loading/splitting.py."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import train_final
import train_search
from support import (
    SEARCH,
    TRAIN_201,
    count_tested,
    image_folder,
    loaded,
    npz,
    refusal,
    save_noise,
    stored_splits,
    weights,
    write_table,
)

pytestmark = pytest.mark.usefixtures("_unchecked")
OWN = TRAIN_201 | {"arch": "ResNet", "dataset": "set", "max_images": None}


def identities(split):
    return set(split.pixels[:, 0, 0, 0].tolist())


def test_splits_are_balanced_disjoint_and_the_same_for_search_and_training():
    x = np.arange(150, dtype=np.uint8).reshape(-1, 1, 1).repeat(8, 1).repeat(8, 2)
    path = npz(x, [0] * 100 + [1] * 50)
    final, search = loaded(path).splits, loaded(path, 0.5).splits
    assert final["test"].labels.bincount().tolist() == [20, 10]
    assert search["val"].labels.bincount().tolist() == [40, 20]
    assert identities(search["train"]) ^ identities(search["val"]) == identities(final["train"])
    assert identities(final["train"]) ^ identities(final["test"]) == set(range(150))
    assert loaded(path, max_images=12).splits["train"].labels.bincount().tolist() == [6, 6]


def test_val_validates_beside_test_and_tests_when_alone():
    image_folder("set/train", count=6, shape=(100, 100, 3))
    image_folder("set/val", count=2)
    assert len(loaded("set").splits["test"]) == 4 and len(loaded("set", 0.5).splits["val"]) == 6
    image_folder("set/test", count=1, seed=1)
    search, final = loaded("set", 0.5), loaded("set")
    assert [len(search.splits[name]) for name in ("train", "val")] == [12, 4]
    assert len(final.splits["test"]) == 2
    assert (search.spec.shape, final.spec.shape) == ((3, 32, 32), (3, 64, 64))


def test_changed_data_does_not_resume():
    train_search.search(**SEARCH | {"dataset": image_folder("set", count=8)}, save="run")
    Path("set/a/0.png").unlink()
    assert "the data has changed" in refusal(train_search.main, "--resume", "run")


def test_a_run_lists_each_image_with_its_split_class_and_group():
    names = [f"{c}/p{n // 2}/{n}.png" for c in ("=1+1", "'é, b") for n in range(20)]
    save_noise(*names)
    train_final.train(**OWN, groups="subfolder", keep="best", save="run")
    with open("run/splits.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["image"] for row in rows) == sorted(f"'{name}" for name in names)
    assert all(row["image"].startswith(f"{row['class']}/{row['group']}/") for row in rows)
    assert len({(row["group"], row["split"]) for row in rows}) == 10
    assert {row["split"] for row in rows} == {"train", "val", "test"}
    before = Path("run/splits.csv").read_bytes()
    train_final.train(resume="run", epochs=2)
    assert Path("run/splits.csv").read_bytes() == before


def test_a_resumed_run_keeps_to_its_images_whatever_is_added_or_drawn_today(monkeypatch, capsys):
    image_folder("set", count=10)
    whole = train_final.train(**OWN | {"epochs": 2}, save="whole")
    train_final.train(**OWN, save="run")
    save_noise(*(f"a/new{n}.png" for n in range(10)))
    monkeypatch.setattr("loading.splitting._TEST_PORTION", 0.5)
    assert train_final.train(resume="run", epochs=2)["top1"] == whole["top1"]
    assert "keeps to its splits.csv" in capsys.readouterr().out
    assert stored_splits("run") == stored_splits("whole")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: Path("set/a/3.png").unlink(), "a/3.png is missing"),
        (lambda: shutil.copy("set/b/0.png", "set/a/3.png"), "a/3.png has other content"),
        (lambda: Path("run/splits.csv").write_text("split\ntrain\n"), "is not as the run wrote it"),
    ],
)
def test_a_run_whose_images_are_not_all_there_names_one(change, cause):
    train_final.train(**OWN | {"dataset": image_folder("set")}, save="run")
    change()
    assert cause in refusal(train_final.main, "--resume", "run", "--epochs", 2)


def test_a_relabelled_image_ends_a_resumed_run():
    save_noise(*(f"images/{n}.png" for n in range(12)))
    write_table("file,label", [f"{n}.png,{'ab'[n % 2]}" for n in range(12)])
    train_final.train(**OWN, save="run")
    write_table("file,label", [f"{n}.png,{'ab'[n % 2 or n == 4]}" for n in range(12)])
    assert "4.png was of class 'a'" in refusal(train_final.main, "--resume", "run")


def test_another_run_keeps_the_sides_of_renamed_and_added_images():
    image_folder("set", count=20)
    train_final.train(**OWN, save="first")
    for path in Path("set").glob("*/*.png"):
        path.rename(path.with_stem(f"x{path.stem}"))
    save_noise(*(f"a/new{n}.png" for n in range(10)))
    train_final.train(**OWN, save="unrelated")
    train_final.train(**OWN, splits_of="first", save="run")
    held = {name.replace("/", "/x") for name in stored_splits("first")["test"]}
    old = {
        folder: {name for name in stored_splits(folder)["test"] if "new" not in name}
        for folder in ("run", "unrelated")
    }
    assert old["run"] == held != old["unrelated"]
    assert count_tested() == len(stored_splits("run")["test"])
