"""Tests of backends/cpu.py, folded.py and plan.py."""

import numpy as np
import pytest
import torch
from torch import nn

import genotypes
import model
import model_search
import operations
from backends import Cpu, Cuda, check, plan
from runtime.backend import Backend, BackendOptions
from runtime.spaces import DARTS, NB201
from stand_ins import Dispatched, pretend_cuda
from support import CPU, OPTIONS, assert_like_plain, toy_supernet
from train_search import SearchFlags

spaces = pytest.mark.parametrize("space", [DARTS, NB201], ids=lambda space: space.name)


@spaces
@pytest.mark.parametrize(  # below, at and beside the kernels' vector width
    ("width", "size"), [(4, (16, 16)), (16, (9, 13)), (16, (31, 10)), (20, (16, 16))]
)
def test_supernets(space, width, size):
    net = toy_supernet(space, width)
    assert_like_plain(net, torch.randn(6, 3, *size), 3 * torch.rand(space.gene_shape))


@pytest.mark.parametrize("name", ["EvNAS_A", "AmoebaNet"])
def test_stand_alone_networks(name):
    torch.manual_seed(0)
    net = model.NetworkCIFAR(18, 10, 3, False, genotypes.PUBLISHED[name])
    for bn in net.modules():
        if isinstance(bn, nn.BatchNorm2d):
            nn.init.normal_(bn.weight, 1, 0.3), nn.init.normal_(bn.bias, 0.5, 0.3)
    assert_like_plain(net, torch.randn(6, 3, 13, 16))


class Doubled(operations.SepConv):
    def forward(self, x):
        return 2 * super().forward(x)


def with_group_norm(op):
    op.op[-1] = nn.GroupNorm(2, op.op[-1].num_features)
    return op


def after_pooling(*layers):
    return lambda C, stride: nn.Sequential(nn.MaxPool2d(3, stride, 1), *(f(C) for f in layers))


LOOKALIKES = {
    "pooling, BN, more": after_pooling(
        lambda C: nn.BatchNorm2d(C, affine=False), lambda C: nn.Conv2d(C, C, 1)
    ),
    "pooling, convolution": after_pooling(lambda C: nn.Conv2d(C, C, 1)),
    "pooling, affine BN": after_pooling(nn.BatchNorm2d),
    "5x5 pooling": lambda C, stride: nn.AvgPool2d(5, stride, 2),
    "padding counted": lambda C, stride: nn.AvgPool2d(3, stride, 1),
    "subclass": lambda C, stride: Doubled(C, 3, stride, False),
    "affine": lambda C, stride: operations.SepConv(C, 3, stride),
    "changed layer": lambda C, stride: with_group_norm(operations.DilConv(C, 3, stride, False)),
    "own chain": lambda C, stride: operations.Chain(nn.Conv2d(C, C, 1, stride), nn.Tanh()),
    "7x7": lambda C, stride: operations.SepConv(C, 7, stride, False),
    "dense": lambda C, stride: operations.ReLUConvBN(C, C, 5, stride, False),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_users_operation_is_not_taken_for_one_of_ours(name, monkeypatch):
    monkeypatch.setitem(operations.OPS, "own", lambda C, stride, _: LOOKALIKES[name](C, stride))
    monkeypatch.setattr(model_search, "PRIMITIVES", ["none", "max_pool_3x3", "own", "dil_conv_3x3"])
    torch.manual_seed(0)
    net = model_search.Network(16, 10, 3)
    assert not any(one.space for one in plan.plans(net).values())
    assert_like_plain(net, torch.randn(6, 3, 12, 12), 3 * torch.rand(2, 14, 4))


@pytest.mark.parametrize("kind", [Backend, Cpu, Cuda])
def test_no_back_end_patches_the_network_or_pads_an_average_pooling(kind, monkeypatch):
    pretend_cuda(monkeypatch)
    x = torch.randn(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    for net, alpha in (
        (toy_supernet(DARTS, 2), [torch.rand(2, 14, 8)]),
        (toy_supernet(NB201, 2), [torch.rand(6, 5)]),
        (model.NetworkCIFAR(2, 10, 3, True, genotypes.EvNAS_A), []),
        (model.Network201(2, 10, 1, genotypes.Genotype201(("avg_pool_3x3",) * 6)), []),
    ):
        before = [(type(module), set(vars(module))) for module in net.modules()]
        backend = kind(net, OPTIONS)
        with Dispatched() as seen:
            backend(x, *alpha)[0].sum().backward()
        paddings = [args[4] for op, args in seen.calls if "avg_pool2d_backward" in str(op)]
        assert not np.any(paddings)
        assert before == [(type(module), set(vars(module))) for module in net.modules()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(8))
def test_any_nodes_and_operations(seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(operations.OPS))[: rng.integers(2, 6)].tolist()
    given = {"space": "darts" if seed < 5 else "nb201", "nodes": 2 + seed % 5, "primitives": names}
    space = SearchFlags.resolve(given).search_space
    torch.manual_seed(seed)
    net = space.supernet(8, 10, 3 if seed < 5 else 1)
    if device == "cpu":
        return assert_like_plain(net, torch.randn(4, 3, 12, 12), 3 * torch.rand(space.gene_shape))
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(Cuda, "records", lambda backend: False)
    assert (
        check.fault(Cuda, net, BackendOptions(CPU, (3, 8, 8), gene_shape=space.gene_shape)) is None
    )
