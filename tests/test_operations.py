"""Tests of operations.py."""

import numpy as np
import pytest
import torch
from torch import nn

import operations


@pytest.mark.parametrize("seed", range(10))
def test_average_pooling_is_torchs(seed):
    rng = np.random.default_rng(seed)
    C, height, width, stride = rng.integers(1, [5, 10, 10, 3]).tolist()
    x, results = torch.randn(2, C, height, width, requires_grad=True), []
    theirs = nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    for pool in operations.OPS["avg_pool_3x3"](C, stride, False), theirs:
        results.append([y := pool(x), *torch.autograd.grad(y.square().sum(), x)])
    torch.testing.assert_close(*results)
