"""Tests of train_imagenet.py."""

import functools

import pytest
import torch

import train_imagenet
from support import (
    TRAIN,
    image_folder,
    weights,
)

pytestmark = pytest.mark.usefixtures("_unchecked")


@pytest.mark.slow
def test_spawned_loaders_give_what_the_main_process_would(monkeypatch):
    settings = TRAIN | {"dataset": image_folder("images", shape=(20, 30, 3)), "image_size": 16}
    train_imagenet.train(**settings, workers=0, save="main")
    spawning = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("loading.image_stream.DataLoader", spawning)
    train_imagenet.train(**settings, workers=1, save="spawned")
    torch.testing.assert_close(weights("main"), weights("spawned"), atol=0, rtol=0)


@pytest.mark.parametrize(("madds", "noted"), [(600_000_000, False), (600_000_001, True)])
def test_over_600_m_multiply_adds_is_noted(madds, noted, capsys, monkeypatch):
    monkeypatch.setattr("model.count_madds", lambda net, shape: madds)
    train_imagenet.train(**TRAIN | {"max_images": 10}, workers=0)
    assert ("over the mobile setting" in capsys.readouterr().out) == noted
