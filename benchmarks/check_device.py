"""Check a device against the CPU, search and train on it with a resume, then time everything.

    python benchmarks/check_device.py --device cuda
    python benchmarks/check_device.py --device cuda --only      the checks alone

It downloads nothing, and exits with an error if a check fails.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import baseline
import folding
import genotypes
import learner
import model
import speed
import train_final
import train_imagenet
import train_search
import utils
from spaces import SPACES


def relative_error(ours, plain):
    return float((ours.detach().cpu().float() - plain.detach()).norm() / plain.detach().norm())


def network_errors(device, kind):
    """(what, error, tolerance) of our network on the device against the plain one on the CPU."""
    torch.manual_seed(0)
    if kind == "final":
        plain, alpha = baseline.Network(16, 10, 3, genotypes.EvNAS_A), []
        net = model.NetworkCIFAR(16, 10, 3, True, genotypes.EvNAS_A)
    else:
        network, depth = (baseline.Network, 3) if kind == "darts" else (baseline.Network201, 1)
        plain, alpha = network(16, 10, depth), [torch.rand(SPACES[kind].gene_shape)]
        net = SPACES[kind].supernet(16, 10, depth)
    net.load_state_dict(plain.state_dict())
    learner.to_device(net, device)
    images, labels = torch.randn(8, 3, 32, 32), torch.arange(8)
    x = images.to(device, memory_format=torch.channels_last)
    alpha_there = [a.to(device) for a in alpha]

    def logits_and_gradient(net, x, alpha):
        logits = net(x, *alpha) if alpha else net(x)[0]
        F.cross_entropy(logits, labels.to(x.device)).backward()
        grads = [p.grad.flatten() for _, p in sorted(net.named_parameters()) if p.grad is not None]
        return logits, torch.cat(grads)

    ours, wanted = (
        logits_and_gradient(net, x, alpha_there),
        logits_and_gradient(plain, images, alpha),
    )
    yield "logits", relative_error(ours[0], wanted[0]), 1e-4
    yield "gradients", relative_error(ours[1], wanted[1]), 1e-2
    if alpha:
        folding.calibrate(plain, images, *alpha)
        for dtype, tolerance in (torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                folding.calibrate(net, x, *alpha_there)
                with folding.folded(net):
                    logits = net(x, *alpha_there)
            error = relative_error(logits, plain(images, *alpha))
            yield f"folded logits in {dtype}", error, tolerance


def interrupted_and_resumed(run, **settings):
    """The history of a run that is stopped after its first checkpoint, and then continued."""
    save = utils.RunFolder.save

    def save_and_stop(folder, state):
        save(folder, state)
        raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with (
            mock.patch.object(utils.RunFolder, "save", save_and_stop),
            contextlib.suppress(KeyboardInterrupt),
        ):
            run(save=folder, **settings)
        run(resume=folder)
        return utils.read_history(Path(folder))


def run_errors(device, toy):
    """The last loss over the first must be below 1."""
    common = {"dataset": "shapes", "device": str(device), "batch_size": 16, "learning_rate": 0.02}
    common |= {"max_images": 160 if toy else 1000, "init_channels": 4 if toy else 16}
    search = {"pop_size": 2, "generations": 3, "train_portion": 0.8}
    runs = {
        "EvNAS, darts": (train_search.search, search | {"layers": 3}),
        "NEvoNAS, nb201, racing": (
            train_search.search,
            search | {"algo": "nevonas", "space": "nb201", "num_cells": 1, "race": True},
        ),
        "train_final": (train_final.train, {"layers": 3, "epochs": 3}),
        "train_imagenet": (
            train_imagenet.train,
            {"layers": 3, "epochs": 4, "image_size": 64, "workers": 0 if toy else 2},
        ),
    }
    if device.type == "cuda":  # what older GPUs use, with loss scaling
        runs["train_final, float16"] = (
            train_final.train,
            runs["train_final"][1] | {"precision": "float16"},
        )
    for name, (run, settings) in runs.items():
        history = interrupted_and_resumed(run, **common, **settings)
        yield f"{name}: last loss over first", history[-1]["loss"] / history[0]["loss"], 1


def main():
    args = speed.parser(__doc__).parse_args()
    device, failed = utils.choose_device(None, args.device), 0
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # else float32 is not exact
        checks = [
            (f"{kind}: {what}", error, limit)
            for kind in ("darts", "nb201", "final")
            for what, error, limit in network_errors(device, kind)
        ]
    for what, error, limit in [*checks, *run_errors(device, args.toy)]:
        print(f"{'ok' if error < limit else 'FAILED':6} {what}: {error:.2g} (limit {limit:g})")
        failed += not error < limit
    if failed:
        sys.exit(f"{failed} checks failed")
    speed.report(speed.Setup(device, args.toy), args.only)


if __name__ == "__main__":
    with utils.one_line_errors():
        main()
