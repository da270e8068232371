"""Tests of backends/edit_detection.py and probes.py: what a reader edits is what runs."""

import collections
import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import backends
import model_search
import operations
import stand_ins
import train_final
import train_search
from backends import digests, kernels, layers
from runtime import syntax
from runtime.backend import BackendOptions
from runtime.run_files import read_history
from runtime.spaces import DARTS, NB201
from runtime.training import Learner
from support import CELL_201, CPU, DARTS_SEARCH, ENVIRONMENT, ROOT, TRAIN_201, toy_supernet
from tools import renew_digests


def test_the_back_ends_know_todays_code():
    """If they have followed your change: PYTHONPATH=. python tools/renew_digests.py"""
    assert renew_digests.current() == digests.DIGESTS


def test_only_comments_docstrings_annotations_and_layout_are_free():
    def digest(text):
        Path("a.py").write_text(text)
        return syntax.of_file(Path("a.py"))

    plain = digest("def f(x, k=1):\n    return g(x) + k\n")
    assert plain == digest('def f(x: int, k=1) -> int:\n  """Text."""\n  return (g(x,)+k)  # text')
    for body in "g(x) - k", "g(x + k)", "k + g(x)", "g(x) + k + 0", "g(k) + x", "g(x=x) + k":
        assert digest(f"def f(x, k=1):\n    return {body}\n") != plain


COUNTING = """
import collections, json, sys
import operations, stand_ins, train_final, train_search, visualize
from support import CELL_201, DARTS_SEARCH, SEARCH, TRAIN, TRAIN_201
visualize.available, counts = bool, {}
darts = DARTS_SEARCH | {"generations": 1}
for backend in "plain", "auto":
    operations.CALLS.clear()
    for settings in darts, SEARCH | {"generations": 1}:
        train_search.search(**settings, backend=backend)
    for arch, toy in ("EvNAS_A", TRAIN), (CELL_201, TRAIN_201):
        train_final.train(**toy, arch=arch, backend=backend)
    counts[backend] = dict(operations.CALLS)
json.dump(counts, open("counts.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("files", ["operations", "model_search model"])
def test_a_line_added_to_each_forward_runs_as_often_as_on_the_plain_modules(files):
    skipped = shutil.ignore_patterns(".*", "runs", "docs", "data", "__pycache__")
    shutil.copytree(ROOT, "copy", ignore=skipped)
    with open("copy/operations.py", "a") as file:
        file.write("\nCALLS = __import__('collections').Counter()\n")
    edited = 0
    for path in (Path("copy", f"{name}.py") for name in files.split()):
        line = r'\g<0>        __import__("operations").CALLS[str(__class__)] += 1\n'
        text, count = re.subn(r"    def forward\(.*:\n", line, path.read_text())
        path.write_text(text)
        edited += count
    environment = ENVIRONMENT | {"PYTHONPATH": "tests"}
    command = [sys.executable, "-c", COUNTING]
    done = subprocess.run(command, cwd="copy", env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "fails" not in done.stdout, done.stdout + done.stderr
    counts = json.loads(Path("copy/counts.json").read_text())
    assert counts["auto"] == counts["plain"] and len(counts["plain"]) >= edited - 1  # ImageNet's


def losses(run, **settings):
    return [line["loss"] for line in read_history(Path(run(**settings)["folder"]))]


def halved(function):
    return lambda *arguments: function(*arguments) / 2


def first(net, kind):
    return next(module for module in net.modules() if type(module) is kind)


def patch_class(kind, name):
    return lambda net, patch: patch.setattr(kind, name, halved(getattr(kind, name)))


def patch_module(net, patch):
    op = first(net, operations.DilConv)
    op.forward = halved(op.forward)


def hook(kind):
    return lambda net, patch: first(net, kind).register_forward_hook(lambda *x: x[2] + 1)


def replace_module(net, patch):
    first(net, model_search.MixedOp)._ops[1][0] = nn.Sequential(nn.AvgPool2d(1), nn.Tanh())


LATE_EDITS = {
    "equation 1": patch_class(model_search.MixedOp, "forward"),
    "an operation": patch_class(operations.Chain, "forward"),
    "a layer of torch": patch_class(nn.BatchNorm2d, "forward"),
    "a helper": lambda net, patch: patch.setattr(model_search, "concat", halved(operations.concat)),
    "the step": patch_class(Learner, "backward"),
    "one module": patch_module,
    "a hook on none": hook(operations.Zero),
    "a hook on an edge": hook(model_search.MixedOp),
    "another module": replace_module,
}


@functools.cache
def late_loss_and_logits(backend, edit):
    settings = DARTS_SEARCH | {"backend": backend.replace("cuda", "auto"), "max_images": 24}
    settings |= {"batch_size": 3, "learning_rate": 1e-9, "learning_rate_min": 0}  # no drift
    flags = train_search.SearchFlags.resolve(settings)
    with pytest.MonkeyPatch.context() as patch:
        if backend == "cuda":
            stand_ins.pretend_cuda(patch)
        supernet = train_search.Supernet(flags, flags.load_data(CPU), CPU)
        genes = flags.algorithm_class.from_flags(flags, supernet.space.gene_shape).ask()
        supernet.train(genes, 0)
        assert backend != "cuda" or stand_ins.Graph.replays
        if edit:
            LATE_EDITS[edit](supernet.net, patch)
        loss = supernet.train(genes, 1).loss
        alpha, images = torch.from_numpy(genes[0]).float(), supernet.calibration
        with torch.no_grad():
            return torch.tensor(loss), supernet.backend.scorer(alpha, images)(images).clone()


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("edit", LATE_EDITS)
@pytest.mark.parametrize("backend", ["auto", pytest.param("cuda", marks=pytest.mark.slow)])
def test_an_edit_in_the_middle_of_a_run_takes_effect(edit, backend):
    wanted, unedited = late_loss_and_logits("plain", edit), late_loss_and_logits("plain", None)
    assert abs(wanted[0] - unedited[0]) + (wanted[1] - unedited[1]).abs().max() > 1e-3
    torch.testing.assert_close(late_loss_and_logits(backend, edit), wanted, atol=3e-4, rtol=0)


def test_the_rest_stays_fast_and_checked_and_one_line_says_what_does_not(monkeypatch, capsys):
    def noisy(self, x):
        return self.op(x) + torch.randn(())

    chains, chain = collections.Counter(), layers.chain
    monkeypatch.setattr(operations.DilConv, "forward", noisy, raising=False)
    monkeypatch.setattr(layers, "chain", lambda *x: chains.update([x[1]]) or chain(*x))
    train_search.search(**DARTS_SEARCH | {"generations": 1})
    output = capsys.readouterr().out
    assert output.count("any fast version: DilConv\n") == 1 and "fails" not in output
    assert chains["sep"] and not chains["dil"]
    separable = kernels.separable
    monkeypatch.setattr(kernels, "separable", lambda *x: separable(*x).flip(2))
    options = BackendOptions(CPU, (3, 8, 8), gene_shape=DARTS.gene_shape)
    assert not backends.choose(toy_supernet(DARTS, 4), options).in_use()


def test_an_edited_forward_keeps_its_attributes_and_a_hook_gets_its_own_module(monkeypatch):
    def counting(self, *arguments, forward=model_search.Network201.forward):
        self.calls += 1
        return forward(self, *arguments)

    monkeypatch.setattr(model_search.Network201, "forward", counting)
    net, hooked = toy_supernet(NB201, 2), []
    net.calls = 0
    net.cells[0].register_forward_pre_hook(lambda module, _: hooked.append(module))
    backend = backends.choose(net, BackendOptions(CPU, (3, 8, 8), gene_shape=(6, 5)))
    for _ in range(3):
        backend(torch.randn(2, 3, 8, 8), torch.randn(6, 5))
    assert net.calls == 3 and hooked == [net.cells[0]] * 3 and backend.in_use()


@pytest.mark.usefixtures("_unchecked")
def test_a_gpu_records_no_edited_loss(monkeypatch):
    def loss(self, *arguments, original=train_final.Trainer.loss):
        calls.append(1)
        return original(self, *arguments)

    stand_ins.pretend_cuda(monkeypatch)
    calls, settings = [], TRAIN_201 | {"arch": CELL_201, "epochs": 2, "orthogonal": True}
    recorded = losses(train_final.train, **settings)
    assert (replays := stand_ins.Graph.replays)
    monkeypatch.setattr(train_final.Trainer, "loss", loss)
    assert losses(train_final.train, **settings) == pytest.approx(recorded, rel=1e-4)
    assert len(calls) == 8 and stand_ins.Graph.replays == replays
