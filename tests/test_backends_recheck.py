"""Tests of backends/recheck.py and recorded_step.py, and of what the kernels refuse."""

import copy
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import operations
import stand_ins
import train_final
import train_search
import utils
from backends import Cpu, edit_detection, kernels, recheck
from runtime.backend import Backend, BackendOptions
from runtime.run_files import read_history
from runtime.spaces import DARTS, NB201
from runtime.training import Learner
from support import CELL_201, CPU, SEARCH, TRAIN, TRAIN_201, toy_supernet, weights

STILL = SEARCH | {"init_channels": 8, "learning_rate": 1e-6, "learning_rate_min": 0}
STEPS = TRAIN_201 | {"arch": CELL_201, "epochs": 2, "max_images": 60}
needs_kernels = pytest.mark.skipif(not kernels.available(), reason="no C compiler with OpenMP")


@pytest.fixture
def _only_rechecked(monkeypatch):
    monkeypatch.setattr("backends.check.fault", lambda *_: None)


def losses(run, **settings):
    return [line["loss"] for line in read_history(Path(run(**settings)["folder"]))]


@pytest.mark.usefixtures("_only_rechecked")
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_edit_that_nothing_watches_runs_from_the_next_generation_on(gpu, monkeypatch, capsys):
    def train(supernet, genes, generation, right=train_search.Supernet.train):
        slope[0] = 0.5 * generation
        return right(supernet, genes, generation)

    slope = [0.0]
    if gpu:
        stand_ins.pretend_cuda(monkeypatch, (7, 5))
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: F.leaky_relu(x, slope[0]))
    monkeypatch.setattr(edit_detection, "patched_in_torch", list)
    monkeypatch.setattr(train_search.Supernet, "train", train)
    plain = losses(train_search.search, **STILL, batch_size=4, backend="plain")
    assert losses(train_search.search, **STILL, batch_size=4, save="run") == pytest.approx(
        plain, abs=1e-4
    )
    assert capsys.readouterr().out.count("now differs from the modules") == 1
    assert utils.read_json(Path("run/config.json"))["fast_paths"] == ["channels last"]


@pytest.mark.usefixtures("_only_rechecked")
@pytest.mark.parametrize("settings", [STILL | {"bn": "running"}, TRAIN | {"epochs": 2}])
def test_the_comparison_changes_no_number(settings, monkeypatch, capsys):
    run = train_final.train if "epochs" in settings else train_search.search
    run(**settings, save="checked")
    assert "note" not in capsys.readouterr().out
    monkeypatch.setattr(recheck, "fault", lambda *_: None)
    run(**settings, save="unchecked")
    torch.testing.assert_close(weights("checked"), weights("unchecked"), atol=0, rtol=0)


def test_blank_images_raise_no_alarm():
    backend = Cpu(toy_supernet(NB201, 8), BackendOptions(CPU, (3, 8, 8), gene_shape=(6, 5)))
    for value in 0, 3:
        assert recheck.fault(backend, torch.full((4, 3, 8, 8), float(value))) is None


@needs_kernels
def test_a_second_derivative_is_refused():
    backend = Cpu(toy_supernet(NB201, 8), BackendOptions(CPU, (3, 8, 8), gene_shape=(6, 5)))
    alpha = torch.randn(6, 5, requires_grad=True)
    loss = backend(torch.randn(4, 3, 8, 8), alpha).square().mean()
    with pytest.raises(ValueError, match="no second derivative: use --backend plain"):
        torch.autograd.grad(loss, alpha, create_graph=True)


@needs_kernels
@pytest.mark.parametrize("place", [0, 64])
def test_batch_norm_loses_no_precision_on_an_outlier(place):
    torch.manual_seed(0)
    x, bn = 0.001 * torch.randn(16, 16, 128, 128), torch.nn.BatchNorm2d(16)
    x[0, :, place, place] = 10
    wanted = copy.deepcopy(bn).double()(x.double())
    assert (kernels.normalise(x, bn, bn.weight, bn.bias) - wanted).norm() < 1e-4 * wanted.norm()


@needs_kernels
def test_weights_of_another_shape_are_an_error_and_never_reach_c():
    net = toy_supernet(DARTS, 16)
    backend = Cpu(net, BackendOptions(CPU, (3, 8, 8), gene_shape=DARTS.gene_shape))
    op = next(x for x in net.modules() if type(x) is operations.SepConv)
    op.op[2].weight.data = torch.randn(16, 4, 1, 1)
    for kind in Backend(net, backend.options), backend:
        with pytest.raises(RuntimeError):
            kind(torch.randn(2, 3, 8, 8), torch.randn(DARTS.gene_shape))


@pytest.fixture
def _gpu(monkeypatch, _unchecked):
    stand_ins.pretend_cuda(monkeypatch, (7, 5))


@pytest.mark.usefixtures("_gpu")
def test_code_that_no_step_runs_may_change(monkeypatch, capsys):
    def build(op, *layers, right=operations.Chain.__init__):
        right(op, *layers)

    monkeypatch.setattr(Learner, "finite", lambda learner, loss: loss.item())
    monkeypatch.setattr(operations.Chain, "__init__", build)
    train_final.train(**STEPS)
    assert stand_ins.Graph.replays == 10 and "any fast version" not in capsys.readouterr().out


def weighted(weight):
    def loss(trainer, *arguments, right=train_final.Trainer.loss):
        return weight(trainer) * right(trainer, *arguments)

    return loss


@pytest.mark.usefixtures("_gpu")
def test_an_edited_step_is_recorded_on_request_and_anew_in_each_epoch(monkeypatch, capsys):
    monkeypatch.setattr(train_final.Trainer, "loss", weighted(lambda x: 1 + len(x.history)))
    train_final.train(**STEPS, save="eager")
    assert not stand_ins.Graph.replays
    train_final.train(**STEPS, backend="record_edits", save="recorded")
    assert stand_ins.Graph.replays == 8 and "note" not in capsys.readouterr().out
    torch.testing.assert_close(weights("recorded"), weights("eager"), atol=0, rtol=0)
    assert "CUDA graphs" in utils.read_json(Path("recorded/config.json"))["fast_paths"]


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("cause", ["differs from its recording", "draws random numbers in Python"])
def test_a_step_with_python_state_is_not_trusted(cause, monkeypatch, capsys):
    def weight(trainer):
        calls.append(1)
        return len(calls) if "differs" in cause else 1 + 0 * random.random()

    calls = []
    monkeypatch.setattr(train_final.Trainer, "loss", weighted(weight))
    train_final.train(**STEPS, backend="record_edits", save="run")
    assert capsys.readouterr().out.count(cause) == 1 and stand_ins.Graph.replays <= 1
    assert "CUDA graphs" not in utils.read_json(Path("run/config.json"))["fast_paths"]


@pytest.mark.usefixtures("_gpu")
def test_a_setting_that_changes_between_epochs_reaches_the_recorded_step(monkeypatch):
    def epoch(trainer, right=train_final.Trainer.epoch):
        if trainer.history:
            trainer.flags.label_smooth = 0.5
            trainer.learner.optimizer.param_groups[0]["weight_decay"] = 0.1
        return right(trainer)

    monkeypatch.setattr(train_final.Trainer, "epoch", epoch)
    recorded = losses(train_final.train, **STEPS)
    assert stand_ins.Graph.replays > 6
    assert recorded == pytest.approx(losses(train_final.train, **STEPS, backend="plain"), rel=1e-3)


def test_recording_needs_a_gpu():
    with pytest.raises(ValueError, match="record_edits needs a CUDA GPU"):
        train_final.train(**STEPS, backend="record_edits")


def test_a_patched_method_of_tensors_is_noticed(monkeypatch):
    assert not edit_detection.patched_in_torch()
    monkeypatch.setattr(Tensor, "relu", Tensor.abs, raising=False)
    assert edit_detection.patched_in_torch() == ["torch's relu"]
