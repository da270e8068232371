"""Running a network over images without training it, and the accuracies that result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import utils
from runtime import devices, intervals
from runtime.batches import Split
from runtime.datasets import Data, ImageList

# The most values in any feature map of a test batch. A whole pass takes five or six such maps.
_TEST_VALUES = 2**25


def eval_batch_size(
    asked: int | None, device: torch.device, shape: tuple[int, ...], net: nn.Module | None = None
) -> int:
    """Return --eval_batch_size, or choose one for the device.

    A CPU is fastest when the feature maps fit into its cache, and a GPU when batches are large. If
    `net` is given, its largest feature map limits the batch, since testing shares the memory with
    training.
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
def predict(
    logits_of: Callable[[Tensor], Tensor], images: Split, indices: Tensor, size: int
) -> Tensor:
    """Return a row for each of these images, with the columns of `Outcomes`.

    The result stays on the device, so that the CPU never waits for the GPU here.
    """
    rows, done = torch.zeros(len(indices), len(Outcomes._fields), device=images.device), 0
    for x, labels in images.batches(list(indices.split(size)) if len(indices) else []):
        logits = logits_of(x).float()
        best = logits.topk(min(5, logits.shape[1])).indices
        loss = F.cross_entropy(logits, labels, reduction="none")
        columns = (
            labels,
            best[:, 0],
            (best == labels[:, None]).any(1),
            loss,
            logits.softmax(1).amax(1),
        )
        rows[done : done + len(x)] = torch.stack([column.float() for column in columns], 1)
        done += len(x)
    return rows


class Outcomes(NamedTuple):
    """A network's answer for each image of a split."""

    labels: np.ndarray
    predicted: np.ndarray
    among_five: np.ndarray
    loss: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class

    def top(self, classes: int, images: ImageList | None = None) -> dict[str, Any]:
        """Return the top-1 and top-5 accuracy, and their 95 % intervals if `images` is given."""
        figures: dict[str, Any] = {}
        hits = {"top1": self.labels == self.predicted, "top5": self.among_five}
        for name in ["top1", "top5"] if classes > 5 else ["top1"]:
            figures[name] = 100 * int(hits[name].sum()) / len(self.labels)
            if images is not None:
                groups = images.units()
                figures[f"{name}_interval"] = intervals.wilson(
                    hits[name], groups, np.ones(len(groups))
                )
        return figures

    def per_class(self) -> dict[int, float]:
        """Return the accuracy of each class that has images."""
        counts = np.bincount(self.labels)
        hits = np.bincount(self.labels, self.labels == self.predicted)
        return {int(n): float(100 * hits[n] / counts[n]) for n in np.flatnonzero(counts)}

    def balanced(self) -> float:
        """Return the balanced accuracy, which is the mean of the classes' accuracies."""
        return float(np.mean([*self.per_class().values()]))


def outcomes(
    net: nn.Module, images: Split, batch_size: int | None, distributed: bool = True
) -> Outcomes:
    """Run a network over a split. If `distributed`, torchrun's processes divide the images."""
    mine = torch.arange(len(images))
    if distributed:
        mine = mine.tensor_split(devices.world_size())[devices.rank()]
    size = eval_batch_size(batch_size, images.device, images.spec.shape, net.eval())
    rows = torch.zeros(len(images), len(Outcomes._fields), device=images.device)
    rows[mine] = predict(lambda x: net(x)[0], images, mine, size)
    if distributed:
        devices.total(rows)
    labels, predicted, among_five, loss, confidence = rows.cpu().numpy().T
    return Outcomes(labels.astype(int), predicted.astype(int), among_five > 0, loss, confidence)


@torch.no_grad()
@utils.if_out_of_memory("lower --eval_batch_size, or raise --accumulate")
def try_one_batch(net: nn.Module, data: Data, batch_size: int | None) -> None:
    """Test one batch of zeros, to find out early whether testing fits into memory."""
    if test := data.splits.get("test"):
        size = min(len(test), eval_batch_size(batch_size, test.device, test.spec.shape, net))
        net.eval()(torch.zeros(size, *test.spec.shape, device=test.device))
