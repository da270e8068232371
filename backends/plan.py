"""What the back ends know about a network: the kind of each operation, found by its exact type.

Whatever is not known here, or has been changed, is "other", and runs as the module it is.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

import operations
from backends import edit_detection
from model_search import MixedNodes, MixedOp

Kind = Literal[
    "identity", "halving", "max", "mean", "max_bn", "mean_bn", "sep", "dil", "conv", "other"
]
Parts = Mapping[nn.Module, Callable[..., Any]]

_KINDS: dict[type, Kind] = {
    nn.Identity: "identity",
    operations.FactorizedReduce: "halving",
    operations.SepConv: "sep",
    operations.DilConv: "dil",
    operations.ReLUConvBN: "conv",
}
# (kind, kernel size) of the papers' operations but `none`, in column order, at stride 1.
_STANDARD = {
    "darts": [("max_bn", 0), ("mean_bn", 0), ("identity", 0)]
    + [(name, size) for name in ("sep", "dil") for size in (3, 5)],
    "nb201": [("identity", 0), ("conv", 1), ("conv", 3), ("mean", 0)],
}


def is_usual(layer: nn.Module) -> bool:
    """Tell whether a back end may replace this layer of an operation."""
    if not edit_detection.is_intact(layer):
        return False
    if type(layer) is nn.BatchNorm2d:
        return layer.track_running_stats and layer.momentum is not None
    if type(layer) is nn.Conv2d:
        return layer.bias is None and layer.padding_mode == "zeros" and layer.kernel_size[0] % 2 > 0
    return type(layer) in (nn.ReLU, nn.Sequential)


def kind(op: nn.Module) -> Kind:
    if not edit_detection.is_intact(op):
        return "other"
    if type(op) is nn.MaxPool2d:
        window = op.kernel_size, op.padding, op.dilation, op.ceil_mode
        return "max" if window == (3, 1, 1, False) else "other"
    if type(op) is operations.AvgPool or type(op) is nn.AvgPool2d:
        usual = (op.kernel_size, op.padding, op.ceil_mode) == (3, 1, False)
        return "mean" if usual and not (op.count_include_pad or op.divisor_override) else "other"
    if type(op) is nn.Sequential and [type(layer) for layer in op][1:] == [nn.BatchNorm2d]:
        normalised: dict[Kind, Kind] = {"max": "max_bn", "mean": "mean_bn"}
        return normalised.get(kind(op[0]), "other") if is_usual(op[1]) else "other"
    _, *layers = op.modules()
    return _KINDS[type(op)] if type(op) in _KINDS and all(map(is_usual, layers)) else "other"


def is_block(module: Any) -> bool:
    """Tell whether it is a skeleton's block: ReLU, convolution, perhaps max pooling, and BN."""
    if type(module) is not nn.Sequential or len(module) < 3 or not is_usual(module):
        return False
    relu, conv, *pools, bn = module
    if [*map(type, (relu, conv, bn))] != [nn.ReLU, nn.Conv2d, nn.BatchNorm2d] or len(pools) > 1:
        return False
    return all(map(is_usual, (relu, conv, bn))) and all(map(_halves, pools))


def _halves(pool: nn.Module) -> bool:
    if type(pool) is not nn.MaxPool2d or not edit_detection.is_intact(pool):
        return False
    window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
    return window == (2, 2, 0, 1, True)


class Op(NamedTuple):
    row: int
    column: int
    source: int
    target: int
    module: Any
    kind: Kind


class Plan:
    """A supernet cell's operations but `none`, source by source."""

    def __init__(self, cell: MixedNodes) -> None:
        self.reduction = cell.reduction
        self.targets = sorted({target for _, target in cell.edges})
        self.ops = [Op(*entry, _mixed_kind(entry[-1])) for entry in cell.operations()]
        self.leaving = [
            [op for op in self.ops if op.source == source] for source in range(self.targets[-1])
        ]
        self.space = next((name for name in _STANDARD if self._is(name, cell)), None)

    def _is(self, space: str, cell: MixedNodes) -> bool:
        """Tell whether the cell has this space's edges and operations, with any number of nodes."""
        first = 2 if space == "darts" else 1
        edges = [(s, t) for t in range(first, self.targets[-1] + 1) for s in range(t)]
        wanted = [
            (column, "halving" if name == "identity" and self.stride(source) == 2 else name, size)
            for source, _ in sorted(edges)
            for column, (name, size) in enumerate(_STANDARD[space], 1)
        ]
        actual = [(op.column, op.kind, _size(op)) for op in self.ops]
        return cell.edges == edges and actual == wanted

    def stride(self, source: int) -> int:
        return 2 if self.reduction and source < 2 else 1


def _mixed_kind(op: nn.Module) -> Kind:
    """On a mixed edge the mixing weight becomes batch norm's scale, so that must have none."""
    scaled = any(isinstance(bn, nn.BatchNorm2d) and bn.affine for bn in op.modules())
    return "other" if scaled else kind(op)


def _size(op: Op) -> int:
    return op.module.op[1].kernel_size[0] if op.kind in ("sep", "dil", "conv") else 0


def plans(net: nn.Module) -> dict[nn.Module, Plan]:
    """Return a plan for each supernet cell whose mixing is unedited."""
    cells = (cell for cell in net.modules() if isinstance(cell, MixedNodes))
    return {cell: Plan(cell) for cell in cells if _mixes_as_known(cell)}


def _mixes_as_known(cell: MixedNodes) -> bool:
    skipped = [x for x in cell.modules() if isinstance(x, MixedOp | operations.Zero)]
    if sum(isinstance(x, MixedOp) for x in skipped) != len(cell.edges):
        return False
    own = all(getattr(type(cell), x) is vars(MixedNodes).get(x) for x in ("mix", "operations"))
    return (
        own and edit_detection.is_known(MixedNodes) and all(map(edit_detection.is_intact, skipped))
    )


def linear(mean: Tensor, variance: Tensor, eps: float, weight: Any = 1.0) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of weight * BN(x), for a frozen batch norm without its own."""
    scale = weight * (variance + eps).rsqrt()
    return scale, -mean * scale


def twin(module: nn.Module, parts: Parts) -> Any:
    """Return a shallow copy with the same parameters, in which `parts` replace some modules.

    A part replaces a supernet cell's `mix`, or any other module's `forward`. The rest of the pass
    is the network's own code, and the original is left as it is.
    """
    if (module not in parts and not module._modules) or edit_detection.has_hooks_or_patches(module):
        return module
    other: Any = copy.copy(module)
    if module in parts and not isinstance(module, MixedNodes):
        other.forward = parts[module]
        return other
    if module in parts:
        other.mix = parts[module]
    other._modules = {
        name: child if child is None or (module in parts and name == "_ops") else twin(child, parts)
        for name, child in module._modules.items()
    }
    if not edit_detection.is_known(type(module)):
        other.forward = partial(_forward_and_keep, module, other)
    return other


def _forward_and_keep(module: nn.Module, twin: nn.Module, *arguments: Any, **more: Any) -> Any:
    """An edited `forward` may set attributes, which belong to the original."""
    output = type(module).forward(twin, *arguments, **more)
    ours = "_modules", "forward", "mix"
    vars(module).update({name: x for name, x in vars(twin).items() if name not in ours})
    return output
