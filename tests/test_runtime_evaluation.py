"""Tests of runtime/evaluation.py."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import evaluate
import genotypes
import model
import train_final
import train_search
from backends import check, recheck
from runtime import evaluation, intervals
from runtime.backend import Backend
from stand_ins import Graph
from support import CELL_201, SEARCH, TRAIN_201, refusal, words

pytestmark = pytest.mark.usefixtures("_an_old_gpu")


def test_the_test_batch_suits_the_network():
    def size(width, asked=None):
        net = model.NetworkCIFAR(width, 10, 3, False, genotypes.EvNAS_A).to("meta")
        return evaluation.eval_batch_size(asked, torch.device("meta"), (3, 32, 32), net)

    assert size(36) == 2**25 // (4 * 36 * 32 * 32) and size(4) == 1024 and size(36, 500) == 500


@pytest.mark.parametrize("script", [train_final, train_search])
def test_a_test_pass_that_will_not_fit_fails_within_the_first_steps(script, monkeypatch):
    def forward(self, *inputs, right=Backend.forward):
        if not torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return right(self, *inputs)

    monkeypatch.setattr(check, "fault", lambda *_: None)
    monkeypatch.setattr(recheck, "fault", lambda *_: None)
    monkeypatch.setattr(Backend, "forward", forward)
    settings = (
        SEARCH | {"bn": "batch"} if script is train_search else TRAIN_201 | {"arch": CELL_201}
    )
    assert "--eval_batch_size" in refusal(
        script.main, *words(settings | {"max_images": 400, "batch_size": 10})
    )
    assert Graph.replays == 2  # of twenty steps or more


@pytest.mark.parametrize(("right", "count"), [(73, 80), (0, 5), (1000, 1000)])
def test_an_interval_is_wilsons(right, count):
    found = intervals.wilson(np.arange(count) < right, np.full(count, ""), np.ones(count))
    wanted = binomtest(right, count).proportion_ci(method="wilson")
    assert found == pytest.approx([100 * wanted.low, 100 * wanted.high], abs=0.01)


@pytest.mark.usefixtures("_unchecked")
def test_every_test_accuracy_comes_with_its_interval(capsys):
    result = train_final.train(**TRAIN_201, arch="ResNet", save="run")
    words = "(95 % interval {:.1f} to {:.1f})".format(*result["top1_interval"])
    assert words in capsys.readouterr().out
    evaluate.main(["--weights", "run"])
    assert capsys.readouterr().out.count("95 % interval") == 3
    assert evaluate.evaluate(weights="run")["top5_interval"] == result["top5_interval"]
