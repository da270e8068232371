"""The one loop that trains and tests a stand-alone network, for both training scripts."""

import time
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import backends
import cell_files
import checkpoints
import image_data
import learner
import legacy
import model
import parallel
import visualize
from backends import Backend
from flags import LAYERS, NUM_CELLS, WIDTH, DataFlags, RunFlags, flag
from image_data import Data
from loading import leaks
from loops import testing
from networks import pooled
from runtime import UserError, machine, messages, run_folder, say
from runtime.messages import DeadEnd
from spaces import DARTS, NB201, space_of

_DATA_FLAGS = ("dataset", "data", "max_images", "groups", "data_rules", "legacy")
FEWEST_STEPS = 300  # with fewer, a training from scratch warns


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
    _: KW_ONLY
    balance_classes: bool = flag(False, "draw as many images of each class in every epoch")
    keep: str = flag("last", "best keeps the epoch that validates best", choices=("last", "best"))
    skeleton: str = flag(
        "papers", "what holds the cells, in nb201", choices=("papers", *pooled.SKELETONS)
    )
    head: str = flag("max", "how the other skeletons pool their last maps", choices=("max", "mean"))

    OVERRIDES = [  # noqa: RUF012
        (
            {"space": "nb201"},
            {"epochs": 200, "init_channels": NB201.final_size[0], "batch_size": 256}
            | {"learning_rate": 0.1, "nesterov": True, "weight_decay": 5e-4, "grad_clip": 0.0}
            | {"cutout": False, "auxiliary": False, "drop_path_prob": 0.0},
        )
    ]

    def blueprint(self) -> checkpoints.Blueprint:
        depth = getattr(self, space_of(cell_files.load(self.arch)).depth_flag)
        return checkpoints.Blueprint(
            self.arch, self.init_channels, depth, self.IMAGENET, self.skeleton, self.head
        )

    def load_data(self, device: torch.device) -> Data:
        space = space_of(cell_files.load(self.arch))
        return image_data.load(self, device, space.name, channels=self.in_channels, to_search=False)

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
    if given.get("skeleton") not in (None, trained.blueprint.skeleton):
        raise UserError(f"{given['weights']} has --skeleton {trained.blueprint.skeleton}")
    return trained


def _settings(kind: type[TrainFlags], given: dict[str, Any]) -> TrainFlags:
    """The cell is stored as its text, so that a run resumes without the file it came from."""
    implied: dict[str, Any] = {"arch": str(cell_files.load(kind.arch))}
    if "arch" in given:
        implied |= legacy.implied_by_run(given["arch"], given.get("dataset"))
        implied |= {} if kind.IMAGENET else cell_files.training_of(given["arch"])
        given = given | {"arch": str(cell_files.load(given["arch"]))}
    if run_folder.continues(given):
        return kind.resumed(kind.SCRIPT, given)
    given = given | {"resume": None}
    if given.get("weights"):
        trained = _trained(kind, given)
        found, (channels, *sides) = trained.blueprint, trained.spec.shape
        implied |= {"arch": found.genotype, "init_channels": found.init_channels}
        implied[space_of(cell_files.load(found.genotype)).depth_flag] = found.depth
        implied |= {"in_channels": channels, "skeleton": found.skeleton, "head": found.head}
        if trained.data:  # one of ours
            same = trained.data["dataset"] == DataFlags(given.get("dataset", kind.dataset)).dataset
            implied["groups"] = trained.data.get("groups") if same else None
            implied |= {"image_size": min(sides)} | legacy.implied_by(trained.data)
    space = space_of(cell_files.load((implied | given)["arch"]))
    unused = {"num_cells"} if space is DARTS else {"layers", "auxiliary", "drop_path_prob"}
    for line in messages.no_effect(given, dict.fromkeys(unused, f"in the {space.name} space")):
        say(f"note: {line}")
    return kind.resolve(implied | given, space=space.name)


class Trainer:
    def __init__(
        self, flags: TrainFlags, data: Data, device: torch.device, like: Backend | None = None
    ) -> None:
        """`like` is a back end that has been checked on a similar network."""
        self.flags, self.data, self.blueprint = flags, data, flags.blueprint()
        torch.manual_seed(run_folder.mix_seed(flags.seed))
        self.net = self.blueprint.build(len(data.spec.classes), data.spec.shape[0], flags.auxiliary)
        self.sizes = model.sizes(self.net, data.spec.shape)
        work = backends.Work(device, data.spec.shape, machine.choose_dtype(flags.precision, device))
        similar = like and like.like(self.net)
        self.backend = similar or backends.choose(self.net, work, flags.backend)
        self.learner = learner.Learner(self.net, flags, device, shared=True, backend=self.backend)
        self.learner.steps(len(data.splits["train"]))  # refuses a batch that cannot be shared out
        if test := data.splits.get("test"):
            size = flags.eval_batch_size
            self.learner.rehearsal = partial(testing.try_one_batch, self.backend, test, size)
        self.progress = messages.Progress("training", flags.epochs)
        self.history: list[dict[str, Any]] = []
        self.images_an_epoch = len(data.splits["train"])
        self.leaves_out_seen = (
            True  # a fine-tuning that an earlier release began keeps its test images
        )
        self.best: dict[str, Tensor] | None = None  # the weights that --keep best keeps

    def _loss(self, drop_path_prob: float | Tensor, images: Tensor, labels: Tensor) -> Tensor:
        self.net.drop_path_prob = drop_path_prob if self.flags.drop_path_prob else 0.0
        heads = zip((1, self.flags.auxiliary_weight), self.backend(images), strict=True)
        loss = partial(F.cross_entropy, target=labels, label_smoothing=self.flags.label_smooth)
        losses = [weight * loss(logits) for weight, logits in heads if logits is not None]
        return torch.stack(losses).sum()

    def train_epoch(self, epoch: int) -> Tensor:
        flags, images = self.flags, self.data.splits["train"]
        if flags.balance_classes or self.images_an_epoch != len(images):
            rng = np.random.default_rng([flags.seed, epoch, 1])
            images = images.draw(self.images_an_epoch, flags.balance_classes, rng)
        drop_path_prob = self.backend.scalar(flags.drop_path_prob * epoch / flags.epochs)
        return self.learner.train_epoch(
            images, epoch, flags.rate(epoch), self._loss, self.progress, [drop_path_prob]
        )

    def epoch(self) -> dict[str, Any]:
        """Train for one epoch, validate if there are images for that, and test."""
        number, start = len(self.history), time.perf_counter()
        loss = self.train_epoch(number)
        parallel.copy_from_main(self.net.buffers())  # each process has had its own BN statistics
        line = {"epoch": number + 1, "loss": self.learner.finite(loss)}
        size = self.flags.eval_batch_size
        if "val" in self.data.splits:
            val = testing.outcomes(self.backend, self.data.splits["val"], size)
            line["val_top1"] = val.top(len(self.data.spec.classes))["top1"]
            line["val_balanced"] = val.balanced()
        line |= testing.accuracy(self.backend, self.data.splits["test"], size)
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

    def state_dict(self) -> dict[str, Any]:
        stored, state = self.flags.stored(), self.learner.state_dict()
        if self.best:
            state |= {"state_dict": self.best, "last": state["state_dict"]}
        return state | {
            "history": self.history,
            "network": asdict(self.blueprint),
            "spec": asdict(self.data.spec),
            "data": {name: stored[name] for name in _DATA_FLAGS},
            "drawn": not self.data.catalog or self.data.catalog.drawn,
            "seen": self.data.seen,
            "leaves_out_seen": self.leaves_out_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "last" in state:
            self.best, state = state["state_dict"], state | {"state_dict": state["last"]}
        self.learner.load_state_dict(state)
        self.history, self.leaves_out_seen = state["history"], state.get("leaves_out_seen", False)


def _report(line: dict[str, Any], epochs: int) -> None:
    val = f"val top-1 {line['val_top1']:.2f} %, " if "val_top1" in line else ""
    left = messages.duration((epochs - line["epoch"]) * line["seconds"])
    say(
        f"epoch {line['epoch']}/{epochs}: loss {line['loss']:.3f}, {val}"
        f"test top-1 {line['top1']:.2f} %; {left} left"
    )


def _leave_out_seen(data: Data) -> None:
    """A fine-tuned network is not tested on what it was trained on before."""
    assert data.catalog
    test = data.splits["test"]
    fresh = leaks.unseen(data.catalog.splits["test"], data.seen)
    if not len(fresh):
        raise DeadEnd(
            "the weights were trained on all of the test images: add a test split of new ones"
        )
    if len(fresh) < len(test):
        say(f"  left out: {len(test) - len(fresh):,} test images that the weights were trained on")
        data.splits["test"] = test.subset(torch.from_numpy(fresh))


def run(kind: type[TrainFlags], given: dict[str, Any], load: Callable[..., Data]) -> dict[str, Any]:
    """A whole training with these settings, on the images of load(flags, device)."""
    flags = _settings(kind, given)
    folder = run_folder.RunFolder(kind.SCRIPT, flags.save, flags.resume, "train")
    device = machine.choose_device(flags.gpu, flags.device)
    with parallel.process_group(device), machine.own_generators(device):
        data = load(flags, device)
        trainer = Trainer(flags, data, device)
        params, madds = map(messages.millions, trainer.sizes.values())
        say(f"network: {params} parameters, {madds} multiply-adds")
        if kind.IMAGENET and trainer.sizes["madds"] > 600e6:
            say("note: that is over the mobile setting's 600 M multiply-adds")
        steps = flags.epochs * len(trainer.learner.steps(trainer.images_an_epoch))
        if steps < FEWEST_STEPS and not flags.weights:
            say(
                f"warning: {steps} steps are too few for most networks to learn; "
                f"for {FEWEST_STEPS} or more, raise --epochs or lower --batch_size"
            )
        with folder.open_for(flags, device, data.fingerprint) as checkpoint:
            if checkpoint:
                with folder.fitting():
                    trainer.load_state_dict(checkpoint)
                data.seen = checkpoint.get("seen", data.seen)
            elif flags.weights:
                trained = _trained(kind, vars(flags))
                checkpoints.transfer(trained, trainer.net, data.spec.classes)
                if trained.seen is not None:
                    data.seen = torch.cat([data.seen, trained.seen]).unique()
            if flags.weights and trainer.leaves_out_seen:
                _leave_out_seen(data)
            while len(trainer.history) < flags.epochs:
                line = trainer.epoch()
                folder.record(fast_paths=trainer.backend.in_use())
                folder.save(trainer.state_dict())
                _report(line, flags.epochs)
            kept = trainer.kept()
            figures = {name: x for name, x in kept.items() if name.startswith(("top", "val_"))}
            if flags.keep == "best":
                figures["epoch"] = kept["epoch"]
            result = folder.write("result.json", {"genotype": flags.arch} | figures | trainer.sizes)
    epoch = "the last epoch"
    if flags.keep == "best":
        epoch = f"epoch {kept['epoch']}, which validated best"
    say(f"\ntest top-1 after {epoch}: {result['top1']:.2f} %")
    command = messages.command("evaluate", "--weights", folder.path, "--predict", "IMAGE")
    say(f"to use it: {command}")
    if messages.is_main() and visualize.available():
        visualize.draw_run(folder.path)
    return result | {"folder": str(folder.path)}
