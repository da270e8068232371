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
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import checkpoints
import model
import utils
import visualize
from backends import latency
from checkpoints import Classifier
from evaluating import figures, images
from export import int8, onnx_export
from loading import (
    image_stream,
    other_named_sets,
    parent_run,
    reading,
    summary,
    tree,
)
from loading.flags import LoadingFlags
from runtime import devices, evaluation
from runtime.backend import BackendOptions, backend_for
from runtime.blueprints import read_arch
from runtime.flags import NETWORK, OUTPUT, SPEED, flag, like
from runtime.presets import Settings
from runtime.run_flags import LAYERS, NUM_CELLS, WIDTH
from train_final import TrainFlags
from train_imagenet import ImageNetFlags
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
    int8: bool = flag(
        False,
        "quantise the export to 8 bits, and compare its size, latency and accuracy with float32's",
        OUTPUT,
    )
    max_int8_loss: float = flag(
        2.0,
        "write no 8-bit export that has lost more than this many points of accuracy",
        OUTPUT,
        metavar="POINTS",
        low=0,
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
    mistakes: str | None = flag(
        None,
        "list the misclassified test images in this .csv file, and draw them into a .png file of "
        "the same name (default: mistakes.csv in the run's folder)",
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "predict", "onnx", "picture", "mistakes":
            if getattr(self, name) and not self.weights:
                raise UserError(f"--{name} needs --weights")
        if self.picture:
            visualize.check_path(self.picture)
        for name, suffix in ("onnx", ".onnx"), ("mistakes", ".csv"):
            file = getattr(self, name)
            if file and (Path(file).suffix.lower() != suffix or not Path(file).parent.is_dir()):
                raise UserError(
                    f"--{name} {file} must end in {suffix} and be in a folder that exists"
                )

    def unused(self) -> dict[str, str]:
        reasons = {} if self.onnx else {"int8": "there is no --onnx FILE"}
        return reasons if self.int8 else reasons | {"max_int8_loss": "there is no --int8"}

    @property
    def asks_for_a_test(self) -> bool:
        """A test is the default, unless other work is asked for."""
        has_other_work = self.predict or self.onnx or self.latency
        return bool(self.dataset is not None or self.picture or self.mistakes or not has_other_work)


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


def _export(trained: Classifier, flags: EvaluateFlags, given: Settings) -> dict[str, Any]:
    assert flags.onnx
    if not flags.int8:
        trained.export_onnx(flags.onnx)
        return {"onnx": flags.onnx}
    int8.check_installed()
    training, test = images.of_training(trained, given), None
    try:
        test = images.for_testing(trained, given)[0]
    except images.AllSeen:
        say("the network has no test images, so its exports are compared on training images")
    content, comparison = int8.quantised(trained.onnx_model(), trained.spec, training, test)
    if (loss := int8.points_lost(comparison)) > flags.max_int8_loss:
        say("\n".join(int8.as_lines(comparison)))
        raise UserError(
            f"the 8-bit network has lost {loss:.2f} points, so {flags.onnx} was not written: "
            f"leave out --int8, or insist with --max_int8_loss {math.ceil(loss)}"
        )
    utils.write_atomically(Path(flags.onnx), content)
    return {"onnx": flags.onnx, "int8": comparison}


def _test(
    trained: Classifier, flags: EvaluateFlags, given: Settings, folder: Path | None
) -> dict[str, Any]:
    """Test the network. Files that the flags do not name are written into `folder`, if given."""
    test, classes = images.for_testing(trained, given)
    spec, device = trained.spec, next(trained.net.parameters()).device
    # Starting processes pays only for large images.
    workers = 0 if flags.workers is None and not trained.blueprint.imagenet else flags.workers
    stream = image_stream.Stream(test, spec, device, workers)
    backend = backend_for(trained.net, BackendOptions(device, spec.shape, trains=False))
    result = figures.of(evaluation.outcomes(backend, stream, flags.eval_batch_size), classes, test)

    usual_picture = folder / "confusion.png" if folder and visualize.available() else None
    if picture := flags.picture or usual_picture:
        visualize.draw_confusion(result["confusion"], classes, picture)
        say(f"the confusion matrix is in {picture}")
    if table := flags.mistakes or (folder and folder / "mistakes.csv"):
        figures.write_mistakes(result["mistakes"], test, spec, Path(table))
    return result


def evaluate(**settings: Any) -> dict[str, Any]:
    """Return what --json prints. The settings have the flags' names."""
    return _evaluate(settings, None)


def _evaluate(given: Settings, folder: Path | None) -> dict[str, Any]:
    flags = EvaluateFlags.resolve(given)
    flags.refuse_unused(given)
    device = devices.choose_device(flags.gpu, flags.device)
    if not flags.weights:
        if not flags.arch:
            raise UserError("name a cell with --arch, or a trained network with --weights")
        return _sizes(*_untrained(flags, given.get("dataset") == "imagenet"), flags, device)

    sizes = {name: getattr(flags, name) for name in ("init_channels", "layers", "num_cells")}
    trained = checkpoints.load(flags.weights, flags.arch, **sizes)
    if flags.image_size:
        channels, *sides = trained.spec.shape
        trained.spec.shape = (channels, *(round(x * flags.image_size / min(sides)) for x in sides))
    trained.spec.resize = flags.resize or trained.spec.resize
    trained.spec.flatten |= flags.flatten
    result = _sizes(trained.net, trained.spec.shape, flags, device)
    if flags.onnx:
        result |= _export(trained, flags, given)
    if flags.latency and importlib.util.find_spec("onnxruntime") and not onnx_export.obstacle():
        result |= _latency_of_export(trained, flags.onnx)
    trained.net.to(device)
    if flags.predict:
        result |= _predictions(trained, flags.predict)
    if flags.asks_for_a_test:
        say(f"device: {device}")
        result |= _test(trained, flags, given, folder)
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
            accuracy = f"{per_class[name]:6.2f} % ({ends}) of {counts[name]:,}"
            precision = result["precision"].get(name)
            text = "never predicted" if precision is None else f"precision {precision:6.2f} %"
            lines.append(f"  {accuracy}, {text}  {name}")
    if "int8" in result:
        lines += int8.as_lines(result["int8"])
    if "onnx" in result:
        lines.append(f"exported to {result['onnx']}")
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        given = EvaluateFlags.parse(__doc__, argv)
        folder = Path(given.get("weights", "")).expanduser()
        is_a_run = (folder / "checkpoint.pt").exists() and os.access(folder, os.W_OK)
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result alone
            result = _evaluate(given, folder if is_a_run else None)
        say(json.dumps(result) if given.get("json") else "\n".join(_lines(result)))


if __name__ == "__main__":
    main()
