"""Tests of runtime/flags.py and presets.py."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import utils
from runtime import extensions, presets
from runtime.flags import flag
from support import SEARCH, refusal
from train_final import TrainFlags
from train_search import SearchFlags, main, search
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
    search(**SEARCH | numbers, preset="fast", save="run")
    assert utils.read_json(Path("run/config.json"))["seed"] == 1


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--space nb201", "--layers 5"),
        ("--space nb201", "--nodes 3"),
        ("--space nb201", "--final_layers 5"),
        ("", "--num_cells 2"),
        ("", "--knn 3"),
        ("", "--stale_survivors"),
        ("", "--finalist_steps 5"),
        ("", "--keep_fittest"),
        ("--algo nevonas", "--tsize 2"),
        ("--algo nevonas", "--cutout_length 4"),
        ("--algo random", "--mutate_rate 0"),
        ("--algo regularized", "--no_crossover"),
        ("--decode none", "--decode_k 2"),
        ("--preset fast", "--learning_rate 0.1"),
        ("--preset fast", "--batch_size 8"),
        ("--preset fast", "--bn batch"),
        ("--preset fast --finalists 2", "--weight_decay 0"),
        ("--table t.csv --fitness valid", "--max_images 20"),
        ("--table t.csv --fitness valid", "--init_channels 8"),
        ("--preset own", "--init_channels 8"),
        ("--preset own", "--finalist_madds 1"),
        ("--preset own", "--orthogonal"),
        ("--preset own --max_queries 5", "--finalists 3"),
    ],
)
def test_a_flag_that_the_search_would_ignore_is_refused(flags, ignored):
    message = refusal(main, *flags.split(), *ignored.split())
    assert f"{ignored.split()[0]} would have no effect, because" in message
    assert not list(Path().iterdir())


def test_a_resumed_search_refuses_a_change_that_it_would_ignore():
    search(**SEARCH, save="run")
    assert "no effect" in refusal(main, "--resume", "run", "--finalist_steps", 9)


@pytest.mark.parametrize(
    ("given", "pop_size", "generations"),
    [
        ({"preset": "fast"}, 50, 30),
        ({"preset": "fast", "algo": "nevonas"}, 50, 30),
        ({"preset": "fast", "algo": "surrogate"}, 2, 30),
        ({"preset": "fast", "algo": "surrogate", "pop_size": 7}, 7, 30),
        ({"preset": "fast", "algo": "regularized"}, 20, 1000),
        ({"preset": "fast", "max_queries": 9}, 50, 9000),
        ({"algo": "surrogate"}, 10, 50),
        ({"algo": "regularized"}, 20, 50),
        ({"preset": "demo", "algo": "regularized"}, 6, 4),
        ({"preset": "own", "pop_size": 8}, 8, 1000),
    ],
)
def test_the_preset_then_the_algorithm_then_the_given_flags(given, pop_size, generations):
    flags = SearchFlags.resolve(given)
    assert (flags.pop_size, flags.generations) == (pop_size, generations)


@pytest.mark.parametrize("kind", [SearchFlags, TrainFlags])
def test_help_shows_every_value_of_the_presets(kind, capsys):
    with pytest.raises(SystemExit):
        kind.parse(None, ["--help"])
    table = " ".join(capsys.readouterr().out.partition("depend on other flags")[2].split())
    for name, value in (item for row in kind.PRESETS for item in row.values.items()):
        assert name in kind.with_extensions().fields()
        if not isinstance(value, bool | presets.Rule):
            assert f"--{name} {value}" in table


def test_the_table_of_extensions_has_exactly_their_flags():
    declared = {}
    for script in "train_search", "train_final":
        for kind in extensions.flag_classes(script):
            top = kind.__module__.partition(".")[0]
            extension = f"{top}/" if "." in kind.__module__ else f"{top}.py"
            declared.setdefault(extension, set()).update(kind.__annotations__)
    assert declared == {extension: set(names) for extension, names in extensions.FLAGS.items()}


def test_a_new_field_is_a_flag_and_says_itself_whether_it_is_inherited():
    @dataclass
    class Mine(TrainFlags):
        mixup: float = flag(0.0, "the amount of mixup", describes="recipe")

    flags = Mine.resolve(Mine.parse(None, ["--mixup", "0.5", "--image_size", "8"]))
    assert (flags.stored()["mixup"], flags.image_size) == (0.5, 8)
    assert "mixup" in flags.describing("recipe") and "mixup" not in flags.describing("network")
