"""Tests of search_extras/authors.py."""

import numpy as np
import pytest

from runtime import named_sets
from runtime.batches import TensorSplit
from search_extras import authors
from support import SEARCH, populations, usable
from train_search import SearchFlags, search

pytestmark = pytest.mark.usefixtures("_unchecked")
NAMES = "pop_size batch_size nesterov cutout bn knn stale_survivors mutate_rate precision".split()


@pytest.mark.parametrize(
    ("algo", "space", "wanted"),
    [
        ("evnas", "darts", [50, 64, False, True, "batch", 5, False, 0.1, "float32"]),
        ("evnas", "nb201", [50, 64, True, False, "running", 5, False, 0.1, "float32"]),
        ("nevonas", "darts", [20, 64, False, False, "running", 3, True, 0.2, "float32"]),
        ("nevonas", "nb201", [20, 256, True, False, "batch", 5, True, 0.2, "float32"]),
    ],
)
def test_the_settings_and_splits_are_the_authors(algo, space, wanted, monkeypatch):
    flags = SearchFlags.resolve({"preset": "authors", "algo": algo, "space": space})
    assert [getattr(flags, name) for name in NAMES] == wanted
    images = np.zeros((50_000, 1)), np.arange(50_000) % 10
    monkeypatch.setattr(named_sets, "cifar", lambda *_: (images, images, None))
    rows = [int(name[6:-1]) for name in authors.splits(flags).splits["train"].names]
    if (algo, space) == ("evnas", "darts"):
        assert rows == list(range(25_000))
    else:  # the list that the authors ship
        assert rows[:5] == [0, 5, 7, 11, 13] and sum(rows) == 623_618_849


@pytest.mark.parametrize("space", ["darts", "nb201"])
def test_each_individual_meets_the_validation_images_anew(space, monkeypatch):
    def batches(self, indices, augmentation=None, original=TensorSplit.batches):
        if len(self) == 10:
            passes.append((tuple(np.concatenate(indices)), augmentation and augmentation.cutout))
        return original(self, indices, augmentation)

    passes = []
    monkeypatch.setattr(TensorSplit, "batches", batches)
    settings = usable(SEARCH | {"preset": "authors", "space": space, "layers": 3, "nodes": 2})
    settings |= {"train_portion": 0.75, "learning_rate_min": 0.025}
    search(**settings, save="whole")
    assert len(set(passes)) == 6 and {x for _, x in passes} == {4 if space == "darts" else None}
    search(**settings | {"generations": 1}, save="run")
    search(resume="run", generations=2)
    assert populations("run") == populations("whole")
