"""Tests of model.py."""

import hashlib
import json
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import genotypes
import model
import model_search
import operations
from backends import Cpu
from runtime.backend import BackendOptions
from runtime.spaces import DARTS, NB201
from support import ROOT, final_network

SETS = {
    "cifar10": (model.NetworkCIFAR, 36, 10, 20),
    "cifar100": (model.NetworkCIFAR, 36, 100, 20),
    "imagenet": (model.NetworkImageNet, 48, 1000, 14),
}


def standard(name, dataset):
    kind, *size = SETS[dataset]
    return kind(*size, True, genotypes.PUBLISHED[name])


@torch.no_grad()
def fill(net):
    for key, p in net.named_parameters():
        n = torch.from_numpy(
            np.random.RandomState(zlib.crc32(key.encode())).standard_normal(p.shape)
        )
        p.copy_(n / p[0].numel() ** 0.5 if p.dim() > 1 else key.endswith("weight") + 0.1 * n)


@pytest.mark.parametrize("fast", [False, True])
def test_reference_outputs(fast):
    reference = json.loads((ROOT / "tests/data/reference_outputs.json").read_text())
    for seed, text in reference["derived"].items():
        assert str(genotypes.derive(np.random.RandomState(int(seed)).rand(2, 14, 8))) == text
    assert len({case["network"] for case in reference["networks"]}) == 3
    for case in reference["networks"]:
        size, seed, side = (case["C"], 10, case["layers"]), case["seed"], case["image_size"]
        x = torch.from_numpy(
            np.random.RandomState(seed).standard_normal((4, 3, side, side))
        ).float()
        if case["network"] == "supernet":
            net = model_search.Network(*size)
        else:
            net = getattr(model, case["network"])(
                *size, True, genotypes.PUBLISHED[case["genotype"]]
            )
        fill(net)
        if fast:
            net = Cpu(net, BackendOptions(torch.device("cpu"), ()))
        if case["network"] == "supernet":
            logits = net(x, torch.from_numpy(4 * np.random.RandomState(seed).rand(2, 14, 8)))
        else:
            logits, aux = net(x)
            assert aux[0].tolist() == pytest.approx(case["aux_logits_of_image_0"], abs=1e-3)
        assert logits[0].tolist() == pytest.approx(case["logits_of_image_0"], abs=1e-3)
        F.cross_entropy(logits, torch.arange(4)).backward()
        norm = nn.utils.get_total_norm([p.grad for p in net.parameters() if p.grad is not None])
        assert norm.item() == pytest.approx(case["gradient_norm"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "dataset", "digest"),
    [
        ("EvNAS_A", "cifar10", "ef75afee3564ac34"),
        ("EvNAS_A", "imagenet", "2d7e5ecf832b0cd6"),
        ("DARTS_V2", "cifar10", "f57517b102f4b570"),
        ("DARTS_V2", "imagenet", "4684b782be6ee0b8"),
        ("AmoebaNet", "cifar10", "843b517c7504750b"),
        ("supernet", None, "549b5a3b09a37e61"),
    ],
)
def test_checkpoint_keys_are_those_of_darts(name, dataset, digest):
    net = standard(name, dataset) if dataset else model_search.Network(16, 10, 8)
    lines = [
        f"{key} {'x'.join(map(str, x.shape))}"
        for key, x in net.state_dict().items()
        if not key.endswith("num_batches_tracked")
    ]
    assert hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16] == digest


def test_parameter_counts():
    assert model.count_params(model_search.Network(16, 10, 8)) == 1_930_618
    assert model.count_params(model_search.Network(16, 100, 8)) == 1_953_748
    assert model.count_params(model_search.Network201(16, 10, 5)) == 1_686_106
    cell = genotypes.Genotype201(("nor_conv_1x1", "nor_conv_3x3", "nor_conv_3x3", *["none"] * 3))
    assert model.count_params(final_network(NB201, cell, 10, 3)) == 73_306 + 28_000 + 2 * 243_040


@pytest.mark.parametrize("seed", range(12))
def test_any_size_channels_and_classes(seed):
    rng = np.random.default_rng(seed)
    channels, height, width, classes, C = rng.integers([1, 8, 8, 2, 2], [7, 70, 70, 40, 7]).tolist()
    x = torch.randn(2, channels, height, width).contiguous(memory_format=torch.channels_last)
    cell, alpha = DARTS.derive(rng.random((2, 14, 8))), torch.rand(6, 5)
    cell = genotypes.AmoebaNet if seed % 4 == 0 else cell
    outputs = []
    for network in model.NetworkCIFAR, model.NetworkImageNet:
        net = network(C, classes, 3 + seed % 3, True, cell, channels)
        net.drop_path_prob = 0.2
        outputs += Cpu(net, BackendOptions(x.device, ()))(x)
    outputs.append(model.Network201(C, classes, 1, NB201.derive(alpha), channels)(x)[0])
    outputs.append(model_search.Network201(C, classes, 1, channels)(x, alpha))
    outputs.append(model_search.Network(C, classes, 3, channels, nodes=2)(x, torch.rand(2, 5, 8)))
    assert {y.shape for y in outputs} == {(2, classes)}
    assert sum(outputs).isfinite().all()
    sum(outputs).sum().backward()


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    x = operations.drop_path(torch.ones(4000, 2, 2, 2), 0.2).flatten(1)
    assert (x == x[:, :1]).all() and x.unique().tolist() == [0, 1.25]
    assert x.mean() == pytest.approx(1, abs=0.03)


def test_published_cells_and_their_sizes(monkeypatch):
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda weight, a: weight.data.zero_())
    cells = json.loads((ROOT / "tests/data/published_cells.json").read_text())["cells"]
    assert cells.keys() == genotypes.PUBLISHED.keys() and len(cells) == 16
    for name, cell in cells.items():
        ours = json.loads(json.dumps(genotypes.PUBLISHED[name]))
        assert ours == [cell[field] for field in genotypes.Genotype._fields]
        for dataset in SETS:
            side = 224 if dataset == "imagenet" else 32
            assert model.sizes(standard(name, dataset), (3, side, side)) == {
                "params": cell["computed"]["params"][dataset],
                "madds": cell["computed"]["madds_conv_only"][dataset],
            }
