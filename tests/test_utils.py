"""Tests of utils.py."""

import io
from pathlib import Path

import pytest
import torch

import train_final
import train_search
from runtime.training import Learner
from support import (
    SEARCH,
    TRAIN,
    TRAIN_201,
    image_folder,
    refusal,
    words,
)
from train_final import train
from train_search import search

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_a_home_folder_an_old_console_and_cmds_quotes(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    settings = TRAIN | {"dataset": image_folder("set", ["猫", "é"])}
    train_final.main([*words(settings), "--save=~/my run"])
    output = console.buffer.getvalue().decode("cp1252")
    assert Path("home/my run/result.json").exists() and "é, \\u732b" in output
    assert f'--weights "{Path("home/my run").resolve()}"' in output and " 0 M" not in output


@pytest.mark.parametrize(
    ("failing", "flag"),
    [
        ("runtime.training.Learner.update", "--accumulate"),
        ("torch.Tensor.topk", "--eval_batch_size"),
        ("loading.image_files.fit", "--image_size or --max_images"),
        ("model.sizes", "--init_channels"),
    ],
)
def test_running_out_of_memory_names_the_flag_at_fault(failing, flag, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(failing, fail)
    message = refusal(train_final.main, *words(TRAIN))
    assert flag in message and ("--accumulate" in message) == (flag == "--accumulate")


SMALL = TRAIN_201 | {"arch": "ResNet", "dataset": "set", "max_images": None}


def test_a_run_leaves_the_callers_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    train(**SMALL | {"dataset": image_folder("set")})
    search(**SEARCH | {"generations": 1})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.usefixtures("_unchecked")
def test_cudnn_is_deterministic_during_a_run_and_the_callers_again_after_it(monkeypatch):
    def update(learner, rate, right=Learner.update):
        seen.add((cudnn.deterministic, cudnn.benchmark))
        right(learner, rate)

    cudnn, seen = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(Learner, "update", update)
    train_search.search(**SEARCH)
    train_final.train(**TRAIN_201, arch="ResNet")
    assert seen == {(True, False)} and (cudnn.deterministic, cudnn.benchmark) == (False, True)
