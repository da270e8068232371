"""The networks written the obvious way, module by module: the baseline of every speed ratio.

It shares no code with the product's networks but has their state dict keys, so the tests use it
as an oracle too. Like the authors' programs it needs even map sizes.
"""

import itertools

import torch
from torch import nn

DARTS_OPS = ["none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"]
DARTS_OPS += ["sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"]
NB201_OPS = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"]


class Layers(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.op = nn.Sequential(*layers)

    def forward(self, x):
        return self.op(x)


class Nothing(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return x[:, :, :: self.stride, :: self.stride].mul(0.0)


class Halve(nn.Module):
    def __init__(self, c_in, c_out, affine):
        super().__init__()
        self.conv_1 = conv(c_in, c_out // 2, 1, 2)
        self.conv_2 = conv(c_in, c_out // 2, 1, 2)
        self.bn = nn.BatchNorm2d(c_out, affine=affine)

    def forward(self, x):
        x = x.relu()
        return self.bn(torch.cat([self.conv_1(x), self.conv_2(x[:, :, 1:, 1:])], 1))


def conv(c_in, c_out, k, stride=1, dilation=1, groups=1):
    return nn.Conv2d(c_in, c_out, k, stride, dilation * (k // 2), dilation, groups, bias=False)


def dense(c_in, c_out, k, stride, affine):
    return Layers(nn.ReLU(), conv(c_in, c_out, k, stride), nn.BatchNorm2d(c_out, affine=affine))


def operation(name, c, stride, affine, pool_bn=False):
    def separable(stride, dilation):
        depthwise = conv(c, c, int(name[-1]), stride, dilation, c)
        return [nn.ReLU(), depthwise, conv(c, c, 1), nn.BatchNorm2d(c, affine=affine)]

    if name == "none":
        return Nothing(stride)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Halve(c, c, affine)
    if name.startswith("sep"):
        return Layers(*separable(stride, 1), *separable(1, 1))
    if name.startswith("dil"):
        return Layers(*separable(stride, 2))
    if name.startswith("nor"):
        return dense(c, c, int(name[-1]), stride, affine)
    average = nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    pool = average if name.startswith("avg") else nn.MaxPool2d(3, stride, 1)
    return nn.Sequential(pool, nn.BatchNorm2d(c, affine=False)) if pool_bn else pool


class MixedEdge(nn.Module):
    def __init__(self, names, c, stride, pool_bn):
        super().__init__()
        self._ops = nn.ModuleList(operation(name, c, stride, False, pool_bn) for name in names)

    def forward(self, x, weights):
        return sum(weight * op(x) for weight, op in zip(weights, self._ops, strict=True))


def mixed_nodes(states, edges, weights):
    row = 0
    while row < len(edges):
        states = [*states, sum(edges[row + i](x, weights[row + i]) for i, x in enumerate(states))]
        row += len(states) - 1
    return states


class Cell(nn.Module):
    """A cell of the supernet or, given a genotype, of the final network."""

    def __init__(self, widths, c, reduction, reduction_prev, genotype):
        super().__init__()
        final, self.reduction = genotype is not None, reduction
        self.preprocess0 = (
            Halve(widths[0], c, final) if reduction_prev else dense(widths[0], c, 1, 1, final)
        )
        self.preprocess1 = dense(widths[1], c, 1, 1, final)
        strides = [2 if reduction else 1] * 2 + [1] * 3
        if final:
            self.entries = genotype.reduce if reduction else genotype.normal
            ops = [operation(name, c, strides[i], True) for name, i in self.entries]
        else:
            ops = [MixedEdge(DARTS_OPS, c, strides[i], True) for n in range(2, 6) for i in range(n)]
        self._ops = nn.ModuleList(ops)

    def forward(self, s0, s1, alpha, drop_prob):
        states = [self.preprocess0(s0), self.preprocess1(s1)]
        if alpha is not None:
            weights = alpha[int(self.reduction)].softmax(-1)
            return torch.cat(mixed_nodes(states, self._ops, weights)[2:], 1)
        branches = []
        for op, (_, source) in zip(self._ops, self.entries, strict=True):
            x = op(states[source])
            if drop_prob and not isinstance(op, nn.Identity):
                x = x / (1 - drop_prob) * x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - drop_prob)
            branches.append(x)
            if len(branches) % 2 == 0:
                states.append(branches[-2] + branches[-1])
        return torch.cat(states[2:], 1)


class Network(nn.Module):
    """The DARTS supernet or, given a four-node genotype, the final CIFAR network."""

    drop_path_prob = 0.0

    def __init__(self, c, num_classes, layers, genotype=None):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 3 * c, 3), nn.BatchNorm2d(3 * c))
        self.cells, widths = nn.ModuleList(), [3 * c, 3 * c]
        reductions = (layers // 3, 2 * layers // 3)
        for i in range(layers):
            c *= 2 if i in reductions else 1
            self.cells.append(Cell(widths[-2:], c, i in reductions, i - 1 in reductions, genotype))
            widths.append(4 * c)
        self.classifier = nn.Linear(4 * c, num_classes)
        if genotype is not None:
            self.auxiliary_head = nn.Module()
            self.auxiliary_head.features = nn.Sequential(
                *(nn.ReLU(), nn.AvgPool2d(5, 3), conv(4 * c, 128, 1), nn.BatchNorm2d(128)),
                *(nn.ReLU(), nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768), nn.ReLU()),
            )
            self.auxiliary_head.classifier = nn.Linear(768, num_classes)

    def forward(self, images, alpha=None):
        s0 = s1 = self.stem(images)
        for i, cell in enumerate(self.cells):
            s0, s1 = s1, cell(s0, s1, alpha, self.drop_path_prob)
            if alpha is None and i == 2 * len(self.cells) // 3:
                aux = self.auxiliary_head.classifier(self.auxiliary_head.features(s1).flatten(1))
        logits = self.classifier(s1.mean((2, 3)))
        return (logits, aux) if alpha is None else logits


class ChosenEdge(nn.Module):
    def __init__(self, name, c):
        super().__init__()
        self.chosen = operation(name, c, 1, True)

    def forward(self, x, weights):
        return self.chosen(x)


class Cell201(nn.Module):
    def __init__(self, c, names):
        super().__init__()
        self._ops = nn.ModuleList(
            ChosenEdge(names[n], c) if names else MixedEdge(NB201_OPS, c, 1, False)
            for n in range(6)
        )

    def forward(self, x, weights):
        return mixed_nodes([x], self._ops, weights)[-1]


class Residual(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.conv_a, self.conv_b = dense(c, 2 * c, 3, 2, True), dense(2 * c, 2 * c, 3, 1, True)
        self.downsample = nn.Sequential(nn.AvgPool2d(2), conv(c, 2 * c, 1))

    def forward(self, x, weights):
        return self.downsample(x) + self.conv_b(self.conv_a(x))


class Network201(nn.Module):
    """The NAS-Bench-201 supernet or, given the names of a cell's operations, its network."""

    def __init__(self, c, num_classes, num_cells, names=None):
        super().__init__()
        self.stem = nn.Sequential(conv(3, c, 3), nn.BatchNorm2d(c))
        stages = [[Cell201(width, names) for _ in range(num_cells)] for width in (c, 2 * c, 4 * c)]
        self.cells = nn.ModuleList(
            [*stages[0], Residual(c), *stages[1], Residual(2 * c), *stages[2]]
        )
        self.lastact = nn.Sequential(nn.BatchNorm2d(4 * c), nn.ReLU())
        self.classifier = nn.Linear(4 * c, num_classes)

    def forward(self, images, alpha=None):
        x, weights = self.stem(images), [None] * 6 if alpha is None else alpha.softmax(-1)
        for cell in self.cells:
            x = cell(x, weights)
        return self.classifier(self.lastact(x).mean((2, 3)))


def path_nodes(states, edges, chosen):
    """Compute a cell's nodes from `chosen`: (source, target, row, column) of each operation."""
    states = dict(enumerate(states))
    for source, target, row, column in chosen:
        y = edges[row]._ops[column](states[source])
        states[target] = states[target] + y if target in states else y
    return states


class Path(nn.Module):
    """Runs one path of a supernet above, and skips every other operation."""

    def __init__(self, supernet, chosen):
        """`chosen` has a list for `path_nodes`: for the normal cell, and for any reduction cell."""
        super().__init__()
        self.supernet, self.chosen = supernet, chosen

    def forward(self, images):
        net = self.supernet
        s0 = s1 = net.stem(images)
        for cell in net.cells:
            if isinstance(cell, Cell):
                inputs = [cell.preprocess0(s0), cell.preprocess1(s1)]
                states = path_nodes(inputs, cell._ops, self.chosen[cell.reduction])
                s0, s1 = s1, torch.cat([states[n] for n in range(2, 6)], 1)
            elif isinstance(cell, Cell201):
                s1 = path_nodes([s1], cell._ops, self.chosen[0])[3]
            else:
                s1 = cell(s1, None)
        s1 = net.lastact(s1) if isinstance(net, Network201) else s1
        return net.classifier(s1.mean((2, 3)))


class Own(nn.Module):
    """The default network of --preset own, for colour images."""

    def __init__(self, c, num_classes):
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2, bias=False).requires_grad_(False)
        widths = [24, 2 * c, 4 * c, 8 * c]
        self.steps = nn.ModuleList(
            nn.Sequential(nn.ReLU(), conv(a, b, 3), nn.MaxPool2d(2), nn.BatchNorm2d(b))
            for a, b in itertools.pairwise(widths)
        )
        self.cells = nn.ModuleList(dense(width, width, 3, 1, True) for width in widths[1:])
        self.classifier = nn.Linear(5 * widths[-1], num_classes)

    def forward(self, images):
        x = self.whiten(nn.functional.pad(images, (0, 1, 0, 1), "replicate"))
        for step, cell in zip(self.steps, self.cells, strict=True):
            x = step(x)
            x = x + cell(x)
        x = x.relu()
        quarters = nn.functional.avg_pool2d(x, 2).flatten(1)
        return self.classifier(torch.cat([x.mean((2, 3)), quarters / 2], 1))
