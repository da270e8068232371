"""Tests of experiments/series.py and preflight.py: job arrays, and settings that cannot work."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import experiment
import genotypes
import utils
from experiments import searches
from support import SEARCH, TRAIN_201, refusal, start, words, write_table_of_cells

pytestmark = pytest.mark.usefixtures("_unchecked")
TOY = words(SEARCH | {"generations": 1, "max_images": 20})
OPS = ["skip_connect", "nor_conv_3x3"]
SMALL = ["--space", "nb201", "--primitives", *OPS, "--table", "t.csv", "--save", "e"]


def rows(folder="e"):
    return utils.read_json(Path(folder, "results.json"))["rows"]


def write_errors():
    cells = map(genotypes.Genotype201, itertools.product(OPS, repeat=6))
    lines = (f"{cell},{40 - n / 2},{41 - n / 2},{n}\n" for n, cell in enumerate(cells))
    Path("t.csv").write_text("arch,valid_error,test_error,result\n" + "".join(lines))


def test_a_task_runs_its_own_seeds_while_another_is_in_the_middle_of_its_run(monkeypatch):
    def search(right=searches.search, **settings):
        if settings["seed"] == 0:
            experiment.main([*command, "--seeds", "1"])
            assert len(rows()["defaults"]) == 1
            assert "Not finished yet: 1 of 2" in Path("e/table.md").read_text("utf-8")
            experiment.main(["--resume", "e"])  # which leaves seed 0 to this task
        return right(**settings)

    command = ["custom", "--settings", "", *TOY, "--save", "e"]
    monkeypatch.setattr(searches, "search", search)
    experiment.main([*command, "--seeds", "0"])
    assert len(rows()["defaults"]) == 2 and "Not" not in Path("e/table.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["benchmark", "evnas_protocol"])
def test_tasks_that_start_together_fill_one_table(name):
    write_errors()
    command = [name, *SMALL, "--max_queries", "9", "--algos", "random", "evnas"]
    if name == "evnas_protocol":
        command = [
            name,
            *TOY,
            "--repeats",
            "1",
            "--save",
            "e",
            "--train",
            shlex.join(words(TRAIN_201)),
        ]
    for task in [start("experiment.py", *command, "--seeds", seed) for seed in range(3)]:
        output = task.communicate()[0]
        assert task.returncode == 0, output
    assert [*map(len, rows().values())] == ([3, 3] if name == "benchmark" else [1, 1, 1, 1])


def test_a_benchmark_minimises_errors_and_refuses_a_changed_table():
    write_errors()
    experiment.main(
        ["benchmark", *SMALL, "--algos", "random", "--repeats", "1", "--max_queries", "64"]
    )
    (run,) = rows()["valid_error: random"]
    assert (run["regret at 64"], run["test_error"]) == (0, 9.5)
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",40.0,", ",1.0,"))
    assert "t.csv has changed" in refusal(experiment.main, "--resume", "e")


def test_a_benchmark_refuses_torchrun(monkeypatch):
    write_errors()
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in refusal(experiment.main, "benchmark", *SMALL, "--max_queries", 9)


def test_an_experiment_on_a_column_takes_a_further_seed():
    write_errors()
    flags = (
        "--fitness result --maximise result --column result --generations 2 --pop_size 4 --seeds 0"
    )
    experiment.main(["custom", "--settings", "--algo evnas", *SMALL, *flags.split()])
    experiment.main(["--resume", "e", "--seeds", "1"])
    assert [run["fitness"] == run["result"] for run in rows()["--algo evnas"]] == [True, True]


def test_a_ranking_counts_low_errors_as_good_and_keeps_its_scores():
    write_errors()
    experiment.main(["ranking", *SMALL, "--fitness", "valid_error", "--column", "test_error"])
    assert rows()["ranking"][0]["tau"] == 1
    written = Path("e/1-ranking/seed18/ranking.json").stat().st_mtime_ns
    experiment.main(["--resume", "e"])
    assert Path("e/1-ranking/seed18/ranking.json").stat().st_mtime_ns == written


def test_a_ranking_in_a_reduced_space_takes_that_spaces_cells():
    write_table_of_cells("t.csv")
    experiment.main(["ranking", *TOY, *SMALL, "--sample", "5"])
    cells = utils.read_json(Path("e/1-ranking/seed18/ranking.json"))["sample"]["cells"]
    assert len(cells) == 5 and all({*genotypes.parse(cell).ops} <= {*OPS} for cell in cells)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("evnas_protocol --algo nevonas", "each row of evnas_protocol sets its own --algo"),
        ("evnas_ablations --algo nevonas", "sets its own --algo"),
        ("sweep_k --decode_k 3", "sets its own --decode_k"),
        ("custom --settings '--tsize 2' --tsize 3", "sets its own --tsize"),
        ("custom --settings '' '--pop_size 30'", "fewer batches than there are individuals"),
        ("custom --settings '' '--max_params 1e-6'", "no cell is within the size limit"),
        ("custom --settings '' '--dataset nowhere'", "does not exist"),
        ("custom --settings '' --train '--layers 5'", "--layers would have no effect"),
        ("custom --settings '' --column acc", "--column needs a --table"),
        ("custom --settings '' --table t.csv --column result", "use a complete table"),
        ("ranking --table t.csv --column result", "Add --minimise result"),
        ("ranking --table t.csv --finalists 2", "without --preset own or --finalists"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(command, cause):
    write_errors()
    assert cause in refusal(experiment.main, *shlex.split(command), *TOY)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--settings '--fitness test_error'", "cannot have its own --fitness"),
        ("--column result --fitness valid_error --maximise result", "sets its own --fitness"),
        ("--algos random --algo evnas", "sets its own --algo"),
        ("--repeats 2 --seeds 1", "give one of them"),
        ("--finalists 2", "cannot train --finalists"),
    ],
)
def test_a_benchmark_replaces_no_setting(flags, cause):
    write_errors()
    command = "benchmark", *SMALL, "--max_queries", 9, *shlex.split(flags)
    assert cause in refusal(experiment.main, *command)


@pytest.mark.pictures
def test_a_legend_of_long_rows_lies_inside_its_picture():
    write_errors()
    settings = [f"--algo evnas --mutate_rate {rate}" for rate in (0.1, 0.2, 0.3)]
    flags = "--repeats 2 --max_queries 8 --pop_size 4".split()
    experiment.main(["benchmark", *SMALL, *flags, "--settings", *settings, "--tsize 2 " * 20])
    assert np.asarray(Image.open("e/regret1.png").convert("L"))[:, -2:].min() > 200
