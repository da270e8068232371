"""Tests of nasbench.py."""

from pathlib import Path

import nats_bench
import pytest

import genotypes
import nasbench
from support import CELL_201, SEARCH, cell_of, refusal, words
from train_search import main as search_main
from train_search import search

OTHER_201 = CELL_201.replace("none", "skip_connect")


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
        assert ours.row(theirs.arch(index)) == pytest.approx(wanted)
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
    assert nasbench.Table("copy.csv").value(OTHER_201, "acc") == 91.25
    assert ",=" not in Path("copy.csv").read_text()
    assert ("=1+1" in nasbench.Table("copy.csv").row(CELL_201)) == ("=1+1" in text)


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
        nasbench.Table(table).value(cell, "cifar11_test")
