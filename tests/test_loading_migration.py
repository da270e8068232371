"""Tests of loading/migration.py, on run folders that the releases wrote elsewhere."""

import functools
import io
import json
import lzma
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import checkpoints
import evaluate
import experiment
import train_final
import train_imagenet
import train_search
import utils
from runtime.run_files import FORMAT, read_history
from support import ROOT, nearly, populations, refusal, snapshot, stored_splits, weights

pytestmark = pytest.mark.usefixtures("_unchecked")
SEARCHES = {"evnas": "images", "nevonas": "arrays.npz", "fast": "images"}
STATES = ["stopped", "finished"]
TRAININGS = {"final": "images", "arrays": "arrays.npz", "imagenet": "images"}
SINCE_0_3 = {"groups": "patients", "copies": "patients", "tuned": "renamed", "shapes": "shapes"}
SINCE_0_3 |= {"listed": "listed", "listed_as_0_2": "listed", "split_as_0_1": "images"}
SINCE_0_3 |= {"messy": "messy", "targets": "targets"}
SINCE_0_4 = {"groups": "patients", "tuned": "renamed", "of_front": "images"}


@functools.cache
def decompressed(commit):
    return lzma.decompress((ROOT / f"tests/data/runs_{commit}.tar.xz").read_bytes())


@pytest.fixture(params=["d37fe01", "98ccb68", "c8083a0", "d54b25d"])
def release(request):
    """Unpacks a release's data sets and runs. A test of one run gets only that and `final`."""
    name = request.node.callspec.params.get("name")

    def is_needed(member):
        folder, _, rest = member.name.removeprefix("./").partition("/")
        return not name or folder not in STATES or rest.partition("/")[0] in (name, "final")

    with tarfile.open(fileobj=io.BytesIO(decompressed(request.param))) as archive:
        archive.extractall(members=filter(is_needed, archive), filter="data")
    return request.param


def only(*commits):
    return pytest.mark.parametrize("release", commits, indirect=True)


def trainings(state, name="own"):
    return torch.load(f"{state}/{name}/checkpoint.pt")["trainings"]


@only("98ccb68", "c8083a0", "d54b25d")
@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_a_search_among_or_after_its_finalists(state, release):
    wanted = utils.read_json(Path("finished/own/result.json"))
    before = trainings(state)
    found = train_search.search("images", resume=f"{state}/own")
    if state == "finished":
        assert found == wanted | {"folder": "finished/own"}
    assert len(found["finalists"]) == 4 and before.items() <= trainings(state).items()
    ours, theirs = trainings(state), trainings("finished")
    shared = sorted(ours.keys() & theirs.keys())
    assert len(shared) >= 4 and [ours[key] for key in shared] == nearly(
        [theirs[key] for key in shared]
    )


def history(folder):
    return read_history(Path(folder))


@pytest.mark.parametrize("name", SEARCHES)
def test_searches(name, release):
    result, first = (
        utils.read_json(Path("finished", name, "result.json")),
        history(f"stopped/{name}"),
    )
    again = train_search.search(SEARCHES[name], resume=f"finished/{name}")
    assert again == result | {"folder": f"finished/{name}"}
    train_search.search(SEARCHES[name], resume=f"stopped/{name}")
    assert history(f"stopped/{name}")[:1] == first and len(history(f"stopped/{name}")) == 2
    if (name, release) != ("nevonas", "d37fe01"):  # whose survivors' novelty is not what it was
        ours, theirs = (populations(f"{state}/{name}")[1] for state in ("stopped", "finished"))
        assert [m["genotype"] for m in ours] == [m["genotype"] for m in theirs]
    if name != "fast":
        ours, theirs = weights(f"stopped/{name}"), weights(f"finished/{name}")
        for key in (key for key in theirs if key.endswith(("weight", "bias"))):
            torch.testing.assert_close(ours[key], theirs[key], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", TRAININGS)
def test_trainings(name, release):
    assert_opens_resumes_and_tests_as_before(name, TRAININGS[name])


@only("c8083a0")
@pytest.mark.parametrize("name", SINCE_0_3)
def test_trainings_with_groups_copies_tables_and_inherited_rules(name, release):
    assert_opens_resumes_and_tests_as_before(name, SINCE_0_3[name])


@only("d54b25d")
@pytest.mark.parametrize("name", SINCE_0_4)
def test_trainings_with_groups_and_from_other_runs(name, release):
    assert_opens_resumes_and_tests_as_before(name, SINCE_0_4[name])


@only("d54b25d")
@pytest.mark.parametrize("name", ["own", "queries"])
def test_a_stopped_search_ends_with_the_result_of_the_unbroken_one(name, release):
    wanted = utils.read_json(Path("finished", name, "result.json"))
    table = {"table": "table.csv"} if name == "queries" else {}
    assert (
        train_search.search("images", resume=f"finished/{name}", **table).items() > wanted.items()
    )
    result = train_search.search("images", resume=f"stopped/{name}", **table)
    for key in wanted.keys() - {"format", "verdict"}:
        assert result[key] == nearly(wanted[key]), key
    assert populations(f"stopped/{name}") == nearly(populations(f"finished/{name}"))


@only("d54b25d")
@pytest.mark.parametrize("name", ["networks", "front"])
@pytest.mark.parametrize(
    "bred_by", [{}, {"algo": "nevonas", "objectives": ["accuracy", "novelty"]}]
)
def test_a_search_that_bred_whole_networks_keeps_them_and_goes_on(name, bred_by, release):
    def networks(folder):
        return set(torch.load(f"{folder}/checkpoint.pt")["networks"])

    for folder in (f"{state}/{name}" for state in STATES):
        config, state = (
            utils.read_json(Path(folder, "config.json")),
            torch.load(f"{folder}/checkpoint.pt"),
        )
        Path(folder, "config.json").write_text(json.dumps(config | bred_by))
        torch.save(state | {"identity": state["identity"] | bred_by}, f"{folder}/checkpoint.pt")
    wanted = utils.read_json(Path("finished", name, "result.json"))
    assert train_search.search("images", resume=f"finished/{name}").items() > wanted.items()
    before, lines = networks(f"stopped/{name}"), history(f"stopped/{name}")
    result = train_search.search("images", resume=f"stopped/{name}")
    assert before < networks(f"stopped/{name}") and len(result["finalists"]) == 6
    assert history(f"stopped/{name}")[: len(lines)] == lines and result["params"] <= 10_000
    assert train_search.search("images", resume=f"stopped/{name}") == result
    assert (
        len(train_search.search("images", resume=f"finished/{name}", finalists=7)["finalists"]) == 7
    )


@only("d54b25d")
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(("name", "figure"), [("custom", "fitness"), ("compare", "test top1")])
def test_experiments_of_finalists_and_of_trainings(name, figure, state, release):
    wanted = utils.read_json(Path("finished", name, "results.json"))["rows"]
    for _ in range(2):  # the second time, from the plan in today's format
        experiment.main(["--resume", f"{state}/{name}"])
        rows = utils.read_json(Path(state, name, "results.json"))["rows"]
        assert {x: rows[x][0][figure] for x in rows} == nearly(
            {x: wanted[x][0][figure] for x in wanted}
        )


def assert_opens_resumes_and_tests_as_before(name, dataset):
    script, before = train_imagenet if name == "imagenet" else train_final, snapshot("finished")
    top1 = utils.read_json(Path("finished", name, "result.json"))["top1"]
    assert evaluate.evaluate(weights=f"finished/{name}", dataset=dataset, workers=0)["top1"] == top1
    assert snapshot("finished") == before  # only a resumed run is written again
    assert script.train(resume=f"finished/{name}", dataset=dataset)["top1"] == top1
    assert utils.read_json(Path("finished", name, "config.json"))["format"] == FORMAT
    again = evaluate.evaluate(weights=f"finished/{name}", dataset=dataset, workers=0)
    assert again["top1"] == top1
    assert sum(map(sum, again["confusion"])) == len(stored_splits(f"finished/{name}")["test"])
    script.train(resume=f"stopped/{name}", dataset=dataset)
    ours, theirs = history(f"stopped/{name}"), history(f"finished/{name}")
    close = 0.15 if name == "imagenet" else 0.01  # BN on its 1x1 maps magnifies rounding
    assert [line["loss"] for line in ours] == pytest.approx([x["loss"] for x in theirs], rel=close)
    files = sorted(Path("images").glob("*/*.png"))
    ours, theirs = (checkpoints.load(f"{x}/{name}").probabilities(files) for x in STATES)
    assert theirs.std(0).min() > 0  # the images matter
    torch.testing.assert_close(ours, theirs, atol=close, rtol=0)


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_an_experiment(state, release):
    wanted, first = Path("finished/experiment/results.json"), f"{state}/experiment/1-decode_k-1"
    wanted, before = utils.read_json(wanted)["rows"], snapshot(first)
    experiment.main(["--resume", f"{state}/experiment"])
    assert snapshot(first) == before
    rows = utils.read_json(Path(state, "experiment/results.json"))["rows"]
    assert rows.keys() == wanted.keys()
    for label, (run,) in rows.items():
        assert run["fitness"] == pytest.approx(wanted[label][0]["fitness"], rel=1e-3)
        assert run["params (M)"] == wanted[label][0]["params (M)"]


@only("d37fe01")
def test_a_released_network_is_not_tested_on_a_redrawn_split(release):
    state = torch.load("finished/final/checkpoint.pt")
    state["data"]["dataset"] = str(Path("images").resolve())  # as if it had been trained here
    torch.save(state, "finished/final/checkpoint.pt")
    assert sum(map(sum, evaluate.evaluate(weights="finished/final")["confusion"])) == 8
    shutil.copy("images/a/0.png", "images/a/new.png")
    assert "the data has changed" in refusal(evaluate.main, "--weights", "finished/final")


@only("c8083a0")
@pytest.mark.parametrize("state", STATES)
def test_a_choice_among_whole_networks(state, release):
    wanted, before = utils.read_json(Path("finished/whole/result.json")), trainings(state, "whole")
    cells = history(f"{state}/whole")
    found = train_search.search("patients", resume=f"{state}/whole")
    assert before.items() <= trainings(state, "whole").items()
    assert history(f"{state}/whole")[:2] == cells
    assert len(found["finalists"]) > 1 and found["params"] <= 2000
    assert train_search.search("patients", resume=f"{state}/whole") == found
    if state == "finished":
        assert found == wanted | {"folder": "finished/whole"}
    trained = train_final.train(arch=f"{state}/whole", dataset="patients", epochs=1)
    assert trained["madds"] == found["madds"]


def test_what_starts_from_an_old_run_keeps_its_split(release):
    toy = {"dataset": "images", "epochs": 1, "batch_size": 8, "device": "cpu"}
    train_final.train(**toy, weights="finished/final", save="tuned")
    train_final.train(**toy, arch="finished/evnas", init_channels=2, num_cells=1, save="trained")
    train_final.train(resume="finished/final", dataset="images")  # which writes its splits.csv
    train_search.search("images", resume="finished/evnas")
    for new, old in ("tuned", "finished/final"), ("trained", "finished/evnas"):
        assert sorted(stored_splits(new)["test"]) == sorted(stored_splits(old)["test"])
