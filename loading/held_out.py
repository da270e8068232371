"""Which images a trained network is tested on: never those that it was trained on."""

import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loading import catalogs, leaks, splitting
from loading.earlier_splits import Earlier
from runtime import datasets
from runtime.datasets import Catalog
from runtime.flags import IN_MEMORY, DataFlags, Settings
from train_imagenet import imagenet_folder
from utils import UserError, say

if TYPE_CHECKING:
    from checkpoints import Classifier


def data_flags(trained: "Classifier", given: Settings) -> DataFlags:
    """The given flags, completed with the network's own data."""
    usual = "cifar100" if len(trained.spec.classes) == 100 else "cifar10"
    own = trained.data or {"dataset": "imagenet" if trained.blueprint.imagenet else usual}
    names = (field.name for field in dataclasses.fields(DataFlags))
    settings = {name: given[name] for name in names if name in given}
    if given.get("dataset") is None:
        settings = own | settings | {"dataset": own["dataset"]}
    if settings["dataset"] == "imagenet":
        folder = imagenet_folder(Path(settings.get("data", DataFlags.data)))
        settings = settings | {"dataset": folder}
    return DataFlags.resolve(settings)


def choose(trained: "Classifier", flags: DataFlags) -> Catalog:
    """The training's test split; or of other data, its test split or else all of it."""
    found = _of_its_own_data(trained, flags) if trained.data else None
    if not found:
        found = catalogs.read(flags, to_test=True, scale=trained.spec.scale)
        if trained.data and trained.seen is None and not flags.named_set:
            say("warning: these weights do not record which images they were trained on")
        return datasets.limited(_unseen(trained, found, flags), flags.max_images)
    return _unseen(trained, replace(found, splits={"test": found.splits["test"]}), flags)


def _of_its_own_data(trained: "Classifier", flags: DataFlags) -> Catalog | None:
    own = trained.data or {}
    as_trained = replace(flags, groups=own["groups"])
    earlier = Earlier(trained.run, as_trained)
    if earlier.same_data and flags.max_images in (None, own["max_images"]):
        if trained.seen is None and trained.drawn and not trained.run.config:
            say("warning: these weights do not record which images they were trained on")
        return earlier.same_data
    if not (earlier.same_data or _has_grown_from(trained, as_trained)):
        return None
    found = splitting.with_test(as_trained, earlier)
    if trained.seen is None and "test" in found.drawn and not earlier.same_data:
        raise UserError(
            f"the data has changed since {trained.run.file} was trained, so its held-out "
            "images cannot be told from the others: restore it, or name others with --dataset"
        )
    return datasets.limited(found, flags.max_images)


def _has_grown_from(trained: "Classifier", flags: DataFlags) -> bool:
    """Whether this is the training's data set, even if that has changed since."""
    own = (trained.data or {})["dataset"]
    if isinstance(flags.dataset, str):
        return flags.dataset == own
    if own != IN_MEMORY or isinstance(flags.dataset, dict) or not trained.drawn:
        return False
    images = catalogs.read(flags, to_test=True).splits["test"]  # a Dataset is known by its images
    return len(leaks.unseen(images, trained.seen)) < len(images)


def _unseen(trained: "Classifier", found: Catalog, flags: DataFlags) -> Catalog:
    test = found.splits["test"]
    fresh = leaks.unseen(test, trained.seen)
    if not len(fresh):
        where = flags.dataset if isinstance(flags.dataset, str) else "the Dataset"
        if trained.drawn:
            raise UserError(f"the network was trained on all of the images in {where}")
        say(f"warning: the network was trained on all of the images in {where}")
    elif len(fresh) < len(test):
        gone = f"{len(test) - len(fresh):,} that the network was trained on"
        return replace(found, splits={"test": fresh}, left_out=[*found.left_out, gone])
    return found
