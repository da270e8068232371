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


def image_settings(path: Path, given: Settings, kind: type[Flags]) -> Settings:
    """Return how a run treated its images, as far as that can hold for the given data set."""
    run = open_run(path)
    before = run.config or (run.checkpoint.get("data", {}) if path.is_file() else {})
    flags = LoadingFlags(given.get("dataset", LoadingFlags.dataset))
    if flags.named_set and flags.dataset != before.get("dataset"):
        return {}
    kind, inherited = kind.with_extensions(), {}
    for name in kind.describing("images"):
        if name != "groups" and before.get(name) not in (None, kind.fields()[name].default):
            inherited[name] = before[name]
    if given.get("mirror"):
        inherited.pop("no_flip", None)
    if not given.get("groups") and (grouping := _inherited_groups(flags, before)):
        inherited["groups"] = grouping
    return inherited


def _inherited_groups(flags: LoadingFlags, before: Settings) -> str | None:
    """Return the parent's --groups, if it applies to the data set of these flags too.

    Another data set that has no such groups does not inherit them, and never inherits `none`.
    """
    if flags.named_set or not (theirs := before.get("groups")):
        return None
    if flags.dataset == before.get("dataset"):
        return theirs
    try:
        catalog = catalogs.read(LoadingFlags(flags.dataset, groups=theirs))
    except groups.Absent:
        return None
    has_only_moved = catalog.listing == before.get("splits", {}).get("listing")
    if theirs == "none" and not has_only_moved:  # other data's groups may well matter
        return None
    return theirs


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
    """Open the run of --splits_of. This gives `flags` its --groups, so new images join those."""
    if not (named := getattr(flags, "splits_of", None)) or flags.named_set:
        return None
    path = Path(named).parent if Path(named).name == "splits.csv" else Path(named)
    parent = ParentRun(open_run(path), flags)
    # --weights and --arch may name files that have left their run's folder.
    implied = named == getattr(flags, "weights", None) or (path / "result.json").exists()
    if not (parent.splits or parent.run.config or implied):
        raise UserError(f"--splits_of {named} holds no run: name a folder with a config.json")
    if not flags.groups and parent.run.config.get("groups") != "none":
        flags.groups = _inherited_groups(flags, parent.run.config)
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
        if same.classes != today.classes or stored.rows(same).items() - stored.rows(today).items():
            return None
        return replace(today, splits=same.splits, drawn=same.drawn)

    def mirrors(self, catalog: Catalog) -> list[str] | None:
        """Return the flips that the parent chose, if it had these images or these named classes."""
        spec = self.splits and self.splits.spec
        if not self.splits and self.run.file.is_file():
            spec = self.run.checkpoint.get("spec")
        if not spec:
            return None
        named = (
            set(catalog.classes) <= set(spec["classes"]) and not "".join(catalog.classes).isdigit()
        )
        ours = set(catalog.splits["train"].digests.values())
        shared = self.splits and ours.intersection(self.splits.splits["train"].digests.values())
        return spec.get("mirrors") if named or shared else None

    def keeping_splits(self, catalog: Catalog) -> Catalog:
        """Move images so that its test images stay in test, and its other images stay out."""
        before, test_is_drawn = self.splits, "test" in catalog.drawn
        if not before or not (self.same_data or test_is_drawn):
            return catalog
        images = _joined(list(catalog.splits.values()))
        split_of = np.array([name for name, x in catalog.splits.items() for _ in x.names], object)
        # A group, or a set of near-duplicates, moves as one. The user's own splits may divide it.
        cluster = np.arange(len(images))
        if test_is_drawn:
            cluster = leaks.clusters(images, catalog.classes, self.flags.flatten)

        def spread(marked: np.ndarray) -> np.ndarray:
            return np.isin(cluster, cluster[marked])

        was_tested = spread(self._were_in(images, before, ["test"]))
        was_trained = spread(self._were_in(images, before, ["train", "val"]))
        # Where an image is linked to both, train wins.
        split_of[was_trained & (split_of == "test")] = "train"
        split_of[was_tested & ~was_trained] = "test"

        splits = {k: images.subset(split_of == k) for k in catalog.splits if k in split_of}
        trained_classes = set(images.labels[split_of == "train"])
        if "test" not in splits or len(trained_classes) < len(catalog.classes):
            # This data is only a part of the parent's, whose splits do not fit it.
            self._refuse_trained_groups(catalog, before)
            return catalog
        drawn = ["test"] if "test" in before.drawn else catalog.drawn
        return replace(catalog, splits=splits, drawn=drawn)

    def _were_in(self, images: ImageList, before: Catalog, splits: list[str]) -> np.ndarray:
        """Mark the images that were in one of these splits, or whose group was."""
        old = _joined([before.splits[split] for split in splits if split in before.splits])
        if self.same_data:
            old_names = set(old.names)
            marked = [name in old_names for name in images.names]
        else:  # files may have been renamed, so they are recognised by their content
            old_digests = {old.digests.get(name) for name in old.names}
            marked = [images.digests[name] in old_digests for name in images.names]
        old_groups = {naming.key(group.lower()) for group in old.groups if group}
        return np.array(marked) | [group in old_groups for group in images.groups]

    def _refuse_trained_groups(self, catalog: Catalog, before: Catalog) -> None:
        """Refuse to test on new images of a patient whom the network was trained on."""
        shared = {*catalog.splits["test"].groups} & {*before.splits["train"].groups} - {""}
        related = not {*catalog.classes}.isdisjoint(before.classes)
        if shared and related and getattr(self.flags, "weights", None):
            raise UserError(
                f"the weights were trained on the groups that could be held out, such as "
                f"{min(shared)!r}: add images of new groups, {groups.OR_NONE}"
            )


def _joined(parts: list[ImageList]) -> ImageList:
    columns = zip(*((x.names, x.labels, x.groups) for x in parts), strict=True)
    names, labels, groups = map(np.concatenate, columns)
    return replace(parts[0], names=names, labels=labels, groups=groups)
