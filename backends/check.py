"""Compares a back end with the plain modules, on a small batch and on the device to be used."""

import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import utils
from backends.fast import FastBackend
from operations import Zero
from runtime.backend import Backend, BackendOptions

# Relative errors. Rounding flips a few ReLUs, which moves the gradients.
LIMITS = {"logits": 1e-3, "gradients": 5e-2, "scored logits": 5e-2}
# In half precision a deep network's own rounding is larger than that. So there 1.5 times the plain
# modules' error is subtracted from the back end's, and the limits apply to the rest.
_IN_HALF = " in half precision"
LIMITS |= {f"logits{_IN_HALF}": 5e-2, f"gradients{_IN_HALF}": 0.2, f"scored logits{_IN_HALF}": 5e-2}
_LOSS_SCALE = 256  # keeps float16's gradients from vanishing


def kinds_of_layers(net: nn.Module, options: BackendOptions) -> set[Hashable]:
    """Return the kinds of layers that a check of this network covers.

    Libraries such as cuDNN choose their routine by these properties, so each kind may fail alone.
    """
    settings = "kernel_size", "stride", "padding", "dilation", "head"
    use = options.dtype, options.trains, bool(options.gene_shape)

    def kind(layer: nn.Module) -> Any:
        grouped, wide = getattr(layer, "groups", 1) > 1, getattr(layer, "in_channels", 0) >= 8
        return use, type(layer), grouped, wide, repr([*map(vars(layer).get, settings)])

    return {kind(layer) for layer in net.modules() if not isinstance(layer, Zero | nn.Identity)}


def fault(kind: type[FastBackend], net: nn.Module, options: BackendOptions) -> str | None:
    """Return what is wrong with this back end on this device, or None."""
    try:
        for what, error in errors(kind, net, options).items():
            if not error < LIMITS[what]:
                hint = "; --no_amp avoids that" if what.endswith(_IN_HALF) else ""
                return f"its {what} are off by {100 * error:.3g} %{hint}"
    except Exception as error:  # from a compiler, a driver or a recording: it can be anything
        return utils.first_line(error)
    return None


def errors(kind: type[FastBackend], net: nn.Module, options: BackendOptions) -> dict[str, float]:
    """Return the relative errors of training and scoring, in float32 and in the run's precision."""

    def results(backend: type[Backend], dtype: torch.dtype) -> dict[str, Tensor]:
        with on_trial(net, options), without_tf32():
            trial = backend(net, replace(options, dtype=dtype, trial=True))
            return dict(_results(trial, kind.calls_to_replay))

    exact = results(Backend, torch.float32)

    def relative_errors(values: dict[str, Tensor]) -> dict[str, float]:
        return {what: relative_error(values[what], x) for what, x in exact.items()}

    errors_by_name = relative_errors(results(kind, torch.float32))
    if options.dtype != torch.float32:
        plain, ours = (
            relative_errors(results(backend, options.dtype)) for backend in (Backend, kind)
        )
        for what in filter(lambda what: math.isfinite(plain[what]), exact):
            rounding = 1.5 * plain[what] if what == "gradients" else min(1.5 * plain[what], 0.2)
            errors_by_name[what + _IN_HALF] = max(ours[what] - rounding, 0)
    return errors_by_name


def relative_error(ours: Tensor, wanted: Tensor) -> float:
    return float((ours - wanted).norm() / (wanted.norm() + 1e-20))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off for this block. It keeps only 10 bits, which the limits do not allow for."""
    root: Any = torch.backends
    exact: bool | str
    name, exact, owners = "allow_tf32", False, [root.cudnn, root.cuda.matmul]
    if hasattr(root, "fp32_precision"):  # from torch 2.9. An owner's setting passes to later ones.
        name, exact = "fp32_precision", "ieee"
        owners = [root, *owners, root.cudnn.conv, root.mkldnn.matmul, root.mkldnn.conv]
    with ExitStack() as afterwards:
        for owner in owners:
            if (before := getattr(owner, name)) != exact:
                setattr(owner, name, exact)
                afterwards.callback(setattr, owner, name, before)
        yield


@contextmanager
def on_trial(net: nn.Module, options: BackendOptions) -> Iterator[None]:
    """Prepare a network for the check, and restore it afterwards.

    A deep untrained network magnifies rounding until EvNAS_A's gradients are 10 % off. With a shift
    in each batch norm, fewer ReLUs are near zero, and a real fault stands out.
    """
    modes = [(module, module.training) for module in net.modules()]
    shifts = [x.bias for x, _ in modes if isinstance(x, nn.BatchNorm2d) and x.bias is not None]
    saved = [x.detach().clone() for x in (*shifts, *net.buffers())]
    without_drop_path = {name: 0.0 for name in vars(net).keys() & {"drop_path_prob"}}
    with_drop_path = {name: vars(net)[name] for name in without_drop_path}
    vars(net).update(without_drop_path)
    if options.trains:
        for shift in shifts:
            shift.detach().fill_(1)
    try:
        yield
    finally:
        vars(net).update(with_drop_path)
        for module, mode in modes:
            vars(module)["training"] = mode
        for x, before in zip([*shifts, *net.buffers()], saved, strict=True):
            x.detach().copy_(before)


def _results(backend: Backend, calls: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the results of the last of some batches, so that a replayed graph meets new inputs."""
    options = backend.options
    batches = [noise(options, seed) for seed in range(calls)]
    if options.bn == "frozen" and not isinstance(backend, FastBackend):  # no statistics carry over
        batches = batches[-1:]

    def logits(*batch: Tensor) -> Tensor:
        with options.autocast():
            return all_logits(backend(*batch))

    def with_gradients(*batch: Tensor) -> tuple[Tensor, Tensor]:
        x = logits(*batch)
        return x.detach(), gradients(x, parameters_to_check(backend.net))

    backend.train(options.trains)
    if options.trains:
        step = (
            backend.replayed(with_gradients) if isinstance(backend, FastBackend) else with_gradients
        )
        for images, *rest in batches:
            results = step(smaller(images) if options.gene_shape else images, *rest)
        yield from zip(("logits", "gradients"), results, strict=True)
    else:
        yield "logits", torch.no_grad()(logits)(*batches[-1])
    if options.gene_shape:
        for images, alpha in batches:
            with torch.no_grad(), options.autocast():
                scored = backend.scorer(alpha, images)(images)
        yield "scored logits", scored.float()


def all_logits(output: Any) -> Tensor:
    """Join the logits of a network's heads. A supernet has only one."""
    heads = [output] if isinstance(output, Tensor) else output
    return torch.cat([x for x in heads if x is not None]).float()


def parameters_to_check(net: nn.Module) -> list[Tensor]:
    """Leave out those with a user's hook, and the heads', whose gradients would hide the rest."""
    named = ((name, p) for name, p in net.named_parameters() if p.requires_grad)
    of_cells = (p for name, p in named if not ("classifier" in name or "auxiliary_head" in name))
    return [p for p in of_cells if not p._backward_hooks]


def gradients(logits: Tensor, parameters: list[Tensor]) -> Tensor:
    if not parameters:
        return logits.new_zeros(1)
    loss = _LOSS_SCALE * logits.square().mean()
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def noise(options: BackendOptions, seed: int) -> list[Tensor]:
    """Return random images and, for a supernet, a random alpha."""
    # BN needs some values even in the last maps, but plain modules take much memory.
    count = (
        4 if options.gene_shape else min(16, max(4, 2**14 // math.prod(options.image_shape[1:])))
    )
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, *options.image_shape, generator=generator)
    batch = [images.to(options.device, memory_format=torch.channels_last)]
    if options.gene_shape:
        batch.append(torch.randn(options.gene_shape, generator=generator).to(options.device))
    return batch


def smaller(images: Tensor) -> Tensor:
    """Crop the images on a CPU, where a plain supernet's backward pass takes seconds."""
    height, width = (max(8, side // 4) for side in images.shape[2:])
    return images[:, :, :height, :width] if images.is_cpu else images
