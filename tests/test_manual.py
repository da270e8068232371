"""The manual's examples as they stand, and its commands at toy size."""

import importlib
import itertools
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import evolution
import genotypes
import model_search
import operations
import train_search
from support import (
    ROOT,
    SEARCH,
    TRAIN,
    TRAIN_201,
    cell_of,
    image_folder,
    usable,
    words,
    write_table_of_cells,
)
from utils import read_json

pytestmark = pytest.mark.usefixtures("_unchecked")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EARLIER_EXAMPLES = ROOT / "tests/data/examples_of_earlier_manuals.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def run_examples(page):
    names, primitives, ops = (
        {"__name__": "__main__"},
        genotypes.PRIMITIVES.copy(),
        operations.OPS.copy(),
    )
    try:
        for block in blocks(page, "python"):
            exec(block, names)
    finally:
        genotypes.PRIMITIVES[:] = primitives
        for name in operations.OPS.keys() - ops.keys():
            del operations.OPS[name]
    return names


def test_the_examples_that_only_an_earlier_manual_has(capsys):
    names = run_examples(EARLIER_EXAMPLES)
    assert capsys.readouterr().out.partition("reduce")[0].count("dil_conv_3x3") >= 7
    assert "conv_5x5" in read_json(Path(names["found"]["folder"], "config.json"))["primitives"]


def test_examples():
    """Those for another repository run in test_packaging.py."""
    names = run_examples(ROOT / "docs/library.md")
    assert "conv_5x5" in names["found"]["genotype"].replace("_conv_5x5", "")
    assert set(names["classifier"].predict(names["images"])) <= {"0", "1", "2"}
    assert names["dilated"]["fitness"] >= 7 and len(names["front"]) > 1
    assert names["best"].ravel() == pytest.approx([0.5, 0.3], abs=0.03)
    (events,) = Path("runs/board").iterdir()
    assert events.read_bytes().count(b"loss") == 2


def test_the_researchers_page(monkeypatch, capsys):
    write_table_of_cells("nas_bench_201.csv")
    monkeypatch.setattr(model_search.MixedOp, "forward", model_search.MixedOp.forward)
    monkeypatch.setattr(train_search, "Supernet", train_search.Supernet)
    monkeypatch.setattr(evolution, "ALGORITHMS", evolution.ALGORITHMS.copy())
    names = run_examples(ROOT / "docs/research.md")
    assert names["power"] == 2 and "any fast version: MixedOp" in capsys.readouterr().out
    assert names["supernet"].score(names["found"]["genotype"]) == names["found"]["fitness"]
    assert (
        read_json(Path(names["sampled"]["folder"], "config.json"))["sampling"] == "without_skips()"
    )
    assert "| ranking | 1 |" in Path("runs/ranking/table.md").read_text("utf-8")
    assert "| my sampler | 1 |" in Path("runs/mine/table.md").read_text("utf-8")
    assert "cifar10_valid: cooling | 3 |" in Path("runs/benchmark/table.md").read_text("utf-8")


def at_toy_size(script, arguments):
    """Later flags win. What the manual says stays, unless it needs a GPU, a download or time."""
    if "--gpu" in arguments:
        del arguments[(n := arguments.index("--gpu")) : n + 2]
    training = (TRAIN if trains_darts(script, arguments) else TRAIN_201) | {"max_images": 10}
    if "my_images" in arguments:
        del training["dataset"]
    if "--params" in arguments:
        del training["init_channels"]
    if script == "train_search":
        return arguments + words(toy_search(arguments))
    if script == "train_imagenet":
        return arguments + words(training | {"workers": 0, "image_size": 16})
    if script == "train_final":
        return arguments + words(training)
    if script != "experiment" or arguments[0] == "--resume":
        return arguments
    name, more = arguments[0], ["--seeds", "0"]
    if name == "compare":
        return [*arguments, *more, *words(training)]
    if name == "benchmark":
        return [*arguments, *more, "--max_queries", "8"]
    more += ["--sample", "5"] if name == "ranking" else ["--train", shlex.join(words(training))]
    more += ["--repeats", "1"] if name == "evnas_protocol" else []
    # The DARTS space is slow even at toy size, and is tested elsewhere.
    preset = ["--preset", "fast"] if "fast" in arguments else []
    more += ["--space", "nb201"]
    toy = toy_search(["--space", "nb201", *preset])
    if name == "sweep_population":  # whose rows need an image for each individual, and more
        toy = {k: x for k, x in toy.items() if k != "pop_size"} | {"max_images": 200}
    if "SPOS: --algo spos" in arguments:
        toy["supernet_epochs"] = 1
    if name == "ranking" and preset:
        toy = {k: x for k, x in toy.items() if k not in ("pop_size", "generations")}
    return [*arguments, *more, *words(toy)]


def trains_darts(script, arguments):
    """A comparison's baselines, and every other experiment here, have NAS-Bench-201's cells."""
    if script in ("experiment", "train_search", "evaluate", "visualize", "nasbench"):
        return False
    for flag in "--arch", "--weights", "--resume":
        if flag in arguments:
            return not str(cell_of(arguments[arguments.index(flag) + 1])).startswith("|")
    return True


def toy_search(arguments):
    """The flags that make this search small, without those that it would refuse."""
    given = train_search.SearchFlags.parse(None, arguments)
    toy = SEARCH | {"generations": 1, "pop_size": 2, "max_images": 20, "layers": 3}
    toy["supernet_epochs"] = 1
    del toy["space"]
    if given.get("dataset") == "my_images":
        del toy["dataset"]
    if given.get("preset") == "own" or "finalists" in given:
        toy |= {"finalists": 2, "finalist_steps": 1, "max_params": 0.02}
    if "finalists" in given:
        toy |= {"final_channels": 2, "final_layers": 3, "final_num_cells": 1}
    if "max_queries" in given:
        toy |= {"max_queries": 4, "generations": 9}
    return {name: x for name, x in usable(given | toy).items() if name in toy}


def commands(text):
    """Each command as its script and its arguments."""
    for line in text.splitlines():
        if (command := shlex.split(line, comments=True)) and command[0] in ("python", "torchrun"):
            script, *arguments = itertools.dropwhile(lambda word: not word.endswith(".py"), command)
            yield script.removesuffix(".py"), arguments


def run_commands(text, monkeypatch, capsys):
    """Run each at toy size, and check that it leaves or prints what its script is for."""
    monkeypatch.setattr("visualize.draw_search", lambda history, path: None)  # slow, and many
    monkeypatch.setattr("visualize.draw_training", lambda history, path: None)
    image_folder("my_images", ["cat", "dog"], count=10)
    write_table_of_cells("nas_bench_201.csv")
    assert [*commands(text)]
    for script, arguments in commands(text):
        before = {path: path.stat().st_mtime_ns for path in Path().rglob("*.*")}
        importlib.import_module(script).main(at_toy_size(script, arguments))
        written = {x for x in Path().rglob("*.*") if x.stat().st_mtime_ns != before.get(x)}
        printed = capsys.readouterr().out
        if "--dry_run" in arguments:
            assert {path.name for path in written} == {"files.csv"}, arguments
        elif script.startswith("train"):
            (result,) = (path for path in written if path.name == "result.json")
            assert genotypes.parse(read_json(result)["genotype"]), arguments
        elif script == "experiment":
            assert "experiment.json" in {path.name for path in written}, arguments
        elif script == "visualize":
            assert {path.suffix for path in written} & {".png", ".svg", ".pdf"}, arguments
        else:
            assert ("parameters" if script == "evaluate" else ", rank ") in printed, arguments


@pytest.mark.pictures
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands(page, monkeypatch, capsys):
    if (
        page.name == "papers.md"
    ):  # its experiments are planned here, and test_experiment.py runs them
        monkeypatch.setattr("experiments.searches.Searches.measure", lambda experiment: None)
    run_commands("".join(blocks(page, "sh")), monkeypatch, capsys)


@pytest.mark.pictures
def test_the_commands_that_only_earlier_manuals_have(monkeypatch, capsys):
    run_commands("".join(blocks(EARLIER_EXAMPLES, "sh")), monkeypatch, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_lead_somewhere(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\(([^#)]+)", text):
        assert (page.parent / link).exists(), link
    for link, anchor in re.findall(r"\]\(([^#)]*)#([^)]+)", text):
        headings = re.findall(
            r"(?m)^#+ (.*)", (page.parent / link if link else page).read_text("utf-8")
        )
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
            anchor
        )
    for path in re.findall(
        r"`((?:backends|loading|runtime|whole_networks|weight_sharing|search_extras|experiments|evaluating|export|tests)/[\w.]*)`",
        text,
    ):
        assert (ROOT / path).exists(), path
    for module, names in re.findall(r"`([a-z_]+)((?:\.\w+)+)`", text):
        if names == ".py":
            assert [*ROOT.glob(f"{module}.py"), *ROOT.glob(f"[a-z]*/{module}.py")], module
        elif module == "runtime":
            assert pkgutil.resolve_name(module + names)
        elif (ROOT / f"{module}.py").exists() and names not in (".c", ".json"):
            found = importlib.import_module(module)
            for name in names.split(".")[1:]:
                found = getattr(found, name)


@pytest.mark.parametrize(
    "script", ["train_search", "train_final", "train_imagenet", "evaluate", "experiment"]
)
def test_help_opens_with_one_line_and_examples_and_explains_every_flag(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit) as exit:
        importlib.import_module(script).main(["--help"])
    usage, text = capsys.readouterr().out.split("\n\n", 1)
    assert exit.value.code == 0 and "\n" not in usage and "(default:" in text
    assert f"python {script}.py" in text.partition("options:")[0]
    assert "\n  --" not in text.partition("options:")[2].partition("\n\n")[0]  # all are in groups
    helps = dict(re.findall(r"\n  (--\w+)\S*(?: \S+)*\s{2,}(\S.*)", text))
    assert len(helps) == text.count("\n  --") > 10
    assert not [name for name, help in helps.items() if help.startswith(("(", "--"))]
    mentioned = {name for help in helps.values() for name in re.findall(r"--\w+", help)}
    assert mentioned <= {*re.findall(r"(?:\n  |, )(--\w+)", text)}
