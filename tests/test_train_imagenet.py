"""Tests of train_imagenet.py."""

import functools

import pytest
import torch

import train_final
import train_imagenet
from support import (
    TRAIN,
    image_folder,
    weights,
)

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_spawned_loaders_give_what_the_main_process_would(monkeypatch):
    settings = TRAIN | {"dataset": image_folder("images", shape=(20, 30, 3)), "image_size": 16}
    train_imagenet.train(**settings, workers=0, save="main")
    spawning = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("loading.image_stream.DataLoader", spawning)
    train_imagenet.train(**settings, workers=1, save="spawned")
    torch.testing.assert_close(weights("main"), weights("spawned"), atol=0, rtol=0)


def test_over_600_m_multiply_adds_is_noted(capsys, monkeypatch):
    monkeypatch.setattr(train_final.Trainer, "epoch", lambda _: 1 / 0)
    for width in 48, 50:
        with pytest.raises(ZeroDivisionError):
            train_imagenet.train(
                dataset="shapes", max_images=10, no_flip=True, init_channels=width, save=f"{width}"
            )
        assert ("over the mobile setting" in capsys.readouterr().out) == (width == 50)
