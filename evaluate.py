"""Test a trained network, classify new images with it or export it; or count a cell's size.

python evaluate.py --weights runs/my-training                     accuracy on its test images
python evaluate.py --weights cifar10_model.pt --arch DARTS_V2     the same, for DARTS's checkpoint
python evaluate.py --weights runs/my-training --predict cat.jpg   the class of a new image
python evaluate.py --weights runs/my-training --onnx net.onnx     export
python evaluate.py --arch EvNAS_A --dataset imagenet              size; this needs no data
"""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import model
import utils
import visualize
from backends import latency
from checkpoints import Classifier
from export import onnx_export
from loading import (
    catalogs,
    image_files,
    image_stream,
    naming,
    other_named_sets,
    parent_run,
    reading,
    scales,
    seen,
    splitting,
    stored,
    summary,
    tree,
)
from loading.flags import LoadingFlags
from loading.parent_run import ParentRun
from runtime import datasets, devices, evaluation, intervals
from runtime.backend import BackendOptions, backend_for
from runtime.blueprints import read_arch
from runtime.datasets import Catalog, DataRequest, ImageList
from runtime.flags import NETWORK, OUTPUT, SPEED, flag, like
from runtime.presets import Settings
from runtime.run_flags import IN_MEMORY, LAYERS, NUM_CELLS, WIDTH
from train_final import TrainFlags
from train_imagenet import ImageNetFlags, imagenet_folder
from utils import UserError, say

_DEFAULT_SIZE = "(default: as in --weights, or as in training)"


@dataclass
class EvaluateFlags(LoadingFlags):
    dataset: Any = like(
        LoadingFlags,
        "dataset",
        None,
        "the images to test on: a folder, an .npz file, imagenet, or a named set such as cifar10 "
        "(default: the data set that the network was trained on, or cifar10)",
    )
    weights: str | None = flag(
        None,
        "the trained network: a training's folder, or a checkpoint of DARTS, P-DARTS, EvNAS or "
        "NEvoNAS",
        metavar="PATH",
        path=True,
    )
    arch: Any = flag(
        None,
        "a cell whose size is to be counted, or the cell of another program's --weights: a "
        "published cell's name, a cell as text, a file that holds one, or a run's folder",
    )
    predict: Any = flag(
        None,
        "print the predicted class of these image files, or of all images in these folders",
        metavar="PATH",
        many=True,
    )
    image_size: int | None = like(
        LoadingFlags,
        "image_size",
        None,
        "resize the images so that their shorter side has this many pixels (default: as in "
        "training)",
    )
    init_channels: int | None = flag(
        None, f"the number of channels of the first cell {_DEFAULT_SIZE}", NETWORK, **WIDTH
    )
    layers: int | None = flag(
        None, f"the number of cells in a DARTS network {_DEFAULT_SIZE}", NETWORK, **LAYERS
    )
    num_cells: int | None = flag(
        None,
        f"the number of cells in each stage of a NAS-Bench-201 network {_DEFAULT_SIZE}",
        NETWORK,
        **NUM_CELLS,
    )
    json: bool = flag(False, "print the results as one JSON object", OUTPUT)
    onnx: str | None = flag(
        None, "export the network to this ONNX file", OUTPUT, metavar="FILE", path=True
    )
    latency: bool = flag(
        False,
        "measure the time for one image on this device, and in ONNX Runtime if that is installed",
        OUTPUT,
    )
    picture: str | None = flag(
        None,
        "draw the confusion matrix into this file (default: confusion.png in the run's folder)",
        OUTPUT,
        metavar="FILE",
        path=True,
    )
    workers: int | None = flag(
        None,
        "the number of processes that read images (default: up to 8 for ImageNet, else none)",
        SPEED,
        low=0,
    )


def _sizes(net: Any, shape: tuple[int, ...], flags: EvaluateFlags, device: torch.device) -> Any:
    sizes: dict[str, Any] = model.sizes(net, shape)
    if flags.latency:
        sizes["latency"] = latency.milliseconds(net, shape, device)
    return sizes


def _latency_of_export(trained: Classifier, file: str | None) -> dict[str, float]:
    try:
        content = Path(file).read_bytes() if file else trained.onnx_model()
    except torch.onnx.OnnxExporterError as error:  # which a user's own operation may cause
        say(f"the network does not export, so only torch is timed: {utils.first_line(error)}")
        return {}
    return {"onnx_latency": latency.milliseconds_in_onnx(content, trained.spec.shape)}


def _untrained(flags: EvaluateFlags, imagenet: bool) -> tuple[Any, tuple[int, ...]]:
    """Return the network that training would build for --arch, and the shape of its images."""
    cell, training, run = read_arch(flags.arch)
    kind = ImageNetFlags if imagenet else TrainFlags
    chosen = {} if imagenet else training | parent_run.network_and_recipe(run, TrainFlags)
    recipe = kind.resolve(chosen | {"arch": str(cell)})
    if imagenet:
        classes, side = other_named_sets.SIZES["imagenet"]
        shape: tuple[int, ...] = (3, flags.image_size or side, flags.image_size or side)
    else:
        named = replace(flags, dataset=flags.dataset or "cifar10")
        classes, shape = reading.dimensions(named, flags.image_size or chosen.get("image_size"))
    return checkpoints.resized(recipe.blueprint(), vars(flags)).build(classes, shape[0]), shape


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
    catalog = own or catalogs.read(flags, True, trained.spec.scale, trained)
    if trained.data and trained.seen is None and not (own and trained.run.config):
        say("warning: these weights do not record which images they were trained on")
    if not len(seen.unseen(catalog.splits["test"], trained.seen)):
        raise UserError(f"the network was trained on all of the images in {flags.dataset}")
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
        images = catalogs.read(flags, to_test=True, network=trained).splits[
            "test"
        ]  # by which a Dataset is known
        is_own = is_own or len(seen.unseen(images, trained.seen)) < len(images)
    if not is_own:
        return None
    if parent.splits and flags.max_images in (None, own["max_images"]):
        # Today's readers may list the data otherwise, or refuse it. A drawn split is kept anyway.
        with contextlib.suppress(UserError):
            if "test" in parent.splits.drawn or not stored.as_listed_today(flags):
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


def _accuracy(trained: Classifier, given: Settings, workers: Any, device: torch.device) -> Any:
    flags = _data_flags(trained, given)
    catalog = _held_out(trained, flags)
    test, spec, classes = catalog.splits["test"], trained.spec, catalog.classes
    if (outputs := _outputs_for(classes, trained, flags.dataset)) is not None:
        test.labels, classes = outputs[test.labels], spec.classes
    say(f"testing on {len(test):,} images of {flags.dataset}, on {device}")
    summary.of(catalog)
    if not catalog.spec:  # a run's own split was checked when it began
        sample = [image_files.read_prepared(test, n, spec) for n in reading.spread_over(test)]
        scales.check(sample, spec, "the test images")
    # Starting processes pays only for large images.
    workers = 0 if workers is None and not trained.blueprint.imagenet else workers
    images = image_stream.Stream(test, spec, device, workers)
    backend = backend_for(trained.net, BackendOptions(device, spec.shape, trains=False))
    return _figures(evaluation.outcomes(backend, images, flags.eval_batch_size), classes, test)


def _figures(outcomes: evaluation.Outcomes, classes: list[str], test: ImageList) -> dict[str, Any]:
    groups = test.units()
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (outcomes.labels, outcomes.predicted), 1)
    per_class = {classes[n]: value for n, value in outcomes.per_class().items()}
    hits, class_weights = (
        outcomes.labels == outcomes.predicted,
        1 / confusion.sum(1)[outcomes.labels],
    )
    figures = outcomes.top(len(classes), test)
    figures |= {"balanced": outcomes.balanced(), "per_class": per_class}
    figures["balanced_interval"] = intervals.wilson(hits, groups, class_weights)
    figures["per_class_interval"] = by_class = {}
    for n in np.unique(outcomes.labels):
        of_class = outcomes.labels == n
        by_class[classes[n]] = intervals.wilson(
            hits[of_class], groups[of_class], class_weights[of_class]
        )
    return figures | {"classes": classes, "confusion": confusion.tolist()}


def _predictions(trained: Classifier, wanted: Any) -> dict[str, Any]:
    files = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if (path := Path(name).expanduser()).is_dir():
            folder = tree.Folder(path)
            files += folder.images
            summary.left_out(folder.left_out(folder.images))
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
        say(f"left out: {fault}")
    return {"predictions": names, "confidences": confidences, "unreadable": list(unreadable)}


def evaluate(**settings: Any) -> dict[str, Any]:
    """Return what --json prints. The settings have the flags' names."""
    flags = EvaluateFlags.resolve(settings)
    device = devices.choose_device(flags.gpu, flags.device)
    if not flags.weights:
        if flags.predict or flags.onnx or flags.picture:
            raise UserError("--predict, --onnx and --picture need --weights")
        if not flags.arch:
            raise UserError("name a cell with --arch, or a trained network with --weights")
        return _sizes(*_untrained(flags, settings.get("dataset") == "imagenet"), flags, device)

    sizes = {name: getattr(flags, name) for name in ("init_channels", "layers", "num_cells")}
    trained = checkpoints.load(flags.weights, flags.arch, **sizes)
    if flags.image_size:
        channels, *sides = trained.spec.shape
        trained.spec.shape = (channels, *(round(x * flags.image_size / min(sides)) for x in sides))
    trained.spec.resize = flags.resize or trained.spec.resize
    trained.spec.flatten |= flags.flatten
    if flags.picture:
        visualize.check_path(flags.picture)
    result = _sizes(trained.net, trained.spec.shape, flags, device)
    if flags.onnx:
        if (path := Path(flags.onnx)).suffix.lower() != ".onnx" or not path.parent.is_dir():
            raise UserError(f"--onnx {path} must end in .onnx and be in a folder that exists")
        trained.export_onnx(path)
        result["onnx"] = flags.onnx
    if flags.latency and importlib.util.find_spec("onnxruntime") and not onnx_export.obstacle():
        result |= _latency_of_export(trained, flags.onnx)
    trained.net.to(device)
    if flags.predict:
        result |= _predictions(trained, flags.predict)
    other_work = flags.predict or flags.onnx or flags.latency
    if flags.dataset is not None or flags.picture or not other_work:
        result |= _accuracy(trained, settings, flags.workers, device)
    if flags.picture:
        visualize.draw_confusion(result["confusion"], result["classes"], flags.picture)
    return result


def _lines(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['params']:,} parameters, {result['madds']:,} multiply-adds"]
    if "latency" in result:
        lines.append(f"latency: {result['latency']:.3g} ms per image")
    if "onnx_latency" in result:
        lines.append(f"latency of the export: {result['onnx_latency']:.3g} ms, in ONNX Runtime")
    for file, name in result.get("predictions", {}).items():
        lines.append(f"{file}: {name} ({100 * result['confidences'][file]:.0f} %)")
    for k in 1, 5:
        if f"top{k}" in result:
            lines.append(f"top-{k}: {utils.accuracy(result, f'top{k}')}")
    if per_class := result.get("per_class"):
        weakest = sorted(per_class, key=per_class.get)[:20]
        which = "by class" if len(weakest) == len(per_class) else "the 20 weakest classes"
        lines.append(f"balanced accuracy: {utils.accuracy(result, 'balanced')}; {which}:")
        counts = dict(zip(result["classes"], map(sum, result["confusion"]), strict=True))
        for name in weakest:
            ends = "{:5.1f} to {:5.1f}".format(*result["per_class_interval"][name])
            lines.append(f"  {per_class[name]:6.2f} % ({ends}) of {counts[name]:,}  {name}")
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
                visualize.draw_confusion(result["confusion"], result["classes"], picture)
                say(f"the confusion matrix is in {picture}")
        say(json.dumps(result) if given.get("json") else "\n".join(_lines(result)))


if __name__ == "__main__":
    main()
