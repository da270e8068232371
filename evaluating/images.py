"""Finds the images that a trained network is tested on, and those that it was trained on."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints import Classifier
from loading import (
    catalogs,
    image_files,
    naming,
    parent_run,
    reading,
    scales,
    seen,
    splitting,
    stored,
    summary,
)
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from runtime import datasets
from runtime.datasets import Catalog, DataRequest, ImageList
from runtime.presets import Settings
from runtime.run_flags import IN_MEMORY
from train_imagenet import imagenet_folder
from utils import UserError, say


class AllSeen(UserError):
    """The network was trained on every image of the data set, so none can test it."""


def for_testing(trained: Classifier, given: Settings) -> tuple[ImageList, list[str]]:
    """Return the test images, labelled by the network's outputs, and the names of those outputs."""
    flags = _data_flags(trained, given)
    catalog = _held_out(trained, flags)
    test, classes = catalog.splits["test"], catalog.classes
    if (outputs := _outputs_for(classes, trained, flags.dataset)) is not None:
        test.labels, classes = outputs[test.labels], trained.spec.classes
    say(f"testing on {len(test):,} images of {flags.dataset}")
    summary.of(catalog)
    if not catalog.spec:  # a run's own split was checked when it began
        sample = [
            image_files.read_prepared(test, n, trained.spec) for n in reading.spread_over(test)
        ]
        scales.check(sample, trained.spec, "the test images")
    return test, classes


def of_training(trained: Classifier, given: Settings) -> ImageList:
    """Return the training images of the network, even if --dataset names other images to test on.

    Another program's file does not record its data, so there --dataset must have a train split.
    """
    flags = _data_flags(trained, given)
    if not trained.data:
        catalog = catalogs.read(flags, scale=trained.spec.scale)
        return splitting.with_test(catalog, flags, None, DataRequest()).splits["train"]
    own = _own_splits(trained, flags) or _own_splits(trained, _data_flags(trained, {}))
    assert own  # the second flags are the training's own
    return own.splits["train"]


def _data_flags(trained: Classifier, given: Settings) -> LoadingFlags:
    """Return the given flags, completed with those of the network's own data set."""
    usual = "cifar100" if len(trained.spec.classes) == 100 else "cifar10"
    own = trained.data or {"dataset": "imagenet" if trained.blueprint.imagenet else usual}
    settings = {name: x for name, x in given.items() if name in vars(LoadingFlags())}
    if given.get("dataset") is None:
        settings = (
            {name: x for name, x in own.items() if x is not None}
            | settings
            | {"dataset": own["dataset"]}
        )
    if settings["dataset"] == "imagenet":
        settings["dataset"] = imagenet_folder(Path(settings.get("data", LoadingFlags.data)))
    flags = LoadingFlags.resolve(settings)
    if flags.named_set:
        flags.refuse_for_named_sets()
    return replace(flags, **parent_run.reading_settings(flags, own | trained.run.config))


def _held_out(trained: Classifier, flags: LoadingFlags) -> Catalog:
    """Return the images to test on, without any that the network was trained on.

    Of the network's own data set, those are its test split. Of another, they are that set's test
    split or, if it has none, all of it.
    """
    own = _own_splits(trained, flags) if trained.data else None
    if own and "test" not in own.splits:  # after --train_on_all, only newer images can test it
        own = None
    catalog = own or catalogs.read(flags, True, trained.spec.scale, trained)
    if trained.data and trained.seen is None and not (own and trained.run.config):
        say("warning: these weights do not record which images they were trained on")
    if not len(seen.unseen(catalog.splits["test"], trained.seen)):
        raise AllSeen(
            f"the network was trained on all of the images in {flags.dataset}: "
            "name others with --dataset"
        )
    memory, is_settled = trained.seen, bool(flags.named_set or (own and own.spec))
    if is_settled and memory:  # its own stored split, or a published one, stays as it is
        memory = {"seen": memory["seen"]}
    catalog = replace(catalog, splits={"test": catalog.splits["test"]})
    catalog = seen.without_trained(catalog, memory, trained.spec.flatten, flags.as_is)
    return catalog if own else datasets.limited(catalog, flags.max_images)


def _own_splits(trained: Classifier, flags: LoadingFlags) -> Catalog | None:
    """Return the training's splits if this is its data set, even one that has changed since."""
    own = trained.data or {}
    flags = replace(flags, groups=own["groups"], flatten=trained.spec.flatten)
    parent = ParentRun(trained.run, flags)
    if parent.same_data and flags.max_images in (None, own["max_images"]):
        return parent.same_data
    is_own = parent.same_data or flags.dataset == own["dataset"]
    if own["dataset"] == IN_MEMORY and trained.drawn and not isinstance(flags.dataset, str | dict):
        # A Dataset has no name, so it is known by its images.
        images = catalogs.read(flags, to_test=True, network=trained).splits["test"]
        is_own = is_own or len(seen.unseen(images, trained.seen)) < len(images)
    if not is_own:
        return None
    if parent.splits and flags.max_images in (None, own["max_images"]):
        # Today's readers may list the data otherwise, or refuse it. A drawn split is kept anyway.
        with contextlib.suppress(UserError):
            is_ours = "test" in parent.splits.drawn or "test" not in parent.splits.splits
            if is_ours or not stored.as_listed_today(flags):
                return stored.with_images(parent.splits, flags)
    today = catalogs.read(flags, network=trained)
    catalog = splitting.with_test(today, flags, parent, DataRequest())
    if trained.seen is None and "test" in catalog.drawn and not parent.same_data:
        raise UserError(
            f"the data has changed since {trained.run.file} was trained, so its held-out "
            "images cannot be told from the others: restore it, or name others with --dataset"
        )
    return datasets.limited(catalog, flags.max_images)


def _outputs_for(classes: list[str], trained: Classifier, dataset: Any) -> np.ndarray | None:
    """Return the network's output number for each class, or None if their order must decide."""
    known = trained.spec.classes
    places = naming.places(classes, known)
    if min(places) >= 0:
        return np.array(places)
    if not isinstance(dataset, str) and set(classes) <= set(map(str, range(len(known)))):
        return np.array(classes, int)  # a Dataset without names
    if trained.data:  # others' files have no class names
        unknown = classes[places.index(-1)]
        raise UserError(f"class {unknown!r} of {dataset} is not one of the network's")
    if len(classes) != len(known):
        raise UserError(f"{dataset} has {len(classes)} classes, the network {len(known)}")
    return None
