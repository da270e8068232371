"""`experiment.py compare`: several cells, trained by one recipe and at one size."""

import bisect
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

import model
from backends import latency
from experiments import plans, series
from experiments.plans import Plan
from experiments.results import Record, Results, markdown
from genotypes import Cell
from loading import parent_run, reading
from runtime import devices, intervals
from runtime.blueprints import Arch, read_arch
from runtime.presets import Settings
from runtime.run_files import read_history
from runtime.spaces import DARTS, space_of
from train_final import TrainFlags, train
from utils import UserError
from whole_networks.flags import AROUND_THE_CELLS

_BASELINES = ["ResNet", "PlainCNN"]
# The baselines can have no auxiliary head and no drop-path, so by default no row has them.
_DARTS_ONLY: Settings = {"auxiliary": False, "drop_path_prob": 0.0}


def _all_flags() -> Any:
    return TrainFlags.with_extensions()


def complete(plan: Plan, args: Any, rest: list[str]) -> Plan:
    """Add the rows to a new plan. `rest` has the flags of train_final.py."""
    archs = {" ".join(x.split()): _with_its_training(read_arch(x)) for x in args.arch + _BASELINES}
    of_user, training = TrainFlags.parse(None, rest), plan.training or {}
    if twice := [name for name in of_user if training.get(name, of_user[name]) != of_user[name]]:
        raise UserError(f"--{twice[0]} is given both inside and outside --train")
    given = of_user = of_user | training
    if given.get("weights"):
        raise UserError("compare trains from scratch: leave out --weights")
    plans.refuse_untested(given)
    if run := next((arch.run for arch in archs.values() if arch.run), None):
        given = parent_run.image_settings(run, given, TrainFlags) | {"splits_of": run} | given
    first = next(iter(archs.values()))
    shared = _shared_recipe(first, given)
    classes, shape = _dimensions(shared)
    params = model.count_params(shared.blueprint().build(classes, shape[0]))
    rows, used = {}, set()
    for label, arch in archs.items():
        row = _row(arch.cell, shared, given)
        if arch is not first:  # a network that comes with its own skeleton and depth keeps them
            own = (*AROUND_THE_CELLS, space_of(arch.cell).depth_flag)
            row |= {name: arch.training[name] for name in own if name in arch.training}
        flags = _all_flags().resolve(row)
        width = _width(flags, classes, shape[0], args.params * 1e6 if args.params else params)
        row = {"data": flags.data} | row | {"init_channels": width}
        used |= {
            name for name, x in plans.usable(TrainFlags, row).items() if of_user.get(name) == x
        }
        rows[label] = plans.with_absolute_paths(row, flags)
    if unused := sorted(of_user.keys() - used):
        shared.refuse_unused(
            {name: of_user[name] for name in unused}
        )  # which knows most of the reasons
        raise UserError(f"no network of this comparison would use --{unused[0]}: leave it out")
    return replace(plan, rows=rows)


def _with_its_training(arch: Arch) -> Arch:
    """A training's folder stands for its whole network and recipe."""
    training = arch.training | parent_run.network_and_recipe(arch.run, TrainFlags)
    return arch._replace(training=training)


def _shared_recipe(first: Arch, given: Settings) -> Any:
    """Return the flags of the first cell's training, whose recipe all rows get."""
    inherited = parent_run.with_scaled_warm_up(first.training | _DARTS_ONLY, given)
    return _all_flags().resolve(inherited | given | {"arch": str(first.cell)})


def _row(cell: Cell, shared: Any, given: Settings) -> Settings:
    """Return the flags that train a cell by the shared recipe, at a matching depth."""
    space = space_of(cell)
    names = [
        *_all_flags().describing("recipe"),
        *_all_flags().describing("images"),
        "image_size",
        "in_channels",
    ]
    if space is not DARTS:
        names = [name for name in names if name not in _DARTS_ONLY] + [*AROUND_THE_CELLS]
    row = {name: getattr(shared, name) for name in names}
    # Both spaces have three stages of cells, with two reductions between them.
    if shared.space is DARTS:
        depths = {"layers": shared.layers, "num_cells": max(1, (shared.layers - 2) // 3)}
    else:
        depths = {"layers": 3 * shared.num_cells + 2, "num_cells": shared.num_cells}
    row[space.depth_flag] = depths[space.depth_flag]
    not_for_it = {*depths, *AROUND_THE_CELLS} - {space.depth_flag}
    return (
        row | {name: x for name, x in given.items() if name not in not_for_it} | {"arch": str(cell)}
    )


def _width(flags: TrainFlags, classes: int, channels: int, target: float) -> int:
    """Return the width at which a network comes nearest to `target` parameters."""

    def params(width: int) -> int:
        blueprint = replace(flags.blueprint(), init_channels=width)
        with torch.device("meta"):
            return model.count_params(blueprint.build(classes, channels))

    above = bisect.bisect(range(4096), target, lo=3, key=params)
    return min(above - 1, above, key=lambda width: abs(params(width) - target))


def _dimensions(flags: Any) -> tuple[int, tuple[int, ...]]:
    """Return the number of classes and the shape of the images in a training."""
    classes, (channels, *sides) = reading.dimensions(flags, flags.image_size)
    return classes, (flags.in_channels or channels, *sides)


class Comparison(series.Experiment):
    ROW = TrainFlags

    def usual_seeds(self, plan: Plan) -> list[int]:
        return [18, 19, 20]

    def do(self, label: str, seed: int) -> list[Record]:
        row, folder = self.plan.rows[label], self.run_folder(label, seed)
        result = self.once(train, folder, plans.usable(TrainFlags, self.settings(label, seed)))
        figures = {
            "test top1": result["top1"],
            "channels": row["init_channels"],
            "params (M)": result["params"] / 1e6,
            "madds (M)": result["madds"] / 1e6,
            "training (s)": sum(line["seconds"] for line in read_history(folder)),
            "latency (ms)": self._latencies[label],
        }
        return [Record(label, {"seed": seed, "cell": row["arch"]}, figures)]

    def conclusions(self, results: Results) -> list[str]:
        """Compare the best row with each other, once they all have equally many runs."""
        top1 = {label: [x["test top1"] for x in runs] for label, runs in results.rows.items()}
        if len(top1) < len(self.plan.rows) or len(set(map(len, top1.values()))) > 1:
            return []
        best = max(top1, key=lambda label: float(np.mean(top1[label])))
        return [
            f"{markdown(best)} is ahead of {markdown(label)} by {_lead(top1[best], top1[label])}."
            for label in top1
            if label != best
        ]

    @cached_property
    def _latencies(self) -> dict[str, float]:
        rows = {
            label: _all_flags().resolve(row | self.overrides)
            for label, row in self.plan.rows.items()
        }
        classes, shape = _dimensions(next(iter(rows.values())))
        times = {}
        for label, flags in rows.items():
            net: nn.Module = flags.blueprint().build(classes, shape[0])
            device = devices.choose_device(flags.gpu, flags.device)
            times[label] = latency.milliseconds(net, shape, device)
        return times


def _lead(first: list[float], second: list[float]) -> str:
    """Describe the difference of two means, and whether the seeds' noise could explain it."""
    lead = np.mean(first) - np.mean(second)
    if len(first) == 1:
        return f"{lead:.2f} points; one seed cannot tell whether that is noise"
    noise = intervals.margin_of_difference(first, second)
    return f"{lead:.2f} points: {'beyond' if lead > noise else 'within'} the noise of ±{noise:.2f}"
