"""Tests of loading/neighbours.py, and of look-alikes across exposures."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from torch import from_numpy

import train_final
from runtime import intervals
from support import TRAIN_201, loaded, loaded_set, npz, stored_splits


def scenes(count, frames, seed=0, side=16):
    """Each scene's frames share its pattern, under so much change that none is a near-duplicate."""
    rng = np.random.default_rng(seed)
    blots = rng.normal(size=(count, 1, 6, 6)) + 0.7 * rng.normal(size=(count, frames, 6, 6))
    smooth = F.interpolate(from_numpy(blots), side, mode="bicubic").numpy()
    return (128 + 35 * smooth).clip(0, 255).astype("u1")


def save(name, pixels):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(Path("set", name))


def share_of_leaks(catalog, scene_of, split="test"):
    trained = set(map(scene_of, catalog.splits["train"].names))
    return np.mean([scene_of(name) in trained for name in catalog.splits[split].names])


@pytest.mark.parametrize(
    "form",
    ["scene{scene}_{frame}.png", "exp{frame}_num_{counter}.png", "view{frame}_part{scene}.png"],
)
def test_files_are_held_out_by_runs_in_the_order_of_their_numbers(form):
    scene_of = {}
    for scene, frames in enumerate(scenes(60, 6)):
        for frame, pixels in enumerate(frames):
            name = form.format(scene=scene, frame=frame, counter=1000 + 10 * scene + frame)
            scene_of[name := f"{scene % 2}/{name}"] = scene
            save(name, pixels)
    catalog = loaded_set(0.75).catalog
    assert max(share_of_leaks(catalog, scene_of.get, split) for split in ("val", "test")) < 0.1
    assert 50 < len(catalog.splits["test"]) < 95
    for flag in {"groups": "none"}, {"as_is": True}:
        assert share_of_leaks(loaded_set(**flag).catalog, scene_of.get) > 0.9


def test_an_arrays_rows_are_runs_unless_they_were_shuffled():
    x, y = scenes(60, 6).reshape(-1, 16, 16), np.arange(360) // 6 % 2
    assert share_of_leaks(loaded(npz(x, y)).catalog, lambda name: int(name[8:-1]) // 6) < 0.1
    order = np.random.default_rng(0).permutation(360)
    assert not loaded(npz(x[order], y[order])).catalog.splits["test"].links


def test_one_class_may_have_runs_where_another_has_none():
    x = np.concatenate([scenes(30, 6).reshape(-1, 16, 16), scenes(900, 1, seed=1)[:, 0]])
    test = loaded(npz(x, np.arange(1080) >= 180)).catalog.splits["test"]
    assert (test.units() != "").tolist() == (test.labels == 0).tolist()


def test_no_kind_in_a_folder_of_its_own_is_held_out_as_a_run():
    for kind, frames in enumerate(scenes(6, 30)):
        for n, pixels in enumerate(frames):
            save(f"{kind % 2}/{'uvwxyz'[kind]}/{n}.png", pixels)
    assert not loaded_set().catalog.splits["test"].links


@pytest.mark.usefixtures("_unchecked")
def test_the_interval_is_over_the_runs_also_after_a_resume(monkeypatch):
    def wilson(hits, groups, weights, right=intervals.wilson):
        units.append(len(set(groups)))
        return right(hits, groups, weights)

    units, dataset = [], npz(scenes(60, 6).reshape(-1, 16, 16), np.arange(360) // 6 % 2)
    monkeypatch.setattr(intervals, "wilson", wilson)
    toy = TRAIN_201 | {"arch": "PlainCNN", "max_images": None, "batch_size": 128, "no_flip": True}
    train_final.train(**toy | {"dataset": dataset}, save="run")
    train_final.train(resume="run", epochs=2)
    assert len(units) == 2 and 3 <= units[0] == units[1] <= 6 < len(stored_splits("run")["test"])


def test_one_part_at_six_exposures_stays_together_whatever_its_files_are_called():
    rng, part_of = np.random.default_rng(0), {}
    for part, (pixels,) in enumerate(scenes(40, 1)):
        for k in range(6):
            part_of[name := f"{part % 2}/{rng.bytes(4).hex()}.png"] = part
            exposed = pixels * (0.4 + 0.13 * k) + rng.normal(0, 1, pixels.shape)
            save(name, exposed.clip(0, 255).astype("u1"))
    assert share_of_leaks(loaded_set().catalog, part_of.get) == 0


@pytest.mark.parametrize("name", ["omniglot", "spoken_digits", "esc10", "eurosat", "fashion"])
def test_of_the_real_sets_only_the_spoken_digits_have_runs(name, shared, capsys):
    with np.load(shared / f"data/real/{name}.npz") as data:
        loaded(npz(data["x_train"], data["y_train"]), no_flip=True)
    assert ("neighbouring images are related" in capsys.readouterr().out) == (
        name == "spoken_digits"
    )


def test_tiny_files_take_little_memory():
    rng = np.random.default_rng(0)
    for n in range(3000):
        (folder := Path("set", f"c{n % 10}")).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.ppm").write_bytes(b"P6 8 8 255\n" + rng.bytes(192))
    tracemalloc.start()
    try:
        data = loaded_set(no_flip=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5000 * 3000
    kept = data.catalog.splits["train"].cache["measured"].values()
    assert {type(x) for x in kept} == {bytes}  # a tensor each would pin the heap around it
