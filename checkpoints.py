"""Trained networks: ours, and the files of DARTS, P-DARTS, EvNAS and NEvoNAS.

classifier = load("runs/my-training")                    # ours record their cell
classifier = load("cifar10_model.pt", arch="DARTS_V2")   # theirs do not
classifier.predict(["cat.jpg"])                          # ['cat']
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import genotypes
import utils
from runtime import extensions, named_sets, resuming, run_files
from runtime.batches import ZOOM, InputSpec, normalise
from runtime.blueprints import Blueprint, read_arch
from runtime.flags import flag
from runtime.presets import Settings
from runtime.spaces import DARTS, space_of
from utils import UserError, say

# What DataParallel and torch.compile add to keys.
_WRAPPERS = r"^(module\.|_orig_mod\.)+|_orig_mod\."
# Some trainers store their best accuracy as a numpy scalar, under numpy 1's name or numpy 2's.
_SCALARS: list[Any] = [
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
    *((np.float64().__reduce__()[0], f"numpy.{x}.multiarray.scalar") for x in ("core", "_core")),
]
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()


@dataclass
class FineTuningFlags:
    weights: str | None = flag(
        None,
        "fine-tune this trained network: a training's folder, or a checkpoint of DARTS, P-DARTS, "
        "EvNAS or NEvoNAS",
        metavar="PATH",
        path=True,
    )


@dataclass
class Classifier:
    """A trained network, with what is known of its input and of the images that it has seen."""

    net: Any  # in eval mode, without the auxiliary head
    spec: InputSpec
    blueprint: Blueprint
    run: run_files.Run
    data: dict[str, Any] | None = None  # the flags of its data set; None for other programs' files
    seen: Any = None  # see loading/seen.py; None where the file does not record it
    drawn: bool = True  # whether its test images were drawn from among the training ones

    def _pixels(self, image: Any, name: str) -> Tensor:
        """Convert an image in any form to the network's shape and scale."""
        extensions.need("loading/", "predicting")
        from loading import image_files, scales

        if isinstance(image, str | Path):
            image = name = str(image)
        elif not isinstance(image, Image.Image):
            array = image_files.as_image(image, name).numpy()
            image = torch.from_numpy(scales.on_scale(array, self.spec.scale))
        x = image_files.prepared(image, self.spec, name)
        if x.is_floating_point():
            scales.check([x], self.spec, name)
        return x

    def _is_one_image(self, images: Any) -> bool:
        """An array with three axes is one image if an end axis can be its channels.

        Otherwise it is a batch of grey images.
        """
        shape, channels = list(getattr(images, "shape", ())), self.spec.shape[0]
        if len(shape) == 3:
            return shape[2] <= 4 or (channels > 1 and channels in (shape[0], shape[2]))
        return len(shape) == 2 or isinstance(images, str | Path | Image.Image)

    @torch.no_grad()
    def probabilities(self, images: Iterable[Any]) -> Tensor:
        """Return (images, classes) for one image or several: paths, PIL images or pixel arrays."""
        device = next(self.net.parameters()).device
        rows = [torch.empty(0, len(self.spec.classes))]
        for n, image in enumerate([images] if self._is_one_image(images) else images):
            x = self._pixels(image, f"image {n}")[None].to(device)
            x = normalise(x, self.spec.moments(device))
            rows.append(self.net(x)[0].softmax(1).cpu())
        return torch.cat(rows)

    def predict(self, images: Iterable[Any]) -> list[str]:
        return [self.spec.classes[n] for n in self.probabilities(images).argmax(1).tolist()]

    def transfer(self, net: nn.Module, classes: list[str]) -> None:
        """Copy these weights into `net`. The classifier is kept if `classes` begin with its own."""
        known, state = self.spec.classes, net.state_dict()
        # Others' files have no class names, so there the same number counts as the same classes.
        kept = classes[: len(known)] == known if self.data else len(known) == len(classes)
        for key, x in self.net.state_dict().items():
            if not key.startswith("classifier."):
                state[key].copy_(x)
            elif kept:
                state[key][: len(x)] = x
        say(f"fine-tuning, with {'the trained' if kept else 'a new'} classifier")

    def onnx_model(self) -> bytes:
        extensions.need("export/", "the export to ONNX")
        from export import onnx_export

        net = self.blueprint.build(len(self.spec.classes), self.spec.shape[0])
        net.load_state_dict(self.net.state_dict())
        return onnx_export.onnx_model(net, self.spec)

    def export_onnx(self, path: str | Path) -> None:
        utils.write_atomically(Path(path), self.onnx_model())


def _read(path: Path) -> tuple[run_files.Run, dict[str, Tensor]]:
    """Open a file or a training's folder, and return it with the weights in it."""
    with torch.serialization.safe_globals(_SCALARS):
        run = resuming.open_run(path)
        if not (path := run.file).is_file():
            raise UserError(f"the weights {path} do not exist")
        content = run.checkpoint
    if isinstance(content, dict) and "algorithm" in content:
        raise UserError(f"{path.parent} holds a search, not a network; pass that folder to --arch")
    weights = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(x, Tensor) for x in weights.values()):
        raise UserError(f"{path} holds no trained network")
    counters = "total_ops", "total_params"  # which thop adds
    kept = (key for key in weights if not str(key).endswith(counters))
    weights = {re.sub(_WRAPPERS, "", str(key)): weights[key] for key in kept}
    if any(re.search(r"_ops\.\d+\._ops", key) for key in weights):
        raise UserError(
            f"{path} holds a search's supernet, not a trained cell; "
            "pass that search's genotype or log to --arch"
        )
    return run, weights


def _infer(
    weights: dict[str, Tensor], cell: genotypes.Cell, path: Path
) -> tuple[Blueprint, InputSpec]:
    """Work out the network of another program's file from the shapes of its weights.

    The images' size and normalisation are those of DARTS's recipes.
    """
    imagenet = "stem0.0.weight" in weights
    stem = "stem0.0.weight" if imagenet else "stem.0.weight"
    for key, dims in (stem, 4), ("classifier.weight", 2):
        if key not in weights or weights[key].dim() != dims:
            raise UserError(f"{path} does not fit the network: it has no usable {key}")
    (width, channels), classes = weights[stem].shape[:2], len(weights["classifier.weight"])
    cells = [match for key in weights if (match := re.match(r"cells\.(\d{1,3})\.(\w+)", key))]
    if space_of(cell) is DARTS:
        imagenet_width = len(weights.get("stem0.3.weight", weights[stem]))
        width = imagenet_width if imagenet else max(1, width // 3)
        depth = 1 + max((int(match[1]) for match in cells), default=0)
    else:
        depth = min((int(match[1]) for match in cells if match[2] == "conv_a"), default=1)
    name = "imagenet" if imagenet else "cifar100" if classes == 100 else "cifar10"
    names = _CIFAR10_CLASSES if (name, classes) == ("cifar10", 10) else range(classes)
    mean, std = named_sets.NORMALISATION["darts", name]
    if channels != 3:
        raise UserError(f"{path} is for {channels} channels, and does not give their normalisation")
    shape, zoom, resize = ((3, 224, 224), ZOOM, "crop") if imagenet else ((3, 32, 32), 1, "stretch")
    spec = InputSpec([*map(str, names)], shape, mean, std, zoom, scale="bytes", resize=resize)
    return Blueprint(str(cell), width, depth, imagenet), spec


def _fill(net: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Load all of the network's weights, or refuse. Old files may lack batch norm's counters."""

    def needed(state: dict[str, Tensor]) -> dict[str, Tensor]:
        optional = r"^auxiliary_head\.|num_batches_tracked$"
        return {key: x for key, x in state.items() if not re.search(optional, key)}

    own, theirs = needed(net.state_dict()), needed(weights)
    for key in (*own, *theirs):
        if key not in theirs or key not in own:
            fault = f"it lacks {key}" if key in own else f"the network has no {key}"
        elif own[key].shape != theirs[key].shape:
            fault = f"{key} is {tuple(theirs[key].shape)} instead of {tuple(own[key].shape)}"
        else:
            continue
        raise UserError(f"{path} does not fit the network: {fault}; is --arch its cell?")
    net.load_state_dict(theirs, strict=False)


def _cell_of_others(file: Path, cell: genotypes.Cell | None) -> genotypes.Cell:
    """Return the cell of another program's file, from --arch or a genotype.pickle beside it.

    Poolings and skip connections have no weights, so only that file can show that --arch is wrong.
    """
    beside = file.with_name("genotype.pickle")
    theirs = read_arch(beside).cell if beside.is_file() else cell
    if theirs is None:
        raise UserError(f"{file} does not record its cell: name it with --arch")
    if cell is not None and cell != theirs:
        raise UserError(f"{beside} has another cell than --arch: leave that out, or move the file")
    return theirs


def load(weights: str | Path, arch: Any = None, **sizes: int | None) -> Classifier:
    """Load a checkpoint or a training's folder onto the CPU.

    `sizes` may give init_channels, layers or num_cells, in place of those that the file implies.
    """
    path = Path(weights).expanduser()
    run, state = _read(path)
    content, cell = run.checkpoint, None if arch is None else read_arch(arch).cell
    if "network" in content and "spec" in content:
        blueprint, spec = Blueprint(**content["network"]), InputSpec(**content["spec"])
        if cell is not None and str(cell) != blueprint.genotype:
            raise UserError(f"{path} has another cell than --arch: {blueprint.genotype}")
    else:
        blueprint, spec = _infer(state, _cell_of_others(run.file, cell), path)
    blueprint = resized(blueprint, sizes)
    net = blueprint.build(len(spec.classes), spec.shape[0])
    _fill(net, state, path)
    seen = {key: x for key, x in content.items() if str(key).startswith("seen") and x is not None}
    data = content.get("data")
    if data and (place := run.config.get("dataset")) and Path(place).exists():
        data = data | {"dataset": place}  # a resume may have named a new one
    recorded = data, seen or None, content.get("drawn", True)
    return Classifier(net.eval(), spec, blueprint, run, *recorded)


def load_supernet(run: str | Path, **settings: Any) -> Any:
    """Load a search's supernet, or a state dict of one, and freeze it.

    Its `score(cell)` is the fitness that a search with --supernet and these settings gives a cell.
    """
    extensions.need("weight_sharing/", "load_supernet")
    from weight_sharing import trained

    return trained.load(run, settings)


def resized(blueprint: Blueprint, flags: dict[str, Any]) -> Blueprint:
    """Return a blueprint with the width and depth of these flags, where they are given."""
    depth = flags.get(space_of(genotypes.parse(blueprint.genotype)).depth_flag)
    width = flags.get("init_channels") or blueprint.init_channels
    return replace(blueprint, init_channels=width, depth=depth or blueprint.depth)


def to_fine_tune(given: Settings, imagenet: bool) -> tuple[Classifier, Settings]:
    """Return the network of a training's --weights, and the settings that follow from it."""
    path = given["weights"]
    sizes = {name: given.get(name) for name in ("init_channels", "layers", "num_cells")}
    trained = load(path, given.get("arch"), **sizes)
    blueprint, (channels, *sides) = trained.blueprint, trained.spec.shape
    if blueprint.imagenet != imagenet:
        other = "train_imagenet" if blueprint.imagenet else "train_final"
        raise UserError(f"{path} is a network of another script: fine-tune it with {other}")
    if given.get("in_channels") not in (None, channels):
        raise UserError(f"{path} takes --in_channels {channels}")
    around = {name: getattr(blueprint, name) for name in ("skeleton", "stem", "head", "views")}
    fixed = ["skeleton", "stem"]
    if "quarters" in (blueprint.head, given.get("head")):  # the other two have the same weights
        fixed.append("head")
    for name in fixed:
        if given.get(name) not in (None, around[name]):
            raise UserError(f"{path} has --{name} {around[name]}")
    implied: Settings = {"arch": blueprint.genotype, "init_channels": blueprint.init_channels}
    implied[space_of(genotypes.parse(blueprint.genotype)).depth_flag] = blueprint.depth
    implied |= around | {"in_channels": channels}
    if trained.data:  # one of ours
        implied |= {"image_size": min(sides), "splits_of": path}
    return trained, implied
