"""A trained network as an ONNX model that normalises its own input."""

import importlib.util
import io
import json
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from runtime.batches import InputSpec
from utils import UserError


def obstacle() -> str | None:
    """Return the reason why this machine cannot export, or None if it can."""
    if torch.__version__ < "2.11":
        return f"export needs torch 2.11 or later, and this is {torch.__version__}"
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        return "export needs two more packages: pip install onnx onnxscript"
    return None


class _Normalising(nn.Module):
    def __init__(self, net: nn.Module, spec: InputSpec) -> None:
        super().__init__()
        self.net = net
        self.mean, self.std = map(nn.Parameter, spec.moments(torch.device("cpu")).clone())

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)[0]


def onnx_model(net: nn.Module, spec: InputSpec) -> bytes:
    """Export `net`, a spare copy on the CPU. The model maps `images` to `logits`."""
    if why := obstacle():
        raise UserError(why)
    import onnx

    program = torch.onnx.export(
        _Normalising(net, spec).eval().requires_grad_(False),
        (torch.zeros(2, *spec.shape),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        verbose=False,
    )
    assert program
    for node in program.model.graph.all_nodes():  # their stack traces have the user's paths
        node.metadata_props.clear()
    unchanged = replace(spec, mean=[0.0] * spec.shape[0], std=[1.0] * spec.shape[0])
    program.model.metadata_props["evnas"] = json.dumps(asdict(unchanged))
    content = io.BytesIO()
    onnx.save(program.model_proto, content)
    return content.getvalue()
