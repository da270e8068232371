"""The one loop that runs a network over images without training it, and what it finds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import utils
from runtime.batches import Split
from runtime.datasets import Data

_TEST_VALUES = 2**25  # in the largest map of a test batch; the whole pass takes 5 or 6 such maps


def eval_batch_size(
    asked: int | None, device: torch.device, shape: tuple[int, ...], net: nn.Module | None = None
) -> int:
    """A CPU is fastest when the maps stay in its cache, and a GPU when it has much to do.

    A stand-alone `net` is tested beside its training's memory, so its largest map decides.
    """
    least, pixels = (16, 16 * 32 * 32) if device.type == "cpu" else (128, 1024 * 32 * 32)
    size = asked or max(least, pixels // math.prod(shape[1:]))
    if asked or net is None:
        return size
    maps: list[Any] = []
    with torch.no_grad(), register_module_forward_hook(lambda module, x, y: maps.append(y)):
        net.eval()(torch.zeros(1, *shape, device=device))
    fit = max(1, _TEST_VALUES // max(y.numel() for y in maps if torch.is_tensor(y)))
    return max(size, min(fit // 16, 256)) if device.type == "cpu" else min(size, fit)


@torch.no_grad()
@utils.if_out_of_memory("lower --eval_batch_size")
def judge(
    logits_of: Callable[[Tensor], Tensor], images: Split, indices: Tensor, size: int
) -> Tensor:
    """A row for each of these images, with the columns of `Outcomes`. It waits for nothing."""
    rows, done = torch.zeros(len(indices), 4, device=images.device), 0
    for x, labels in images.batches(list(indices.split(size)) if len(indices) else []):
        logits = logits_of(x).float()
        best = logits.topk(min(5, logits.shape[1])).indices
        loss = F.cross_entropy(logits, labels, reduction="none")
        columns = labels, best[:, 0], (best == labels[:, None]).any(1), loss
        rows[done : done + len(x)] = torch.stack([column.float() for column in columns], 1)
        done += len(x)
    return rows


def interval(hits: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> list[float]:
    """Wilson's 95 % interval of a weighted accuracy."""
    weights = weights / weights.sum()
    share, images = weights @ hits, 1 / np.square(weights).sum()
    if any(groups):
        from loading.groups import worth

        images = worth(hits, groups, weights)
    z2 = 1.96**2 / images
    half = math.sqrt(max(0, z2 * share * (1 - share)) + z2**2 / 4)
    return np.clip(100 * (share + z2 / 2 + np.array([-half, half])) / (1 + z2), 0, 100).tolist()


class Outcomes(NamedTuple):
    """What a network made of each image of a split."""

    labels: np.ndarray
    predicted: np.ndarray
    among_five: np.ndarray
    loss: np.ndarray

    def top(self, classes: int, groups: np.ndarray | None = None) -> dict[str, Any]:
        """Given each image's group, also the accuracies' intervals."""
        figures: dict[str, Any] = {}
        hits = {"top1": self.labels == self.predicted, "top5": self.among_five}
        for name in ["top1", "top5"] if classes > 5 else ["top1"]:
            figures[name] = 100 * int(hits[name].sum()) / len(self.labels)
            if groups is not None:
                figures[f"{name}_interval"] = interval(hits[name], groups, np.ones(len(groups)))
        return figures

    def per_class(self) -> dict[int, float]:
        """The accuracy of each class that has images. Their mean is the balanced accuracy."""
        counts = np.bincount(self.labels)
        hits = np.bincount(self.labels, self.labels == self.predicted)
        return {int(n): float(100 * hits[n] / counts[n]) for n in np.flatnonzero(counts)}

    def balanced(self) -> float:
        return float(np.mean([*self.per_class().values()]))


def outcomes(net: nn.Module, images: Split, batch_size: int | None) -> Outcomes:
    """Of a stand-alone network. The processes share the split."""
    mine = torch.arange(len(images)).tensor_split(utils.world_size())[utils.rank()]
    size = eval_batch_size(batch_size, images.device, images.spec.shape, net.eval())
    rows = torch.zeros(len(images), 4, device=images.device)
    rows[mine] = judge(lambda x: net(x)[0], images, mine, size)
    found = utils.total(rows).cpu().numpy().T
    return Outcomes(found[0].astype(int), found[1].astype(int), found[2] > 0, found[3])


@torch.no_grad()
@utils.if_out_of_memory("lower --eval_batch_size, or raise --accumulate")
def try_one_batch(net: nn.Module, data: Data, batch_size: int | None) -> None:
    if test := data.splits.get("test"):
        size = min(len(test), eval_batch_size(batch_size, test.device, test.spec.shape, net))
        net.eval()(torch.zeros(size, *test.spec.shape, device=test.device))
