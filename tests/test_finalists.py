"""Dead cells, finalists, and the network that limits and commands describe."""

import itertools
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import genotypes
import model
import train_final
import utils
from selection.trials import Trials
from support import SEARCH, TRAIN, finish, populations, refusal, start, words
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")
OWN = SEARCH | {"preset": "own", "pop_size": 8, "finalists": 5, "finalist_steps": 8}
OWN |= {"final_channels": 2, "final_num_cells": 1}


def result(folder):
    return utils.read_json(Path(folder, "result.json"))


def test_exactly_341_cells_are_dead():
    cells = list(map(genotypes.Genotype201, itertools.product(genotypes.PRIMITIVES_201, repeat=6)))
    dead = [cell for cell in cells if genotypes.is_dead(cell)]
    assert len(dead) == 341 and not any(map(genotypes.is_dead, genotypes.PUBLISHED.values()))
    rng, x = np.random.default_rng(0), torch.randn(2, 3, 8, 8)
    sparse = [cell for cell in cells if cell.ops.count("none") >= 3]
    for n in rng.permutation(len(sparse))[:60]:  # a dead network gives all images the same logits
        logits = model.Network201(4, 2, 1, sparse[n])(x)[0]
        assert torch.allclose(*logits, atol=1e-6) == (sparse[n] in dead)


@pytest.mark.parametrize("algo", ["evnas", "nevonas"])
def test_no_dead_cell_is_offered(algo):
    def emptiness(cell):
        return cell.ops.count("none") + 9 * genotypes.is_dead(cell)

    settings = OWN | {"algo": algo, "fitness": emptiness, "generations": 12, "pop_size": 20}
    found = search(**settings | {"preset": "paper", "finalists": 3, "finalist_steps": 1})
    assert max(member["fitness"] for member in populations(found["folder"])[-1]) > 9
    assert all(m["fitness"] < 9 for m in [found, *found.get("front", []), *found["finalists"]])


def test_test_labels_change_no_finalist_winner_or_kept_epoch():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    x = rng.normal(size=(2, 40, 8, 8)) + y[:, None, None] / 4
    outcomes = []
    for n in 0, 1:
        np.savez(f"{n}.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=np.roll(y, n))
        search(**OWN | {"dataset": f"{n}.npz"}, save=f"search{n}")
        settings = TRAIN | {"dataset": f"{n}.npz", "epochs": 6, "keep": "best"}
        trained = train_final.train(**settings, arch=f"search{n}")
        outcomes.append((result(f"search{n}"), trained["epoch"], trained["top1"]))
    assert outcomes[0][:2] == outcomes[1][:2] and outcomes[0][2] == 100 - outcomes[1][2]


def test_a_search_killed_among_its_finalists_resumes_and_two_processes_share_them(capsys):
    process = start("train_search.py", *words(OWN), "--save", "cut")
    next(line for line in process.stdout if line.startswith("finalist 3") and "left" in line)
    process.kill()
    process.communicate()
    assert not Path("cut/result.json").exists()
    main(["--resume", "cut"])
    resumed = capsys.readouterr().out
    search(**OWN, save="whole")
    assert resumed.count("val top-1") <= capsys.readouterr().out.count("val top-1") - 3
    finish(start("train_search.py", *words(OWN), "--save", "two", processes=2))
    assert result("cut") == result("whole") == result("two")
    finalists = result("whole")["finalists"]
    assert len({member["genotype"] for member in finalists}) == 5
    assert all(member["genotype"] in resumed.partition("the finalists:")[2] for member in finalists)


def test_a_core_for_each_finalist_gives_the_same_result_also_after_a_sigterm_to_all():
    for folder in "one", "two":
        search(**OWN | {"finalists": 0}, save=folder)
    search(resume="one", finalists=5)
    line = "train_search.py", "--resume", "two", "--finalists", 5
    process = start(*line, threads=2)
    next(line for line in process.stdout if line.startswith("finalist 2"))
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 143 and "--resume two" in output and "Traceback" not in output
    finish(start(*line, threads=2))
    assert result("one") == result("two")


@pytest.mark.parametrize(
    ("preset", "lead", "replaced"), [("own", 3, False), ("own", 30, True), ("fast", 3, True)]
)
def test_the_fast_pick_stays_to_the_end_and_yields_only_to_a_margin(
    preset, lead, replaced, monkeypatch
):
    def trained(finals, member, seed, steps):  # the last on the shortlist is the best
        place = finals.finalists.index(member)
        return [9 - place, 50 + lead * place / 7 + seed % 2]

    monkeypatch.setattr(Trials, "_train", trained)
    found = search(**OWN | {"preset": preset, "algo": "nevonas", "finalists": 8, "max_images": 400})
    fast, by_cell = found["front"][0]["genotype"], {m["genotype"]: m for m in found["finalists"]}
    assert (found["genotype"] != fast) == replaced
    assert sorted(member["steps"] for member in found["finalists"]) == [2, 2, 2, 2, 4, 4, 8, 8]
    assert by_cell[fast]["steps"] == (8 if preset == "own" else 2)
    assert ("is replaced" in found["verdict"]) == (replaced and preset == "own")


@pytest.mark.parametrize(
    ("madds", "light", "replaced"), [(99, True, True), (1e-6, False, True), (1e-6, True, False)]
)
def test_a_light_cell_needs_a_wider_margin_in_a_shrunk_network(madds, light, replaced, monkeypatch):
    def trained(finals, member, seed, steps):  # a lead of two standard errors of 80 images
        fast = member is finals.finalists[0]
        member.figures["params"] = 50 if light and not fast else 100
        return [1, 39 if fast else 50]

    monkeypatch.setattr(Trials, "_train", trained)
    final = {"image_size": 16, "final_channels": 16}
    found = search(**OWN | final | {"max_images": 400, "finalist_madds": madds})
    assert ("is replaced" in found["verdict"]) == replaced


def test_a_cut_goes_by_all_rounds_and_no_training_is_repeated(monkeypatch, capsys):
    calls = []

    def trained(finals, member, seed, steps):  # the second is lucky in the second round alone
        calls.append((place := finals.finalists.index(member), seed))
        return [[[0, 3, 1, 1], [0, 1, 2, 2], [0] * 4][min(seed, 2)][place] if place < 4 else 9, 50]

    monkeypatch.setattr(Trials, "_train", trained)
    search(**OWN | {"finalists": 8, "max_images": 400})
    assert {place for place, seed in calls if seed == 4} == {0, 2}
    assert len(calls) == len(set(calls)) == 8 + 4 + 2 * 3
    assert "; 0 s left in this round\n\n" in capsys.readouterr().out


def test_where_seeds_disagree_the_last_rounds_get_more_of_them(monkeypatch):
    calls = []

    def trained(finals, member, seed, steps):  # the fourth has a bad start, and ends best
        calls.append((place := finals.finalists.index(member), seed))
        late = place == 3 and seed > 2
        return [-9 if late else place, 30 + 48 * late + 20 * (seed % 2)]

    monkeypatch.setattr(Trials, "_train", trained)
    found = search(**OWN | {"finalists": 15, "pop_size": 20, "max_images": 400})
    assert [member["seeds"] for member in found["finalists"][:5]] == [6, 6, 3, 3, 1]
    assert found["val_top1"] == 80 and "is replaced" in found["verdict"]
    assert len(calls) == len(set(calls)) == 15 + 8 + 4 * 3 + 2 * 3


def test_nobody_leaves_while_all_are_at_chance(monkeypatch):
    monkeypatch.setattr(Trials, "_train", lambda *_: [2.3, 10.0])
    found = search(**OWN | {"finalists": 8})
    assert sorted(member["steps"] for member in found["finalists"]) == [4] * 6 + [8] * 2


def test_finalists_come_from_the_front_and_can_be_added_to_a_finished_search():
    settings = SEARCH | {"algo": "nevonas", "preset": "fast", "pop_size": 20, "final_channels": 2}
    front = [member["genotype"] for member in search(**settings, save="run")["front"]]
    found = search(resume="run", finalists=2, finalist_steps=2)
    assert len(front) > 2 and {member["genotype"] for member in found["finalists"]} < set(front)
    assert result("run")["finalists"] == found["finalists"] and len(populations("run")) == 2


def test_large_finalists_are_trained_smaller(capsys):
    sizes = {"image_size": 32, "final_channels": 16, "final_num_cells": 5, "finalist_madds": 0.1}
    found = search(**OWN | sizes | {"finalists": 2, "finalist_steps": 1})
    assert "with 8 channels and --num_cells 1, on 16x16 pixels" in capsys.readouterr().out
    net = model.Network201(16, 10, 5, genotypes.parse(found["genotype"]))
    assert found["params"] == model.count_params(net)


def test_limits_fronts_and_the_command_describe_one_network(capsys):
    settings = SEARCH | {"preset": "fast", "space": "darts", "layers": 3, "algo": "nevonas"}
    assert "--final_channels 36" in refusal(main, *words(settings), "--max_params", 0.1)
    settings |= {"max_params": 0.1, "final_channels": 8, "final_layers": 5, "no_crop": True}
    found = search(**settings, objectives="accuracy latency")
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
    assert "--no_crop" in command
    train_final.main([*command, "--epochs", "1", "--max_images", "10", "--save", "trained"])
    assert result("trained")["params"] == found["params"] <= 100_000
    assert result("trained")["madds"] == found["madds"]
    times = [member["latency"] for member in found["front"]]
    assert times == sorted(times, reverse=True) and min(times) > 0
    again = search(resume=found["folder"], generations=3)  # a cell is timed once
    known = {m["genotype"]: m["latency"] for m in populations(found["folder"])[1]}
    assert all(known.get(m["genotype"], m["latency"]) == m["latency"] for m in again["front"])
