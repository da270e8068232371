"""Tests of loading/mirrors.py."""

import numpy as np
import pytest
import torch

import train_final
from runtime.batches import Augmentation, InputSpec, TensorSplit
from support import CPU, TRAIN_201, loaded, noise_images, npz, refusal

pytestmark = pytest.mark.usefixtures("_unchecked")


def signs(symmetries, classes=3, arrows=False, each=45):
    """A figure for each class, with these symmetries, on noise."""
    rng = np.random.default_rng(0)
    figures = rng.random((classes, 8, 8))
    for mirrored in symmetries:
        figures = figures + mirrored(figures)
    figures = figures > np.median(figures, (1, 2), keepdims=True)
    if arrows:
        figures[0] = np.arange(8) < 3
        figures[1] = figures[0, :, ::-1]
    labels = np.arange(classes * each) % classes
    return npz((150 * figures[labels] + rng.integers(100, size=(len(labels), 8, 8))), labels)


def left_right(x):
    return x[:, :, ::-1]


EVERY_WAY = [left_right, lambda x: x[:, ::-1], lambda x: x.swapaxes(1, 2)]


@pytest.mark.parametrize(
    ("symmetries", "wanted"),
    [([], []), ([left_right], ["left-right"]), (EVERY_WAY, ["left-right", "up-down", "diagonal"])],
)
def test_it_finds_the_mirrorings_that_keep_the_class(symmetries, wanted, capsys):
    assert loaded(signs(symmetries)).spec.mirrors == wanted
    assert f"mirroring: {', '.join(wanted) or 'none'}" in capsys.readouterr().out


@pytest.mark.parametrize("arrows", [False, True])
def test_one_pair_of_arrows_among_forty_classes_forbids_it(arrows):
    assert loaded(signs([left_right], 40, arrows)).spec.mirrors == ["left-right"] * (not arrows)


def test_it_does_not_mirror_where_it_cannot_tell():
    assert loaded(signs(EVERY_WAY, each=15)).spec.mirrors == []
    assert loaded(npz(noise_images(120, 8, 8), np.arange(120) % 2)).spec.mirrors == []


def test_a_choice_can_be_forced_and_is_stored_and_used(monkeypatch):
    used, batches = [], TensorSplit.batches
    monkeypatch.setattr(
        TensorSplit, "batches", lambda *x: used.extend(one.mirrors for one in x[2:]) or batches(*x)
    )
    own = TRAIN_201 | {"arch": "ResNet", "dataset": signs([left_right]), "max_images": None}
    train_final.train(**own, save="run")
    monkeypatch.setattr("loading.mirrors.measure", None)
    train_final.train(resume="run", epochs=2)
    train_final.train(**own | {"arch": "run"})
    train_final.train(**own, mirror="up-down")
    train_final.train(**own, no_flip=True)
    assert used == [["left-right"]] * 3 + [["up-down"], []]
    assert "--mirror takes" in refusal(train_final.main, "--mirror", "sideways")


def test_three_mirrorings_give_all_eight_views():
    image, spec = torch.arange(4.0).view(1, 1, 2, 2), InputSpec([], (1, 2, 2), [0], [1])
    every_way = Augmentation(["left-right", "up-down", "diagonal"], 0, crop=False)
    x, _ = next(
        TensorSplit(image, torch.zeros(1), spec, CPU).batches([torch.zeros(200).long()], every_way)
    )
    turns = [y.rot90(k, (2, 3)) for y in (image, image.flip(3)) for k in range(4)]
    assert torch.equal(x.unique(dim=0), torch.cat(turns).unique(dim=0))
