"""What is wrapped around learner.py's plain training step: parts, processes, half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import parallel

Pass = Callable[..., Tensor]  # from a batch to its summed loss
_MUON_RATE, _MUON_MOMENTUM = 2.8, 0.6  # that rate is a multiple of the other weights'


def accumulated(gradients: Pass) -> Pass:
    """The batch comes in parts, each as images and labels, and their gradients add up."""

    def over_the_parts(setting: Any, count: Any, *parts: Tensor) -> Any:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return sum(gradients(setting, count, images, labels) for images, labels in pairs)

    return over_the_parts


def shared(gradients: Pass, parameters: list[nn.Parameter], record: Callable[..., Any]) -> Pass:
    """Each process has some of the batch. The sum over them must stay outside a recording."""

    def own(*batch: Any) -> tuple[Tensor, list[Tensor | None]]:
        for p in parameters:
            p.grad = None  # a failed recording leaves some behind
        return gradients(*batch), [p.grad for p in parameters]

    def over_the_processes(*batch: Any) -> Tensor:
        loss, grads = recorded(*batch)
        for p, grad in zip(parameters, grads, strict=True):
            p.grad = grad  # which a replay cannot do
        parallel.sum_gradients(parameters)
        return loss

    recorded = record(own)
    return over_the_processes


def orthogonalise(sgd: torch.optim.SGD, net: nn.Module) -> None:
    """Move the dense convolutions by Muon (Jordan et al. 2024), and leave the rest to SGD.

    An update gets singular values near 1, so all directions learn. BN undoes the size of these
    weights, so holding it fixed makes the learning rate the share by which they turn.
    """
    dense = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]

    @torch.no_grad()
    def turn(*_: Any) -> None:
        rate = _MUON_RATE * sgd.param_groups[0]["lr"]
        for weight in (layer.weight for layer in dense[1:]):  # the first has too few inputs
            if weight.grad is not None:
                grad = weight.grad.where(weight.grad.norm().isfinite(), 0)  # float16 may overflow
                momentum = sgd.state[weight]["momentum_buffer"].mul_(_MUON_MOMENTUM).add_(grad)
                update = _orthogonal(grad.add(momentum, alpha=_MUON_MOMENTUM).flatten(1))
                weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(rate * update.view_as(weight))
                weight.grad = None

    sgd.register_step_pre_hook(turn)


def _orthogonal(x: Tensor) -> Tensor:
    """Three steps of the Newton-Schulz iteration, with Muon's coefficients."""
    x = x / (x.norm() + 1e-12)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Scaled:
    """An optimiser with loss scaling, which float16 needs and other precisions pass through."""

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        self.optimizer, self.scaler = optimizer, scaler
        self.param_groups, self.zero_grad = optimizer.param_groups, optimizer.zero_grad

    def loss(self, loss_of: Pass, autocast: Callable[[], Any]) -> Pass:
        """Its value is the sum over a part. Its gradient is that of the step's mean, scaled."""

        def scaled(setting: Any, count: Any, images: Tensor, labels: Tensor) -> Tensor:
            with autocast():
                total = loss_of(setting, images, labels) * len(images)
            share = self.scaler.scale(total / count)
            return total.detach() + (share - share.detach())

        return scaled

    def gradients(self, gradients: Pass) -> Pass:
        def unscaled(*batch: Any) -> Tensor:
            loss = gradients(*batch)
            vars(self.scaler).get("_per_optimizer_states", {}).clear()  # of a failed recording
            self.scaler.unscale_(self.optimizer)
            return loss

        return unscaled

    def step(self) -> None:
        self.scaler.step(self.optimizer)  # which skips a step that has overflowed
        self.scaler.update()
