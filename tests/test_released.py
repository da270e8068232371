"""Run folders that commit d37fe01 wrote, unpacked in another place than they were written in."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import checkpoints
import evaluate
import experiment
import image_data
import train_final
import train_imagenet
import train_search
import utils
from flags import DataFlags
from support import ROOT, TRAIN, populations, refusal, snapshot, weights

SEARCHES = {"evnas": "images", "nevonas": "arrays.npz", "fast": "images"}
TRAININGS = {"final": "images", "arrays": "arrays.npz", "imagenet": "images"}


@pytest.fixture(autouse=True)
def _unpacked(_in_a_scratch_folder):
    with tarfile.open(ROOT / "tests/data/runs_format_1.tar.xz") as archive:
        archive.extractall(filter="data")


def history(folder):
    return utils.read_history(Path(folder))


@pytest.mark.parametrize("name", SEARCHES)
def test_searches(name):
    result, first = (
        utils.read_json(Path("finished", name, "result.json")),
        history(f"stopped/{name}"),
    )
    again = train_search.search(SEARCHES[name], resume=f"finished/{name}")
    assert again == result | {"folder": f"finished/{name}"}
    train_search.search(SEARCHES[name], resume=f"stopped/{name}")
    assert history(f"stopped/{name}")[:1] == first and len(history(f"stopped/{name}")) == 2
    if name != "nevonas":  # whose survivors' novelty is not what it was
        ours, theirs = (populations(f"{state}/{name}")[1] for state in ("stopped", "finished"))
        assert [m["genotype"] for m in ours] == [m["genotype"] for m in theirs]
    if name != "fast":
        ours, theirs = weights(f"stopped/{name}"), weights(f"finished/{name}")
        for key in (key for key in theirs if key.endswith(("weight", "bias"))):
            torch.testing.assert_close(ours[key], theirs[key], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", TRAININGS)
def test_trainings(name):
    script, dataset = train_imagenet if name == "imagenet" else train_final, TRAININGS[name]
    top1 = utils.read_json(Path("finished", name, "result.json"))["top1"]
    assert evaluate.evaluate(weights=f"finished/{name}", dataset=dataset, workers=0)["top1"] == top1
    assert script.train(resume=f"finished/{name}", dataset=dataset)["top1"] == top1
    script.train(resume=f"stopped/{name}", dataset=dataset)
    ours, theirs = history(f"stopped/{name}"), history(f"finished/{name}")
    close = 0.15 if name == "imagenet" else 0.01  # BN on its 1x1 maps magnifies rounding
    assert [line["loss"] for line in ours] == pytest.approx([x["loss"] for x in theirs], rel=close)
    assert checkpoints.load(f"stopped/{name}").predict(["images/a/0.png"]) in (
        ["a"],
        ["b"],
        ["0"],
        ["1"],
    )


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_an_experiment(state):
    wanted, first = Path("finished/experiment/results.json"), f"{state}/experiment/1-decode_k-1"
    wanted, before = utils.read_json(wanted)["rows"], snapshot(first)
    experiment.main(["--resume", f"{state}/experiment"])
    assert snapshot(first) == before
    rows = utils.read_json(Path(state, "experiment/results.json"))["rows"]
    assert rows.keys() == wanted.keys()
    for label, (run,) in rows.items():
        assert run["fitness"] == pytest.approx(wanted[label][0]["fitness"], rel=1e-3)
        assert run["params (M)"] == wanted[label][0]["params (M)"]


def test_what_follows_from_a_released_run_keeps_its_split():
    def held_out(**settings):
        flags = DataFlags(dataset="images", **settings)
        return set(image_data.open_splits(flags, torch.device("cpu")).splits["test"].indices)

    assert held_out(legacy="all") == held_out(legacy="split") != held_out()
    for name, start in (
        ("cell", {"arch": "finished/evnas"}),
        ("tuned", {"weights": "finished/final"}),
    ):
        train_final.train(**TRAIN | {"dataset": "images"} | start, save=name)
        assert utils.read_json(Path(name, "config.json"))["legacy"] == "split"


def test_a_released_network_is_not_tested_on_a_redrawn_split():
    state = torch.load("finished/final/checkpoint.pt")
    state["data"]["dataset"] = str(Path("images").resolve())  # as if it had been trained here
    torch.save(state, "finished/final/checkpoint.pt")
    assert sum(map(sum, evaluate.evaluate(weights="finished/final")["confusion"])) == 8
    shutil.copy("images/a/0.png", "images/a/new.png")
    assert "the data has changed" in refusal(evaluate.main, "--weights", "finished/final")
