"""The one loop that trains and tests a stand-alone network, for both training scripts."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import backends
import cell_files
import checkpoints
import learner
import model
import parallel
import utils
import visualize
from checkpoints import Blueprint
from flags import RunFlags, flag
from image_data import Data
from spaces import DARTS, NB201, space_of
from utils import UserError


@dataclass
class TrainFlags(RunFlags):
    """The defaults are the papers' CIFAR recipe, or NAS-Bench-201's for one of its cells."""

    SCRIPT: ClassVar[str] = "train_final"
    IMAGENET: ClassVar[bool] = False

    arch: Any = flag("EvNAS_A", "a published name, a cell's text, a file or a search's folder")
    weights: str | None = flag(None, "fine-tune this trained network")
    epochs: int = flag(600, "passes over the training images", low=1)
    init_channels: int = flag(DARTS.final_size[0], "the first cell's width", low=2)
    layers: int = flag(DARTS.final_size[1], "cells, in darts; two of them reduce", low=3)
    num_cells: int = flag(NB201.final_size[1], "cells a stage, in nb201", low=1)
    in_channels: int | None = flag(None, "1 for grey or 3 for colour (default: the images')", low=1)
    batch_size: int = flag(96, "images a training step, over all processes", low=2)
    cutout: bool = flag(True, "blank a random square of each training image")
    auxiliary: bool = flag(True, "train an auxiliary head too, in darts")
    auxiliary_weight: float = flag(0.4, "of that head's loss", low=0)
    drop_path_prob: float = flag(0.2, "what drop-path rises to, in darts", low=0, high=0.99)
    label_smooth: float = flag(0.0, "the share of a target spread over all classes", low=0, high=1)
    lr_scheduler: str = flag("cosine", "how the rate falls to 0", choices=("cosine", "linear"))
    warmup_epochs: int | None = flag(0, "epochs over which the rate rises", low=0)

    OVERRIDES = [  # noqa: RUF012
        (
            {"space": "nb201"},
            {"epochs": 200, "init_channels": NB201.final_size[0], "batch_size": 256}
            | {"learning_rate": 0.1, "nesterov": True, "weight_decay": 5e-4, "grad_clip": 0.0}
            | {"cutout": False, "auxiliary": False, "drop_path_prob": 0.0},
        )
    ]

    def blueprint(self) -> Blueprint:
        depth = getattr(self, space_of(cell_files.load(self.arch)).depth_flag)
        return Blueprint(self.arch, self.init_channels, depth, self.IMAGENET)

    def rate(self, epoch: int) -> float:
        """The learning rate of epoch 0, 1, ..."""
        left = self.epochs - epoch
        if self.lr_scheduler == "cosine":
            share = learner.cosine(1, 0, epoch, self.epochs)
        elif self.epochs <= 5:
            share = left / self.epochs
        else:  # P-DARTS's: a straight line, and a flatter one for the last five epochs
            share = (left - 5 if left > 5 else left / 5) / (self.epochs - 5)
        return self.learning_rate * share * min(1, (epoch + 1) / (self.warmup_epochs or 1))


def _trained(kind: type[TrainFlags], given: dict[str, Any]) -> checkpoints.Classifier:
    sizes = {name: given.get(name) for name in ("init_channels", "layers", "num_cells")}
    trained = checkpoints.load(given["weights"], given.get("arch"), **sizes)
    if trained.blueprint.imagenet != kind.IMAGENET:
        other = "train_imagenet" if trained.blueprint.imagenet else "train_final"
        raise UserError(f"{given['weights']} has another stem: fine-tune it with {other}")
    if given.get("in_channels") not in (None, trained.spec.shape[0]):
        raise UserError(f"{given['weights']} takes --in_channels {trained.spec.shape[0]}")
    return trained


def _settings(kind: type[TrainFlags], given: dict[str, Any]) -> TrainFlags:
    """The cell is stored as its text, so that a run resumes without the file it came from."""
    if "arch" in given:
        given = given | {"arch": str(cell_files.load(given["arch"]))}
    if given.get("resume"):
        return kind.resumed(kind.SCRIPT, given)
    implied = {"arch": str(cell_files.load(kind.arch))}
    if given.get("weights"):
        trained = _trained(kind, given)
        implied = {"arch": trained.blueprint.genotype}
    space = space_of(cell_files.load((implied | given)["arch"]))
    if given.get("weights"):
        found, channels = trained.blueprint, trained.spec.shape[0]
        sizes = {"init_channels": found.init_channels, space.depth_flag: found.depth}
        given = sizes | {"in_channels": channels} | given
    unused = {"num_cells"} if space is DARTS else {"layers", "auxiliary", "drop_path_prob"}
    utils.note_unused(given, unused, space.name)
    return kind.resolve(implied | given, space=space.name)


class Trainer:
    def __init__(self, flags: TrainFlags, data: Data, device: torch.device) -> None:
        self.flags, self.data, self.blueprint = flags, data, flags.blueprint()
        torch.manual_seed(utils.mix_seed(flags.seed))
        self.net = self.blueprint.build(len(data.spec.classes), data.spec.shape[0], flags.auxiliary)
        self.sizes = model.sizes(self.net, data.spec.shape)
        work = backends.Work(device, data.spec.shape)
        self.backend = backends.choose(self.net, work, flags.backend)
        self.learner = learner.Learner(self.net, flags, device, shared=True, backend=self.backend)
        self.learner.steps(len(data.splits["train"]))  # refuses a batch that cannot be shared out
        self.progress = utils.Progress("training", flags.epochs)
        self.history: list[dict[str, Any]] = []

    def _loss(self, drop_path_prob: float | Tensor, images: Tensor, labels: Tensor) -> Tensor:
        self.net.drop_path_prob = drop_path_prob if self.flags.drop_path_prob else 0.0
        heads = zip((1, self.flags.auxiliary_weight), self.backend(images), strict=True)
        losses = [
            weight * F.cross_entropy(logits, labels, label_smoothing=self.flags.label_smooth)
            for weight, logits in heads
            if logits is not None
        ]
        return torch.stack(losses).sum()

    def train_epoch(self, epoch: int) -> Tensor:
        flags, images = self.flags, self.data.splits["train"]
        drop_path_prob = self.backend.scalar(flags.drop_path_prob * epoch / flags.epochs)
        return self.learner.train_epoch(
            images, epoch, flags.rate(epoch), self._loss, self.progress, [drop_path_prob]
        )

    def epoch(self) -> dict[str, Any]:
        """Train for one epoch, and test."""
        number, start = len(self.history), time.perf_counter()
        loss = self.train_epoch(number)
        parallel.copy_from_main(self.net.buffers())  # each process has had its own BN statistics
        line = {"epoch": number + 1, "loss": self.learner.finite(loss)}
        line |= learner.accuracy(self.backend, self.data.splits["test"], self.flags.eval_batch_size)
        line |= {"learning_rate": self.flags.rate(number), "seconds": time.perf_counter() - start}
        self.history.append(line)
        return line

    def state_dict(self) -> dict[str, Any]:
        stored = self.flags.stored()
        return self.learner.state_dict() | {
            "history": self.history,
            "network": asdict(self.blueprint),
            "spec": asdict(self.data.spec),
            "data": {name: stored[name] for name in ("dataset", "data", "max_images")},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.history = state["history"]


def run(kind: type[TrainFlags], given: dict[str, Any], load: Callable[..., Data]) -> dict[str, Any]:
    """A whole training with these settings, on the images of load(flags, device)."""
    flags = _settings(kind, given)
    folder = utils.RunFolder(kind.SCRIPT, flags.save, flags.resume, "train")
    device = utils.choose_device(flags.gpu, flags.device)
    with parallel.process_group(device):
        data = load(flags, device)
        trainer = Trainer(flags, data, device)
        params, madds = (size / 1e6 for size in trainer.sizes.values())
        utils.say(f"network: {params:.2f} M parameters, {madds:.0f} M multiply-adds")
        if kind.IMAGENET and madds > 600:
            utils.say("note: that is over the mobile setting's 600 M multiply-adds")
        with folder.open(flags.stored(), device, data.fingerprint) as checkpoint:
            if checkpoint:
                trainer.load_state_dict(checkpoint)
            elif flags.weights:
                checkpoints.transfer(_trained(kind, vars(flags)), trainer.net, data.spec.classes)
            while len(trainer.history) < flags.epochs:
                line = trainer.epoch()
                folder.save(trainer.state_dict())
                left = utils.duration((flags.epochs - line["epoch"]) * line["seconds"])
                utils.say(
                    f"epoch {line['epoch']}/{flags.epochs}: loss {line['loss']:.3f}, "
                    f"test top-1 {line['top1']:.2f} %; {left} left"
                )
            # The last epoch's: picking the best would let the test images choose the network.
            last = {name: x for name, x in trainer.history[-1].items() if name.startswith("top")}
            result = folder.write("result.json", {"genotype": flags.arch} | last | trainer.sizes)
    utils.say(f"\ntest top-1 after the last epoch: {result['top1']:.2f} %")
    utils.say(
        f"to use it: {utils.command('evaluate', '--weights', folder.path, '--predict', 'IMAGE')}"
    )
    if utils.is_main() and visualize.available():
        visualize.draw_run(folder.path)
    return result | {"folder": str(folder.path)}
