"""Tests of experiments/benchmark.py."""

import csv
from pathlib import Path

import numpy as np
import pytest

import experiment
import genotypes
import utils
from experiments import benchmark
from support import refusal, write_table_of_cells
from train_search import search

ALGORITHMS = ["evnas", "nevonas", "random", "regularized", "surrogate"]


@pytest.mark.pictures
def test_each_row_is_the_search_that_its_flags_give():
    valid, test = write_table_of_cells("t.csv")
    experiment.main("benchmark --table t.csv --seeds 4 9 --max_queries 25 --save b".split())
    files = {"table.md", "table.csv", "table.tex", "runs.csv", "results.json", "regret1.png"}
    files |= {"regret1.pdf", "experiment.json", ".lock"}
    assert {path.name for path in Path("b").iterdir() if path.is_file()} | {".lock"} == files
    with open("b/runs.csv", encoding="utf-8") as file:
        runs = list(csv.DictReader(file))
    assert [run["label"] for run in runs[::2]] == ALGORITHMS
    common = {"space": "nb201", "table": "t.csv", "fitness": "cifar10_valid", "max_queries": 25}
    for run in runs[1::2]:
        size = {} if run["label"] in ALGORITHMS[3:] else {"pop_size": 20}
        cell = search(**common | size, algo=run["label"], seed=9)["genotype"]
        assert cell == run["cell"] and not genotypes.is_dead(genotypes.parse(cell))
        assert float(run["regret at 25"]) == pytest.approx(max(valid.values()) - valid[cell])
        assert float(run["test accuracy"]) == test[cell]
    regrets = [float(run["regret at 25"]) for run in runs[:2]]
    mean, deviation = np.mean(regrets), np.std(regrets, ddof=1)
    assert f"| {mean:.2f} ± {deviation:.2f} |" in Path("b/table.md").read_text("utf-8")
    assert rf"& {mean:.2f} $\pm$ {deviation:.2f} &" in Path("b/table.tex").read_text("utf-8")
    curves = np.array(
        utils.read_json(Path("b/results.json"))["regret_by_query"]["cifar10_valid"]["evnas"]
    )
    assert curves.shape == (2, 25) and (np.diff(curves) <= 0).all() and [*curves[:, -1]] == regrets
    again = refusal(experiment.main, *"benchmark --table t.csv --save b".split())
    assert "holds another experiment" in again


def test_a_stopped_benchmark_resumes_and_repeats_no_search(monkeypatch):
    def picks(flags, table, supernet, original=benchmark.picks):
        calls.append((flags.algo, flags.seed))
        if len(calls) == 5:
            raise KeyboardInterrupt
        return original(flags, table)

    calls = []
    write_table_of_cells("t.csv")
    command = "benchmark --table t.csv --repeats 3 --max_queries 9 --algos evnas random".split()
    experiment.main([*command, "--save", "whole"])
    monkeypatch.setattr(benchmark, "picks", picks)
    with pytest.raises(SystemExit):
        experiment.main([*command, "--save", "cut"])
    experiment.main(["--resume", "cut"])
    assert calls[4:] == [("random", 1), ("random", 1), ("random", 2)]
    assert Path("cut/runs.csv").read_text() == Path("whole/runs.csv").read_text()
    experiment.main(["--resume", "cut", "--repeats", "4"])
    assert calls[7:] == [("evnas", 3), ("random", 3)]


def test_results_without_a_plan_are_not_overwritten():
    write_table_of_cells("t.csv")
    Path("old").mkdir()
    Path("old/results.json").write_text("{}")
    command = "benchmark --table t.csv --save old".split()
    assert "already holds results" in refusal(experiment.main, *command)


def test_rows_of_ones_own_stay_text():
    write_table_of_cells("t.csv")
    flags = "benchmark --table t.csv --repeats 1 --max_queries 5 --save b --settings".split()
    experiment.main([*flags, "--algo random", "--no_crossover"])
    assert r"cifar10\_valid: {-}{-}no\_crossover & 1 &" in Path("b/table.tex").read_text("utf-8")
