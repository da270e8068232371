"""Other operating systems, file systems and devices, as far as stand-ins can show them."""

import ctypes
import errno
import fcntl
import gc
import os
import pickle
import threading
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch

import backends
import stand_ins
import train_final
import utils
from backends import kernels
from loading import image_stream
from runtime import datasets, named_sets
from runtime.backend import BackendOptions
from runtime.batches import InputSpec
from runtime.spaces import NB201
from support import (
    CPU,
    TRAIN,
    image_folder,
    needs_two_cores,
    noise_images,
    start,
    toy_supernet,
    wait_for,
    words,
)


def stream(device=CPU, workers=0):
    origin = {"train": noise_images(1000, 3, 8, 8)}
    names = datasets.rows("train", 1000)[::100]
    images = datasets.ImageList(names, np.arange(10) % 2, np.full(10, "", object), origin)
    return image_stream.Stream(
        images, InputSpec(["a", "b"], (3, 8, 8), [0] * 3, [1] * 3), device, workers
    )


def test_linux_forks_its_loaders_whatever_pythons_default():
    assert stream(workers=1)._loader().multiprocessing_context.get_start_method() == "fork"


def test_without_fork_a_worker_is_sent_no_pixels_and_reads_the_same(monkeypatch):
    wanted = stream()._loader().dataset
    monkeypatch.setattr(image_stream, "sys", type("Mac", (), {"platform": "darwin"}))
    sent = bytes(ForkingPickler.dumps(stream(workers=1)._loader().dataset))
    assert len(sent) < 10 * 3 * 8 * 8
    received = pickle.loads(sent)
    assert all(torch.equal(received[n, 0, None][0], wanted[n, 0, None][0]) for n in range(10))


def test_apples_gpu_gets_no_copy_that_is_not_waited_for(monkeypatch):
    def to(x, *arguments, right=torch.Tensor.to, **options):
        if arguments and arguments[0] == torch.device("mps"):
            waits.append(not options.get("non_blocking"))
            return x
        return right(x, *arguments, **options)

    waits = []
    monkeypatch.setattr(torch.Tensor, "to", to)
    list(stream(torch.device("mps")).batches([torch.arange(4)]))
    assert len(waits) >= 2 and all(waits)


def test_a_file_that_windows_cannot_replace_yet_is_replaced_later(monkeypatch):
    def replace(source, target, right=os.replace):
        if time.monotonic() < closes:
            raise PermissionError(13, "Access is denied")
        right(source, target)

    closes = time.monotonic() + 0.05
    monkeypatch.setattr(os, "replace", replace)
    utils.write_atomically(Path("a"), b"new")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("a", b"new")]


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_killed_runs_lock_file_stops_nothing(number, monkeypatch):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    Path("run").mkdir()
    Path("run/.lock").write_text("123\nanother-node\n")
    assert train_final.train(**TRAIN, save="run", resume="run")["params"]


def test_a_second_run_waits_for_the_first_ones_download(monkeypatch):
    def cifar(name, root):
        events.append("begins")
        time.sleep(0.1)
        events.append("ends")
        return named_sets.shapes()

    events = []
    monkeypatch.setattr(named_sets, "cifar", cifar)
    runs = [threading.Thread(target=datasets.open_named, args=("cifar10", Path("d"))) for _ in "ab"]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert events == ["begins", "ends"] * 2


def test_kernels_that_cannot_be_loaded_do_not_blame_the_compiler(monkeypatch, capsys):
    def load(path):
        raise OSError("failed to map segment from shared object")

    monkeypatch.setenv("CC", "true")
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert kernels._library.__wrapped__() is None
    note = capsys.readouterr().err
    assert "failed to map" in note and "TMPDIR" in note and "compiler" not in note


def test_the_estimate_of_the_time_leaves_out_a_gpus_first_steps(monkeypatch, capsys):
    clock, costs = [0.0], [0.13, 0.13, 0.26, 4] + [0.03] * 396
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for cost in utils.Progress("training", 50)(costs, len(costs)):
        clock[0] += cost
    assert "about 10 min" in capsys.readouterr().out


@pytest.mark.usefixtures("_an_old_gpu")
def test_the_checks_graphs_are_gone_before_a_loader_can_fork(monkeypatch):
    def init(graph, right=stand_ins.Graph.__init__):
        right(graph)
        graphs.append(weakref.ref(graph))

    graphs = []
    monkeypatch.setattr(stand_ins.Graph, "__init__", init)
    gc.disable()
    try:
        backends.choose(toy_supernet(NB201, 2), BackendOptions(CPU, (3, 8, 8), gene_shape=(6, 5)))
        assert graphs and not any(graph() for graph in graphs)
    finally:
        gc.enable()


def others_in_session(leader):
    """The living processes that a run has started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(session) == leader != int(path.parent.name) and state != "Z":
            found.append(path)
    return found


OWN = "--preset own --dataset shapes --max_images 100 --no_flip --max_madds 0.5"


@needs_two_cores
@pytest.mark.parametrize("signal", [9, 15])
@pytest.mark.parametrize("script", ["train_search.py", "train_imagenet.py"])
def test_workers_end_with_their_parent(script, signal):
    flags = [*OWN.split(), "--finalist_steps", 100_000]
    if script == "train_imagenet.py":
        flags = words(
            TRAIN | {"dataset": image_folder("set"), "epochs": 9999, "workers": 2, "no_flip": True}
        )
    run = start(script, *flags, "--device", "cpu", "--save", "run", threads=2)
    wait_for("run/config.json", run)
    while len(others_in_session(run.pid)) < 2:
        assert run.poll() is None
        time.sleep(0.05)
    run.send_signal(signal)
    deadline = time.monotonic() + 30  # the trainings would take hours
    while others_in_session(run.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not others_in_session(run.pid)
    run.communicate()
