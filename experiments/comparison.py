"""`experiment.py compare`: several cells, trained alike."""

import bisect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import model
import utils
from backends import latency
from experiments import series
from loading import groups, inheritance, reading
from runtime.flags import Settings
from runtime.run_folder import read_history
from runtime.spaces import read_arch, space_of
from train_final import TrainFlags, train
from utils import UserError

_IN_ALL_ROWS = [*inheritance.RECIPE, "no_flip", "no_crop", "image_size", "in_channels", "groups"]
_SHAPE = ("skeleton", "stem", "head", "views")


class Comparison(series.Experiment):
    """Cells trained by one recipe, the first one's, each at the width that gives one size."""

    ROW = TrainFlags

    def __init__(self, args: Any, rest: list[str], folder: Path, device: Settings) -> None:
        super().__init__(args, folder, device, (18, 19, 20))
        archs = {" ".join(x.split()): read_arch(x) for x in [*args.arch, "ResNet", "PlainCNN"]}
        cells = {label: arch.cell for label, arch in archs.items()}
        given, first = TrainFlags.parse(None, rest) | self.training, next(iter(cells.values()))
        if given.get("weights"):
            raise UserError("compare trains from scratch: leave out --weights")
        if searches := [arch.run for arch in archs.values() if arch.run]:
            inherited = inheritance.settings(searches[0], "", given)
            given = inherited | {"splits_of": str(searches[0])} | given
        # The added rows cannot have an auxiliary head or drop-path, so by default no row has.
        settings = next(iter(archs.values())).training | {"auxiliary": False, "drop_path_prob": 0.0}
        settings = inheritance.completed(settings, "", given) | given | {"arch": str(first)}
        recipe = TrainFlags.resolve(settings, space=space_of(first).name)
        # Three stages of cells with two reductions between them, in either space.
        depths = {"layers": recipe.layers, "num_cells": max(1, (recipe.layers - 2) // 3)}
        if space_of(first).name == "nb201":
            depths = {"layers": 3 * recipe.num_cells + 2, "num_cells": recipe.num_cells}
        self.classes, self.shape = reading.dimensions(recipe, recipe.image_size)
        self.shape = (recipe.in_channels or self.shape[0], *self.shape[1:])
        target = args.params * 1e6 if args.params else model.count_params(self._network(recipe))
        for label, cell in cells.items():
            depth = space_of(cell).depth_flag
            row = {name: getattr(recipe, name) for name in _IN_ALL_ROWS} | {depth: depths[depth]}
            if depth == "num_cells":
                row |= {name: getattr(recipe, name) for name in _SHAPE}
                row = {k: x for k, x in row.items() if k not in ("auxiliary", "drop_path_prob")}
            row |= {k: x for k, x in given.items() if k == depth or k not in (*depths, *_SHAPE)}
            if label != next(iter(cells)):  # a network that comes with its own skeleton keeps it
                own = archs[label].training
                row |= {name: own[name] for name in (*_SHAPE, depth) if name in own}
            row["arch"] = str(cell)
            self.rows[label] = row | {"init_channels": self._width(TrainFlags.resolve(row), target)}

    def _network(self, flags: TrainFlags) -> Any:
        return flags.blueprint().build(self.classes, self.shape[0])

    def _width(self, flags: TrainFlags, target: float) -> int:
        def params(width: int) -> int:
            with torch.device("meta"):
                return model.count_params(self._network(replace(flags, init_channels=width)))

        above = bisect.bisect(range(4096), target, lo=3, key=params)
        return min(above - 1, above, key=lambda width: abs(params(width) - target))

    def measure(self) -> None:
        times = {}
        for label, row in self.rows.items():
            flags = TrainFlags.resolve(row | self.device)
            device = utils.choose_device(flags.gpu, flags.device)
            times[label] = latency.milliseconds(self._network(flags), self.shape, device)
        for seed in self.seeds:
            for label, row in self.rows.items():
                result = self.once(train, self.path(label, seed), self.settings(label, seed))
                figures = {"test top1": result["top1"], "channels": row["init_channels"]}
                figures |= {f"{size} (M)": result[size] / 1e6 for size in ("params", "madds")}
                history = read_history(self.path(label, seed))
                figures["training (s)"] = sum(line["seconds"] for line in history)
                self.record(label, seed, row["arch"], figures | {"latency (ms)": times[label]})
        top1 = {label: [run["test top1"] for run in runs] for label, runs in self.figures.items()}
        best = max(top1, key=lambda label: float(np.mean(top1[label])))
        for label in (label for label in top1 if label != best):
            self.remarks.append(
                f"{series.markdown(best)} is ahead of {series.markdown(label)} "
                f"by {_lead(top1[best], top1[label])}."
            )


def _lead(first: list[float], second: list[float]) -> str:
    """A difference of means, and whether it is inside the 95 % interval of the seeds' noise."""
    lead, freedom = np.mean(first) - np.mean(second), 2 * len(first) - 2
    if not freedom:
        return f"{lead:.2f} points; one seed cannot tell whether that is noise"
    error = np.sqrt((np.var(first, ddof=1) + np.var(second, ddof=1)) / len(first))
    noise = groups.student(freedom) * error
    return f"{lead:.2f} points: {'beyond' if lead > noise else 'within'} the noise of ±{noise:.2f}"
