"""A trained network as an ONNX model that normalises its own input."""

import importlib.util
import json
from typing import Any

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
    from export import portable

    program = torch.onnx.export(
        _Normalising(net, spec).eval().requires_grad_(False),
        (torch.zeros(2, *spec.shape),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        opset_version=portable.OPSET,
        custom_translation_table=portable.TRANSLATIONS,
        verbose=False,
    )
    assert program
    model = program.model_proto
    portable.rewrite(model)
    model.metadata_props.add(key="evnas", value=json.dumps(metadata(spec)))
    return model.SerializeToString()


def metadata(spec: InputSpec) -> dict[str, Any]:
    """Describe the model's input and output to a program, and to a person under `preparation`."""
    return {
        "classes": spec.classes,
        "shape": spec.shape,
        "mode": None if spec.scale == "as is" else {1: "L", 3: "RGB"}.get(spec.shape[0]),
        "resize": spec.resize,
        "zoom": spec.zoom,
        "scale": "as in training" if spec.scale == "as is" else "0 to 1",
        "preparation": [*_decoding_steps(spec), _resizing_step(spec), *_scaling_steps(spec)],
    }


def _decoding_steps(spec: InputSpec) -> list[str]:
    channels = spec.shape[0]
    if spec.scale == "as is" or channels not in (1, 3):
        return [f"Take an array with the {channels} channel(s) of the training arrays."]
    background = "white" if spec.flatten else "white, or on black if the drawing would vanish"
    return [
        "Turn the image upright, as its EXIF orientation says.",
        f"Lay any transparency on {background}.",
        "Convert it to RGB, not BGR."
        if channels == 3
        else "Convert it to grey, which is 0.299 R + 0.587 G + 0.114 B.",
    ]


def _resizing_step(spec: InputSpec) -> str:
    size = f"a height of {spec.shape[1]} and a width of {spec.shape[2]}"
    method = "bilinearly and with antialiasing, as Pillow's BILINEAR does"
    if spec.resize == "crop":
        zoom = "" if spec.zoom == 1 else f"{spec.zoom:.4g} times "
        resizing = f"Resize it {method}, until it just covers {zoom}{size}"
        return f"{resizing}, and round its sides down. Crop its centre to {size}."
    if spec.resize == "never":
        return f"Apply the transform of the training Dataset, which gave {size}."
    return f"Stretch it to {size}, {method}."


def _scaling_steps(spec: InputSpec) -> list[str]:
    scaling = {
        "as is": "Leave its numbers on the scale of the training arrays.",
        "0 to 255": "Divide its values by 255.",
    }
    usual = "Scale it so that white is 1: divide 8-bit values by 255, and 16-bit ones by 65535."
    return [
        scaling.get(spec.scale or "", usual),
        "Pass it as float32, in the shape (batch, channels, height, width). The model subtracts "
        "the mean and divides by the standard deviation itself.",
    ]
