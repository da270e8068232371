"""Whole scripts on a second device that follows CUDA's rules: see other_device.py.

That device changes torch for good, so this file runs itself in a process of its own.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evaluate
import train_final
import train_imagenet
import utils
import visualize
from support import ENVIRONMENT, ROOT
from train_search import search

IMAGES = {"dataset": "shapes", "max_images": 40}
SEARCH = IMAGES | {"generations": 1, "pop_size": 2, "init_channels": 2}
NB201 = SEARCH | {"space": "nb201", "num_cells": 1}
ALPHA = {name: x for name, x in NB201.items() if name != "pop_size"}
TRAIN = IMAGES | {"init_channels": 2, "epochs": 1, "batch_size": 20}
FINALISTS = {"finalists": 2, "finalist_steps": 1, "finalist_madds": 0.1}
OWN = {"preset": "own", "finalists": 4, "finalist_steps": 2, "batch_size": 8, "max_madds": 1}
SKELETON = {"arch": "PlainCNN", "stem": "standard", "head": "quarters", "views": True}
RUNS = {
    "darts": (search, SEARCH | {"layers": 3, "nodes": 2}),
    "nevonas": (search, NB201 | FINALISTS | {"algo": "nevonas", "race": True, "batch_size": 10}),
    "authors": (search, NB201 | {"preset": "authors"}),
    "paths": (search, NB201 | {"preset": "single_path", "supernet_epochs": 1, "val_images": 8}),
    "frozen": (search, {"supernet": "paths", "generations": 1, "pop_size": 2}),
    "in_turn": (search, NB201 | {"sampling": "population"}),
    "mixed_alpha": (search, ALPHA | {"algo": "darts"}),
    "drawn_alpha": (search, ALPHA | {"algo": "gdas"}),
    "naswot": (search, NB201 | {"fitness": "naswot"}),
    "fast": (search, NB201 | {"preset": "fast"}),
    "own": (search, IMAGES | OWN | {"objectives": "accuracy latency"}),
    "of_own": (train_final.train, IMAGES | {"arch": "own", "epochs": 1}),
    "final": (train_final.train, TRAIN | {"layers": 3, "keep": "best", "balance_classes": True}),
    "tuned": (train_final.train, IMAGES | {"weights": "final", "epochs": 1}),
    "skeleton": (train_final.train, TRAIN | SKELETON | {"num_cells": 1}),
    "imagenet": (train_imagenet.train, TRAIN | {"layers": 3, "image_size": 32, "workers": 0}),
}


def run_the_scripts():
    for name, (run, settings) in RUNS.items():
        run(**settings, save=name)
    resumed = train_final.train(resume="final", epochs=2)
    assert evaluate.evaluate(weights="final")["top1"] == resumed["top1"]


def break_each_rule(device):
    on_device, on_cpu = torch.ones(3, device=device.GPU), torch.ones(3)
    for mistake in (
        lambda: on_device + on_cpu,
        lambda: on_cpu[on_device.long()],
        lambda: on_cpu.add_(on_device.sum()),
        lambda: device.as_graph(lambda x: x.sum().item())(on_device),
        lambda: device.as_graph(lambda x: x)(on_cpu),
    ):
        with pytest.raises(device.BrokenRule):
            mistake()
    with pytest.raises((RuntimeError, TypeError)):
        on_device.numpy()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch has no devices in Python before that")
def test_every_kind_of_run_keeps_to_the_device_and_never_waits_inside_a_graph():
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "note:" not in done.stdout and "any fast version" not in done.stdout  # no fallback
    for name in RUNS:
        assert utils.read_json(Path(name, "config.json"))["device"] == "gpu:0"
    assert "the merged pass" in utils.read_json(Path("darts/config.json"))["fast_paths"]


if __name__ == "__main__":
    import other_device

    visualize.available = lambda: False
    with other_device.install():
        break_each_rule(other_device)
        run_the_scripts()
