"""How long a network takes for one image, on this machine."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

_WARM_UP, _LEAST, _SECONDS = 2, 7, 0.05


@torch.no_grad()
def milliseconds(net: nn.Module, image_shape: tuple[int, ...], device: torch.device) -> float:
    """Return the median time of the plain modules, in eval mode and float32."""
    net, image = net.to(device).eval(), torch.ones(1, *image_shape, device=device)
    return _median(lambda: net(image)[0].cpu())  # which waits for the device


def milliseconds_in_onnx(model: bytes, image_shape: tuple[int, ...]) -> float:
    """Return the median time in ONNX Runtime, on the CPU and with as many threads as torch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = {"images": torch.ones(1, *image_shape).numpy()}
    return _median(lambda: session.run(None, inputs))


def _median(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP + _LEAST or sum(times[_WARM_UP:]) < _SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[_WARM_UP:])
