"""Runs and checkpoints of format 1, which evnas 0.1, 0.2 and 0.3 wrote, as format 2.

Those runs stored no splits, but drew them again each time. So this file keeps their rules, faults
included, and checks the outcome against the run's fingerprint. Two settings chose among the rules:

    legacy       "all" lists files and draws as 0.1 did, "split" only draws so, and "none" neither
    data_rules   "0.2" reads tables as 0.2 did, and ignores copies and groups

All of it happens in memory. Only a run that is resumed is written again.
"""

import itertools
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loading import (
    arrays,
    catalogs,
    image_files,
    labels,
    leaks,
    reading,
    splitting,
    torch_datasets,
    tree,
)
from loading.naming import SPLITS, Found, Reading
from runtime import datasets
from runtime.datasets import Catalog, Source, Use, first_of_each_class, shuffled
from runtime.flags import DataFlags, Settings
from runtime.run_folder import FORMAT, Run
from utils import UserError

# What a run did if its files lack a setting, because its release had none.
_RULES: Settings = {"legacy": "all", "data_rules": "0.2"}
_LACKING: Settings = {"groups": None, "max_images": None}
_LACKING_IN: dict[str, Settings] = {"train_final": {"keep": "last"}}
_LACKING_IN["train_imagenet"] = {"keep": "last", "draft": False}


class ReleasedRun(Run):
    def __init__(self, released: Run) -> None:
        self.released, self.file, self.folder = released, released.file, released.folder

    @cached_property
    def config(self) -> Settings:
        if not (old := self.released.config):
            return {}
        kept = {name: x for name, x in old.items() if name not in (*_RULES, "data_fingerprint")}
        return _LACKING | _LACKING_IN.get(old["script"], {}) | kept

    @cached_property
    def checkpoint(self) -> Any:
        state = {k: x for k, x in self.released.checkpoint.items() if k != "leaves_out_seen"}
        identity = state.get("identity", {}).items()
        state["identity"] = {k: x for k, x in identity if k not in (*_RULES, "data_fingerprint")}
        if "data" in state:  # a training's
            state["data"] = {k: x for k, x in (_LACKING | state["data"]).items() if k not in _RULES}
            state = {"seen": None, "drawn": True} | state
        return state | {"format": FORMAT}

    def splits(self, flags: DataFlags) -> Catalog | None:
        """A checkpoint alone has no fingerprint, so only its own data's path is taken on trust."""
        config = self.released.config
        settings = _RULES | _LACKING | (config or self.released.checkpoint.get("data", {}))
        same_path = not isinstance(flags.dataset, str) or settings.get("dataset") == flags.dataset
        if not (config.get("data_fingerprint") if config else same_path):
            return None
        found = _drawn(_listed(flags, settings), flags, settings)
        if config:
            found, fingerprint = _decoded(found, flags, settings)
            if fingerprint != config["data_fingerprint"]:
                raise UserError(f"the data has changed since the run in {self.folder} began")
        state = self.released.checkpoint if settings.get("weights") and self.file.exists() else {}
        # Which a fine-tuning of 0.3 did after all else. Its checkpoint may be rewritten already.
        if state.get("leaves_out_seen", state.get("format") == FORMAT):
            found.splits["test"] = leaks.unseen(found.splits["test"], state["seen"])
        today = splitting.as_listed_today(flags)
        return replace(found, listing=today.listing if today else "", stored=True).within(None)


def _listed(flags: DataFlags, settings: Settings) -> Catalog:
    as_in_0_3 = settings["data_rules"] == "0.3" and settings["legacy"] == "none"
    if flags.named_set or as_in_0_3:
        return catalogs.read(DataFlags(flags.dataset, flags.data, groups=settings["groups"]))
    if not isinstance(flags.dataset, str):
        return catalogs.of(torch_datasets.as_labelled(flags.dataset), "the Dataset")
    path = catalogs.path_of(flags)
    if settings["legacy"] != "all":
        return catalogs.of(catalogs.read_path(path, Reading(tables=_TablesOf02())), path)
    return catalogs.of(_folder_of_0_1(path) if path.is_dir() else _arrays_of_0_1(path), path)


def _drawn(found: Catalog, flags: DataFlags, settings: Settings) -> Catalog:
    on_disk = isinstance(flags.dataset, str) and not flags.named_set
    by_name = on_disk and settings["legacy"] == "none"
    whole = not flags.named_set and (settings["data_rules"], settings["legacy"]) == ("0.3", "none")

    def hold_out(found: Catalog, split: str, portion: float, stable: bool, rest: bool) -> Catalog:
        """The first `portion` of each class or, with `rest`, the others."""
        images = found.splits["train"]
        images = _by_name(images) if stable and by_name else shuffled(images)
        first = first_of_each_class(images, portion, found.classes)
        held = ~first if rest else first
        if whole and len(np.unique(unit := leaks.units(images))) < len(images):
            wanted = np.bincount(images.labels[held], minlength=len(found.classes))
            held = units if (units := leaks.hold_out(unit, images.labels, wanted)).any() else held
        return found.holding_out(split, images, held)

    if "test" not in found.splits and "val" in found.splits:
        found.splits["test"] = found.splits.pop("val")
    elif "test" not in found.splits:
        found = hold_out(found, "test", 0.2, stable=True, rest=False)
    found = datasets.limited(found, settings["max_images"])
    if "val" in found.splits:
        if "train_portion" in settings:
            found.splits["val"] = shuffled(found.splits["val"])
    elif "train_portion" in settings:
        found = hold_out(found, "val", settings["train_portion"], stable=True, rest=True)
    elif settings.get("keep") == "best":
        found = hold_out(found, "val", 0.1, stable=False, rest=False)
    return found


def _by_name(images: Source) -> Source:
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _decoded(found: Catalog, flags: DataFlags, settings: Settings) -> tuple[Catalog, str]:
    """With its images' shape and without the repeats that 0.3 left out; and its fingerprint."""
    searches = settings["script"] == "train_search"
    skips_val = settings["legacy"] == "all" and not searches
    counted = [split for split in found.splits if split != "val" or not skips_val]
    if settings["script"] == "train_imagenet":
        content: Any = (x.numpy() for x in reading.examples(found.splits["train"]))
    else:
        chooses_network = settings.get("final_network") == "any" and settings["finalists"] > 0
        use = Use(channels=settings.get("in_channels"), full_size=chooses_network or not searches)
        pixels = reading.decode(found, settings["image_size"], use, catalogs.memory_for_images())
        if not flags.named_set and (settings["data_rules"], settings["legacy"]) == ("0.3", "none"):
            found, pixels = leaks.without_repeats(found, pixels)
        found = replace(found, shape=tuple(pixels["train"].shape[1:]))
        content = [pixels[split].numpy() for split in counted if split != "test" or not searches]
    numbers = (found.splits[split].labels for split in counted)
    return found, datasets.fingerprint(found, itertools.chain(numbers, content))


class _ImagesOf02(labels.Images):
    def loosely_matching(self, name: str) -> list[str]:
        return []


class _TablesOf02(labels.Tables):
    images = _ImagesOf02

    def read_inside(self, *_: Any) -> dict[str, Any]:
        return {}

    def column_of_splits(self, *_: Any) -> None:
        return None

    def is_one_hot(self, *_: Any) -> bool:
        return False

    def refuse_beside_class_folders(self, *_: Any) -> None:
        pass


def _folder_of_0_1(path: Path) -> Found:
    root, found = tree.Folder(path), Found(path)
    splits = {SPLITS[one.name.lower()]: one for one in root.folders if one.name.lower() in SPLITS}
    if "train" not in splits or (len(splits) < len(root.folders) and not splits["train"].folders):
        splits = {"train": root}
    for split, folder in splits.items():
        names = root.names([image for one in folder.folders for image in one.images])
        found.splits[split] = names, [one.name for one in folder.folders for _ in one.images]
    return found


def _arrays_of_0_1(path: Path) -> Found:
    found = Found({})
    with arrays.opened(path, catalogs.memory_for_images()) as (names, load):
        named = {name.lower(): name for name in names}
        for word, split in SPLITS.items():
            if {f"x_{word}", f"y_{word}"} <= named.keys():
                name = named[f"x_{word}"]
                x = load(name)
                if split == "train" and arrays.scale_of(x) == "0 to 255":
                    found.scale = "0 to 255"
                found.origin[name] = arrays.on_scale(x, found.scale)
                found.splits[split] = datasets.rows(name, len(x)), load(named[f"y_{word}"])
    return found
