"""That the benchmarks run. Their timings are never asserted."""

import re

import pytest
import torch

import approximations
import check_device
import speed
from stand_ins import pretend_cuda
from support import SEARCH
from train_search import search


def run_check(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["check_device.py", "--device", "cpu", "--toy", *arguments])
    check_device.main()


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


def test_the_timings_run(capsys):
    speed.report(speed.Setup(torch.device("cpu"), toy=True), ["nb201", "final", "small", "loader"])
    output = capsys.readouterr().out
    for line in "nb201 scoring", "nb201 training", "final training", "loader":
        assert line in output


def test_a_replayed_race(monkeypatch, capsys):
    search(**SEARCH, save="run")
    monkeypatch.setattr("sys.argv", ["approximations.py", "run", "--cells", "6", "--races", "2"])
    approximations.main()  # with fewer images than a first round, a race is exact
    assert "is the best in 100 %" in capsys.readouterr().out
    right = approximations.np.zeros((4, 4096), bool)
    right[0, :1024] = right[1, :1000] = right[2, 1024:] = True  # the best starts worst
    assert approximations.replay(right)[0] == pytest.approx(50)
