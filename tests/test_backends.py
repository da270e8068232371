"""The CPU back end against the plain definition, and what holds for every back end."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backends
import genotypes
import model
import model_search
import operations
from backends import Cpu, Cuda, check, kernels, plan
from runtime.spaces import DARTS, NB201
from runtime.training import Backend, Work
from stand_ins import Dispatched, pretend_cuda
from support import ENVIRONMENT, ROOT, SEARCH, TRAIN, weights
from train_final import train
from train_search import SearchFlags, search

CPU = torch.device("cpu")
WORK = Work(CPU, (3, 16, 16))
spaces = pytest.mark.parametrize("space", [DARTS, NB201], ids=lambda space: space.name)


def supernet(space, width):
    torch.manual_seed(0)
    return space.supernet(width, 10, 4 if space is DARTS else 1)


def assert_like_plain(net, x, *alpha):
    """Logits, gradients and statistics of a training pass, and then a supernet's scorer."""
    plain, ours = Backend(copy.deepcopy(net), WORK), Cpu(net, WORK)
    logits = [backend(x, *alpha) if alpha else backend(x)[0] for backend in (ours, plain)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    sum(F.cross_entropy(y, torch.arange(len(x))) for y in logits).backward()
    for (key, p), q in zip(plain.named_parameters(), ours.parameters(), strict=True):
        assert (q.grad - p.grad).norm() <= 0.02 * p.grad.norm() + 1e-6, key
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    if alpha:
        with torch.no_grad():
            scorers = [backend.scorer(*alpha, x) for backend in (ours, plain)]
            for images in torch.randn_like(x), x[:1]:
                torch.testing.assert_close(*(one(images) for one in scorers), atol=1e-4, rtol=0)


@spaces
@pytest.mark.parametrize(  # below, at and beside the kernels' vector width
    ("width", "size"), [(4, (16, 16)), (16, (9, 13)), (16, (31, 10)), (20, (16, 16))]
)
def test_supernets(space, width, size):
    net = supernet(space, width)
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
        (supernet(DARTS, 2), [torch.rand(2, 14, 8)]),
        (supernet(NB201, 2), [torch.rand(6, 5)]),
        (model.NetworkCIFAR(2, 10, 3, True, genotypes.EvNAS_A), []),
        (model.Network201(2, 10, 1, genotypes.Genotype201(("avg_pool_3x3",) * 6)), []),
    ):
        before = [(type(module), set(vars(module))) for module in net.modules()]
        backend = kind(net, WORK)
        with Dispatched() as seen:
            backend(x, *alpha)[0].sum().backward()
        paddings = [args[4] for op, args in seen.calls if "avg_pool2d_backward" in str(op)]
        assert not np.any(paddings)
        assert before == [(type(module), set(vars(module))) for module in net.modules()]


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


@pytest.mark.parametrize("seed", range(8))
def test_any_nodes_and_operations(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(operations.OPS))[: rng.integers(2, 6)].tolist()
    given = {"space": "darts" if seed < 5 else "nb201", "nodes": 2 + seed % 5, "primitives": names}
    space = SearchFlags.resolve(given).search_space
    torch.manual_seed(seed)
    net = space.supernet(8, 10, 3 if seed < 5 else 1)
    assert_like_plain(net, torch.randn(4, 3, 12, 12), 3 * torch.rand(space.gene_shape))
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(Cuda, "replayed", Cpu.replayed)
    assert check.fault(Cuda, net, Work(CPU, (3, 8, 8), gene_shape=space.gene_shape)) is None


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
    use_compiler(monkeypatch, f"cc {options}")  # it splits vectors wider than this processor's
    assert kernels._library().lanes() == lanes
    net = supernet(DARTS, 12 if lanes == 16 else 16)  # 12 doubles to 24, and then to three vectors
    assert_like_plain(net, torch.randn(3, 3, 12, 20), torch.rand(2, 14, 8))


def test_without_a_compiler_there_is_one_notice_and_the_same_results(monkeypatch, capsys):
    use_compiler(monkeypatch, "no-such-compiler")
    assert_like_plain(supernet(DARTS, 16), torch.randn(4, 3, 16, 16), torch.rand(2, 14, 8))
    assert capsys.readouterr().err.count("\n") == 1


def test_the_kernels_compile_wherever_openmp_does():
    trivial = subprocess.run("echo 'int main(){}' | cc -fopenmp -xc - -o main", shell=True)
    assert (kernels._library() is not None) == (trivial.returncode == 0)


@pytest.mark.parametrize("run", [search, train])
def test_after_a_wrong_gradient_the_run_is_the_plain_one(run, monkeypatch, capsys):
    def backward(ctx, grad, right=kernels._SeparableFunction.backward):
        grad_x, *rest = right(ctx, grad)
        return grad_x.flip(3), *rest

    if kernels._library() is None:
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr(kernels._SeparableFunction, "backward", staticmethod(backward))
    settings = {"dataset": "shapes", "max_images": 20, "init_channels": 16, "layers": 3}
    settings |= {"epochs": 1} if run is train else {"generations": 1, "pop_size": 2}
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
    net, work = model.NetworkCIFAR(36, 10, 20, True, genotypes.EvNAS_A), Work(CPU, (3, 32, 32))
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert check.errors(Cpu, net, work)["gradients"] < check.LIMITS["gradients"] / 2
    assert "gradients" in check.fault(Wrong, net, work)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(generator, torch.get_rng_state())


def test_the_scripts_choose_the_fast_back_end(capsys):
    search(**SEARCH | {"preset": "fast"})
    search(**SEARCH, backend="auto", bn="running")
    train(**TRAIN)
    assert "fast path" not in capsys.readouterr().out
    assert type(backends.choose(supernet(NB201, 2), Work(CPU, (3, 8, 8), gene_shape=(6, 5)))) is Cpu


WAITING = """
import os, queue, time, torch
from backends import threads
torch.set_num_threads(2)
x, answers = torch.zeros(2**17), queue.Queue()
x.add_(1)
threads._crowded = answers.get
threads.sleep_when_crowded()
for crowded in True, False, True:
    answers.put(crowded)
    time.sleep(0.5)
    print(len(os.listdir("/proc/self/task")), int(x.add_(1).mean()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only there")
def test_sleeping_threads_come_and_go_with_a_crowd_and_let_a_process_work_and_end():
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", WAITING], env=environment, timeout=100)
    crowded, alone, again = [[*map(int, line.split())] for line in output.splitlines()]
    assert crowded[0] == again[0] > alone[0] and (crowded[1], alone[1], again[1]) == (2, 3, 4)


def test_calibration_averages_over_all_the_images():
    net, x = supernet(DARTS, 4), torch.randn(48, 3, 8, 8) + torch.arange(48).view(-1, 1, 1, 1)
    conv, bn = net.stem
    bn.running_mean.fill_(torch.nan)
    model_search.calibrate(net, x, torch.rand(DARTS.gene_shape))
    torch.testing.assert_close(bn.running_mean, conv(x).mean((0, 2, 3)), atol=1e-4, rtol=1e-4)
    assert bn.momentum == 0.1


def test_a_network_stays_plain_after_training_on_the_kernels():
    """A C call left in it would neither export nor take float64."""
    torch.manual_seed(0)
    net, x = model.NetworkCIFAR(16, 10, 3, False, genotypes.EvNAS_A), torch.randn(2, 3, 8, 8)
    Cpu(net, WORK)(x)[0].sum().backward()
    with Dispatched() as seen:
        wanted = net.eval()(x)[0]
    convolutions = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d)]
    used = {id(args[1]) for op, args in seen.calls if op is torch.ops.aten.convolution.default}
    assert {id(layer.weight) for layer in convolutions} <= used  # torch sees every one of them
    torch.testing.assert_close(net.double()(x.double())[0].float(), wanted)
