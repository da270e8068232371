import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import evaluate
import train_final
import train_imagenet
import train_search
from loading import catalogs, image_files, tree
from runtime import batches
from runtime.flags import DataFlags
from support import SEARCH, TRAIN, image_folder, load_data, refusal, words

CPU = torch.device("cpu")


def load(dataset, train_portion=None, **settings):
    return load_data(DataFlags(dataset=dataset, **settings), CPU, "darts", train_portion)


def npz(x, y, **more):
    np.savez("set.npz", x_train=x, y_train=y, **more)
    return "set.npz"


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


OWN_SETS = {  # how to make it, and the classes and shape it must give
    "grey": (lambda: image_folder("set", shape=(28, 28)), 2, (1, 28, 28)),
    "oblong": (lambda: image_folder("set", "abc", shape=(31, 45, 3)), 3, (3, 31, 45)),
    "300 classes": (lambda: image_folder("set", [*map(str, range(300))], 3), 300, (3, 8, 8)),
    "floats": (lambda: npz(noise(18, 9, 9, 5) / 20 - 4, [3, 7, 40] * 6), 3, (5, 9, 9)),
    "imagenette": (None, 10, (3, 64, 64)),
}


@pytest.mark.parametrize(
    ("name", "space"),
    list(zip(OWN_SETS, ["darts", "nb201", "nb201", "darts", "nb201"], strict=True)),
)
def test_search_train_and_evaluate_on_own_data(name, space, request):
    make, classes, shape = OWN_SETS[name]
    own = {"image_size": None, "max_images": None, "batch_size": 128, "layers": 3}
    if make:
        own["dataset"] = make()
    else:
        folder = request.getfixturevalue("shared") / "data/imagenette_mini"
        own |= {"dataset": folder, "image_size": 64, "max_images": 20}
    small = {"space": space, "generations": 1, "pop_size": 2}
    found = train_search.search(**SEARCH | own | small, save="search")
    trained = train_final.train(**TRAIN | own, arch="search", save="run")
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
        assert np.array_equal(image_files.read_image(path).permute(1, 2, 0), rgb), path
    Image.fromarray(rgb[..., 0].astype(np.uint16) * 100).save("deep.png")
    assert image_files.read_image("deep.png").max() == pytest.approx(25500 / 65535)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("clear.png")
    assert image_files.read_image("clear.png").min() == 255


def test_stray_files_accents_and_mixed_images(capsys):
    clean = load(image_folder("clean", ["caf\u00e9", "z"]))
    image_folder("messy", ["cafe\u0301", "z"])
    for stray in ".DS_Store", "z/.DS_Store", "z/._0.png", "z/Thumbs.db", "notes.txt":
        Path("messy", stray).write_text("x")
    Path("messy/.ipynb_checkpoints").mkdir()
    Path("messy/z/0.png").rename("messy/z/0.PNG")
    assert load("messy").fingerprint == clean.fingerprint
    Image.new("L", (300, 200)).save("messy/z/large.jpeg")
    assert load("messy", image_size=10).spec.shape == (3, 10, 10)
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
    x, y = noise(10, 8, 11, 3), np.arange(10) % 2
    clean = load(npz(x, y))
    assert load(npz(*change(x, y))).fingerprint == clean.fingerprint


def identities(split):
    return set(split.pixels[:, 0, 0, 0].tolist())


def test_splits_are_balanced_disjoint_and_the_same_for_search_and_training():
    x = np.arange(150, dtype=np.uint8).reshape(-1, 1, 1).repeat(8, 1).repeat(8, 2)
    path = npz(x, [0] * 100 + [1] * 50)
    final, search = load(path).splits, load(path, 0.5).splits
    assert final["test"].labels.bincount().tolist() == [20, 10]
    assert search["val"].labels.bincount().tolist() == [40, 20]
    assert identities(search["train"]) ^ identities(search["val"]) == identities(final["train"])
    assert identities(final["train"]) ^ identities(final["test"]) == set(range(150))
    assert load(path, max_images=12).splits["train"].labels.bincount().tolist() == [6, 6]


def test_val_validates_beside_test_and_tests_when_alone():
    image_folder("set/train", count=6, shape=(100, 100, 3))
    image_folder("set/val", count=2)
    assert len(load("set").splits["test"]) == 4 and len(load("set", 0.5).splits["val"]) == 6
    image_folder("set/test", count=1)
    search, final = load("set", 0.5), load("set")
    assert [len(search.splits[name]) for name in ("train", "val")] == [12, 4]
    assert len(final.splits["test"]) == 2
    assert (search.spec.shape, final.spec.shape) == ((3, 32, 32), (3, 64, 64))


def test_normalisation_follows_the_data():
    data = load(npz(noise(50, 8, 8, 2) * [0.001, 90.0] - [5, 0], np.arange(50) % 2))
    x, _ = next(data.splits["train"].batches([torch.arange(40)]))
    std, mean = torch.std_mean(x, (0, 2, 3))
    assert mean.abs().max() < 1e-3 and (std - 1).abs().max() < 1e-3


def test_augmentation_against_plain_slicing():
    torch.manual_seed(0)
    x, black = torch.rand(1, 2, 8, 11) + 1, torch.tensor([-1.0, -2.0]).view(2, 1, 1)
    padded = black.repeat(1, 12, 15)
    padded[:, 2:10, 2:13] = x[0]
    windows = torch.stack([padded[:, i : i + 8, j : j + 11] for i in range(5) for j in range(5)])
    many = x.repeat(400, 1, 1, 1)
    same = (batches.crop(many, 2, black)[:, None] - windows).abs().amax((2, 3, 4)) < 1e-5
    assert same.any(1).all() and same.any(0).all()

    flipped = batches.flip(many)
    mirrored, kept = ((flipped == y).flatten(1).all(1) for y in (x.flip(3), x))
    assert (mirrored ^ kept).all() and 160 < kept.sum() < 240

    holes = batches.cutout(many, 4) == 0
    rows, columns = holes[:, 0].any(2).sum(1), holes[:, 0].any(1).sum(1)
    assert (holes.sum((1, 2, 3)) == 2 * rows * columns).all()
    assert set(rows.tolist()) == set(columns.tolist()) == {2, 3, 4}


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
        (lambda: npz(noise(7, 8, 8), ["a"] * 6 + ["rare"]), "class 'rare' is too small"),
        (differing_splits, "class 'c' is in the test split but not in train"),
        (with_nan, "the image x_train[7] has NaN"),
        (lambda: npz(noise(9, 8, 8), [0, 1] * 4), "9 images and 8 labels"),
        (lambda: npz(noise(4, 8, 8), np.array([{}] * 4)), "plain arrays"),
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
        splits = load("set", **{name: int(message[message.index(f"--{name}") + 1])}).splits
        assert 20_000 < sum(split.pixels.nbytes for split in splits.values()) <= 50_000


def test_changed_data_does_not_resume():
    train_search.search(**SEARCH | {"dataset": image_folder("set")}, save="run")
    Path("set/a/0.png").unlink()
    assert "the data has changed" in refusal(train_search.main, "--resume", "run")


def test_imagenet16_keeps_the_first_120_classes():
    Path("data/ImageNet16").mkdir(parents=True)
    batch = {"data": noise(130, 768), "labels": list(range(130, 0, -1))}
    for name in [f"train_data_batch_{n}" for n in range(1, 11)] + ["val_data"]:
        Path("data/ImageNet16", name).write_bytes(pickle.dumps(batch, 4))
    splits = load("imagenet16-120").splits
    assert len(splits["train"]) == 1200 and splits["test"].labels[[0, -1]].tolist() == [119, 0]
    assert np.array_equal(splits["test"].pixels[0].flatten(), batch["data"][10])
    Path("data/ImageNet16/val_data").write_bytes(pickle.dumps(Path("elsewhere")))
    assert "not allowed" in refusal(train_search.main, "--dataset", "imagenet16-120")


def test_cifar_through_torchvision(monkeypatch):
    def download(self):
        folder = Path(self.root, self.base_folder)
        folder.mkdir(parents=True, exist_ok=True)
        batch = {"data": noise(20, 3072), "labels": list(range(10)) * 2}
        batch["label_names"] = list("abcdefghij")
        for name in [*(name for name, _ in self.train_list + self.test_list), "batches.meta"]:
            (folder / name).write_bytes(pickle.dumps(batch))

    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    message = refusal(train_search.main)
    assert "cannot download" in message and "cifar-10-python.tar.gz" in message

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", download)
    with monkeypatch.context() as patch:
        patch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
        data = load("cifar10")
    assert data.spec.classes == list("abcdefghij") and data.spec.mean[0] == 0.49139968
    assert np.array_equal(data.splits["test"].pixels.flatten(1), noise(20, 3072))
    assert "incomplete or damaged" in refusal(train_search.main, *words({"seed": 1}))
