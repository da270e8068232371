"""How long a network takes for one image, on this machine."""

import statistics
import time

import torch
from torch import nn

_WARM_UP, _LEAST, _SECONDS = 2, 7, 0.05


@torch.no_grad()
def milliseconds(net: nn.Module, image_shape: tuple[int, ...], device: torch.device) -> float:
    """The median of some passes through the plain modules, in eval mode and float32."""
    net, image = net.to(device).eval(), torch.ones(1, *image_shape, device=device)
    times: list[float] = []
    while len(times) < _WARM_UP + _LEAST or sum(times[_WARM_UP:]) < _SECONDS:
        start = time.perf_counter()
        net(image)[0].cpu()  # which waits for the device
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[_WARM_UP:])
