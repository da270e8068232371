"""Single paths against the mixed supernet, with and without the C kernels, and samplers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import genotypes
from runtime.backend import BackendOptions, backend_for
from runtime.spaces import DARTS, NB201
from support import CELL_201, CPU
from weight_sharing import samplers
from weight_sharing.cpu_backend import PathCpu
from weight_sharing.paths import PathSizes, with_single_paths

SPACES = pytest.mark.parametrize("space", [DARTS, NB201], ids=["darts", "nb201"])


def supernets(space, width=8):
    """The mixed one takes its weights as they are, without the softmax."""
    torch.manual_seed(0)
    size = width, 10, 3 if space is DARTS else 1
    mixed, single = space.supernet(*size), with_single_paths(space).supernet(*size)
    single.load_state_dict(mixed.state_dict())
    mixed.mixing_weights = lambda weights: weights
    return mixed, single


def results(run, net, x, weights):
    net.zero_grad()
    logits = run(x, weights)
    F.cross_entropy(logits, torch.arange(len(x))).backward()
    return logits.detach(), {name: p.grad for name, p in net.named_parameters()}


def flat(gradients, like):
    zero = {name: torch.zeros_like(x) for name, x in like.items()}
    return torch.cat([(zero[k] if x is None else x).flatten() for k, x in gradients.items()])


@SPACES
@pytest.mark.parametrize("fast", [False, True], ids=["plain", "kernels"])
def test_a_path_is_the_mixed_supernet_with_the_other_weights_at_zero(space, fast):
    mixed, single = supernets(space)
    run = PathCpu(single, BackendOptions(CPU, (3, 8, 8))) if fast else single
    rng, x = np.random.default_rng(0), torch.randn(6, 3, 9, 8)
    paths = samplers.fair(space, rng)[:2] + samplers.uniform(space, rng)
    if space is NB201:
        paths += [path for _ in range(15) for path in samplers.uniform(space, rng)]
        paths.append(space.encode(genotypes.Genotype201(("none",) * 6)))
    for path in map(torch.Tensor, paths):
        wanted, wanted_gradients = results(mixed, mixed, x, path)
        logits, gradients = results(run, single, x, path)
        torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
        ours, theirs = (flat(one, wanted_gradients) for one in (gradients, wanted_gradients))
        assert (ours - theirs).norm() <= (0.02 if fast else 1e-3) * theirs.norm()


def test_only_the_operations_between_the_input_and_the_output_run():
    _, net = supernets(NB201, 2)
    # Nothing feeds node 1, and nothing reads node 2.
    ops = "none nor_conv_3x3 nor_conv_3x3 nor_conv_1x1 nor_conv_3x3 none".split()
    path = torch.Tensor(NB201.encode(genotypes.Genotype201(tuple(ops))))
    _, gradients = results(net, net, torch.randn(2, 3, 8, 8), path)
    reached = [k for k, x in gradients.items() if x is not None and k.startswith("cells.0.")]
    assert reached == ["cells.0._ops.3._ops.2.op.1.weight"]


@SPACES
def test_the_kernels_give_a_paths_weights_their_gradient(space):
    mixed, single = supernets(space)
    fast = PathCpu(single, BackendOptions(CPU, (3, 8, 8)))
    x, path = torch.randn(6, 3, 8, 8), samplers.by_size(space, np.random.default_rng(3))[0]
    path = torch.Tensor(path).requires_grad_()
    wanted, ours = (torch.autograd.grad(f(x, path).square().sum(), path)[0] for f in (mixed, fast))
    wanted = wanted * torch.from_numpy(single.live(path.detach().numpy()))
    assert (ours - wanted).norm() < 0.02 * wanted.norm()


@SPACES
def test_a_cpu_passes_its_check_and_follows_edits(space, capsys):
    _, net = supernets(space)
    options = BackendOptions(CPU, (3, 8, 8), gene_shape=space.gene_shape, bn="batch")
    backend, x = backend_for(net, options), torch.randn(4, 3, 8, 8)
    backend.check_again(x)
    assert "C kernels" in backend.in_use() and not capsys.readouterr().out
    path = torch.Tensor(np.eye(len(space.primitives))[np.full(space.gene_shape[:-1], 3)])
    before = backend(x, path)
    net.cells[-1]._ops[3]._ops[3].register_forward_hook(lambda module, inputs, y: y.flip(0))
    after = backend(x, path)
    assert not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(after, copy.deepcopy(net)(x, path), atol=1e-4, rtol=0)


@SPACES
def test_fairnas_uses_each_operation_once_on_each_edge_in_every_step(space):
    rng = np.random.default_rng(0)
    steps = np.array([samplers.fair(space, rng) for _ in range(50)])
    assert (steps.sum(1) == 1).all() and (steps.sum(-1) == 1).all()
    assert len(np.unique(steps[:, 0], axis=0)) > 45  # each edge has an order of its own


def test_large_operations_are_drawn_more_often_and_no_cell_is_dead():
    rng = np.random.default_rng(0)
    uniform, ours = (
        np.concatenate([draw(NB201, rng) for _ in range(1000)])
        for draw in (samplers.uniform, samplers.by_size)
    )
    assert uniform.mean((0, 1)) == pytest.approx([0.2] * 5, abs=0.02)
    assert ours.mean((0, 1)) == pytest.approx(np.array([1, 1, 1.5, 2.5, 1]) / 7, abs=0.02)
    assert not any(genotypes.is_dead(NB201.derive(path)) for path in ours)
    paths = np.concatenate([samplers.by_size(DARTS, rng) for _ in range(50)])
    assert (paths.sum((2, 3)) == 8).all() and not paths[..., 0].any()


def test_a_paths_size():
    size_of = PathSizes(supernets(NB201)[1], NB201)
    sizes = [size_of(NB201.encode(genotypes.Genotype201((op,) * 6))) for op in NB201.primitives]
    assert sizes == pytest.approx([0, 0, np.log(1 + 20 / 9) / np.log(21), 1, 0])
    # Two 3x3 convolutions and one 1x1 have 19 of the 54 parts.
    path = NB201.encode(genotypes.parse(CELL_201))
    assert size_of(path) == pytest.approx(np.log(1 + 20 * 19 / 54) / np.log(21))
