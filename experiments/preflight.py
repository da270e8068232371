"""Finds out, before an experiment trains anything, whether each of its rows can run."""

import contextlib
import io
from typing import Any

import torch

import train_search
from experiments import plans
from loading.flags import LoadingFlags
from runtime import devices
from runtime.presets import Settings
from train_final import TrainFlags
from train_search import SearchFlags

_CPU = torch.device("cpu")
# The flags that decide which images a search gets.
_OF_DATA = [*LoadingFlags.fields(), "train_portion", "supernet"]


def check_training(settings: Settings, given: Settings) -> None:
    """Refuse a network that cannot be built, and any of the `given` flags that it would not use."""
    flags = TrainFlags.resolve(settings)
    with torch.device("meta"):
        flags.blueprint().build(2, 3)
    flags.refuse_unused(given)


def check_searches(rows: list[Settings]) -> None:
    """Read each row's images and set up its search, which refuses what does not fit together."""
    if devices.world_size() > 1:  # whose processes read data only together, inside a run
        return
    data, described_by = None, None
    for settings in (plans.usable(SearchFlags, row) for row in rows):
        flags: Any = SearchFlags.with_extensions().resolve(settings | {"backend": "plain"})
        flags.no_flip = not flags.mirror  # so that no time goes into measuring the flips
        description = [flags.needs_images, flags.preset == "own", *map(vars(flags).get, _OF_DATA)]
        with contextlib.redirect_stdout(io.StringIO()), devices.running(_CPU):
            if description != described_by:
                data, described_by = flags.load_data(_CPU), description
            if flags.round_robin and data:
                images, may_lower = len(data.splits["train"]), "batch_size" not in settings
                flags.batch_size = train_search.batch_size_for_everyone(flags, images, may_lower)
            if flags.preset != "own":
                train_search.new_search(flags, data, _CPU, folder=None)  # type: ignore[arg-type]
