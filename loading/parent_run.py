"""What a run inherits from its parent: the run that --arch, --weights or --splits_of names.

Each flag declares whether it describes the network, the recipe or the images, and is inherited
accordingly. The parent's test images stay test images, and its classes keep their numbers.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loading import catalogs, groups, leaks, naming, stored
from loading.flags import LoadingFlags
from runtime.datasets import Catalog, ImageList
from runtime.flags import Flags
from runtime.presets import Settings
from runtime.resuming import open_run
from runtime.run_files import Run
from utils import UserError

# A run that has the same data and the same values of these flags draws the same splits.
_DECIDE_THE_SPLITS = ("max_images", "groups", "train_portion", "keep")
_CORRECTIONS = 0.02  # the share of the labels that may change without changing the classes


def network_and_recipe(folder: Path | None, kind: type[Flags]) -> Settings:
    """Return the network and the recipe of a training by the script whose flags are `kind`.

    A fine-tuning passes on only its network, and any other run nothing.
    """
    config = open_run(folder).config if folder else {}
    if config.get("script") != kind.SCRIPT:
        return {}
    names = kind.with_extensions().describing("network")
    if not config.get("weights"):
        names += kind.with_extensions().describing("recipe")
    return {name: config[name] for name in names if name in config}


def recipe(run: Run, kind: type[Flags]) -> Settings:
    """Return the recipe of the training that a fine-tuning starts from, if evnas trained it.

    A checkpoint that has left its folder still has its settings, and the epochs in its history.
    """
    settings = run.config
    if not settings and "identity" in run.checkpoint:
        settings = run.checkpoint["identity"] | {"epochs": len(run.checkpoint["history"])}
    names = kind.with_extensions().describing("recipe")
    return {name: settings[name] for name in names if name in settings}


def image_settings(path: Path, given: Settings, kind: type[Flags]) -> Settings:
    """Return how a run treated its images, as far as that can hold for the given data set."""
    run = open_run(path)
    before = run.config or (run.checkpoint.get("data", {}) if path.is_file() else {})
    flags = LoadingFlags.of(given)
    if flags.named_set and flags.dataset != before.get("dataset"):
        return {}
    kind, inherited = kind.with_extensions(), {}
    for name in kind.describing("images"):
        if name != "groups" and before.get(name) not in (None, kind.fields()[name].default):
            inherited[name] = before[name]
    if given.get("mirror"):
        inherited.pop("no_flip", None)
    return inherited | reading_settings(flags, before)


def reading_settings(flags: LoadingFlags, before: Settings) -> Settings:
    """Return the parent's --groups, --as_is and the like, as far as they hold for this data set.

    On the same data, wherever it lies now, all of them do. Other data inherits only --groups, only
    if it has such groups, and never `none`.
    """
    names = ["groups", *LoadingFlags.describing("reading")]
    theirs = {name: before[name] for name in names if before.get(name) and not getattr(flags, name)}
    if flags.named_set or not theirs:
        return {}
    if flags.dataset == before.get("dataset"):
        return theirs
    with suppress(UserError):
        listing = catalogs.read(LoadingFlags.of(vars(flags) | theirs)).listing
        if listing == before.get("splits", {}).get("listing"):
            return theirs
    if theirs.get("groups", "none") == "none" or flags.as_is:
        return {}
    try:
        catalogs.read(LoadingFlags.of(vars(flags) | {"groups": theirs["groups"]}), to_test=True)
    except groups.Absent:
        return {}
    except UserError:  # which the run's own reading reports, if it still holds there
        pass
    return {"groups": theirs["groups"]}


def with_scaled_warm_up(inherited: Settings, given: Settings) -> Settings:
    """If --epochs is given, an inherited warm-up keeps its share of the epochs."""
    if not (given.get("epochs") and inherited.get("warmup_epochs")):
        return inherited
    share = inherited["warmup_epochs"] / inherited["epochs"]
    return inherited | {"warmup_epochs": math.ceil(share * given["epochs"])}


def shares_classes(catalog: Catalog, pretrained: Any) -> bool:
    """Tell whether a pretrained network knows any of these classes by name."""
    known = pretrained.spec.classes if pretrained and pretrained.data else []
    return not set(map(naming.key, known)).isdisjoint(map(naming.key, catalog.classes))


def with_known_classes(catalog: Catalog, pretrained: Any) -> Catalog:
    """Number the classes as the pretrained network does, and put any new ones after those."""
    if not shares_classes(catalog, pretrained):
        return catalog
    places = naming.places(catalog.classes, known := pretrained.spec.classes)
    classes = known + [name for name, n in zip(catalog.classes, places, strict=True) if n < 0]
    numbers = np.array(naming.places(catalog.classes, classes))
    splits = {k: replace(x, labels=numbers[x.labels]) for k, x in catalog.splits.items()}
    return replace(catalog, classes=classes, splits=splits)


def parent_of(flags: LoadingFlags) -> "ParentRun | None":
    """Open the run of --splits_of. This gives `flags` its ways of reading, such as --groups."""
    if not (named := getattr(flags, "splits_of", None)) or flags.named_set:
        return None
    path = Path(named).parent if Path(named).name == "splits.csv" else Path(named)
    before = (run := open_run(path)).config
    groups_of = {"groups": None} if before.get("groups") == "none" else {}
    vars(flags).update(reading_settings(flags, before | groups_of))
    parent = ParentRun(run, flags)
    # --weights and --arch may name files that have left their run's folder.
    implied = named == getattr(flags, "weights", None) or (path / "result.json").exists()
    if not (parent.splits or parent.run.config or implied):
        raise UserError(f"--splits_of {named} holds no run: name a folder with a config.json")
    return parent


class ParentRun:
    """An earlier run, as a new run with these flags sees it."""

    def __init__(self, run: Run, flags: LoadingFlags) -> None:
        self.run, self.flags, self.splits = run, flags, None
        try:
            self.splits = run.splits(flags)
        except UserError:
            if run.config.get("splits"):  # or else they could be drawn only from its own data
                raise

    @cached_property
    def same_data(self) -> Catalog | None:
        """The parent's splits if the data set is the same, wherever it lies now; else None."""
        if not self.splits:
            return None
        today = stored.as_listed_today(self.flags) or Catalog([], {})
        if today.listing == self.splits.listing:
            with suppress(UserError):
                return stored.with_images(self.splits, self.flags)
        return None

    def same_splits(self, today: Catalog) -> Catalog | None:
        """Return exactly the parent's splits, if the settings, images and groups are the same."""
        config, flags, same = self.run.config, vars(self.flags), self.same_data
        if not same or any(config.get(name) != flags.get(name) for name in _DECIDE_THE_SPLITS):
            return None
        if config.get("as_is", False) != flags["as_is"] or "test" not in same.splits:
            return None
        if same.classes != today.classes or stored.rows(same).items() - stored.rows(today).items():
            return None
        links = {name: x for images in same.splits.values() for name, x in images.links.items()}
        joinings = {
            name: f"joined to {x}, as in {self.run.folder}"
            for name, x in links.items()
            if x != name
        }
        unused = dict.fromkeys(
            stored.rows(today).keys() - stored.rows(same).keys(),
            f"left out, as in {self.run.folder}",
        )
        reasons = today.reasons | joinings | unused
        notes = [*today.notes, f"splits: those of {self.run.folder}"]
        return replace(today, splits=same.splits, drawn=same.drawn, reasons=reasons, notes=notes)

    def mirrors(self, catalog: Catalog) -> list[str] | None:
        """Return the flips that the parent measured, if they were measured for these classes."""
        spec = self.splits and self.splits.spec
        if not self.splits and self.run.file.is_file():
            spec = self.run.checkpoint.get("spec")
        if not spec or not set(catalog.classes) <= set(spec["classes"]):
            return None
        ours, theirs = _class_by_digest(catalog), _class_by_digest(self.splits or Catalog([], {}))
        shared = ours.keys() & theirs.keys()
        is_relabelled = sum(ours[x] != theirs[x] for x in shared) > _CORRECTIONS * len(shared)
        are_named = not "".join(catalog.classes).isdigit()
        return spec.get("mirrors") if (are_named or shared) and not is_relabelled else None

    def keeping_splits(self, catalog: Catalog) -> Catalog:
        """If the parent had this data, which has splits of its own, divide it as the parent did."""
        if not (before := self.same_data):
            return catalog
        images = ImageList.joined(list(catalog.splits.values()))
        split_of = np.array([name for name, x in catalog.splits.items() for _ in x.names], object)
        was_trained = self.were_in(images, ["train", "val"])
        split_of[was_trained & (split_of == "test")] = "train"
        split_of[self.were_in(images, ["test"]) & ~was_trained] = "test"
        splits = {k: images.subset(split_of == k) for k in catalog.splits if k in split_of}
        trained_classes = set(images.labels[split_of == "train"])
        if "test" not in splits or len(trained_classes) < len(catalog.classes):
            return catalog
        return replace(catalog, splits=splits, drawn=["test"] if "test" in before.drawn else [])

    def were_in(self, images: ImageList, splits: list[str]) -> np.ndarray:
        """Mark the images that were in one of these splits, or whose group was."""
        before = self.splits or Catalog([], {})
        if not (parts := [before.splits[split] for split in splits if split in before.splits]):
            return np.zeros(len(images), bool)
        old = ImageList.joined(parts)
        if self.same_data:
            old_names = set(old.names)
            marked = [name in old_names for name in images.names]
        else:  # files may have been renamed, so they are recognised by their content
            old_digests = {old.digests.get(name) for name in old.names}
            leaks.contents(images)
            marked = [images.digests[name] in old_digests for name in images.names]
        old_groups = {naming.key(group.lower()) for group in old.groups if group}
        return np.array(marked) | [group in old_groups for group in images.groups]


def _class_by_digest(catalog: Catalog) -> dict[str, str]:
    return {
        images.digests[name]: catalog.classes[label]
        for images in catalog.splits.values()
        for name, label in zip(images.names, images.labels, strict=True)
        if name in images.digests
    }
