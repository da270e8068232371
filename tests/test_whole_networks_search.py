"""Tests of whole_networks/network_search.py and accuracy.py."""

import itertools
import math
import shlex
from pathlib import Path

import numpy as np
import pytest

import evaluate
import experiment
import genotypes
import model
import train_final
import utils
from runtime.members import Member
from search_extras.trials import Trials
from support import (
    CELL_201,
    SEARCH,
    TRAIN,
    image_folder,
    noise_images,
    npz,
    refusal,
    words,
)
from train_search import SearchFlags, main, search
from whole_networks import recipe

pytestmark = pytest.mark.usefixtures("_unchecked")
OWN = {"preset": "own", "dataset": "shapes", "max_images": 40, "image_size": 8, "pop_size": 2}
OWN |= {"finalists": 3, "finalist_steps": 2, "max_params": 0.01}
QUICK = {"dataset": "shapes", "max_images": 40, "epochs": 1}


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


@pytest.mark.parametrize(
    "flags",
    [
        "--table t.csv",
        "--final_channels 8",
        "--final_num_cells 1",
        "--fitness proxy",
        "--finalists 0",
    ],
)
def test_what_needs_a_search_of_cells_is_refused_with_the_command_for_that(flags):
    command = refusal(main, "--preset", "own", *flags.split()).partition("use: ")[2].rstrip(".")
    given = SearchFlags.parse(None, command.split()[2:])
    cells = SearchFlags.resolve(given)
    cells.refuse_unused(given)
    assert (cells.fitness, cells.algo, cells.finalists) == ("proxy", "nevonas", 24)


@pytest.mark.pictures
def test_from_a_search_to_a_comparison(capsys):
    found = search(**OWN, no_flip=True, save="search")
    closing = capsys.readouterr().out.partition("Validation accuracy")[2]
    assert "the winner" in closing and "white stem" in closing and "novelty" not in closing
    assert len(closing.splitlines()) < 15 and genotypes.parse(found["genotype"])
    command = shlex.split(closing.splitlines()[-1])[2:]
    assert command == ["--arch", "search", "--dataset", "shapes"]
    train_final.main([*command, *words(QUICK), "--save", "run"])
    assert (found["training"] | {"epochs": 1, "warmup_epochs": 1}).items() <= config("run").items()
    assert config("run")["no_flip"] and config("run")["image_size"] == 8
    trained = train_final.train(resume="run", epochs=2)
    assert (trained["params"], trained["madds"]) == (found["params"], found["madds"])
    assert found["params"] <= 10_000
    assert evaluate.evaluate(arch="search", dataset="shapes")["madds"] == found["madds"]
    assert evaluate.evaluate(weights="run")["top1"] == trained["top1"]
    assert Path("search/cell.png").exists() and Path("run/cell.png").exists()
    tuned = train_final.train(
        weights="run", **QUICK | {"dataset": image_folder("set")}, save="tuned"
    )
    assert config("tuned")["skeleton"] == found["training"]["skeleton"] and tuned["params"] < 10_000
    wider = train_final.train(arch="search", **QUICK, init_channels=24, num_cells=1)
    assert wider["params"] > found["params"]
    experiment.main(["compare", "--arch", "search", *words(QUICK), "--seeds", "0"])
    rows = [config(path) for path in sorted(Path("runs/compare").glob("*/seed0"))]
    assert rows[0]["init_channels"] == found["training"]["init_channels"]
    assert [row["orthogonal"] for row in rows] == [True] * 3 and rows[2]["skeleton"] == "plain"
    assert [row["stem"] for row in rows] == ["white", "white", "plain"]


def scripted(monkeypatch, top1, **settings):
    """A search whose trainings give top1(member, seed): its result, and those pairs in order."""

    def trained(trials, member, seed, steps):
        calls.append((member, seed))
        return [1, top1(member, seed)]

    calls = []
    monkeypatch.setattr(Trials, "_train", trained)
    return search(**OWN | {"max_images": 1000, "finalists": 12} | settings), calls


def is_standard(member):
    return member.training["stem"] == "standard"


@pytest.mark.parametrize(
    ("first", "again", "replaced"), [(2, 30, False), (6, 30, False), (30, 30, True), (30, 1, False)]
)
def test_the_default_yields_only_to_a_lead_that_holds(first, again, replaced, monkeypatch):
    found, calls = scripted(monkeypatch, lambda m, n: 60 + is_standard(m) * (again if n else first))
    assert (found["training"]["stem"] == "standard") == replaced
    assert ("may be luck" in found["verdict"]) != replaced
    assert sum(seed > 0 for _, seed in calls) == (4 if first == 30 else 0)


@pytest.mark.parametrize(
    ("without_crop", "standard", "winner"),
    [(10, 0, "default"), (10, 8, "standard"), (30, 8, "without crop")],
)
def test_a_network_without_the_crop_needs_a_wider_lead(without_crop, standard, winner, monkeypatch):
    def kind(training):
        if training.get("no_crop"):
            return "without crop"
        return "standard" if training["stem"] == "standard" else "default"

    leads = {"default": 0, "standard": standard, "without crop": without_crop}
    found, calls = scripted(monkeypatch, lambda member, _: 60 + leads[kind(member.training)])
    assert kind(found["training"]) == winner
    assert ("without the random crop" in found["verdict"]) == (winner != "without crop")
    trained_again = {kind(member.training) for member, seed in calls if seed}
    assert trained_again == (set() if winner == "default" else {"default", winner})


def test_it_says_when_the_networks_tie_and_praises_none_that_guesses(monkeypatch):
    found, calls = scripted(monkeypatch, lambda *_: 99, finalists=40)
    assert len(calls) == 7 and "cannot tell the networks apart" in found["verdict"]
    found, _ = scripted(monkeypatch, lambda member, _: 10 + 4 * is_standard(member))
    assert found["verdict"].startswith("No finalist") and found["training"]["stem"] == "white"


def likes(member, seed):
    liked = {"stem": "standard", "head": "mean", "no_crop": True, "skeleton": "pool4"}
    return 40 + 12 * len(liked.items() & member.training.items())


def test_it_trains_each_network_of_the_ladder_once_and_ends(monkeypatch):
    settings = {"objectives": "accuracy madds", "finalists": 99, "max_madds": 1, "pop_size": 3}
    found, calls = scripted(monkeypatch, likes, **settings)
    members = [member for member, seed in calls if not seed]
    assert 6 < len(members) == len(set(members)) == len(found["finalists"]) < 40
    assert all(x["params"] <= 10_000 and x["madds"] <= 1e6 for x in members)


def test_minutes_end_the_search_and_more_of_them_extend_it(monkeypatch):
    def slowly(member, seed):  # the default comes first
        now[0] += 10
        return 90 if now[0] == 10 else 40

    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    found, trained = scripted(monkeypatch, slowly, minutes=0.8, finalists=99)
    assert len(trained) == 4 and found["val_top1"] == 90
    assert len(search(resume=found["folder"], minutes=1.05)["finalists"]) == len(trained) == 6
    assert SearchFlags.resolve({"preset": "own", "minutes": 5}).finalists > 1000


def test_a_stopped_search_resumes_exactly(monkeypatch):
    def stopping(member, seed):
        if next(count) == 5:
            raise KeyboardInterrupt
        return likes(member, seed)

    count = itertools.count()
    with pytest.raises(KeyboardInterrupt):
        scripted(monkeypatch, stopping, save="cut")
    whole, calls = scripted(monkeypatch, likes, save="whole")
    unbroken = len(calls)
    assert search(resume="cut") | {"folder": "whole"} == whole
    assert len(calls) - unbroken == unbroken - 4
    longer = search(resume="cut", finalist_steps=6)["finalists"]
    assert min(member["steps"] for member in longer) > 2


@pytest.mark.pictures
def test_a_front_of_trained_networks(monkeypatch, capsys):
    settings = {"objectives": "accuracy madds", "image_size": None, "max_params": 0.1}
    found, _ = scripted(monkeypatch, lambda m, _: 5 * math.log(m["madds"]), **settings, save="run")
    front = list(map(Member.read, found["front"]))
    assert len(front) >= 4 and front[0]["madds"] > 10 * front[-1]["madds"]
    assert all(a["val_top1"] > b["val_top1"] for a, b in itertools.pairwise(front))
    assert "--arch run:N" in capsys.readouterr().out and Path("run/front.png").exists()
    monkeypatch.setattr("visualize.available", lambda: False)
    shrunk = next(n for n, member in enumerate(front) if "image_size" in member.training)
    for n in 0, shrunk:
        trained = train_final.train(arch=f"run:{n + 1}", **QUICK)
        assert (trained["params"], trained["madds"]) == (front[n]["params"], front[n]["madds"])
        assert config(trained["folder"])["learning_rate"] == front[n].training["learning_rate"]


def test_no_network_is_on_the_front_for_guessing_cheaply(monkeypatch):
    settings = {"objectives": "accuracy params", "max_params": 0.1}
    found, _ = scripted(monkeypatch, lambda m, _: 10 + m["params"] / 1000, **settings)
    assert min(member["val_top1"] for member in found["finalists"]) < 19
    assert min(member["val_top1"] for member in found["front"]) >= 19 and len(found["front"]) > 1


def test_known_cells_functions_and_other_operations(monkeypatch):
    def no_skip(cell):
        return -math.inf if "skip_connect" in cell.ops else 0

    settings = {"start_from": CELL_201, "objectives": ["accuracy", no_skip], "max_params": 0.05}
    found, calls = scripted(monkeypatch, lambda *_: 60, **settings, finalists=4)
    assert calls[1][0].genotype == CELL_201 and found["genotype"] == str(recipe.CONVOLUTION)
    found, _ = scripted(monkeypatch, lambda *_: 60, primitives="nor_conv_1x1 none", finalists=9)
    assert not any("3x3" in member["genotype"] for member in found["finalists"])


def test_test_labels_change_nothing():
    x, y = noise_images(80, 8, 8), np.arange(40) % 2
    for n in 0, 1:
        np.savez(f"{n}.npz", x_train=x[:40], y_train=y, x_test=x[40:], y_test=np.roll(y, n))
        search(**OWN | {"dataset": f"{n}.npz"}, save=f"run{n}")
    assert Path("run0/result.json").read_text() == Path("run1/result.json").read_text()


def test_in_the_darts_space_it_chooses_a_size_and_a_recipe():
    found = search(
        **OWN | {"space": "darts", "finalists": 1, "max_madds": 0.3, "max_params": None},
        save="search",
    )
    train_final.train(arch="search", **QUICK, save="run")
    assert utils.read_json(Path("run/result.json"))["madds"] == found["madds"] <= 300_000
    assert (config("run")["layers"], config("run")["batch_size"]) == (5, 64)


def test_refusals():
    assert "no network is within" in refusal(main, *words(OWN), "--max_params", 1e-5)
    assert "--fitness training" in refusal(main, *words(OWN), "--fitness", "proxy")
    assert "leave out --algo evnas" in refusal(main, *words(OWN), "--algo", "evnas")
    assert "leave out novelty" in refusal(main, *words(OWN), "--objectives", "accuracy", "novelty")
    assert "needs --preset own" in refusal(main, *words(SEARCH), "--algo", "ladder")
    assert "--minutes needs" in refusal(main, *words(SEARCH), "--minutes", 1)
    assert "--fitness training needs" in refusal(main, *words(SEARCH), "--fitness", "training")
    heavy = genotypes.Genotype201(("nor_conv_3x3",) * 6)
    tight = words(OWN | {"max_params": 0.001})
    assert "over the size limit" in refusal(main, *tight, "--start_from", heavy)
    assert not Path("runs").exists()
    assert "NAS-Bench-201 cells" in refusal(train_final.main, *words(TRAIN), "--skeleton", "plain")


def test_a_shorter_training_has_a_shorter_warm_up():
    train_final.train(**QUICK | {"epochs": 3}, arch="PlainCNN", init_channels=2, save="run")
    assert config("run")["warmup_epochs"] == 1  # and not 5, as of its own 30 epochs


def test_each_whole_network_is_timed_as_it_is(monkeypatch):
    monkeypatch.setattr("backends.latency.milliseconds", lambda net, *_: model.count_params(net))
    found = search(**OWN | {"finalists": 3, "finalist_steps": 1}, objectives="accuracy latency")
    assert all(
        one["latency"] == one["params"] for one in [found, *found["finalists"], *found["front"]]
    )


def test_rare_classes_leave_the_verdict_true(monkeypatch):
    dataset = npz(noise_images(400, 8, 8), np.arange(400) < 20)
    found, _ = scripted(monkeypatch, lambda *_: 100, dataset=dataset, finalists=2, no_flip=True)
    assert found["verdict"].startswith("The winner is the default network")
