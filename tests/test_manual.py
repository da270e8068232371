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
from support import ROOT, SEARCH, TRAIN, image_folder, words, write_table_of_cells
from utils import read_json

pytestmark = pytest.mark.usefixtures("_unchecked")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
    names = run_examples(ROOT / "tests/data/examples_of_0_1.md")
    assert capsys.readouterr().out.partition("reduce")[0].count("dil_conv_3x3") >= 7
    assert "conv_5x5" in read_json(Path(names["found"]["folder"], "config.json"))["primitives"]


def test_examples():
    """Those for another repository run in test_packaging.py."""
    names = run_examples(ROOT / "docs/library.md")
    assert "conv_5x5" in names["found"]["genotype"].replace("_conv_5x5", "")
    assert set(names["classifier"].predict(names["images"])) <= {"0", "1", "2"}
    assert names["dilated"]["fitness"] >= 7 and len(names["front"]) > 1


def test_the_researchers_page(monkeypatch, capsys):
    write_table_of_cells("nas_bench_201.csv")
    monkeypatch.setattr(model_search.MixedOp, "forward", model_search.MixedOp.forward)
    monkeypatch.setattr(train_search, "Supernet", train_search.Supernet)
    monkeypatch.setattr(evolution, "ALGORITHMS", evolution.ALGORITHMS.copy())
    names = run_examples(ROOT / "docs/research.md")
    assert names["power"] == 2 and "as it is written: MixedOp" in capsys.readouterr().out
    assert "cifar10_valid: cooling | 3 |" in Path("runs/benchmark/table.md").read_text("utf-8")


def at_toy_size(script, arguments):
    """Later flags win. What the manual says stays, unless it needs a GPU, a download or time."""
    if "--gpu" in arguments:
        del arguments[(n := arguments.index("--gpu")) : n + 2]
    training = TRAIN | {"max_images": 10}
    search = SEARCH | {"generations": 1, "pop_size": 2, "max_images": 20, "layers": 3}
    del search["space"]
    if "my_images" in arguments:
        del training["dataset"], search["dataset"]
    if "own" in arguments or "--finalists" in arguments:
        search |= {"finalists": 2, "finalist_steps": 1, "max_params": 0.02}
    if arguments[0] == "compare":
        return [*arguments, *words(training), "--seeds", "0"]
    if script == "experiment":  # the DARTS space is slow even at toy size, and is tested elsewhere
        more = ["--seeds", "0", "--repeats", "1", "--sample", "5", "--space", "nb201"]
        more += ["--preset", "demo"] * ("nb201" in arguments[:1])
        return [*arguments, *words(search), *more, "--train", shlex.join(words(training))]
    if script == "train_imagenet":
        training |= {"workers": 0, "image_size": 16}
    return arguments + words(
        {"train_search": search}.get(script, training) if "train" in script else {}
    )


@pytest.mark.pictures
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands(page, monkeypatch):
    monkeypatch.setattr("visualize.draw_search", lambda history, path: None)  # slow, and many
    monkeypatch.setattr("visualize.draw_training", lambda history, path: None)
    if page.name == "papers.md":  # its experiments check their flags here, and run elsewhere
        monkeypatch.setattr("experiments.series.Experiment.run", lambda experiment, argv: None)
    image_folder("my_images", ["cat", "dog"], count=10)
    write_table_of_cells("nas_bench_201.csv")
    commands = [
        command
        for line in "".join(blocks(page, "sh")).splitlines()
        if (command := shlex.split(line, comments=True)) and command[0] in ("python", "torchrun")
    ]
    assert commands
    for command in commands:
        script, *arguments = itertools.dropwhile(lambda word: not word.endswith(".py"), command)
        script = script.removesuffix(".py")
        importlib.import_module(script).main(at_toy_size(script, arguments))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_lead_somewhere(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\(([^#)]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"`((?:backends|loading|runtime|networks|tests)/[\w.]*)`", text):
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
def test_help_opens_with_one_line_and_examples_and_has_groups_and_defaults(script, capsys):
    with pytest.raises(SystemExit) as exit:
        importlib.import_module(script).main(["--help"])
    usage, text = capsys.readouterr().out.split("\n\n", 1)
    assert exit.value.code == 0 and "\n" not in usage and "(default:" in text
    assert f"python {script}.py" in text.partition("options:")[0]
    assert "\n  --" not in text.partition("options:")[2].partition("\n\n")[0]  # all are in groups
    assert script == "experiment" or re.findall(r"\n  (--\w+)", text)[-1] in (
        "--backend",
        "--workers",
        "--no_draft",
    )
