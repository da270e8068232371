"""Schedulers, other machines, and files that have been edited."""

import io
import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

import train_final
import utils
from support import SEARCH, TRAIN, image_folder, populations, refusal, start, words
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
    search(**SEARCH | {"dataset": image_folder("set")}, save="run")
    shutil.move("set", "moved")
    assert "name its new place" in refusal(main, "--resume", "run")
    assert "has changed" in refusal(
        main, "--resume", "run", "--dataset", image_folder("other", "xy")
    )
    main(["--resume", "run", "--dataset", "moved"])
    assert search(resume="run", generations=3) and len(populations("run")) == 3


def test_a_home_folder_an_old_console_and_cmds_quotes(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    settings = TRAIN | {"dataset": image_folder("set", ["猫", "é"])}
    train_final.main([*words(settings), "--save=~/my run"])
    output = console.buffer.getvalue().decode("cp1252")
    assert Path("home/my run/result.json").exists() and "é, \\u732b" in output
    assert f'--weights "{Path("home/my run").resolve()}"' in output and " 0 M" not in output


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


@pytest.mark.parametrize(
    ("failing", "flag"),
    [
        ("runtime.training.Learner.update", "--accumulate"),
        ("torch.Tensor.topk", "--eval_batch_size"),
        ("loading.image_files.fit", "--image_size or --max_images"),
        ("model.sizes", "--init_channels"),
    ],
)
def test_running_out_of_memory_names_the_flag_at_fault(failing, flag, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(failing, fail)
    message = refusal(train_final.main, *words(TRAIN))
    assert flag in message and ("--accumulate" in message) == (flag == "--accumulate")


@pytest.mark.parametrize(
    "name", ["layers", "num_cells", "init_channels", "pop_size", "image_size", "final_layers"]
)
def test_limits(name):
    assert f"--{name} must be at most" in refusal(main, f"--{name}", 1_000_000)
