"""Tests of loading/groups.py."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from runtime import intervals
from support import loaded_set, noise_images, save_noise, write_table
from utils import UserError

NUMBERS = range(40)  # image n is of class n % 2, and of patient n // 4


def patients_on_each_side(**settings):
    found = {}
    for split, images in loaded_set(0.75, **settings).catalog.splits.items():
        numbers = (Path(name.strip("]").replace("[", "_")).stem for name in images.names)
        found[split] = {int(number.rpartition("_")[2]) // 4 for number in numbers}
    return {split: len(patients) for split, patients in found.items()}


def in_a_table(header, patient, pattern="images/{n}.png", name="labels.csv"):
    def write():
        save_noise(*(pattern.format(n=n, label=n % 2) for n in NUMBERS))
        label = ",{}" if "label" in header else ""
        write_table(header, (f"{n}.png,{patient(n)}{label.format(n % 2)}" for n in NUMBERS), name)
        return {}

    return write


def in_names(pattern, **settings):
    def write():
        save_noise(*(pattern.format(n=n, label=n % 2, patient=n // 4) for n in NUMBERS))
        if "{label}" not in pattern:
            write_table("file,label", (f"{n}.png,{n % 2}" for n in NUMBERS))
        return settings

    return write


def in_an_array(name, **settings):
    def write():
        n = np.array(NUMBERS)
        np.savez("set.npz", x=noise_images(40, 8, 8), y=n % 2, **{name: n // 4 * 1.0})
        return {"dataset": "set.npz"} | settings

    return write


WAYS = {
    "a column": in_a_table("file,Patient ID,label", lambda n: n // 4),
    "cases": in_a_table("file,speaker,label", lambda n: f"{'Pp'[n % 2]}{n // 4}"),
    "numbers": in_a_table("file,group,label", lambda n: f"{n // 4}{'.0' * (n % 2)}"),
    "beside classes": in_a_table("file,subject", lambda n: n // 4, "{label}/{n}.png", "meta.csv"),
    "subfolders": in_names("{label}/x{patient}/day/{n}.png"),
    "named folders": in_names("patient{patient}/{n}.png"),
    "a pattern": in_names("{label}/P{patient}_{n}.png", groups=r"^P(\d+)_"),
    "an array": in_an_array("patient_id"),
    "another array": in_an_array("site", groups="site"),
}


@pytest.mark.parametrize("way", WAYS)
def test_groups_stay_on_one_side_unless_there_are_to_be_none(way):
    settings = WAYS[way]()
    assert patients_on_each_side(**settings) == {"train": 6, "val": 2, "test": 2}
    assert sum(patients_on_each_side(**settings | {"groups": "none"}).values()) > 10


def in_folders(names, each, pattern="{c}/{name}/{n}.png"):
    for c, name, n in itertools.product("ab", names, range(each)):
        save_noise(pattern.format(c=c, name=name, n=n))


def numbered(form, count):
    return [form.format(n + 1) for n in range(count)]


WORDS = "dent scratch crack stain hole burr rust chip warp".split()


@pytest.mark.parametrize(
    ("names", "each", "pattern", "reading"),
    [
        (WORDS[:2], 10, "{c}/{name}/{n}.png", "kinds"),
        (WORDS[:6], 3, "{c}/{name}/{n}.png", "kinds"),
        (numbered("type{}", 9), 3, "{c}/{name}/{n}.png", "kinds"),
        (numbered("2024-{:02}", 12), 3, "{c}/{name}/{n}.png", "kinds"),
        (numbered("{}", 3), 5, "{c}/{name}/{n}.png", "kinds"),
        (numbered("patient{}", 5), 2, "{c}/north/2024/{name}/day1/{n}.png", "groups"),
        ([f"subject_{x}" for x in "abcde"], 2, "{c}/{name}/{n}.png", "groups"),
        (numbered("S{}", 9), 2, "{c}/{n}x/{name}/{n}.png", "groups"),
        (numbered("patient{}", 3), 3, "{c}/north/{name}/{n}.png", "subfolder:2"),
        (numbered("{}", 6), 3, "{c}/{name}/{n}.png", "subfolder"),
        (WORDS, 2, "{c}/{name}/{n}.png", "subfolder"),
    ],
)
def test_subfolders_are_groups_only_where_that_is_plain(names, each, pattern, reading, capsys):
    in_folders(names, each, pattern)
    settings = {"groups": reading} if reading.startswith("subfolder") else {}
    if settings:
        with pytest.raises(
            UserError, match=f"Add --groups {reading} for the first, or --groups none"
        ):
            loaded_set()
    splits = loaded_set(**settings).catalog.splits
    trained = {name for name in names if any(f"/{name}/" in x for x in splits["train"].names)}
    if reading == "kinds":
        assert trained == set(names) and not any(splits["train"].groups)
    else:
        held = sorted(name.lower().replace("_", " ") for name in set(names) - trained)
        assert sorted(set(splits["test"].groups)) == held
        assert f"groups held out to test: {', '.join(held)}\n" in capsys.readouterr().out


def test_kinds_may_be_in_both_of_a_users_splits():
    for split in "train", "test":
        in_folders(WORDS[:3], 2, split + "/{c}/{name}/{n}.png")
    assert len(loaded_set().splits["test"]) == 12


def test_a_column_of_a_few_scenes_holds_kinds(capsys):
    in_a_table("file,scene,label", lambda n: WORDS[n // 8])()
    assert not any(loaded_set().catalog.splits["train"].groups)
    assert "the values of scene are no groups (--groups scene" in capsys.readouterr().out


@pytest.mark.parametrize("column", ["age_group", "patient_age", "annotator"])
def test_other_columns_are_no_groups(column):
    in_a_table(f"file,{column},label", lambda n: n // 20)()
    assert not any(loaded_set().catalog.splits["train"].groups)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (in_a_table("file,patient,label", lambda n: n % 2), "Add --groups patient"),
        (in_a_table("file,patient,label", lambda n: "" if n % 4 else n), "has no group"),
        (
            in_a_table("file,patient,split,label", lambda n: f"{n % 3},{('test', 'train')[n > 9]}"),
            "3 of the groups.* in both train and test",
        ),
    ],
)
def test_unusable_groups_are_refused_with_the_way_out(write, cause):
    write()
    with pytest.raises(UserError, match=f"{cause}.*--groups none"):
        loaded_set()
    assert len(loaded_set(groups="none").splits) == 2


@pytest.mark.parametrize(
    ("groups", "cause"),
    [("site", "no such"), (r"Q(\d)", "does not match"), ("(", "not a valid regular")],
)
def test_groups_that_are_not_there(groups, cause):
    in_names("{label}/P{patient}_{n}.png")()
    with pytest.raises(UserError, match=cause):
        loaded_set(groups=groups)


@pytest.mark.parametrize(("count", "size"), [(6, 40), (30, 8), (100, 2)])
def test_the_interval_over_groups_holds_the_true_accuracy_and_a_plain_one_does_not(count, size):
    rng, ones = np.random.default_rng(0), np.ones(count * size)
    groups, covered = np.repeat(np.arange(1, count + 1).astype(str), size), np.zeros(2)
    for _ in range(400):
        hits = rng.random(count * size) < np.repeat(rng.beta(1.6, 0.4, count), size)
        for n, among in enumerate([groups, np.full(len(groups), "")]):
            low, high = intervals.wilson(hits, among, ones)
            covered[n] += (low <= 80 <= high) / 400
    assert 0.92 < covered[0] < 0.995 and covered[1] < covered[0] - 0.02
