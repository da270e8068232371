"""Tests of loading/folders.py, arrays.py and image_files.py: data sets as they are distributed."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

import train_final
from support import CPU, ImageRunFlags, image_folder, load_data, refusal

SPELLINGS = [
    {"train": "train", "val": "val", "test": "test"},
    {"train": "Training", "val": "Validation", "test": "Testing"},
    {"train": "trainset", "val": "dev", "test": "eval"},
    {"train": "seg_train", "val": "eval", "test": "test2017"},
]


def load(dataset="set", **settings):
    return load_data(ImageRunFlags(dataset=dataset, **settings), CPU, "darts")


def save(path, pixels=None):
    Path("set", path).parent.mkdir(parents=True, exist_ok=True)
    pixels = (
        np.random.default_rng(list(path.encode())).integers(256, size=(8, 8), dtype="u1")
        if pixels is None
        else pixels
    )
    Image.fromarray(pixels).save(Path("set", path), "PNG")


def files(pattern, table=None, header=None, row=None, style=(",", "\n", "")):
    """A writer of the images, at `pattern`, and of their tables."""

    def write(rows, spelling):
        tables = {}
        for n, (split, label, pixels) in enumerate(rows):
            names = {"split": spelling[split], "label": label, "n": f"{n:03}", "number": n}
            save(pattern.format(**names), pixels)
            if table:
                tables.setdefault(table.format(**names), []).append(row.format(**names))
        for name, lines in tables.items():
            text = style[1].join([header, *lines[::-1]] if header else lines).replace(",", style[0])
            Path("set", name).write_bytes((style[2] + text).encode())
        return "set"

    return write


def arrays(x_name, y_name, packed):
    def write(rows, spelling):
        named = {}
        for split, word in spelling.items():
            _, y, x = zip(*(row for row in rows if row[0] == split), strict=True)
            named |= {x_name.format(word): np.stack(x), y_name.format(word): np.array(y)[:, None]}
        Path("set").mkdir()
        for name, array in named.items():
            np.save(f"set/{name}", array)
        np.savez("set.npz", **named)
        return "set.npz" if packed else "set"

    return write


LAYOUTS = {
    "splits": files("{split}/{label}/{n}.png"),
    "wrapped": files("archive/data/{split}/{label}/{n}.png"),
    "doubled": files("{split}/{split}/{label}/{n}.png"),
    "inside classes": files("{label}/{split}/{n}.png"),
    "deep classes": files("{split}/{label}/images/{n}.png"),
    "kaggle": files("{split}_images/{n}.png", "{split}.csv", "id,label", "{n},{label}"),
    "paths": files(
        "images/{n}.png", "{split}.csv", ",Class,file", "{number},{label},images\\{n}.png"
    ),
    "no header": files("{n}.png", "{split}_labels.csv", None, "{n}.png,{label}"),
    "spreadsheet": files(
        "images/{n}.png",
        "labels.csv",
        "Our survey,,\nImage,Split,Finding",
        '{number},{split},"{label}"',
        (";", "\r\n", "\ufeffsep=;\r\n"),
    ),
    "keras": arrays("x_{}", "y_{}", True),
    "medmnist": arrays("{}_images", "{}_labels", True),
    "npy": arrays("{}_x", "{}_y", False),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_set_in_every_layout(layout, seed, capsys):
    rng = np.random.default_rng(seed)
    classes = sorted(
        rng.choice(["cat", "=1+1", "猫", "sea lion", "Bob's", "é"], 2 + seed, False).tolist()
    )
    rows = [
        (split, label, rng.integers(256, size=(8, 9, 3), dtype=np.uint8))
        for split in ("train", "val", "test")
        for label in classes
        for _ in range(rng.integers(1, 4))
    ]
    data = load(LAYOUTS[layout](rows, SPELLINGS[seed]))
    found = [
        (split, data.spec.classes[label], pixels.permute(1, 2, 0).numpy().tobytes())
        for split, images in data.splits.items()
        for label, pixels in zip(images.labels, images.pixels, strict=True)
    ]
    assert sorted(found) == sorted((split, label, x.tobytes()) for split, label, x in rows)
    assert not {"left", "warning:"} & set(capsys.readouterr().out.split())


def sizes(data):
    return data.spec.classes, {name: len(images) for name, images in data.splits.items()}


def test_a_competition_and_its_unlabelled_test_images(capsys):
    for n in range(10):
        save(f"train_images/{n}.png")
        save(f"test_images/{n}.png")
    Path("set/train.csv").write_text(
        "image_id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(10))
    )
    Path("set/test.csv").write_text("image_id,width\n0,8\n1,8\n")
    Path("set/sample_submission.csv").write_text("image_id,label\n0,7\n")
    assert sizes(load()) == (["0", "1"], {"train": 8, "test": 2})
    assert "left out: 10 images in test_images/" in capsys.readouterr().out


def test_tiny_imagenet(capsys):
    for n in range(4):
        save(f"train/n0{n % 2}/images/{n}.JPEG")
        save(f"val/images/val_{n}.JPEG")
        save(f"test/images/test_{n}.JPEG")
    lines = (f"val_{n}.JPEG\tn0{int(n > 0)}\t0\t3\t4\t6\n" for n in range(4))
    Path("set/val/val_annotations.txt").write_text("".join(lines))
    data = load()
    assert data.spec.classes == ["n00", "n01"] and data.splits["test"].labels.tolist() == [
        0,
        1,
        1,
        1,
    ]
    assert "left out: 4 images in test/\n" in capsys.readouterr().out


def test_classes_may_be_trains_and_test_tubes():
    classes = ["bullet train", "car", "test tube", "train"]
    assert load(image_folder("set", classes)).spec.classes == classes


def test_a_bare_x_and_y_and_what_is_left_out_of_arrays(capsys):
    x, y = np.random.default_rng(0).random((10, 8, 8)), np.arange(10) % 2
    np.savez("set.npz", X=x, y=y, x_test=x, names=np.array([{}]))
    assert sizes(load("set.npz")) == (["0", "1"], {"train": 8, "test": 2})
    assert "left out: the array x_test; the array names" in capsys.readouterr().out


def test_all_that_is_left_out_is_counted(capsys):
    image_folder("set/train")
    for name in "test/1.png", "test/2.png", "extra/a/1.png", "train/a/1.HEIC", "train/b/2.HEIC":
        save(name)
    load()
    output = capsys.readouterr().out
    for words in "2 images in test/", "1 image in extra/", "2 .HEIC files":
        assert words in output


def test_splits_on_two_scales_are_refused():
    x, y = np.random.default_rng(0).normal(size=(10, 8, 8)), np.arange(10) % 2
    np.savez("set.npz", x_train=x, y_train=y, x_test=x * 100, y_test=y)
    assert re.search(
        "test images.* another scale", refusal(train_final.main, "--dataset", "set.npz")
    )


@pytest.mark.parametrize("link", ["set/a/again", "set/again"])
@pytest.mark.parametrize("target", [".", ".."])
def test_a_link_back_up_is_not_followed(link, target):
    image_folder("set", count=5)
    Path(link).symlink_to(target)
    assert sizes(load()) == (["a", "b"], {"train": 8, "test": 2})


@pytest.mark.parametrize(
    ("names", "table", "cause"),
    [
        ("train/a/1 train/b/1 val/1", "", "val is not sorted by class"),
        ("train/a/1 train/b/1 testing/a/1 test_2/a/1", "", "has both test_2/ and testing/"),
        ("train_images/1 test_images/1", "", "labels.csv"),
        ("a/train/1 b/2", "", "but b/ has none"),
        ("v1/train/a/1 v1/train/b/1 v2/train/a/1", "", "several data sets"),
        ("test/a/1 test/b/1", "", "no train split"),
        ("images/1", "id,label\n1,a\n2,b", "line 3 names '2', which is no image"),
        ("images/1", "id,label\n1,a\n1,b", "and an earlier line as 'a'"),
        ("images/1", "id,age,sex\n1,a,b", "any of age, sex: name one with --label_column"),
        ("images/1", "id,label\n1,a,b", "3 fields for 2 columns"),
        ("images/a/1 images/b/1", "id,label\n1,a", "give its path"),
        ("images/1", "id,label\n1,\udce9", "save it as UTF-8"),
    ],
)
def test_an_ambiguous_layout_is_explained(names, table, cause):
    for name in names.split():
        save(f"{name}.png")
    if table:
        Path("set/labels.csv").write_text(table, errors="surrogateescape")
    assert cause in refusal(train_final.main, "--dataset", "set")


@pytest.mark.parametrize("name", ["mnist", "fashionmnist", "svhn"])
def test_more_sets_through_torchvision(name, monkeypatch):
    x, y = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype="u1"), np.arange(20) % 10
    if name == "svhn":
        Path("data").mkdir()
        for split in "train", "test":
            content = {
                "X": np.stack([x] * 3).transpose(2, 3, 0, 1),
                "y": np.where(y, y, 10)[:, None],
            }
            pytest.importorskip("scipy.io").savemat(f"data/{split}_32x32.mat", content)
        monkeypatch.setattr(datasets.SVHN, "download", lambda self: None)
        monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    else:
        (raw := Path("data", "MNIST" if name == "mnist" else "FashionMNIST", "raw")).mkdir(
            parents=True
        )
        for split in "train", "t10k":
            (raw / f"{split}-images-idx3-ubyte").write_bytes(
                struct.pack(">4I", 2051, *x.shape) + x.tobytes()
            )
            (raw / f"{split}-labels-idx1-ubyte").write_bytes(
                struct.pack(">2I", 2049, 20) + bytes(y.tolist())
            )
    test = load(name).splits["test"]
    assert np.array_equal(test.pixels[:, 0], x) and test.labels.tolist() == y.tolist()
    assert train_final.TrainFlags.resolve({"dataset": name}).no_flip == (name != "fashionmnist")
    assert load(image_folder(name)).spec.classes == ["a", "b"]  # a folder of that name comes first
