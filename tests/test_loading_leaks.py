"""Tests of loading/leaks.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import evaluate
import train_final
from loading import image_files, leaks
from runtime import datasets
from runtime.datasets import Source, Use
from support import (
    CPU,
    SEARCH,
    TRAIN,
    count_tested,
    image_folder,
    load_data,
    loaded_set,
    save_noise,
    split_sizes,
    stored_splits,
    write_table,
)
from train_final import train
from train_imagenet import ImageNetFlags
from train_search import search
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = TRAIN | {"arch": "ResNet", "dataset": "set", "max_images": None}


def sides(data, key):
    """Each split's set of key(path), which must have nothing in common."""
    found = {
        name: set(map(key, map(Path, image_files.paths(x))))
        for name, x in data.catalog.splits.items()
    }
    assert sum(map(len, found.values())) == len(set().union(*found.values()))
    return found


@pytest.mark.parametrize("seed", range(20))
def test_units_stay_whole_and_every_class_keeps_training_images(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % rng.integers(2, 6)
    copies, groups = rng.integers(3000, size=300), rng.integers(rng.integers(40, 200), size=300)
    wanted = np.bincount(labels) // 5
    names = datasets.rows("x", 300)
    digests = {name: f"{n:016x}" for name, n in zip(names, copies, strict=True)}
    unit = leaks.units(Source(names, labels, groups.astype(str), digests=digests))
    held = leaks.hold_out(unit, labels, wanted)
    for key in copies, groups:
        assert not set(key[held]) & set(key[~held])
    assert set(labels[~held]) == set(labels[held])
    assert abs(held.sum() - wanted.sum()) <= max(10, np.bincount(unit).max())


def test_copies_stay_on_one_side_of_every_drawn_split():
    for n in range(60):
        save_noise(f"{n % 2}/IMG_{n}.png", f"{n % 2}/IMG_{n} (1).png", seed=n)
    streamed = ImageNetFlags(dataset="set", image_size=8, workers=0).load_data(CPU, Use())
    for data in loaded_set(), loaded_set(0.5), streamed:
        assert len(sides(data, Path.read_bytes)["test"]) == 12
    assert split_sizes(loaded_set(0.5)) == {"train": 48, "val": 48}


def test_a_copy_in_another_format_is_not_tested_on_by_either_script(capsys):
    for n in range(40):
        save_noise(f"{n % 2}/{n}.png", f"{n % 2}/copy{n}.bmp", seed=n)
    pixels = {
        name: {x.numpy().tobytes() for x in split.pixels}
        for name, split in loaded_set().splits.items()
    }
    assert (
        not pixels["train"] & pixels["test"] and "that repeat training" in capsys.readouterr().out
    )
    train(**SMALL, save="run")
    assert count_tested() == split_sizes(loaded_set())["test"] < 16


def test_a_users_own_splits_that_share_images_are_counted(capsys):
    save_noise(*(f"{split}/{n % 2}/{n}.png" for split in ("train", "test") for n in range(8)))
    for n in range(3):
        save_noise(f"train/0/a{n}.png", f"test/0/b{n}.tif", seed=n)
    assert split_sizes(loaded_set())["test"] == 11
    assert "warning: 3 of the 11 test images are copies" in capsys.readouterr().out


def test_groups_by_subfolder(capsys):
    save_noise(*(f"{c}/patient{p}/day/{n}.png" for c in "ab" for p in range(10) for n in range(3)))
    loaded_set()
    assert "use --groups subfolder" in capsys.readouterr().out
    found = sides(loaded_set(0.75, groups="subfolder"), lambda path: path.parts[-3])
    assert {name: len(x) for name, x in found.items()} == {"train": 6, "val": 2, "test": 2}
    assert "warning" not in capsys.readouterr().out
    search(**SEARCH | {"dataset": "set", "generations": 1}, groups="subfolder")
    assert capsys.readouterr().out.endswith("--groups subfolder\n")
    flags = train_final.TrainFlags.resolve(SMALL | {"groups": "subfolder", "keep": "best"})
    assert (
        sides(load_data(flags, CPU, "darts"), lambda path: path.parts[-3])["test"] == found["test"]
    )
    train(**SMALL, groups="subfolder", save="run")
    assert count_tested() == count_tested(dataset="set") == 12


def test_groups_by_a_column_or_an_array():
    save_noise(*(f"images/{n}.png" for n in range(40)))
    write_table("file,Speaker ID,finding", (f"{n}.png,s{n // 8},{n % 2}" for n in range(40)))
    assert (
        len(sides(loaded_set(groups="speaker_id"), lambda path: int(path.stem) // 8)["test"]) == 1
    )
    x = np.random.default_rng(0).random((40, 8, 8))
    np.savez("set.npz", x=x, y=np.arange(40) % 2, speaker=np.arange(40) // 20)
    test = loaded_set(dataset="set.npz", groups="speaker").catalog.splits["test"]
    assert len(test) == 20 and len(set(test.groups)) == 1
    for settings, cause in (
        ({"groups": "speaker"}, "no group can be held out to validate"),
        ({"groups": "site"}, "no such"),
    ):
        with pytest.raises(UserError, match=cause):
            loaded_set(0.5, dataset="set.npz", **settings)


def test_fine_tuning_and_evaluate_leave_out_the_same_images(capsys):
    image_folder("set", count=50)
    train(**SMALL, save="first")
    for path in Path("set").glob("*/*.png"):
        path.rename(path.with_stem(f"new{path.stem}"))
    shutil.copy("first/checkpoint.pt", "alone.pt")  # which has no splits.csv beside it
    tuned = train(**SMALL, weights="alone.pt", save="run")
    fresh = count_tested()
    assert f"left out: {20 - fresh} test images" in capsys.readouterr().out and 0 < fresh < 12
    assert tuned["top1"] == evaluate.evaluate(weights="run")["top1"]
    assert train(resume="run", epochs=2)["top1"] == evaluate.evaluate(weights="run")["top1"]
    train(**SMALL, weights="first", save="beside")
    before, now = (stored_splits(run)["test"] for run in ("first", "beside"))
    assert sorted(name.replace("new", "") for name in now) == sorted(before)
