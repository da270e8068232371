"""Tests of loading/leaks.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import evaluate
import train_final
import train_imagenet
from loading import image_files, leaks
from runtime.datasets import DataRequest
from support import (
    CPU,
    TRAIN,
    TRAIN_201,
    count_tested,
    image_folder,
    loaded_set,
    save_noise,
    split_sizes,
    stored_splits,
)
from train_final import train
from train_imagenet import ImageNetFlags
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = TRAIN_201 | {"arch": "ResNet", "dataset": "set", "max_images": None}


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
    unit = leaks.linked([copies.tolist(), groups.tolist()])
    held = leaks.hold_out(unit, labels, wanted)
    for key in copies, groups:
        assert not set(key[held]) & set(key[~held])
    assert set(labels[~held]) == set(labels[held])
    assert abs(held.sum() - wanted.sum()) <= max(10, np.bincount(unit).max())


def test_copies_stay_on_one_side_of_every_drawn_split():
    for n in range(60):
        save_noise(f"{n % 2}/IMG_{n}.png", f"{n % 2}/IMG_{n} (1).png", seed=n)
    streamed = ImageNetFlags(dataset="set", image_size=8, workers=0).load_data(CPU, DataRequest())
    for data in loaded_set(), loaded_set(0.5), streamed:
        assert len(sides(data, Path.read_bytes)["test"]) == 12
    assert split_sizes(loaded_set(0.5)) == {"train": 48, "val": 48}


def photograph(n):
    blots = np.random.default_rng(n).integers(30, 225, (4, 4, 3), dtype="u1")
    return Image.fromarray(blots).resize((24, 24), Image.BICUBIC)


VARIANTS = {
    "another format": lambda image, path: image.save(f"{path}.bmp"),
    "recompressed": lambda image, path: image.save(f"{path}.jpg", quality=70),
    "resized": lambda image, path: image.resize((16, 18)).save(f"{path}.png"),
}


def save_twice(first, second, variant, numbers):
    for n in numbers:
        for folder in first, second:
            Path(folder, str(n % 2)).mkdir(parents=True, exist_ok=True)
        photograph(n).save(f"{first}/{n % 2}/{n}.png")
        VARIANTS[variant](photograph(n), f"{second}/{n % 2}/copy_{n}")


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_picture_in_any_form_is_on_one_side_of_drawn_splits(variant):
    save_twice("set", "set", variant, range(40))
    found = sides(loaded_set(0.5), lambda path: path.stem.removeprefix("copy_"))
    assert {split: len(x) for split, x in found.items()} == {"train": 16, "val": 16, "test": 8}


def test_roboflows_variants_are_one_picture():
    save_noise(*(f"{n % 2}/IMG{n}_jpg.rf.{n:02}{k}abc.jpg" for n in range(20) for k in range(3)))
    assert len(sides(loaded_set(), lambda path: path.name.split(".")[0])["test"]) == 4


@pytest.mark.parametrize("script", [train_final, train_imagenet])
@pytest.mark.parametrize("variant", VARIANTS)
def test_copies_leave_a_users_own_test_split_and_are_never_tested_on(script, variant, capsys):
    save_twice("set/train", "set/test", variant, range(20))
    streamed = TRAIN | {"workers": 0, "auxiliary": False, "dataset": "set", "max_images": None}
    settings = streamed if script is train_imagenet else SMALL
    with pytest.raises(UserError, match="all of the test images are duplicates of training images"):
        script.train(**settings)
    save_noise("test/0/new.png", "test/1/new.png")
    script.train(**settings, save="run")
    assert "left out: 20 test images that are duplicates" in capsys.readouterr().out
    assert count_tested(workers=0) == count_tested(workers=0, dataset="set/test") == 2
    with pytest.raises(UserError, match="trained on all of the images"):
        count_tested(dataset="set/train")


def test_a_lone_checkpoint_knows_its_test_images_under_other_names(capsys):
    image_folder("set", count=50)
    train(**SMALL, save="first")
    for path in Path("set").glob("*/*.png"):
        path.rename(path.with_stem(f"new{path.stem}"))
    shutil.copy("first/checkpoint.pt", "alone.pt")  # which has no splits.csv beside it
    tuned = train(**SMALL, weights="alone.pt", save="run")
    assert count_tested() == 20 and "left out" not in capsys.readouterr().out
    assert tuned["top1"] == evaluate.evaluate(weights="run")["top1"]
    assert train(resume="run", epochs=2)["top1"] == evaluate.evaluate(weights="run")["top1"]
    train(**SMALL, weights="first", save="beside")
    before, *now = (stored_splits(run)["test"] for run in ("first", "run", "beside"))
    assert [sorted(name.replace("new", "") for name in x) for x in now] == [sorted(before)] * 2
