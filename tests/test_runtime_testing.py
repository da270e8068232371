"""Tests of runtime/testing.py."""

import pytest
import torch

import genotypes
import model
import train_final
import train_search
from backends import check
from runtime import testing
from runtime.training import Backend
from stand_ins import Graph
from support import CELL_201, SEARCH, TRAIN, refusal, words

pytestmark = pytest.mark.usefixtures("_an_old_gpu")


def test_the_test_batch_suits_the_network():
    def size(width, asked=None):
        net = model.NetworkCIFAR(width, 10, 3, False, genotypes.EvNAS_A).to("meta")
        return testing.eval_batch_size(asked, torch.device("meta"), (3, 32, 32), net)

    assert size(36) == 2**25 // (4 * 36 * 32 * 32) and size(4) == 1024 and size(36, 500) == 500


@pytest.mark.parametrize("script", [train_final, train_search])
def test_a_test_pass_that_will_not_fit_fails_within_the_first_steps(script, monkeypatch):
    def forward(self, *inputs, right=Backend.forward):
        if not torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return right(self, *inputs)

    monkeypatch.setattr(check, "fault", lambda *_: None)
    monkeypatch.setattr(Backend, "forward", forward)
    settings = SEARCH | {"bn": "batch"} if script is train_search else TRAIN | {"arch": CELL_201}
    assert "--eval_batch_size" in refusal(script.main, *words(settings | {"max_images": 400}))
    assert Graph.replays == 2  # of twenty steps or more
