"""The usual scores that need no training: --fitness synflow, naswot and params."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import model
import utils
from genotypes import Cell
from runtime.datasets import Data
from search_extras.fitnesses import CellFitness
from search_extras.sizes import Sizes

_NASWOT_IMAGES = 128


def synflow(net: nn.Module, shape: tuple[int, ...]) -> float:
    """Return log(1 + Synflow) (Tanaka et al. 2020; as a score, Abdelfattah et al. 2021).

    With all weights made positive and an image of ones, it is the sum of each weight times the
    gradient of the summed logits. An untrained batch norm in eval mode changes nothing.
    """
    net = net.double().eval()
    for parameter in net.parameters():
        parameter.detach().abs_()
    net(torch.ones(1, *shape, dtype=torch.float64))[0].sum().backward()
    weights = (x.weight for x in net.modules() if isinstance(x, nn.Conv2d | nn.Linear))
    return math.log1p(
        sum(float((w.detach() * w.grad).sum()) for w in weights if w.grad is not None)
    )


@torch.no_grad()
def naswot(net: nn.Module, images: Tensor) -> float:
    """Return log det K (Mellor et al. 2021). K counts the ReLUs on which two images agree."""
    # The identity keeps the score finite if two images agree everywhere. K's entries are ~10^5.
    agreements = torch.eye(len(images), dtype=torch.float64)

    def count(relu: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        signs = torch.where(inputs[0].movedim(1, -1).flatten(1) > 0, 1.0, -1.0)
        agreements.add_(((signs.shape[1] + signs @ signs.T) / 2).cpu())

    for relu in (x for x in net.modules() if isinstance(x, nn.ReLU)):
        relu.register_forward_pre_hook(count)
    net.train()(images)
    return float(agreements.logdet())


class UntrainedFitness(CellFitness):
    """Synflow or NASWOT, on each cell's own untrained network."""

    def __init__(self, flags: Any, data: Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.spec, train = data.spec, data.splits["train"]
        chosen = np.random.default_rng(flags.seed).permutation(len(train))[:_NASWOT_IMAGES]
        self.images, _ = next(train.batches([torch.from_numpy(chosen)]))

    def measure(self, cell: Cell) -> float:
        flags, classes, shape = self.flags, len(self.spec.classes), self.spec.shape
        torch.manual_seed(utils.mix_seed(flags.seed))
        net = self.space.network(flags.init_channels, classes, flags.depth, False, cell, shape[0])
        if flags.chosen_fitness == "synflow":
            return synflow(net, shape)
        return naswot(net.to(self.device), self.images)


class ParameterCount(CellFitness):
    """The parameters of the network that train_final.py builds, in millions."""

    def __init__(self, flags: Any, device: torch.device, sizes: Sizes) -> None:
        super().__init__(flags, device)
        self.sizes = sizes

    def measure(self, cell: Cell) -> float:
        return model.count_params(self.sizes.network(cell)) / 1e6
