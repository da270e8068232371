"""The training step of every script, an epoch's batches, and the plain way to run a network."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import model_search
import utils
from runtime.batches import Augmentation, Split
from runtime.flags import RunFlags
from utils import DeadEnd, Progress, UserError, say

Scorer = Callable[[Tensor], Tensor]  # one candidate's logits for a batch of images
_Loss = Callable[[Any, Tensor, Tensor], Tensor]  # (setting, images, labels) to their mean loss


def cosine(start: float, end: float, epoch: int, epochs: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * epoch / epochs)) / 2


class Learner:
    """Trains a back end's network on `loss`. If `shared`, the processes divide each batch."""

    def __init__(
        self, backend: "Backend", loss: _Loss, flags: RunFlags, rehearsal: Any, shared: bool = False
    ) -> None:
        """`rehearsal` does once what else the run needs memory for. See backends/cuda.py."""
        self.backend, self.net, self.loss, self.flags = backend, backend.net, loss, flags
        self.rank, self.processes = (utils.rank(), utils.world_size()) if shared else (0, 1)
        self.parameters, work = list(self.net.parameters()), backend.work
        self.scaler = torch.amp.GradScaler(work.device.type, enabled=work.dtype == torch.float16)
        self.optimizer = torch.optim.SGD(
            self.parameters,
            flags.learning_rate,
            flags.momentum,
            weight_decay=flags.weight_decay,
            nesterov=flags.nesterov and flags.momentum > 0,
            fused=work.device.type in ("cpu", "cuda"),
        )
        # Fused SGD leaves these uninitialised if loss scaling skips its first step.
        for p in self.parameters:
            self.optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
        if flags.orthogonal:
            utils.need("networks/", "--orthogonal")
            from networks import muon

            muon.orthogonalise(self.optimizer, self.net)
        advice = "raise --accumulate, or lower --batch_size"
        self.fast_step = utils.if_out_of_memory(advice)(backend.step_of(self, rehearsal))
        self._scale_before, self._steps = 1.0, 0  # of the last epoch

    def step(self, rate: Any, setting: Any, count: Any, *parts: Tensor) -> Tensor:
        """One step of SGD on `count` images, which returns their summed loss.

        A GPU records and replays it, so all that changes between steps must be an argument.
        """
        loss = self.backward(setting, count, *parts)
        self.update(rate)
        return loss

    def backward(self, setting: Any, count: Any, *parts: Tensor) -> Any:
        self.optimizer.zero_grad()
        losses = []
        for images, labels in zip(parts[::2], parts[1::2], strict=True):  # see --accumulate
            with self.backend.work.autocast():
                loss = self.loss(setting, images, labels) * len(images)
            self.scaler.scale(loss / count).backward()  # the scaler acts only in float16
            losses.append(loss.detach())
        return sum(losses)

    def update(self, rate: Any) -> None:
        if self.processes > 1:  # DistributedDataParallel would mind a cell's unused weights
            utils.sum_each([p.grad for p in self.parameters if p.grad is not None])
        self.scaler.unscale_(self.optimizer)
        if self.flags.grad_clip:
            nn.utils.clip_grad_norm_(self.parameters, self.flags.grad_clip)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)  # which skips a step that has overflowed
        self.scaler.update()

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

    def augmentation(self, images: Split) -> Augmentation:
        flags, spec = self.flags, images.spec
        side = min(spec.shape[1:]) // 2 if flags.cutout_length is None else flags.cutout_length
        mirrors, cutout = flags.mirrors(spec.shape, spec.mirrors), side if flags.cutout else 0
        return Augmentation(mirrors, cutout, not flags.no_crop, flags.crop_padding)

    def batches(
        self, images: Split, epoch: int, progress: Progress, drawn: Tensor | None = None
    ) -> Iterator[list[Any]]:
        """For each step over all images or the `drawn`: its count, then each part's batch."""
        flags, chosen = self.flags, torch.arange(len(images)) if drawn is None else drawn
        steps = [chosen[step] for step in self.steps(len(chosen), epoch)]
        torch.manual_seed(utils.mix_seed(flags.seed, epoch, self.rank))
        mine = [step.tensor_split(self.processes)[self.rank] for step in steps]
        indices = [part for step in mine for part in step.tensor_split(flags.accumulate)]
        batches = images.batches(indices, self.augmentation(images))
        parts = zip(*[batches] * flags.accumulate, strict=True)
        self._scale_before, self._steps = self.scaler.get_scale(), len(steps)
        self.net.train()
        for n, batch in enumerate(progress(parts, len(steps))):
            yield [self.backend.scalar(len(steps[n])), *itertools.chain(*batch)]

    def finite(self, loss: Tensor) -> float:
        """An epoch's loss as a number. Stop, before a checkpoint is replaced, if it diverged."""
        state = [x for x in self.net.state_dict().values() if x.is_floating_point()]
        if not (loss + nn.utils.get_total_norm(state, math.inf)).isfinite():
            mixed = "" if self.backend.work.dtype == torch.float32 else ", or with --no_amp"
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


@dataclass
class Verdict:
    """What the checks of the fast paths have found. All of a run's networks share one."""

    checked: set[Hashable] = field(default_factory=set)  # kinds of layers, and edits
    failed: set[str] = field(default_factory=set)  # fast paths


@dataclass(frozen=True)
class Work:
    """What a back end is chosen and checked for."""

    device: torch.device
    image_shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32  # of the autocast that it will be called in
    trains: bool = True
    # For a supernet, which is also scored:
    gene_shape: tuple[int, ...] = ()
    bn: str = "frozen"  # as the flag
    verdict: Verdict = field(default_factory=Verdict)
    trial: bool = False  # this is the check, which must hear of every failure

    def autocast(self) -> Any:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # so it records


class Backend(nn.Module):
    """Runs `net` on the device, as it is written. backends/ has faster subclasses."""

    layout: ClassVar[torch.memory_format] = torch.contiguous_format

    def __init__(self, net: nn.Module, work: Work) -> None:
        super().__init__()
        self.net, self.work = net.to(work.device, memory_format=self.layout), work  # type: ignore[call-overload]

    def in_use(self) -> list[str]:
        """The fast paths that it takes now."""
        return []

    def network(self) -> nn.Module:
        """The network, or a twin of it for one pass."""
        return self.net

    def forward(self, images: Tensor, *alpha: Tensor) -> Any:
        return self.network()(images.to(memory_format=self.layout), *alpha)

    def step_of(self, learner: Learner, rehearsal: Any) -> Callable[..., Tensor]:
        return learner.step

    def scalar(self, value: float) -> float | Tensor:
        """A number, as an argument of that step."""
        return value

    def scorer(self, alpha: Tensor, calibration: Tensor) -> Scorer:
        """A supernet as one candidate, until the next. It overwrites BN's running statistics."""
        self.settle_bn(alpha, calibration)
        return lambda images: self(images, alpha)

    def settle_bn(self, alpha: Tensor, calibration: Tensor) -> None:
        if self.work.bn == "frozen":
            return model_search.calibrate(self, calibration, alpha)
        for bn in self.eval().modules():
            if self.work.bn == "batch" and isinstance(bn, nn.BatchNorm2d):
                # In NAS-Bench-201's space, the authors' program does so only inside the cells.
                bn.train(not (bn.affine and isinstance(self.net, model_search.Network201)))

    def exact(self) -> "Backend":
        """A back end that scores this network in float32, outside autocast."""
        return self


def backend_for(net: nn.Module, work: Work, asked: str = "auto") -> Backend:
    if asked == "plain" or not utils.has("backends/"):
        return Backend(net, work)
    import backends

    return backends.choose(net, work)
