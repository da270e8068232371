"""Tests of loading/torch_datasets.py."""

import collections
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import checkpoints
import evaluate
from support import (
    TRAIN_201,
    count_tested,
    image_folder,
    loaded,
    loaded_set,
)
from train_final import train
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")
SMALL = TRAIN_201 | {"arch": "ResNet", "dataset": "set", "max_images": None}


class Wrapper(Dataset):
    def __init__(self, inner, renumber=int):
        self.inner, self.renumber = inner, renumber

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, n):
        return self.inner[n][0], self.renumber(self.inner[n][1])


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: Subset(x, range(len(x))[::-1]), lambda x: Wrapper(ConcatDataset([x]))],
)
def test_a_datasets_classes_go_by_name(wrap):
    abc, bc, bcd = (
        ImageFolder(image_folder(name, name, 3, seed=n))
        for n, name in enumerate(["abc", "bc", "bcd"])
    )
    data = loaded_set(dataset={"train": wrap(abc), "test": wrap(bc)})
    assert data.spec.classes == [*"abc"] and set(data.splits["test"].labels.tolist()) == {1, 2}
    with pytest.raises(UserError, match="class 'd' is in the test split"):
        loaded_set(dataset={"train": wrap(abc), "test": wrap(bcd)})
    both = loaded_set(dataset={"train": wrap(ConcatDataset([abc, bcd])), "test": wrap(bc)})
    assert collections.Counter(both.splits["train"].labels.tolist()) == {0: 3, 1: 6, 2: 6, 3: 3}
    assert loaded_set(dataset=Wrapper(abc, lambda label: 2 - label)).spec.classes == [*"012"]


def test_a_second_dataset_is_tested_on_whole():
    first, second = (TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 2) for _ in range(2))
    train(**SMALL | {"dataset": first}, save="run")
    assert (count_tested(dataset=first), count_tested(dataset=second)) == (6, 30)


def test_a_target_transform_leaves_the_numbers_that_it_gives():
    images = ImageFolder(image_folder("set", "abc"), target_transform=[2, 0, 1].__getitem__)
    for dataset in images, Subset(images, range(18)):
        data = loaded_set(dataset=dataset)
        train = data.splits["train"]
        brightness = [train.pixels[train.labels == n].float().mean() for n in range(3)]
        assert data.spec.classes == [*"012"] and brightness[2] < brightness[0] < brightness[1]


def test_a_network_of_normalised_values_refuses_files_and_pixels():
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])
    train(**SMALL | {"dataset": (images := ImageFolder(image_folder("set"), steps))}, save="run")
    assert len(checkpoints.load("run").predict([x for x, _ in images])) == 12
    for settings in {"predict": "set"}, {"dataset": "set"}:
        with pytest.raises(UserError, match="trained on normalised values"):
            evaluate.evaluate(weights="run", **settings)
    for pixels in torch.rand(3, 8, 8), (255 * torch.rand(3, 8, 8)).byte():
        with pytest.raises(UserError, match="another scale"):
            checkpoints.load("run").predict(pixels)


def test_a_file_is_not_guessed_into_the_shape_that_a_transform_gave():
    folder = image_folder("set", shape=(8, 16, 3))
    images = ImageFolder(folder, transforms.Resize((8, 8)))
    train(**SMALL | {"dataset": images}, save="run")
    with pytest.raises(UserError, match=r"shape 8x16.*--resize"):
        checkpoints.load("run").predict("set/a/0.png")
    found = evaluate.evaluate(weights="run", predict="set/a/0.png", resize="stretch")
    wanted = checkpoints.load("run").probabilities(images[0][0]).max().item()
    assert found["confidences"]["set/a/0.png"] == pytest.approx(wanted, abs=1e-3)


def test_the_names_follow_class_to_idx():
    class ByValue(ImageFolder):
        def find_classes(self, directory):
            names, _ = super().find_classes(directory)
            return names, {name: n for n, name in enumerate(sorted(names, key=int))}

    dataset = ByValue(image_folder("set", ["0", "1", "2", "10"]))
    catalog = loaded(dataset).catalog
    train = catalog.splits["train"]
    folders = [Path(dataset.samples[int(name[6:-1])][0]).parent.name for name in train.names]
    assert [catalog.classes[label] for label in train.labels] == folders


def test_continuous_targets_are_refused_as_such():
    images = torch.rand(60, 1, 8, 8)
    with pytest.raises(ValueError, match="continuous targets"):
        loaded(torch.utils.data.TensorDataset(images, images.mean((1, 2, 3))))
