"""Tests of backends/replay.py."""

import pytest
import torch

from backends import replay
from stand_ins import Graph

pytestmark = pytest.mark.usefixtures("_an_old_gpu")


def test_the_graphs_share_a_pool_and_no_eager_step_runs_beside_it():
    def work(x):
        beside.append(len(step.recordings) if not torch._C._len_torch_dispatch_stack() else 0)
        return 2 * x

    beside, step = [], replay.Replayed(work, None)
    for size in [96, 96, 96, 96, 80] * 4:
        assert torch.equal(step(torch.ones(size)), torch.full((size,), 2.0))
    first, second = (graph for graph, *_ in step.recordings.values())
    assert first.pool() is second.pool() and not any(beside)


def test_a_failed_recording_drops_the_others_of_its_stream():
    step = replay.Replayed(lambda x: x * (x.sum().item() if len(x) == 80 else 80), lambda _: None)
    for size in [96, 96, 96, 80] * 3:
        step(torch.ones(size))
    replays = Graph.replays
    assert step(torch.ones(96))[0] == 80 and Graph.replays == replays > 0
