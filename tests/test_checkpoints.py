"""Tests of checkpoints.py."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import checkpoints
import evaluate
import genotypes
import model
from runtime.batches import normalise
from runtime.run_files import load_tensors
from support import ROOT, SEARCH, TRAIN, TRAIN_201, refusal, weights
from train_final import train
from train_search import search

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_a_checkpoint_with_a_hole_is_refused_and_thops_counts_are_not():
    state = model.NetworkCIFAR(16, 10, 3, False, genotypes.DARTS_V2).state_dict()
    state |= {key: torch.zeros(1) for key in ("total_ops", "cells.0.total_params")}
    torch.save(state, "net.pt")
    assert checkpoints.load("net.pt", "DARTS_V2").blueprint.depth == 3
    content = bytearray(Path("net.pt").read_bytes())
    start = content.index(state["classifier.weight"].numpy().tobytes())
    content[start : start + 8192] = bytes(8192)
    Path("net.pt").write_bytes(content)
    assert "damaged" in refusal(evaluate.main, "--weights", "net.pt", "--arch", "DARTS_V2")


SMALL = TRAIN_201 | {"arch": "ResNet", "dataset": "set", "max_images": None}


@pytest.mark.parametrize(
    ("trained_on", "most"), [("set.npz", 60_000), ("set.npz", 200), ("set", 4000)]
)
def test_16_bit_files_and_arrays_give_the_same(trained_on, most, capsys):
    x, y = np.random.default_rng(0).integers(most, size=(12, 8, 8), dtype="u2"), np.arange(12) % 2
    np.savez("set.npz", x=x, y=y)
    files = [Path(f"set/{label}/{n:02}.png") for n, label in enumerate(y)]
    for path, pixels in zip(files, x, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    train(**SMALL | {"dataset": trained_on}, save="run")
    wanted = (net := checkpoints.load("run")).probabilities(x)
    for same in files, map(Image.open, files):
        torch.testing.assert_close(net.probabilities(same), wanted)
    assert "another scale" not in capsys.readouterr().out


@pytest.mark.parametrize("channels", [1, 3, 9])
def test_one_image_is_one_image_in_any_form(channels):
    x = torch.rand(12, channels, 10, 12)
    train(
        **SMALL | {"dataset": TensorDataset(x, torch.arange(12) % 2), "image_size": None},
        save="run",
    )
    wanted = (net := checkpoints.load("run")).probabilities(x)
    forms = [x[0], x[0].numpy(), x[0].permute(1, 2, 0), [x[0]], x[:1]] + [x[0, 0]] * (channels == 1)
    for form in forms:
        torch.testing.assert_close(net.probabilities(form), wanted[:1])
    if channels == 1:
        assert len(net.predict(x[:3, 0])) == 3


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_the_weights_of_a_compiled_model(prefix):
    state = (
        checkpoints.Blueprint(str(checkpoints.genotypes.DARTS_V2), 2, 3).build(10, 3).state_dict()
    )
    torch.save({prefix + key: x for key, x in state.items()}, "net.pt")
    torch.testing.assert_close(checkpoints.load("net.pt", "DARTS_V2").net.state_dict(), state)


def test_a_darts_checkpoint_scores_what_its_authors_network_does(shared, cifar):
    file, arch = shared / "data/darts_c16_l8_cifar10.pt", "genotypes/darts_c16_l8_cifar10.txt"
    arch = str(shared / "data" / arch)
    top1 = evaluate.evaluate(weights=file, arch=arch, dataset=cifar)["top1"]
    assert top1 == pytest.approx(66.83, abs=2.5)  # theirs is on ten times as many images
    state, bare = load_tensors(file), checkpoints.load(file, arch)
    prefixed = {f"module.{key}": x for key, x in state.items()}
    for content in prefixed, {"epoch": 9, "state_dict": prefixed, "best_acc_top1": np.float64(1)}:
        torch.save(content, "other.pth.tar", _use_new_zipfile_serialization=False)
        other = checkpoints.load("other.pth.tar", arch)
        torch.testing.assert_close(other.net.state_dict(), bare.net.state_dict(), atol=0, rtol=0)
        assert other.spec == bare.spec


def test_an_imagenet_checkpoint_of_others_tells_its_own_size():
    net = model.NetworkImageNet(6, 1000, 5, True, genotypes.PDARTS)
    torch.save({"state_dict": net.state_dict()}, "net.pt")
    loaded, x = checkpoints.load("net.pt", "pdarts"), torch.randn(1, 3, 224, 224)
    assert loaded.spec.shape == (3, 224, 224)
    torch.testing.assert_close(loaded.net(x)[0], net.eval()(x)[0])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_weights_that_do_not_fit_are_refused_whole():
    state = model.NetworkCIFAR(4, 10, 3, False, genotypes.DARTS_V2).state_dict()
    key = "cells.0._ops.0.op.2.weight"
    for content, arch, cause in (
        (state, "EvNAS_A", "cells.0._ops.2.op.1.weight is (4, 1, 3, 3) instead of (4, 1, 5, 5)"),
        ({k: x for k, x in state.items() if k != key}, "DARTS_V2", f"it lacks {key}"),
        (state | {"extra": torch.ones(1)}, "DARTS_V2", "the network has no extra"),
        ({"state_dict": Payload()}, "DARTS_V2", "not allowed"),
    ):
        torch.save(content, "net.pt")
        assert cause in refusal(evaluate.main, "--weights", "net.pt", "--arch", arch)
    assert not Path("ran").exists()
    torch.save(state, "net.pt")
    assert "name it with --arch" in refusal(evaluate.main, "--weights", "net.pt")
    search(**SEARCH, save="search")
    assert "pass that folder to --arch" in refusal(evaluate.main, "--weights", "search")
    assert "folder to --arch" in refusal(evaluate.main, "--arch", "search/checkpoint.pt")
    torch.save(weights("search"), "net.pt")
    assert "supernet" in refusal(evaluate.main, "--weights", "net.pt")


OF_A_SEARCH = {"arch": "PlainCNN", "stem": "standard", "head": "quarters", "views": True}


@pytest.mark.parametrize("network", [{}, OF_A_SEARCH], ids=["papers", "own"])
def test_onnx_runtime_gives_the_same_from_pixels(network):
    train(**(TRAIN_201 if network else TRAIN) | network | {"image_size": 17}, save="run")
    times = evaluate.evaluate(weights="run", latency=True, onnx="net.onnx")
    assert times["onnx_latency"] > 0
    for folder in ROOT, Path(torch.__file__).parent, Path.cwd():
        assert str(folder).encode() not in Path("net.onnx").read_bytes()
    session, trained = onnxruntime.InferenceSession("net.onnx"), checkpoints.load("run")
    spec = json.loads(session.get_modelmeta().custom_metadata_map["evnas"])
    assert spec["scale"] == "0 to 1" and min(trained.spec.mean) > 0.1
    for batch in 1, 5:
        x = torch.randint(256, (batch, 3, 17, 17), dtype=torch.uint8)
        (logits,) = session.run(None, {"images": (x / 255).numpy()})
        wanted = trained.net(normalise(x, trained.spec.moments(x.device)))[0]
        np.testing.assert_allclose(logits, wanted.detach(), atol=1e-4)


def test_others_weights_must_have_the_cell_of_the_pickle_beside_them():
    entries, nodes = [("sep_conv_3x3", 0), ("max_pool_3x3", 1)] * 4, [2, 3, 4, 5]
    cell = genotypes.Genotype(entries, nodes, entries, nodes)
    torch.save(model.NetworkCIFAR(2, 10, 3, False, cell).state_dict(), "weights.pt")
    Path("genotype.pickle").write_bytes(pickle.dumps(cell))
    for arch in None, cell:
        assert checkpoints.load("weights.pt", arch).blueprint.genotype == str(cell)
    with pytest.raises(ValueError, match=r"genotype.pickle has another cell"):
        checkpoints.load("weights.pt", str(cell).replace("max_pool", "avg_pool"))
