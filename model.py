"""The stand-alone networks that a cell makes, and their sizes.

    net = NetworkCIFAR(36, 10, 20, True, genotypes.EvNAS_A)
    logits, aux_logits = net(images)    # aux_logits is None without the head, and in eval mode

The state dicts of NetworkCIFAR and NetworkImageNet have DARTS's keys.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genotypes import EDGES_201, Genotype, Genotype201
from operations import OPS, ResidualBlock, concat, drop_path, preprocess, stem


class _Cell(nn.Module):
    def __init__(
        self, genotype: Genotype, C_in: list[int], C: int, reduction: bool, reduction_prev: bool
    ) -> None:
        super().__init__()
        entries, self.concat = genotype[2:] if reduction else genotype[:2]
        self.sources = [source for _, source in entries]
        self.preprocess0 = preprocess(C_in[0], C, reduction_prev)
        self.preprocess1 = preprocess(C_in[1], C, False)
        self._ops = nn.ModuleList(
            OPS[name](C, 2 if reduction and source < 2 else 1, True) for name, source in entries
        )

    def forward(self, s0: Tensor, s1: Tensor, drop_prob: float | Tensor) -> Tensor:
        states = [self.preprocess0(s0), self.preprocess1(s1)]

        def branch(i: int) -> Tensor:
            x = self._ops[i](states[self.sources[i]])
            return x if isinstance(self._ops[i], nn.Identity) else drop_path(x, drop_prob)

        for i in range(0, len(self._ops), 2):
            states.append(branch(i) + branch(i + 1))
        return concat([states[i] for i in self.concat])


class _PoolTo2x2(nn.Module):
    """DARTS's 5x5 average, at stride 3 on an 8x8 map and 2 on a 7x7, extended to any map."""

    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < 2:
            return F.adaptive_avg_pool2d(x, 2)
        height, width = (min(math.ceil(side * 5 / 8), side - 1) for side in x.shape[2:])
        return F.avg_pool2d(x, (height, width), (x.shape[2] - height, x.shape[3] - width))


class _AuxiliaryHead(nn.Module):
    def __init__(self, C: int, num_classes: int, last_bn: bool) -> None:
        super().__init__()
        self.features = nn.Sequential(
            # In place in DARTS, where it therefore also rectifies what later cells read. They all
            # begin with a ReLU, so it makes no difference.
            nn.ReLU(),
            _PoolTo2x2(),
            nn.Conv2d(C, 128, 1, bias=False),
            nn.BatchNorm2d(128),
            nn.ReLU(),
            nn.Conv2d(128, 768, 2, bias=False),
            nn.BatchNorm2d(768) if last_bn else nn.Identity(),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(768, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


class _NetworkDARTS(nn.Module):
    """A stem, the cells, two of which reduce, and the heads."""

    drop_path_prob: float | Tensor = 0.0

    def __init__(
        self,
        C: int,
        num_classes: int,
        layers: int,
        auxiliary: bool,
        genotype: Genotype,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        C_stem = self._build_stem(in_channels, C)
        imagenet = isinstance(self, NetworkImageNet)
        self.cells = nn.ModuleList()
        widths, reduction_prev = [C_stem, C_stem], imagenet
        for i in range(layers):
            reduction = i in (layers // 3, 2 * layers // 3)
            C *= 2 if reduction else 1
            self.cells.append(_Cell(genotype, widths[-2:], C, reduction, reduction_prev))
            widths.append(C * len(genotype.reduce_concat if reduction else genotype.normal_concat))
            reduction_prev = reduction
        self.auxiliary_after = 2 * layers // 3 if auxiliary else None
        if self.auxiliary_after is not None:
            C_auxiliary = widths[2 + self.auxiliary_after]
            self.auxiliary_head = _AuxiliaryHead(C_auxiliary, num_classes, last_bn=not imagenet)
        self.classifier = nn.Linear(widths[-1], num_classes)

    def _build_stem(self, in_channels: int, C: int) -> int:
        """Build the stem, and return its number of output channels."""
        raise NotImplementedError

    def _classify(self, s0: Tensor, s1: Tensor) -> tuple[Tensor, Tensor | None]:
        aux_logits = None
        for i, cell in enumerate(self.cells):
            s0, s1 = s1, cell(s0, s1, self.drop_path_prob if self.training else 0.0)
            if self.training and i == self.auxiliary_after:
                aux_logits = self.auxiliary_head(s1)
        return self.classifier(s1.mean((2, 3))), aux_logits


class NetworkCIFAR(_NetworkDARTS):
    """For small images. The papers' has C = 36 and 20 layers."""

    def _build_stem(self, in_channels: int, C: int) -> int:
        self.stem = stem(in_channels, 3 * C)
        return 3 * C

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        x = self.stem(images)
        return self._classify(x, x)


class NetworkImageNet(_NetworkDARTS):
    """For large images: the stem divides each side by 8. The papers' has C = 48 and 14 layers."""

    def _build_stem(self, in_channels: int, C: int) -> int:
        self.stem0 = nn.Sequential(*stem(in_channels, C // 2, 2), nn.ReLU(), *stem(C // 2, C, 2))
        self.stem1 = nn.Sequential(nn.ReLU(), *stem(C, C, 2))
        return C

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        x = self.stem0(images)
        return self._classify(x, self.stem1(x))


class _Cell201(nn.Module):
    def __init__(self, genotype: Genotype201, C: int) -> None:
        super().__init__()
        self._ops = nn.ModuleList(OPS[name](C, 1, True) for name in genotype.ops)

    def forward(self, x: Tensor) -> Tensor:
        nodes = {0: x}
        for op, (source, target) in zip(self._ops, EDGES_201, strict=True):
            x = op(nodes[source])
            nodes[target] = nodes[target] + x if target in nodes else x
        return nodes[3]


class Network201(nn.Module):
    """NAS-Bench-201's network: three stages of `num_cells`. The benchmark's has C = 16 and 5."""

    def __init__(
        self, C: int, num_classes: int, num_cells: int, genotype: Genotype201, in_channels: int = 3
    ) -> None:
        super().__init__()
        self.stem = stem(in_channels, C)
        self.cells = nn.Sequential()
        for width in (C, 2 * C, 4 * C):
            if width > C:
                self.cells.append(ResidualBlock(width // 2))
            for _ in range(num_cells):
                self.cells.append(_Cell201(genotype, width))
        self.lastact = nn.Sequential(nn.BatchNorm2d(4 * C), nn.ReLU())
        self.classifier = nn.Linear(4 * C, num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        return self.classifier(self.lastact(self.cells(self.stem(images))).mean((2, 3))), None


def count_params(net: nn.Module) -> int:
    """Count the trainable parameters, without the auxiliary head."""
    return sum(p.numel() for name, p in net.named_parameters() if "auxiliary_head" not in name)


def count_madds(net: nn.Module, image_shape: tuple[int, ...]) -> int:
    """Count the multiply-adds for one image. As in the papers, only convolutions count."""
    counts, was_training = [], net.training

    def count(layer: nn.Module, _: object, out: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            counts.append(out.numel() * layer.weight[0].numel())

    with torch.no_grad(), nn.modules.module.register_module_forward_hook(count):
        net.eval()(next(net.parameters()).new_zeros(1, *image_shape))
    net.train(was_training)
    return sum(counts)


def sizes(net: nn.Module, image_shape: tuple[int, ...]) -> dict[str, int]:
    return {"params": count_params(net), "madds": count_madds(net, image_shape)}
