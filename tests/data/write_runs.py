"""Writes the run folders of runs_COMMIT.tar.xz. Run it in an empty folder, with a checkout of that
commit on PYTHONPATH, and pack that folder.
"""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import search_flags
from PIL import Image

import experiment
import utils
from train_final import train
from train_imagenet import train as train_imagenet
from train_search import search

SEARCH = {"space": "nb201", "num_cells": 1, "pop_size": 3, "generations": 2}
CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|avg_pool_3x3~1|none~2|"
RUNS = {
    "evnas": (search, SEARCH),
    "nevonas": (search, SEARCH | {"algo": "nevonas", "dataset": "arrays.npz"}),
    "fast": (search, SEARCH | {"preset": "fast", "space": "darts", "layers": 3}),
    "final": (train, {"arch": CELL, "num_cells": 1, "epochs": 2}),
    "arrays": (train, {"arch": CELL, "num_cells": 1, "epochs": 2, "dataset": "arrays.npz"}),
    "imagenet": (
        train_imagenet,
        {"layers": 3, "epochs": 2, "image_size": 32, "workers": 0, "auxiliary": False},
    ),
}
FINALISTS = {"preset": "own", "pop_size": 8, "finalists": 4, "finalist_steps": 8}
FINALISTS |= {"final_channels": 2, "final_num_cells": 1}


@contextlib.contextmanager
def stopped_after(saves):
    def save(folder, state, original=utils.RunFolder.save, done=[]):  # noqa: B006
        original(folder, state)
        done.append(state)
        if len(done) == saves:
            raise KeyboardInterrupt

    with mock.patch.object(utils.RunFolder, "save", save):  # noqa: SIM117
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            yield


rng = np.random.default_rng(0)
labels = np.arange(60) % 2
pixels = (rng.integers(150, size=(60, 8, 8, 3)) + 40 * labels[:, None, None, None]).astype("u1")
for n in range(40):
    Path("images", "ab"[labels[n]]).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[n]).save(f"images/{'ab'[labels[n]]}/{n}.png")
splits = {"train": slice(30), "val": slice(30, 40), "test": slice(40, 50), "dev": slice(50, 60)}
arrays = {
    f"{k}_{name}": x[n] for name, n in splits.items() for k, x in (("x", pixels), ("y", labels))
}
np.savez("arrays.npz", **arrays | {"x_test": arrays["x_test"].astype("f4")})


def patients():
    """Ten patients, with some pictures saved twice: in the same format, and in another."""
    for n in range(60):
        folder = Path("patients", "ab"[labels[n]], f"patient{n // 6}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[n]).save(folder / f"{n}.png")
        if n % 5 < 2:
            Image.fromarray(pixels[n]).save(folder / f"copy{n}.{('png', 'bmp')[n % 5]}")


def listed():
    """A table with a column of splits that only 0.3 knew for one."""
    Path("listed/images").mkdir(parents=True)
    for n in range(40):
        Image.fromarray(pixels[n]).save(f"listed/images/{n}.png")
    rows = (f"{n}.png,{'ab'[labels[n]]},{'test' if n < 12 else 'train'}\n" for n in range(40))
    Path("listed/labels.csv").write_text("file,label,phase\n" + "".join(rows))


def messy():
    """What 0.3 took as it came: spellings, masks, pages, mixed sizes, patients and copies."""
    for n in range(40):
        folder = Path("messy", ["cat", "dog", "Cat", "no_label"][n % 4], f"patient{n % 3}")
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels[n // 2 * 2 if n < 8 else n]).resize((8 + 4 * (n % 3), 8))
        image.save(folder / f"{n}.tif", save_all=True, append_images=[image] * (n % 2))
        if n < 4:
            Image.new("1", (8, 8), n % 2).save(folder / f"{n}_mask.png")
            Image.new("RGBA", (8, 8), (255, 255, 255, 60 * n)).save(folder / f"white{n}.png")
    Path("messy/labels.csv").write_text("file,label\n0.tif,x\n1.tif,y\n")
    shutil.copytree("listed/images", "targets/images")
    rows = (f"{n}.png,{labels[n]},{1 - labels[n]}\n" for n in range(40))
    Path("targets/labels.csv").write_text("file,target,is_valid\n" + "".join(rows))


def both(run, name, saves=1, **settings):
    run(**toy | settings, save=f"finished/{name}")
    with stopped_after(saves):
        run(**toy | settings, save=f"stopped/{name}")


def since_0_3():
    patients()
    listed()
    messy()
    final = RUNS["final"][1]
    whole = {"preset": "own", "pop_size": 6, "finalists": 3, "finalist_steps": 2}
    both(search, "whole", 4, **SEARCH | whole, dataset="patients", max_params=0.002)
    both(train, "groups", **final, dataset="patients", groups="subfolder", keep="best")
    both(train, "copies", **final, dataset="patients", max_images=50)
    both(train, "messy", **final, dataset="messy")
    both(train, "targets", **final, dataset="targets")
    both(train, "listed", **final, dataset="listed")
    both(train, "listed_as_0_2", **final, dataset="listed", data_rules="0.2")
    both(train, "split_as_0_1", **final, legacy="split")
    both(train, "shapes", **final, dataset="shapes", max_images=40, image_size=8, keep="best")
    shutil.copytree("images", "renamed")
    for path in Path("renamed").glob("*/*.png"):
        path.rename(path.with_stem(f"new{path.stem}"))
    both(train, "tuned", weights="finished/final", epochs=2, dataset="renamed")


toy = {"dataset": "images", "init_channels": 2, "batch_size": 8, "device": "cpu"}
with mock.patch("visualize.available", lambda: False):
    for name, (run, settings) in RUNS.items():
        both(run, name, **settings)
    if hasattr(search_flags.SearchFlags, "groups"):
        since_0_3()
    if hasattr(search_flags.SearchFlags, "finalists"):
        search(**toy | SEARCH | FINALISTS, save="finished/own")
        with stopped_after(5):  # two generations and three finalists
            search(**toy | SEARCH | FINALISTS, save="stopped/own")
    words = ["sweep_k", "--seeds", "0", "--preset", "fast"]
    words += [word for name, x in (toy | SEARCH).items() for word in (f"--{name}", str(x))]
    words += ["--train", "--init_channels 2 --num_cells 1 --epochs 1"]
    experiment.main([*words, "--save", "finished/experiment"])
    with stopped_after(4):
        experiment.main([*words, "--save", "stopped/experiment"])
