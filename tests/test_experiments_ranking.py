"""The ranking's figures and files, its rows from Python, and a frozen supernet in experiments."""

import csv
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import checkpoints
import experiment
import train_final
import train_search
import utils
from experiments import correlations, plans
from runtime.run_files import read_history
from support import CELL_201, SEARCH, TRAIN_201, refusal, words, write_table_of_cells

pytestmark = pytest.mark.usefixtures("_unchecked")
RANKING = "ranking --table t.csv --sample 12 --save e".split()


def rows(folder="e"):
    return utils.read_json(Path(folder, "results.json"))["rows"]


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_figures_against_scipy():
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(8, size=60).astype(float), rng.normal(size=60)
    truth, params = truth + scores / 3, np.arange(60) // 2
    best = np.argsort(-truth)[:6]
    scores[0] = -np.inf
    figures = correlations.figures(scores, truth, params)
    assert figures["tau"] == pytest.approx(stats.kendalltau(scores, truth)[0])
    assert figures["rho"] == pytest.approx(stats.spearmanr(scores, truth)[0])
    assert figures["tau, best tenth"] == pytest.approx(
        stats.kendalltau(scores[best], truth[best])[0]
    )
    assert figures["rho, best tenth"] == pytest.approx(
        stats.spearmanr(scores[best], truth[best])[0]
    )
    agreement = np.sign(scores[::2] - scores[1::2]) * np.sign(truth[::2] - truth[1::2])
    assert figures["tau, equal size"] == pytest.approx(agreement.mean())
    resamples = rng.integers(60, size=(300, 60))
    taus = [stats.kendalltau(scores[n], truth[n])[0] for n in resamples]
    wanted = np.percentile(taus, [2.5, 97.5])
    assert [figures["95 % from"], figures["to"]] == pytest.approx(wanted, abs=0.03)


def test_rows_have_names():
    texts = ["SPOS: --algo spos", "the paper:", "--fitness table:a", "a: b: --knn 3", ""]
    assert plans.custom_rows(texts) == {
        "SPOS": {"algo": "spos"},
        "the paper": {},
        "--fitness table:a": {"fitness": "table:a"},
        "a: b": {"knn": 3},
        "defaults": {},
    }
    with pytest.raises(ValueError, match="two rows are named a"):
        plans.custom_rows(["a: --knn 1", "a: --knn 2"])


@pytest.mark.pictures
def test_functions_as_rows_and_the_files():
    _, test = write_table_of_cells("t.csv")
    ways = {"=right": lambda cell: test[str(cell)], "wrong": lambda cell: -test[str(cell)]}
    experiment.main([*RANKING, "--space", "nb201"], ways)
    scores = read_csv("e/scores.csv")
    assert [float(x["wrong, seed 18"]) for x in scores] == [-test[x["cell"]] for x in scores]
    assert "'=right, seed 18" in scores[0]
    assert rows()["=right"][0]["pick"] == max(test[x["cell"]] for x in scores)
    assert [rows()[name][0]["tau"] for name in ways] == [1, -1]
    differences = {(x["first"], x["second"]): x for x in read_csv("e/differences.csv")}
    assert len(differences) == 3  # with the parameter count
    paired = differences["'=right", "wrong"]
    assert [float(paired[x]) for x in ("difference", "95 % from", "to")] == [2, 2, 2]
    assert Path("e/scatter.pdf").read_bytes()[:4] == b"%PDF" and Path("e/table.tex").exists()

    experiment.main([*RANKING, "--space", "nb201"], ways)
    assert "pass it again" in refusal(experiment.main, "--resume", "e")
    with pytest.raises(SystemExit, match="the code has changed"):
        experiment.main([*RANKING, "--space", "nb201"], ways | {"wrong": lambda cell: 0})


def test_a_row_may_have_its_own_supernet_or_sampler():
    class Constant(train_search.Supernet):
        def score(self, genes):
            return np.full(len(genes), 7.0)

    def skips(space, rng):
        return [np.eye(5)[[1] * 6]]

    write_table_of_cells("t.csv")
    usual, ways = train_search.Supernet, {"mine": Constant, "skips": {"sampling": skips}}
    named = ["--settings", "paper:", "ours: --preset single_path", "--supernet_epochs", "1"]
    experiment.main([*RANKING, *named, *words(SEARCH)], ways)
    scores = read_csv("e/scores.csv")
    assert {x["mine, seed 18"] for x in scores} == {"7.0"} and train_search.Supernet is usual
    assert "7.0" not in {x["paper, seed 18"] for x in scores}
    assert utils.read_json(Path("e/4-skips/seed18/config.json"))["sampling"] == "skips()"
    frozen = checkpoints.load_supernet("e/2-ours/seed18", size_weight=0)
    alone = [float(x["ours, without its bonus for size, seed 18"]) for x in scores]
    assert alone == pytest.approx([frozen.score(x["cell"]) for x in scores])


@pytest.mark.pictures
def test_ranking_and_benchmark_on_a_frozen_supernet():
    valid, _ = write_table_of_cells("t.csv")
    train_search.search(**SEARCH, preset="single_path", supernet_epochs=1, save="run")
    frozen = checkpoints.load_supernet("run")
    experiment.main([*RANKING, "--supernet", "run"])
    scores = read_csv("e/scores.csv")
    assert [float(x["ranking, seed 18"]) for x in scores] == [
        frozen.score(x["cell"]) for x in scores
    ]
    assert not [*Path("e").rglob("checkpoint.pt")]

    command = "benchmark --table t.csv --supernet run --max_queries 9 --seeds 3 --algos spos"
    experiment.main([*command.split(), "--pop_size", "4", "--save", "b"])
    alone = train_search.search(supernet="run", algo="spos", max_queries=9, pop_size=4, seed=3)
    (figures,) = rows("b")["cifar10_valid: spos"]
    assert figures["regret at 9"] == pytest.approx(max(valid.values()) - valid[alone["genotype"]])
    assert Path("b/regret1.pdf").exists()


def test_the_baselines_are_rows_of_an_experiment():
    write_table_of_cells("t.csv")
    settings = [f"{name}: --algo {name}" for name in ("darts", "gdas", "rsps", "spos", "fairnas")]
    common = ["--supernet_epochs", "1", "--table", "t.csv", "--seeds", "0", "--save", "e"]
    experiment.main(["custom", "--settings", *settings, *common, *words(SEARCH)])
    assert [*rows()] == ["darts", "gdas", "rsps", "spos", "fairnas"]
    assert "needs --fitness supernet" in refusal(
        experiment.main, *"benchmark --table t.csv --algos darts".split()
    )


def test_the_log_gets_each_line_of_the_history_once():
    lines = []
    train_search.search(**SEARCH, sampling="uniform", supernet_epochs=2, save="a", log=lines.append)
    train_search.search(resume="a", generations=3, log=lines.append)
    assert lines == read_history(Path("a")) and len(lines) == 5
    lines = []
    train_final.train(**TRAIN_201, arch=CELL_201, save="b", log=lines.append)
    assert [line["top1"] for line in lines] == [read_history(Path("b"))[0]["top1"]]
    with pytest.raises(ValueError, match="log must be a function"):
        train_search.search(log="log.txt")
