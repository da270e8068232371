"""Tests of loading/groups.py."""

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


@pytest.mark.parametrize("column", ["age_group", "patient_age", "annotator"])
def test_other_columns_are_no_groups(column):
    in_a_table(f"file,{column},label", lambda n: n // 20)()
    assert not any(loaded_set().catalog.splits["train"].groups)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (in_a_table("file,patient,label", lambda n: n % 2), "no group can be held out"),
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
