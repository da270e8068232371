"""Tests of runtime/run_folder.py."""

import errno
import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

import train_final
import train_search
import utils
from support import (
    SEARCH,
    TRAIN,
    image_folder,
    populations,
    refusal,
    snapshot,
    start,
    wait_for,
    words,
)
from train_search import main, search

pytestmark = pytest.mark.usefixtures("_unchecked")


def test_one_command_line_starts_is_stopped_and_continues():
    line = [*words(SEARCH | {"generations": 2000}), "--save", "run", "--resume", "run"]
    for stop, status in (signal.SIGTERM, 143), (signal.SIGKILL, -9):
        process = start("train_search.py", *line)
        next(text for text in process.stdout if text.startswith("generation"))
        assert "another process is running in run" in refusal(main, *line)
        process.send_signal(stop)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == status and "Traceback" not in output
        assert ("To continue: python train_search.py --resume run" in output) == (status == 143)
    done = len(populations("run"))  # nobody has the folder now
    assert done >= 2 and search(resume="run", generations=done + 1)


def test_moved_data_resumes_by_its_fingerprint():
    search(**SEARCH | {"dataset": image_folder("set", count=8)}, save="run")
    shutil.move("set", "moved")
    assert "name its new place" in refusal(main, "--resume", "run")
    assert "has changed" in refusal(
        main, "--resume", "run", "--dataset", image_folder("other", "xy")
    )
    main(["--resume", "run", "--dataset", "moved"])
    assert search(resume="run", generations=3) and len(populations("run")) == 3


EDITS = {
    "a quoted number": lambda config: config.update(pop_size="3"),
    "a missing key": lambda config: config.pop("init_channels"),
    "a null": lambda config: config.update(batch_size=None),
    "another width": lambda config: config.update(init_channels=4),
    "another algorithm": lambda config: config.update(algo="nevonas"),
    "a quoted format": lambda config: config.update(format="1"),
    "a number for a list": lambda config: config.update(objectives=3),
    "a number for a path": lambda config: config.update(dataset=3),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_config_gets_one_line(edit):
    search(**SEARCH, save="run")
    config = utils.read_json(Path("run/config.json"))
    EDITS[edit](config)
    Path("run/config.json").write_text(json.dumps(config))
    message = refusal(main, "--resume", "run")
    assert re.search("edited|must be|format", message) and "--resume" not in message


def test_another_runs_checkpoint_gets_one_line():
    search(**SEARCH, save="run")
    search(**SEARCH, seed=1, save="seeded")
    train_final.train(**TRAIN, save="training")
    for other in "seeded", "training":
        shutil.copy(f"{other}/checkpoint.pt", "run")
        assert "another run's" in refusal(main, "--resume", "run")
    torch.save({"weights": torch.ones(1)}, "run/checkpoint.pt")
    assert "another run's" in refusal(main, "--resume", "run")


KILL_IN_A_SAVE = """
import os, signal, sys
import train_search
calls, fsync = [], os.fsync
def dying(file):
    calls.append(file)
    if len(calls) == int(sys.argv[1]):
        os.ftruncate(file, 20)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(file)
os.fsync = dying
train_search.main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("write", "more"),
    [(2, {}), (3, {"preset": "fast"}), (6, {"algo": "nevonas"})],
)
def test_sigkill_in_the_middle_of_a_save(write, more):
    settings = SEARCH | more | {"generations": 4}
    Path("job.py").write_text(KILL_IN_A_SAVE)
    killed = start(Path("job.py").resolve(), write, *words(settings), "--save", "cut")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    main(["--resume", "cut"])
    search(**settings, save="whole")
    assert populations("cut") == populations("whole")


def test_ctrl_c_prints_the_command_that_continues():
    process = start("train_search.py", *words(SEARCH | {"generations": 5000}), "--save", "my run")
    wait_for("my run/history.jsonl", process)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "Traceback" not in output
    assert 'python train_search.py --resume "my run"' in output


def test_an_old_run_is_left_alone():
    search(**SEARCH, save="run")
    before = snapshot("run")
    assert "already holds a run" in refusal(main, *words(SEARCH), "--save", "run")
    assert "--pop_size 9 contradicts" in refusal(main, "--resume", "run", "--pop_size", 9)
    assert snapshot("run") == before
    Path("run/checkpoint.pt").write_bytes(before[Path("run/checkpoint.pt")][:999])
    assert "checkpoint.pt as a PyTorch file: it is damaged" in refusal(main, "--resume", "run")


@pytest.mark.parametrize("trouble", ["diverged", "disk is full", "out of memory"])
def test_trouble_stops_with_advice_and_the_checkpoint_resumes(trouble, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    def train(run, genes, generation):
        if generation == 1 and trouble == "diverged":
            run.net.classifier.weight.data.fill_(torch.inf)
        if generation == 1 and trouble == "disk is full":
            patch.setattr("os.fsync", full)
        if generation == 1 and trouble == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(run, genes, generation)

    original = train_search.Supernet.train
    with monkeypatch.context() as patch:
        patch.setattr(train_search.Supernet, "train", train)
        message = refusal(main, *words(SEARCH), "--save", "cut")
    assert trouble in message and ("resume='cut'" in message) == (trouble != "diverged")
    main(["--resume", "cut", "--without_own_code"])
    assert populations("cut") == populations(search(**SEARCH, save="whole")["folder"])
