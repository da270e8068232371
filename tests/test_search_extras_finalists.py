"""Tests of search_extras/finalists.py and trials.py."""

import os
import select
import shlex
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import genotypes
import model
import train_final
import utils
from runtime.members import Member
from runtime.training import Learner
from search_extras import shortlist
from search_extras.trials import Trials
from support import (
    DARTS_SEARCH,
    SEARCH,
    TRAIN_201,
    finish,
    needs_two_cores,
    populations,
    refusal,
    start,
    usable,
    words,
)
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")
FINALISTS = SEARCH | {"preset": "fast", "algo": "nevonas", "pop_size": 8, "train_portion": 0.8}
FINALISTS |= {"finalists": 5, "finalist_steps": 4, "keep_fittest": True, "batch_size": 64}
FINALISTS |= {"final_channels": 2, "final_num_cells": 1}


def result(folder):
    return utils.read_json(Path(folder, "result.json"))


@pytest.mark.parametrize("algo", ["evnas", "nevonas"])
def test_no_dead_cell_is_offered(algo):
    def emptiness(cell):
        return cell.ops.count("none") + 9 * genotypes.is_dead(cell)

    settings = FINALISTS | {"algo": algo, "fitness": emptiness, "generations": 12, "pop_size": 20}
    found = search(**usable(settings | {"preset": "paper", "finalists": 3, "finalist_steps": 1}))
    assert max(member["fitness"] for member in populations(found["folder"])[-1]) > 9
    assert all(m["fitness"] < 9 for m in [found, *found.get("front", []), *found["finalists"]])


def test_test_labels_change_no_finalist_winner_or_kept_epoch():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    x = rng.normal(size=(2, 40, 8, 8)) + y[:, None, None] / 4
    outcomes = []
    for n in 0, 1:
        np.savez(f"{n}.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=np.roll(y, n))
        search(**FINALISTS | {"dataset": f"{n}.npz"}, save=f"search{n}")
        settings = TRAIN_201 | {"dataset": f"{n}.npz", "epochs": 4, "keep": "best"}
        trained = train_final.train(**settings, arch=f"search{n}")
        outcomes.append((result(f"search{n}"), trained["epoch"], trained["top1"]))
    assert outcomes[0][:2] == outcomes[1][:2] and outcomes[0][2] == 100 - outcomes[1][2]


def test_a_search_killed_among_its_finalists_resumes_and_two_processes_share_them(capsys):
    process = start("train_search.py", *words(FINALISTS), "--save", "cut")
    next(line for line in process.stdout if line.startswith("finalist 3") and "left" in line)
    process.kill()
    process.communicate()
    assert not Path("cut/result.json").exists()
    main(["--resume", "cut"])
    resumed = capsys.readouterr().out
    search(**FINALISTS, save="whole")
    assert resumed.count("val top-1") <= capsys.readouterr().out.count("val top-1") - 3
    finish(start("train_search.py", *words(FINALISTS), "--save", "two", processes=2))
    assert result("cut") == result("whole") == result("two")
    assert len({member["genotype"] for member in result("whole")["finalists"]}) == 5
    assert result("whole")["verdict"] in resumed


@needs_two_cores
def test_a_core_for_each_finalist_gives_the_same_result_also_after_a_sigterm_to_all():
    for folder in "one", "two":
        search(**FINALISTS | {"finalists": 1}, save=folder)
    search(resume="one", finalists=5)
    line = "train_search.py", "--resume", "two", "--finalists", 5
    process = start(*line, threads=2)
    next(line for line in process.stdout if line.startswith("finalist 2"))
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 143 and "--resume two" in output and "Traceback" not in output
    finish(start(*line, threads=2))
    assert result("one") == result("two")


def scripted(monkeypatch, outcome, **settings):
    """A search whose finalists get outcome(place, seed): its result, and those pairs in order."""

    def trained(trials, member, seed, steps):
        calls.append((trials.finalists.index(member), seed))
        return outcome(*calls[-1])

    calls = []
    monkeypatch.setattr(Trials, "_train", trained)
    return search(**usable(FINALISTS | {"finalists": 8, "max_images": 400} | settings)), calls


@pytest.mark.parametrize(
    ("keep", "lead", "replaced"), [(True, 3, False), (True, 30, True), (False, 3, True)]
)
def test_the_fast_pick_stays_to_the_end_and_yields_only_to_a_margin(
    keep, lead, replaced, monkeypatch
):
    def outcome(place, seed):  # the last on the shortlist is the best
        return [9 - place, 50 + lead * place / 7 + seed % 2]

    found, calls = scripted(monkeypatch, outcome, keep_fittest=keep)
    assert (found["genotype"] != found["front"][0]["genotype"]) == replaced
    assert ((0, calls[-1][1]) in calls) == keep
    assert ("may be luck" in found["verdict"]) == (not replaced)


@pytest.mark.parametrize(("madds", "replaced"), [(99, True), (1e-6, False)])
def test_a_light_cell_needs_a_wider_margin_in_a_shrunk_network(madds, replaced, monkeypatch):
    sizes = iter([100] + [50] * 7)
    monkeypatch.setattr(model, "count_params", lambda net: next(sizes, 1))
    settings = {"image_size": 16, "final_channels": 16, "finalist_madds": madds}
    found, _ = scripted(monkeypatch, lambda place, seed: [1, 50 if place else 35], **settings)
    assert ("replaces" in found["verdict"]) == replaced


def test_a_cut_goes_by_all_rounds_and_no_training_is_repeated(monkeypatch, capsys):
    def outcome(place, seed):  # the second is lucky in the second round alone
        loss = [[0, 3, 1, 1.5], [0, 1, 2, 2], [0] * 4][min(seed, 2)][place] if place < 4 else 9
        return [loss, 90 - 20 * place]

    _, calls = scripted(monkeypatch, outcome)
    assert {place for place, seed in calls if seed == 5} == {0, 2}
    assert len(calls) == len(set(calls)) == 8 + 4 + 2 * 4
    assert "; 0 s left in this round\n\n" in capsys.readouterr().out


def test_the_finals_stop_when_the_validation_images_cannot_tell(monkeypatch):
    found, calls = scripted(monkeypatch, lambda place, seed: [place, 100 - 1.25 * (place % 2)])
    assert len(calls) == 8 + 4 and "cannot tell the best finalists apart" in found["verdict"]


def test_nobody_leaves_at_first_and_nobody_is_praised_when_nothing_learns(monkeypatch):
    found, calls = scripted(monkeypatch, lambda place, seed: [2.3, 10.0 + place])
    assert [seed for _, seed in calls] == [0] * 8 + [1] * 8 + [2, 3] * 2
    assert found["verdict"].startswith("No finalist has learned much")
    assert found["genotype"] == found["front"][0]["genotype"]


@pytest.mark.parametrize("steps", [3, 15, 20])
def test_a_finalist_trains_for_the_steps_that_are_reported(steps, monkeypatch):
    done, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *inputs: done.append(1) or step(*inputs))
    found = search(**FINALISTS | {"finalists": 1, "finalist_steps": steps})
    assert found["steps"] == steps and len(done) == steps * found["seeds"]


def test_no_two_finalists_compute_the_same_function(monkeypatch):
    settings = {"finalists": 24, "pop_size": 40, "fitness": lambda cell: cell.ops.count("none")}
    found, _ = scripted(monkeypatch, lambda place, seed: [1, 50], **settings)
    keys = [shortlist.function_key(Member.read(member).cell) for member in found["finalists"]]
    assert len(keys) == len(set(keys)) == 24


def test_finalists_come_from_the_front_and_can_be_added_to_a_finished_search():
    settings = SEARCH | {"algo": "nevonas", "preset": "fast", "pop_size": 20, "final_channels": 2}
    front = [member["genotype"] for member in search(**settings, save="run")["front"]]
    found = search(resume="run", finalists=2, finalist_steps=2)
    assert len(front) > 2 and {member["genotype"] for member in found["finalists"]} < set(front)
    assert result("run")["finalists"] == found["finalists"] and len(populations("run")) == 2


def test_large_finalists_are_trained_smaller(capsys):
    sizes = {"image_size": 32, "final_channels": 16, "final_num_cells": 5, "finalist_madds": 0.1}
    found = search(**FINALISTS | sizes | {"finalists": 2, "finalist_steps": 1})
    assert "with 8 channels and --num_cells 1, on 16x16 pixels" in capsys.readouterr().out
    net = model.Network201(16, 10, 5, genotypes.parse(found["genotype"]))
    assert found["params"] == model.count_params(net)


def test_limits_fronts_and_the_command_describe_one_network(capsys):
    settings = DARTS_SEARCH | {"preset": "fast", "nodes": 4, "pop_size": 3, "algo": "nevonas"}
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


@needs_two_cores
def test_the_workers_end_when_their_search_is_killed():
    settings = FINALISTS | {"finalist_steps": 100_000}
    process = start("train_search.py", *words(settings), threads=2)
    next(line for line in process.stdout if line.startswith("training 5 finalists"))
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    if not children.exists():
        process.kill()
        pytest.skip("this kernel does not list the children of a process")
    while len(children.read_text().split()) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    # The workers hold the output's pipe too, so it closes only once they have ended.
    assert select.select([process.stdout], [], [], 20)[0] and not process.stdout.read()
