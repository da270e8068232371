"""Tests of visualize.py."""

import itertools
import shlex
from pathlib import Path

import matplotlib.figure
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import experiment
import train_search
import visualize
from support import (
    CELL_201,
    SEARCH,
    TRAIN_201,
    words,
)

pytestmark = pytest.mark.usefixtures("_unchecked")
TOY = words(SEARCH | {"generations": 1, "max_images": 20})
TRAINING = ["--train", shlex.join(words(TRAIN_201 | {"max_images": 10}))]


@pytest.mark.pictures
def test_several_runs_in_one_picture():
    for name in "one", "two":
        train_search.search(fitness=lambda cell: len(str(cell)), generations=len(name), save=name)
    visualize.main(["one", "two", "both.svg"])
    assert all(
        f"<!-- {x} -->" in Path("both.svg").read_text() for x in ("one", "two", "best fitness")
    )


@pytest.mark.pictures
def test_runs_draw_their_own_pictures():
    experiment.main(["nevonas_front", *TOY, *TRAINING, "--pop_size", "2", "--save", "e"])
    drawn = {path.name for path in Path("e").rglob("*.png") if path.read_bytes()[1:4] == b"PNG"}
    assert drawn == {f"{name}.png" for name in "cell search front training comparison".split()}


@pytest.mark.pictures
@pytest.mark.parametrize("arch", ["NASNet", "AmoebaNet", "EvNAS_A", CELL_201])
def test_no_label_of_a_cell_touches_another_or_a_bar(arch, monkeypatch):
    figures = []
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda fig, _: figures.append(fig))
    visualize.main([arch, "cell.pdf"])
    FigureCanvasAgg(figures[0]).draw()
    for axes in figures[0].axes:
        boxes = [text.get_window_extent() for text in axes.texts if "_" in text.get_text()]
        assert len(boxes) >= 5
        boxes += [
            bar.get_paths()[0].get_extents().transformed(axes.transData) for bar in axes.collections
        ]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
