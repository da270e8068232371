"""What serves only old runs, above all those of evnas 0.1, which split their data otherwise."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runtime import storage

# What those runs did, where it is not the default. Their config.json lacks these settings.
SETTINGS: dict[str, Any] = {"legacy": "all", "draft": False, "data_rules": "0.2"}


def implied_by_run(arch: object, dataset: object) -> dict[str, str]:
    """A training of a cell that such a search found must hold out the same test images."""
    path = Path(os.path.expanduser(str(arch).strip()))
    path = path if os.path.exists(path) else Path(re.sub(r":\w+$", "", str(path)))  # FOLDER:N
    config = (path.parent if path.name == "result.json" else path) / "config.json"
    settings = storage.read_json(config) if os.path.isfile(config) else None
    if not isinstance(settings, dict) or "script" not in settings:
        return {}
    same = isinstance(dataset, str | Path) and str(Path(dataset).resolve()) == settings.get(
        "dataset"
    )
    return implied_by(settings) | (
        {"data_rules": "0.2"} if same and "data_rules" not in settings else {}
    )


def implied_by(settings: dict[str, Any]) -> dict[str, str]:
    """Whatever follows from a run of 0.1, with these settings, draws its splits as that did."""
    return {} if settings.get("legacy") == "none" else {"legacy": "split"}


def implied_by_experiment(configs: list[Path]) -> dict[str, str]:
    """The runs of one experiment share a split, so it goes on with the one that it began with."""
    earlier = [SETTINGS | storage.read_json(path) for path in configs]
    names = "legacy", "data_rules"
    return {x: SETTINGS[x] for x in names if any(run[x] == SETTINGS[x] for run in earlier)}


def comparison(rows: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A comparison that began in 0.2 had no plain CNN, and goes on with the rows that it had."""
    if not (config := folder / "experiment.json").exists():
        return rows
    old = storage.read_json(config)["plan"]["rows"]
    free = ("gpu", "device", "data", "backend", "accumulate", "precision", "eval_batch_size")
    same = all(
        rows.get(k, {}).get(name) == x
        for k in old
        for name, x in old[k].items()
        if name not in free
    )
    return old if same and [*old, "PlainCNN"] == [*rows] else rows


def fingerprinted(mode: str, splits: Iterable[str]) -> list[str]:
    """The splits that count in a training's fingerprint. Such a run did not read val."""
    return [name for name in splits if name != "val" or mode != "all"]
