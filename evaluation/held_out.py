"""Which images a trained network is tested on: never those that it was trained on."""

import dataclasses
from contextlib import suppress
from pathlib import Path

import torch

import image_stream
import legacy
from checkpoints import Classifier
from flags import IN_MEMORY, DataFlags, Settings
from image_files import Catalog
from loading import leaks, splitting
from runtime import UserError, run_folder, say, storage
from train_imagenet import ImageNetFlags
from trainer import TrainFlags


def _data_flags(trained: Classifier, given: Settings) -> tuple[DataFlags, bool]:
    """The given flags, completed with the network's own data; and whether the data is that."""
    usual = "cifar100" if len(trained.spec.classes) == 100 else "cifar10"
    own = trained.data or {"dataset": "imagenet" if trained.blueprint.imagenet else usual}
    names = (field.name for field in dataclasses.fields(DataFlags))
    settings = {name: given[name] for name in names if name in given}
    if given.get("dataset") is None:
        settings = own | settings | {"dataset": own["dataset"]}
    if settings["dataset"] == "imagenet":
        folder = image_stream.imagenet_folder(Path(settings.get("data", DataFlags.data)))
        settings = settings | {"dataset": folder}
    flags = DataFlags.resolve(settings)
    if not trained.data:
        return flags, False
    rules: Settings = {
        name: (legacy.SETTINGS | own).get(name) for name in ("legacy", "data_rules", "groups")
    }
    as_trained = dataclasses.replace(flags, **rules)
    if isinstance(flags.dataset, str):
        is_own = flags.dataset == own["dataset"]
        is_own = is_own or (trained.seen is None and _unchanged(flags, given) is True)  # moved
        return as_trained if is_own else flags, is_own
    is_own = own["dataset"] == IN_MEMORY and not isinstance(flags.dataset, dict) and trained.drawn
    if is_own and trained.seen is None:
        is_own = _unchanged(flags, given) is not False
    elif is_own and trained.seen is not None:  # a Dataset is known by its images
        images = splitting.open_catalog(as_trained, torch.device("cpu"), True).splits["test"]
        is_own = len(leaks.unseen(images, trained.seen)) < len(images)
    numbered = all(name.isdecimal() for name in trained.spec.classes)
    return as_trained if is_own or numbered else flags, is_own


def _unchanged(flags: DataFlags, given: Settings) -> bool | None:
    """Whether this is the data of the run that the weights lie in; None if they lie in none."""
    weights = Path(given["weights"]).expanduser()
    if not (config := (weights if weights.is_dir() else weights.parent) / "config.json").is_file():
        return None
    streams = storage.read_json(config).get("script") == "train_imagenet"
    kind, today = ImageNetFlags if streams else TrainFlags, {"dataset": flags.dataset}
    with suppress(UserError):
        return run_folder.has_same_data(config.parent, kind, kind.load_data, today)
    return False


def choose(trained: Classifier, given: Settings, device: torch.device) -> tuple[DataFlags, Catalog]:
    """The training's test split; or of other data, its test split or else all of it."""
    flags, is_own = _data_flags(trained, given)
    if is_own:
        found = splitting.open_splits(flags, device)
    else:
        found = splitting.open_catalog(flags, device, to_test=True, scale=trained.spec.scale)
    test = found.splits["test"]
    if trained.seen is not None and len(trained.seen):
        if len(fresh := leaks.unseen(test, trained.seen)):
            if len(fresh) < len(test):
                found.left_out.append(f"{len(test) - len(fresh):,} that the network was trained on")
            found.splits["test"] = test.subset(fresh)
        elif trained.drawn:
            raise UserError(f"the network was trained on all of the images in {test.name}")
        else:
            say(f"warning: the network was trained on all of the images in {test.name}")
    elif trained.seen is None and trained.data and found.drawn:  # a run of evnas 0.1
        same = _unchanged(flags, given) if is_own else None
        if same is False:
            raise UserError(
                f"the data has changed since {given['weights']} was trained, so its held-out "
                "images cannot be told from the others: restore it, or name others with --dataset"
            )
        if same is None:
            say("warning: these weights do not record which images they were trained on")
    if not is_own:
        found.splits["test"].scale = trained.spec.scale
        splitting.limit(found, flags.max_images)
    return flags, found
