"""The training step of every script, and an epoch's batches. Nothing here waits for the device."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import parallel
from backends import Backend, Work
from flags import RunFlags
from image_data import Augmentation, Split
from loops import testing, wrappers
from runtime import UserError, machine, messages, run_folder, say
from runtime.messages import DeadEnd, Progress

_Loss = Callable[[Any, Tensor, Tensor], Tensor]  # (setting, images, labels) to their mean loss
accuracy, count_correct = testing.accuracy, testing.count_correct
eval_batch_size = testing.eval_batch_size


def _gradients(loss_of: Callable[..., Tensor], *batch: Any) -> Tensor:
    loss = loss_of(*batch)  # the forward pass
    loss.backward()
    return loss.detach()


def _train_step(
    gradients: Callable[..., Tensor], optimizer: Any, grad_clip: float, rate: Any, *batch: Any
) -> Tensor:
    """Forward, loss, backward, clip, step. `Learner.step_for` wraps the rest around these two."""
    optimizer.zero_grad()
    loss = gradients(*batch)
    if grad_clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], grad_clip)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()
    return loss


def cosine(start: float, end: float, epoch: int, epochs: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * epoch / epochs)) / 2


def to_device(net: nn.Module, device: torch.device) -> Any:
    """The network on the device, in the layout that the batches have."""
    return net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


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
        self._built: dict[tuple[_Loss, bool], Callable[..., Tensor]] = {}
        self.rank, self.processes = (parallel.rank(), parallel.world_size()) if shared else (0, 1)
        self.parameters = list(net.parameters())
        self.dtype = machine.choose_dtype(flags.precision, device)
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
        if flags.orthogonal:
            wrappers.orthogonalise(self.optimizer, net)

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

    def batches(self, images: Split, epoch: int, progress: Progress) -> Iterator[list[Any]]:
        """For each step: its number of images, and then the images and labels of each part."""
        flags, steps = self.flags, self.steps(len(images), epoch)
        torch.manual_seed(run_folder.mix_seed(flags.seed, epoch, self.rank))
        mine = [step.tensor_split(self.processes)[self.rank] for step in steps]
        parts = [part for step in mine for part in step.tensor_split(flags.accumulate)]
        length = flags.cutout_length
        side = min(images.spec.shape[1:]) // 2 if length is None else length
        augmentation = Augmentation(not flags.no_flip, side * bool(flags.cutout), not flags.no_crop)
        augmentation.padding = flags.crop_padding
        groups = zip(*[images.batches(parts, augmentation)] * flags.accumulate, strict=True)
        self._scale_before, self._steps = self.scaler.get_scale(), len(steps)
        self.net.train()
        for n, group in enumerate(progress(groups, len(steps))):
            yield [self.backend.scalar(len(steps[n])), *itertools.chain(*group)]
            if self.rehearsal and n + 1 == self.backend.calls_to_replay > 1:
                self.rehearsal()
                self.rehearsal = None
                self.net.train()

    def step_for(self, loss_of: _Loss, replay: bool = True) -> Callable[..., Tensor]:
        """step(rate, setting, *batch), which returns the summed loss.

        The back end may record and replay it, so all that changes must be among its arguments.
        """
        if (loss_of, replay) not in self._built:
            record = self.backend.replayed if replay else lambda function: function
            optimizer = wrappers.Scaled(self.optimizer, self.scaler)
            gradients: Any = partial(_gradients, optimizer.loss(loss_of, self.autocast))
            gradients = wrappers.accumulated(gradients)
            if self.processes > 1:
                gradients = wrappers.shared(gradients, self.parameters, record)
            gradients = optimizer.gradients(gradients)
            step = partial(_train_step, gradients, optimizer, self.flags.grad_clip)
            advised = messages.if_out_of_memory("raise --accumulate, or lower --batch_size")
            self._built[loss_of, replay] = advised(step if self.processes > 1 else record(step))
        return self._built[loss_of, replay]

    def train_epoch(
        self,
        images: Split,
        epoch: int,
        rate: float,
        loss_of: _Loss,
        progress: Progress,
        settings: Sequence[float | Tensor] | None = None,
    ) -> Tensor:
        """The mean loss of one pass. The steps take `settings` in turn, or else their number."""
        step, total = self.step_for(loss_of, bool(settings)), torch.zeros((), device=self.device)
        turns = itertools.cycle(settings) if settings else itertools.count()
        for batch in self.batches(images, epoch, progress):
            total += step(self.backend.scalar(rate), next(turns), *batch)
        return (parallel.total(total) if self.processes > 1 else total) / len(images)

    def finite(self, loss: Tensor) -> float:
        """An epoch's loss as a number. Stop, before a checkpoint is replaced, if it diverged."""
        state = [x for x in self.net.state_dict().values() if x.is_floating_point()]
        if not (loss + nn.utils.get_total_norm(state, math.inf)).isfinite():
            mixed = "" if self.dtype == torch.float32 else ", or with --no_amp"
            raise DeadEnd(f"the loss diverged: start anew with a lower --learning_rate{mixed}")
        # Each step that overflows in float16 is skipped, and halves the loss scale.
        skipped = round(math.log2((self._scale_before + 1e-45) / (self.scaler.get_scale() + 1e-45)))
        if self._steps and skipped > self._steps / 10:
            say(
                f"warning: at least {skipped} of these {self._steps} steps overflowed in float16 "
                "and were skipped. A few do at the start; if it goes on, use --no_amp"
            )
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        momentum = [self.optimizer.state[p]["momentum_buffer"] for p in self.parameters]
        weights = {"state_dict": self.net.state_dict()}
        return weights | {"momentum": momentum, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state["state_dict"])
        for p, momentum in zip(self.parameters, state["momentum"], strict=True):
            self.optimizer.state[p]["momentum_buffer"].copy_(momentum)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
