"""Tests of benchmarks/."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import approximations
import check_device
import memory
import model
import speed
import timings
from stand_ins import pretend_cuda
from support import CPU, ROOT, SEARCH
from train_search import SearchFlags, search
from whole_networks.designs import Designs


@pytest.mark.slow
@pytest.mark.usefixtures("_an_old_gpu")
@pytest.mark.parametrize("command", memory.COMMANDS)
def test_the_default_runs_stay_on_the_device_and_within_the_manuals_memory(command):
    pytest.importorskip("triton")
    manual = (ROOT / "docs/measurements.md").read_text("utf-8")
    stated = float(re.search(rf"\| `{command}` \| ([\d.]+)", manual)[1])
    needed, faults = memory.trace(command)
    assert not faults and 0.8 * stated < needed <= stated


@pytest.mark.usefixtures("_an_old_gpu")
def test_the_trace_notices_a_tensor_on_the_cpu_and_a_wait():
    with memory.Trace() as trace:
        x = torch.ones(250, device="meta") * torch.ones(())
        torch.ones(1).item()
    assert {"aten.mul.Tensor", "aten._local_scalar_dense.default"} <= trace.faults.keys()
    assert trace.peak >= 2 * x.nbytes > trace.now


def run_check(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["check_device.py", "--device", "cpu", "--toy", *arguments])
    check_device.main()


@pytest.mark.slow
def test_the_device_check_passes_on_the_cuda_back_end(monkeypatch, capsys):
    pretend_cuda(monkeypatch)
    steps, quick = check_device.steps, ("average pooling", "NAS-Bench-201 supernet", "EvNAS_A")
    quick += ("a failed recording",)
    monkeypatch.setattr(check_device, "steps", lambda *a: (s for s in steps(*a) if s[0] in quick))
    run_check(monkeypatch, "--only")
    output = capsys.readouterr().out
    assert set(re.findall(r"^ok +(.*?):", output, re.MULTILINE)) == set(quick)
    assert output.count("going on without CUDA graphs") == 1  # after the recording that must fail


def test_the_device_check_fails_or_runs_out_of_time_aloud(monkeypatch, capsys):
    steps = check_device.steps
    monkeypatch.setattr(check_device, "steps", lambda *a: list(steps(*a))[3:4])
    monkeypatch.setattr("backends.plan.linear", lambda mean, variance, *_: (variance, mean))
    with pytest.raises(SystemExit, match="1 checks failed"):
        run_check(monkeypatch, "--only")
    assert "FAILED NAS-Bench-201 supernet: scored logits" in capsys.readouterr().out
    run_check(monkeypatch, "--only", "--minutes", "0.1")
    assert "NOT RUN NAS-Bench-201 supernet" in capsys.readouterr().out


def test_the_timings_do_the_work_and_report_their_clock(monkeypatch, capsys):
    """By this clock a pass through a network takes a second, so a rate is its images a pass."""
    passes, setup = [], speed.Setup(torch.device("cpu"), toy=True)

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and module.in_features != 768:  # not the auxiliary
            passes.append(len(output))

    monkeypatch.setattr("backends.check.fault", lambda *_: None)
    monkeypatch.setattr("timings.time", SimpleNamespace(perf_counter=lambda: len(passes)))
    with torch.nn.modules.module.register_module_forward_hook(count):
        speed.report(setup, ["nb201", "final", "small", "own"])
    output = capsys.readouterr().out
    for name in "nb201", "final", "small", "own":
        assert re.search(rf"{name} training .*: 1.0x .* baseline 4 .* evnas 4 ", output)
    # 32 images in batches of 16; and ours has four more passes, to calibrate.
    assert re.search(r"nb201 scoring .* baseline 16 .* evnas 5.333 ", output)


def test_the_baselines_own_network_is_the_presets_default():
    flags = SearchFlags.resolve({"preset": "own", "dataset": "shapes", "image_size": 32})
    designs, setup = Designs(flags, flags.load_data(CPU)), speed.Setup(CPU)
    ours, _ = designs.network(designs.member(designs.default._replace(views=False)))
    timed, theirs = setup.final_flags("own").blueprint().build(10, 3), setup.plain("own")[0]
    assert str(timed) == str(ours)
    assert model.sizes(theirs, (3, 32, 32)) == model.sizes(ours, (3, 32, 32))


def test_the_loaders_timing_reads_every_image_in_each_pass(monkeypatch):
    """By this clock a pass takes a second, so both rates are the number of training images."""

    def counting(loader, original=torch.utils.data.DataLoader.__iter__):
        for images, labels in original(loader):
            shapes.append(tuple(images.shape))
            yield images, labels

    shapes, clock = [], itertools.count()
    Path("set").mkdir()
    timings.write_jpegs("set", 6, (64, 48))
    monkeypatch.setattr("timings.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(torch.utils.data.DataLoader, "__iter__", counting)
    for ours in False, True:
        shapes.clear()
        rates = timings.loader_rates(speed.Setup(CPU, toy=True), "set", ours)
        assert rates.tolist() == [6] * 3 and shapes == [(6, 3, 224, 224)] * 4


def test_a_replayed_race(monkeypatch, capsys):
    search(**SEARCH, save="run")
    monkeypatch.setattr("sys.argv", ["approximations.py", "run", "--cells", "6", "--races", "2"])
    approximations.main()  # with fewer images than a first round, a race is exact
    assert "is the best in 100 %" in capsys.readouterr().out
    right = approximations.np.zeros((4, 4096), bool)
    right[0, :1024] = right[1, :1000] = right[2, 1024:] = True  # the best starts worst
    assert approximations.replay(right)[0] == pytest.approx(50)


@pytest.mark.parametrize("kind", timings.PATHS)
def test_the_baseline_runs_the_same_path(kind):
    setup, (space, path) = speed.Setup(torch.device("cpu"), toy=True), timings.path_of(kind)
    theirs, _ = setup.plain(kind)
    ours = setup.fitness(space, 8, 2, sampling="uniform", backend="plain").net
    ours.load_state_dict(theirs.supernet.state_dict())
    x = torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(theirs(x), ours(x, torch.Tensor(path)), atol=1e-4, rtol=0)
    assert timings.our_training(setup, kind, 4) > 0
