"""The one table of the defaults that depend on other flags. --help prints it.

A setting gets the default that its flag declares, then the value of every row below that applies,
in order, and last whatever the user gave.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

import evolution

Settings = dict[str, Any]  # the values of some flags, by name
_FLAGS_PER_LINE = 4  # in --help
BASELINES = ("darts", "gdas", "rsps", "spos", "fairnas")  # see weight_sharing/baselines.py
GENERATIONS_PER_QUERY = 1000  # far more than a search needs that still meets new cells


def words(value: Any) -> list[Any]:
    """Return the names in a list, or in text with spaces or commas. Functions are kept whole."""
    if value is None:
        return []
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and not callable(value)
    names: list[Any] = []
    for item in value if is_list else [value]:
        names += [item] if callable(item) else str(item).replace(",", " ").split()
    return list(dict.fromkeys(names))


class Rule(NamedTuple):
    """A condition or a value that follows from the other settings, and its text for --help."""

    text: str
    of: Callable[[Settings], Any]


class Row(NamedTuple):
    conditions: list[Rule]
    values: Settings  # each may be a Rule


def _is(name: str, *values: str) -> Rule:
    return Rule(f"--{name} {'/'.join(values)}", lambda settings: settings.get(name) in values)


def _has(name: str) -> Rule:
    return Rule(f"--{name}", lambda settings: bool(settings.get(name)))


def is_baseline(algo: Any, *names: str) -> bool:
    """Tell whether --algo is one of these baselines, and not a user's algorithm of that name."""
    return algo in names and algo not in evolution.ALGORITHMS


def _baseline(*names: str) -> Rule:
    return Rule(f"--algo {'/'.join(names)}", lambda x: is_baseline(x["algo"], *names))


def _lacks_cuda(settings: Settings) -> bool:
    device = settings["device"] or ("cuda" if torch.cuda.device_count() else "cpu")
    return settings["gpu"] is None and not device.startswith("cuda")


def _scores_are_fixed(settings: Settings) -> bool:
    is_frozen = settings.get("supernet") or settings.get("sampling") not in (None, "population")
    return bool(is_frozen) or fitness_of(settings) != "supernet"


def _is_nsga2(settings: Settings) -> bool:
    """A user's subclass of NSGA2 gets NEvoNAS's defaults too."""
    return issubclass(evolution.ALGORITHMS.get(settings["algo"], object), evolution.NSGA2)


def _has_function_among_objectives(settings: Settings) -> bool:
    objectives = words(settings["objectives"])
    return len(objectives) > 1 and any(map(callable, objectives))


def fitness_of(settings: Settings) -> Any:
    """Return --fitness or, if accuracy is not among the objectives, their first function."""
    fitness, objectives = settings.get("fitness", "supernet"), words(settings["objectives"])
    if "accuracy" in objectives or callable(fitness):
        return fitness
    return next(filter(callable, objectives), fitness)


_DARTS, _NB201 = _is("space", "darts"), _is("space", "nb201")
_OWN, _AUTHORS = _is("preset", "own"), _is("preset", "authors")
_FULL_SIZE = _is("preset", "paper", "authors", "fast", "single_path")
_SINGLE_PATH, _BY_SIZE = _is("preset", "single_path"), _is("sampling", "by_size")
_NO_BASELINE = Rule("no baseline as --algo", lambda x: not is_baseline(x["algo"], *BASELINES))
_SURROGATE, _REGULARIZED = _is("algo", "surrogate"), _is("algo", "regularized")
_NEVONAS = Rule("--algo nevonas", _is_nsga2)
_NOT_NEVONAS = Rule("any --algo but nevonas", lambda settings: not _is_nsga2(settings))
_FUNCTION = Rule("a Python function among several objectives", _has_function_among_objectives)
_FIXED_SCORES = Rule("a frozen supernet or none", _scores_are_fixed)
_TRADE_OFF = Rule(
    "a cost among the --objectives", lambda x: len({*words(x["objectives"])} - {"novelty"}) > 1
)
_CORES = Rule(
    "(the number of cores, from 2 to 8)", lambda _: min(8, max(2, torch.get_num_threads()))
)
_HALF = Rule("(half of --pop_size)", lambda settings: max(2, settings["pop_size"] // 2))
_UNTIL_SPENT = Rule(
    f"({GENERATIONS_PER_QUERY} times --max_queries)",
    lambda settings: GENERATIONS_PER_QUERY * settings["max_queries"],
)

SEARCH = [
    # Which algorithm runs, in which space. The later rows depend on both.
    Row([_FUNCTION], {"algo": "nevonas"}),
    Row([_OWN], {"algo": "ladder", "space": "nb201"}),
    # The papers' settings. Those of EvNAS on CIFAR-10 in the DARTS space are the flags' defaults.
    Row(
        [_NEVONAS],
        {"pop_size": 20, "mutate_rate": 0.2, "cutout": False, "objectives": "accuracy novelty"},
    ),
    Row([_NB201], {"nesterov": True}),
    Row([_NEVONAS, _NB201], {"batch_size": 256}),
    Row([_is("dataset", "cifar100", "imagenet16-120")], {"train_portion": 0.8}),
    # The baselines' published settings: NAS-Bench-201's, except for DARTS in its own space.
    Row([_baseline(*BASELINES)], {"nesterov": True, "weight_decay": 5e-4, "cutout": False}),
    Row([_baseline("darts"), _DARTS], {"nesterov": False, "weight_decay": 3e-4}),
    Row([_baseline("darts", "gdas")], {"arch_learning_rate": 3e-4, "arch_weight_decay": 1e-3}),
    Row([_baseline("gdas")], {"generations": 250}),
    Row([_baseline("rsps", "spos")], {"sampling": "uniform", "supernet_epochs": 250}),
    Row([_baseline("fairnas")], {"sampling": "fair", "supernet_epochs": 200}),
    Row([_baseline("spos", "fairnas")], {"generations": 20, "bn": "batch"}),
    Row(
        [_baseline("rsps")],
        {"generations": 1, "pop_size": 100, "bn": "batch", "val_images": 512},
    ),
    # The presets.
    Row(
        [_SINGLE_PATH, _NO_BASELINE],
        {
            "sampling": "by_size",
            "orthogonal": True,
            "learning_rate": 0.02,
            "nesterov": True,
            "batch_size": 64,
            "cutout": False,
            "generations": 20,
            "score": "loss",
            "bn": "batch",
            "val_images": 4096,
            "eval_batch_size": 256,
        },
    ),
    Row(
        [_SINGLE_PATH, Rule("no CUDA GPU", _lacks_cuda)],
        {"init_channels": 8, "layers": 5, "num_cells": 2, "supernet_image_size": 16},
    ),
    Row([_SINGLE_PATH, _NO_BASELINE, Rule("no CUDA GPU", _lacks_cuda)], {"val_images": 1024}),
    Row([_BY_SIZE], {"size_schedule": 4.0}),
    Row([_SINGLE_PATH, _BY_SIZE], {"size_weight": 3.0}),
    Row([_AUTHORS], {"precision": "float32", "eval_batch_size": 1024}),
    Row([_AUTHORS, _NOT_NEVONAS, _DARTS], {"bn": "batch", "seed": 18}),
    Row([_AUTHORS, _NOT_NEVONAS, _NB201], {"bn": "running", "seed": 18, "cutout": False}),
    Row([_AUTHORS, _NEVONAS, _DARTS], {"bn": "running", "stale_survivors": True, "knn": 3}),
    Row([_AUTHORS, _NEVONAS, _NB201], {"bn": "batch", "stale_survivors": True}),
    Row(
        [_is("preset", "fast")],
        {"fitness": "proxy", "num_cells": 1, "generations": 30, "pop_size": 50},
    ),
    Row(
        [_OWN],
        {
            "fitness": "training",
            "finalists": 10,
            "generations": 1000,
            "pop_size": _CORES,  # each core trains one network
            "batch_size": 64,
            "train_portion": 0.8,
        },
    ),
    Row([_OWN, _TRADE_OFF], {"finalists": 17}),
    Row([_OWN, _has("minutes")], {"finalists": 2000}),  # so that only the clock cuts it short
    Row(
        [_is("preset", "demo")],
        {
            "dataset": "shapes",
            "max_images": 1000,
            "train_portion": 0.8,
            "generations": 4,
            "pop_size": 6,
            "init_channels": 8,
            "layers": 3,
            "num_cells": 1,
            "batch_size": 32,
            "cutout": False,
            "learning_rate": 0.1,
            "learning_rate_min": 0.01,
        },
    ),
    Row([_is("preset", "demo"), _has("sampling")], {"supernet_epochs": 4}),
    # The algorithms that are not the papers'.
    Row([_REGULARIZED, _FULL_SIZE], {"pop_size": 20, "generations": 50}),
    Row([_REGULARIZED, _FULL_SIZE, _FIXED_SCORES], {"generations": 1000}),
    Row([_REGULARIZED], {"tsize": _HALF}),
    # The surrogate does best when it learns each score at once, so its generations are small.
    Row([_SURROGATE, _FULL_SIZE], {"pop_size": 10}),
    Row([_SURROGATE, _FULL_SIZE, _FIXED_SCORES], {"pop_size": 2}),
    # A budget of queries ends a search, unless it stops finding new cells.
    Row([_has("max_queries")], {"generations": _UNTIL_SPENT}),
]

TRAINING = [
    # NAS-Bench-201's recipe. The flags' defaults are the papers' recipe for a DARTS cell.
    Row(
        [Rule("a NAS-Bench-201 cell", lambda settings: str(settings["arch"]).startswith("|"))],
        {
            "epochs": 200,
            "init_channels": 16,
            "batch_size": 256,
            "learning_rate": 0.1,
            "nesterov": True,
            "weight_decay": 5e-4,
            "grad_clip": 0.0,
            "cutout": False,
            "auxiliary": False,
            "drop_path_prob": 0.0,
        },
    )
]


def applying(rows: Sequence[Row], defaults: Settings, given: Settings) -> Settings:
    """Return the values of the rows whose conditions hold."""
    values: Settings = {}
    for row in rows:
        settings = defaults | values | given
        if all(condition.of(settings) for condition in row.conditions):
            for name, value in row.values.items():
                values[name] = value.of(settings) if isinstance(value, Rule) else value
    return values


def as_text(rows: Sequence[Row]) -> str | None:
    """Format a table as the last section of --help."""
    if not rows:
        return None
    lines = ["defaults that depend on other flags (later rows win, but never over a given flag):"]
    for row in rows:
        lines.append(f"  with {' and '.join(condition.text for condition in row.conditions)}:")
        flags = [_as_flag(name, value) for name, value in row.values.items()]
        for start in range(0, len(flags), _FLAGS_PER_LINE):
            lines.append("      " + " ".join(flags[start : start + _FLAGS_PER_LINE]))
    return "\n".join(lines)


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    return f"--{name} {value.text if isinstance(value, Rule) else value}"
