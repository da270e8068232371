"""Tests of model_search.py."""

import pytest
import torch
from torch import nn

import baseline
import model_search
from runtime.spaces import DARTS, NB201
from support import toy_supernet


def test_calibration_averages_over_all_the_images():
    net, x = toy_supernet(DARTS, 4), torch.randn(48, 3, 8, 8) + torch.arange(48).view(-1, 1, 1, 1)
    conv, bn = net.stem
    bn.running_mean.fill_(torch.nan)
    model_search.calibrate(net, x, torch.rand(DARTS.gene_shape))
    torch.testing.assert_close(bn.running_mean, conv(x).mean((0, 2, 3)), atol=1e-4, rtol=1e-4)
    assert bn.momentum == 0.1


@pytest.mark.parametrize("space", [DARTS, NB201], ids=lambda space: space.name)
def test_the_definition_is_the_baseline_and_calls_every_layer(space):
    network, depth = (baseline.Network, 3) if space is DARTS else (baseline.Network201, 1)
    plain, ours, called = network(4, 10, depth), space.supernet(4, 10, depth), []
    ours.load_state_dict(plain.state_dict())
    for module in *plain.modules(), *ours.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    layers = [module for module in ours.modules() if not list(module.children())]
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
    x, alpha = torch.randn(4, 3, 16, 16), 3 * torch.rand(space.gene_shape)
    torch.testing.assert_close(ours(x, alpha), plain(x, alpha), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert sorted(map(id, called)) == sorted(map(id, layers))
