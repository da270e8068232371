"""Tests of backends/cuda.py, merged.py and fused.py, on a CPU: see stand_ins.py."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import backends
import genotypes
import model_search
import operations
import train_final
import train_imagenet
import train_search
import utils
from backends import Cuda, merged, plan, replay
from check_device import interrupted_and_resumed
from model_search import calibrate
from runtime import devices
from runtime.backend import Backend, BackendOptions
from runtime.run_files import load_tensors, read_history
from runtime.spaces import DARTS, NB201
from runtime.training import Batch
from search_extras import racing
from stand_ins import Dispatched, Graph, pretend_cuda
from support import (
    CELL_201,
    CPU,
    DARTS_SEARCH,
    ENVIRONMENT,
    SEARCH,
    TRAIN,
    TRAIN_201,
    load_data,
    weights,
)
from train_search import SearchFlags, search

pytestmark = [pytest.mark.usefixtures("_cuda"), pytest.mark.slow]
spaces = pytest.mark.parametrize("space", [DARTS, NB201], ids=lambda space: space.name)
SIZES = [(8, (31, 45)), (16, (16, 16)), (24, (28, 28))]


@pytest.fixture
def _cuda(monkeypatch):
    pretend_cuda(monkeypatch)


@pytest.fixture
def fused(monkeypatch):
    pytest.importorskip("triton")
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder as builder

    from backends import fused

    # The interpreter's time goes by the program, and by patching Triton anew in every call.
    monkeypatch.setattr(fused, "_TILE", 2**15)
    for kernel in list(vars(fused.fused_kernels).values()):
        if getattr(kernel, "__name__", "")[:1] == "_" and hasattr(kernel, "rewrite"):
            monkeypatch.setattr(fused.fused_kernels, kernel.__name__, kernel.rewrite())
    monkeypatch.setattr(tl, "zeros", lambda shape, dtype: tl.full(shape, 0, dtype))
    monkeypatch.setattr(tl, "zeros_like", lambda x: tl.full(x.shape, 0, x.dtype))
    # It also works out overflow checks, which it only asserts when debugging.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    return fused


def supernet(space, width):
    torch.manual_seed(0)
    return space.supernet(width, 10, 3 if space is DARTS else 1)


def error(ours, plain):
    return float((ours.detach().float() - plain.detach()).norm() / plain.detach().norm())


def assert_merged_is_plain(net, images, alpha):
    results, before = [], {key: x.clone() for key, x in net.state_dict().items()}
    for kind in Backend, Cuda:
        net.load_state_dict(before)
        backend = kind(net, BackendOptions(CPU, (), bn="running")).train()
        logits = backend(images, alpha)
        loss = F.cross_entropy(logits, torch.arange(len(images)))
        running = [x.clone() for x in net.buffers() if x.is_floating_point()]
        results.append((logits, torch.autograd.grad(loss, list(net.parameters())), running))
    assert backend.merges
    (logits, grads, running), (our_logits, our_grads, our_running) = results
    torch.testing.assert_close(our_logits, logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(our_running, running, atol=1e-5, rtol=1e-4)
    for ours, plain in zip(our_grads, grads, strict=True):
        assert (ours - plain).norm() <= 0.02 * plain.norm() + 1e-6


def assert_fused_is_plain(fused, net, images, alpha, count=2):
    images = images.contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        calibrate(net, images, alpha)
        plain = net(images[:count], alpha)
        ours = fused.score(net, fused.fold(net, plan.plans(net), alpha), images[:count])
    assert error(ours, plain) < 1e-2


@spaces
@pytest.mark.parametrize(("width", "sides"), SIZES)
def test_the_merged_pass_is_the_plain_one(space, width, sides):
    net = supernet(space, width)
    assert_merged_is_plain(net, torch.randn(3, 3, *sides), 3 * torch.rand(space.gene_shape))


@pytest.mark.parametrize(
    ("space", "width", "sides"),
    [*((NB201, *size) for size in SIZES), (DARTS, 8, (11, 14))],
)
def test_the_triton_scorer_is_the_plain_one(fused, space, width, sides, monkeypatch):
    if width == 24:  # as for much wider networks, whose matrices are taken in parts
        monkeypatch.setattr(fused, "_MATRIX", 64 * 128)
    if space is DARTS:  # the interpreter's time goes by the edges
        space = SearchFlags.resolve({"nodes": 3}).search_space
    torch.manual_seed(0)
    net = space.supernet(width, 10, 1 if space is NB201 else 3)
    images, alpha = torch.randn(6, 3, *sides), 3 * torch.rand(space.gene_shape)
    assert_fused_is_plain(fused, net, images, alpha, count=2 if width == 8 else 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wide_darts_supernet_and_an_image_that_overflows_in_its_first_cell(fused, monkeypatch):
    monkeypatch.setattr(fused, "_MATRIX", 64 * 128)
    torch.manual_seed(0)
    net, alpha = model_search.Network(24, 10, 2, nodes=2), torch.rand(2, 5, 8)
    calibrate(net, images := torch.randn(16, 3, 8, 8), alpha)
    images = torch.stack([images[0], 3e4 * images[0]]).contiguous(memory_format=torch.channels_last)
    usual, bright = fused.score(net, fused.fold(net, plan.plans(net), alpha), images)
    assert error(usual, net(images, alpha)[0]) < 1e-2 and not bright.isfinite().all()


@pytest.mark.parametrize("nodes", [2, 3, 5, 6])
def test_the_merged_pass_with_other_numbers_of_nodes(nodes):
    """In float64, since on maps this small one ReLU that rounding flips moves a gradient."""
    torch.manual_seed(nodes)
    net = model_search.Network(8, 10, 3, nodes=nodes).double()
    alpha = 3 * torch.rand(2, nodes * (nodes + 3) // 2, 8)
    assert_merged_is_plain(net, torch.randn(6, 3, 8, 8).double(), alpha)


@pytest.fixture
def trained(shared):
    """A fully trained supernet, and photographs."""
    net = model_search.Network201(16, 10, 5)
    net.load_state_dict(load_tensors(shared / "data/nb201_supernet_cifar10.pt"))
    flags = SearchFlags.resolve({"dataset": shared / "data/imagenette_mini", "max_images": 20})
    images = load_data(flags, CPU, "nb201", 0.8).splits["train"]
    return net, next(images.batches([torch.arange(8)]))[0]


def test_both_on_a_trained_supernet(fused, trained):
    alpha = torch.from_numpy(NB201.encode(genotypes.parse(CELL_201))).float()
    assert_merged_is_plain(*trained, alpha)
    assert_fused_is_plain(fused, *trained, alpha, count=1)


@pytest.mark.parametrize(("architecture", "size"), [(80, [8, 2, 8, 6]), (120, [16, 8, 32, 32])])
def test_every_kernel_compiles(fused, architecture, size, cache):
    """The second case is the default supernets."""
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    environment["TRITON_CACHE_DIR"] = str(
        cache.mkdir("triton")
    )  # so only a change is compiled again
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, *map(str, [architecture, *size])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"halves", "node", "node_201"}


class Counted:
    launches = 0

    def __getitem__(self, grid):
        return self

    def __call__(self, *arguments, **options):
        self.launches += 1


@pytest.mark.parametrize("space", ["darts", "nb201"])
def test_the_fast_paths_dispatch_far_fewer_operations_than_the_modules(fused, space, monkeypatch):
    """A GPU waits for Python at each one, so their number decides its speed."""

    def dispatched(backend):
        run = scorer(space=space, layers=8, num_cells=5, precision="float16", backend=backend)
        run.learner.scaler = torch.amp.GradScaler("cpu", enabled=False)  # as in bfloat16
        images, alpha, one = run.calibration[:2], torch.rand(run.space.gene_shape), torch.ones(())
        logits_of = run.backend.scorer(alpha, images)
        with Dispatched() as scoring:
            logits_of(images)
        run.net.train()
        with Dispatched() as training:
            run.learner.step(0 * one, alpha, Batch(one, [(images, torch.arange(2))]))
        return len(scoring.calls), len(training.calls)

    kernel = Counted()
    for name in "halves", "node", "node_201":
        monkeypatch.setattr(fused.fused_kernels, name, kernel)
    monkeypatch.setattr(backends.check, "fault", lambda *_: None)
    monkeypatch.setattr(Cuda, "records", lambda backend: False)
    (scoring, training), (plain_scoring, plain_training) = map(dispatched, ["auto", "plain"])
    assert kernel.launches and scoring + kernel.launches < plain_scoring / 8
    assert training < 0.6 * plain_training


def scorer(**settings):
    flags = SearchFlags.resolve(SEARCH | {"layers": 3} | settings)
    data = load_data(flags, CPU, flags.space, flags.train_portion)
    return train_search.Supernet(flags, data, CPU)


STEPS = SEARCH | {"batch_size": 10}
RUNS = {
    "nb201": (search, STEPS | {"max_images": 90, "generations": 3, "mutate_rate": 1}),
    "darts": (
        search,
        DARTS_SEARCH | {"batch_size": 10, "max_images": 70},
    ),
    "racing": (search, STEPS | {"max_images": 90, "race": True, "bn": "running", "accumulate": 2}),
    "batch": (search, STEPS | {"max_images": 90, "bn": "batch", "eval_batch_size": 9}),
    "final": (train_final.train, TRAIN | {"max_images": 45, "epochs": 4, "drop_path_prob": 0.5}),
    "float16": (
        train_final.train,
        TRAIN_201 | {"max_images": 45, "epochs": 3, "arch": CELL_201, "precision": "float16"},
    ),
    "imagenet": (
        train_imagenet.train,
        TRAIN | {"max_images": 45, "epochs": 2, "image_size": 32, "workers": 0, "accumulate": 2},
    ),
}


def eagerly(run, settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Cuda, "records", lambda backend: False)
        return run(**settings, save="eager")["folder"]


@pytest.mark.parametrize("name", RUNS)
def test_a_replayed_and_resumed_run_is_the_eager_one(name, monkeypatch, capsys):
    run, settings = RUNS[name]
    monkeypatch.setattr(racing, "_FEWEST_IMAGES", 10)
    monkeypatch.setattr(backends.check, "fault", lambda *_: None)  # it has its own tests
    eager = eagerly(run, settings, monkeypatch)
    assert Graph.replays == 0
    history = interrupted_and_resumed(run, "replayed", **settings)
    assert Graph.replays > 0 and "note: going" not in capsys.readouterr().out
    torch.testing.assert_close(weights("replayed"), weights(eager), atol=0, rtol=0)
    for key in "loss", "population", "top1":
        assert [line.get(key) for line in history] == [
            line.get(key) for line in read_history(Path(eager))
        ]


def test_the_stand_in_catches_a_rate_passed_as_a_float(monkeypatch):
    def step_of(backend, learner, memory_probe):
        @backend.replayed
        def baked(setting, size, images, labels):
            return learner.step(rates[-1], setting, Batch(size, [(images, labels)]))

        def step(rate, setting, batch):
            rates.append(float(rate))
            return baked(setting, batch.size, *batch.parts[0])

        return step

    rates = []
    run, settings = train_final.train, TRAIN_201 | {"arch": CELL_201, "epochs": 2}
    monkeypatch.setattr(Cuda, "step_of", step_of)
    eager, replayed = eagerly(run, settings, monkeypatch), run(**settings)["folder"]
    first, second = (read_history(Path(folder)) for folder in (eager, replayed))
    assert first[0]["loss"] == second[0]["loss"]  # the rate has not changed yet
    assert error(*(weights(folder)["classifier.weight"] for folder in (replayed, eager))) > 1e-3


def test_the_all_reduce_stays_outside_the_recording(monkeypatch):
    def total(x):  # as if the other process had the same images
        reduced.append(x.sum().item())  # which no recording allows
        return x.mul_(2)

    for name, stand_in in ("world_size", lambda: 2), ("total", total), ("copy_from_main", list):
        monkeypatch.setattr(devices, name, stand_in)
    monkeypatch.setattr(devices, "gather", lambda value: [value] * 2)
    monkeypatch.setenv("RANK", "0")
    for name in "runtime.devices.process_group", "runtime.devices.main_first":
        monkeypatch.setattr(name, contextlib.nullcontext)
    # Steps of 10 and of 9 images both give the first process 5, but divide the loss differently.
    settings, reduced = TRAIN_201 | {"arch": CELL_201, "max_images": 39, "epochs": 2}, []
    eager, calls = eagerly(train_final.train, settings, monkeypatch), len(reduced)
    replayed = train_final.train(**settings)["folder"]
    assert Graph.replays >= 6 and reduced[:calls] == reduced[calls:]
    torch.testing.assert_close(weights(replayed), weights(eager), atol=0, rtol=0)


def add_operation(monkeypatch, build):
    monkeypatch.setitem(operations.OPS, "avg_pool_3x3", build)


@pytest.mark.parametrize("case", ["Triton", "own operation", "no Triton", "sm_75", "--bn batch"])
def test_what_triton_cannot_take_is_scored_by_torch(case, fused, monkeypatch, capsys):
    if case == "own operation":
        add_operation(monkeypatch, lambda C, stride, affine: torch.nn.Tanh())
    if case == "no Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "backends.fused")
        monkeypatch.delattr(backends, "fused")
    if case == "sm_75":
        pretend_cuda(monkeypatch, (7, 5))
    settings = {"bn": "batch" if case == "--bn batch" else "frozen", "eval_batch_size": 7}
    ours, plain = scorer(precision="float16", **settings), scorer(backend="plain", **settings)
    assert type(ours.backend) is Cuda and ours.backend.fuses == (case == "Triton")
    Graph.replays, images = 0, plain.calibration
    for alpha in 3 * torch.rand(4, 6, 5):
        with torch.no_grad(), ours.backend.options.autocast():
            logits = ours.backend.scorer(alpha, images)(images[:4])
    assert Graph.replays >= 2 and ("note:" in capsys.readouterr().out) == (case == "no Triton")
    assert error(logits, plain.backend.scorer(alpha, images)(images[:4])) < 0.02


def test_a_candidate_that_overflows_is_scored_in_float32(fused):
    ours, plain = scorer(precision="float16", max_images=200), scorer(max_images=200)
    for run in ours, plain:
        run.net.stem[1].weight.data.fill_(1e6)
    alpha = torch.rand(6, 5)
    with torch.no_grad():
        assert not ours.backend.scorer(alpha, ours.calibration)(ours.calibration).isfinite().all()
    assert ours.count_correct(alpha, 0, 40) == plain.count_correct(alpha, 0, 40) > 0


@pytest.mark.parametrize("fault", ["gradient", "compile", "recording", "own operation"])
def test_a_fault_costs_only_its_own_part(fault, fused, monkeypatch, capsys):
    class Reads(torch.nn.Module):
        def forward(self, x):
            return x / x.abs().max().item()

    def fail(*arguments, **options):
        raise RuntimeError("it failed\nat length")

    def average(x, stride, right=merged._average):
        return right(x, stride).detach() + (x - x.detach())

    parts = graphs, merging, triton = ["CUDA graphs", "the merged pass", "the Triton scorer"]
    if fault != "compile":  # the interpreter is slow, and these do not concern Triton
        pretend_cuda(monkeypatch, (7, 5))
        parts.pop()
    cause, lost = "it failed", {"gradient": merging, "compile": triton}.get(fault, graphs)
    if fault == "gradient":
        monkeypatch.setattr(merged, "_average", average)
        cause = "its gradients are off by"
    elif fault == "compile":
        monkeypatch.setattr(fused.fused_kernels.node_201, "run", fail)
    elif fault == "recording":
        monkeypatch.setattr(torch.cuda, "graph", fail)
    else:
        add_operation(monkeypatch, lambda C, stride, affine: Reads())
        monkeypatch.setattr(
            backends.edit_detection, "is_known", lambda thing: True
        )  # so that it is tried
        cause, parts = "stream is capturing", [graphs]  # the others take only the papers' cells
    search(**SEARCH | {"generations": 1, "pop_size": 2}, precision="float16", save="run")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("note"))
    assert cause in line and f"without {lost}" in line and Cuda.PARTS[lost] in line
    ran = utils.read_json(Path("run/config.json"))["fast_paths"]
    assert ran == ["channels last", *(part for part in parts if part != lost)]


def test_a_recording_that_fails_after_the_check_goes_on_eagerly(monkeypatch, capsys):
    def clip(*arguments, right=torch.nn.utils.clip_grad_norm_):
        right(*arguments).item()

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip)
    monkeypatch.setattr(backends.edit_detection, "is_known", lambda thing: True)  # so it is tried
    for precision in "float32", "float16":
        settings = TRAIN_201 | {"arch": CELL_201, "grad_clip": 5, "precision": precision}
        folder = train_final.train(**settings)["folder"]
        assert capsys.readouterr().out.count("note: going on without CUDA graphs") == 1
        assert "CUDA graphs" not in utils.read_json(Path(folder, "config.json"))["fast_paths"]
        eager = eagerly(train_final.train, settings, monkeypatch)
        torch.testing.assert_close(weights(folder), weights(eager), atol=0, rtol=0)
        os.rename(eager, precision)


def test_each_shape_has_a_graph_until_there_is_no_room():
    double = replay.Replayed(lambda x: 2 * x, None)
    for size in np.random.default_rng(0).integers(1, 5, 60):
        x = torch.randn(size)
        assert torch.equal(double(x), 2 * x)
    assert len(double.recordings) == 2 and Graph.replays > 10
