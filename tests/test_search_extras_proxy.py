"""Tests of search_extras/proxy.py."""

import pytest
import torch
import torch.nn.functional as F

import genotypes
import model
from search_extras import proxy


def test_the_proxy_on_cells_worked_by_hand():
    def measures(*ops):
        torch.manual_seed(0)
        net = model.Network201(4, 10, 1, genotypes.Genotype201(ops))
        first = proxy._trace(net, torch.randn(8, 3, 16, 16), torch.arange(8))[0]
        capacity = round(1e6 * proxy._capacity(net).item())
        return proxy._fidelity(*first).item(), capacity, model.count_params(net)

    identity = measures("none", "none", "none", "skip_connect", "none", "none")
    assert identity[0] == pytest.approx(1) and identity[1] == identity[2]
    dead_end = measures("nor_conv_3x3", "none", "none", "skip_connect", "none", "none")
    assert dead_end[1] == identity[1] < dead_end[2]
    assert abs(measures(*["nor_conv_3x3"] * 6)[0]) < 0.2
    assert measures(*["none"] * 6)[0] == 0
    noise = torch.randn(8, 4, 64, 64)
    assert proxy._sharpness(noise) == pytest.approx(1, abs=0.02)
    # Neighbouring 3x3 windows share six of their nine pixels.
    assert proxy._sharpness(F.avg_pool2d(noise, 3, 1)) == pytest.approx(1 / 3, abs=0.02)
