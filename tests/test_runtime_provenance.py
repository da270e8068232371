"""Tests of runtime/provenance.py and syntax.py: a run knows its code."""

import argparse
import contextlib
import dataclasses
import importlib
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import evolution
import experiment
import operations
import train_final
import train_search
import utils
from runtime import provenance, spaces, syntax
from runtime.run_files import read_history
from support import ENVIRONMENT, ROOT, SEARCH, TRAIN, refusal, words, write_table_of_cells

pytestmark = pytest.mark.usefixtures("_unchecked")
Supernet = train_search.Supernet


class Annealed(Supernet):
    heat, stops_at = 1.0, None

    def loss(self, alpha, images, labels):
        return super().loss(alpha / self.heat, images, labels)

    def train(self, genes, generation):
        if generation == self.stops_at:
            raise KeyboardInterrupt
        self.heat /= 3
        return super().train(genes, generation)

    def state_dict(self):
        return super().state_dict() | {"heat": self.heat}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.heat = state["heat"]


def config(folder):
    return utils.read_json(Path(folder, "config.json"))


def losses(folder):
    return [line["loss"] for line in read_history(Path(folder))]


def test_a_run_with_a_subclass_continues_only_with_it_and_with_its_state(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(train_search, "Supernet", Annealed)
        train_search.search(**SEARCH, save="whole")
        patch.setattr(Annealed, "stops_at", 1)
        with pytest.raises(KeyboardInterrupt) as stop:
            train_search.search(**SEARCH, save="cut")
    assert "the same call in the same program, with resume='cut'" in stop.value.__notes__[0]
    assert config("cut")["code"]["own"]["train_search.Supernet"]["name"] == "Annealed"
    assert "as train_search.Supernet (Annealed)" in refusal(train_search.main, "--resume", "cut")
    monkeypatch.setattr(train_search, "Supernet", Annealed)
    train_search.search(**SEARCH, save="cut", resume="cut")
    assert losses("cut") == losses("whole")


PROGRAM = """
import train_search, visualize
visualize.available = bool
class Mine(train_search.Supernet):
    def train(self, genes, generation):
        if generation == 1 and not self.flags.resume:
            raise KeyboardInterrupt
        return super().train(genes, generation)._replace(loss=100.0)
train_search.Supernet = Mine
train_search.main()
"""


@pytest.mark.slow
def test_the_command_that_a_users_program_prints_continues_its_run():
    def run(*command):
        return subprocess.run(
            [sys.executable, *command], env=ENVIRONMENT, capture_output=True, text=True
        )

    Path("idea.py").write_text(PROGRAM)
    stopped = run("idea.py", *words(SEARCH | {"backend": "plain", "save": "my run"}))
    assert run(*shlex.split(stopped.stderr.partition("To continue: python")[2])).returncode == 0
    assert losses("my run") == [100, 100]


def test_an_upgrade_is_noted_and_recorded_but_resumes(monkeypatch, capsys):
    train_search.search(**SEARCH, save="run")
    first = config("run")["code"]
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert first["commit"] == (head.stdout.strip() or None) and first["own"] == {}
    monkeypatch.setattr(provenance, "digest_of_files", lambda: "later")
    train_search.search(resume="run", generations=3)
    assert "other code than it had: evnas's files" in capsys.readouterr().out
    assert config("run")["earlier_code"] == [first] and len(losses("run")) == 3


def test_own_code_that_a_run_does_not_use_binds_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(train_search, "Supernet", Annealed)
        patch.setitem(evolution.ALGORITHMS, "mine", type("Mine", (evolution.RandomSearch,), {}))
        patch.setitem(operations.OPS, "mine", lambda *_: operations.Zero(1))
        train_final.train(**TRAIN, save="run")
    assert (
        train_final.train(resume="run", epochs=2)["top1"] >= 0 and not config("run")["code"]["own"]
    )


def test_a_state_that_could_not_be_loaded_is_refused_at_the_first_save(monkeypatch):
    monkeypatch.setattr(Annealed, "heat", np.ones(1)[0])
    monkeypatch.setattr(train_search, "Supernet", Annealed)
    with pytest.raises(ValueError, match="could not be resumed: a state_dict may hold only"):
        train_search.search(**SEARCH)


def test_a_search_with_an_own_operation_prints_a_call_and_not_a_command(monkeypatch, capsys):
    monkeypatch.setitem(operations.OPS, "mine", lambda C, *_: operations.ReLUConvBN(C, C, 5))
    train_search.search(**SEARCH, primitives=["mine"], save="run")
    call = capsys.readouterr().out.splitlines()[-1]
    assert call.startswith("train_final.train(arch='run', dataset='shapes'")


ARGS = argparse.Namespace(heat=1.0, seed=0)


def rate(*arguments):
    return ARGS.heat


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        (lambda patch: patch.setattr(ARGS, "heat", 2.0), True),
        (lambda patch: patch.setattr(ARGS, "seed", 1), False),  # which differs among array tasks
        (lambda patch: patch.setattr(Annealed, "heat", 2.0), True),
        (lambda patch: patch.setattr(train_search, "_CALIBRATION_IMAGES", 8), True),
        (lambda patch: patch.setattr(evolution, "sbx", evolution.row_crossover), True),
        (lambda patch: patch.setattr("torch.nn.functional.relu", rate), True),
        (lambda patch: patch.setattr(operations.Chain, "forward", rate), True),
    ],
)
def test_which_changes_make_other_code(change, counts, monkeypatch):
    monkeypatch.setattr(train_search, "cosine", rate)
    monkeypatch.setattr(train_search, "Supernet", Annealed)
    before = provenance.own_code()
    change(monkeypatch)
    assert (provenance.own_code() != before) == counts


def test_an_experiment_never_takes_the_papers_supernet_for_a_subclass(monkeypatch):
    write_table_of_cells("t.csv")
    command = ["ranking", *words(SEARCH), "--table", "t.csv", "--sample", "4"]
    experiment.main(command)
    with monkeypatch.context() as patch:
        patch.setattr(train_search, "Supernet", Annealed)
        assert "the code has changed" in refusal(experiment.main, *command)
        experiment.main([*command, "--save", "mine"])
    assert "(Annealed)" in refusal(experiment.main, "--resume", "mine", "--seeds", 1)


@pytest.mark.parametrize("name", ["mine", "nb201"])
def test_a_users_space_keeps_its_supernet_or_is_refused(name, monkeypatch):
    def supernet(*arguments):
        built.append(1)
        return spaces.NB201.supernet(*arguments)

    built, settings = [], SEARCH | {"space": name, "generations": 1}
    own = dataclasses.replace(spaces.NB201, name=name, supernet=supernet)
    monkeypatch.setitem(spaces.SPACES, name, own)
    train_search.search(**settings)
    assert built
    with pytest.raises(ValueError, match="leave --primitives out"):
        train_search.search(**settings, primitives=["skip_connect", "nor_conv_3x3"])


def test_a_functions_syntax_is_that_of_the_code_that_was_loaded(monkeypatch):
    def loaded(name, text):
        Path(f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(sys.modules.pop, name)
            return importlib.import_module(name).A.f.__code__

    monkeypatch.syspath_prepend(".")
    text = "class A:\n    def f(self):\n        return 1\n"
    plain = syntax.of_function(loaded("first", text))
    commented = text.replace("        return", "#        print(1)\n        return")
    assert syntax.of_function(loaded("second", commented)) == plain
    edited = loaded("third", text.replace("1", "2"))
    Path("third.py").write_text(text)  # the edit is undone in the file, but not in this process
    assert syntax.of_function(edited) != plain
