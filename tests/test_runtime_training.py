"""Tests of runtime/training.py."""

import copy
import math

import numpy as np
import pytest
import torch

import genotypes
import train_final
import train_search
from support import CPU, SEARCH, TRAIN, load_data
from train_search import SearchFlags

pytestmark = pytest.mark.usefixtures("_unchecked")
PLAIN = {"no_flip": True, "no_crop": True, "cutout": False, "backend": "plain"}
GENES = np.random.default_rng(0).random((3, 6, 5))


class Sgd:
    def __init__(self, net, clip, decay, nesterov):
        self.parameters, self.clip, self.decay, self.nesterov = (
            [*net.parameters()],
            clip,
            decay,
            nesterov,
        )
        self.velocities = [0] * len(self.parameters)

    def step(self, loss, rate):
        grads = torch.autograd.grad(loss, self.parameters)
        norm = math.sqrt(sum(grad.square().sum() for grad in grads))
        assert norm > self.clip
        for n, (p, grad) in enumerate(zip(self.parameters, grads, strict=True)):
            grad = grad * self.clip / norm + self.decay * p.detach()
            self.velocities[n] = 0.9 * self.velocities[n] + grad
            p.data -= rate * (
                grad + 0.9 * self.velocities[n] if self.nesterov else self.velocities[n]
            )


def cross_entropy(logits, labels, smooth=0.0):
    targets = (1 - smooth) * torch.eye(10)[labels] + smooth / 10
    return -(targets * logits.log_softmax(1)).sum(1).mean()


def assert_same_steps(before, ours, plain):
    moves = [
        torch.cat(
            [(p - q).flatten() for p, q in zip(net.parameters(), before.parameters(), strict=True)]
        )
        for net in (ours, plain)
    ]
    assert (moves[0] - moves[1]).norm() < 0.003 * moves[1].norm()


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_training(nesterov):
    recipe = {"grad_clip": 0.3, "weight_decay": 0.005, "nesterov": nesterov, "label_smooth": 0.3}
    recipe |= {"auxiliary_weight": 0.7, "drop_path_prob": 0, "epochs": 2, "max_images": 20}
    flags = train_final.TrainFlags.resolve(
        TRAIN | PLAIN | recipe | {"arch": str(genotypes.EvNAS_A)}
    )
    run = train_final.Trainer(flags, load_data(flags, CPU, "darts"), CPU)
    before, net, images = copy.deepcopy(run.net), copy.deepcopy(run.net), run.data.splits["train"]
    sgd = Sgd(net, 0.3, 0.005, nesterov)
    for epoch, rate in enumerate([0.025, 0.0125]):
        run.train_epoch(epoch)
        for x, labels in images.batches(run.learner.steps(20, epoch)):
            main, auxiliary = (cross_entropy(logits, labels, 0.3) for logits in net(x))
            sgd.step(main + 0.7 * auxiliary, rate)
    assert_same_steps(before, run.net, net)


def supernet(**settings):
    flags = SearchFlags.resolve(SEARCH | PLAIN | settings)
    return train_search.Supernet(flags, load_data(flags, CPU, "nb201", 0.5), CPU)


def test_a_search():
    run = supernet(generations=3, grad_clip=0.05, weight_decay=0.002, learning_rate_min=0.005)
    before, net = copy.deepcopy(run.net), copy.deepcopy(run.net)
    sgd = Sgd(net, 0.05, 0.002, nesterov=True)
    for generation, rate in enumerate([0.025, 0.02, 0.01]):  # a cosine from 0.025 to 0.005
        run.train(GENES, generation)
        batches = run.train_images.batches(run.learner.steps(20, generation))
        for genes, (x, labels) in zip(GENES, batches, strict=False):
            sgd.step(cross_entropy(net(x, torch.tensor(genotypes.decode_201(genes))), labels), rate)
    assert_same_steps(before, run.net, net)


@pytest.mark.parametrize(
    ("decode", "wanted"),
    [("both", [1, 1]), ("train", [1, 0]), ("fitness", [0, 1]), ("none", [0, 0])],
)
def test_which_stage_is_decoded(decode, wanted):
    run, seen = supernet(decode=decode, decode_k=2), []
    run.net.register_forward_pre_hook(lambda net, inputs: seen.append(inputs[1].numpy()))
    for stage, decoded in zip((lambda x: run.train(x, 0), run.score), wanted, strict=True):
        seen.clear()
        stage(GENES[:1])
        alpha = genotypes.decode_201(GENES[0], 2) if decoded else GENES[0]
        assert seen and np.allclose(seen, alpha)
