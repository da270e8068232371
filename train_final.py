"""Train a cell's network from scratch on small images, and test it.

python train_final.py --arch EvNAS_A            the papers' 600 epochs on CIFAR-10
python train_final.py --arch runs/my-search     the result of a search
python train_final.py --arch EvNAS_A --dataset shapes --init_channels 8 --layers 5 --epochs 5
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import model
import utils
from runtime import datasets, devices, evaluation, extensions, presets, resuming
from runtime.backend import BackendOptions, CheckResults, backend_for
from runtime.blueprints import Blueprint, parse_cell, read_arch
from runtime.datasets import Data, DataRequest
from runtime.flags import IMAGES, NETWORK, TRAINING, flag, like
from runtime.presets import Settings
from runtime.run_flags import LAYERS, NUM_CELLS, WIDTH, RunFlags
from runtime.run_folder import Log, RunFolder
from runtime.spaces import DARTS, NB201, Space, space_of
from runtime.training import Learner, cosine
from utils import say

FEWEST_STEPS = 300  # a training from scratch has at least so many steps, unless --epochs is given


class Trainer:
    def __init__(
        self,
        flags: "TrainFlags",
        data: Data,
        device: torch.device,
        checks: CheckResults | None = None,
        distributed: bool = True,
    ) -> None:
        """If `distributed`, torchrun's processes train this network together."""
        self.flags, self.data, shape = flags, data, data.spec.shape
        torch.manual_seed(utils.mix_seed(flags.seed))
        self.net = flags.build_network(data)
        self.net.drop_path_prob = 0.0
        self.sizes = model.sizes(self.net, shape)

        # `backend(images)` computes `net(images)`, faster where it can.
        dtype = devices.choose_dtype(flags.precision, device)
        options = BackendOptions(device, shape, dtype, checks=checks or CheckResults())
        self.backend = backend_for(self.net, options, flags.backend)
        memory_probe = partial(evaluation.try_one_batch, self.backend, data, flags.eval_batch_size)
        self.learner = Learner(self.backend, self.loss, flags, memory_probe, distributed)

        self.progress = utils.Progress("training", flags.epochs)
        self.history: list[dict[str, Any]] = []
        self.images_per_epoch = len(data.splits["train"])
        classes = data.classes_to_train()
        self.classes_to_train = None if classes is None else classes.to(device)
        self.best_state: dict[str, Tensor] | None = None  # the network that --keep best keeps

    def loss(self, drop_path_prob: float | Tensor, images: Tensor, labels: Tensor) -> Tensor:
        self.net.drop_path_prob = drop_path_prob if self.flags.drop_path_prob else 0.0
        logits, aux_logits = self.backend(images)
        loss = self.cross_entropy(logits, labels)
        if aux_logits is None:
            return loss
        return loss + self.flags.auxiliary_weight * self.cross_entropy(aux_logits, labels)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        # Classes without training images stay out of the loss, or the network would unlearn them.
        if (classes := self.classes_to_train) is not None:
            logits, labels = logits[:, classes], torch.searchsorted(classes, labels)
        return F.cross_entropy(logits, labels, label_smoothing=self.flags.label_smooth)

    def train_epoch(self, epoch: int) -> Tensor:
        """Return the mean loss as a tensor, so that the CPU never waits for the GPU here."""
        flags, images = self.flags, self.data.splits["train"]
        rate = self.backend.scalar(flags.rate(epoch))
        drop_path_prob = self.backend.scalar(flags.drop_path_prob * epoch / flags.epochs)
        total = torch.zeros((), device=images.device)
        for batch in self.learner.batches(images, epoch, self.progress, self._draw_images(epoch)):
            total += self.learner.fast_step(rate, drop_path_prob, batch)  # a step of SGD
        if self.learner.processes > 1:
            devices.total(total)
        return total / self.images_per_epoch

    def _draw_images(self, epoch: int) -> Tensor | None:
        """Return the indices of an epoch's images, or None if it sees each image once."""
        flags, images = self.flags, self.data.splits["train"]
        if not flags.balance_classes and self.images_per_epoch == len(images):
            return None
        rng = np.random.default_rng([flags.seed, epoch, 1])
        return images.draw(self.images_per_epoch, flags.balance_classes, rng)

    def epoch(self) -> dict[str, Any]:
        """Train for one epoch, and then validate and test, if there are images for that."""
        number, start = len(self.history), time.perf_counter()
        loss = self.train_epoch(number)
        devices.copy_from_main(self.net.buffers())  # each process has its own batch norm statistics
        line = {"epoch": number + 1, "loss": self.learner.finite(loss)}
        splits, classes = self.data.splits, len(self.data.spec.classes)
        if "val" in splits:
            val = evaluation.outcomes(self.backend, splits["val"], self.flags.eval_batch_size)
            line |= {"val_top1": val.top(classes)["top1"], "val_balanced": val.balanced()}
        if "test" in splits:
            test = evaluation.outcomes(self.backend, splits["test"], self.flags.eval_batch_size)
            line |= test.top(classes, self.data.catalog.splits["test"])
        line |= {"learning_rate": self.flags.rate(number), "seconds": time.perf_counter() - start}
        self.history.append(line)
        if self.flags.keep == "best" and self.kept_epoch() is line:
            self.best_state = {k: x.to("cpu", copy=True) for k, x in self.net.state_dict().items()}
        return line

    def kept_epoch(self) -> dict[str, Any]:
        """Return the line of the epoch that is the result. Test images play no part in choosing."""
        if self.flags.keep == "last":
            return self.history[-1]
        measure = "val_balanced" if self.flags.balance_classes else "val_top1"
        return max(reversed(self.history), key=lambda line: line[measure])

    def result(self) -> dict[str, Any]:
        line = self.kept_epoch()
        figures = {name: x for name, x in line.items() if name.startswith(("top", "val_"))}
        if self.flags.keep == "best":
            figures["epoch"] = line["epoch"]
        return {"genotype": self.flags.arch} | figures | self.sizes

    def state_dict(self) -> dict[str, Any]:
        state = self.learner.state_dict()
        if self.best_state:  # "state_dict" always has the result, and "last" what resuming needs
            state |= {"state_dict": self.best_state, "last": state["state_dict"]}
        return state | {
            "history": self.history,
            "network": asdict(self.flags.blueprint()),
            "spec": asdict(self.data.spec),
            "data": self.flags.data_source(),
            "drawn": "test" in self.data.catalog.drawn,
            **self.data.seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "last" in state:
            self.best_state, state = state["state_dict"], state | {"state_dict": state["last"]}
        self.learner.load_state_dict(state)
        self.history = state["history"]
        if state["seen"] is not None:  # it includes the images of any earlier training
            self.data.seen = {name: x for name, x in state.items() if name.startswith("seen")}


@dataclass
class TrainFlags(RunFlags):
    """The defaults are the papers' recipe for CIFAR. runtime/presets.py has NAS-Bench-201's."""

    SCRIPT = "train_final"
    PRESETS = presets.TRAINING
    IMAGENET: ClassVar[bool] = False

    arch: Any = flag(
        "EvNAS_A",
        "the cell to train: a published cell's name, a cell as text, a file that holds one, or "
        "the folder of a search or a training",
    )

    init_channels: int = flag(
        DARTS.final_size[0],
        "the number of channels of the first cell",
        NETWORK,
        describes="network",
        **WIDTH,
    )
    layers: int = flag(
        DARTS.final_size[1],
        "the number of cells in a DARTS network",
        NETWORK,
        describes="network",
        **LAYERS,
    )
    num_cells: int = flag(
        NB201.final_size[1],
        "the number of cells in each stage of a NAS-Bench-201 network",
        NETWORK,
        describes="network",
        **NUM_CELLS,
    )
    auxiliary: bool = flag(
        True, "train a DARTS network with an auxiliary classifier", NETWORK, describes="recipe"
    )

    epochs: int = flag(
        600,
        "the number of passes over the training images",
        TRAINING,
        low=1,
        describes="recipe",
        on_resume="amend",
    )
    batch_size: int = like(RunFlags, "batch_size", 96)
    lr_scheduler: str = flag(
        "cosine",
        "the schedule by which the learning rate falls to 0",
        TRAINING,
        choices=("cosine", "linear"),
        describes="recipe",
    )
    warmup_epochs: int | None = flag(
        0,
        "the number of epochs over which the learning rate rises",
        TRAINING,
        low=0,
        describes="recipe",
    )
    auxiliary_weight: float = flag(
        0.4, "the weight of the auxiliary classifier's loss", TRAINING, low=0, describes="recipe"
    )
    drop_path_prob: float = flag(
        0.2,
        "the drop-path probability of a DARTS network, which rises from 0 to this value",
        TRAINING,
        low=0,
        high=0.99,
        describes="recipe",
    )
    label_smooth: float = flag(
        0.0, "the amount of label smoothing", TRAINING, low=0, high=1, describes="recipe"
    )
    keep: str = flag(
        "last",
        "the epoch whose network is the result: the last, or the best on the validation images",
        TRAINING,
        choices=("last", "best"),
    )
    balance_classes: bool = flag(
        False, "draw equally many images of each class in every epoch", IMAGES, describes="recipe"
    )

    def unused(self) -> dict[str, str]:
        reasons, space = super().unused(), self.space
        for name in {"layers", "num_cells"} - {space.depth_flag}:
            reasons[name] = f"the depth of this cell's network is --{space.depth_flag}"
        if not (self.auxiliary and space is DARTS):
            reasons["auxiliary_weight"] = "this network has no auxiliary classifier"
        for name in "auxiliary", "drop_path_prob":
            if getattr(self, name) and space is not DARTS:
                reasons[name] = "only a DARTS cell's network has that"
        return reasons

    @property
    def space(self) -> Space:
        return space_of(parse_cell(self.arch, "--arch"))

    def blueprint(self) -> Blueprint:
        depth = getattr(self, self.space.depth_flag)
        return Blueprint(self.arch, self.init_channels, depth, self.IMAGENET)

    def build_network(self, data: Data) -> Any:
        return self.blueprint().build(len(data.spec.classes), data.spec.shape[0], self.auxiliary)

    def load_data(self, device: torch.device, request: DataRequest) -> Data:
        return datasets.load(self, device, request)

    def rate(self, epoch: int) -> float:
        """Return the learning rate of an epoch. The first epoch is number 0."""
        left = self.epochs - epoch
        if self.lr_scheduler == "cosine":
            share = cosine(1, 0, epoch, self.epochs)
        elif self.epochs <= 5:
            share = left / self.epochs
        else:  # as in P-DARTS: a straight line, and a flatter one for the last five epochs
            share = (left - 5 if left > 5 else left / 5) / (self.epochs - 5)
        warm_up = min(1, (epoch + 1) / (self.warmup_epochs or 1))
        return self.learning_rate * share * warm_up


def run(kind: type[TrainFlags], given: Settings, log: Log | None = None) -> dict[str, Any]:
    """Run a whole training. train_imagenet.py calls this too, with its own `kind` of flags."""
    flags = _flags(kind, given)
    with torch.device("meta"):  # refuses a network that cannot be built, before any image is read
        flags.blueprint().build(2, 3)
    pretrained = extensions.pretrained_network(flags)  # None, unless this is a fine-tuning
    folder = RunFolder(flags, "train", log)
    device = devices.choose_device(flags.gpu, flags.device)
    with devices.running(device):
        stored, needs_val = folder.stored_splits(), flags.keep == "best"
        request = DataRequest(flags.space.name, stored, needs_val=needs_val, pretrained=pretrained)
        data = flags.load_data(device, request)
        if only_read := extensions.dry_run(flags, data, folder.path):
            return only_read
        if "epochs" not in given and not (flags.resume or pretrained):
            steps_per_epoch = math.ceil(len(data.splits["train"]) / flags.batch_size)
            flags.epochs = max(flags.epochs, math.ceil(FEWEST_STEPS / steps_per_epoch))
        trainer = Trainer(flags, data, device)
        _print_size(trainer)
        if pretrained:
            pretrained.transfer(trainer.net, data.spec.classes)
        with folder.open(device, data, trainer):
            while len(trainer.history) < flags.epochs:
                line = trainer.epoch()
                folder.record(fast_paths=trainer.backend.in_use())
                folder.save(trainer.state_dict())
                folder.log(line)
                _print_epoch(line, flags.epochs)
            result = folder.write_result(trainer.result())
    _print_result(result, folder)
    folder.draw()
    return result | {"folder": str(folder.path)}


def _flags(kind: type[TrainFlags], given: Settings) -> TrainFlags:
    """Return a resumed run's stored flags, or else merge the settings of a new run.

    Later ones win: the recipe's defaults, what --arch or an earlier training passes on, and the
    given flags.
    """
    arch = read_arch(given.get("arch", kind.arch))
    cell = {"arch": str(arch.cell)}  # a run stores the cell itself, and not the file that it was in
    if "arch" in given:
        given = given | cell
    if resumed := resuming.resumed_flags(kind, given):
        return resumed
    inherited = extensions.inherited_settings(arch, given, kind)
    flags = kind.resolve(cell | inherited | given | {"resume": None})
    flags.refuse_unused(given)
    return flags


def _print_size(trainer: Trainer) -> None:
    params, madds = map(utils.millions, trainer.sizes.values())
    say(f"network: {params} parameters, {madds} multiply-adds")
    if trainer.flags.IMAGENET and trainer.sizes["madds"] > 600e6:
        say("note: that is over the mobile setting's 600 M multiply-adds")


def _print_epoch(line: dict[str, Any], epochs: int) -> None:
    figures = [f"loss {line['loss']:.3f}"]
    for name, label in ("val_top1", "val top-1"), ("top1", "test top-1"):
        if name in line:
            figures.append(f"{label} {line[name]:.2f} %")
    left = utils.duration((epochs - line["epoch"]) * line["seconds"])
    say(f"epoch {line['epoch']}/{epochs}: {', '.join(figures)}; {left} left")


def _print_result(result: dict[str, Any], folder: RunFolder) -> None:
    kept = "the last epoch"
    if "epoch" in result:
        kept = f"epoch {result['epoch']}, which validated best"
    if "top1" in result:
        say(f"\ntest top-1 after {kept}: {utils.accuracy(result, 'top1')}")
    else:
        say("\nThe network was trained on all images, so it has no test accuracy.")
    say(f"to use it: {folder.prediction_command()}")


def train(*, log: Log | None = None, **settings: Any) -> dict[str, Any]:
    """Train a network, and return the content of its result.json, with the run's `folder` added.

    The settings have the flags' names. `dataset` may also be a torch Dataset of (image, label).
    `log` is called with each epoch's line of the history.
    """
    return run(TrainFlags, settings, log)


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        train(**TrainFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
