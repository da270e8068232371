import copy
import gc
import os
import shutil
import sys
import tempfile

import pytest
import torch

import nasbench
from runtime import named_sets
from stand_ins import pretend_cuda
from support import ENVIRONMENT, ROOT, SHARED, unpack_cifar

os.environ["TRITON_INTERPRET"] = "1"  # the tests run Triton's kernels on the CPU
os.environ["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"  # for the server of forked.py
torch.set_num_threads(1)  # the networks here are too small to share out
gc.set_threshold(20_000)  # each full collection walks all of torch


def pytest_configure(config):
    """Every process would compile the C kernels anew, which takes longer than most tests."""
    if (
        "CC" not in os.environ and " " not in f"{sys.executable}{ROOT}"
    ):  # xdist's workers inherit it
        folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))
        os.environ["CC"] = ENVIRONMENT["CC"] = (
            f"{sys.executable} {ROOT}/tests/cached_cc.py {folder}"
        )


@pytest.fixture(scope="session", autouse=True)
def _large_tables_read_once():
    """Parsing NAS-Bench-201's 15,625 cells takes longer than a toy run."""

    def read(path, original=nasbench._read_csv):
        content = path.read_bytes()
        if len(content) < 500_000:
            return original(path)
        if content not in tables:
            tables[content] = original(path)
        return tables[content]

    tables = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nasbench, "_read_csv", read)
        yield


@pytest.fixture(scope="session", autouse=True)
def _shapes_drawn_once():
    """Drawing them takes longer than a toy run."""
    gc.freeze()  # all that has been imported, which a recording's collection then passes over
    shapes = named_sets.shapes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(named_sets, "shapes", lambda: copy.deepcopy(shapes))
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def cifar(shared, tmp_path_factory):
    return unpack_cifar(tmp_path_factory.mktemp("cifar"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_pictures(request, monkeypatch):
    """A toy run's pictures take longer than the run. Tests marked `pictures` keep them."""
    if "pictures" not in request.keywords:
        monkeypatch.setattr("visualize.available", lambda: False)


@pytest.fixture
def _unchecked(monkeypatch):
    """For files of many toy runs, which the check of the back end would outlast."""
    monkeypatch.setattr("backends.check.fault", lambda *_: None)
    monkeypatch.setattr("backends.recheck.fault", lambda *_: None)


@pytest.fixture
def _an_old_gpu(monkeypatch):
    pretend_cuda(monkeypatch, (7, 5))
