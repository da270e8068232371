"""Measures which flips keep an image's class, so that they are safe as augmentation.

A tiny network learns each training image's class, and how the image has been flipped. A flip is
safe if the network cannot detect it in held-out images of any class. No flip is used if the network
cannot tell the classes apart, or if a class is too small to test.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.batches import MIRRORS, as_float, crop

_SIDE, _BATCH, _MOST_STEPS, _MOST_EPOCHS = 32, 64, 400, 30
_IMAGES = 6000  # about so many training images are used
_HELD = 50  # a third of each class is held out, up to so many images
_SIGNIFICANCE = 0.05  # how often chance alone may rule out a flip
# A flip is unsafe if it is detected in this share of all images, or of those of one class.
_OF_ALL, _OF_A_CLASS = 0.7, 0.85


def chosen(labels: np.ndarray) -> np.ndarray:
    """Return the indices of the training images to measure on, class by class."""
    order, classes = np.random.default_rng(0).permutation(len(labels)), np.unique(labels)
    each = max(_IMAGES // len(classes), 3 * _fewest_held(len(classes)))
    return np.concatenate([order[labels[order] == label][:each] for label in classes])


def _fewest_held(classes: int) -> int:
    """Return the held-out images that a class needs for its result to be significant."""
    return math.ceil(math.log2(classes / _SIGNIFICANCE))


def can_tell(labels: np.ndarray) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return counts.min() >= 3 * _fewest_held(len(counts))


def shrunk(image: Tensor) -> Tensor:
    sides = [min(side, _SIDE) for side in image.shape[1:]]
    return F.interpolate(as_float(image)[None], sides, mode="area")[0]


@torch.random.fork_rng([])
def measure(images: Tensor, labels: np.ndarray, square: bool) -> list[str]:
    """Return the flips that are safe. `images` are the `chosen` ones, after `shrunk`."""
    torch.default_generator.manual_seed(0)
    names = [name for name in MIRRORS if square or name != "diagonal"]
    _, first, y, counts = np.unique(labels, True, True, True)
    held: Any = np.arange(len(y)) - first[y] < np.minimum(counts // 3, _HELD)[y]
    std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
    x, classes = (images - mean) / (std + 1e-12), torch.from_numpy(y)
    detector = _Detector(x.shape[1], len(counts), 1 + len(names))
    _train(detector, x[~held], classes[~held], names)
    with torch.no_grad():
        views = [x[held], *(MIRRORS[name](x[held]) for name in names)]
        (guesses, plain), *mirrored = (detector.eval()(view, classes[held]) for view in views)
    if not _tells_classes_apart(y[held], guesses.argmax(1).numpy()):
        return []
    safe = []
    for n, (name, (_, other)) in enumerate(zip(names, mirrored, strict=True), 1):
        # Whether the image looks less mirrored than its mirror image does.
        detected = (plain[:, 0] - plain[:, n] > other[:, 0] - other[:, n] + 1e-4).numpy()
        by_class = (detected[y[held] == label] for label in range(len(counts)))
        shows = (
            x.mean() > _OF_A_CLASS and _p_value(x, 0.5) <= _SIGNIFICANCE / len(counts)
            for x in by_class
        )
        if detected.mean() < _OF_ALL and not any(shows):
            safe.append(name)
    if len(safe) < len(MIRRORS):  # together with one of the others, it would make the third
        safe = [name for name in safe if name != "diagonal"]
    return safe


def _tells_classes_apart(labels: np.ndarray, guesses: np.ndarray) -> bool:
    """Check the accuracy overall, and within each pair of classes that it confuses, like arrows."""
    classes = labels.max() + 1
    for label in range(classes):
        wrong = np.bincount(guesses[(labels == label) & (guesses != label)], minlength=classes)
        pair = [label, int(wrong.argmax())]
        theirs = np.isin(labels, pair)
        within = theirs & np.isin(guesses, pair)
        alike = wrong.any() and within.sum() > _OF_ALL * theirs.sum()
        if alike and _p_value((guesses == labels)[within], 0.5) > _SIGNIFICANCE:
            return False
    return _p_value(guesses == labels, 1 / classes) < _SIGNIFICANCE / 50


def _p_value(hits: np.ndarray, chance: float) -> float:
    """Return the probability of at least so many hits by chance."""
    binomial = torch.distributions.Binomial(len(hits), torch.tensor(chance, dtype=torch.float64))
    return float(binomial.log_prob(torch.arange(hits.sum(), len(hits) + 1).double()).exp().sum())


class _Detector(nn.Module):
    def __init__(self, channels: int, classes: int, views: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for C_in, C in (channels, 16), (16, 32), (32, 64):
            conv, pool = nn.Conv2d(C_in, C, 3, 1, 1, bias=False), nn.MaxPool2d(2, ceil_mode=True)
            self.features.extend(nn.Sequential(conv, pool, nn.BatchNorm2d(C), nn.ReLU()))
        self.features.extend(nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()))
        self.of_class = nn.Linear(4 * 64, classes)
        self.of_view = nn.Linear(4 * 64, (classes + 1) * views)  # each class's own, and all's

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the class, and those of the flip, of which the first is none."""
        x = self.features(images.contiguous(memory_format=torch.channels_last))
        views = self.of_view(x).unflatten(1, (self.of_class.out_features + 1, -1))
        return self.of_class(x), views[torch.arange(len(x)), labels] + views[:, -1]


def _train(detector: _Detector, images: Tensor, labels: Tensor, names: list[str]) -> None:
    steps = min(_MOST_STEPS, 20 + _MOST_EPOCHS * len(images) // _BATCH)
    detector.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(detector.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
    each = _BATCH // (1 + len(names))
    views = torch.arange(1 + len(names)).repeat_interleave(each)
    for _ in range(steps):
        batch = torch.randint(len(images), (len(views),))
        x = crop(images[batch], min(images.shape[2:]) // 16, torch.zeros(()), edge=True)
        plain, *others = x.split(each)
        x = torch.cat([plain, *(MIRRORS[k](part) for k, part in zip(names, others, strict=True))])
        of_class, of_view = detector(x, labels[batch])
        optimizer.zero_grad()
        (F.cross_entropy(of_class, labels[batch]) + F.cross_entropy(of_view, views)).backward()
        optimizer.step()
        schedule.step()
