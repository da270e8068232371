"""Cells and tables, as they arrive in files."""

import json
import os
import pickle
from pathlib import Path

import nats_bench
import pytest

import evaluate
import genotypes
import nasbench
from genotypes import DARTS_V2, EvNAS_A, EvNAS_C
from support import CELL_201, SEARCH, cell_of, refusal, words
from train_search import main as search_main
from train_search import search

OTHER_201 = CELL_201.replace("none", "skip_connect")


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


def test_the_official_download_reads_as_nats_bench_does(shared):
    folder = shared / "data/NATS-tss-v1_0-3ffb9-simple"
    ours = nasbench.Table(folder)
    theirs = nats_bench.create(str(folder), "tss", fast_mode=True, verbose=False)
    for index in 0, 11, 284:
        wanted = {}
        for column, dataset in (
            ("cifar10_valid", "cifar10-valid"),
            ("cifar10_test", "cifar10"),
            *((f"cifar100_{split}", "cifar100") for split in ("valid", "test")),
            *((f"imagenet16_{split}", "ImageNet16-120") for split in ("valid", "test")),
        ):
            info = theirs.get_more_info(index, dataset, hp="200", is_random=False)
            wanted[column] = info[f"{column.split('_')[1]}-accuracy"]
        assert ours.accuracies(theirs.arch(index)) == pytest.approx(wanted)
    assert "000001.pickle.pbz2 is missing" in refusal(nasbench.main, folder, theirs.arch(1))


@pytest.mark.parametrize(
    "text",
    [
        "arch,acc\n{},90.5\n{},91.25\n",
        '\ufeff"Arch";"Acc"\r\n"{}";90,5\r\n;\r\n{};91,25\r\n',
        "arch\tacc\t\n{}\t90.5%\t\n\n{}\t 91.25\t",
        "arch,remarks,acc\n{},checked,90.5\n{},see page 2,91.25\n",
        "arch,remarks,acc\n{},2nd try,90.5\n{},,91.25\n",
        "Results, in percent\n\nindex;arch;acc\n500;{};90,5\n501;{};91,25\n",
        "sep=,\n,arch,acc,=1+1\n700,{},90.5,1\n701,{},91.25,2\n",
    ],
)
def test_a_table_as_spreadsheets_save_it(text):
    Path("t.csv").write_bytes(text.format(CELL_201, OTHER_201).encode())
    assert "acc: 90.50 %, rank 2 of 2" in nasbench.Table("t.csv").report(genotypes.parse(CELL_201))
    nasbench.main(["t.csv", "--csv", "copy.csv"])
    assert nasbench.Table("copy.csv").accuracy(OTHER_201, "acc") == 91.25
    assert ",=" not in Path("copy.csv").read_text()
    assert ("=1+1" in nasbench.Table("copy.csv").accuracies(CELL_201)) == ("=1+1" in text)


@pytest.mark.parametrize("name", ["NAS-Bench-201-v1_1-096897.pth", "NATS-tss.pickle.pbz2"])
def test_another_download_is_refused_with_the_right_one(name):
    Path(name).write_bytes(b"\x80\x02")
    assert "use the unpacked folder NATS-tss" in refusal(nasbench.main, name, CELL_201)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"arch,acc\n{OTHER_201},90", "has no row for"),
        (f"cell,acc\n{CELL_201},90", "a column named arch"),
        (f"arch,acc\n{CELL_201},90,5", "line 2 has 3 fields"),
        (f"arch,acc\n{CELL_201},high\n{OTHER_201},90", "line 2: acc is 'high'"),
        (f"arch,acc\n{CELL_201},90\n{CELL_201},91", "line 3 repeats"),
    ],
    ids=range(5),
)
def test_a_bad_table(text, cause):
    Path("t.csv").write_text(text)
    assert cause in refusal(nasbench.main, "t.csv", CELL_201)


def test_a_table_is_reported_and_changes_nothing(shared, capsys):
    table = shared / "data/nas_bench_201.csv"
    search_main(words(SEARCH | {"table": table, "save": "with"}))
    cell = search(**SEARCH, save="without")["genotype"]
    assert str(cell_of("with")) == cell
    row = next(line for line in table.read_text().splitlines() if line.startswith(cell))
    assert f"cifar10_valid: {float(row.split(',')[1]):.2f} %, rank" in capsys.readouterr().out
    with pytest.raises(ValueError, match="has no cifar11_test"):
        nasbench.Table(table).accuracy(cell, "cifar11_test")
