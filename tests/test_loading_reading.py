"""Tests of loading/reading.py."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import checkpoints
import evaluate
import train_final
import train_imagenet
import train_search
from loading import catalogs, decoding, image_files, tree
from support import (
    SEARCH,
    TRAIN,
    TRAIN_201,
    image_folder,
    loaded,
    noise_images,
    npz,
    refusal,
    usable,
)

OWN_SETS = {  # how to make it, and the classes and shape it must give
    "grey": (lambda: image_folder("set", shape=(28, 28)), 2, (1, 28, 28)),
    "oblong": (lambda: image_folder("set", "abc", shape=(31, 45, 3)), 3, (3, 31, 45)),
    "300 classes": (lambda: image_folder("set", [*map(str, range(300))], 3), 300, (3, 8, 8)),
    "floats": (lambda: npz(noise_images(18, 9, 9, 5) / 20 - 4, [3, 7, 40] * 6), 3, (5, 9, 9)),
    "imagenette": (None, 10, (3, 64, 64)),
}


@pytest.mark.parametrize(
    ("name", "space"),
    list(zip(OWN_SETS, ["darts", "nb201", "nb201", "darts", "nb201"], strict=True)),
)
def test_search_train_and_evaluate_on_own_data(name, space, request):
    make, classes, shape = OWN_SETS[name]
    own = {"image_size": None, "max_images": None, "batch_size": 128}
    own |= {"layers": 3} if space == "darts" else {}
    if make:
        own["dataset"] = make()
    else:
        folder = request.getfixturevalue("shared") / "data/imagenette_mini"
        own |= {"dataset": folder, "image_size": 64, "max_images": 20}
    small = {"space": space, "generations": 1, "pop_size": 2, "nodes": 2}
    small["batch_size"] = 128 if classes == 300 else 2
    found = train_search.search(**usable(SEARCH | own | small), save="search")
    trained = train_final.train(
        **(TRAIN if space == "darts" else TRAIN_201) | own, arch="search", save="run"
    )
    assert trained["genotype"] == found["genotype"]
    assert evaluate.evaluate(weights="run")["top1"] == trained["top1"]
    spec = torch.load("run/checkpoint.pt", weights_only=True)["spec"]
    assert (len(spec["classes"]), spec["shape"]) == (classes, shape)


def test_files_as_people_save_them():
    rgb = np.zeros((8, 12, 3), np.uint8)
    rgb[:4, :, 0], rgb[:, :5, 2] = 255, 255
    image, exif = Image.fromarray(rgb), Image.Exif()
    exif[0x0112] = 6  # shown turned a quarter clockwise
    image.save("plain.BMP")
    image.convert("P").save("palette.gif")
    image.convert("RGBA").save("alpha.png")
    image.convert("CMYK").save("cmyk.tiff")
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    paths = tree.Folder(Path()).images
    assert len(paths) == 5
    for path in paths:
        assert np.array_equal(decoding.read(path).permute(1, 2, 0), rgb), path
    Image.fromarray(rgb[..., 0].astype(np.uint16) * 100).save("deep.png")
    assert decoding.read("deep.png").max() == pytest.approx(25500 / 65535)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("clear.png")
    assert decoding.read("clear.png").min() == 255


def test_stray_files_accents_and_mixed_images(capsys):
    clean = loaded(image_folder("clean", ["caf\u00e9", "z"]))
    image_folder("messy", ["cafe\u0301", "z"])
    for stray in ".DS_Store", "z/.DS_Store", "z/._0.png", "z/Thumbs.db", "notes.txt":
        Path("messy", stray).write_text("x")
    Path("messy/.ipynb_checkpoints").mkdir()
    Path("messy/z/0.png").rename("messy/z/0.PNG")
    assert loaded("messy").fingerprint == clean.fingerprint
    Image.new("L", (300, 200)).save("messy/z/large.jpeg")
    assert loaded("messy", image_size=10).spec.shape == (3, 10, 10)
    assert "10x10 pixels, 3 channels\n  resized from mixed sizes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.transpose(0, 3, 1, 2), y),
        lambda x, y: (x.astype(np.int64), y[:, None]),
        lambda x, y: (x.astype(np.float32), np.eye(2)[y]),
        lambda x, y: (x, y.astype(float)),
        lambda x, y: (x, y.astype("S")),
    ],
)
def test_arrays_as_people_save_them(change):
    x, y = noise_images(10, 8, 11, 3), np.arange(10) % 2
    clean = loaded(npz(x, y))
    assert loaded(npz(*change(x, y))).fingerprint == clean.fingerprint


def unreadable():
    image_folder("set")
    Path("set/b/3.png").write_bytes(b"")
    return "set"


def empty_class():
    Path(image_folder("set"), "void").mkdir()
    return "set"


def differing_splits():
    image_folder("set/train", "ab")
    image_folder("set/test", "abc")
    return "set"


def with_nan():
    x = np.zeros((12, 8, 8))
    x[7, 1, 1] = np.nan
    return npz(x, np.arange(12) % 2)


@pytest.mark.parametrize("script", [train_search, train_final, train_imagenet])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (unreadable, "set/b/3.png"),
        (empty_class, "class 'void' is empty"),
        (lambda: npz(noise_images(7, 8, 8), ["a"] * 6 + ["rare"]), "class 'rare' is too small"),
        (differing_splits, "class 'c' is in the test split but not in train"),
        (with_nan, "the image x_train[7] has NaN"),
        (lambda: npz(noise_images(9, 8, 8), [0, 1] * 4), "9 images and 8 labels"),
        (lambda: npz(noise_images(4, 8, 8), np.array([{}] * 4)), "plain arrays"),
        (lambda: image_folder("set", "a"), "only class 'a'"),
    ],
)
def test_bad_data_is_named_before_training(script, make, cause):
    assert cause in refusal(script.main, "--dataset", make(), "--save", "run")
    assert not Path("run").exists()


def test_a_set_too_large_is_refused_with_settings_that_fit(monkeypatch):
    image_folder("set", count=20, shape=(40, 40, 3))
    monkeypatch.setattr(catalogs, "memory_for_images", lambda device=None: 50_000)
    message = refusal(train_final.main, "--dataset", "set").rstrip(".").split()
    for name in "image_size", "max_images":
        splits = loaded("set", **{name: int(message[message.index(f"--{name}") + 1])}).splits
        assert 20_000 < sum(split.pixels.nbytes for split in splits.values()) <= 50_000


@pytest.mark.parametrize("script", [train_final, train_imagenet])
def test_strips_of_mixed_sizes_keep_their_whole_frame_also_in_predictions(script):
    for n in range(12):
        strip = np.random.default_rng(n).integers(60, size=(8, 32 + n % 3), dtype="u1")
        strip[:, :4] = 255
        Path("set", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(strip).save(f"set/{'ab'[n % 2]}/{n}.png")
    more = {"workers": 0, "auxiliary": False} if script is train_imagenet else {"arch": "ResNet"}
    script.train(
        **(TRAIN if script is train_imagenet else TRAIN_201) | {"dataset": "set"} | more, save="run"
    )
    spec = checkpoints.load("run").spec
    files = [image_files.prepared(str(path), spec) for path in Path("set").glob("*/*.png")]
    assert all(x[:, :, 0].min() > 150 for x in files)
    if script is train_final:
        assert spec.shape == (1, 8, 33)
        assert all(any(map(x.equal, files)) for x in loaded("set").splits["train"].pixels)
