"""Train a cell's network on small images: the papers' 600-epoch CIFAR recipe or, for a
NAS-Bench-201 cell, that benchmark's.

    python train_final.py --arch EvNAS_A
    python train_final.py --arch EvNAS_A --dataset shapes --init_channels 8 --layers 5 --epochs 5
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import model
import utils
from runtime import datasets, run_folder, testing
from runtime.datasets import Data, Use
from runtime.flags import LAYERS, NUM_CELLS, WIDTH, RunFlags, Settings, flag
from runtime.spaces import DARTS, NB201, Blueprint, parse_cell, read_arch, space_of
from runtime.training import Learner, Verdict, Work, backend_for, cosine
from utils import say

FEWEST_STEPS = 300  # of a training from scratch, unless --epochs asks for fewer


@dataclass
class TrainFlags(RunFlags):
    """The defaults are the papers' CIFAR recipe, or NAS-Bench-201's for one of its cells."""

    SCRIPT: ClassVar[str] = "train_final"
    IMAGENET: ClassVar[bool] = False

    arch: Any = flag("EvNAS_A", "a published name, a cell's text, a file or a search's folder")
    weights: str | None = flag(None, "fine-tune this trained network", path=True)
    epochs: int = flag(600, "passes over the training images", low=1)
    init_channels: int = flag(DARTS.final_size[0], "the first cell's width", **WIDTH)
    layers: int = flag(DARTS.final_size[1], "cells, in darts; two of them reduce", **LAYERS)
    num_cells: int = flag(NB201.final_size[1], "cells a stage, in nb201", **NUM_CELLS)
    in_channels: int | None = flag(None, "1 for grey or 3 for colour (default: the images')", low=1)
    batch_size: int = flag(96, "images a training step, over all processes", low=2)
    cutout: bool = flag(True, "blank a random square of each training image")
    auxiliary: bool = flag(True, "train an auxiliary head too, in darts")
    auxiliary_weight: float = flag(0.4, "of that head's loss", low=0)
    drop_path_prob: float = flag(0.2, "what drop-path rises to, in darts", low=0, high=0.99)
    label_smooth: float = flag(0.0, "the share of a target spread over all classes", low=0, high=1)
    lr_scheduler: str = flag("cosine", "how the rate falls to 0", choices=("cosine", "linear"))
    warmup_epochs: int | None = flag(0, "epochs over which the rate rises", low=0)
    balance_classes: bool = flag(False, "draw as many images of each class in every epoch")
    keep: str = flag("last", "best keeps the epoch that validates best", choices=("last", "best"))
    skeleton: str = flag("papers", "what holds nb201's cells; also plain, pool3 or pool4")
    head: str = flag("max", "how the other skeletons end", choices=("max", "mean", "quarters"))
    stem: str = flag("plain", "how they begin", choices=("plain", "white", "standard"))
    views: bool = flag(False, "they also test on the mirror image, if they train on left-right")

    OVERRIDES = [  # noqa: RUF012
        (
            {"space": "nb201"},
            {"epochs": 200, "init_channels": NB201.final_size[0], "batch_size": 256}
            | {"learning_rate": 0.1, "nesterov": True, "weight_decay": 5e-4, "grad_clip": 0.0}
            | {"cutout": False, "auxiliary": False, "drop_path_prob": 0.0},
        )
    ]

    def blueprint(self) -> Blueprint:
        depth = getattr(self, space_of(parse_cell(self.arch, "--arch")).depth_flag)
        around = self.skeleton, self.head, self.stem, self.views
        return Blueprint(self.arch, self.init_channels, depth, self.IMAGENET, *around)

    def load_data(self, device: torch.device, use: Use) -> Data:
        return datasets.load(self, device, use)

    def rate(self, epoch: int) -> float:
        """The learning rate of epoch 0, 1, ..."""
        left = self.epochs - epoch
        if self.lr_scheduler == "cosine":
            share = cosine(1, 0, epoch, self.epochs)
        elif self.epochs <= 5:
            share = left / self.epochs
        else:  # P-DARTS's: a straight line, and a flatter one for the last five epochs
            share = (left - 5 if left > 5 else left / 5) / (self.epochs - 5)
        return self.learning_rate * share * min(1, (epoch + 1) / (self.warmup_epochs or 1))


class Trainer:
    def __init__(
        self, flags: TrainFlags, data: Data, device: torch.device, verdict: Verdict | None = None
    ) -> None:
        self.flags, self.data, shape = flags, data, data.spec.shape
        flags.views = flags.views and "left-right" in flags.mirrors(shape, data.spec.mirrors)
        torch.manual_seed(utils.mix_seed(flags.seed))
        self.net = flags.blueprint().build(len(data.spec.classes), shape[0], flags.auxiliary)
        if flags.skeleton != "papers":
            self.net.adapt(data.splits["train"])
        self.sizes = model.sizes(self.net, shape)
        dtype = utils.choose_dtype(flags.precision, device)
        work = Work(device, shape, dtype, verdict=verdict or Verdict())
        self.backend = backend_for(self.net, work, flags.backend)
        rehearsal = partial(testing.try_one_batch, self.backend, data, flags.eval_batch_size)
        self.learner = Learner(self.backend, self.loss, flags, rehearsal, shared=True)
        self.progress = utils.Progress("training", flags.epochs)
        self.history: list[dict[str, Any]] = []
        self.images_an_epoch = len(data.splits["train"])
        self.present = None  # the classes that have images, since a fine-tuning may lack some
        if flags.weights:
            self.present = torch.tensor(np.unique(data.catalog.splits["train"].labels)).to(device)
        self.best: dict[str, Tensor] | None = None  # the weights that --keep best keeps

    def loss(self, drop_path_prob: float | Tensor, images: Tensor, labels: Tensor) -> Tensor:
        self.net.drop_path_prob = drop_path_prob if self.flags.drop_path_prob else 0.0
        logits, aux_logits = self.backend(images)  # which runs self.net
        loss = self.cross_entropy(logits, labels)
        if aux_logits is None:
            return loss
        return loss + self.flags.auxiliary_weight * self.cross_entropy(aux_logits, labels)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.present is not None:  # or the network would unlearn the others
            logits, labels = logits[:, self.present], torch.searchsorted(self.present, labels)
        return F.cross_entropy(logits, labels, label_smoothing=self.flags.label_smooth)

    def train_epoch(self, epoch: int) -> Tensor:
        """Returns the mean loss. Nothing here waits for the device."""
        flags, images, drawn = self.flags, self.data.splits["train"], None
        if flags.balance_classes or self.images_an_epoch != len(images):
            rng = np.random.default_rng([flags.seed, epoch, 1])
            drawn = images.draw(self.images_an_epoch, flags.balance_classes, rng)
        drop_path_prob = self.backend.scalar(flags.drop_path_prob * epoch / flags.epochs)
        rate, total = self.backend.scalar(flags.rate(epoch)), torch.zeros((), device=images.device)
        for batch in self.learner.batches(images, epoch, self.progress, drawn):
            total += self.learner.fast_step(rate, drop_path_prob, *batch)
        return utils.total(total) / self.images_an_epoch

    def epoch(self) -> dict[str, Any]:
        """Train for one epoch, validate if there are images for that, and test."""
        number, start = len(self.history), time.perf_counter()
        loss = self.train_epoch(number)
        utils.copy_from_main(self.net.buffers())  # each process has had its own BN statistics
        line = {"epoch": number + 1, "loss": self.learner.finite(loss)}
        splits, classes = self.data.splits, len(self.data.spec.classes)
        if "val" in splits:
            val = testing.outcomes(self.backend, splits["val"], self.flags.eval_batch_size)
            line |= {"val_top1": val.top(classes)["top1"], "val_balanced": val.balanced()}
        test = testing.outcomes(self.backend, splits["test"], self.flags.eval_batch_size)
        line |= test.top(classes, self.data.catalog.splits["test"].groups)
        line |= {"learning_rate": self.flags.rate(number), "seconds": time.perf_counter() - start}
        self.history.append(line)
        if self.flags.keep == "best" and self.kept() is line:
            self.best = {key: x.to("cpu", copy=True) for key, x in self.net.state_dict().items()}
        return line

    def kept(self) -> dict[str, Any]:
        """The epoch whose network is the result. Test images have no say in that."""
        if self.flags.keep == "last":
            return self.history[-1]
        measure = "val_balanced" if self.flags.balance_classes else "val_top1"
        return max(reversed(self.history), key=lambda line: line[measure])

    def result(self) -> dict[str, Any]:
        figures = {name: x for name, x in self.kept().items() if name.startswith(("top", "val_"))}
        if self.flags.keep == "best":
            figures["epoch"] = self.kept()["epoch"]
        return {"genotype": self.flags.arch} | figures | self.sizes

    def state_dict(self) -> dict[str, Any]:
        stored, state = self.flags.stored(), self.learner.state_dict()
        if self.best:
            state |= {"state_dict": self.best, "last": state["state_dict"]}
        return state | {
            "history": self.history,
            "network": asdict(self.flags.blueprint()),
            "spec": asdict(self.data.spec),
            "data": {name: stored[name] for name in ("dataset", "data", "max_images", "groups")},
            "drawn": "test" in self.data.catalog.drawn,
            **self.data.seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "last" in state:
            self.best, state = state["state_dict"], state | {"state_dict": state["last"]}
        self.learner.load_state_dict(state)
        self.history = state["history"]
        if state["seen"] is not None:  # which has those of the weights that it started from too
            self.data.seen = {name: x for name, x in state.items() if name.startswith("seen")}


def run(kind: type[TrainFlags], given: Settings) -> dict[str, Any]:
    """A whole training, for this script and train_imagenet.py."""
    flags, trained = _flags(kind, given)
    folder = run_folder.RunFolder(kind.SCRIPT, flags, "train")
    device = utils.choose_device(flags.gpu, flags.device)
    with utils.running(device):
        use = Use(space_of(parse_cell(flags.arch, "--arch")).name, folder.stored_splits())
        use.needs_val, use.channels = flags.keep == "best", flags.in_channels
        use.weights = trained
        data = flags.load_data(device, use)
        if "epochs" not in given and not (flags.resume or flags.weights):
            steps = math.ceil(len(data.splits["train"]) / flags.batch_size)
            flags.epochs = max(flags.epochs, math.ceil(FEWEST_STEPS / steps))
        trainer = Trainer(flags, data, device)
        _describe(trainer)
        if trained:
            trained.transfer(trainer.net, data.spec.classes)
        with folder.open(device, data, trainer):
            while len(trainer.history) < flags.epochs:
                line = trainer.epoch()
                folder.record(fast_paths=trainer.backend.in_use())
                folder.save(trainer.state_dict())
                _report(line, flags.epochs)
            result = run_folder.write_json(folder.path / "result.json", trainer.result())
    kept = f"epoch {result['epoch']}, which validated best" if trainer.best else "the last epoch"
    say(f"\ntest top-1 after {kept}: {utils.accuracy(result, 'top1')}")
    say(f"to use it: {utils.command('evaluate', '--weights', folder.path, '--predict', 'IMAGE')}")
    folder.draw()
    return result | {"folder": str(folder.path)}


def _flags(kind: type[TrainFlags], given: Settings) -> tuple[TrainFlags, Any]:
    """And the network to fine-tune, if any. The cell is stored as its text, without its file."""
    arch, trained = read_arch(given.get("arch", kind.arch)), None
    if "arch" in given:
        given = given | {"arch": str(arch.cell)}
    flags = run_folder.resumed_flags(kind, kind.SCRIPT, given)
    implied: Settings = {"arch": str(arch.cell), "splits_of": arch.run}
    implied |= {} if kind.IMAGENET else arch.training
    begun = flags and Path(flags.resume or "", "checkpoint.pt").exists()
    if (settings := vars(flags) if flags else given).get("weights") and not begun:
        utils.need("checkpoints.py", "--weights")
        import checkpoints

        trained, its_settings = checkpoints.to_fine_tune(settings, kind.IMAGENET)
        implied |= its_settings
    if (implied["splits_of"] or arch.training) and not flags and utils.has("loading/"):
        from loading import inheritance

        implied = inheritance.completed(implied, kind.SCRIPT, given)
    space = space_of(parse_cell((implied | given)["arch"], "--arch")).name
    flags = flags or kind.resolve(implied | given | {"resume": None}, space=space)
    with torch.device("meta"):  # which refuses an unfit skeleton before any image is read
        flags.blueprint().build(2, 3)
    return flags, trained


def _describe(trainer: Trainer) -> None:
    params, madds = map(utils.millions, trainer.sizes.values())
    say(f"network: {params} parameters, {madds} multiply-adds")
    if trainer.flags.IMAGENET and trainer.sizes["madds"] > 600e6:
        say("note: that is over the mobile setting's 600 M multiply-adds")


def _report(line: dict[str, Any], epochs: int) -> None:
    val = f"val top-1 {line['val_top1']:.2f} %, " if "val_top1" in line else ""
    left = utils.duration((epochs - line["epoch"]) * line["seconds"])
    say(
        f"epoch {line['epoch']}/{epochs}: loss {line['loss']:.3f}, {val}"
        f"test top-1 {line['top1']:.2f} %; {left} left"
    )


def train(**settings: Any) -> dict[str, Any]:
    """Train a network; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label).
    """
    return run(TrainFlags, settings)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        train(**TrainFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
