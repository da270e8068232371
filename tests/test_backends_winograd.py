"""Tests of backends/winograd.py and winograd.c."""

import copy

import pytest
import torch
from torch import nn

from backends import Cpu, kernels, winograd
from runtime.spaces import NB201
from support import OPTIONS, assert_like_plain, assert_winograd_like_torch, toy_supernet
from whole_networks import recipe, skeletons

pytestmark = pytest.mark.skipif(not kernels.available(), reason="no C compiler with OpenMP")


@pytest.mark.parametrize("threads", [1, 3])
def test_values_and_gradients_on_random_shapes(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_winograd_like_torch(40)


@pytest.fixture
def calls(monkeypatch):
    found, call = [], kernels.call
    monkeypatch.setattr(kernels, "call", lambda *x, **more: found.append(x[0]) or call(*x, **more))
    return found


def test_a_supernet_trains_and_scores_with_it(calls):
    assert_like_plain(toy_supernet(NB201, 8), torch.randn(8, 3, 15, 16), torch.rand(6, 5))
    assert calls.count("dense") > calls.count("dense_backward") > 0


EDITS = {
    "hook": lambda block: block[2].register_forward_hook(lambda pool, x, y: -y),
    "pooling": lambda block: block.__setitem__(2, nn.MaxPool2d(3, 2, 1)),
    "dilation": lambda block: vars(block[1]).update(dilation=(2, 2), padding=(2, 2)),
    "activation": lambda block: block.__setitem__(0, nn.Tanh()),
}


@pytest.mark.parametrize("edit", [None, *EDITS])
def test_an_edited_block_runs_as_it_is_written(edit, calls):
    torch.manual_seed(0)
    net = skeletons.Network(recipe.CONVOLUTION, "plain", "mean", (8, 1), (3, 5))
    EDITS.get(edit, id)(net.layers[1])
    x = torch.randn(16, 3, 16, 16)
    wanted = copy.deepcopy(net)(x)[0]
    torch.testing.assert_close(Cpu(net, OPTIONS)(x)[0], wanted, atol=1e-4, rtol=1e-4)
    assert calls.count("dense") == (3 if edit else 4)  # the last maps are too small


def test_what_is_not_a_number_spreads():
    x, weight = torch.randn(1, 8, 8, 8), torch.randn(8, 8, 3, 3)
    x[0, 0, 3, 3] = torch.nan
    assert winograd.convolve(x, weight, pool=True)[0, :, 1, 1].isnan().all()
