"""Tests of loading/image_stream.py."""

import itertools
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import evaluate
import train_imagenet
import utils
from loading import image_files, image_stream
from runtime import batches
from runtime.batches import Augmentation
from runtime.datasets import DataRequest
from support import CPU, TRAIN, weights
from train_imagenet import ImageNetFlags


def photographs(size=(200, 120), **options):
    """Smooth colours, so that a reduced decoding looks like a full one."""
    rng = np.random.default_rng(0)
    for n in range(12):
        Path("set", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        colours = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
        colours.resize(size).save(f"set/{'ab'[n % 2]}/{n}.jpg", quality=95, **options)
    return "set"


def load(workers=0, **settings):
    flags = ImageNetFlags.resolve({"dataset": "set", "image_size": 16} | settings)
    flags.workers = workers
    return flags.load_data(CPU, DataRequest())


def one_pass(split, augmentation):
    torch.manual_seed(0)
    batches = split.batches(list(torch.arange(len(split)).split(4)), augmentation)
    return torch.cat([x for x, _ in batches])


def test_without_draft_the_pixels_are_torchvisions():
    photographs()
    data = load(draft=False, resize="crop")
    split, steps = data.splits["train"], [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()]
    recipe, wanted = v2.Compose([*steps, v2.ColorJitter(0.4, 0.4, 0.4, 0.2)]), []
    seed = int(torch.randint(2**31, (), generator=torch.Generator().manual_seed(0)))
    for n in range(len(split)):
        torch.manual_seed(utils.mix_seed(n, seed))
        wanted.append(recipe(image_files.read(split.source, n, False)))
    mean, deviation = data.spec.moments(CPU)
    wanted = (torch.stack(wanted) / 255 - mean) / deviation
    assert torch.equal(one_pass(split, Augmentation(["left-right"], 0)), wanted)


def test_the_quick_jitter_is_torchvisions_to_within_rounding():
    torch.manual_seed(0)
    ops = v2.functional
    changes = ops.adjust_brightness, ops.adjust_contrast, ops.adjust_saturation, ops.adjust_hue
    for order in itertools.permutations(range(4)):
        image = torch.randint(256, (3, 20, 20), dtype=torch.uint8)
        image[:, :3], image[1, 3:6] = image[0, :3], image[0, 3:6]  # greys, and ties for the top
        amounts, wanted = v2.ColorJitter.get_params(*image_stream._JITTER)[1:], image / 255
        for change in order:
            wanted = changes[change](wanted, amounts[change])
        error = (image_stream._quick_jitter(image, order, amounts) - 255 * wanted).abs()
        assert error.mean() < 1.5 and error.max() < 6


@pytest.mark.parametrize("orientation", [1, 6])
def test_draft_decodes_less_but_enough(orientation, monkeypatch):
    def resized_crop(image, top, left, height, width, size, right=v2.functional.resized_crop):
        crops.append((*image.shape[1:], height, width))
        return right(image, top, left, height, width, size)

    exif, crops = Image.Exif(), []
    exif[0x0112] = orientation
    photographs(exif=exif)
    full, drafted = load(draft=False), load()
    assert full.fingerprint == drafted.fingerprint
    tested = [one_pass(data.splits["test"], None) for data in (full, drafted)]
    assert 0 < (tested[0] - tested[1]).abs().mean() < 0.05
    monkeypatch.setattr(v2.functional, "resized_crop", resized_crop)
    one_pass(drafted.splits["train"], Augmentation(["left-right"], 0))
    for height, width, *crop in crops:
        assert (height > width) == (orientation == 6)
        assert 15 <= min(crop) < 33 or min(height, width) == 15  # an eighth is the least


def test_workers_last_send_bytes_and_change_nothing():
    photographs()
    Image.fromarray(np.full((20, 20), 999, np.uint16)).save("set/a/deep.png")
    split, augmentation = load(workers=2).splits["train"], Augmentation(["left-right"], 4)
    others = set(multiprocessing.active_children())
    first = one_pass(split, augmentation)
    workers = set(multiprocessing.active_children()) - others
    assert torch.equal(one_pass(split, augmentation), first)
    assert len(workers) == 2 and set(multiprocessing.active_children()) - others == workers
    assert torch.equal(one_pass(load().splits["train"], augmentation), first)
    reader = image_stream._Reader(split.source, split.spec)
    pairs = [reader[n, 0, augmentation] for n in range(len(split))]
    photos = [pair for pair in pairs if pair[0].dtype == torch.uint8]
    assert len(photos) == len(pairs) - 1 and image_stream._collate(photos)[0].dtype == torch.uint8
    assert image_stream._collate(pairs)[0].max() <= 1


def test_normalising_leaves_its_input_alone():
    x = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    before, moments = x.clone(), torch.rand(2, 3, 1, 1)
    assert torch.equal(batches.normalise(x, moments), (before - moments[0]) / moments[1])
    assert torch.equal(x, before)


def test_a_network_is_tested_and_predicts_with_the_decoding_of_its_training(monkeypatch):
    settings = TRAIN | {"dataset": photographs(), "image_size": 16, "workers": 0}
    train_imagenet.train(**settings, draft=False, save="full")
    train_imagenet.train(**settings, save="drafted")
    key = "classifier.weight"
    assert not torch.equal(weights("drafted")[key], weights("full")[key])
    fit, sizes = image_files.fit, []
    monkeypatch.setattr(image_files, "fit", lambda x, *a: sizes.append(x.shape[1]) or fit(x, *a))
    for run, side in ("full", 120), ("drafted", 30):
        sizes.clear()
        evaluate.evaluate(weights=run, workers=0, predict=["set/a/0.jpg"], dataset="set")
        assert set(sizes) == {side}
