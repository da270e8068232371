"""Matches the splits that a run has stored with the images that are there today."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from loading import arrays, catalogs, leaks, naming, scales, torch_datasets
from loading.flags import LoadingFlags
from runtime import datasets
from runtime.datasets import Catalog
from utils import UserError


def with_images(stored: Catalog, flags: LoadingFlags) -> Catalog:
    """Find each stored image by its name, whatever the readers would make of the data today."""
    catalog = stored.within(_origin(stored, flags))
    for images in catalog.splits.values():
        for n, name in enumerate(images.names):
            one, problem = replace(images.subset(np.array([n])), digests={}), None
            try:
                if isinstance(item := images.item(n), str):
                    Path(item).stat()
                if name in images.digests:
                    leaks.contents(one)
                    problem = (
                        None if one.digests[name] == images.digests[name] else "has other content"
                    )
            except (OSError, LookupError):
                problem = "is missing"
            if problem:
                raise UserError(f"the data has changed since that run began: {name} {problem}")
    return catalog


def _origin(stored: Catalog, flags: LoadingFlags) -> Any:
    if flags.named_set:
        return datasets.open_named(flags.dataset, Path(flags.data)).splits["train"].origin
    if not isinstance(flags.dataset, str):
        return torch_datasets.dataset_origin(flags.dataset)
    path, names = catalogs.path_of(flags), [x for s in stored.splits.values() for x in s.names]
    if not names[0].endswith("]"):
        return path
    used = {name.rpartition("[")[0] for name in names}
    with arrays.opened(path, catalogs.memory_for_images()) as (there, load):
        return {name: scales.on_scale(load(name), stored.scale) for name in used & {*there}}


def as_listed_today(flags: LoadingFlags) -> Catalog | None:
    """Return today's catalog without its pixels, or None if the readers refuse the data set."""
    with suppress(UserError):
        return catalogs.read(flags).within(None)
    return None


def resumed(stored: Catalog, flags: LoadingFlags) -> Catalog:
    """Return a resumed run's own images. Refuse if they have changed, or have other classes now."""
    today, catalog = as_listed_today(flags), with_images(stored, flags)
    if not today or today.listing == stored.listing:
        return replace(catalog, notes=["splits: those that the run began with"])
    now = rows(today)
    for name, (was, _) in rows(stored).items():
        if name in now and naming.key(now[name][0]) != naming.key(was):
            change = f"{name} was of class {was!r}, and is now of {now[name][0]!r}"
            raise UserError(f"the data has changed since that run began: {change}")
    return replace(catalog, notes=["the data set has changed; the run keeps to its splits.csv"])


def rows(catalog: Catalog) -> dict[str, tuple[str, str]]:
    """Return each image's class and group, by its name."""
    return {
        name: (catalog.classes[label], group)
        for x in catalog.splits.values()
        for name, label, group in zip(x.names, x.labels, x.groups, strict=True)
    }
