"""Tests of runtime/datasets.py."""

import pickle
from pathlib import Path

import numpy as np
import torch
import torchvision

import train_search
from support import (
    loaded,
    noise_images,
    npz,
    refusal,
    words,
)


def test_normalisation_follows_the_data():
    data = loaded(npz(noise_images(50, 8, 8, 2) * [0.001, 90.0] - [5, 0], np.arange(50) % 2))
    x, _ = next(data.splits["train"].batches([torch.arange(40)]))
    std, mean = torch.std_mean(x, (0, 2, 3))
    assert mean.abs().max() < 1e-3 and (std - 1).abs().max() < 1e-3


def test_imagenet16_keeps_the_first_120_classes():
    Path("data/ImageNet16").mkdir(parents=True)
    batch = {"data": noise_images(130, 768), "labels": list(range(130, 0, -1))}
    for name in [f"train_data_batch_{n}" for n in range(1, 11)] + ["val_data"]:
        Path("data/ImageNet16", name).write_bytes(pickle.dumps(batch, 4))
    splits = loaded("imagenet16-120").splits
    assert len(splits["train"]) == 1200 and splits["test"].labels[[0, -1]].tolist() == [119, 0]
    assert np.array_equal(splits["test"].pixels[0].flatten(), batch["data"][10])
    Path("data/ImageNet16/val_data").write_bytes(pickle.dumps(Path("elsewhere")))
    assert "not allowed" in refusal(train_search.main, "--dataset", "imagenet16-120")


def test_cifar_through_torchvision(monkeypatch):
    def download(self):
        folder = Path(self.root, self.base_folder)
        folder.mkdir(parents=True, exist_ok=True)
        batch = {"data": noise_images(20, 3072), "labels": list(range(10)) * 2}
        batch["label_names"] = list("abcdefghij")
        for name in [*(name for name, _ in self.train_list + self.test_list), "batches.meta"]:
            (folder / name).write_bytes(pickle.dumps(batch))

    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    message = refusal(train_search.main)
    assert "cannot download" in message and "cifar-10-python.tar.gz" in message

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", download)
    with monkeypatch.context() as patch:
        patch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
        data = loaded("cifar10")
    assert data.spec.classes == list("abcdefghij") and data.spec.mean[0] == 0.49139968
    assert np.array_equal(data.splits["test"].pixels.flatten(1), noise_images(20, 3072))
    assert "incomplete or damaged" in refusal(train_search.main, *words({"seed": 1}))
