"""A cell's size; a trained network's accuracy, its classes for new images, or its export.

python evaluate.py --arch EvNAS_A --dataset imagenet          sizes; no data is needed
python evaluate.py --weights runs/my-training                 accuracy on its test images
python evaluate.py --weights cifar10_model.pt --arch DARTS_V2 the same for others' files
python evaluate.py --weights runs/my-training --predict cat.jpg
python evaluate.py --weights runs/my-training --onnx net.onnx
"""

import contextlib
import json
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
import utils
from checkpoints import Classifier
from flags import DataFlags, flag
from spaces import space_of
from train_imagenet import ImageNetFlags
from trainer import TrainFlags
from utils import UserError


@dataclass
class EvaluateFlags(DataFlags):
    dataset: Any = flag(None, "as in training, or imagenet (default: the weights', or cifar10)")
    arch: Any = flag(None, "a published name, a cell's text, a file or a search's folder")
    weights: str | None = flag(None, "a training's folder or checkpoint, or a DARTS-family file")
    init_channels: int | None = flag(
        None, "the width (default: the weights' or the recipe's)", low=2
    )
    layers: int | None = flag(None, "cells, in darts (likewise)", low=3)
    num_cells: int | None = flag(None, "cells a stage, in nb201 (likewise)", low=1)
    predict: Any = flag(None, "name the class of these image files, or those in folders", many=True)
    onnx: str | None = flag(None, "export the network to this file")
    workers: int | None = flag(None, "processes that read the images (default: up to 8)", low=0)
    json: bool = flag(False, "print one JSON object")


def _untrained_sizes(flags: EvaluateFlags, imagenet: bool) -> dict[str, int]:
    cell = cell_files.load(flags.arch)
    kind = ImageNetFlags if imagenet else TrainFlags
    recipe = kind.resolve({"arch": str(cell)}, space=space_of(cell).name)
    if known := named_sets.SIZES.get("imagenet" if imagenet else flags.dataset or "cifar10"):
        classes, side = known[0], flags.image_size or known[1]
        shape: tuple[int, ...] = (3, side, side)
    else:
        found = image_data.open_splits(flags, torch.device("cpu"))
        examples = image_data.sample(found.splits["train"])
        classes, shape = len(found.classes), image_data.shape_for(examples, flags.image_size)
    net = checkpoints.resized(recipe.blueprint(), vars(flags)).build(classes, shape[0])
    return model.sizes(net, shape)


def _accuracy(trained: Classifier, flags: EvaluateFlags, device: torch.device) -> dict[str, float]:
    found = image_data.open_splits(flags, device)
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
    utils.say(f"testing on {len(test):,} images of {flags.dataset}, on {device}")
    # Starting processes pays only for large images.
    workers = 0 if flags.workers is None and not trained.blueprint.imagenet else flags.workers
    images = image_stream.Stream(test, spec, device, workers)
    backend = backends.choose(trained.net, backends.Work(device, spec.shape, trains=False))
    return learner.accuracy(backend, images, flags.eval_batch_size)


def _test_data(trained: Classifier, given: dict[str, Any]) -> EvaluateFlags:
    """The flags, completed with the data that the network was trained on."""
    usual = "cifar100" if len(trained.spec.classes) == 100 else "cifar10"
    own = trained.data or {"dataset": "imagenet" if trained.blueprint.imagenet else usual}
    settings = given if given.get("dataset") else own | given
    if settings["dataset"] == "imagenet":
        folder = image_stream.imagenet_folder(Path(settings.get("data", EvaluateFlags.data)))
        settings = settings | {"dataset": folder}
    return EvaluateFlags.resolve(settings)


def evaluate(**settings: Any) -> dict[str, Any]:
    """What --json prints. The settings are the flags' names."""
    flags = EvaluateFlags.resolve(settings)
    device = utils.choose_device(flags.gpu, flags.device)
    if not flags.weights:
        if flags.predict or flags.onnx:
            raise UserError("--predict and --onnx need --weights")
        if not flags.arch:
            raise UserError("name a cell with --arch, or a trained network with --weights")
        return _untrained_sizes(flags, settings.get("dataset") == "imagenet")

    sizes = {name: getattr(flags, name) for name in ("init_channels", "layers", "num_cells")}
    trained = checkpoints.load(flags.weights, flags.arch, **sizes)
    if flags.image_size:
        shape = image_data.shape_for([torch.empty(trained.spec.shape)], flags.image_size)
        trained.spec = replace(trained.spec, shape=shape)
    result: dict[str, Any] = model.sizes(trained.net, trained.spec.shape)
    if flags.onnx:
        if (path := Path(flags.onnx)).suffix.lower() != ".onnx" or not path.parent.is_dir():
            raise UserError(f"--onnx {path} must end in .onnx and be in a folder that exists")
        trained.export_onnx(path)
        result["onnx"] = flags.onnx
    trained.net.to(device)
    if flags.predict:
        files = [
            file
            for path in map(Path, flags.predict)
            for file in (image_files.image_paths(path) if path.is_dir() else [str(path)])
        ]
        if not files:
            raise UserError(f"--predict found no images in {flags.predict[0]}")
        result["predictions"] = dict(zip(files, trained.predict(files), strict=True))
    if flags.dataset is not None or not (flags.predict or flags.onnx):
        result |= _accuracy(trained, _test_data(trained, settings), device)
    return result


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        given = EvaluateFlags.parse(__doc__, argv)
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result alone
            result = evaluate(**given)
        if given.get("json"):
            print(json.dumps(result))
            return
        print(f"{result['params']:,} parameters, {result['madds']:,} multiply-adds")
        for file, name in result.get("predictions", {}).items():
            print(f"{file}: {name}")
        for k in (k for k in (1, 5) if f"top{k}" in result):
            print(f"top-{k}: {result[f'top{k}']:.2f} %")
        if "onnx" in result:
            print(f"exported to {result['onnx']}")


if __name__ == "__main__":
    main()
