"""How long a network takes for one image, on this machine."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_WARM_UP, _LEAST, _SECONDS = 2, 7, 0.05


@torch.no_grad()
def milliseconds(net: nn.Module, image_shape: tuple[int, ...], device: torch.device) -> float:
    """Return the median time of the plain modules, in eval mode and float32."""
    net, image = net.to(device).eval(), torch.ones(1, *image_shape, device=device)
    return _median(lambda: net(image)[0].cpu())  # which waits for the device


def onnx_session(model: bytes) -> Any:
    """Open a model in ONNX Runtime, on the CPU and with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def milliseconds_in_onnx(model: bytes, image_shape: tuple[int, ...]) -> float:
    """Return the median time of an export."""
    session, inputs = onnx_session(model), {"images": torch.ones(1, *image_shape).numpy()}
    return _median(lambda: session.run(None, inputs))


def _median(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP + _LEAST or sum(times[_WARM_UP:]) < _SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[_WARM_UP:])
