"""Tests of runtime/flags.py."""

from pathlib import Path

import numpy as np
import pytest

import utils
from support import SEARCH, refusal
from train_search import main, search
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")


@pytest.mark.parametrize(
    "name", ["layers", "num_cells", "init_channels", "pop_size", "image_size", "final_layers"]
)
def test_limits(name):
    assert f"--{name} must be at most" in refusal(main, f"--{name}", 1_000_000)


@pytest.mark.parametrize(
    "given",
    [
        {"pop_size": None},
        {"generations": None},
        {"objectives": 3},
        {"primitives": 1.5},
        {"dataset": 3},
    ],
)
def test_a_setting_of_the_wrong_type_is_named(given):
    with pytest.raises(UserError, match=f"{next(iter(given))} must be"):
        search(**SEARCH | given)


def test_numpy_numbers_are_settings():
    numbers = {"seed": np.int64(1), "mutate_rate": np.float32(0.5), "no_flip": np.True_}
    search(**SEARCH | numbers, preset="fast", decode="none", bn="batch", save="run")
    assert utils.read_json(Path("run/config.json"))["seed"] == 1
