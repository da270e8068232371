"""Tests of experiment.py and experiments/."""

import csv
import itertools
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import experiment
import genotypes
import train_final
import train_search
import utils
import visualize
from experiments import comparison, plans, results, searches
from runtime import provenance
from support import (
    CELL_201,
    ROOT,
    SEARCH,
    TRAIN,
    TRAIN_201,
    image_folder,
    populations,
    refusal,
    snapshot,
    start,
    wait_for,
    words,
    write_table_of_cells,
)
from train_search import SearchFlags

TOY = words(SEARCH | {"generations": 1, "max_images": 20})
WITHOUT_EVOLUTION = {k: x for k, x in SEARCH.items() if k not in ("pop_size", "generations")}
TRAINING = ["--train", shlex.join(words(TRAIN_201 | {"max_images": 10}))]


def rows(folder):
    return utils.read_json(Path(folder, "results.json"))["rows"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A made-up table: a cell has 50 %, and 5 more for each 3x3 convolution."""
    path = tmp_path_factory.mktemp("table") / "table.csv"
    cells = map(genotypes.Genotype201, itertools.product(genotypes.PRIMITIVES_201, repeat=6))
    lines = [f"{cell},{50 + 5 * cell.ops.count('nor_conv_3x3')}\n" for cell in cells]
    path.write_text("arch,cifar10_test\n" + "".join(lines))
    return str(path)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize(
    ("name", "labels", "setting", "values"),
    [
        ("nb201", "EvNAS", "algo", ["evnas", "nevonas"]),
        ("evnas_ablations", "NDF", "decode", "both both none train fitness both both".split()),
        ("nevonas_ablations", "novelty only", "algo", ["nevonas"] * 3),
        ("sweep_k", "decode_k 5", "decode_k", [1, 2, 5]),
        ("sweep_population", "pop_size 30", "pop_size", [20, 30, 50]),
        ("sweep_mutation", "mutate_rate 0.15", "mutate_rate", [0.05, 0.1, 0.15]),
    ],
)
def test_the_papers_comparisons(name, labels, setting, values, table):
    toy = TOY
    if name == "sweep_population":  # which has too few images for a supernet
        toy = words({k: x for k, x in SEARCH.items() if k != "pop_size"} | {"preset": "fast"})
    experiment.main([name, *toy, "--generations", "1", "--seeds", "0", "--table", table])
    configs = sorted(Path("runs", name).glob("*/seed0/config.json"))
    assert [utils.read_json(path)[setting] for path in configs] == values
    found = rows(f"runs/{name}")
    assert labels in found
    for path, (run,) in zip(configs, found.values(), strict=True):
        cell = utils.read_json(path.with_name("result.json"))["genotype"]
        assert run["cifar10_test"] == 50 + 5 * cell.count("nor_conv_3x3")


@pytest.mark.usefixtures("_unchecked")
def test_evnas_protocol_retrains_the_best_of_four():
    experiment.main(["evnas_protocol", *TOY, *TRAINING, "--repeats", "2", "--save", "e"])
    *searches, (label, again) = rows("e").items()
    assert len(searches) == 4 and len(again) == 2
    assert label.startswith(max(searches, key=lambda row: row[1][0]["trained top1"])[0])


@pytest.mark.usefixtures("_unchecked")
def test_each_member_of_a_front_is_trained():
    experiment.main(["nevonas_front", *TOY, *TRAINING, "--pop_size", "5", "--save", "e"])
    front = utils.read_json(Path("e/1-NEvoNAS/seed18/result.json"))["front"]
    trained = sorted(Path("e").glob("*/*/member*/result.json"))
    assert [utils.read_json(p)["genotype"] for p in trained] == [m["genotype"] for m in front]


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("fitness", ["proxy", "supernet"])
def test_ranking(table, fitness):
    toy = TOY if fitness == "supernet" else words(WITHOUT_EVOLUTION)
    experiment.main(["ranking", *toy, "--fitness", fitness, "--table", table, "--sample", "20"])
    (ours,), (size,) = rows("runs/ranking").values()
    assert size["95 % from"] > 0.5  # this table's accuracy is nearly the size
    difference = (
        Path("runs/ranking/differences.csv").read_text("utf-8").splitlines()[1].split(",")[2]
    )
    assert float(difference) == pytest.approx(ours["tau"] - size["tau"])


@pytest.mark.usefixtures("_unchecked")
def test_a_killed_experiment_repeats_no_finished_run():
    arguments = ["custom", "--settings", "--no_crossover", "--decode_k 3", *words(SEARCH)]
    process = start("experiment.py", *arguments, "--seeds", 0, 1, "--save", "e")
    wait_for("e/2-decode_k-3/seed0/config.json", process)
    process.kill()
    process.communicate()
    assert not Path("e/results.json").exists()
    finished = snapshot("e/1-no_crossover/seed0")  # it holds timings, which no rerun would match
    experiment.main(["--resume", "e"])
    assert snapshot("e/1-no_crossover/seed0") == finished
    whole = train_search.search(**SEARCH, decode_k=3, save="whole")
    assert populations("e/2-decode_k-3/seed0") == populations(whole["folder"])
    scores = [run["fitness"] for run in rows("e")["--decode_k 3"]]
    entry = f"| --decode_k 3 | 2 | {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f} |"
    assert entry in Path("e/table.md").read_text("utf-8")
    assert "another experiment" in refusal(experiment.main, "sweep_k", "--save", "e")


@pytest.mark.usefixtures("_unchecked")
def test_a_demo_reduces_the_trainings_too(monkeypatch):
    asked = []
    monkeypatch.setattr(searches, "train", lambda **x: asked.append(x) or {"top1": 1, "params": 1})
    experiment.main(["sweep_k", "--preset", "demo", "--seeds", "0", *TOY, "--final_channels", "4"])
    assert [(x["epochs"], x["num_cells"], x["init_channels"]) for x in asked] == [(4, 1, 4)] * 3


@pytest.mark.usefixtures("_unchecked")
def test_a_csv_row_for_each_run():
    settings = ["--settings", "--decode none", "--pop_size 4"]
    experiment.main(["custom", *settings, *TOY, "--seeds", "3", "5", "--save", "e"])
    with Path("e/runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    assert [(run["label"], run["seed"]) for run in runs[1:3]] == [
        ("'--pop_size 4", "3"),
        ("'--decode none", "5"),
    ]
    found = utils.read_json(Path("e/1-decode-none/seed5/result.json"))
    assert (runs[2]["cell"], float(runs[2]["fitness"])) == (found["genotype"], found["fitness"])


@pytest.mark.usefixtures("_unchecked")
def test_quoted_settings():
    assert "use --seeds" in refusal(experiment.main, "custom", "--settings", "--seed 1", "--seed 2")
    assert "quote open" in refusal(experiment.main, "custom", "--settings", "--dataset Bob's")
    found = plans.quoted_flags(SearchFlags, r'''--dataset C:\new\#1 --data "D:\Bob's a"''', "")
    assert found == {"dataset": r"C:\new\#1", "data": r"D:\Bob's a"}


@pytest.mark.usefixtures("_unchecked")
def test_more_seeds_after_a_move_and_after_the_data_was_replaced(monkeypatch):
    image_folder("project/set", count=10)
    with monkeypatch.context() as patch:
        patch.chdir("project")
        experiment.main(
            ["custom", "--settings", "", *TOY, "--dataset", "set", "--seeds", "0", "--save", "e"]
        )
    shutil.move("project", "renamed")
    experiment.main(["--resume", "renamed/e", "--device", "cpu", "--seeds", "0", "1"])
    assert len(rows("renamed/e")["defaults"]) == 2
    Path("renamed/set/a/0.png").unlink()
    before = snapshot("renamed/e")
    assert "data has changed" in refusal(experiment.main, "--resume", "renamed/e", "--seeds", 0, 2)
    assert snapshot("renamed/e") == before


@pytest.mark.usefixtures("_unchecked")
def test_compare_trains_at_one_size_beside_resnet():
    training = words({k: x for k, x in TRAIN.items() if k != "init_channels"} | {"max_images": 10})
    experiment.main(
        [
            "compare",
            "--arch",
            "DARTS_V2",
            CELL_201,
            *training,
            "--params",
            "0.03",
            "--seeds",
            "0",
            "1",
        ]
    )
    found = rows("runs/compare")
    assert list(found) == ["DARTS_V2", CELL_201, "ResNet", "PlainCNN"]
    for runs in found.values():
        assert len(runs) == 2 and runs[0]["params (M)"] == pytest.approx(0.03, rel=0.15)
        assert runs[0]["latency (ms)"] > 0 and runs[0]["training (s)"] > 0
    configs = [utils.read_json(path) for path in Path("runs/compare").glob("*/seed0/config.json")]
    recipes = {(x["learning_rate"], x["auxiliary"], x["drop_path_prob"]) for x in configs}
    assert recipes == {(0.025, False, 0)} and sorted(x["skeleton"] for x in configs)[-2:] == [
        "papers",
        "plain",
    ]
    assert Path("runs/compare/table.md").read_text("utf-8").count("the noise of") == 3


@pytest.mark.usefixtures("_unchecked")
def test_all_that_are_compared_with_a_training_get_its_whole_recipe():
    recipe = {"momentum": 0.5, "lr_scheduler": "linear", "cutout_length": 3}
    recipe |= {"balance_classes": True, "learning_rate": 0.01, "in_channels": 1}
    train_final.train(**TRAIN | recipe, arch="DARTS_V2", drop_path_prob=0.1, save="first")
    data = words({name: TRAIN[name] for name in ("dataset", "max_images", "image_size", "device")})
    experiment.main(["compare", "--arch", "first", *data, "--seeds", "0"])
    configs = [utils.read_json(path) for path in Path("runs/compare").glob("*/seed0/config.json")]
    wanted = recipe | {"auxiliary": False, "drop_path_prob": 0}  # which ResNet could not have
    assert [{name: config[name] for name in wanted} for config in configs] == [wanted] * 3


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_noise_is_that_of_students_test(seeds):
    first, second = np.random.default_rng(seeds).normal(size=(2, seeds))
    interval = stats.ttest_ind(first, second).confidence_interval()
    second += first.mean() - second.mean()
    for share, verdict in (0.95, "within"), (1.05, "beyond"):
        assert verdict in comparison._lead(first + share * np.ptp(interval) / 2, second)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.pictures
def test_users_text_stays_text():
    visualize.draw_comparison({r"$\broken{$": [[1, 2]], "_b": [[2, 1]]}, "$y$", "c.svg")
    assert r"$\broken{$" in Path("c.svg").read_text() and "_b" in Path("c.svg").read_text()
    assert r"| a\|\<b\> |" in results.tabulate({"a|<b>": [{"x": 1}]})


ONE_GENERATION = words(SEARCH | {"generations": 1, "max_images": 20})


@pytest.mark.usefixtures("_unchecked")
def test_a_finished_comparison_notices_new_data():
    line = [
        "compare",
        "--arch",
        "ResNet",
        *words(TRAIN_201 | {"dataset": image_folder("set")}),
        "--seeds",
        "0",
    ]
    experiment.main(line)
    shutil.rmtree("set")
    image_folder("set", count=7)
    assert "the data has changed" in refusal(experiment.main, *line)


@pytest.mark.usefixtures("_unchecked")
def test_an_experiments_seeds_add_up_and_its_table_explains_itself(monkeypatch, capsys):
    def train(**settings):
        asked.append(settings)
        tables.append(Path("e/table.md").exists())
        return {"top1": 1, "params": 1}

    asked, tables = [], []
    monkeypatch.setattr(searches, "train", train)
    experiment.main(
        ["evnas_ablations", *ONE_GENERATION, "--preset", "demo", "--seeds", "0", "--save", "e"]
    )
    assert len(capsys.readouterr().out.splitlines()) < 60 and tables == [False] + [True] * 6
    assert asked[0]["image_size"] == 8 and "layers" not in asked[0]
    table = Path("e/table.md").read_text("utf-8")
    assert all(f"- {x}: " in table for x in ("fitness", "trained top1", "search (min)", "NDF"))
    assert "generation 1/1" in Path("e/1-EvNAS/seed0/log.txt").read_text("utf-8")
    experiment.main(
        ["custom", "--settings", "", *ONE_GENERATION, "--seeds", "0", "1", "--save", "f"]
    )
    experiment.main(["--resume", "f", "--seeds", "2"])
    assert len(utils.read_json(Path("f/results.json"))["rows"]["defaults"]) == 3


FAST = [*TOY, "--preset", "fast", "--seeds", "0"]


@pytest.mark.usefixtures("_unchecked")
def test_a_curve_ends_on_the_cell_that_the_search_returns():
    write_table_of_cells("t.csv")
    settings = "--algo random", "--algo nevonas --objectives novelty", "--fitness cifar10_valid"
    more = "--generations 4 --pop_size 4 --seeds 0 1 --table t.csv --save e".split()
    experiment.main(["custom", "--settings", *settings, *FAST, *more])
    for label, curves in utils.read_json(Path("e/results.json"))["best_by_generation"].items():
        assert [x[-1] for x in curves] == [run["cifar10_test"] for run in rows("e")[label]]
        assert len(curves[0]) == 4


@pytest.mark.usefixtures("_unchecked")
def test_a_lone_flag_stays_a_row():
    texts = ["--mutate_rate 0", "--no_crossover", "--no_cutout"]
    experiment.main(
        ["custom", "--settings", *texts, *TOY, "--seeds", "0", "--nesterov", "--save", "e"]
    )
    configs = map(utils.read_json, sorted(Path("e").glob("*/seed0/config.json")))
    found = [(x["mutate_rate"], x["no_crossover"], x["cutout"]) for x in configs]
    assert found == [(0, False, True), (0.1, True, True), (0.1, False, False)]


@pytest.mark.usefixtures("_unchecked")
def test_results_of_other_code_are_refused_or_marked(monkeypatch):
    Path("code").mkdir()
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "code")
    monkeypatch.setattr(
        provenance, "digest_of_files", partial(provenance.digest_of_files, Path("code"))
    )
    command, edited = ["custom", "--settings", "", *FAST, "--save", "e"], Path("code/evolution.py")
    experiment.main(command)
    edited.write_text(edited.read_text().replace("Redraw each", "Draw anew each") + "# more\n")
    experiment.main(command)
    assert "today's code" not in Path("e/table.md").read_text("utf-8")
    edited.write_text(edited.read_text().replace("< rate, rng", "> rate, rng"))
    assert "the code has changed" in refusal(experiment.main, *command)
    for _ in range(2):
        experiment.main(["--resume", "e", "--seeds", "1"])
        assert "today's code: 1-defaults/seed0.\n" in Path("e/table.md").read_text("utf-8")


@pytest.mark.usefixtures("_unchecked")
def test_results_are_not_shown_for_data_that_cannot_be_read():
    command = ["custom", "--settings", "", *FAST, "--dataset", image_folder("set"), "--save", "e"]
    experiment.main(command)
    Path("set/a/3.png").write_bytes(b"")
    assert "data has changed" in refusal(experiment.main, *command)
    shutil.rmtree("set")
    assert "does not exist" in refusal(experiment.main, *command)


@pytest.mark.usefixtures("_unchecked")
def test_ranking_compares_ways_to_train(table):
    settings = ["--settings", "--decode none", "--decode both"]
    experiment.main(["ranking", *settings, *TOY, "--table", table, "--sample", "8", "--save", "e"])
    assert {"--decode none", "--decode both"} < rows("e").keys()
    assert len(list(Path("e").glob("*/seed18/checkpoint.pt"))) == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--seeds 1", "name one of nb201"),
        ("custom", "custom needs --settings"),
        ("nb201 --settings --race", "nb201 does not take --settings, which is for custom"),
        ("compare", "compare needs --arch"),
        ("nb201 --arch ResNet", "--arch, which is for compare"),
        ("nb201 --params 1", "--params, which is for compare"),
        ("compare --arch ResNet --params 0", "--params must be above 0"),
        ("compare --arch ResNet --params nan", "--params must be above 0"),
        ("sweep_k --sample 9", "--sample, which is for ranking"),
        ("sweep_k --preset fast", "--decode_k would have no effect"),
        ("evnas_ablations --knn 3", "--knn would have no effect"),
        ("--resume nowhere", "holds no experiment"),
        ("nb201 --seed=1", "use --seeds"),
        ("nb201 --seeds 0 -1", "--seeds must be at least 0, not -1"),
        ("evnas_protocol --repeats 0", "--repeats must be at least 1, not 0"),
        ("ranking --sample 1", "--sample must be at least 2, not 1"),
    ],
)
def test_a_bad_command_is_refused_by_its_own_fault(command, cause):
    assert cause in refusal(experiment.main, *command.split())
    assert not Path("runs").exists()


@pytest.mark.usefixtures("_unchecked")
def test_a_common_flag_goes_to_the_rows_that_can_use_it():
    experiment.main(
        ["custom", "--settings", "", "--algo nevonas", *FAST, "--knn", "2", "--save", "e"]
    )
    configs = map(utils.read_json, sorted(Path("e").glob("*/seed0/config.json")))
    assert [config["knn"] for config in configs] == [5, 2]


@pytest.mark.usefixtures("_unchecked")
def test_the_stored_plan_resumes_from_any_directory_and_cannot_be_changed(table, monkeypatch):
    shutil.copy(table, "t.csv")
    relative = ["--dataset", image_folder("set"), "--table", "t.csv", "--save", "e"]
    experiment.main(["custom", "--settings", "", *FAST, *relative])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    experiment.main(["--resume", "../e", "--backend", "plain", "--seeds", "1"])
    assert all("cifar10_test" in run for run in rows("../e")["defaults"])
    assert utils.read_json(Path("../e/1-defaults/seed1/config.json"))["backend"] == "plain"
    assert "cannot take --pop_size" in refusal(experiment.main, "--resume", "../e", "--pop_size", 9)
    assert not list(Path().iterdir())
