"""Tests of networks/."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import backends
import checkpoints
import evaluate
import genotypes
import model
import train_final
import utils
from runtime.backend import BackendOptions
from stand_ins import Graph, pretend_cuda
from support import CELL_201, CPU, TRAIN_201, refusal, weights
from whole_networks import muon, recipe, skeletons

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_plain_cnn_is_the_usual_six_convolutions():
    def block(C_in, C_out, pool=False):
        conv = nn.Conv2d(C_in, C_out, 3, padding=1, bias=False)
        return [conv, *[nn.MaxPool2d(2)] * pool, nn.BatchNorm2d(C_out), nn.ReLU()]

    widths = [(3, 16), (16, 32, True), (32, 32), (32, 64, True), (64, 64, True), (64, 64)]
    layers = [layer for one in widths for layer in block(*one)]
    theirs = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    ours = skeletons.Network(recipe.CONVOLUTION, "plain", "max", (16, 1), (3, 10))
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    x = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(ours(x)[0], theirs(x))
    assert evaluate.evaluate(arch="PlainCNN") == model.sizes(ours, (3, 32, 32))


def test_the_multiply_adds_of_the_mobile_skeleton_by_hand():
    def separable(side, C_in, C_out):
        return side * side * (9 * C_in + C_in * C_out)

    rest = separable(8, 16, 16) + separable(4, 16, 32) + separable(4, 32, 32)
    for stem, C, taps in ("plain", 8, 27), ("white", 24, 12):
        net = skeletons.Network(recipe.RESIDUAL, "mobile", "mean", (8, 1), (3, 10), stem)
        assert (
            model.count_madds(net, (3, 32, 32)) == 16 * 16 * C * taps + separable(8, C, 16) + rest
        )


@pytest.mark.parametrize("seed", range(12))
def test_a_cell_without_its_dead_edges_is_the_papers_cell(seed):
    cell = genotypes.derive_201(
        np.random.default_rng(seed).random((6, 5)) + np.array([0.3, 0, 0, 0, 0])
    )
    theirs, ours = model._Cell201(cell, 4).eval(), skeletons._Cell(cell, 4).eval()
    for op, (*edge, _) in zip(ours.ops, ours.edges, strict=True):
        op.load_state_dict(theirs._ops[genotypes.EDGES_201.index(tuple(edge))].state_dict())
    x = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("skeleton", skeletons.SKELETONS)
def test_the_fast_path_on_each_skeleton(skeleton):
    torch.manual_seed(0)
    net = skeletons.Network(
        genotypes.parse(CELL_201), skeleton, "quarters", (8, 2), (1, 5), "white"
    )
    errors = backends.check.errors(backends.Cpu, net, BackendOptions(CPU, (1, 19, 28)))
    assert errors["logits"] < 1e-4 and errors["gradients"] < 0.02


def test_an_orthogonalised_gradient_keeps_its_directions_and_evens_their_sizes():
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(8, 30), full_matrices=False)
    found = u.T @ muon._orthogonal(u @ torch.logspace(0, -1.3, 8).diag() @ v) @ v.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < found.diag().min() < found.diag().max() < 1.25


@pytest.mark.parametrize("second", [[0.0, 0.0, 5.0], [0.0, 0.0, float("inf")]])
def test_two_steps_of_muon_by_hand(second):
    net = torch.nn.Sequential(*(torch.nn.Conv2d(3, out, 1, bias=False) for out in (3, 1)))
    first, weight = net.parameters()
    sgd = torch.optim.SGD([first, weight], 0.1)
    sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    muon.orthogonalise(sgd, net)
    start, weight.data = first.detach().clone(), torch.tensor([2.0, 0, 0]).view_as(weight)
    for grad in ([0.0, 10.0, 0.0], second):
        first.grad, weight.grad = torch.ones_like(first), torch.tensor(grad).view_as(weight)
        sgd.step()
    # A single row's update is its direction. Three iterations take its length from 1 to 0.7207.
    length, unit = 2.8 * 0.1 * 0.7207, lambda *x: torch.tensor(x) / torch.tensor(x).norm()
    nesterov = unit(0, 0.6 * 0.6 * 10, 1.6 * 5) if second[2] == 5 else unit(0, 1.0, 0)
    expected = unit(1, -length, 0) - length * nesterov
    torch.testing.assert_close(weight.detach().flatten(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(first.detach(), start - 0.2)


def test_the_recipe_is_recorded_and_replayed(monkeypatch):
    settings = TRAIN_201 | {
        "arch": "PlainCNN",
        "batch_size": 8,
        "stem": "standard",
        "head": "quarters",
    }
    train_final.train(**settings, backend="plain", save="plain")
    pretend_cuda(monkeypatch)
    train_final.train(**settings, save="replayed")
    assert Graph.replays == 3 and utils.read_json(Path("plain/config.json"))["orthogonal"]
    torch.testing.assert_close(weights("replayed"), weights("plain"), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("channels", "kept"), [(1, 4), (3, 12), (6, 16)])
def test_whitened_patches_are_uncorrelated_and_come_in_both_signs(channels, kept):
    torch.manual_seed(0)
    x = 5 * torch.randn(200, channels, 9, 9).cumsum(1).cumsum(2).cumsum(3)
    whiten = skeletons.Whiten(channels, False)
    whiten.fit(x)
    plus, minus = whiten(x)[:, :, ::2, ::2].transpose(0, 1).flatten(1).chunk(2)
    torch.testing.assert_close(plus.cov(), torch.eye(kept), atol=0.01, rtol=0)
    torch.testing.assert_close(minus, -plus)


def test_a_standard_stem_ignores_brightness_and_nearly_contrast():
    whiten, x = skeletons.Whiten(3, True), 10 * torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(whiten(3 * x + 7), whiten(x), atol=0.03, rtol=0)
    assert not whiten(torch.ones(1, 3, 6, 6)).any()


def test_quarters_are_adaptive_pooling():
    for sides in itertools.product(range(1, 8), repeat=2):
        x = torch.randn(2, 3, *sides)
        torch.testing.assert_close(skeletons._quarters(x), nn.AdaptiveAvgPool2d(2)(x))


def test_a_stem_stays_as_it_was_fitted_and_views_need_a_safe_mirroring():
    settings = TRAIN_201 | {"arch": "PlainCNN", "stem": "white", "views": True}
    two = train_final.train(**settings, save="two")
    with pytest.raises(ValueError, match="--views would have no effect"):
        train_final.train(**settings, no_flip=True)
    one = train_final.train(**TRAIN_201 | {"epochs": 2}, arch="two", no_flip=True, save="one")
    assert two["madds"] == 2 * one["madds"]
    train_final.train(**TRAIN_201 | {"max_images": 30}, weights="two", save="tuned")
    filters = [weights(name)["layers.0.conv.weight"] for name in ("one", "two", "tuned")]
    assert filters[0].equal(filters[1]) and filters[0].equal(filters[2])
    assert filters[0][:12].equal(-filters[0][12:])
    net, x = checkpoints.load("two").net, torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(net(x)[0], net(x.flip(3))[0])
    assert "has --stem white" in refusal(train_final.main, "--weights", "two", "--stem", "plain")
