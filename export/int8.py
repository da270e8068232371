"""Quantises an export to 8 bits with ONNX Runtime's tools, and compares it with the original."""

import importlib.util
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backends import latency
from export import onnx_export
from loading.image_stream import Stream
from runtime.batches import InputSpec
from runtime.datasets import ImageList, shuffled
from utils import UserError

_CALIBRATION_IMAGES = 512
_COMPARED_TRAINING_IMAGES = 4000  # where there are no test images
_BATCH_SIZE = 32


def check_installed() -> None:
    if why := onnx_export.obstacle():
        raise UserError(why)
    if not importlib.util.find_spec("onnxruntime"):
        raise UserError("--int8 needs one more package: pip install onnxruntime")


def quantised(
    original: bytes, spec: InputSpec, training: ImageList, test: ImageList | None
) -> tuple[bytes, dict[str, Any]]:
    """Return the 8-bit model, and the size, latency and accuracy of both models.

    It is calibrated on `training`. Without `test`, the accuracies are on training images too.
    """
    training = shuffled(training)
    calibration = _batches(training, spec, slice(_CALIBRATION_IMAGES))
    models = {"float32": original, "int8": _quantise(original, calibration)}
    if test is None:
        batches = _batches(training, spec, slice(-_COMPARED_TRAINING_IMAGES, None))
    else:
        batches = _batches(test, spec, slice(None))
    accuracies = _accuracies(models, batches)
    comparison: dict[str, Any] = {"split": "train" if test is None else "test"}
    for name, content in models.items():
        comparison[name] = {
            "bytes": len(content),
            "latency": latency.milliseconds_in_onnx(content, spec.shape),
            "top1": accuracies[name],
        }
    return models["int8"], comparison


_Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def _batches(images: ImageList, spec: InputSpec, part: slice) -> _Batches:
    """Yield (pixels, labels) as the export takes them, which is without normalisation."""
    channels = spec.shape[0]
    unnormalised = replace(spec, mean=[0.0] * channels, std=[1.0] * channels)
    indices = list(torch.arange(len(images))[part].split(_BATCH_SIZE))
    for pixels, labels in Stream(images, unnormalised, torch.device("cpu"), 0).batches(indices):
        yield pixels.contiguous().numpy(), labels.numpy()


def _quantise(original: bytes, calibration: _Batches) -> bytes:
    """Quantise the weights by channel, and each feature map to its range in the calibration."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"images": pixels} for pixels, _ in calibration), None)

    model = onnx.load_from_string(original)
    # The first convolution is cheap, and a whitening one would magnify the rounding of its input.
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    first = [node.name for node in convolutions if node.input[1] == convolutions[0].input[1]]
    with tempfile.TemporaryDirectory() as folder, _without_logged_advice():
        quantization.quantize_static(
            model,
            file := Path(folder, "int8.onnx"),
            Reader(),
            op_types_to_quantize=["Conv", "Gemm"],
            nodes_to_exclude=first,
            per_channel=True,
            reduce_range=True,  # with all 8 bits of the weights, x86 without VNNI overflows
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return file.read_bytes()


@contextmanager
def _without_logged_advice() -> Iterator[None]:
    """The quantiser always recommends optimising the graph first, which the export has done."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _accuracies(models: dict[str, bytes], batches: _Batches) -> dict[str, float]:
    """Return each model's accuracy. They share one pass, so each image is decoded only once."""
    sessions = {name: latency.onnx_session(content) for name, content in models.items()}
    hits: dict[str, list[bool]] = {name: [] for name in models}
    for pixels, labels in batches:
        for name, session in sessions.items():
            hits[name].extend(session.run(None, {"images": pixels})[0].argmax(1) == labels)
    return {name: 100 * float(np.mean(hits[name])) for name in models}


def points_lost(comparison: dict[str, Any]) -> float:
    return round(comparison["float32"]["top1"] - comparison["int8"]["top1"], 6)


def as_lines(comparison: dict[str, Any]) -> list[str]:
    images = "test images" if comparison["split"] == "test" else "training images"
    return [
        f"{name + ':':8} {x['bytes'] / 1000:7,.0f} kB, {x['latency']:.3g} ms per image, "
        f"top-1 {x['top1']:.2f} % on {images}"
        for name, x in comparison.items()
        if name != "split"
    ]
