"""Tests of backends/check.py."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backends
import genotypes
import model
import train_final
import utils
from backends import Cpu, Cuda, check, edit_detection, kernels, merged, plan
from runtime.backend import BackendOptions
from runtime.spaces import DARTS, NB201
from stand_ins import Arithmetic
from support import (
    CELL_201,
    CPU,
    ENVIRONMENT,
    SEARCH,
    TRAIN,
    TRAIN_201,
    toy_supernet,
    usable,
    weights,
)
from train_final import train
from train_search import search


@pytest.mark.parametrize("run", [search, train])
def test_after_a_wrong_gradient_the_run_is_the_plain_one(run, monkeypatch, capsys):
    def backward(ctx, grad, right=kernels._SeparableFunction.backward):
        grad_x, *rest = right(ctx, grad)
        return grad_x.flip(3), *rest

    if kernels._library() is None:
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr(kernels._SeparableFunction, "backward", staticmethod(backward))
    settings = {"dataset": "shapes", "max_images": 20, "init_channels": 16, "layers": 3}
    settings |= {"epochs": 1} if run is train else {"generations": 1, "pop_size": 2, "nodes": 2}
    run(**settings, device="cpu", save="checked")
    assert capsys.readouterr().out.count("fails on cpu (its gradients are off by") == 1
    run(**settings, device="cpu", backend="plain", save="plain")
    torch.testing.assert_close(weights("checked"), weights("plain"), atol=0, rtol=0)


def test_the_check_passes_deep_networks_but_not_a_wrong_pooling(monkeypatch):
    class Wrong(Cpu):
        def network(self):
            pools = [op for op in self.net.modules() if isinstance(op, nn.AvgPool2d)]
            return plan.twin(self.net, {op: functools.partial(shifted, op) for op in pools})

    def shifted(op, x):  # the gradient lands a pixel aside, as if the padding were forgotten
        moved = x.roll((1, 1), (2, 3))
        return op(x.detach() + moved - moved.detach())

    torch.manual_seed(0)
    net, options = (
        model.NetworkCIFAR(36, 10, 20, True, genotypes.EvNAS_A),
        BackendOptions(CPU, (3, 32, 32)),
    )
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert check.errors(Cpu, net, options)["gradients"] < check.LIMITS["gradients"] / 2
    assert "gradients" in check.fault(Wrong, net, options)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(generator, torch.get_rng_state())


def test_the_scripts_choose_the_fast_back_end(capsys):
    search(**SEARCH | {"preset": "fast"})
    search(**SEARCH, backend="auto", bn="running")
    train(**TRAIN)
    assert "fast path" not in capsys.readouterr().out
    assert (
        type(
            backends.choose(
                toy_supernet(NB201, 2), BackendOptions(CPU, (3, 8, 8), gene_shape=(6, 5))
            )
        )
        is Cpu
    )


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """Whole images. Of the check's batches only the last is compared, so that one is enough."""
    monkeypatch.setattr(check, "smaller", lambda images: images)
    monkeypatch.setattr(check, "noise", lambda options, _, right=check.noise: right(options, 3))
    monkeypatch.setattr(Cuda, "calls_to_replay", 1)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in NVIDIA's containers
    with Arithmetic():
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.slow
@pytest.mark.usefixtures("_an_old_gpu")
@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("space", "depth", "seed", "dtype"),
    [(DARTS, 8, 2, torch.float32), (NB201, 5, 0, torch.bfloat16), (NB201, 5, 1, torch.float16)],
)
def test_the_check_accepts_the_default_supernets(space, depth, seed, dtype):
    torch.manual_seed(utils.mix_seed(seed))
    options = BackendOptions(CPU, (3, 32, 32), dtype, gene_shape=space.gene_shape)
    assert check.fault(Cuda, space.supernet(16, 10, depth), options) is None
    assert torch.backends.cuda.matmul.allow_tf32


NEW_SETTING = """
import torch, backends
from runtime import spaces
from runtime.backend import BackendOptions
root = torch.backends
owners = root, root.cudnn, root.cudnn.conv, root.cuda.matmul, root.mkldnn.conv, root.mkldnn.matmul
root.fp32_precision = "tf32"
options = BackendOptions(torch.device("cpu"), (3, 8, 8), gene_shape=(6, 5))
assert type(backends.choose(spaces.NB201.supernet(2, 10, 1), options)) is backends.Cpu
assert {owner.fp32_precision for owner in owners} == {"tf32"}
root.fp32_precision = "ieee"  # the others still follow it
assert {owner.fp32_precision for owner in owners} == {"ieee"}
"""


@pytest.mark.slow
@pytest.mark.usefixtures("_an_old_gpu")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="the setting is newer")
def test_the_check_takes_and_keeps_the_new_tf32_setting():
    subprocess.run([sys.executable, "-c", NEW_SETTING], env=ENVIRONMENT, check=True)


@pytest.mark.usefixtures("_an_old_gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_check_rejects_what_is_wrong_only_in_half_precision(dtype, monkeypatch):
    def average(x, stride, right=merged._average):
        return right(x, stride) * (x.dtype == torch.float32)

    torch.manual_seed(0)
    monkeypatch.setattr(merged, "_average", average)
    options = BackendOptions(CPU, (3, 8, 8), dtype, gene_shape=NB201.gene_shape)
    assert "in half precision are off" in check.fault(Cuda, NB201.supernet(8, 10, 1), options)


@pytest.mark.usefixtures("_an_old_gpu")
def test_a_training_is_checked_in_its_own_precision_and_tells_of_skipped_steps(monkeypatch, capsys):
    checked = []
    monkeypatch.setattr(check, "fault", lambda kind, net, options: checked.append(options.dtype))
    scaler = torch.amp.GradScaler
    for scale, warnings in (2.0**40, 1), (1.0, 0):
        monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, s=scale, **k: scaler(*a, s, **k))
        train_final.train(**TRAIN_201, arch=CELL_201, precision="float16")
        assert capsys.readouterr().out.count("4 of these 4 steps overflowed") == warnings
    assert checked == [torch.float16] * 2


def test_no_finalist_trains_on_a_kind_of_layer_that_is_wrong(monkeypatch, capsys):
    """The fault is in the average's depthwise convolution, which the first finalist lacks."""
    training, wrong = [], []

    def convolve(x, weight, *arguments, right=F.conv2d):
        def garble(gradient):
            wrong.extend(training)
            return gradient.permute(0, 2, 3, 1).reshape(gradient.shape)

        y = right(x, weight, *arguments)
        if y.requires_grad and not x.is_contiguous() and weight.shape[1] == 1:
            y.register_hook(garble)
        return y

    def train_epoch(trainer, epoch, right=train_final.Trainer.train_epoch):
        training.append(trainer.flags.arch)
        right(trainer, epoch)
        cells.add(training.pop())

    cells = set()
    monkeypatch.setattr(kernels, "_library", lambda *_: None)
    monkeypatch.setattr(F, "conv2d", convolve)
    monkeypatch.setattr(edit_detection, "patched_in_torch", list)  # as if torch were at fault
    monkeypatch.setattr(train_final.Trainer, "train_epoch", train_epoch)
    own = {"preset": "own", "finalists": 2, "finalist_steps": 1, "max_madds": 0.3, "pop_size": 4}
    search(**usable(SEARCH | own), start_from=CELL_201)
    assert CELL_201 in cells and not wrong
    assert capsys.readouterr().out.count("using --backend plain") == 1
