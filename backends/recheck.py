"""Compares a running back end with the plain modules again, at the start of each epoch.

No list of possible edits is complete, so this catches those that watch.py has missed. It uses a few
of the epoch's images and float32, and leaves the weights and the generators as they were.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import utils
from backends import check, probes
from backends.fast import FastBackend

_IMAGES = 4
_NUDGE = 1e-5  # about as much as rounding changes a normalised pixel in a few layers


def fault(backend: FastBackend, images: Tensor) -> str | None:
    """Return how the back end differs from the plain modules, or None if it does not."""
    net, options, kind = backend.net, backend.options, type(backend)
    try:
        if probes.can_run_twice(net):
            images = images[torch.arange(_IMAGES) % len(images)]
            return _fault(backend, check.smaller(images) if options.gene_shape else images)
        for probe, its_options in probes.of(net, options, {*kind.PARTS}):
            trial = kind(probe, replace(its_options, dtype=torch.float32, trial=True))
            if why := _fault(trial, check.noise(its_options, 0)[0][:_IMAGES]):
                return why
    except Exception as error:  # if the modules are at fault, they will raise it again
        if isinstance(error, torch.OutOfMemoryError) or "CUDA error" in str(error):
            raise
        return utils.first_line(error)
    return None


def _fault(backend: FastBackend, images: Tensor) -> str | None:
    net, options = backend.net, backend.options
    images = images.contiguous(memory_format=backend.layout)
    alpha = check.noise(options, 0)[1:]
    gpus = [images.device] if images.is_cuda else []
    with check.on_trial(net, options), check.without_tf32(), torch.random.fork_rng(gpus):
        calls = 1
        if not backend.recheck_pass:  # a GPU records it now, and so later shows a stale recording
            backend.recheck_pass = backend.replayed(partial(_training_pass, backend, net))
            calls = backend.calls_to_replay
        net.train()
        for _ in range(calls):
            ours = backend.recheck_pass(images, *alpha)
        why = _difference(ours, lambda x: _training_pass(net, net, x, *alpha), images)
        if why or not (alpha and backend.can_fold()):
            return why
        with torch.no_grad():
            scored = FastBackend.scorer(backend, alpha[0], images)(images)
            return _difference(
                {"scored logits": scored}, lambda x: {"scored logits": net(x, *alpha)}, images
            )


@torch.enable_grad()
def _training_pass(run: nn.Module, net: nn.Module, images: Tensor, *alpha: Tensor) -> Any:
    """Only the C kernels have gradients of their own, so elsewhere the logits say enough."""
    logits = check.all_logits(run(images, *alpha))
    results = {"logits": logits.detach()}
    if images.is_cpu:
        results["gradients"] = check.gradients(logits, check.parameters_to_check(net))
    return results


def _difference(
    ours: dict[str, Tensor], plain: Callable[[Tensor], dict[str, Tensor]], images: Tensor
) -> str | None:
    wanted = plain(images)
    for what, x in wanted.items():
        error = check.relative_error(ours[what], x)
        if error < check.LIMITS[what] or not x.isfinite().all():
            continue
        # On blank images, say, the modules magnify their own rounding just as much.
        noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        rounding = check.relative_error(plain(images + _NUDGE * noise.to(images))[what], x)
        if not error < check.LIMITS[what] + 3 * rounding:
            return f"its {what} are off by {100 * error:.3g} %"
    return None
