"""The splits that a run has stored, and the data set as it is now."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loading import arrays, catalogs, leaks, torch_datasets
from runtime import datasets
from runtime.datasets import Catalog, Source
from runtime.flags import DataFlags
from runtime.run_folder import Run
from utils import UserError

_DECIDING = ("max_images", "groups", "train_portion", "keep")  # the settings that splits follow


def _with_images(stored: Catalog, flags: DataFlags) -> Catalog:
    """Each is found by its name, whatever the readers would make of the data set today."""
    found = stored.within(_origin(stored, flags))
    for images in found.splits.values():
        for n, name in enumerate(images.names):
            one, problem = replace(images.subset(np.array([n])), digests={}), None
            try:
                if isinstance(item := images.item(n), str):
                    Path(item).stat()
                if name in images.digests:
                    leaks.contents(one)
                    problem = None if one.digests[name] == images.digests[name] else "is another"
            except (OSError, LookupError):
                problem = "is missing"
            if problem:
                raise UserError(f"the data has changed since that run began: {name} {problem}")
    return found


def _origin(stored: Catalog, flags: DataFlags) -> Any:
    if flags.named_set:
        return datasets.open_named(flags.dataset, Path(flags.data)).splits["train"].origin
    if not isinstance(flags.dataset, str):
        return torch_datasets.origin(flags.dataset)
    path, names = catalogs.path_of(flags), [x for s in stored.splits.values() for x in s.names]
    if not names[0].endswith("]"):
        return path
    used = {name.rpartition("[")[0] for name in names}
    with arrays.opened(path, catalogs.memory_for_images()) as (there, load):
        return {name: arrays.on_scale(load(name), stored.scale) for name in used & {*there}}


def as_listed_today(flags: DataFlags) -> Catalog | None:
    """Without its images. None if the readers refuse it."""
    with suppress(UserError):
        return catalogs.read(flags).within(None)
    return None


def resumed(stored: Catalog, flags: DataFlags) -> Catalog:
    """A run goes on with its own images, unless they have changed or have other classes now."""
    today, found = as_listed_today(flags), _with_images(stored, flags)
    if not today:
        return found
    if today.listing == stored.listing:
        return replace(found, notes=today.notes, left_out=today.left_out)
    classes = dict(_classes(today))
    for name, was in _classes(stored):
        if classes.get(name, was) != was:
            change = f"{name} was of class {was!r}, and is now of {classes[name]!r}"
            raise UserError(f"the data has changed since that run began: {change}")
    return replace(found, notes=["note: the data set has changed; the run keeps to its splits.csv"])


def _classes(found: Catalog) -> list[tuple[str, str]]:
    rows = (row for x in found.splits.values() for row in zip(x.names, x.labels, strict=True))
    return [(name, found.classes[label]) for name, label in rows]


class Earlier:
    """Another run, as a new one with these flags sees it."""

    def __init__(self, run: Run, flags: DataFlags) -> None:
        self.run, self.flags, self.stored = run, flags, None
        with suppress(UserError):
            self.stored = run.splits(flags)

    @cached_property
    def same_data(self) -> Catalog | None:
        """Its splits, if the data set is the one that it had, wherever that lies now."""
        if not self.stored:
            return None
        today = as_listed_today(self.flags) or Catalog([], {})
        if today.listing == self.stored.listing:
            with suppress(UserError):
                found = _with_images(self.stored, self.flags)
                return replace(found, notes=today.notes, left_out=today.left_out)
        return None

    def same_settings(self) -> bool:
        config, flags = self.run.config, vars(self.flags)
        return all(config.get(name) == flags.get(name) for name in _DECIDING)

    def keeping_sides(self, found: Catalog) -> Catalog:
        """What it tested on is tested on again, and what it trained or validated on never is."""
        stored, by_name = self.stored, bool(self.same_data)
        other_groups = self.flags.groups != self.run.config.get("groups", self.flags.groups)
        if not stored or other_groups or not (by_name or "test" in found.drawn):
            return found
        images = _joined(list(found.splits.values()))
        sides = np.repeat(np.array([*found.splits], object), [*map(len, found.splits.values())])
        # The user's own splits may share copies.
        unit = leaks.units(images) if "test" in found.drawn else np.arange(len(images))

        def were_in(*splits: str) -> np.ndarray:
            earlier = _joined([stored.splits[split] for split in splits if split in stored.splits])
            known = {x if by_name else earlier.digests.get(x) for x in earlier.names}
            mask = [(x if by_name else images.digests[x]) in known for x in images.names]
            return np.isin(unit, unit[mask])

        tested, others = were_in("test"), were_in("train", "val")
        sides[others & (sides == "test")] = "train"
        sides[tested & ~others] = "test"
        splits = {k: images.subset(sides == k) for k in found.splits if (sides == k).any()}
        trained = set(images.labels[sides == "train"])
        if "test" not in splits or len(trained) < len(found.classes):  # it is only a part of it
            return found
        drawn = ["test"] if "test" in stored.drawn else found.drawn
        return replace(found, splits=splits, drawn=drawn)


def _joined(parts: list[Source]) -> Source:
    columns = zip(*((x.names, x.labels, x.groups) for x in parts), strict=True)
    names, labels, groups = map(np.concatenate, columns)
    return replace(parts[0], names=names, labels=labels, groups=groups)
