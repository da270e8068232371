"""Draw cells and runs. This needs matplotlib.

    python visualize.py EvNAS_A cell.svg    draw a cell, as PNG, SVG or PDF
    python visualize.py RUN_FOLDER          draw a run's pictures into its folder
    python visualize.py RUN RUN... all.png  compare several searches, or several trainings

Lines differ by their dashes and markers, never by colour alone.
"""

import importlib.util
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import genotypes
import novelty
import utils
from runtime.blueprints import read_arch
from runtime.flags import Parser
from runtime.members import Member
from runtime.run_files import read_history
from utils import UserError

_Records = list[dict[str, Any]]  # members or lines of history, as a run's files hold them
_MEASURES = {  # the label and the unit of each cost's axis
    "params": ("parameters (M)", 1e6),
    "madds": ("multiply-adds (M)", 1e6),
    "latency": ("latency (ms)", 1),
}
_LEGEND_WIDTH = 66  # the characters that fit across a picture
_STYLES = [(style, f"C{n}") for n, style in enumerate("o- s-- ^: D-. v- x-- *:".split())]


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _figure(width: float, height: float) -> Any:
    if not available():
        raise UserError("pictures need matplotlib: pip install matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=120, layout="constrained")


def check_path(path: str | Path) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path} must end in .png, .svg or .pdf")


def _save(figure: Any, path: str | Path) -> None:
    from matplotlib.text import Text

    check_path(path)
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a user's $ is a dollar
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font lacks some scripts
        figure.savefig(path)


def _columns(names: list[str], edges: list[tuple[int, int, str]]) -> np.ndarray:
    """Return each state's position in inches, with room before it for its longest label."""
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
        axes.text(x[state], np.mean(corners[1:]), name, ha="center", va="center", size=8, zorder=4)
    axes.set_xlim(0, x[-1] + 2 * half)
    axes.axis("off")


def draw_cell(cell: genotypes.Cell, path: str | Path, caption: str = "") -> None:
    """An edge starts at a dot and passes behind any bars on its way to its arrowhead."""
    connections = genotypes.connections(cell)
    graphs = {}
    for kind in dict.fromkeys(kind for kind, *_ in connections):
        edges = [(s, t, op) for k, s, t, op in connections if k == kind and op != "none"]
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
    if caption:
        figure.supxlabel(caption, size=8)
    _save(figure, path)


def _plot(axes: Any, x_label: str, y_label: str, curves: dict[str, Sequence[float]]) -> None:
    """Plot curves over the generations or epochs 1, 2, and so on."""
    lines = []
    for values, (style, colour) in zip(curves.values(), itertools.cycle(_STYLES)):
        steps = range(1, len(values) + 1)
        marks = {"markersize": 4, "markevery": -(-len(steps) // 25)}
        lines += axes.plot(steps, values, style, color=colour, **marks)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(axis="x", integer=True)
    axes.grid(color="0.9")
    if len(curves) > 1:
        labels = [textwrap.fill(name, _LEGEND_WIDTH) for name in curves]
        columns = min(3, max(1, _LEGEND_WIDTH // (max(map(len, labels)) + 6)))  # 6 for the line
        above = {"loc": "lower left", "bbox_to_anchor": (0, 1)}
        axes.legend(lines, labels, ncols=columns, frameon=False, **above)


def _diversity(population: _Records) -> float:
    cells = [genotypes.connections(Member.read(member).cell) for member in population]
    return float(novelty.novelty(cells, [], k=len(cells)).mean())


def _fitnesses(population: _Records) -> list[float]:
    """Return the fitness of those that are not ruled out. If all are, NaN leaves a gap."""
    return [x["fitness"] for x in population if x["fitness"] is not None] or [np.nan]


def draw_search(history: _Records, path: str | Path) -> None:
    """Draw the fitness, and the mean dissimilarity between members, by generation."""
    populations = [line["population"] for line in history]
    fitness = list(map(_fitnesses, populations))
    figure = _figure(9, 3.2)
    left, right = figure.subplots(1, 2)
    best, mean = [max(x) for x in fitness], [sum(x) / len(x) for x in fitness]
    _plot(left, "generation", "fitness", {"best": best, "mean": mean})
    diversity = list(map(_diversity, populations))
    _plot(right, "generation", "diversity (mean dissimilarity)", {"": diversity})
    right.set_ylim(0, 1)
    _save(figure, path)


def draw_front(
    population: _Records, front: _Records, path: str | Path, names: list[str] | None = None
) -> None:
    """Draw a population and its numbered front: the fitness against `names`, or all figures."""
    names = names or [name for name in front[0] if name not in ("genotype", "fitness")]
    figure = _figure(4.5 * len(names), 3.8)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        label, unit = _MEASURES.get(name, (name, 1))
        others, points = (
            np.array([(member[name] / unit, member["fitness"]) for member in members])
            for members in (map(Member.read, population), map(Member.read, front))
        )
        axes.plot(*others.T, "kx", label="population", markersize=5)
        axes.plot(*points.T, "C0o", label="front", markersize=10, fillstyle="none")
        numbers: dict[tuple[float, float], list[str]] = {}
        for n, point in enumerate(points, 1):  # several cells may share a point
            numbers.setdefault(tuple(point), []).append(str(n))
        for point, here in numbers.items():
            text = ", ".join(here) if len(here) < 4 else f"{here[0]}, ..."
            axes.annotate(text, point, (5, 5), textcoords="offset points", color="C0", size=8)
        axes.set(xlabel=label, ylabel="fitness")
        if "training" in front[0]:
            axes.set(ylabel="validation top-1 (%)", xscale="log" if name in _MEASURES else "linear")
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")  # without TeX's powers
        axes.margins(0.1)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    _save(figure, path)


def draw_training(history: _Records, path: str | Path) -> None:
    is_tested = "top1" in history[-1]  # which a training with --train_on_all is not
    figure = _figure(9 if is_tested else 4.5, 3.2)
    panels = figure.subplots(1, 2 if is_tested else 1, squeeze=False)[0]
    _plot(panels[0], "epoch", "training loss", {"loss": [line["loss"] for line in history]})
    labels = {"top1": "test top-1", "top5": "test top-5", "val_top1": "val top-1"}
    keys = filter(history[-1].__contains__, labels)
    curves: Any = {labels[key]: [line.get(key, np.nan) for line in history] for key in keys}
    if is_tested:
        _plot(
            panels[1], "epoch", "accuracy (%)" if len(curves) > 1 else "test accuracy (%)", curves
        )
    _save(figure, path)


def draw_confusion(confusion: list[list[int]], classes: list[str], path: str | Path) -> None:
    """Draw a confusion matrix with a row for each true class, and counts where they fit."""
    counts, side = np.array(confusion), min(12, 2.5 + 0.45 * len(classes))
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = _figure(side + 1.2, side)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of the true class", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(classes) <= 50:
        names = [_shortened(name, 20) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= 20:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 55 else "black"
            axes.text(column, row, count, ha="center", va="center", color=colour, size=8)
    _save(figure, path)


def draw_mistakes(mistakes: _Records, images: list[np.ndarray], path: str | Path) -> None:
    """Draw a contact sheet of the first mistakes. An image is (channels, height, width)."""
    columns = max(4, math.ceil(math.sqrt(1.5 * len(images))))
    rows, tile_height = max(1, math.ceil(len(images) / columns)), 1.45
    figure = _figure(columns, rows * tile_height + 0.4)
    axes = figure.subplots()
    for n, (pixels, mistake) in enumerate(zip(_for_display(images), mistakes, strict=False)):
        left, top = n % columns, n // columns * tile_height
        height, width = 0.92 * np.array(pixels.shape[:2]) / max(pixels.shape[:2])
        extent = left, left + width, top + height, top
        axes.imshow(pixels, "gray", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        true, predicted = (_shortened(mistake[name], 12) for name in ("class", "prediction"))
        confidence = f"{100 * mistake['confidence']:.0f} %"
        caption = f"no. {n + 1}, {confidence} sure\ntrue: {true}\npred: {predicted}"
        axes.text(left, top + height + 0.03, caption, size=7, va="top")
    axes.set(xlim=(0, columns), ylim=(rows * tile_height, 0))
    axes.axis("off")
    axes.set_title(f"{len(images)} of {len(mistakes):,} mistakes, the most confident first", size=9)
    _save(figure, path)


def _for_display(images: list[np.ndarray]) -> list[np.ndarray]:
    """Scale measurements to between 0 and 1, and average channels that are not RGB to grey."""
    low = min([0, *(x.min() for x in images)])
    high = max([1, *(x.max() for x in images)])
    scaled = ((x - low) / (high - low) for x in images)
    return [x.transpose(1, 2, 0) if len(x) == 3 else x.mean(0) for x in scaled]


def _shortened(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most - 1]}…"


def draw_comparison(
    runs: dict[str, Any], y_label: str, path: str | Path, x_label: str = "generation"
) -> None:
    """Draw each setting's mean ± standard deviation over seeds, like EvNAS's Figure 6."""
    figure = _figure(8, 4.5)
    axes = figure.subplots()
    # Under a budget of queries, a search that has ended keeps its last value.
    runs = {
        name: [curve + curve[-1:] * (max(map(len, seeds)) - len(curve)) for curve in seeds]
        for name, seeds in runs.items()
    }
    _plot(axes, x_label, y_label, {name: np.mean(seeds, 0) for name, seeds in runs.items()})
    if "regret" in y_label:
        early = [np.mean(seeds, 0)[len(seeds[0]) // 10] for seeds in runs.values()]
        axes.set_ylim(0, 1.2 * max(early) or None)  # the first few cells would set the scale
    for seeds, (_, colour) in zip(runs.values(), itertools.cycle(_STYLES)):
        mean, std = np.mean(seeds, 0), np.std(seeds, 0, ddof=min(1, len(seeds) - 1))
        steps = range(1, len(mean) + 1)
        axes.fill_between(steps, mean - std, mean + std, color=colour, alpha=0.12, lw=0)
    _save(figure, path)


def draw_ranking(
    points: dict[str, tuple[np.ndarray, np.ndarray]], label: str, path: str | Path
) -> None:
    """Draw, for each way of scoring, the cells' ranks by it against their trained accuracies."""
    columns = min(3, len(points))
    rows = -(-len(points) // columns)
    figure = _figure(3.4 * columns, 3 * rows)
    for n, (name, (ranks, truth)) in enumerate(points.items(), 1):
        axes = figure.add_subplot(rows, columns, n)
        axes.plot(ranks, truth, "C0o", markersize=2.5, alpha=0.6)
        axes.set(xlabel="rank by the score (higher is better)", ylabel=label)
        axes.set_title(textwrap.fill(name, 36), size=9)
    _save(figure, path)


def _without_pretraining(history: _Records, folder: str | Path) -> _Records:
    """Leave out the epochs in which a supernet trained before the first generation."""
    if not (lines := [line for line in history if line.get("population") != []]):
        raise UserError(f"{folder} has nothing to draw yet: its evolution has not begun")
    return lines


def draw_run(folder: Path) -> None:
    """Draw all the pictures of a search or a training, finished or not."""
    history = _without_pretraining(read_history(folder), folder)
    result = utils.read_json(path) if (path := folder / "result.json").exists() else {}
    if "population" in history[0]:
        draw_search(history, folder / "search.png")
    else:
        draw_training(history, folder / "training.png")
    if result:
        cell, config = Member.read(result).cell, folder / "config.json"
        settings = result.get("training") or (utils.read_json(config) if config.exists() else {})
        around = ""
        if settings.get("skeleton", "papers") != "papers":
            from whole_networks import recipe

            around = recipe.describe(cell, settings).partition(";")[0]
        draw_cell(cell, folder / "cell.png", around)
    if "front" in result and "training" in result["front"][0]:  # of whole networks
        asked = utils.read_json(folder / "config.json")["objectives"]
        names = [name for name in result["front"][0] if name in asked]
        draw_front(result["finalists"], result["front"], folder / "front.png", names or ["madds"])
    elif "front" in result and result["front"][0].keys() - {"genotype", "fitness"}:
        draw_front(history[-1]["population"], result["front"], folder / "front.png")


def _draw_runs(folders: list[str], path: str) -> None:
    """Draw searches' best fitness by generation, or trainings' test accuracy by epoch."""
    histories = {
        folder: _without_pretraining(read_history(_run_folder(folder)), folder)
        for folder in folders
    }
    searches = ["population" in history[0] for history in histories.values()]
    if any(searches) != all(searches):
        raise UserError("one picture compares searches, or trainings, but not both")
    for folder, history in histories.items():
        if not {"population", "top1"} & history[0].keys():
            raise UserError(f"{folder} was trained on all images, and has no accuracy to compare")

    def best(line: dict[str, Any]) -> float:
        if not searches[0]:
            return line["top1"]
        return max(Member.read(member)["fitness"] for member in line["population"])

    curves: Any = {folder: [*map(best, history)] for folder, history in histories.items()}
    labels = ("generation", "best fitness") if searches[0] else ("epoch", "test top-1 (%)")
    figure = _figure(8, 4.5)
    _plot(figure.subplots(), *labels, curves)
    _save(figure, path)


def _run_folder(name: str) -> Path:
    if not ((folder := Path(name).expanduser()) / "history.jsonl").is_file():
        raise UserError(f"{name} holds no run; to draw a cell, name a picture after it")
    return folder


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        parser = Parser(__doc__)
        parser.add_argument(
            "source", help="a published cell's name, a cell as text or in a file, or a run's folder"
        )
        parser.add_argument(
            "more", nargs="*", help="any further runs, and last the picture to write"
        )
        args = parser.parse_args(argv)
        if not args.more:
            draw_run(_run_folder(args.source))
        elif len(args.more) == 1:
            draw_cell(read_arch(args.source).cell, args.more[0])
        else:
            _draw_runs([args.source, *args.more[:-1]], args.more[-1])


if __name__ == "__main__":
    main()
