"""A property test: after any edits, at any steps, a fast back end computes what the modules do.

The comparison at the start of each epoch is off here, so every edit has to be noticed at once.
"""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import model_search
import operations
import stand_ins
import train_final
import train_search
from runtime.training import Batch
from support import CPU, DARTS_SEARCH, SEARCH, TRAIN, TRAIN_201, load_data

pytestmark = pytest.mark.usefixtures("_unchecked")
WIDE = {"init_channels": 8, "max_images": 20}  # enough channels for the C kernels
NETWORKS = {
    "darts": DARTS_SEARCH | WIDE,
    "nb201": SEARCH | WIDE | {"bn": "running"},
    "final": TRAIN | WIDE | {"arch": "EvNAS_A", "auxiliary": False, "drop_path_prob": 0},
    "skeleton": TRAIN_201 | WIDE | {"arch": "PlainCNN", "image_size": 16},
}


def some(net, rng, kind, fits=lambda layer: True):
    """A third of the layers of a kind, each with its parent and its name there."""
    places = [(x, p, name) for p in net.modules() for name, x in p.named_children()]
    places = [place for place in places if type(place[0]) is kind and fits(place[0])]
    return rng.sample(places, -(-len(places) // 3))


def setting(kind, fits=lambda layer: True, **values):
    def edit(net, rng, patch):
        for layer, *_ in some(net, rng, kind, fits):
            for name, value in values.items():
                setattr(layer, name, value)

    return edit


def swapping(kind, make, fits=lambda layer: True):
    def edit(net, rng, patch):
        for layer, parent, name in some(net, rng, kind, fits):
            setattr(parent, name, make(layer))

    return edit


def applying(kind, change, fits=lambda layer: True):
    return lambda net, rng, patch: [change(x) for x, *_ in some(net, rng, kind, fits)]


def patching(owner, name, wrap):
    return lambda net, rng, patch: patch.setattr(owner, name, wrap(getattr(owner, name)))


def is_3x3(conv):
    return conv.kernel_size == (3, 3) and conv.dilation == (1, 1) and conv.padding == (1, 1)


def is_1x1(conv):
    return conv.kernel_size == (1, 1) and conv.in_channels % 4 == conv.out_channels % 4 == 0


def is_plain(conv):
    return "weight" in conv._parameters


def like(conv, k, **changes):
    settings = {"stride": conv.stride, "padding": k // 2, "groups": conv.groups, "bias": False}
    return nn.Conv2d(conv.in_channels, conv.out_channels, k, **settings | changes)


def scaled(function):
    return lambda *arguments, **options: 0.7 * function(*arguments, **options)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x).tanh()


def pruned(conv):
    prune.custom_from_mask(conv, "weight", conv.weight > 0)


def new_data(conv):
    conv.weight.data = conv.weight.data.flip(0)


EDITS = {
    "padding mode": setting(nn.Conv2d, is_3x3, padding_mode="replicate"),
    "dilation": setting(nn.Conv2d, is_3x3, dilation=(2, 2), padding=(2, 2)),
    "dilation of one axis": setting(nn.Conv2d, is_3x3, dilation=(1, 2), padding=(1, 2)),
    "eps": setting(nn.BatchNorm2d, eps=0.3),
    "momentum": setting(nn.BatchNorm2d, momentum=0.6),
    "no momentum": setting(nn.BatchNorm2d, momentum=None),
    "frozen batch norm": setting(nn.BatchNorm2d, training=False),
    "no statistics": setting(
        nn.BatchNorm2d, track_running_stats=False, running_mean=None, running_var=None
    ),
    "pooling window": setting(nn.MaxPool2d, lambda x: x.padding == 1, kernel_size=5, padding=2),
    "class": setting(nn.Conv2d, is_plain, __class__=Doubled),
    "grouped": swapping(nn.Conv2d, partial(like, k=1, groups=4), is_1x1),
    "1x1 to 3x3": swapping(nn.Conv2d, partial(like, k=3), is_1x1),
    "3x3 to 5x5": swapping(nn.Conv2d, partial(like, k=5), is_3x3),
    "depthwise to dense": swapping(nn.Conv2d, partial(like, k=3, groups=1), is_3x3),
    "bias": swapping(nn.Conv2d, partial(like, k=3, bias=True), is_3x3),
    "activation": swapping(nn.ReLU, lambda _: nn.GELU()),
    "no activation": swapping(nn.ReLU, lambda _: nn.Sequential()),
    "affine": swapping(nn.BatchNorm2d, lambda bn: nn.BatchNorm2d(bn.num_features, eps=0.2)),
    "group norm": swapping(nn.BatchNorm2d, lambda bn: nn.GroupNorm(1, bn.num_features)),
    "pruned operation": swapping(nn.Identity, lambda _: operations.Zero(1)),
    "appended layer": applying(nn.Sequential, lambda layers: layers.append(nn.ReLU())),
    "new data": applying(nn.Conv2d, new_data, is_plain),
    "frozen weight": applying(nn.Conv2d, lambda conv: conv.requires_grad_(False), is_3x3),
    "weight norm": applying(nn.Conv2d, parametrizations.weight_norm, is_plain),
    "classifier's weight norm": applying(nn.Linear, parametrizations.weight_norm),
    "pruning": applying(nn.Conv2d, pruned, is_plain),
    "hook": applying(nn.BatchNorm2d, lambda x: x.register_forward_hook(lambda *y: y[2].abs())),
    "pre-hook": applying(nn.ReLU, lambda x: x.register_forward_pre_hook(lambda _, y: y[0] - 1)),
    "method of one layer": applying(
        nn.Conv2d, lambda x: setattr(x, "_conv_forward", scaled(x._conv_forward))
    ),
    "method of torch": patching(nn.Conv2d, "_conv_forward", scaled),
    "function of torch": patching(F, "relu", lambda _: lambda x, inplace: F.leaky_relu(x, 0.3)),
    "torch's function for another": patching(F, "relu", lambda _: F.silu),
    "torch's forward for ours": patching(
        operations.AvgPool, "forward", lambda _: nn.AvgPool2d.forward
    ),
    "equation 1": patching(model_search.MixedOp, "forward", scaled),
    "an operation": patching(operations.Chain, "forward", scaled),
}


def outcomes(network, backend, edits, steps, seed):
    """The losses of some steps, and then all gradients, statistics and any scored logits."""
    settings = NETWORKS[network] | {"backend": "plain" if backend == "plain" else "auto"}
    with pytest.MonkeyPatch.context() as patch:
        if backend == "cuda":
            stand_ins.pretend_cuda(patch, (7, 5))
        run, alpha = built(settings)
        images = torch.randn(4, 4, 3, *[settings["image_size"]] * 2)
        scalar, losses, rng = run.backend.scalar, [], random.Random(seed)
        setting = alpha[0] if alpha else scalar(0.0)
        for step in range(steps):
            if step in edits:
                EDITS[edits[step]](run.net, rng, patch)
                run.learner.parameters[:] = run.net.parameters()
            run.net.zero_grad()
            batch = Batch(scalar(4), [(images[step % 4], torch.arange(4))])
            losses.append(run.learner.fast_step(scalar(0.0), setting, batch).item())
        gradients = [p.grad.flatten() for p in run.net.parameters() if p.grad is not None]
        results = {"losses": torch.tensor(losses)}
        if backend != "cuda":  # a replay does not set `grad`
            results["gradients"] = torch.cat(gradients)
        if "bn" in settings or not alpha:  # otherwise a GPU keeps no running statistics
            buffers = [x.flatten() for x in run.net.buffers() if x.is_floating_point()]
            results["statistics"] = torch.cat(buffers)
        if alpha:
            with torch.no_grad():
                results["scored"] = run.backend.scorer(*alpha, images[0])(images[1]).clone()
    return results


def built(settings):
    if "arch" in settings:
        flags = train_final._flags(train_final.TrainFlags, settings)
        return train_final.Trainer(flags, load_data(flags, CPU, "darts"), CPU), []
    flags = train_search.SearchFlags.resolve(settings)
    supernet = train_search.Supernet(flags, flags.load_data(CPU), CPU)
    return supernet, [torch.randn(supernet.space.gene_shape)]


def assert_like_plain(network, backend, edits, seed):
    steps = max(edits) + (5 if backend == "cuda" else 1)  # so that a GPU replays again
    wanted, ours = (outcomes(network, kind, edits, steps, seed) for kind in ("plain", backend))
    for name, x in ours.items():
        limit = 0.03 if name == "gradients" else 1e-3  # rounding flips a few ReLUs
        assert (x - wanted[name]).norm() <= limit * wanted[name].norm(), (name, edits)


@pytest.mark.parametrize("seed", range(len(EDITS) // 3 + 1))
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_random_edits_at_random_steps(backend, seed):
    """Over the seeds, each kind of edit is made at least once."""
    order, rng = random.Random(backend).sample([*EDITS], len(EDITS)), random.Random(seed)
    names = (order + order)[3 * seed : 3 * seed + 3]
    edits = dict(
        zip(rng.sample(range(3, 9) if backend == "cuda" else range(4), 3), names, strict=True)
    )
    assert_like_plain(rng.choice([*NETWORKS, "darts", "nb201"]), backend, edits, seed)
