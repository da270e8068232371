"""A back end against the plain definition, on a small batch, on the device that will be used."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import utils
from backends.plain import Backend, Work

# Relative errors. Rounding flips a few ReLUs, which moves the gradients; scoring may be in half.
LIMITS = {"logits": 1e-3, "gradients": 5e-2, "scored logits": 5e-2}


def fault(kind: type[Backend], net: nn.Module, work: Work) -> str | None:
    """What is wrong with this back end here, if anything."""
    try:
        for what, error in errors(kind, net, work).items():
            if not error < LIMITS[what]:
                return f"its {what} are off by {100 * error:.2g} %"
    except Exception as error:  # from a compiler, a driver or a recording: it can be anything
        return utils._first_line(error)
    return None


def errors(kind: type[Backend], net: nn.Module, work: Work) -> dict[str, float]:
    """Of the training pass in float32, and of the scorer."""
    work, found = replace(work, trial=True), []
    for backend in Backend, kind:
        with _on_trial(net, work), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found.append(dict(_results(backend(net, work), kind.calls_to_replay)))
    plain, ours = found
    return {what: float((ours[what] - x).norm() / (x.norm() + 1e-20)) for what, x in plain.items()}


@contextmanager
def _on_trial(net: nn.Module, work: Work) -> Iterator[None]:
    """Afterwards the network is as it was.

    A deep untrained network magnifies rounding until EvNAS_A's gradients are 10 % off. With a
    shift in each BN, fewer ReLUs are near their bend, and a real fault stands out.
    """
    shifts = [bn.bias for bn in net.modules() if isinstance(bn, nn.BatchNorm2d) and bn.affine]
    changed, was_training = [*shifts, *net.buffers()], net.training
    saved = [x.detach().clone() for x in changed]
    for shift in shifts if work.trains else []:
        shift.detach().fill_(1)
    try:
        yield
    finally:
        net.train(was_training)
        for x, before in zip([*shifts, *net.buffers()], saved, strict=True):
            x.detach().copy_(before)


def _results(backend: Backend, calls: int) -> Iterator[tuple[str, Tensor]]:
    """From the last of some batches, so that a replay meets other inputs than it recorded."""
    work, batches = backend.work, [_noise(backend.work, seed) for seed in range(calls)]
    # The heads' gradients are so large that they would hide a fault in the cells'.
    parameters = [
        p
        for name, p in backend.named_parameters()
        if p.requires_grad and "classifier" not in name and "auxiliary_head" not in name
    ]

    def logits(*batch: Tensor) -> Tensor:
        heads: Any = backend(*batch)
        return heads if work.gene_shape else torch.cat([x for x in heads if x is not None])

    def with_gradients(*batch: Tensor) -> tuple[Tensor, Tensor]:
        x = logits(*batch)
        grads = torch.autograd.grad(x.square().mean(), parameters, materialize_grads=True)
        return x.detach(), torch.cat([grad.flatten() for grad in grads])

    backend.train(work.trains)
    if work.trains:
        step = backend.replayed(with_gradients)
        for images, *rest in batches:
            results = step(_smaller(images) if work.gene_shape else images, *rest)
        yield from zip(("logits", "gradients"), results, strict=True)
    else:
        yield "logits", torch.no_grad()(logits)(*batches[-1])
    if work.gene_shape:
        for images, alpha in batches:
            with torch.no_grad():
                scored = backend.scorer(alpha, images)(images)
        yield "scored logits", scored.float()


def _noise(work: Work, seed: int) -> list[Tensor]:
    """Images and, for a supernet, an alpha."""
    # BN needs some values even in the last maps, but plain modules take much memory.
    count = 4 if work.gene_shape else min(16, max(4, 2**14 // math.prod(work.image_shape[1:])))
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, *work.image_shape, generator=generator)
    batch = [images.to(work.device, memory_format=torch.channels_last)]
    if work.gene_shape:
        batch.append(torch.randn(work.gene_shape, generator=generator).to(work.device))
    return batch


def _smaller(images: Tensor) -> Tensor:
    """On a CPU a plain supernet's backward pass takes seconds, and more memory than scoring."""
    height, width = (max(8, side // 4) for side in images.shape[2:])
    return images[:, :, :height, :width] if images.is_cpu else images
