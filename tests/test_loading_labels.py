"""Tests of loading/labels.py."""

import re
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
    assert re.search("splits: the column phase .* not used: is_valid", capsys.readouterr().out)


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


def classes_by_file(**settings):
    data = loaded_set(**settings)
    return {
        Path(name).stem: data.spec.classes[label]
        for images in data.catalog.splits.values()
        for name, label in zip(images.names, images.labels, strict=True)
    }


@pytest.mark.parametrize(
    ("written", "flags", "meant"),
    [
        ("cat|cat|Cat|dog|NA", {"merge_spellings": True, "leave_out": "NA"}, "cat|cat|cat|dog|"),
        ("AA|Aa|aa|dog|NA", {"is_class": ["AA", "Aa", "aa", "NA"]}, "AA|Aa|aa|dog|NA"),
        ("AA|Aa|nan|1|1.0", {"as_is": True}, "AA|Aa|nan|1|1.0"),
        ("0|1|1.0|NA|?", {}, "0|1|1||"),
        ("a b|a b|A_b|none|Unlabeled", {"merge_spellings": True}, "a b|a b|a b|none|"),
        ("a|A|na|+|-", {}, "a|A|na|+|-"),
    ],
)
def test_spellings_of_one_class_and_of_none(written, flags, meant):
    save_noise(*(f"images/{n}.png" for n in range(15)))
    write_table("file,label", (f"{n}.png,{written.split('|')[n % 5]}" for n in range(15)))
    wanted = {str(n): x for n in range(15) if (x := meant.split("|")[n % 5])}
    assert classes_by_file(**flags) == wanted
    if flags.keys() - {"as_is"}:
        with pytest.raises(UserError, match=r"--is_class .* (--leave_out|--merge_spellings)"):
            loaded_set()


@pytest.mark.parametrize("name", ["no_label", "null", "NA", "-", "unlabeled", "ONE"])
def test_a_full_folder_is_never_dropped_or_merged_for_its_name(name):
    save_noise(*(f"{c}/{n}.png" for c in ("0", "one", name) for n in range(5)))
    with pytest.raises(UserError, match=f"--is_class .*{name}"):
        loaded_set()
    assert name in loaded_set(is_class=[name, "one"]).spec.classes


def test_a_repositorys_root_is_not_two_classes():
    save_noise(*(f"Dataset/{c}/{n}.png" for c in range(3) for n in range(5)))
    save_noise(*(f"Examples/{c}.png" for c in range(3)))
    with pytest.raises(UserError, match=r"--is_class Dataset .* --dataset .*set/Dataset"):
        loaded_set()
    assert loaded_set(leave_out="Examples").spec.classes == ["0", "1", "2"]


def test_a_table_may_repeat_a_name_that_several_class_folders_have():
    save_noise(*(f"train/{c}/{n}.png" for c in "ab" for n in range(5)))
    write_table("filename,class", (f"{n}.png,{c}" for c in "ab" for n in range(5)), "train.csv")
    train = loaded_set().catalog.splits["train"]
    assert [name[6] for name in train.names] == ["ab"[label] for label in train.labels]


def test_label_column_names_one_of_a_tables_columns_even_with_spaces_between_them():
    save_noise(*(f"images/{n}.png" for n in range(12)))
    write_table("", (f"images/{n}.png  {n % 2:.1f}     {'xy'[n > 5]}" for n in range(12)))
    with pytest.raises(UserError, match="any of column2, column3: name one with --label_column"):
        loaded_set()
    assert classes_by_file(label_column="column3") == {str(n): "xy"[n > 5] for n in range(12)}


@pytest.mark.parametrize("flag", ["label_column", "leave_out", "is_class"])
def test_a_name_that_the_data_lacks_is_refused(flag):
    save_noise(*(f"{n % 2}/{n}.png" for n in range(12)))
    with pytest.raises(UserError, match=f"--{flag} other cannot be used"):
        loaded_set(**{flag: "other"})
    with pytest.raises(UserError, match=f"--{flag} cannot be used"):
        loaded_set(dataset="shapes", **{flag: "other"})


def test_folders_are_spelt_likewise(capsys):
    folders = "train/cat", "train/dog", "train/no_label", "test/Cat", "test/DOG"
    save_noise(*(f"{x}/{k}{n}.png" for k, x in enumerate(folders) for n in range(3 - k // 3)))
    assert {name[0]: x for name, x in classes_by_file(leave_out="no_label").items()} == dict(
        zip("0134", ["cat", "dog"] * 2, strict=True)
    )
    assert "3 images labelled 'no_label'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "image,target,is_control", lambda n: f"{n}.png,{n % 2},{int(n % 4 == 0)}"),
        ("labels.csv", "image,0,1", lambda n: f"{n}.png,{'1,' if n % 2 == 0 else ',1'}"),
        ("labels.csv", "image,0,1,notes", lambda n: f"{n}.png,{1 - n % 2},{n % 2},seen {n}"),
        ("export.csv", "annotator,choice,id,image", lambda n: f"1,{n % 2},{n + 50},/data/{n}.png"),
        ("labels.txt", "image\tlabel", lambda n: f"{n}.png\t{n % 2}"),
        ("train.txt", "", lambda n: f"images/{n}.png {n % 2}"),
        ("labels.csv", "file,finding,notes", lambda n: f"{n}.png,{n % 2},seen {n}"),
        ("labels.csv", "file,speaker", lambda n: f"{n}.png,{n % 2}"),
        ("data.csv", "image,animal", lambda n: f"{n}.png,{n % 2}"),
    ],
)
def test_the_column_of_the_classes(name, header, row):
    save_noise(*(f"images/{n}.png" for n in range(12)))
    write_table(header, map(row, range(12)), name)
    assert classes_by_file() == {str(n): str(n % 2) for n in range(12)}


@pytest.mark.parametrize(("column", "tested"), [("is_valid", 4), ("isTest", 4), ("is_train", 8)])
def test_a_true_or_false_split(column, tested):
    save_noise(*(f"images/{n}.png" for n in range(12)))
    write_table(f"name,label,{column}", (f"{n}.png,{n % 2},{n < 4}" for n in range(12)))
    assert split_sizes(loaded_set()) == {"train": 12 - tested, "test": tested}


@pytest.mark.parametrize(
    ("header", "broken", "cause"),
    [
        ("file,age,label", "2.png,1", "line 4 has 2 fields"),
        ("file,label,notes", '2.png,0,"torn', "line 4 leaves a quote open"),
        ("file,male,female,finding", "2.png,1,0,flu", "in finding or in its columns of 0s and 1s"),
    ],
)
def test_a_broken_or_unclear_table(header, broken, cause):
    save_noise(*(f"images/{n}.png" for n in range(8)))
    rows = [f"{n}.png,{n % 2},{1 - n % 2}" + ",cold" * header.count("finding") for n in range(8)]
    write_table(header, [*rows[:2], broken, *rows[3:]])
    with pytest.raises(UserError, match=cause):
        loaded_set()


@pytest.mark.parametrize("folder", ["images", "batch{}"])
def test_a_workbook_is_refused_with_the_step_that_mends_it(folder):
    save_noise(*(f"{folder.format(n % 3)}/{n}.png" for n in range(12)))
    Path("set/labels.xlsx").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"labels.xlsx is a workbook: save it .* CSV UTF-8"):
        loaded_set()
    write_table("file,label", (f"{n}.png,{n % 2}" for n in range(12)))
    assert classes_by_file() == {str(n): str(n % 2) for n in range(12)}


def test_a_table_beats_the_folders_and_what_it_lacks_is_left_out(capsys):
    save_noise(*(f"batch{n % 3}/{n}.png" for n in range(14)))
    write_table("file,label", (f"batch{n % 3}/{n}.png,{n % 2}" for n in range(12)))
    assert classes_by_file() == {str(n): str(n % 2) for n in range(12)}
    assert "1 image in batch0/" in capsys.readouterr().out


@pytest.mark.parametrize("flat", ["test", "val"])
def test_a_table_labels_a_flat_folder_beside_class_folders(flat):
    save_noise(*(f"train/{n % 2}/{n}.png" if n < 8 else f"{flat}/{n}.png" for n in range(12)))
    write_table("file,label", (f"{n}.png,{n % 2}" for n in range(8, 12)), f"{flat}.csv")
    assert classes_by_file() == {str(n): str(n % 2) for n in range(12)}
    assert split_sizes(loaded_set()) == {"train": 8, "test": 4}


def test_a_table_corrects_a_few_folders_and_remarks_correct_none():
    save_noise(*(f"{'ab'[n % 2]}/{n}.png" for n in range(12)))
    wanted = {str(n): "ab"[n % 2] for n in range(12)}
    write_table("file,camera,lens", (f"{n}.png,{n % 3},x{n}" for n in range(12)), "meta.csv")
    assert classes_by_file() == wanted
    write_table("file,label", ["0.png,b", "1.png,b", "2.png,a", "gone.png,a"])
    assert classes_by_file() == wanted | {"0": "b"}
