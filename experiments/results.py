"""An experiment's figures, and the tables that it writes of them: Markdown, CSV and LaTeX."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import utils
from loading import formats

Rows = dict[str, list[dict[str, float]]]  # for each row's label, the figures of each of its runs

# What the names of columns and rows mean. table.md explains those that it has.
_LEGEND = {
    "fitness": "the result's score in its own search; this is not a trained accuracy",
    "search (min)": "the time spent on the search's generations",
    "trained top1": "test accuracy in %, after the result was trained alone",
    "test top1": "test accuracy in %",
    "training (s)": "the time of all epochs, each with its test",
    "tau": "Kendall's rank correlation with the table's accuracies",
    "rho": "Spearman's rank correlation with them",
    "tau, best tenth": "tau over the tenth of the sample that the table rates highest",
    "tau, equal size": "tau over the pairs of cells that have equally many parameters",
    "pick": "the table's figure for the cell of the sample with the best score; ties are averaged",
    "search's result": "the table's figure for the cell that the row's own search returned",
    "Rand": "every generation is drawn at random",
    "ND": "the genes are never decoded",
    "NDF": "the genes are not decoded for the fitness",
    "NDT": "the genes are not decoded for training",
    "Mut": "mutation only",
    "Cross": "crossover only",
}
_LATEX = {
    **{x: f"\\{x}" for x in "&%$#_{}"},
    **{x: f"${x}$" for x in "<>|"},
    "±": r"$\pm$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "-": "{-}",
}


class Record(NamedTuple):
    """One run's part in a line of the table."""

    label: str
    about: dict[str, Any]  # the columns of runs.csv that are not averaged
    figures: dict[str, float]
    curve: list[float] | None = None  # its progress, by generation or by query
    row: str | None = None  # the plan's row that the curve is drawn under, if that is not `label`


class Results:
    def __init__(self, folder: Path, records: list[Record]) -> None:
        self.folder, self.records = folder, records
        self.rows: Rows = {}
        self.curves: dict[str, list[list[float]]] = {}  # by row
        for record in records:
            self.rows.setdefault(record.label, []).append(record.figures)
            if record.curve:
                self.curves.setdefault(record.row or record.label, []).append(record.curve)
        self.runs = [{"label": x.label} | x.about | x.figures for x in records]  # runs.csv's lines
        self.remarks: list[str] = []  # the sentences below table.md's table

    def write(self) -> str:
        """Write the tables, as far as the runs have come, and return the one in Markdown."""
        formats.write_csv(self.folder / "runs.csv", self.runs)
        header, *lines = _entries(self.rows)
        utils.write_csv(self.folder / "table.csv", [["row", *header[1:]], *lines])
        utils.write_atomically(self.folder / "table.tex", _latex([header, *lines]).encode())
        names = dict.fromkeys(name for run in self.runs for name in (run["label"], *run))
        legend = "".join(f"\n- {markdown(x)}: {_LEGEND[x]}" for x in names if x in _LEGEND)
        remarks = "".join(f"\n{line}\n" for line in self.remarks)
        text = f"{tabulate(self.rows)}{legend}\n{remarks}"
        utils.write_atomically(self.folder / "table.md", text.encode())
        return text


def markdown(text: str) -> str:
    """Escape a user's text, so that Markdown shows it as it is."""
    return re.sub(r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _entries(rows: Rows) -> list[list[str]]:
    """Return a header, and each row's means ± sample standard deviations as text."""
    columns = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))

    def entry(name: str, values: list[float]) -> str:
        if len(set(values)) == 1 and name.startswith(("channels", "params", "madds", "latency")):
            return f"{values[0]:.4g}"
        spread = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{spread}" if values else ""

    lines = [["", "runs", *columns]]
    for label, runs in rows.items():
        figures = [entry(name, [run[name] for run in runs if name in run]) for name in columns]
        lines.append([label, str(len(runs)), *figures])
    return lines


def tabulate(rows: Rows) -> str:
    """Format the rows as a Markdown table."""
    header, *lines = ([*map(markdown, line)] for line in _entries(rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def _latex(lines: list[list[str]]) -> str:
    header, *rows = (
        " & ".join(entry.translate(str.maketrans(_LATEX)) for entry in line) + " \\\\\n"
        for line in lines
    )
    columns = "l" + "r" * (len(lines[0]) - 1)
    return f"\\begin{{tabular}}{{{columns}}}\n{header}\\hline\n{''.join(rows)}\\end{{tabular}}\n"
