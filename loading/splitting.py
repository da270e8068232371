"""A run's splits: those that it has stored, or else the data set's own and those that we draw."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loading import arrays, catalogs, folders, image_files, leaks, torch_datasets, tree
from runtime import datasets, run_folder
from runtime.datasets import Catalog, Source, Use, first_of_each_class, shuffled
from runtime.flags import DataFlags
from runtime.run_folder import Run
from utils import DeadEnd, UserError

_TEST_PORTION = 0.2  # of the training images, where there is no split to test on
_DECIDING = ("max_images", "groups", "train_portion", "keep")  # the settings that splits follow


def open_splits(flags: DataFlags, use: Use) -> Catalog:
    if flags.named_set and flags.groups:
        raise UserError(f"--groups {flags.groups} cannot be used: {flags.dataset} has no groups")
    if flags.named_set:
        found = datasets.named_splits(flags, use)
    elif use.stored:
        found = resumed(use.stored, flags)
    else:
        found = _for_a_new_run(flags, use)
    return found if use.seen is None else _without_seen(found, use.seen)


def _for_a_new_run(flags: DataFlags, use: Use) -> Catalog:
    earlier = None
    if folder := getattr(flags, "splits_of", None):
        if not Path(folder).exists():
            raise UserError(f"--splits_of {folder} does not exist")
        earlier = Earlier(run_folder.open_run(Path(folder)), flags)
        if earlier.same_data and earlier.same_settings():
            return replace(earlier.same_data, shape=None)
    found = datasets.limited(with_test(flags, earlier), flags.max_images)
    if "val" in found.splits:
        if use.train_portion:  # shuffled, so that a race's first images are fair
            return replace(found, splits=found.splits | {"val": shuffled(found.splits["val"])})
    elif use.train_portion:
        images = _in_a_stable_order(found.splits["train"], flags)
        held = ~first_of_each_class(images, use.train_portion, found.classes)
        return _holding_out(found, "val", images, held, flags)
    elif use.needs_val:
        images = shuffled(found.splits["train"])
        held = first_of_each_class(images, datasets.VAL_PORTION, found.classes)
        return _holding_out(found, "val", images, held, flags)
    return found


def with_test(flags: DataFlags, earlier: "Earlier | None" = None) -> Catalog:
    """The data set's train and test splits, and val if it brings one beside test."""
    found = catalogs.read(flags)
    splits = found.splits
    if flags.groups and not any(splits["train"].groups):
        why = "the data has no such subfolders, column or array"
        raise UserError(f"--groups {flags.groups} cannot be used: {why}")
    if "test" not in splits and "val" in splits:
        found = replace(found, splits={"train": splits["train"], "test": splits["val"]})
    elif "test" not in splits:
        images = _in_a_stable_order(splits["train"], flags)
        held = first_of_each_class(images, _TEST_PORTION, found.classes)
        found = _holding_out(found, "test", images, held, flags)
    return earlier.keeping_sides(found) if earlier else found


def _in_a_stable_order(images: Source, flags: DataFlags) -> Source:
    """By each file's name, or each array's content, so that a new image barely moves the others."""
    if not isinstance(flags.dataset, str):  # a Dataset's images may be new at every reading
        return shuffled(images)
    stems = [os.path.splitext(os.path.basename(path))[0] for path in image_files.paths(images)]
    names = leaks.numbers([leaks.digest(tree.text(stem).encode()) for stem in stems])
    return images.subset(np.argsort(names if stems else leaks.contents(images), kind="stable"))


def _holding_out(
    found: Catalog, split: str, images: Source, held: np.ndarray, flags: DataFlags
) -> Catalog:
    """About as many of each class as `held` has, but with copies and groups kept whole."""
    unit, notes = leaks.units(images), [] if flags.groups else _suggest_groups(found, images)
    if (count := len(np.unique(unit))) < len(images):
        wanted = np.bincount(images.labels[held], minlength=len(found.classes))
        if (whole := leaks.hold_out(unit, images.labels, wanted)).any():
            held, copies = whole, f"{len(images) - count:,} copies of other images"
            what = f"{count:,} groups" if flags.groups else copies
            notes.append(f"{what}, each kept on one side of the splits")
        elif flags.groups:
            raise UserError(
                f"with --groups {flags.groups}, no group can be held out to "
                f"{'test' if split == 'test' else 'validate'}: "
                "every class must keep one to train on, so add groups"
            )
    if not found.drawn:  # a second draw has nothing new to say
        found = replace(found, notes=found.notes + notes)
    return found.holding_out(split, images, held)


def _suggest_groups(found: Catalog, images: Source) -> list[str]:
    pairs = zip(map(os.path.dirname, image_files.paths(images)), images.labels, strict=False)
    named = {(folders.subfolder(f"{at}{os.sep}_", found.classes[n]), n) for at, n in set(pairs)}
    if len(named) <= len({label for _, label in named}):
        return []
    return [
        f"warning: the classes have subfolders, such as {max(named)[0]}/, which the splits "
        "cut across; if each is one patient, speaker or scene, use --groups subfolder"
    ]


def _without_seen(found: Catalog, seen: Tensor) -> Catalog:
    """A fine-tuned network is not tested on what it was trained on before."""
    test = found.splits["test"]
    if not len(fresh := leaks.unseen(test, seen)):
        raise DeadEnd(
            "the weights were trained on all of the test images: add a test split of new ones"
        )
    if len(fresh) == len(test):
        return found
    gone = f"{len(test) - len(fresh):,} test images that the weights were trained on"
    return replace(found, splits=found.splits | {"test": fresh}, left_out=[*found.left_out, gone])


def seen_in_training(found: Catalog, use: Use, remember: bool) -> Tensor:
    """`Data.seen`. It takes reading every file, so its own images count only to `remember`."""
    seen = [np.array(found.repeats, np.int64)] + ([] if use.seen is None else [use.seen.numpy()])
    if remember:
        ours = [x for k, x in found.splits.items() if k == "train" or k == "val" in found.drawn]
        trained = np.concatenate([leaks.contents(images) for images in ours])
        # A test image that has a copy among the others stays a test image.
        seen.append(np.setdiff1d(trained, leaks.contents(found.splits["test"])))
    return torch.from_numpy(np.unique(np.concatenate(seen)))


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
        return torch_datasets.dataset_origin(flags.dataset)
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
