"""Tests of runtime/batches.py."""

import numpy as np
import pytest
import torch

from runtime import batches
from support import CPU, ImageRunFlags, load_data


def test_augmentation_against_plain_slicing():
    torch.manual_seed(0)
    x, black = torch.rand(1, 2, 8, 11) + 1, torch.tensor([-1.0, -2.0]).view(2, 1, 1)
    padded = black.repeat(1, 12, 15)
    padded[:, 2:10, 2:13] = x[0]
    windows = torch.stack([padded[:, i : i + 8, j : j + 11] for i in range(5) for j in range(5)])
    many = x.repeat(400, 1, 1, 1)
    same = (batches.crop(many, 2, black)[:, None] - windows).abs().amax((2, 3, 4)) < 1e-5
    assert same.any(1).all() and same.any(0).all()

    holes = batches.cutout(many, 4) == 0
    rows, columns = holes[:, 0].any(2).sum(1), holes[:, 0].any(1).sum(1)
    assert (holes.sum((1, 2, 3)) == 2 * rows * columns).all()
    assert set(rows.tolist()) == set(columns.tolist()) == {2, 3, 4}


@pytest.mark.usefixtures("_unchecked")
def test_floats_are_padded_with_their_mean_or_not_at_all():
    x = np.random.default_rng(0).permuted(np.tile([-5.0, 3.0], (20, 8, 4)), axis=2)
    np.savez("set.npz", x=x, y=np.arange(20) % 2)
    images = load_data(ImageRunFlags(dataset="set.npz"), CPU, "darts").splits["train"]
    for crop, values in (True, {-1, 0, 1}), (False, {-1, 1}):
        x, _ = next(images.batches([torch.arange(16)], batches.Augmentation([], 0, crop)))
        assert set(x.round(decimals=3).flatten().tolist()) == values


@pytest.mark.usefixtures("_unchecked")
def test_a_crop_can_repeat_the_edge():
    x = torch.ones(64, 1, 8, 8)
    black = torch.zeros(1, 1, 1)
    assert batches.crop(x, 2, black, True).min() == 1 > batches.crop(x, 2, black).min()
