"""Networks and a recipe for small data and short trainings."""

from typing import Any

import genotypes
from genotypes import Genotype201

# A NAS-Bench-201 cell that is one 3x3 convolution.
CONVOLUTION = Genotype201(("none", "none", "none", "nor_conv_3x3", "none", "none"))
# Settings of train_final.py: the recipe of --preset own, and what --arch PlainCNN stands for.
RECIPE: dict[str, Any] = {
    "batch_size": 64,
    "learning_rate": 0.05,
    "nesterov": True,
    "weight_decay": 5e-4,
}
RECIPE |= {"orthogonal": True, "grad_clip": 0.0, "label_smooth": 0.1, "crop_padding": "edge"}
RECIPE |= {"cutout": False}
PLAIN_CNN: dict[str, Any] = {
    "skeleton": "plain",
    "init_channels": 16,
    "num_cells": 1,
    "head": "max",
}


def learning_rate(steps: float) -> float:
    """For that recipe. Its weights turn at a steady pace, so a longer training must go slower."""
    return round(0.1 * min(1, 250 / steps) ** 0.5, 4)


def describe(cell: object, settings: dict[str, Any]) -> str:
    """A network in words, from its cell and its settings of train_final.py."""
    names = {CONVOLUTION: "one 3x3 convolution", genotypes.ResNet: "ResNet's"}
    text = f"cell: {next((name for one, name in names.items() if one == cell), cell)}"
    if "skeleton" not in settings:
        return text
    head = "" if settings["skeleton"] == "papers" else f", {settings['head']} head"
    return f"skeleton {settings['skeleton']}, width {settings['init_channels']}{head}; {text}"
