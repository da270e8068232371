"""What the back ends know about a network: the kind of each operation, found by its exact type.

Whatever is not known here, or has been changed, is "other", and runs as the module it is.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

import model_search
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
_SEPARABLE: list[type] = [nn.ReLU, nn.Conv2d, nn.Conv2d, nn.BatchNorm2d]
_LAYERS = {"sep": 2 * _SEPARABLE, "dil": _SEPARABLE, "conv": [nn.ReLU, nn.Conv2d, nn.BatchNorm2d]}
_EPS = 1e-5  # batch norm's default
# (kind, kernel size) of the papers' operations but `none`, in column order, at stride 1.
_STANDARD = {
    "darts": [("max_bn", 0), ("mean_bn", 0), ("identity", 0)]
    + [(name, size) for name in ("sep", "dil") for size in (3, 5)],
    "nb201": [("identity", 0), ("conv", 1), ("conv", 3), ("mean", 0)],
}


def is_usual(layer: Any) -> bool:
    """Tell whether a back end may replace this layer of an operation."""
    if not edit_detection.is_intact(layer):
        return False
    if type(layer) is nn.BatchNorm2d:
        has_statistics = layer.running_mean is not None and layer.running_var is not None
        has_both_or_neither = layer.affine == (layer.weight is not None) == (layer.bias is not None)
        return layer.track_running_stats and has_statistics and has_both_or_neither
    if type(layer) is nn.Conv2d:
        return _is_usual_convolution(layer)
    return type(layer) in (nn.ReLU, nn.Sequential)


def _is_usual_convolution(conv: Any) -> bool:
    """It is square and odd, has no bias, and pads with zeros so that only its stride shrinks."""
    settings = conv.kernel_size, conv.stride, conv.dilation, conv.padding
    if not all(type(x) is tuple and len(x) == 2 and x[0] == x[1] for x in settings):
        return False
    k, stride, dilation, padding = (x[0] for x in settings)
    is_centred = k % 2 == 1 and padding == dilation * (k // 2) and conv.padding_mode == "zeros"
    has_its_shape = conv.weight.shape == (conv.out_channels, conv.in_channels // conv.groups, k, k)
    return is_centred and has_its_shape and stride in (1, 2) and conv.bias is None


def kind(op: Any) -> Kind:
    """Return what an operation is, if it has all the layers and settings that the name implies."""
    if not edit_detection.is_intact(op):
        return "other"
    if type(op) is nn.MaxPool2d:
        window = op.kernel_size, op.padding, op.dilation, op.ceil_mode, op.return_indices
        return "max" if window == (3, 1, 1, False, False) and op.stride in (1, 2) else "other"
    if type(op) is operations.AvgPool or type(op) is nn.AvgPool2d:
        area = op.kernel_size, op.padding, op.ceil_mode, op.count_include_pad, op.divisor_override
        return "mean" if area == (3, 1, False, False, None) and op.stride in (1, 2) else "other"
    if type(op) is nn.Sequential and [type(layer) for layer in op][1:] == [nn.BatchNorm2d]:
        normalised: dict[Kind, Kind] = {"max": "max_bn", "mean": "mean_bn"}
        return normalised.get(kind(op[0]), "other") if is_usual(op[1]) else "other"
    name = _KINDS.get(type(op), "other")
    if name == "other" or not all(map(is_usual, [*op.modules()][1:])):
        return "other"
    return name if _has_the_layers_of(name, op) else "other"


def _has_the_layers_of(name: Kind, op: Any) -> bool:
    if name == "identity":
        return True
    if name == "halving":
        halves = op.conv_1, op.conv_2
        if type(op.bn) is not nn.BatchNorm2d or not all(map(_is_pointwise, halves)):
            return False
        C = op.bn.num_features
        return [conv.out_channels for conv in halves] == [C // 2, C - C // 2]
    layers: list[Any] = list(op.op) if type(op.op) is nn.Sequential else []
    if [type(layer) for layer in layers] != _LAYERS[name] or layers[0].inplace:
        return False
    if name == "conv":
        return layers[1].groups == 1 and layers[1].dilation == (1, 1)
    first = layers[1]
    if name == "sep" and (layers[5].kernel_size, layers[5].stride) != (first.kernel_size, (1, 1)):
        return False
    parts = [layers[start : start + 4] for start in range(0, len(layers), 4)]
    return all(_is_separable(part, first.in_channels, 2 if name == "dil" else 1) for part in parts)


def _is_pointwise(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d and conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1
    )


def _is_separable(layers: list[Any], C: int, dilation: int) -> bool:
    _, depthwise, pointwise, bn = layers
    widths = {x for conv in (depthwise, pointwise) for x in (conv.in_channels, conv.out_channels)}
    keeps_width = widths | {depthwise.groups, bn.num_features} == {C}
    return keeps_width and depthwise.dilation[0] == dilation and _is_pointwise(pointwise)


def preprocesses(op: Any) -> bool:
    """Tell whether it is a ReLU, a 1x1 convolution and a batch norm without a scale."""
    return _mixed_kind(op) == "conv" and _is_pointwise(op.op[1])


def is_block(module: Any) -> bool:
    """Tell whether it is a skeleton's block: ReLU, convolution, perhaps max pooling, and BN."""
    if type(module) is not nn.Sequential or len(module) < 3 or not is_usual(module):
        return False
    relu, conv, *pools, bn = module
    if [*map(type, (relu, conv, bn))] != [nn.ReLU, nn.Conv2d, nn.BatchNorm2d] or len(pools) > 1:
        return False
    return all(map(is_usual, (relu, conv, bn))) and not relu.inplace and all(map(_halves, pools))


def is_separable_block(module: Any) -> bool:
    """Tell whether it is a skeleton's ReLU, separable convolution and BN, and keeps the width."""
    if type(module) is not nn.Sequential or list(map(type, module)) != _SEPARABLE:
        return False
    relu, depthwise, *_ = layers = list[Any](module)
    is_intact = all(map(is_usual, [module, *layers])) and not relu.inplace
    return is_intact and _is_separable(layers, depthwise.in_channels, 1)


def _halves(pool: nn.Module) -> bool:
    if type(pool) is not nn.MaxPool2d or not edit_detection.is_intact(pool):
        return False
    window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
    return window == (2, 2, 0, 1, True) and not pool.return_indices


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
        layers = (layer for op in self.ops for layer in op.module.modules())
        self.batch_norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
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
        has_usual_eps = all(bn.eps == _EPS for bn in self.batch_norms)
        return cell.edges == edges and actual == wanted and has_usual_eps

    def is_consistent(self) -> bool:
        """Tell whether each node has an operation, and all known ones have their edge's stride."""
        known = (op for op in self.ops if op.kind != "other")
        has_strides = all(_stride(op) == self.stride(op.source) for op in known)
        return has_strides and {op.target for op in self.ops} == set(self.targets)

    def stride(self, source: int) -> int:
        return 2 if self.reduction and source < 2 else 1


def _mixed_kind(op: nn.Module) -> Kind:
    """On a mixed edge the mixing weight becomes batch norm's scale, so that must have none."""
    scaled = any(isinstance(bn, nn.BatchNorm2d) and bn.affine for bn in op.modules())
    return "other" if scaled else kind(op)


def _size(op: Op) -> int:
    return op.module.op[1].kernel_size[0] if op.kind in ("sep", "dil", "conv") else 0


def _stride(op: Op) -> int:
    if op.kind in ("identity", "halving"):
        return 1 if op.kind == "identity" else 2
    if op.kind in ("sep", "dil", "conv"):
        return op.module.op[1].stride[0]
    return (op.module[0] if op.kind in ("max_bn", "mean_bn") else op.module).stride


def plans(net: nn.Module, edge_type: type = MixedOp) -> dict[nn.Module, Plan]:
    """Return a plan for each supernet cell whose mixing is unedited."""
    cells = (cell for cell in net.modules() if isinstance(cell, MixedNodes))
    planned = {cell: Plan(cell) for cell in cells if _mixes_as_known(cell, edge_type)}
    return {cell: one for cell, one in planned.items() if one.is_consistent()}


def is_standard(net: Any, plans: dict[nn.Module, Plan]) -> bool:
    """Tell whether it is one of the papers' supernets, at any size."""
    if not plans or not all(one.space for one in plans.values()):
        return False
    if type(getattr(net, "classifier", None)) is not nn.Linear:
        return False
    if type(net) is model_search.Network201:
        return all(cell in plans or type(cell) is operations.ResidualBlock for cell in net.cells)
    if type(net) is not model_search.Network or not all(cell in plans for cell in net.cells):
        return False
    inputs: Any = (op for cell in net.cells for op in (cell.preprocess0, cell.preprocess1))
    return all(preprocesses(op) or _mixed_kind(op) == "halving" for op in inputs)


def members_of(module: nn.Module) -> list[Any]:
    """Return a supernet cell's edges, or an edge's operations."""
    members: Any = module.get_submodule("_ops")
    return list(members)


def _mixes_as_known(cell: MixedNodes, edge_type: type) -> bool:
    skipped = [x for x in cell.modules() if isinstance(x, MixedOp | operations.Zero)]
    if sum(isinstance(x, MixedOp) for x in skipped) != len(cell.edges):
        return False
    if any(type(edge) is not edge_type for edge in members_of(cell)) or "operations" in vars(cell):
        return False
    own = all(getattr(type(cell), x) is vars(MixedNodes).get(x) for x in ("mix", "operations"))
    is_known = edit_detection.is_known(MixedNodes) and all(map(edit_detection.is_intact, skipped))
    return own and is_known


def linear(mean: Tensor, variance: Tensor, eps: float, weight: Any = 1.0) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of weight * BN(x), for a frozen batch norm without its own."""
    scale = weight * (variance + eps).rsqrt()
    return scale, -mean * scale


def twin(module: nn.Module, parts: Parts) -> Any:
    """Return a shallow copy with the same parameters, in which `parts` replace some modules.

    A part replaces a supernet cell's `mix`, or any other module's `forward`. The rest of the pass
    is the network's own code, and the original is left as it is.
    """
    is_replaced = module in parts
    if not (is_replaced or module._modules) or edit_detection.has_hooks_or_patches(module):
        return module
    if is_replaced and not isinstance(module, MixedNodes):
        return _copy(module, forward=parts[module])
    children = {
        name: child if child is None or (is_replaced and name == "_ops") else twin(child, parts)
        for name, child in module._modules.items()
    }
    if not is_replaced and children == module._modules:
        return module
    other = _copy(module, _modules=children, **({"mix": parts[module]} if is_replaced else {}))
    if not edit_detection.is_known(type(module)):
        other.forward = partial(_forward_and_keep, module, other)
    return other


def _copy(module: nn.Module, **changes: Any) -> Any:
    """Copy a module without copy.copy, which refuses one that has a parametrization."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), **changes)
    return other


def _forward_and_keep(module: nn.Module, twin: nn.Module, *arguments: Any, **more: Any) -> Any:
    """An edited `forward` may set attributes, which belong to the original."""
    output = type(module).forward(twin, *arguments, **more)
    ours = "_modules", "forward", "mix"
    vars(module).update({name: x for name, x in vars(twin).items() if name not in ours})
    return output
