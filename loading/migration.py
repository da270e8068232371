"""Runs and checkpoints of format 1, which evnas 0.1, 0.2 and 0.3 wrote, as format 2.

Those runs stored no splits, but drew them again each time. So this file keeps their rules, faults
included, and checks the outcome against the run's fingerprint. Two settings chose among the rules:

    legacy       "all" lists files and draws as 0.1 did, "split" only draws so, and "none" neither
    data_rules   "0.2" reads tables as 0.2 did, and ignores copies and groups

All of it happens in memory. Only a run that is resumed is written again.
"""

import hashlib
import itertools
import os
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from loading import (
    arrays,
    catalogs,
    folders,
    groups,
    image_files,
    image_stream,
    labels,
    leaks,
    reading,
    scales,
    stored,
    tables,
    torch_datasets,
    tree,
)
from loading.naming import SPLITS, Found, Reading
from runtime import datasets
from runtime.batches import Spec
from runtime.datasets import Catalog, Source, first_of_each_class, shuffled
from runtime.flags import DataFlags, Settings
from runtime.resuming import Run
from runtime.run_folder import FORMAT
from utils import UserError

# What a run did if its files lack a setting, because its release had none.
_RULES: Settings = {"legacy": "all", "data_rules": "0.2"}
_LACKING: Settings = {"groups": None, "max_images": None}
_DECODING: Settings = {"resize": "crop", "flatten": True}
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
        if "arrays" in state.get("algorithm", {}):  # a search's
            lists, rng = state["algorithm"]["arrays"].items(), state["algorithm"]["rng"]
            state["algorithm"] = {k: ["array", x, "f8", np.shape(x)] for k, x in lists if x}
            state["algorithm"]["rng"] = ["generator", rng]
        if "data" in state:  # a training's
            state["data"] = {k: x for k, x in (_LACKING | state["data"]).items() if k not in _RULES}
            state = {"seen": None, "drawn": True} | state | {"spec": state["spec"] | _DECODING}
        return state | {"format": FORMAT}

    def splits(self, flags: DataFlags) -> Catalog | None:
        """A checkpoint alone has no fingerprint, so only its own data's path is taken on trust."""
        config = self.released.config
        settings = _RULES | _LACKING | (config or self.released.checkpoint.get("data", {}))
        same_path = not isinstance(flags.dataset, str) or settings.get("dataset") == flags.dataset
        if not (config.get("data_fingerprint") if config else same_path):
            return None
        found = _drawn(_listed(flags, settings), flags, settings)
        if not config:
            found.spec = self.checkpoint["spec"]
        else:
            found, fingerprint = _decoded(found, flags, settings)
            if fingerprint != config["data_fingerprint"]:
                raise UserError(f"the data has changed since the run in {self.folder} began")
        state = self.released.checkpoint if settings.get("weights") and self.file.exists() else {}
        # Which a fine-tuning of 0.3 did after all else. Its checkpoint may be rewritten already.
        if state.get("leaves_out_seen", state.get("format") == FORMAT):
            found.splits["test"] = leaks.unseen(found.splits["test"], {"seen": state["seen"]})
        today = stored.as_listed_today(flags)
        return replace(found, listing=today.listing if today else "").within(None)


def _as_in_0_3(settings: Settings) -> bool:
    return settings["data_rules"] == "0.3" and settings["legacy"] == "none"


def _listed(flags: DataFlags, settings: Settings) -> Catalog:
    as_in_0_3 = _as_in_0_3(settings)
    asked = settings["groups"] if as_in_0_3 else None
    if flags.named_set:
        return catalogs.read(flags)
    if not isinstance(flags.dataset, str):
        found = torch_datasets.as_labelled(flags.dataset)
        found = torch_datasets.from_dataset(flags.dataset, verify=False) if as_in_0_3 else found
    elif settings["legacy"] == "all":
        path = catalogs.path_of(flags)
        found = _folder_of_0_1(path) if path.is_dir() else _arrays_of_0_1(path)
    else:
        rules = _TablesOf03() if as_in_0_3 else _TablesOf02()
        found = _files(catalogs.path_of(flags), Reading(asked, rules))
    return catalogs.of(found, flags.dataset)


def _files(path: Path, rules: Reading) -> Found:
    root = tree.Folder(path, rules) if path.is_dir() else None
    if not root or (not root.images and root.ending(".npy")):
        return arrays.read(path, catalogs.memory_for_images(), None, rules.groups or "none")
    splits = folders.listing(root)
    if rules.group_of:  # an image that no table names is in no group
        rules.group_of = dict.fromkeys(root.images, "") | rules.group_of
    found = folders.listed(root, splits)
    if not rules.group_of and rules.groups in ("subfolder", "subfolders"):
        found.groups = {split: [*map(groups.subfolder, *both)] for split, both in splits.items()}
    return found


def _drawn(found: Catalog, flags: DataFlags, settings: Settings) -> Catalog:
    on_disk = isinstance(flags.dataset, str) and not flags.named_set
    by_name = on_disk and settings["legacy"] == "none"
    whole = not flags.named_set and _as_in_0_3(settings)

    def hold_out(found: Catalog, split: str, portion: float, stable: bool, rest: bool) -> Catalog:
        """The first `portion` of each class or, with `rest`, the others."""
        images = found.splits["train"]
        images = _by_name(images) if stable and by_name else shuffled(images)
        first = first_of_each_class(images, portion, found.classes)
        held = ~first if rest else first
        if whole and len(np.unique(unit := _units(images))) < len(images):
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


def _units(images: Source) -> np.ndarray:
    groups = [group or n for n, group in enumerate(images.groups)]
    return leaks.linked([leaks.contents(images).tolist(), groups])


def _by_name(images: Source) -> Source:
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _decoded(found: Catalog, flags: DataFlags, settings: Settings) -> tuple[Catalog, str]:
    """With its images' spec and without the repeats that 0.3 left out; and its fingerprint."""
    searches, train = settings["script"] == "train_search", found.splits["train"]
    skips_val = settings["legacy"] == "all" and not searches
    counted = [split for split in found.splits if split != "val" or not skips_val]
    content: Any = (x.numpy() for x in reading.examples(train, flatten=True))
    channels, side = settings.get("in_channels"), settings["image_size"]
    if settings["script"] == "train_imagenet":
        streamed = SimpleNamespace(image_size=side, resize="crop")
        streamed.draft = settings.get("draft", False)
        spec = image_stream.measured(found, streamed, channels, flatten=True)
    else:
        chooses_network = settings.get("final_network") == "any" and settings["finalists"] > 0
        shapes = [x.shape for x in content]
        limit = 64 if chooses_network or not searches else 32
        sides = reading.sides_for([shape[1:] for shape in shapes], side, limit, "crop")
        spec = Spec(found.classes, (channels or max(shapes)[0], *sides), [], [], **_DECODING)
        pixels = reading.decode(found, spec, not channels, catalogs.memory_for_images())
        if not flags.named_set and _as_in_0_3(settings):
            _leave_out_repeats(found, pixels)
        spec.shape = tuple(pixels["train"].shape[1:])
        spec.mean, spec.std = datasets.measure(pixels["train"])
        from_files = isinstance(train.origin, Path)
        spec.scale = found.scale or scales.of_decoded(pixels["train"], from_files)
        content = [pixels[split].numpy() for split in counted if split != "test" or not searches]
    numbers = (found.splits[split].labels for split in counted)
    fingerprint = datasets.fingerprint(found, itertools.chain(numbers, content))
    in_memory_by_name = flags.named_set and settings["script"] != "train_imagenet"
    return replace(found, spec=None if in_memory_by_name else asdict(spec)), fingerprint


def _leave_out_repeats(found: Catalog, pixels: dict[str, Tensor]) -> None:
    """A drawn split lost the images whose pixels an earlier split had too, unless all were so."""
    earlier: set[bytes] = set()
    for split in filter(pixels.__contains__, ("train", "val", "test")):
        digests = [hashlib.blake2b(x.data, digest_size=12).digest() for x in pixels[split].numpy()]
        fresh = np.array([digest not in earlier for digest in digests])
        earlier.update(digests)
        if split in found.drawn and fresh.any():
            found.splits[split] = found.splits[split].subset(fresh)
            pixels[split] = pixels[split][fresh]


class _TablesOf03(labels.Tables):
    knows_more = True  # than 0.2: one-hot columns, and columns of splits by their values

    def files(self, folder: tree.Folder) -> list[Path]:
        return [x for x in folder.ending(".csv", ".tsv") if "submission" not in x.name.lower()]

    def roles(self, path: Path, columns: Any, rows: Any, asked: Any, known: Any, _: bool) -> Any:
        group = {name: n for n, name in columns.items() if name}.get(tables.plain(asked or ""))
        columns = {n: name for n, name in columns.items() if n != group}
        by_name = [n for n, name in columns.items() if name in tables.SPLITS]
        by_values = tables.column_of_splits(columns, rows) if self.knows_more else None
        split = by_name[0] if by_name else by_values
        columns = {n: name for n, name in columns.items() if n not in (split, *by_name)}
        binary = all(row[n] in ("0", "1", "0.0", "1.0") for row in rows for n in columns)
        if self.knows_more and len(columns) > 1 and "label" not in columns.values() and binary:
            return tables.Roles(None, [*columns], split, group)
        names = [name for name in tables.LABELS if name != "choice"]
        return tables.Roles(tables.label_column(path, columns, known, names), [], split, group)

    def check_row(self, *_: Any) -> None:
        pass

    def refuse_beside_class_folders(self, *_: Any) -> None:
        pass


class _ImagesOf02(tables.Images):
    def loosely_matching(self, name: str) -> list[str]:
        return []


class _TablesOf02(_TablesOf03):
    images, knows_more = _ImagesOf02, False

    def read_inside(self, *_: Any) -> dict[str, Any]:
        return {}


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
                if split == "train" and scales.scale_of(x) == "0 to 255":
                    found.scale = "0 to 255"
                found.origin[name] = scales.on_scale(x, found.scale)
                found.splits[split] = datasets.rows(name, len(x)), load(named[f"y_{word}"])
    return found
