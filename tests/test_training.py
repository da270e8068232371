import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import checkpoints
import evaluate
import genotypes
import model
import train_final
import train_imagenet
import utils
from runtime import batches
from runtime.run_folder import read_history
from support import (
    CELL_201,
    SEARCH,
    TRAIN,
    finish,
    image_folder,
    load_data,
    refusal,
    start,
    torchrun,
    wait_for,
    weights,
    words,
)
from train_final import TrainFlags, train
from train_imagenet import ImageNetFlags
from train_search import search

pytestmark = pytest.mark.usefixtures("_unchecked")

EVNAS_A = {"arch": str(genotypes.EvNAS_A)}


def test_the_recipes_and_their_rates():
    f = TrainFlags.resolve({})
    assert (f.epochs, f.batch_size, f.init_channels, f.layers) == (600, 96, 36, 20)
    assert (f.weight_decay, f.drop_path_prob, f.auxiliary_weight, f.cutout) == (
        3e-4,
        0.2,
        0.4,
        True,
    )
    assert [f.rate(e) for e in (0, 200, 300)] == pytest.approx([0.025, 0.01875, 0.0125])

    f = TrainFlags.resolve({}, space="nb201")
    assert (f.epochs, f.batch_size, f.nesterov, f.weight_decay) == (200, 256, True, 5e-4)
    assert not (f.cutout or f.grad_clip or f.auxiliary)
    assert [f.rate(e) for e in (0, 100)] == pytest.approx([0.1, 0.05])

    f = ImageNetFlags.resolve({})
    assert (f.epochs, f.batch_size, f.init_channels, f.layers) == (250, 256, 48, 14)
    assert (f.weight_decay, f.label_smooth, f.drop_path_prob, f.cutout) == (3e-5, 0.1, 0, False)
    shares = [1, 0.6, 1 / 245, 1 / 245, 1 / 1225]
    assert [f.rate(e) / 0.1 for e in (0, 98, 244, 245, 249)] == pytest.approx(shares)

    f = ImageNetFlags.resolve({"batch_size": 1024, "learning_rate": 0.5})
    warm = [0.5 * (245 - e) / 245 * min(1, (e + 1) / 5) for e in range(7)]
    assert [f.rate(e) for e in range(7)] == pytest.approx(warm)


def test_the_result_is_the_last_epochs_and_evaluate_agrees(monkeypatch):
    result = train(**TRAIN | {"epochs": 2, "max_images": 200}, save="run")
    history = read_history(Path("run"))
    assert [line["epoch"] for line in history] == [1, 2]
    measured = evaluate.evaluate(weights="run/checkpoint.pt")
    assert all(measured[key] == result[key] for key in ("params", "madds", "top1", "top5"))

    scores = iter([90.0, 40.0])
    monkeypatch.setattr("runtime.testing.Outcomes.top", lambda *_: {"top1": next(scores)})
    assert train(**TRAIN | {"epochs": 2}, save="falling")["top1"] == 40


def new_trainer(device, **settings):
    flags = TrainFlags.resolve(TRAIN | EVNAS_A | settings)
    return train_final.Trainer(flags, load_data(flags, device, "darts"), device)


def test_the_batch_loop_never_reads_from_the_device_and_drop_path_rises():
    run = new_trainer(torch.device("meta"), epochs=4, max_images=20)
    assert run.train_epoch(3).is_meta
    assert run.net.drop_path_prob == pytest.approx(0.15)
    assert run.net.stem[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_accumulated_steps_are_the_whole_batchs(monkeypatch):
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda bn, x: x)  # its statistics are a part's
    monkeypatch.setattr(batches, "crop", lambda x, *_: x)
    plain = {"no_flip": True, "cutout": False, "backend": "plain"}
    runs = [new_trainer(torch.device("cpu"), accumulate=n, **plain) for n in (1, 3)]
    before = runs[0].net.classifier.bias.clone()
    losses = [run.train_epoch(0) for run in runs]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(run.net.state_dict() for run in runs))
    assert not torch.allclose(before, runs[0].net.classifier.bias)


def test_sigkill_and_resume_give_the_same_weights():
    settings = TRAIN | {"epochs": 8}
    process = start("train_final.py", *words(settings), "--save", "cut")
    wait_for("cut/checkpoint.pt", process)
    process.kill()
    process.communicate()
    assert not Path("cut/result.json").exists()
    train_final.main(["--resume", "cut"])
    train(**settings, save="whole")
    torch.testing.assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)


def test_two_processes_train_survive_a_kill_and_count_each_image_once(shared):
    settings = {"dataset": shared / "data/imagenette_mini", "max_images": 41, "image_size": 32}
    settings |= {"init_channels": 2, "layers": 3, "epochs": 6, "batch_size": 16, "workers": 0}
    settings |= {"learning_rate": 0.02, "device": "cpu", "save": "run", "backend": "plain"}
    process = torchrun("train_imagenet.py", *words(settings), "--resume", "run")
    wait_for("run/checkpoint.pt", process)
    children = subprocess.check_output(["pgrep", "-P", str(process.pid), "-f", "train_imagenet"])
    os.kill(int(children.split()[-1]), signal.SIGKILL)
    output = finish(process)
    assert "resuming run" in output
    history = read_history(Path("run"))
    assert [line["epoch"] for line in history] == [1, 2, 3, 4, 5, 6]
    assert output.count("epoch 6/6") == 1 and "41 test" in output
    alone = evaluate.evaluate(weights="run", workers=0)
    assert (alone["top1"], alone["top5"]) == (history[-1]["top1"], history[-1]["top5"])


def test_two_processes_learn():
    settings = TRAIN | {"dataset": image_folder("images", count=40), "max_images": 80}
    settings |= {"arch": CELL_201, "init_channels": 4, "epochs": 10, "batch_size": 16}
    finish(start("train_final.py", *words(settings), "--save", "run", processes=2))
    assert min(line["loss"] for line in read_history(Path("run"))) < 0.35  # ln 2 is chance


def test_spawned_loaders_give_what_the_main_process_would(monkeypatch):
    settings = TRAIN | {"dataset": image_folder("images", shape=(20, 30, 3)), "image_size": 16}
    train_imagenet.train(**settings, workers=0, save="main")
    spawning = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("loading.image_stream.DataLoader", spawning)
    train_imagenet.train(**settings, workers=1, save="spawned")
    torch.testing.assert_close(weights("main"), weights("spawned"), atol=0, rtol=0)


def test_over_600_m_multiply_adds_is_noted(capsys, monkeypatch):
    monkeypatch.setattr(train_final.Trainer, "epoch", lambda _: 1 / 0)
    for width in 48, 50:
        with pytest.raises(ZeroDivisionError):
            train_imagenet.train(
                dataset="shapes", max_images=10, init_channels=width, save=f"{width}"
            )
        assert ("over the mobile setting" in capsys.readouterr().out) == (width == 50)


def test_a_darts_checkpoint_scores_what_its_authors_network_does(shared, cifar):
    file, arch = shared / "data/darts_c16_l8_cifar10.pt", "genotypes/darts_c16_l8_cifar10.txt"
    arch = str(shared / "data" / arch)
    top1 = evaluate.evaluate(weights=file, arch=arch, dataset=cifar)["top1"]
    assert top1 == pytest.approx(66.83, abs=2.5)  # theirs is on ten times as many images
    state, bare = utils.load_tensors(file), checkpoints.load(file, arch)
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


def test_sizes_need_no_data(capsys):
    evaluate.main(["--arch", "evnas-a", "--dataset", "imagenet", "--json"])
    assert json.loads(capsys.readouterr().out) == {"params": 5_136_640, "madds": 569_701_440}
    assert evaluate.evaluate(arch="EvNAS_A", dataset="cifar100")["params"] == 3_678_400


def test_onnx_runtime_gives_the_same_logits():
    train(**TRAIN | {"image_size": 9}, save="run")
    evaluate.main(["--weights", "run", "--onnx", "net.onnx"])
    session, net = onnxruntime.InferenceSession("net.onnx"), checkpoints.load("run").net
    for batch in 1, 5:
        x = torch.randn(batch, 3, 9, 9)
        (logits,) = session.run(None, {"images": x.numpy()})
        np.testing.assert_allclose(logits, net(x)[0].detach(), atol=1e-4)


def test_new_images_get_class_names(capsys):
    folder = image_folder("images", ["dark", "=bright $x$"], count=20)
    train(**TRAIN | {"dataset": folder, "epochs": 10}, arch=CELL_201, save="run")
    named = evaluate.evaluate(weights="run", predict=[folder])["predictions"]
    assert len(named) == 40
    assert sum(Path(file).parent.name == name for file, name in named.items()) > 32
    Path("bad.png").write_text("no picture")
    assert "bad.png" in refusal(evaluate.main, "--weights", "run", "--predict", "bad.png")


@pytest.mark.parametrize("script", [train_final, train_imagenet], ids=["final", "imagenet"])
def test_fine_tuning_keeps_the_features_and_replaces_the_classifier(script):
    more = {"workers": 0} if script is train_imagenet else {}
    script.train(**TRAIN | more, arch="DARTS_V2", save="first")
    tuned = {"weights": "first", "epochs": 1, "learning_rate": 1e-9, "image_size": 8} | more
    script.train(**tuned, dataset=image_folder("images", "xyz"), save="other")
    script.train(**tuned, dataset="shapes", max_images=20, save="same")
    first, other, same = map(weights, ["first", "other", "same"])
    key = "cells.2.preprocess1.op.1.weight"
    torch.testing.assert_close(other[key], first[key])
    torch.testing.assert_close(same["classifier.weight"], first["classifier.weight"])
    assert len(other["classifier.weight"]) == 3
    assert checkpoints.load("other").spec.classes == ["x", "y", "z"]
    assert "another cell" in refusal(script.main, "--weights", "first", "--arch", "EvNAS_A")
