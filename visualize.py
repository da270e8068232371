"""Pictures of cells and runs. They need matplotlib, and no other program.

    python visualize.py EvNAS_A cell.svg    a cell, from whatever --arch takes: PNG, SVG or PDF
    python visualize.py RUN_FOLDER          a run's pictures, into its folder

Lines differ by their dashes and markers, never by colour alone.
"""

import importlib.util
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cell_files
import genotypes
import novelty
import utils
from flags import Parser
from genotypes import Cell
from utils import UserError

_STYLES = list(
    zip(["o-", "s--", "^:", "D-.", "v-", "x--", "*:"], [f"C{n}" for n in range(7)], strict=True)
)


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _figure(width: float, height: float) -> Any:
    if not available():
        raise UserError("pictures need matplotlib: pip install matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=120, layout="constrained")


def _save(figure: Any, path: str | Path) -> None:
    from matplotlib.text import Text

    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path} must end in .png, .svg or .pdf")
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a user's $ is a dollar
    figure.savefig(path)


def _columns(names: list[str], edges: list[tuple[int, int, str]]) -> np.ndarray:
    """Each state's place, in inches, with room before it for its longest label."""
    longest = [max([0, *(len(op) for _, t, op in edges if t == n)]) for n in range(len(names))]
    return np.cumsum(0.55 + 0.075 * np.array(longest)) - 0.25


def _draw_graph(axes: Any, names: list[str], edges: list[tuple[int, int, str]]) -> None:
    """States are bars, from left to right. Each edge has its own lane, so labels never meet."""
    edges = sorted(edges, key=lambda edge: (edge[1], -edge[0]))
    lanes = [(edge, -lane) for lane, edge in enumerate(edges)]
    arrow = {"arrowstyle": "-|>", "color": "black", "shrinkA": 0, "shrinkB": 0}
    x = _columns(names, edges)
    half = 0.16
    for (source, target, op), y in lanes:
        axes.plot(x[source] + half, y, "ko", markersize=5, zorder=6)
        axes.annotate("", (x[target] - half, y), (x[source] + half, y), arrowprops=arrow, zorder=2)
        axes.text(x[target] - half - 0.1, y + 0.1, op, ha="right", va="bottom", size=8)
    for state, name in enumerate(names):
        ys = [y for edge, y in lanes if state in edge[:2]] or [0]
        shade = "0.88" if name.isdecimal() else "0.65"
        corners = [x[state] - half, x[state] + half], min(ys) - 0.4, max(ys) + 0.4
        axes.fill_between(*corners, facecolor=shade, edgecolor="black", zorder=3)
        axes.text(
            x[state], (min(ys) + max(ys)) / 2, name, ha="center", va="center", size=8, zorder=4
        )
    axes.set_xlim(0, x[-1] + 2 * half)
    axes.axis("off")


def draw_cell(cell: Cell, path: str | Path) -> None:
    """An edge starts at a dot and passes behind any bars on its way to its arrowhead."""
    found = genotypes.connections(cell)
    graphs = {}
    for kind in dict.fromkeys(kind for kind, *_ in found):
        edges = [
            (source, target, op) for k, source, target, op in found if k == kind and op != "none"
        ]
        if isinstance(cell, genotypes.Genotype201):
            graphs["cell"] = ["in", "1", "2", "out"], edges
        else:
            nodes = len(getattr(cell, kind)) // 2
            edges += [(state, nodes + 2, "") for state in getattr(cell, f"{kind}_concat")]
            title = "normal cell" if kind == "normal" else "reduction cell"
            graphs[title] = ["k-2", "k-1", *map(str, range(nodes)), "out"], edges
    widths = [_columns(*graph)[-1] + 0.5 for graph in graphs.values()]
    figure = _figure(sum(widths), 0.3 * max(len(edges) for _, edges in graphs.values()) + 1)
    panels = figure.subplots(1, len(graphs), squeeze=False, width_ratios=widths)[0]
    for axes, (title, graph) in zip(panels, graphs.items(), strict=True):
        _draw_graph(axes, *graph)
        axes.set_title(title)
    _save(figure, path)


def _plot(axes: Any, x_label: str, y_label: str, curves: dict[str, Sequence[float]]) -> None:
    """Curves over generations or epochs 1, 2, ..."""
    lines = []
    for values, (style, colour) in zip(curves.values(), itertools.cycle(_STYLES)):
        steps = range(1, len(values) + 1)
        lines += axes.plot(
            steps, values, style, color=colour, markersize=4, markevery=-(-len(steps) // 25)
        )
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(axis="x", integer=True)
    axes.grid(color="0.9")
    if len(curves) > 1:
        axes.legend(lines, curves, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _diversity(population: list[dict[str, Any]]) -> float:
    cells = [genotypes.connections(genotypes.parse(member["genotype"])) for member in population]
    return float(novelty.novelty(cells, [], k=len(cells)).mean())


def draw_search(history: list[dict[str, Any]], path: str | Path) -> None:
    """Fitness, and the mean dissimilarity between members, by generation."""
    populations = [line["population"] for line in history]
    fitness = np.array([[member["fitness"] for member in members] for members in populations])
    figure = _figure(9, 3.2)
    left, right = figure.subplots(1, 2)
    _plot(left, "generation", "fitness", {"best": fitness.max(1), "mean": fitness.mean(1)})
    _plot(
        right, "generation", "diversity (mean dissimilarity)", {"": [*map(_diversity, populations)]}
    )
    right.set_ylim(0, 1)
    _save(figure, path)


def draw_front(
    population: list[dict[str, Any]], front: list[dict[str, Any]], path: str | Path
) -> None:
    """The last population and its front: fitness against each of the other measures."""
    labels = {"novelty": "novelty", "params": "parameters (M)", "madds": "multiply-adds (M)"}
    names = [name for name in labels if name in front[0]]
    figure = _figure(4.5 * len(names), 3.5)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        unit = 1 if name == "novelty" else 1e6
        for members, label, style in (population, "population", "kx"), (front, "front", "C0o"):
            points = np.array([(member[name] / unit, member["fitness"]) for member in members])
            size = 10 if members is front else 5
            axes.plot(*points.T, style, label=label, markersize=size, fillstyle="none")
        axes.set(xlabel=labels[name], ylabel="fitness")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    _save(figure, path)


def draw_training(history: list[dict[str, Any]], path: str | Path) -> None:
    figure = _figure(9, 3.2)
    left, right = figure.subplots(1, 2)
    _plot(left, "epoch", "training loss", {"loss": [line["loss"] for line in history]})
    curves: Any = {
        key: [line[key] for line in history] for key in ("top1", "top5") if key in history[0]
    }
    _plot(right, "epoch", "test accuracy (%)", curves)
    _save(figure, path)


def draw_comparison(runs: dict[str, list[list[float]]], y_label: str, path: str | Path) -> None:
    """Like the EvNAS paper's Figure 6: each setting's mean ± deviation, by generation."""
    figure = _figure(8, 4.5)
    axes = figure.subplots()
    _plot(axes, "generation", y_label, {name: np.mean(seeds, 0) for name, seeds in runs.items()})
    for seeds, (_, colour) in zip(runs.values(), itertools.cycle(_STYLES)):
        mean, deviation = np.mean(seeds, 0), np.std(seeds, 0, ddof=min(1, len(seeds) - 1))
        steps = range(1, len(mean) + 1)
        axes.fill_between(
            steps, mean - deviation, mean + deviation, color=colour, alpha=0.12, linewidth=0
        )
    _save(figure, path)


def draw_run(folder: Path) -> None:
    """All the pictures of a search or a training, finished or not."""
    history = utils.read_history(folder)
    result = utils.read_json(path) if (path := folder / "result.json").exists() else {}
    if "population" in history[0]:
        draw_search(history, folder / "search.png")
    else:
        draw_training(history, folder / "training.png")
    if result:
        draw_cell(genotypes.parse(result["genotype"]), folder / "cell.png")
    if "front" in result and {"novelty", "params"} & result.keys():
        draw_front(history[-1]["population"], result["front"], folder / "front.png")


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        parser = Parser(__doc__)
        parser.add_argument("source", help="a cell, as --arch takes it, or a run's folder")
        parser.add_argument("picture", nargs="?", help="the cell's .png, .svg or .pdf")
        args = parser.parse_args(argv)
        if args.picture:
            draw_cell(cell_files.load(args.source), args.picture)
        elif (Path(args.source) / "history.jsonl").is_file():
            draw_run(Path(args.source))
        else:
            raise UserError(f"{args.source} holds no run; to draw a cell, name a picture after it")


if __name__ == "__main__":
    main()
