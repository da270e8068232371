"""What the check runs: the whole network or, if it has been edited, samples of the unedited rest.

Edited code may draw random numbers or count its calls, so the check must not run it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from backends import check, edit_detection, plan
from model_search import MixedNodes, MixedOp
from runtime.backend import BackendOptions, CheckResults

_SIDE = 16
_REPEATABLE = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.AvgPool2d, nn.Linear}
_REPEATABLE |= {nn.Identity, nn.Sequential, nn.ModuleList}


class Probe(nn.Module):
    """A small network around one operation, or around one cell's mixing."""

    def __init__(self, part: Any, channels: int) -> None:
        super().__init__()
        self.first, self.part = nn.Conv2d(channels, channels, 1), part

    def forward(self, images: Tensor, *alpha: Tensor) -> Any:
        x = self.first(images)
        if not alpha:
            return self.part(x).relu().flatten(1), None
        inputs = [x] * min(target for _, target in self.part.edges)
        return torch.cat(self.part.mix(inputs, alpha[0].softmax(-1)), 1).relu().flatten(1)


class Nothing(nn.Module):
    """Takes the place of an edited operation, and gives zeros."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return 0 * x[:, :, :: self.stride, :: self.stride]


def can_run_twice(module: nn.Module) -> bool:
    """Tell whether it is all unedited, and has none of torch's layers that may be random."""
    parts = list(module.modules())
    of_torch = (type(x) for x in parts if not edit_detection.digest_of_class(type(x)))
    return all(map(edit_detection.is_intact, parts)) and _REPEATABLE.issuperset(of_torch)


def of(
    net: nn.Module, options: BackendOptions, parts: set[str]
) -> Iterator[tuple[nn.Module, BackendOptions]]:
    """Yield the networks to check. `parts` are the fast paths that need an unedited network."""
    edit_detection.forget()
    if can_run_twice(net):
        yield net, options
        return
    done, options = set(), replace(options, checks=CheckResults(failed=parts))
    for part, gene_shape in _parts(net):
        sizes = (vars(x).get("in_channels", vars(x).get("num_features")) for x in part.modules())
        channels = next(filter(None, sizes), 8)
        kinds = frozenset(check.kinds_of_layers(part, options))
        if kinds not in done:
            done.add(kinds)
            with torch.random.fork_rng([]):
                probe = Probe(part, channels).to(options.device)
            yield (
                probe,
                replace(options, image_shape=(channels, _SIDE, _SIDE), gene_shape=gene_shape),
            )


def _with_replaced(cell: Any, replacements: dict[nn.Module, nn.Module]) -> Any:
    """Return a cell's edges alone, with the same weights but some other operations."""
    edges = map(plan.members_of, plan.members_of(cell))
    mixed = (MixedOp(replacements.get(op, op) for op in ops) for ops in edges)
    nodes = MixedNodes([], cell.edges, 0, cell.reduction)
    nodes.add_module("_ops", nn.ModuleList(mixed))
    return nodes


def _parts(net: nn.Module) -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    for cell, its in plan.plans(net).items():
        edited = (op for op in its.ops if not can_run_twice(op.module))
        pruned = _with_replaced(cell, {op.module: Nothing(its.stride(op.source)) for op in edited})
        edges = plan.members_of(cell)
        yield pruned, (len(edges), len(plan.members_of(edges[0])))
    for module in net.modules():
        alone = plan.kind(module) != "other" or type(module) in (nn.BatchNorm2d, nn.AvgPool2d)
        is_block = plan.is_block(module) or plan.is_separable_block(module)
        if (alone or is_block) and can_run_twice(module):
            yield module, ()
