"""Tests of loading/near_duplicates.py."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from loading import image_files, leaks, near_duplicates


def sketches(images):
    tensors = (image_files.as_image(image, "") for image in images)
    return near_duplicates.sketches(torch.stack(list(map(near_duplicates.thumbnail, tensors))))


def pairs(rows, classes):
    return set(map(tuple, np.sort(near_duplicates.pairs(rows, classes), 1).tolist()))


@pytest.mark.parametrize("count", [3, 50, 3000])
def test_planted_copies_are_found_and_nothing_else(count):
    rng = np.random.default_rng(count)
    rows, planted = rng.normal(size=(count, 44)), rng.choice(count, count // 3, replace=False)
    rows = np.concatenate([rows, rows[planted] + rng.normal(0, 0.02, (len(planted), 44))])
    wanted = {(int(original), count + n) for n, original in enumerate(planted)}
    assert pairs(rows, np.zeros(len(rows))) == wanted
    assert not pairs(rows, np.arange(len(rows)) >= count)


@pytest.mark.parametrize("copies", [32, 33, 34, 100, 1500])
def test_any_number_of_copies_is_one_set(copies):
    rng = np.random.default_rng(copies)
    scenes = np.arange(8 * copies + 50).clip(max=8 * copies - 1) // copies
    scenes[-50:] = 8 + np.arange(50)  # which have no copy
    rows = rng.normal(size=(58, 44))[scenes] + rng.normal(0, 0.01, (len(scenes), 44))
    found = leaks.linked([range(len(rows))], near_duplicates.pairs(rows, 0 * scenes).tolist())
    assert len(set(found)) == len(set(zip(found, scenes, strict=True))) == 58


def test_images_that_all_look_alike_are_no_copies():
    rng = np.random.default_rng(0)
    part = rng.integers(20, 230, (4, 4)).repeat(8, 0).repeat(8, 1)
    images = [(part + rng.integers(-3, 4, part.shape)).astype("u1") for _ in range(40)]
    assert pairs(sketches([*images, images[7]]), np.zeros(41)) == {(7, 40)}


@pytest.mark.parametrize("name", ["omniglot", "spoken_digits", "esc10", "eurosat", "fashion"])
def test_real_images_stay_apart_and_their_copies_are_found(name, shared):
    def shrunk_and_compressed(x):
        Image.fromarray(x).resize((28, 28)).save(file := io.BytesIO(), "JPEG", quality=90)
        return Image.open(file)

    with np.load(shared / f"data/real/{name}.npz") as data:
        x, y = data["x_train"], data["y_train"]
    rows = sketches(x)
    assert len(np.unique(near_duplicates.pairs(rows, y))) < len(x) / 100
    rows = np.concatenate([rows, sketches(map(shrunk_and_compressed, x[::20]))])
    found = pairs(rows, np.concatenate([y, y[::20]]))
    assert np.mean([(20 * n, len(x) + n) in found for n in range(len(x) // 20)]) > 0.88
