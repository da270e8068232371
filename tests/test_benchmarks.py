"""That the benchmarks run. Their timings are never asserted."""

import re

import pytest

import approximations
import check_device
from support import SEARCH
from train_search import search


def test_the_device_check_passes_on_the_cpu_and_times_everything(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["check_device.py", "--device", "cpu", "--toy"])
    check_device.main()
    output = capsys.readouterr().out
    assert len(re.findall(r"^ok ", output, re.MULTILINE)) == 16
    for line in "darts scoring", "nb201 training", "final training", "--race", "the archive":
        assert line in output


def test_the_device_check_can_fail(monkeypatch):
    monkeypatch.setattr("folding._linear", lambda bn, weight=1.0: (bn.running_var, bn.running_mean))
    errors = check_device.network_errors(check_device.torch.device("cpu"), "nb201")
    assert [error < limit for _, error, limit in errors] == [True, True, False, False, False]


def test_a_replayed_race(monkeypatch, capsys):
    search(**SEARCH, save="run")
    monkeypatch.setattr("sys.argv", ["approximations.py", "run", "--cells", "6", "--races", "2"])
    approximations.main()  # with fewer images than a first round, a race is exact
    assert "is the best in 100 %" in capsys.readouterr().out
    right = approximations.np.zeros((4, 4096), bool)
    right[0, :1024] = right[1, :1000] = right[2, 1024:] = True  # the best starts worst
    assert approximations.replay(right)[0] == pytest.approx(50)
