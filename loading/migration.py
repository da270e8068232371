"""Opens the runs, checkpoints and experiments of earlier releases. No other file knows them.

Everything happens in memory. Only a run that is resumed is written again, in today's format.

Format 4 (evnas 0.6) bred the networks of --preset own, with any --algo.

Format 3 (evnas 0.5) also counted NEvoNAS's parents twice as neighbours, and maximised any column.
Its networks did not remember their groups.

Format 2 (evnas 0.4) also had the flag --final_network, and two meanings of --preset own. Its
experiments stored the command that started them, and not all of their plan.

Format 1 (evnas 0.1 to 0.3) also stored no splits, but drew them again each time. So this file
keeps those releases' rules, faults included, and checks the outcome against the run's fingerprint.
Two settings chose among the rules:

    legacy       "all" lists files and draws as 0.1 did, "split" only draws so, and "none" neither
    data_rules   "0.2" reads tables as 0.2 did, and ignores duplicates and groups
"""

import argparse
import hashlib
import itertools
import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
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
    score_columns,
    seen,
    stored,
    tables,
    torch_datasets,
    tree,
)
from loading.flags import LoadingFlags
from loading.naming import SPLITS, Listing, ReaderState
from runtime import datasets
from runtime.batches import InputSpec
from runtime.datasets import Catalog, ImageList, first_of_each_class, shuffled
from runtime.presets import Settings, words
from runtime.run_files import Run
from runtime.run_flags import NAMED_SETS
from utils import UserError


def upgraded(run: Run) -> Run:
    """Return a run of an earlier format, as today's release would have written it."""
    number = (run.config or run.checkpoint)["format"]
    for upgrade in [_RunOfFormat1, _RunOfFormat2, _RunOfFormat3, _RunOfFormat4][number - 1 :]:
        run = upgrade(run)
    return run


class _EarlierRun(Run):
    """Presents `released`, a run of one format, as a run of the next format."""

    def __init__(self, released: Run) -> None:
        self.released, self.file, self.folder = released, released.file, released.folder

    def splits(self, flags: Any) -> Catalog | None:
        return self.released.splits(flags)


# Format 4.


class _RunOfFormat4(_EarlierRun):
    """A search of whole networks keeps those that it has trained, and goes on with the ladder."""

    @cached_property
    def config(self) -> Settings:
        return _without_breeding(self.released.config)

    @cached_property
    def checkpoint(self) -> Any:
        state = self.released.checkpoint
        if self.config.get("preset") != "own":
            return state
        return state | {"identity": _without_breeding(state["identity"]), "algorithm": {}}


def _without_breeding(settings: Settings) -> Settings:
    if settings.get("preset") != "own":
        return settings
    objectives = [name for name in words(settings.get("objectives")) if name != "novelty"]
    return settings | {"algo": "ladder", "objectives": objectives or ["accuracy"]}


# Format 3.


class _RunOfFormat3(_EarlierRun):
    @cached_property
    def config(self) -> Settings:
        old = self.released.config
        if old.get("script") != "train_search":
            return old
        counted_twice = "novelty" in words(old.get("objectives")) and not old.get("stale_survivors")
        return old | {"count_parents_twice": counted_twice} | _direction_of_format_3(old)

    @cached_property
    def checkpoint(self) -> Any:
        """A network now also remembers its images' sizes, its groups and its test images."""
        state = self.released.checkpoint
        if str(self.config.get("fitness")).startswith("table:") and "identity" in state:
            return state | {"identity": state["identity"] | {"fitness": self.config["fitness"]}}
        if "seen_sketches" not in state or "seen_sizes" in state:
            return state
        parts = [{"seen_sizes": torch.zeros(len(state["seen_sketches"]), dtype=torch.int64)}]
        with suppress(UserError):
            if self.config.get("splits") and (catalog := self.released.splits(None)):
                groups = seen.hashes(set(catalog.splits["train"].groups) - {""})
                parts += [{"seen_groups": torch.from_numpy(groups)}]
                if (test := catalog.splits["test"]).digests.keys() >= set(test.names):
                    parts += [seen.of_test(test)]
        return state | seen.together(parts)


def _direction_of_format_3(settings: Settings) -> Settings:
    """A column of errors gets no --maximise: such a run was wrong, and is refused if resumed."""
    fitness = str(settings.get("fitness")).lower()
    is_column = settings.get("table") and fitness not in ("none", "supernet", "proxy", "training")
    is_unclear = is_column and score_columns.kind(fitness) == "unclear" and "()" not in fitness
    direction = {"maximise": [fitness]} if is_unclear else {}
    is_built_in_now = is_column and settings["fitness"] in ("synflow", "naswot", "params")
    return direction | {"fitness": f"table:{fitness}"} if is_built_in_now else direction


# Format 2.

_OWN_CELLS: Settings = {"preset": "fast", "keep_fittest": True}
_OWN_CELLS_DEFAULTS: Settings = {
    "algo": "nevonas",
    "finalists": 24,
    "batch_size": 64,
    "train_portion": 0.8,
}
_OWN_NETWORKS: Settings = {"preset": "own", "fitness": "training", "table": None, "race": False}


class _RunOfFormat2(_EarlierRun):
    @cached_property
    def _changes(self) -> Settings:
        """The settings that say today what its --preset and --final_network said."""
        old = self.released.config
        if old.get("final_network") == "any" and old["finalists"]:
            return _OWN_NETWORKS
        return _OWN_CELLS if old.get("preset") == "own" else {}

    def _has_evolved_only_cells(self) -> bool:
        """0.3 evolved cells before it chose a network. Today's search of networks follows that."""
        is_own = self._changes is _OWN_NETWORKS
        return is_own and self.file.exists() and "networks" not in self.released.checkpoint

    @cached_property
    def config(self) -> Settings:
        config = {name: x for name, x in self.released.config.items() if name != "final_network"}
        if self._has_evolved_only_cells():
            config["generations"] += len(self.released.checkpoint["history"])
        return config | self._changes

    @cached_property
    def checkpoint(self) -> Any:
        state = self.released.checkpoint
        if self._has_evolved_only_cells():
            no_networks = {"networks": {}, "seconds": 0.0, "algorithm": {}, "measures": {}}
            state = {"trainings": {}} | state | no_networks | {"archive": []}
        identity = state.get("identity", {}).items()
        identity = {k: self._changes.get(k, x) for k, x in identity if k != "final_network"}
        return state | {"identity": identity}


def upgraded_experiment(content: Settings) -> Settings:
    """Return the content of an earlier experiment.json, as today's release would write it."""
    plan = content["plan"] if content["format"] >= 3 else _plan_of_format_2(content)
    rows = {label: _without_breeding(row) for label, row in plan["rows"].items()}
    if content["format"] <= 3:
        rows = {label: row | _direction_of_format_3(row) for label, row in rows.items()}
    return content | {"plan": plan | {"rows": rows}}


def _plan_of_format_2(content: Settings) -> Settings:
    """Complete the plan from the command that started the experiment."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in "save", "table", "column", "train":
        parser.add_argument(f"--{name}")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--sample", type=int)
    args, old = parser.parse_known_args(content["arguments"])[0], content["plan"]

    def absolute(path: str) -> str:
        return os.path.join(content["directory"], os.path.expanduser(path))

    def with_absolute_paths(settings: Settings) -> Settings:
        names = ["data", "table", "splits_of", "weights"]
        names += [] if settings.get("dataset") in NAMED_SETS else ["dataset"]
        settings = settings | {x: absolute(settings[x]) for x in names if settings.get(x)}
        if "start_from" in settings:
            settings["start_from"] = list(map(absolute_if_file, settings["start_from"]))
        return settings

    def absolute_if_file(cell: str) -> str:
        """A cell may also be a published name or text, and a file may be followed by :NAME."""
        path = absolute(cell)
        return path if os.path.exists(path) or os.path.exists(path.rpartition(":")[0]) else cell

    rows = {label: {"data": "data"} | _upgraded_row(row) for label, row in old["rows"].items()}
    return {
        "name": old["name"],
        "rows": {label: with_absolute_paths(row) for label, row in rows.items()},
        "seeds": content.get("seeds") or args.seeds or [],
        "folder": absolute(args.save or f"runs/{old['name']}"),
        "training": None if args.train is None else with_absolute_paths(old["training"]),
        "table": args.table and absolute(args.table),
        "column": args.column,
        "repeats": args.repeats,
        "sample": args.sample,
    }


def _upgraded_row(row: Settings) -> Settings:
    """A row has only the flags that were given, so the preset's old defaults are added."""
    settings = {name: x for name, x in row.items() if name != "final_network"}
    if row.get("preset") != "own":
        evolved_networks = row.get("final_network") == "any" and row.get("finalists")
        return settings | _OWN_NETWORKS if evolved_networks else settings
    of_cells = any(map(row.get, ["table", "final_channels", "final_layers", "final_num_cells"]))
    if of_cells or row.get("final_network") == "papers" or row.get("finalists") == 0:
        return _OWN_CELLS_DEFAULTS | settings | _OWN_CELLS
    return settings


# Format 1.

# The settings that a run had if its files lack them, because its release had no such flag.
_RULES: Settings = {"legacy": "all", "data_rules": "0.2"}
_LACKING: Settings = {"groups": None, "max_images": None}
_DECODING: Settings = {"resize": "crop", "flatten": True}
_LACKING_IN: dict[str, Settings] = {
    "train_final": {"keep": "last"},
    "train_imagenet": {"keep": "last", "draft": False},
}


class _RunOfFormat1(_EarlierRun):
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
        return state

    def splits(self, flags: LoadingFlags) -> Catalog | None:
        """Draw the splits again. A lone checkpoint has no fingerprint, so only its path counts."""
        config = self.released.config
        settings = _RULES | _LACKING | (config or self.released.checkpoint.get("data", {}))
        same_path = not isinstance(flags.dataset, str) or settings.get("dataset") == flags.dataset
        if not (config.get("data_fingerprint") if config else same_path):
            return None
        catalog = _drawn(_listed(flags, settings), flags, settings)
        if not config:
            catalog.spec = self.checkpoint["spec"]
        else:
            catalog, fingerprint = _decoded(catalog, flags, settings)
            if fingerprint != config["data_fingerprint"]:
                raise UserError(f"the data has changed since the run in {self.folder} began")
        state = self.released.checkpoint if settings.get("weights") and self.file.exists() else {}
        # A fine-tuning of 0.3 ended by removing the test images that its weights had seen. If a
        # resume was killed, the checkpoint may be in a later format already.
        if state.get("leaves_out_seen", state.get("format", 1) > 1):
            catalog.splits["test"] = seen.unseen(catalog.splits["test"], {"seen": state["seen"]})
        today = stored.as_listed_today(flags)
        return replace(catalog, listing=today.listing if today else "").within(None)


def _as_in_0_3(settings: Settings) -> bool:
    return settings["data_rules"] == "0.3" and settings["legacy"] == "none"


def _listed(flags: LoadingFlags, settings: Settings) -> Catalog:
    as_in_0_3 = _as_in_0_3(settings)
    asked = settings["groups"] if as_in_0_3 else None
    if flags.named_set:
        return catalogs.read(flags)
    if not isinstance(flags.dataset, str):
        listing = torch_datasets.as_labelled(flags.dataset)
        listing = _with_class_names_of_0_3(listing) if as_in_0_3 else listing
    elif settings["legacy"] == "all":
        path = catalogs.path_of(flags)
        listing = _folder_of_0_1(path) if path.is_dir() else _arrays_of_0_1(path)
    else:
        rules = _TablesOf03() if as_in_0_3 else _TablesOf02()
        listing = _files(catalogs.path_of(flags), ReaderState(asked, rules))
    return catalogs.of(listing, flags.dataset)


def _with_class_names_of_0_3(listing: Listing) -> Listing:
    """0.3 took a Dataset's class names even where a target_transform had changed the labels."""
    if not torch_datasets.has_class_numbers(listing):
        return listing
    lists = {}
    for split, (_, numbers) in listing.splits.items():
        dataset = listing.origin[split].dataset
        owners = (torch_datasets.source_of(dataset, *x)[0] for x in enumerate(numbers.tolist()))
        lists[split] = [getattr(owner, "classes", None) for owner in owners]
    return torch_datasets.with_class_names(listing, lists)


def _files(path: Path, rules: ReaderState) -> Listing:
    root = tree.Folder(path, rules) if path.is_dir() else None
    if not root or (not root.images and root.ending(".npy")):
        return arrays.read(path, catalogs.memory_for_images(), None, rules.groups or "none")
    splits = folders.by_layout(root)
    if rules.group_of:  # an image that no table names is in no group
        rules.group_of = dict.fromkeys(root.images, "") | rules.group_of
    listing = folders.listed(root, splits)
    if not rules.group_of and rules.groups in ("subfolder", "subfolders"):
        listing.groups = {split: [*map(groups.subfolder, *both)] for split, both in splits.items()}
    return listing


def _drawn(catalog: Catalog, flags: LoadingFlags, settings: Settings) -> Catalog:
    on_disk = isinstance(flags.dataset, str) and not flags.named_set
    by_name = on_disk and settings["legacy"] == "none"
    whole = not flags.named_set and _as_in_0_3(settings)

    def hold_out(catalog: Catalog, split: str, portion: float, stable: bool, rest: bool) -> Catalog:
        """Hold out the first `portion` of each class or, with `rest`, all the others."""
        images = catalog.splits["train"]
        images = _by_name(images) if stable and by_name else shuffled(images)
        first = first_of_each_class(images, portion, catalog.classes)
        held = ~first if rest else first
        if whole and len(np.unique(cluster := _clusters(images))) < len(images):
            wanted = np.bincount(images.labels[held], minlength=len(catalog.classes))
            held = (
                whole_clusters
                if (whole_clusters := leaks.hold_out(cluster, images.labels, wanted)).any()
                else held
            )
        return catalog.holding_out(split, images, held)

    if "test" not in catalog.splits and "val" in catalog.splits:
        catalog.splits["test"] = catalog.splits.pop("val")
    elif "test" not in catalog.splits:
        catalog = hold_out(catalog, "test", 0.2, stable=True, rest=False)
    catalog = datasets.limited(catalog, settings["max_images"])
    if "val" in catalog.splits:
        if "train_portion" in settings:
            catalog.splits["val"] = shuffled(catalog.splits["val"])
    elif "train_portion" in settings:
        catalog = hold_out(catalog, "val", settings["train_portion"], stable=True, rest=True)
    elif settings.get("keep") == "best":
        catalog = hold_out(catalog, "val", 0.1, stable=False, rest=False)
    return catalog


def _clusters(images: ImageList) -> np.ndarray:
    groups = [group or n for n, group in enumerate(images.groups)]
    return leaks.linked([leaks.contents(images).tolist(), groups])


def _by_name(images: ImageList) -> ImageList:
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _decoded(catalog: Catalog, flags: LoadingFlags, settings: Settings) -> tuple[Catalog, str]:
    """Return the catalog with its spec and without the repeats that 0.3 left out, and its hash."""
    searches, train = settings["script"] == "train_search", catalog.splits["train"]
    skips_val = settings["legacy"] == "all" and not searches
    counted = [split for split in catalog.splits if split != "val" or not skips_val]
    content: Any = (x.numpy() for x in reading.examples(train, flatten=True))
    channels, side = settings.get("in_channels"), settings["image_size"]
    if settings["script"] == "train_imagenet":
        streamed = SimpleNamespace(image_size=side, resize="crop")
        streamed.draft = settings.get("draft", False)
        spec = image_stream.measured(catalog, streamed, channels, flatten=True)
    else:
        chooses_network = settings.get("final_network") == "any" and settings["finalists"] > 0
        shapes = [x.shape for x in content]
        limit = 64 if chooses_network or not searches else 32
        sides = reading.sides_for([shape[1:] for shape in shapes], side, limit, "crop")
        spec = InputSpec(catalog.classes, (channels or max(shapes)[0], *sides), [], [], **_DECODING)
        pixels = reading.decode(catalog, spec, not channels, catalogs.memory_for_images())
        if not flags.named_set and _as_in_0_3(settings):
            _leave_out_repeats(catalog, pixels)
        spec.shape = tuple(pixels["train"].shape[1:])
        spec.mean, spec.std = datasets.measure(pixels["train"])
        from_files = isinstance(train.origin, Path)
        spec.scale = catalog.scale or scales.of_decoded(pixels["train"], from_files)
        content = [pixels[split].numpy() for split in counted if split != "test" or not searches]
    numbers = (catalog.splits[split].labels for split in counted)
    fingerprint = datasets.fingerprint(catalog, itertools.chain(numbers, content))
    in_memory_by_name = flags.named_set and settings["script"] != "train_imagenet"
    return replace(catalog, spec=None if in_memory_by_name else asdict(spec)), fingerprint


def _leave_out_repeats(catalog: Catalog, pixels: dict[str, Tensor]) -> None:
    """Remove from a drawn split the images that an earlier split has too, unless that is all."""
    earlier: set[bytes] = set()
    for split in filter(pixels.__contains__, ("train", "val", "test")):
        digests = [hashlib.blake2b(x.data, digest_size=12).digest() for x in pixels[split].numpy()]
        fresh = np.array([digest not in earlier for digest in digests])
        earlier.update(digests)
        if split in catalog.drawn and fresh.any():
            catalog.splits[split] = catalog.splits[split].subset(fresh)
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
        # "choice" was not yet among the usual names of a column of labels.
        columns = {n: "(choice)" if name == "choice" else name for n, name in columns.items()}
        return tables.Roles(tables.label_column(path, columns, known), [], split, group)

    def is_only_source(self, *_: Any) -> bool:
        return False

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


def _folder_of_0_1(path: Path) -> Listing:
    root, listing = tree.Folder(path), Listing(path)
    splits = {SPLITS[one.name.lower()]: one for one in root.folders if one.name.lower() in SPLITS}
    if "train" not in splits or (len(splits) < len(root.folders) and not splits["train"].folders):
        splits = {"train": root}
    for split, folder in splits.items():
        names = root.names([image for one in folder.folders for image in one.images])
        listing.splits[split] = names, [one.name for one in folder.folders for _ in one.images]
    return listing


def _arrays_of_0_1(path: Path) -> Listing:
    listing = Listing({})
    with arrays.opened(path, catalogs.memory_for_images()) as (names, load):
        named = {name.lower(): name for name in names}
        for word, split in SPLITS.items():
            if {f"x_{word}", f"y_{word}"} <= named.keys():
                name = named[f"x_{word}"]
                x = load(name)
                if split == "train" and scales.scale_of(x) == "0 to 255":
                    listing.scale = "0 to 255"
                listing.origin[name] = scales.on_scale(x, listing.scale)
                listing.splits[split] = datasets.rows(name, len(x)), load(named[f"y_{word}"])
    return listing
