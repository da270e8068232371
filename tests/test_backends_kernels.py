"""Tests of backends/kernels.py."""

import copy
import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import genotypes
import model
from backends import Cpu, kernels
from runtime.spaces import DARTS
from stand_ins import Dispatched
from support import (
    OPTIONS,
    assert_like_plain,
    assert_winograd_like_torch,
    toy_supernet,
)


def test_the_kernels_on_random_shapes():
    if kernels._library() is None:
        pytest.skip("no C compiler with OpenMP")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(80):
        c, h, w = (int(n) for n in rng.integers([8, 1, 1], [50, 20, 20]))
        k, stride, dilation = int(rng.choice([3, 5, 7])), *rng.integers(1, 3, 2).tolist()
        depthwise = nn.Conv2d(c, c, k, stride, dilation * (k // 2), dilation, c, bias=False)
        pointwise, bn = nn.Conv2d(c, c, 1, bias=False), nn.BatchNorm2d(c)
        x, results = torch.randn(8, c, h, w, requires_grad=True), []
        plain, ours = pointwise(depthwise(x.relu())), kernels.separable(x, depthwise, pointwise)
        y = (10 + torch.randn_like(plain)).requires_grad_()
        grad, into = torch.randn_like(plain), torch.randn_like(plain)
        matrix = (torch.randn(c, int(rng.integers(8, 50))) / c).requires_grad_()
        mixed = kernels.pointwise(x, matrix, torch.zeros(matrix.shape[1]))
        pair = mixed, F.conv2d(x.relu(), matrix.T[..., None, None])
        found = [[z, *torch.autograd.grad(z.square().sum(), [x, matrix])] for z in pair]
        torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
        normalised = kernels.normalise(y, copy.deepcopy(bn), bn.weight, bn.bias, into.clone())
        for a, b in (plain, into + bn(y)), (ours, normalised):
            inputs = [x, depthwise.weight, pointwise.weight, y, bn.weight, bn.bias]
            results.append([a, b, *torch.autograd.grad(a + b, inputs, grad)])
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def use_compiler(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr(kernels, "_library", functools.cache(kernels._library.__wrapped__))


@pytest.mark.parametrize(
    ("lanes", "options"),
    [(4, "-U__AVX512F__ -U__AVX__"), (8, "-U__AVX512F__ -D__AVX__"), (16, "-D__AVX512F__")],
)
def test_the_kernels_at_every_vector_width(monkeypatch, lanes, options):
    if kernels._library() is None:
        pytest.skip("no C compiler with OpenMP")
    use_compiler(
        monkeypatch, f"{os.environ.get('CC', 'cc')} {options}"
    )  # it splits vectors wider than this processor's
    assert kernels._library().lanes() == lanes
    net = toy_supernet(
        DARTS, 12 if lanes == 16 else 16
    )  # 12 doubles to 24, and then to three vectors
    assert_like_plain(net, torch.randn(3, 3, 12, 20), torch.rand(2, 14, 8))
    assert_winograd_like_torch(12)


def test_without_a_compiler_there_is_one_notice_and_the_same_results(monkeypatch, capsys):
    use_compiler(monkeypatch, "no-such-compiler")
    assert_like_plain(toy_supernet(DARTS, 16), torch.randn(4, 3, 16, 16), torch.rand(2, 14, 8))
    assert capsys.readouterr().err.count("\n") == 1


def test_the_kernels_compile_wherever_openmp_does():
    trivial = subprocess.run("echo 'int main(){}' | cc -fopenmp -xc - -o main", shell=True)
    assert (kernels._library() is not None) == (trivial.returncode == 0)


def test_a_network_stays_plain_after_training_on_the_kernels():
    """A C call left in it would neither export nor take float64."""
    torch.manual_seed(0)
    net, x = model.NetworkCIFAR(16, 10, 3, False, genotypes.EvNAS_A), torch.randn(2, 3, 8, 8)
    Cpu(net, OPTIONS)(x)[0].sum().backward()
    with Dispatched() as seen:
        wanted = net.eval()(x)[0]
    convolutions = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d)]
    used = {id(args[1]) for op, args in seen.calls if op is torch.ops.aten.convolution.default}
    assert {id(layer.weight) for layer in convolutions} <= used  # torch sees every one of them
    torch.testing.assert_close(net.double()(x.double())[0].float(), wanted)


def test_the_c_kernels_do_not_depend_on_the_size_of_a_long(monkeypatch):
    """On Windows a long has 32 bits. Here neither the C code nor its caller may use one."""
    if kernels._library() is None:
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr(ctypes, "c_long", ctypes.c_int32)
    monkeypatch.setattr(ctypes, "c_ulong", ctypes.c_uint32)
    monkeypatch.setattr(kernels, "_shape", functools.cache(kernels._shape.__wrapped__))
    assert_like_plain(toy_supernet(DARTS, 16), torch.randn(4, 3, 16, 16), torch.rand(2, 14, 8))
    assert_winograd_like_torch(2)
    for source in Path(kernels.__file__).parent.glob("*.c"):
        assert "long" not in re.findall(r"\w+", re.sub(r"(?s)/\*.*?\*/", "", source.read_text()))
