"""Writes the run folders of runs_d54b25d.tar.xz.

Run it in an empty folder, with a checkout of that commit on PYTHONPATH, and pack that folder.
"""

import contextlib
import itertools
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import experiment
import genotypes
from runtime.run_folder import RunFolder
from train_final import train
from train_imagenet import train as train_imagenet
from train_search import search

TOY = {"dataset": "images", "init_channels": 2, "batch_size": 8, "device": "cpu"}
SEARCH = {"space": "nb201", "num_cells": 1, "pop_size": 3, "generations": 2, "batch_size": 5}
CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|avg_pool_3x3~1|none~2|"
FINAL = {"arch": CELL, "num_cells": 1, "epochs": 2}
IMAGENET = {"layers": 3, "epochs": 2, "image_size": 32, "workers": 0, "auxiliary": False}
IMAGENET |= {"mirror": "left-right"}
OWN_CELLS = {"preset": "own", "pop_size": 8, "finalists": 4, "finalist_steps": 8}
OWN_CELLS |= {"final_channels": 2, "final_num_cells": 1}
OWN = {"preset": "own", "pop_size": 2, "finalists": 6, "finalist_steps": 8, "max_params": 0.01}
THREE_OPERATIONS = ["skip_connect", "nor_conv_1x1", "nor_conv_3x3"]


@contextlib.contextmanager
def stopped_after(saves):
    def save(folder, state, original=RunFolder.save):
        original(folder, state)
        if next(count) == saves:
            raise KeyboardInterrupt

    count = itertools.count(1)
    with (
        mock.patch.object(RunFolder, "save", save),
        contextlib.suppress(KeyboardInterrupt, SystemExit),
    ):
        yield


def both(run, name, saves=1, **settings):
    run(**TOY | settings, save=f"finished/{name}")
    with stopped_after(saves):
        run(**TOY | settings, save=f"stopped/{name}")


def both_experiments(name, saves, arguments):
    experiment.main([*arguments, "--save", f"finished/{name}"])
    with stopped_after(saves):
        experiment.main([*arguments, "--save", f"stopped/{name}"])


def words(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def write_data():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    pixels = rng.integers(150, size=(60, 8, 8, 3)) + 40 * labels[:, None, None, None]
    pixels = pixels.astype("u1")
    for n in range(60):
        folders = [Path("patients", "ab"[labels[n]], f"patient{n // 6}")]
        folders += [Path("images", "ab"[labels[n]])] if n < 40 else []
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[n]).save(folder / f"{n}.png")
    shutil.copytree("images", "renamed")
    for path in Path("renamed").glob("*/*.png"):
        path.rename(path.with_stem(f"new{path.stem}"))
    arrays = {}
    for name, rows in {"train": slice(30), "val": slice(30, 40), "test": slice(40, 50)}.items():
        arrays |= {f"x_{name}": pixels[rows], f"y_{name}": labels[rows]}
    np.savez("arrays.npz", **arrays)
    cells = map(genotypes.Genotype201, itertools.product(THREE_OPERATIONS, repeat=6))
    lines = (f"{cell},{rng.integers(50, 95)},{rng.integers(50, 95)}\n" for cell in cells)
    Path("table.csv").write_text("arch,cifar10_valid,cifar10_test\n" + "".join(lines))


torch.set_num_threads(1)
write_data()
with mock.patch("visualize.available", lambda: False):
    both(search, "evnas", **SEARCH)
    both(search, "nevonas", **SEARCH, algo="nevonas", dataset="arrays.npz")
    both(search, "fast", **SEARCH | {"preset": "fast", "space": "darts", "layers": 3})
    both(search, "own", 5, **SEARCH | OWN_CELLS)
    both(search, "networks", 2, **OWN)
    both(search, "front", 2, **OWN, objectives="accuracy madds")
    from_table = {"table": "table.csv", "fitness": "cifar10_valid", "primitives": THREE_OPERATIONS}
    both(search, "queries", 3, space="nb201", algo="surrogate", max_queries=14, **from_table)
    both(train, "final", **FINAL)
    both(train, "arrays", **FINAL, dataset="arrays.npz")
    both(train, "groups", **FINAL, dataset="patients", groups="subfolder", keep="best")
    both(train, "tuned", weights="finished/final", epochs=2, dataset="renamed")
    both(train, "of_front", arch="finished/front:1", epochs=2)
    both(train_imagenet, "imagenet", **IMAGENET)
    training = ["--train", "--init_channels 2 --num_cells 1 --epochs 1"]
    sweep = ["sweep_k", "--seeds", "0", *words(TOY | SEARCH), *training]
    both_experiments("experiment", 4, [*sweep, "--preset", "fast"])
    rows = ["--settings", "--preset own --final_channels 2 --finalists 2 --finalist_steps 1"]
    both_experiments("custom", 1, ["custom", *rows, "--seeds", "0", *words(TOY | SEARCH)])
    compare = ["compare", "--arch", CELL, "--seeds", "0", "--num_cells", "1", "--epochs", "1"]
    both_experiments("compare", 2, [*compare, *words(TOY)])
