"""Tests of loading/cell_files.py."""

import json
import os
import pickle
from pathlib import Path

import pytest

import evaluate
from genotypes import DARTS_V2, EvNAS_A, EvNAS_C
from support import CELL_201, SEARCH, cell_of, refusal
from train_search import search


def test_the_samples(shared):
    folder = shared / "data/genotypes"
    assert cell_of(folder / "genotype.pickle") == EvNAS_C
    for name in "darts_c16_l8_cifar10.txt", "darts_log_tail.txt", "nested_ptdarts.txt":
        # The samples are trusted, so Python itself can be the oracle.
        text = (folder / name).read_text().split("Genotype")[-1].splitlines()[0]
        theirs, ours = eval(f"dict{text}"), cell_of(folder / name)
        for kind in "normal", "reduce":
            entries = theirs[kind]
            entries = [e for node in entries for e in node] if "nested" in name else entries
            assert getattr(ours, kind) == entries
    many = folder / "one_per_line.txt"
    assert f"choose one as {many}:1 to" in refusal(evaluate.main, "--arch", many)
    assert "unknown operation 'noise'" in refusal(evaluate.main, "--arch", f"{many}:23")
    assert cell_of(f"{many}:1") != cell_of(f"{many}:2")


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{EvNAS_A}\r\n",
        f"# was {DARTS_V2}\nMINE = " + str(EvNAS_A).replace("), (", "),\r\n  ("),
        str(EvNAS_A).replace("[2, 3, 4, 5]", "range(2, 6)").replace("'", '"'),
        f"01/02 10:11:12 genotype = {DARTS_V2}\n01/02 10:12:13 genotype = {EvNAS_A}\nbye",
        json.dumps({"genotype": str(EvNAS_A)}),
        json.dumps(EvNAS_A._asdict()),
        str(EvNAS_A)[:-1] + ", connectN=None, connects=None)",
        str(EvNAS_A).replace("('", "(\u2018").replace("',", "\u2019,").replace(" ", "\xa0"),
        f"{'0:00 ' * 100_000}\n{EvNAS_A}",
    ],
    ids=range(9),
)
def test_a_cell_as_people_save_it(text):
    Path("cell.txt").write_bytes(text.encode())
    assert cell_of("cell.txt") == EvNAS_A


def test_names_text_and_fronts():
    assert cell_of("evnas-a") == cell_of(str(EvNAS_A)) == EvNAS_A
    assert str(cell_of(f" '{CELL_201}' ")) == CELL_201
    front = search(**SEARCH | {"algo": "nevonas", "pop_size": 8}, save="run")["front"]
    assert str(cell_of(f"run:{len(front)}")) == front[-1]["genotype"]


def test_cells_by_their_names_in_a_genotypes_file():
    Path("g.py").write_text(f"A = {EvNAS_A}\nV2 = {DARTS_V2}\n\nDARTS = V2  # the default\n")
    assert [cell_of(f"g.py:{name}") for name in ("A", "DARTS")] == [EvNAS_A, DARTS_V2]
    for arch in "g.py", "g.py:B":
        assert "A, V2, DARTS" in refusal(evaluate.main, "--arch", arch)
    os.truncate("g.py", 2**26)
    assert "the limit is 32 MB" in refusal(evaluate.main, "--arch", "g.py:A")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no cell"),
        (f"1:00 genotype = {DARTS_V2}\n2:00 genotype = {EvNAS_A}"[:-30].encode(), "malformed"),
        (str(EvNAS_A).encode("utf-16"), "save it as UTF-8"),
        (CELL_201.replace("~1|+", "~0|+").encode(), "node 2's entry"),
        (pickle.dumps(Payload()), "mkdir, which is not allowed"),
        (pickle.dumps(EvNAS_A)[:-9], "damaged"),
    ],
    ids=range(6),
)
def test_a_bad_cell_file(content, cause):
    Path("cell").write_bytes(content)
    assert cause in refusal(evaluate.main, "--arch", "cell")
    assert not Path("ran").exists()


def test_an_unknown_name_gets_the_nearest():
    assert "the nearest are DARTS_V" in refusal(evaluate.main, "--arch", "darts_v3")
