"""Away from the checkout: installed, and as copied files."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evaluate
from support import (
    CELL_201,
    CORE,
    ENVIRONMENT,
    ROOT,
    SEARCH,
    TRAIN,
    populations,
    snapshot,
    wait_for,
    weights,
    words,
)
from train_final import train
from train_search import search

pytestmark = [pytest.mark.usefixtures("_unchecked"), pytest.mark.slow]


def run(*command, path="", directory=None):
    environment = ENVIRONMENT | {"PYTHONPATH": str(path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(*what):
    """Into a folder of its own, with this environment's torch and with no network."""
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", "site", *what)
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"evnas", "bin"}
    return Path("site").resolve()


@pytest.fixture
def repository():
    for name in "tools", *(path.parent.name for path in ROOT.glob("*/__init__.py")):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for pattern in "*.py", "*.toml", "README.md", "LICENSE":
        for path in ROOT.glob(pattern):
            shutil.copy(path, "source")
    return Path("source").resolve()


PLAIN = TRAIN | {"backend": "plain"}  # evaluate compiles the installed kernels
RELEASED_RUNS = """
from evnas import backends, train_final, train_search, visualize
backends.check.fault, visualize.available = lambda *_: None, bool
backends.kernels._library = lambda *_: None
train_search.search("98ccb68/images", resume="98ccb68/stopped/own")
for at in "d37fe01", "98ccb68", "d54b25d":
    train_search.search(f"{at}/images", resume=f"{at}/stopped/evnas")
    train_final.train(dataset=f"{at}/images", resume=f"{at}/stopped/final")
"""


def test_a_wheel_and_checkpoints_both_ways(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", repository)
    site = install(*Path().glob("evnas-*.whl"))
    commands = {path.name.removeprefix("evnas-") for path in (site / "bin").iterdir()}
    assert commands == {"search", "train", "train-imagenet", "evaluate", "experiment"}
    assert (site / "evnas/backends/kernels.c").exists()
    for commit in "d37fe01", "98ccb68", "d54b25d":
        shutil.unpack_archive(ROOT / f"tests/data/runs_{commit}.tar.xz", commit)
    output = run(sys.executable, "-c", RELEASED_RUNS, path=site)
    assert output.count("resuming") == 7 and "any fast version" not in output
    run(site / "bin/evnas-train", *words(PLAIN), "--save", "installed", path=site)
    ours = train(**PLAIN, save="checkout")
    assert evaluate.evaluate(weights="installed")["top1"] == ours["top1"]
    output = run(site / "bin/evnas-evaluate", "--weights", "checkout", path=site)
    assert f"top-1: {ours['top1']:.2f} %" in output


def test_the_build_fails_on_an_import_that_it_cannot_rewrite(repository):
    with (repository / "backends/plan.py").open("a") as file:
        file.write("import model as networks\n")
    with pytest.raises(AssertionError, match="cannot rewrite `import model as networks`"):
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", directory=repository)


def test_a_git_url(repository):
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *command)
    site, settings = (
        install(f"git+{repository.as_uri()}"),
        SEARCH | {"preset": "demo", "backend": "plain"},
    )
    output = run(site / "bin/evnas-search", *words(settings), "--save", "installed", path=site)
    assert "evnas-train --arch installed" in output
    assert populations("installed") == populations(search(**settings)["folder"])


def test_an_editable_install_follows_the_checkout(repository):
    site = install("--editable", repository)
    with (repository / "genotypes.py").open("a") as file:
        file.write("EDITED = 1\n")
    code = "from evnas import backends; from evnas.runtime import spaces; import sys; "
    code += "print(spaces.genotypes.EDITED, 'model' in sys.modules)"
    assert run(sys.executable, "-c", code, path=site) == "1 False\n"


ALONE = """
import train_final, train_search
toy = "--dataset shapes --max_images 40 --init_channels 2 --layers 3 --batch_size 10 --device cpu"
search = "--pop_size 2 --generations 1 --nodes 2"
RUNS = {
    "evnas": (train_search, f"--algo evnas --seed 2 {search} {toy}"),
    "nevonas": (train_search, f"--algo nevonas {search} {toy}"),
    "final": (train_final, f"--arch EvNAS_A --epochs 1 {toy}"),
}
for name, (script, flags) in RUNS.items():
    script.main([*flags.split(), "--save", f"{FOLDER}/{name}", *MORE])
"""
NEEDS = """
for script, flags in [
    (train_search, "--preset fast"),
    (train_search, "--max_params 1"),
    (train_search, "--dataset mnist"),
    (train_final, "--dataset runtime"),
    (train_final, "--arch cell.txt"),
    (train_final, "--dataset shapes --max_images 20 --layers 3 --orthogonal"),
    (train_final, "--weights alone/final"),
]:
    try:
        script.main(flags.split())
    except SystemExit as exit:
        print(exit.code)
"""


@pytest.fixture
def _core():
    Path("core/runtime").mkdir(parents=True)
    for name in CORE:
        shutil.copy(ROOT / name, Path("core", name))


IMPORTED = """
import sys
print("imported:", *(vars(module).get("__file__") for module in list(sys.modules.values())))
"""


def test_the_papers_commands_import_the_whole_core_and_no_extension():
    program = f"FOLDER, MORE = 'runs', ['--backend', 'plain']{ALONE}{IMPORTED}"
    paths = map(
        Path, run(sys.executable, "-c", program, path=ROOT).partition("imported:")[2].split()
    )
    ours = {path.relative_to(ROOT).as_posix() for path in paths if path.is_relative_to(ROOT)}
    assert {name for name in ours if not name.startswith(".")} - {"visualize.py"} == {*CORE}


@pytest.mark.usefixtures("_core")
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ("train_search", {"algo": "nevonas", "space": "nb201", "pop_size": 3, "generations": 20}),
        ("train_final", {"arch": CELL_201, "epochs": 40}),
    ],
)
def test_the_core_alone_resumes_a_killed_run(script, settings):
    settings = settings | {"dataset": "shapes", "max_images": 20, "device": "cpu"}
    settings |= {"init_channels": 2, "num_cells": 1}
    command = [sys.executable, f"{script}.py", *words(settings), "--save", "cut"]
    environment = ENVIRONMENT | {"PYTHONPATH": ""}
    process = subprocess.Popen(command, cwd="core", env=environment, stdout=subprocess.PIPE)
    wait_for("core/cut/checkpoint.pt", process)
    process.kill()
    process.communicate()
    assert not Path("core/cut/result.json").exists()
    run(sys.executable, f"{script}.py", "--resume", "cut", directory="core")
    (search if script == "train_search" else train)(**settings, backend="plain", save="whole")
    torch.testing.assert_close(weights("core/cut"), weights("whole"), rtol=0, atol=0)


@pytest.mark.usefixtures("_core")
def test_the_core_alone_runs_the_plain_modules_and_names_what_a_flag_needs():
    program = f"FOLDER, MORE = 'alone', []{ALONE}{NEEDS}"
    output = run(sys.executable, "-c", program, directory="core")
    exec(ALONE, {"FOLDER": "plain", "MORE": ["--backend", "plain"]})
    for name in "evnas", "nevonas", "final":
        ours, theirs = weights(f"core/alone/{name}"), weights(f"plain/{name}")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    wanted = ["search_extras/"] * 2 + ["loading/"] * 3 + ["whole_networks/", "checkpoints.py"]
    assert re.findall(r"error: .* needs (\S+) of evnas: copy it", output) == wanted
    shutil.copy(ROOT / "visualize.py", "core")
    run(sys.executable, "visualize.py", "alone/evnas", directory="core")
    assert list(Path("core/alone/evnas").glob("*.png"))


STRANGER = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "PIL", "matplotlib"]))  # as if not installed
import numpy as np, torch
import evolution, genotypes, model, model_search, novelty
genes = evolution.NSGA2((2, 14, 8), 2, np.random.default_rng(0)).ask()
cells, x = [genotypes.derive(one) for one in genes], torch.randn(2, 3, 8, 8)
print(novelty.novelty([genotypes.connections(cell) for cell in cells], []).shape)
print(*model_search.Network(2, 7, 3)(x, torch.from_numpy(genotypes.decode(genes[0]))).shape)
print(*model.NetworkCIFAR(2, 7, 3, True, cells[0])(x)[1].shape)
"""


def test_six_files_work_beside_a_strangers_utils():
    for name in "genotypes", "operations", "model_search", "model", "evolution", "novelty":
        shutil.copy(ROOT / f"{name}.py", ".")
    Path("utils.py").write_text("raise SystemExit('the stranger\\'s utils was imported')")
    Path("main.py").write_text(STRANGER)
    assert run(sys.executable, "main.py") == "(2,)\n2 7\n2 7\n"


HOST = {
    "genotypes.py": """
PRIMITIVES = "max_pool_3x3 avg_pool_3x3 skip_connect sep_conv_3x3 sep_conv_5x5 none".split()
""",
    "utils.py": "raise SystemExit('the utils of the host were imported')",
    "operations.py": "raise SystemExit('the operations of the host were imported')",
    "host.py": """
import torch
from genotypes import PRIMITIVES
steps = []
def train_batches(): return range(3)
def train_step(batch, alpha): steps.append(alpha)
def validate(alpha): return float(alpha.softmax(-1)[..., PRIMITIVES.index("sep_conv_3x3")].sum())
def operation(row): return PRIMITIVES[torch.tensor(row)[:-1].argmax()]
""",
}
AFTERWARDS = """
import host
from vendor.evnas import train_search
for matrix, nodes in zip(best, nested(cell)[::2]):
    for node, first_row in zip(nodes, (0, 2, 5, 9)):
        assert [op for op, _ in node] == [host.operation(matrix[first_row + n]) for _, n in node]
assert str(cell).count("sep_conv_3x3") >= 13 and len(host.steps) == 90
train_search.search(fitness=lambda cell: 0, generations=1, save="../run")
"""


def test_the_manuals_recipe_in_a_host_with_clashing_names(repository):
    Path("host").mkdir()
    for name, text in HOST.items():
        Path("host", name).write_text(text)
    before, page = snapshot("host"), (ROOT / "docs/other-repositories.md").read_text("utf-8")
    command, example = re.findall(r"```(?:bash|python)\n(.*?)```", page, re.DOTALL)
    arguments = command.replace("PATH_TO_EVNAS", str(repository)).split()[1:]
    run(sys.executable, *arguments, "--no-index", "--no-build-isolation", directory="host")
    run(sys.executable, "-c", example + AFTERWARDS, directory="host")
    assert before.items() <= snapshot("host").items()
