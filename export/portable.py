"""Keeps an export to the part of ONNX that ONNX Runtime 1.17 and OpenCV 4 and 5 all read alike."""

from typing import Any

import onnx
import torch
from onnxscript import opset18

OPSET = 18
_IR_VERSION = 8  # the file format that came with this opset


def _flip(x: Any, dims: list[int]) -> Any:
    """Gather in reverse order. torch would export a backward Slice, which OpenCV 4 lacks."""
    shape = x.shape
    for dim in dims:
        backwards: Any = opset18.Constant(value_ints=list(reversed(range(shape[dim]))))
        x = opset18.Gather(x, backwards, axis=dim % len(shape))
    return x


def _mean(x: Any, dim: list[int] | None, keepdim: bool = False) -> Any:
    """Average one axis after another. Over channels and pixels at once, OpenCV 4 gets it wrong."""
    axes = [axis % len(x.shape) for axis in dim or range(len(x.shape))]
    for axis in sorted(axes, reverse=True):
        axes_input: Any = opset18.Constant(value_ints=[axis])
        x = opset18.ReduceMean(x, axes_input, keepdims=int(keepdim))
    return x


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.flip.default: _flip, torch.ops.aten.mean.dim: _mean}


def rewrite(model: onnx.ModelProto) -> None:
    model.ir_version = _IR_VERSION
    # OpenCV 4 ignores count_include_pad. It counts the padding if the producer is "pytorch".
    model.producer_name, model.producer_version = "evnas", ""
    graph = model.graph
    for part in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        part.ClearField("metadata_props")  # the format lacks them, and they have the user's paths
    for node in list(graph.node):
        if node.op_type == "AveragePool":
            _pad_beforehand(graph, node)


def _pad_beforehand(graph: onnx.GraphProto, pool: onnx.NodeProto) -> None:
    """Turn an average that counts its padding into a Pad, and an average that has none."""
    attributes = {attribute.name: attribute for attribute in pool.attribute}
    if not ("count_include_pad" in attributes and attributes["count_include_pad"].i):
        return
    attributes["count_include_pad"].i = 0
    if "pads" in attributes and any(pads := attributes["pads"].ints):
        top, left, bottom, right = pads
        widths, padded = f"{pool.output[0]}_pads", f"{pool.output[0]}_padded"
        values = [0, 0, top, left, 0, 0, bottom, right]
        graph.initializer.append(
            onnx.helper.make_tensor(widths, onnx.TensorProto.INT64, [8], values)
        )
        pad = onnx.helper.make_node("Pad", [pool.input[0], widths], [padded], padded)
        graph.node.insert(list(graph.node).index(pool), pad)
        pool.input[0], pads[:] = padded, [0, 0, 0, 0]
