"""The training step that every script takes, and the batches of an epoch."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import utils
from runtime import devices, extensions
from runtime.backend import Backend
from runtime.batches import Augmentation, Split
from runtime.run_flags import RunFlags
from utils import DeadEnd, Progress, UserError, say

Loss = Callable[[Any, Tensor, Tensor], Tensor]  # maps (setting, images, labels) to their mean loss


class Batch(NamedTuple):
    """The images of one training step."""

    size: Any  # their number, over all processes
    parts: list[tuple[Tensor, Tensor]]  # this process's (images, labels), in --accumulate parts


def cosine(start: float, end: float, epoch: float, epochs: int) -> float:
    """Return an epoch's learning rate on a cosine schedule from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * epoch / epochs)) / 2


class Learner:
    """Trains a back end's network by SGD on `loss`."""

    def __init__(
        self,
        backend: Backend,
        loss: Loss,
        flags: RunFlags,
        memory_probe: Callable[[], None] | None = None,
        distributed: bool = False,
    ) -> None:
        """If `distributed`, torchrun's processes divide each batch among them.

        `memory_probe` runs one validation batch. A GPU calls it after the first few steps, so that
        a run that will not fit into memory fails at once: see backends/recorded_step.py.
        """
        self.backend, self.net, self.loss, self.flags = backend, backend.net, loss, flags
        self.rank, self.processes = 0, 1
        if distributed:
            self.rank, self.processes = devices.rank(), devices.world_size()
        self.parameters = list(self.net.parameters())
        device, dtype = backend.options.device, backend.options.dtype
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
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
        extensions.adapt_optimizer(self.optimizer, self.net, flags)
        # `step`, as the back end runs it.
        with_advice = utils.if_out_of_memory("raise --accumulate, or lower --batch_size")
        self.fast_step = with_advice(backend.step_of(self, memory_probe))
        self.checks_each_epoch = True
        self._scale_before, self._steps = 1.0, 0  # of the last epoch

    def step(self, rate: Any, setting: Any, batch: Batch) -> Tensor:
        """Take one step of SGD, and return the summed loss of this process's images.

        `setting` is passed to the loss: it is an individual's alpha, or the drop-path rate. A GPU
        records this function and replays it, so all that changes between steps is an argument.
        """
        loss = self.backward(setting, batch)
        self.update(rate)
        return loss

    def backward(self, setting: Any, batch: Batch) -> Any:
        self.optimizer.zero_grad()
        losses = []
        for images, labels in batch.parts:
            with self.backend.options.autocast():
                loss = self.loss(setting, images, labels) * len(images)
            self.scaler.scale(loss / batch.size).backward()  # the scaler acts only in float16
            losses.append(loss.detach())
        return sum(losses)

    def update(self, rate: Any) -> None:
        if self.processes > 1:  # by hand: DistributedDataParallel rejects a cell's unused weights
            devices.sum_each([p.grad for p in self.parameters if p.grad is not None])
        self.scaler.unscale_(self.optimizer)
        if self.flags.grad_clip:
            nn.utils.clip_grad_norm_(self.parameters, self.flags.grad_clip)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)  # which skips a step that has overflowed
        self.scaler.update()

    def steps(self, count: int, epoch: int = 0) -> list[Tensor]:
        """Shuffle `count` images for an epoch, and return the indices of each step."""
        least = 2 * self.processes * self.flags.accumulate  # batch norm needs two images a part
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

    def augmentation(self, images: Split) -> Augmentation:
        flags, spec = self.flags, images.spec
        side = min(spec.shape[1:]) // 2 if flags.cutout_length is None else flags.cutout_length
        mirrors, cutout = flags.mirrors(spec.shape, spec.mirrors), side if flags.cutout else 0
        return Augmentation(mirrors, cutout, not flags.no_crop, flags.crop_padding)

    def batches(
        self, images: Split, epoch: int, progress: Progress, drawn: Tensor | None = None
    ) -> Iterator[Batch]:
        """Yield an epoch's augmented batches, of all the images or of the `drawn` indices."""
        flags = self.flags
        chosen = torch.arange(len(images)) if drawn is None else drawn
        steps = [chosen[step] for step in self.steps(len(chosen), epoch)]
        torch.manual_seed(utils.mix_seed(flags.seed, epoch, self.rank))
        my_shares = [step.tensor_split(self.processes)[self.rank] for step in steps]
        indices = [part for share in my_shares for part in share.tensor_split(flags.accumulate)]
        all_parts = images.batches(indices, self.augmentation(images))
        self._scale_before, self._steps = self.scaler.get_scale(), len(steps)
        self.net.train()
        for step in progress(steps, len(steps)):
            parts = list(itertools.islice(all_parts, flags.accumulate))
            if step is steps[0] and self.checks_each_epoch:
                self.backend.check_again(parts[0][0])
            yield Batch(self.backend.scalar(len(step)), parts)
        next(all_parts, None)  # lets a loader that reads from disk finish its pass

    def finite(self, loss: Tensor) -> float:
        """Return an epoch's loss as a number. If it diverged, stop before the next checkpoint."""
        state = [x for x in self.net.state_dict().values() if x.is_floating_point()]
        if not (loss + nn.utils.get_total_norm(state, math.inf)).isfinite():
            mixed = "" if self.backend.options.dtype == torch.float32 else ", or with --no_amp"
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
