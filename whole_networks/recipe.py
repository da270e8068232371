"""A training recipe for small data sets and short trainings, and the cells that it starts with."""

from typing import Any

import genotypes
from genotypes import Genotype201

# A NAS-Bench-201 cell that is one 3x3 convolution.
CONVOLUTION = Genotype201(("none", "none", "none", "nor_conv_3x3", "none", "none"))
# A cell that adds its input to such a convolution.
RESIDUAL = Genotype201(("nor_conv_3x3", "none", "none", "skip_connect", "skip_connect", "none"))
# The flags of train_final.py with which --preset own and --arch PlainCNN train.
RECIPE: dict[str, Any] = {
    "batch_size": 64,
    "learning_rate": 0.05,
    "nesterov": True,
    "weight_decay": 5e-4,
    "orthogonal": True,
    "grad_clip": 0.0,
    "label_smooth": 0.1,
    "crop_padding": "edge",
    "cutout": False,
}
# The network that --arch PlainCNN stands for, around the cell CONVOLUTION.
PLAIN_CNN: dict[str, Any] = {
    "skeleton": "plain",
    "init_channels": 16,
    "num_cells": 1,
    "stem": "plain",
    "head": "max",
    "views": False,
}


def learning_rate(steps: float) -> float:
    """Return the recipe's learning rate for a training of this many steps.

    Muon turns the weights at a steady pace, so a longer training must go more slowly.
    """
    return round(0.1 * min(1, 250 / steps) ** 0.5, 4)


def describe(cell: object, settings: dict[str, Any]) -> str:
    """Describe a network in words, from its cell and its flags of train_final.py."""
    names = {CONVOLUTION: "one 3x3 convolution", RESIDUAL: "one residual 3x3 convolution"}
    names[genotypes.ResNet] = "ResNet's"
    text = f"cell: {next((name for one, name in names.items() if one == cell), cell)}"
    if "skeleton" not in settings:
        return text
    parts = [f"skeleton {settings['skeleton']}", f"width {settings['init_channels']}"]
    if (depth := settings.get("num_cells", settings.get("layers"))) != 1:
        parts.append(f"depth {depth}")
    if settings.get("image_size"):
        parts.append(f"{settings['image_size']} pixels")
    if settings["skeleton"] != "papers":
        parts += [f"{settings.get('stem', 'plain')} stem", f"{settings['head']} head"]
    switches = {"views": "tested with its flip", "no_crop": "no random crop", "cutout": "cutout"}
    parts += [words for name, words in switches.items() if settings.get(name)]
    return f"{', '.join(parts)}; {text}"
