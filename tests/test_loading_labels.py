"""Tests of loading/labels.py."""

from pathlib import Path

import pytest

from loading import image_files
from support import (
    loaded_set,
    save_noise,
    split_sizes,
    write_table,
)
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_a_split_column_is_known_by_its_values_and_any_other_is_named(capsys):
    save_noise(*(f"images/{n}.png" for n in range(10)))
    rows = (f"{n}.png,{n % 2},{'Test' if n < 4 else 'train'},{n < 2}" for n in range(10))
    write_table("file,label,phase,is_valid", rows)
    assert split_sizes(loaded_set()) == {"train": 6, "test": 4}
    assert "its column phase; columns not used: is_valid" in capsys.readouterr().out


def test_a_roboflow_export():
    for split, images in ("train", 6), ("valid", 2), ("test", 3):
        save_noise(*(f"{split}/{n}.png" for n in range(images)))
        rows = (
            f"{n}.png, " + ", ".join(str(int(n % 3 == c)) for c in range(3)) for n in range(images)
        )
        write_table("filename, Cat, Y, dog", rows, f"{split}/_classes.csv")
    data = loaded_set()
    assert data.spec.classes == ["Cat", "Y", "dog"] and split_sizes(data) == {
        "train": 6,
        "val": 2,
        "test": 3,
    }
    assert data.splits["test"].labels.tolist() == [0, 1, 2]
    write_table("filename, Cat, Y, dog", ["0.png, 1, 0, 1"], "test/_classes.csv")
    with pytest.raises(UserError, match="line 2 has both Cat and dog"):
        loaded_set()


def test_a_val_or_test_split_may_lack_classes(capsys):
    save_noise(
        *(f"train/{c}/{n}.png" for c in "abc" for n in range(3)), "val/b/x/0.png", "test/c/0.png"
    )
    Path("set/test/a").mkdir()
    splits = loaded_set().splits
    assert (splits["val"].labels.tolist(), splits["test"].labels.tolist()) == ([1], [2])
    assert "test has no images of 2 of the classes: a, b" in capsys.readouterr().out


@pytest.mark.parametrize(
    "form", ["/home/me/old/images/im{}.png", r"C:\data\IM{}.PNG", "../im{}.jpg"]
)
def test_paths_that_are_spelt_otherwise(form):
    save_noise(*(f"images/im{n}.png" for n in range(10)))
    write_table("path,label", (f"{form.format(n)},{'ab'[n > 4]}" for n in range(10)))
    train = loaded_set().catalog.splits["train"]
    assert [int(path[-5]) > 4 for path in image_files.paths(train)] == train.labels.tolist()


@pytest.mark.parametrize("rows", [[], ["im0.png,", "im1.png,"]])
def test_a_table_without_labels_is_named(rows):
    save_noise(*(f"images/im{n}.png" for n in range(4)))
    write_table("path,label", rows)
    with pytest.raises(UserError, match=r"labels.csv gives no image a class"):
        loaded_set()


def test_a_table_that_matches_nothing_is_named_with_its_first_row():
    save_noise(*(f"images/im{n}.png" for n in range(4)))
    write_table("path,label", (f"photo{n}.png,{n % 2}" for n in range(4)))
    with pytest.raises(
        UserError, match=r"labels.csv names none of the images; line 2 is photo0.png"
    ):
        loaded_set()


def test_an_unrelated_table_beside_class_folders(capsys):
    names = [f"pets/{c}/{c}{n}.png" for c in ("cat", "dog") for n in range(6)]
    save_noise(*names)
    write_table(
        "file,source",
        (f"{name},{'web' if n % 2 else 'own'}" for n, name in enumerate(names)),
        "sources.csv",
    )
    with pytest.raises(UserError, match=r"column source of .* or the folders cat, dog"):
        loaded_set()
    Path("set/sources.csv").unlink()
    assert loaded_set().spec.classes == ["cat", "dog"]
    assert "labels: the names of the folders" in capsys.readouterr().out


def test_doubtful_labels_are_warned_of(capsys):
    save_noise(*(f"images/{n}.png" for n in range(12)))
    write_table("file,label", (f"{n}.png,{['cat', 'Cat', 'dog', 'NA'][n % 4]}" for n in range(12)))
    loaded_set()
    output = capsys.readouterr().out
    assert "'Cat' and 'cat' count as different" in output and "'NA' counts as a class" in output
