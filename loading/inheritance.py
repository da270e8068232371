"""What a run takes over from the one that it starts from: settings, held-out images and classes."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loading import catalogs, groups, leaks, naming, stored
from runtime.datasets import Catalog, Source
from runtime.flags import DataFlags, Settings
from runtime.resuming import Run, open_run
from utils import UserError

_DECIDING = ("max_images", "groups", "train_portion", "keep")  # the settings that splits follow
_OF_IMAGES = ("no_flip", "no_crop", "resize", "flatten")
_NETWORK = "init_channels layers num_cells skeleton stem head views in_channels image_size".split()
RECIPE = """epochs batch_size learning_rate lr_scheduler warmup_epochs momentum nesterov orthogonal
    weight_decay grad_clip label_smooth auxiliary auxiliary_weight drop_path_prob cutout
    cutout_length crop_padding balance_classes""".split()


def network(folder: Path, script: str = "train_final") -> Settings:
    """If that script trained there: its network and, unless it only fine-tuned, its recipe."""
    config = open_run(folder).config
    names = _NETWORK if config.get("weights") else _NETWORK + RECIPE
    return {x: config[x] for x in names if x in config} if config.get("script") == script else {}


def settings(path: Path, script: str, given: Settings) -> Settings:
    """How that run treated its images, as far as that can hold for the given data set."""
    run = open_run(path)
    before = run.config or (run.checkpoint.get("data", {}) if path.is_file() else {})
    flags = DataFlags(given.get("dataset", DataFlags.dataset))
    kept = {} if given.get("weights") else network(path, script)
    if flags.named_set and flags.dataset != before.get("dataset"):
        return kept
    kept |= {name: before[name] for name in _OF_IMAGES if before.get(name)}
    if before.get("crop_padding") == "edge":
        kept["crop_padding"] = "edge"
    if given.get("mirror"):
        kept.pop("no_flip", None)
    if not given.get("groups") and (inherited := _inherited_groups(flags, before)):
        kept["groups"] = inherited
    return kept


def _inherited_groups(flags: DataFlags, before: Settings) -> str | None:
    """That run's --groups, if it is meant for the data set of these flags too."""
    if flags.named_set or not (theirs := before.get("groups")):
        return None
    if flags.dataset == before.get("dataset"):
        return theirs
    try:
        found = catalogs.read(DataFlags(flags.dataset, groups=theirs))
    except groups.Absent:
        return None
    has_only_moved = found.listing == before.get("splits", {}).get("listing")
    if theirs == "none" and not has_only_moved:  # other data's groups may well matter
        return None
    return theirs


def completed(implied: Settings, script: str, given: Settings) -> Settings:
    """What --arch or --weights imply, with the settings of the run that they come from."""
    if implied.get("splits_of"):
        implied = implied | settings(Path(implied["splits_of"]), script, given)
    if given.get("epochs") and implied.get("warmup_epochs"):  # which keeps its share of them
        share = implied["warmup_epochs"] / implied["epochs"]
        implied = implied | {"warmup_epochs": math.ceil(share * given["epochs"])}
    return implied


def shares_classes(found: Catalog, weights: Any) -> bool:
    """Others' weights have no names for theirs."""
    known = weights.spec.classes if weights and weights.data else []
    return not set(map(naming.key, known)).isdisjoint(map(naming.key, found.classes))


def with_known_classes(found: Catalog, weights: Any) -> Catalog:
    """The weights' classes come first, even those without images here, and then any new ones."""
    if not shares_classes(found, weights):
        return found
    places = naming.places(found.classes, known := weights.spec.classes)
    classes = known + [name for name, n in zip(found.classes, places, strict=True) if n < 0]
    numbers = np.array(naming.places(found.classes, classes))
    splits = {k: replace(x, labels=numbers[x.labels]) for k, x in found.splits.items()}
    return replace(found, classes=classes, splits=splits)


def earlier_of(flags: DataFlags) -> "Earlier | None":
    """The run of --splits_of. The flags get its --groups, by which new images take sides."""
    if not (named := getattr(flags, "splits_of", None)) or flags.named_set:
        return None
    path = Path(named).parent if Path(named).name == "splits.csv" else Path(named)
    earlier = Earlier(open_run(path), flags)
    # --weights and --arch may name files that have left their run's folder.
    implied = named == getattr(flags, "weights", None) or (path / "result.json").exists()
    if not (earlier.splits or earlier.run.config or implied):
        raise UserError(f"--splits_of {named} holds no run: name a folder with a config.json")
    if not flags.groups and earlier.run.config.get("groups") != "none":
        flags.groups = _inherited_groups(flags, earlier.run.config)
    return earlier


class Earlier:
    """Another run, as a new one with these flags sees it."""

    def __init__(self, run: Run, flags: DataFlags) -> None:
        self.run, self.flags, self.splits = run, flags, None
        try:
            self.splits = run.splits(flags)
        except UserError:
            if run.config.get("splits"):  # or else they could be drawn only from its own data
                raise

    @cached_property
    def same_data(self) -> Catalog | None:
        """Its splits, if the data set is the one that it had, wherever that lies now."""
        if not self.splits:
            return None
        today = stored.as_listed_today(self.flags) or Catalog([], {})
        if today.listing == self.splits.listing:
            with suppress(UserError):
                return stored.with_images(self.splits, self.flags)
        return None

    def as_it_was(self, today: Catalog) -> Catalog | None:
        """Its very splits, if the settings, images, classes and groups are the same."""
        config, flags, same = self.run.config, vars(self.flags), self.same_data
        if not same or any(config.get(name) != flags.get(name) for name in _DECIDING):
            return None
        if same.classes != today.classes or stored.rows(same).items() - stored.rows(today).items():
            return None
        return replace(today, splits=same.splits, drawn=same.drawn)

    def mirrors(self, found: Catalog) -> list[str] | None:
        """Those that it chose, if it had these images or these classes. Numbers name no class."""
        spec = self.splits and self.splits.spec
        if not self.splits and self.run.file.is_file():
            spec = self.run.checkpoint.get("spec")
        if not spec:
            return None
        named = set(found.classes) <= set(spec["classes"]) and not "".join(found.classes).isdigit()
        ours = set(found.splits["train"].digests.values())
        shared = self.splits and ours.intersection(self.splits.splits["train"].digests.values())
        return spec.get("mirrors") if named or shared else None

    def keeping_sides(self, found: Catalog) -> Catalog:
        """What it tested on is tested on again, and what it trained or validated on never is."""
        before, by_name = self.splits, bool(self.same_data)
        if not before or not (by_name or "test" in found.drawn):
            return found
        images = _joined(list(found.splits.values()))
        sides = np.repeat(np.array([*found.splits], object), [*map(len, found.splits.values())])
        unit = np.arange(len(images))  # the user's own splits may share copies
        if "test" in found.drawn:
            unit = leaks.units(images, found.classes, self.flags.flatten)

        def were_in(*splits: str) -> np.ndarray:
            earlier = _joined([before.splits[split] for split in splits if split in before.splits])
            known = {x if by_name else earlier.digests.get(x) for x in earlier.names}
            mask = np.array([(x if by_name else images.digests[x]) in known for x in images.names])
            theirs = {naming.key(group.lower()) for group in earlier.groups if group}
            return np.isin(unit, unit[mask | [group in theirs for group in images.groups]])

        tested, others = were_in("test"), were_in("train", "val")
        sides[others & (sides == "test")] = "train"
        sides[tested & ~others] = "test"
        splits = {k: images.subset(sides == k) for k in found.splits if (sides == k).any()}
        trained = set(images.labels[sides == "train"])
        if "test" not in splits or len(trained) < len(found.classes):  # it is only a part of it
            self._refuse_trained_groups(found, before)
            return found
        drawn = ["test"] if "test" in before.drawn else found.drawn
        return replace(found, splits=splits, drawn=drawn)

    def _refuse_trained_groups(self, found: Catalog, before: Catalog) -> None:
        """New images of a patient whom the weights know would flatter the test."""
        shared = {*found.splits["test"].groups} & {*before.splits["train"].groups} - {""}
        related = not {*found.classes}.isdisjoint(before.classes)
        if shared and related and getattr(self.flags, "weights", None):
            raise UserError(
                f"the weights were trained on the groups that could be held out, such as "
                f"{min(shared)!r}: add images of new groups, {groups.OR_NONE}"
            )


def _joined(parts: list[Source]) -> Source:
    columns = zip(*((x.names, x.labels, x.groups) for x in parts), strict=True)
    names, labels, groups = map(np.concatenate, columns)
    return replace(parts[0], names=names, labels=labels, groups=groups)
