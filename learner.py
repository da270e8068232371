"""The training step and the two batch loops of every script: SGD in mixed precision.

Nothing in a loop waits for the device. Each returns a tensor, which is read once at its end.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import parallel
import utils
from backends import Backend, Work
from flags import RunFlags
from image_data import Augmentation
from utils import UserError

_TEST_VALUES = 2**25  # in the largest map of a test batch; the whole pass takes 5 or 6 such maps
_Loss = Callable[[Any, Tensor, Tensor], Tensor]
_Gradients = tuple[Tensor, list[Tensor | None]]  # a summed loss, and each parameter's gradient


def cosine(start: float, end: float, epoch: int, epochs: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * epoch / epochs)) / 2


def to_device(net: nn.Module, device: torch.device) -> Any:
    """The network on the device, in the layout that the batches have."""
    return net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def eval_batch_size(
    asked: int | None, device: torch.device, shape: tuple[int, ...], net: nn.Module | None = None
) -> int:
    """A CPU is fastest when the maps stay in its cache, and a GPU when it has much to do.

    A stand-alone `net` is tested beside its training's memory, so its largest map sets a limit.
    """
    pixels = (16 if device.type == "cpu" else 1024) * 32 * 32
    size = asked or max(16 if device.type == "cpu" else 128, pixels // math.prod(shape[1:]))
    if asked or net is None or device.type == "cpu":
        return size
    maps: list[Any] = []
    with torch.no_grad(), register_module_forward_hook(lambda module, x, y: maps.append(y)):
        net.eval()(torch.zeros(1, *shape, device=device))
    return max(1, min(size, _TEST_VALUES // max(y.numel() for y in maps if torch.is_tensor(y))))


def _dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


class Learner:
    """A network and its optimiser. If `shared`, the processes divide each batch among them."""

    def __init__(
        self,
        net: nn.Module,
        flags: RunFlags,
        device: torch.device,
        shared: bool = False,
        backend: Backend | None = None,
    ) -> None:
        self.net, self.flags, self.device = net, flags, device
        self.backend = backend or Backend(net, Work(device, ()))
        self._replayed: dict[_Loss, Callable[..., Tensor]] = {}
        self.rank, self.processes = (parallel.rank(), parallel.world_size()) if shared else (0, 1)
        self.parameters = list(net.parameters())
        self.dtype = _dtype(flags.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        # What else the run needs memory for. It is tried once, as soon as the step has its own.
        self.rehearsal: Callable[[], object] | None = None
        self._scale_before, self._steps = 1.0, 0  # of the last epoch
        self.optimizer = torch.optim.SGD(
            self.parameters,
            flags.learning_rate,
            flags.momentum,
            weight_decay=flags.weight_decay,
            nesterov=flags.nesterov and flags.momentum > 0,
            fused=device.type in ("cpu", "cuda"),
        )
        # Fused SGD leaves these uninitialised if loss scaling skips its first step.
        for p in self.parameters:
            self.optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)

    def autocast(self) -> Any:
        return Work(self.device, (), self.dtype).autocast()

    def steps(self, count: int, epoch: int = 0) -> list[Tensor]:
        """The indices of each step of a shuffled epoch over `count` images."""
        least = 2 * self.processes * self.flags.accumulate  # BN needs two images in each part
        if min(count, self.flags.batch_size) < least:
            raise UserError(
                f"--batch_size {self.flags.batch_size} and {count} training images cannot give two "
                f"images to each of {least // 2} parts (processes times --accumulate)"
            )
        order = np.random.default_rng([self.flags.seed, epoch]).permutation(count)
        steps = list(torch.from_numpy(order).split(self.flags.batch_size))
        if len(steps[-1]) < least:
            steps[-2:] = [torch.cat(steps[-2:])]
        return steps

    @utils._if_out_of_memory("raise --accumulate or, in a new run, lower --batch_size")
    def train_epoch(
        self,
        images: Any,
        epoch: int,
        rate: float,
        loss_of: _Loss,
        progress: utils.Progress,
        settings: Sequence[float | Tensor] | None = None,
    ) -> Tensor:
        """One pass over a split. loss_of(setting, images, labels) is a mean; so is the result.

        The steps take their `settings` in turn, and the back end may record and replay them, so
        nothing else that the loss depends on may change. Without any, a setting is a step's number.
        """
        flags, steps = self.flags, self.steps(len(images), epoch)
        torch.manual_seed(utils.mix_seed(flags.seed, epoch, self.rank))
        parts = [
            part
            for step in steps
            for part in step.tensor_split(self.processes)[self.rank].tensor_split(flags.accumulate)
        ]
        length = (
            min(images.spec.shape[1:]) // 2 if flags.cutout_length is None else flags.cutout_length
        )
        augmentation = Augmentation(
            not flags.no_flip, length if flags.cutout else 0, not flags.no_crop
        )
        batches = images.batches(parts, augmentation)
        step = self._step_for(loss_of, replay=settings is not None)
        settings = settings or range(len(steps))
        total, scalar = torch.zeros((), device=self.device), self.backend.scalar
        self._scale_before, self._steps = self.scaler.get_scale(), len(steps)
        self.net.train()
        groups = zip(*[batches] * flags.accumulate, strict=True)
        for n, group in enumerate(progress(groups, len(steps))):
            batch = (x for part in group for x in part)
            total += step(scalar(rate), settings[n % len(settings)], scalar(len(steps[n])), *batch)
            if self.rehearsal and n + 1 == self.backend.calls_to_replay > 1:
                self.rehearsal()
                self.rehearsal = None
                self.net.train()
        return (parallel.total(total) if self.processes > 1 else total) / len(images)

    def _step_for(self, loss_of: _Loss, replay: bool) -> Callable[..., Tensor]:
        gradients = partial(self._gradients, loss_of)
        if not replay:
            return partial(self._step, gradients)
        if loss_of not in self._replayed:
            self._replayed[loss_of] = (
                self.backend.replayed(partial(self._step, gradients))
                if self.processes == 1  # or else the all-reduce must stay outside the recording
                else partial(self._step, self.backend.replayed(gradients))
            )
        return self._replayed[loss_of]

    def _step(self, gradients: Callable[..., _Gradients], rate: Any, *inputs: Any) -> Tensor:
        """A whole training step. It reads nothing from the device."""
        loss, grads = gradients(*inputs)
        for p, grad in zip(self.parameters, grads, strict=True):
            p.grad = grad  # which a replay cannot do
        if self.processes > 1:
            parallel.sum_gradients(self.parameters)
        vars(self.scaler).get("_per_optimizer_states", {}).clear()  # left by a failed recording
        self.scaler.unscale_(self.optimizer)
        if self.flags.grad_clip:
            nn.utils.clip_grad_norm_(self.parameters, self.flags.grad_clip)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    def _gradients(self, loss_of: _Loss, setting: Any, count: Any, *batch: Tensor) -> _Gradients:
        """`batch` is the images and labels of each part. All processes have `count` images."""
        self.optimizer.zero_grad()
        total: Any = 0
        for x, labels in zip(batch[::2], batch[1::2], strict=True):
            with self.autocast():
                loss = loss_of(setting, x, labels) * len(x)
            self.scaler.scale(loss / count).backward()
            total += loss.detach()
        return total, [p.grad for p in self.parameters]

    def finite(self, loss: Tensor) -> float:
        """An epoch's loss as a number. Stop, before a checkpoint is replaced, if it diverged."""
        state = [x for x in self.net.state_dict().values() if x.is_floating_point()]
        if not (loss + nn.utils.get_total_norm(state, math.inf)).isfinite():
            mixed = "" if self.dtype == torch.float32 else ", or with --no_amp"
            raise utils._DeadEnd(
                f"the loss diverged: start anew with a lower --learning_rate{mixed}"
            )
        # Each step that overflows in float16 is skipped, and halves the loss scale.
        skipped = round(math.log2((self._scale_before + 1e-45) / (self.scaler.get_scale() + 1e-45)))
        if self._steps and skipped > self._steps / 10:
            utils.say(
                f"warning: at least {skipped} of these {self._steps} steps overflowed in float16 "
                "and were skipped. A few do at the start; if it goes on, use --no_amp"
            )
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        return {
            "state_dict": self.net.state_dict(),
            "momentum": [self.optimizer.state[p]["momentum_buffer"] for p in self.parameters],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state["state_dict"])
        for p, momentum in zip(self.parameters, state["momentum"], strict=True):
            self.optimizer.state[p]["momentum_buffer"].copy_(momentum)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


@torch.no_grad()
@utils._if_out_of_memory("lower --eval_batch_size")
def count_correct(
    logits_of: Callable[[Tensor], Tensor], images: Any, indices: Tensor, batch_size: int
) -> Tensor:
    """How many of these images have their class first, and how many among the first five."""
    hits = torch.zeros(2, dtype=torch.long, device=images.device)
    for x, labels in images.batches(list(indices.split(batch_size)) if len(indices) else []):
        logits = logits_of(x)
        found = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        hits += torch.stack([found[:, 0].sum(), found.sum()])
    return hits


class _Outcomes(NamedTuple):
    """What a network made of each image of a split."""

    labels: np.ndarray
    predicted: np.ndarray
    among_five: np.ndarray
    loss: np.ndarray

    def top(self, classes: int) -> dict[str, float]:
        hits = {"top1": self.labels == self.predicted, "top5": self.among_five}
        names = ["top1", "top5"] if classes > 5 else ["top1"]
        return {name: 100 * int(hits[name].sum()) / len(self.labels) for name in names}

    def per_class(self) -> dict[int, float]:
        """The accuracy of each class that has images. Their mean is the balanced accuracy."""
        counts = np.bincount(self.labels)
        hits = np.bincount(self.labels, self.labels == self.predicted)
        return {int(n): float(100 * hits[n] / counts[n]) for n in np.flatnonzero(counts)}

    def balanced(self) -> float:
        return float(np.mean([*self.per_class().values()]))


@torch.no_grad()
@utils._if_out_of_memory("lower --eval_batch_size")
def _outcomes(net: nn.Module, images: Any, batch_size: int | None) -> _Outcomes:
    """Of a stand-alone network. The processes share the split."""
    mine = torch.arange(len(images)).tensor_split(parallel.world_size())[parallel.rank()]
    batch_size = eval_batch_size(batch_size, images.device, images.spec.shape, net)
    batches = list(mine.split(batch_size)) if len(mine) else []
    rows, done = torch.zeros(len(images), 4, device=images.device), int(mine[:1].sum())
    net.eval()
    for x, labels in images.batches(batches):
        logits = net(x)[0]
        best = logits.topk(min(5, logits.shape[1])).indices
        loss = F.cross_entropy(logits, labels, reduction="none")
        columns = labels, best[:, 0], (best == labels[:, None]).any(1), loss
        rows[done : done + len(x)] = torch.stack([column.float() for column in columns], 1)
        done += len(x)
    found = parallel.total(rows).cpu().numpy().T
    return _Outcomes(found[0].astype(int), found[1].astype(int), found[2] > 0, found[3])


@torch.no_grad()
@utils._if_out_of_memory("lower --eval_batch_size, or raise --accumulate")
def _try_a_test_batch(net: nn.Module, images: Any, batch_size: int | None) -> None:
    shape = images.spec.shape
    size = min(len(images), eval_batch_size(batch_size, images.device, shape, net))
    net.eval()(torch.zeros(size, *shape, device=images.device))


def accuracy(net: nn.Module, images: Any, batch_size: int | None) -> dict[str, float]:
    """A stand-alone network's top1 and, above five classes, top5."""
    return _outcomes(net, images, batch_size).top(len(images.spec.classes))
