"""A cell's size; a trained network's accuracy, its classes for new images, or its export.

python evaluate.py --arch EvNAS_A --dataset imagenet          sizes; no data is needed
python evaluate.py --weights runs/my-training                 accuracy on its test images
python evaluate.py --weights cifar10_model.pt --arch DARTS_V2 the same for others' files
python evaluate.py --weights runs/my-training --predict cat.jpg
python evaluate.py --weights runs/my-training --latency
python evaluate.py --weights runs/my-training --onnx net.onnx
"""

import contextlib
import io
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import backends
import cell_files
import checkpoints
import image_data
import image_files
import image_stream
import learner
import model
import named_sets
import train_final
import train_imagenet
import utils
import visualize
from backends import latency
from checkpoints import Classifier
from flags import _LAYERS, _NUM_CELLS, _WIDTH, IN_MEMORY, DataFlags, flag
from formats import summary, tree
from image_files import Catalog
from spaces import space_of
from train_imagenet import ImageNetFlags
from trainer import TrainFlags
from utils import UserError


@dataclass
class EvaluateFlags(DataFlags):
    dataset: Any = flag(None, "as in training, or imagenet (default: the weights', or cifar10)")
    arch: Any = flag(None, "a published name, a cell's text, a file or a search's folder")
    weights: str | None = flag(
        None, "a training's folder or checkpoint, or a DARTS-family file", path=True
    )
    init_channels: int | None = flag(
        None, "the width (default: the weights' or the recipe's)", **_WIDTH
    )
    layers: int | None = flag(None, "cells, in darts (likewise)", **_LAYERS)
    num_cells: int | None = flag(None, "cells a stage, in nb201 (likewise)", **_NUM_CELLS)
    predict: Any = flag(None, "name the class of these image files, or those in folders", many=True)
    onnx: str | None = flag(None, "export the network to this file", path=True)
    latency: bool = flag(False, "time one image on this device", absent=False)
    picture: str | None = flag(
        None,
        "draw the confusion matrix here (default: confusion.png in the run's folder)",
        path=True,
        absent=None,
    )
    workers: int | None = flag(None, "processes that read the images (default: up to 8)", low=0)
    json: bool = flag(False, "print one JSON object")


def _sizes(
    net: Any, shape: tuple[int, ...], flags: EvaluateFlags, device: torch.device
) -> dict[str, Any]:
    sizes: dict[str, Any] = model.sizes(net, shape)
    if flags.latency:
        sizes["latency"] = latency.milliseconds(net, shape, device)
    return sizes


def _untrained(flags: EvaluateFlags, imagenet: bool) -> tuple[Any, tuple[int, ...]]:
    """A cell's network by its recipe, and the shape of its images."""
    cell = cell_files.load(flags.arch)
    kind = ImageNetFlags if imagenet else TrainFlags
    recipe = kind.resolve({"arch": str(cell)}, space=space_of(cell).name)
    if imagenet:
        classes, side = named_sets.SIZES["imagenet"]
        shape: tuple[int, ...] = (3, flags.image_size or side, flags.image_size or side)
    else:
        named = replace(flags, dataset=flags.dataset or "cifar10")
        classes, shape = image_data._dimensions(named, flags.image_size)
    return checkpoints.resized(recipe.blueprint(), vars(flags)).build(classes, shape[0]), shape


def _test_data(trained: Classifier, given: dict[str, Any]) -> tuple[EvaluateFlags, bool]:
    """The flags, completed with the network's own data; and whether the data is that."""
    usual = "cifar100" if len(trained.spec.classes) == 100 else "cifar10"
    own = trained.data or {"dataset": "imagenet" if trained.blueprint.imagenet else usual}
    settings = own | given if given.get("dataset") is None else given
    settings = settings | {"dataset": own["dataset"]} if settings["dataset"] is None else settings
    if settings["dataset"] == "imagenet":
        folder = image_stream.imagenet_folder(Path(settings.get("data", EvaluateFlags.data)))
        settings = settings | {"dataset": folder}
    flags = EvaluateFlags.resolve(settings)
    if not trained.data:
        return flags, False
    if isinstance(flags.dataset, str):
        is_own = flags.dataset == own["dataset"]
        is_own = is_own or (trained.seen is None and _unchanged(flags) is True)  # it has moved
    else:
        is_own = own["dataset"] == IN_MEMORY and not isinstance(flags.dataset, dict)
    return replace(flags, legacy=own.get("legacy", "all")) if is_own else flags, is_own


def _unchanged(flags: EvaluateFlags) -> bool | None:
    """Whether this is the data of the run that the weights lie in; None if they lie in none."""
    weights = Path(str(flags.weights))
    folder = weights if weights.is_dir() else weights.parent
    if not (folder / "config.json").is_file():
        return None
    script = utils.read_json(folder / "config.json").get("script")
    module: Any = train_imagenet if script == "train_imagenet" else train_final
    kind = ImageNetFlags if module is train_imagenet else TrainFlags
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run = kind.resumed(kind.SCRIPT, {"resume": folder, "dataset": flags.dataset})
            fingerprint = module._load(run, torch.device("cpu")).fingerprint
    except UserError:
        return False
    return fingerprint == utils.read_json(folder / "config.json").get("data_fingerprint")


def _test_images(
    trained: Classifier, flags: EvaluateFlags, is_own: bool, device: torch.device
) -> Catalog:
    """The training's test split; or of other data, its test split or else all of it.

    Never an image that the network has been trained on.
    """
    if is_own:
        found = image_data.open_splits(flags, device)
    else:
        found = image_data._open(flags, device, to_test=True, scale=trained.spec.scale)
    test = found.splits["test"]
    if trained.seen is not None and len(trained.seen):
        fresh = ~np.isin(test._contents(), trained.seen.numpy())
        if not fresh.any():
            raise UserError(f"the network was trained on all of the images in {test.name}")
        if not fresh.all():
            found.left_out.append(f"{np.sum(~fresh):,} that the network was trained on")
        found.splits["test"] = test.subset(np.flatnonzero(fresh))
    elif trained.seen is None and trained.data and found.drawn:  # a run of evnas 0.1
        same = _unchanged(flags) if is_own else None
        if same is False:
            raise UserError(
                f"the data has changed since {flags.weights} was trained, so its held-out images "
                "cannot be told from the others: restore it, or name new images with --dataset"
            )
        if same is None:
            utils.say("warning: these weights do not record which images they were trained on")
    if not is_own:
        image_data._limit(found, flags.max_images)
    return found


def _accuracy(trained: Classifier, given: dict[str, Any], device: torch.device) -> dict[str, Any]:
    flags, is_own = _test_data(trained, given)
    found = _test_images(trained, flags, is_own, device)
    test, spec = found.splits["test"], trained.spec
    number = {name: n for n, name in enumerate(spec.classes)}
    if not (unknown := [name for name in found.classes if name not in number]):
        test.labels = np.array([number[name] for name in found.classes])[test.labels]
    elif trained.data:  # others' files have no class names, so there the order decides
        raise UserError(f"class {unknown[0]!r} of {flags.dataset} is not one of the network's")
    elif len(found.classes) != len(number):
        raise UserError(
            f"{flags.dataset} has {len(found.classes)} classes, the network {len(number)}"
        )
    classes = found.classes if unknown else spec.classes
    utils.say(f"testing on {len(test):,} images of {flags.dataset}, on {device}")
    summary.left_out(found.left_out, image_files._losses(test._paths()))
    examples = map(spec.prepare, image_data._examples(test, spec._share))
    summary.warn("test", map(image_files.as_float, examples), spec.mean, spec.std)
    # Starting processes pays only for large images.
    workers = 0 if flags.workers is None and not trained.blueprint.imagenet else flags.workers
    images = image_stream.Stream(test, spec, device, workers)
    backend = backends.choose(trained.net, backends.Work(device, spec.shape, trains=False))
    outcomes = learner._outcomes(backend, images, flags.eval_batch_size)
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (outcomes.labels, outcomes.predicted), 1)
    return outcomes.top(len(classes)) | {
        "balanced": outcomes.balanced(),
        "per_class": {classes[n]: value for n, value in outcomes.per_class().items()},
        "classes": classes,
        "confusion": confusion.tolist(),
    }


def _predictions(trained: Classifier, wanted: Any) -> dict[str, Any]:
    files = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if (path := Path(name).expanduser()).is_dir():
            folder = tree.Folder(path)
            files += folder.images
            summary.left_out(folder.left_out(folder.images), image_files._losses(folder.images))
        else:
            files.append(str(path))
    if not files:
        raise UserError(f"--predict found no images in {path}")
    names, confidences, unreadable = {}, {}, {}
    for file in files:
        try:
            confidence, n = trained.probabilities([file])[0].max(0)
            names[file], confidences[file] = trained.spec.classes[n], confidence.item()
        except UserError as error:
            unreadable[file] = str(error)
    if not names:
        raise UserError(unreadable[files[0]])
    for fault in unreadable.values():
        utils.say(f"warning: {fault}")
    return {"predictions": names, "confidences": confidences, "unreadable": list(unreadable)}


def evaluate(**settings: Any) -> dict[str, Any]:
    """What --json prints. The settings are the flags' names."""
    flags = EvaluateFlags.resolve(settings)
    device = utils.choose_device(flags.gpu, flags.device)
    if not flags.weights:
        if flags.predict or flags.onnx or flags.picture:
            raise UserError("--predict and --onnx need --weights, and so does --picture")
        if not flags.arch:
            raise UserError("name a cell with --arch, or a trained network with --weights")
        return _sizes(*_untrained(flags, settings.get("dataset") == "imagenet"), flags, device)

    sizes = {name: getattr(flags, name) for name in ("init_channels", "layers", "num_cells")}
    trained = checkpoints.load(flags.weights, flags.arch, **sizes)
    if flags.image_size:
        shape = image_data.shape_for([torch.empty(trained.spec.shape)], flags.image_size)
        trained.spec = replace(trained.spec, shape=shape)
    if flags.picture:
        visualize._check_path(flags.picture)
    result = _sizes(trained.net, trained.spec.shape, flags, device)
    if flags.onnx:
        if (path := Path(flags.onnx)).suffix.lower() != ".onnx" or not path.parent.is_dir():
            raise UserError(f"--onnx {path} must end in .onnx and be in a folder that exists")
        trained.export_onnx(path)
        result["onnx"] = flags.onnx
    trained.net.to(device)
    if flags.predict:
        result |= _predictions(trained, flags.predict)
    if (
        flags.dataset is not None
        or flags.picture
        or not (flags.predict or flags.onnx or flags.latency)
    ):
        result |= _accuracy(trained, settings, device)
    if flags.picture:
        visualize._draw_confusion(result["confusion"], result["classes"], flags.picture)
    return result


def _lines(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['params']:,} parameters, {result['madds']:,} multiply-adds"]
    if "latency" in result:
        lines.append(f"latency: {result['latency']:.3g} ms an image")
    for file, name in result.get("predictions", {}).items():
        lines.append(f"{file}: {name} ({100 * result['confidences'][file]:.0f} %)")
    lines += [f"top-{k}: {result[f'top{k}']:.2f} %" for k in (1, 5) if f"top{k}" in result]
    if per_class := result.get("per_class"):
        weakest = sorted(per_class, key=per_class.get)[:20]
        which = "by class" if len(weakest) == len(per_class) else "the 20 weakest classes"
        lines.append(f"balanced accuracy: {result['balanced']:.2f} %; {which}:")
        counts = dict(zip(result["classes"], map(sum, result["confusion"]), strict=True))
        lines += [f"  {per_class[name]:6.2f} % of {counts[name]:,}  {name}" for name in weakest]
    if "onnx" in result:
        lines.append(f"exported to {result['onnx']}")
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        given = EvaluateFlags.parse(__doc__, argv)
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result alone
            result = evaluate(**given)
            folder = Path(given.get("weights", "")).expanduser()
            ours = (folder / "checkpoint.pt").exists() and os.access(folder, os.W_OK)
            if "confusion" in result and "picture" not in given and ours and visualize.available():
                picture = folder / "confusion.png"
                visualize._draw_confusion(result["confusion"], result["classes"], picture)
                utils.say(f"the confusion matrix is in {picture}")
        utils.say(json.dumps(result) if given.get("json") else "\n".join(_lines(result)))


if __name__ == "__main__":
    main()
