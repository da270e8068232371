"""The settings of train_search.py. The defaults are the papers' own; presets depart from them."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Self

import cell_files
import spaces
from flags import LAYERS, NUM_CELLS, WIDTH, RunFlags, flag
from genotypes import Cell
from operations import OPS
from runtime import UserError, messages
from spaces import SPACES, Space

OBJECTIVES = ("accuracy", "novelty", "params", "madds", "latency")
_FINAL_SIZE = ("final_channels", "final_layers", "final_num_cells")
_SUPERNET_ONLY = """decode decode_k bn learning_rate learning_rate_min momentum nesterov
    weight_decay grad_clip cutout cutout_length crop_padding orthogonal""".split()


def _words(value: Any) -> list[Any]:
    """Names, in a list or in text with spaces or commas between them; and functions."""
    items = [value] if isinstance(value, str) or callable(value) else value
    lists = ([item] if callable(item) else str(item).replace(",", " ").split() for item in items)
    return list(dict.fromkeys(word for words in lists for word in words))


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass
class SearchFlags(RunFlags):
    algo: str = flag("evnas", "the search algorithm", choices=("evnas", "nevonas", "random"))
    space: str = flag("darts", "the search space", choices=tuple(SPACES))
    preset: str = flag("paper", "a set of defaults", choices=("paper", "fast", "own", "demo"))
    fitness: Any = flag("supernet", "how to score a cell", choices=("supernet", "proxy"))
    objectives: Any = flag(
        "accuracy", f"any of {', '.join(OBJECTIVES)}; accuracy stands for the fitness", many=True
    )
    generations: int = flag(50, "each is one epoch of the supernet", low=1, alias="epochs")
    pop_size: int = flag(50, "individuals a generation", low=2, high=10_000)
    tsize: int | None = flag(None, "EvNAS's tournament size (default: pop_size / 5, or 2)", low=1)
    mutate_rate: float = flag(0.1, "a row in EvNAS, a gene in NEvoNAS", low=0, high=1)
    no_crossover: bool = flag(False, "a child is one parent, mutated")
    knn: int = flag(5, "the neighbours that novelty is measured against", low=1)
    stale_survivors: bool = flag(False, "NEvoNAS's survivors keep their old scores")
    decode: str = flag("both", "where to decode", choices=("both", "train", "fitness", "none"))
    decode_k: float = flag(1.0, "a chosen operation's value when decoded", above=0)
    bn: str = flag("frozen", "batch norm when scoring", choices=("frozen", "batch", "running"))
    race: bool = flag(False, "spend the validation images on those still in contention")
    max_params: float | None = flag(None, "a limit on the parameters, in millions", above=0)
    max_madds: float | None = flag(None, "a limit on the MACs, in millions", above=0)
    init_channels: int = flag(16, "the first cell's width, while searching", **WIDTH)
    layers: int = flag(8, "cells, in darts; two of them reduce", **LAYERS)
    num_cells: int = flag(5, "cells a stage, in nb201", **NUM_CELLS)
    train_portion: float = flag(0.5, "of the training images; the rest validate", above=0)
    learning_rate_min: float = flag(0.001, "where the cosine schedule ends", low=0)
    table: str | None = flag(None, "look the result up: see nasbench.py", free=True, path=True)
    _: KW_ONLY
    primitives: Any = flag(None, "the operations to choose from (default: the space's)", many=True)
    nodes: int = flag(4, "the nodes of a cell, in darts", low=2, high=6)
    start_from: Any = flag(None, "cells for the first population, as --arch takes them", many=True)
    final_channels: int | None = flag(None, "the width of the network to be trained", **WIDTH)
    final_layers: int | None = flag(None, "its cells, in darts", **LAYERS)
    final_num_cells: int | None = flag(None, "its cells in each stage, in nb201", **NUM_CELLS)
    final_network: str = flag(
        "papers",
        "any lets the finalists differ in skeleton and size too; --preset own implies it, unless "
        "--table or another --final flag is given",
        choices=("papers", "any"),
    )
    finalists: int = flag(0, "train this many cells, and let the validation images choose", low=0)
    finalist_steps: int | None = flag(
        None, "the steps of a finalist's longest training (default: to suit the data)", low=1
    )
    finalist_madds: float | None = flag(
        None, "shrink finalists to this many million MACs (default: 5 on a CPU, else 600)", above=0
    )

    OVERRIDES = [  # noqa: RUF012
        ({"preset": "own"}, {"algo": "nevonas"}),
        ({"algo": "evnas"}, {"cutout": True}),
        ({"algo": "random"}, {"cutout": True}),
        (
            {"algo": "nevonas"},
            {"pop_size": 20, "mutate_rate": 0.2, "objectives": "accuracy novelty"},
        ),
        ({"space": "nb201"}, {"nesterov": True}),
        ({"algo": "nevonas", "space": "nb201"}, {"batch_size": 256}),
        ({"dataset": "cifar100"}, {"train_portion": 0.8}),
        ({"dataset": "imagenet16-120"}, {"train_portion": 0.8}),
        ({"preset": "fast"}, {"fitness": "proxy", "num_cells": 1, "generations": 30}),
        ({"preset": "fast", "algo": "nevonas"}, {"pop_size": 50}),
        (
            {"preset": "own"},
            {"fitness": "proxy", "num_cells": 1, "generations": 30, "pop_size": 50}
            | {"finalists": 24, "batch_size": 64, "train_portion": 0.8},
        ),
        ({"preset": "own", "final_network": "any"}, {"finalists": 12}),
        (
            {"preset": "demo"},
            {"dataset": "shapes", "max_images": 1000, "generations": 4, "pop_size": 6}
            | {"init_channels": 8, "layers": 3, "num_cells": 1, "batch_size": 32, "cutout": False}
            | {"train_portion": 0.8, "learning_rate": 0.1, "learning_rate_min": 0.01},
        ),
    ]

    @classmethod
    def resolve(cls, given: dict[str, Any], **facts: Any) -> Self:
        asked = given.get("objectives")
        objectives = _words(asked) if isinstance(asked, Iterable) else []
        if len(objectives) > 1 and any(map(callable, objectives)):
            given = {"algo": "nevonas"} | given
        if given.get("preset") == "own" and not any(map(given.get, (*_FINAL_SIZE, "table"))):
            given = {"final_network": "any"} | given
        return super().resolve(given, **facts)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.objectives = _words(self.objectives or [])
        usual = SPACES[self.space].primitives
        self.primitives = _words(usual if self.primitives is None else self.primitives)
        if self.tsize is None:
            self.tsize = max(2, self.pop_size // 5)
        self._check_objectives()
        self._check_space()
        if self.tsize > self.pop_size:
            raise UserError(f"--tsize {self.tsize} is larger than --pop_size {self.pop_size}")
        if self.train_portion >= 1:
            raise UserError("--train_portion must be below 1, to leave images to validate")
        if self.final_network == "any" and any(getattr(self, name) for name in _FINAL_SIZE):
            raise UserError(
                "--final_network any chooses the size: leave out the other --final flags"
            )
        if self.race and self.chosen_fitness != "supernet":
            raise UserError("--race needs --fitness supernet")

    def _check_objectives(self) -> None:
        names = [x for x in (self.fitness, *self.objectives) if isinstance(x, str)]
        if missing := [name for name in names if name.endswith("()")]:
            raise UserError(f"that run used the function {missing[0]}: pass it again, from Python")
        if not self.objectives or not all(x in OBJECTIVES or callable(x) for x in self.objectives):
            text = " ".join(map(str, self.objectives))
            raise UserError(f"--objectives takes {', '.join(OBJECTIVES)}, not {text!r}")
        if self.algo == "evnas" and len(self.objectives) > 1:
            raise UserError("EvNAS has one objective; use --algo nevonas for a front of several")

    def _check_space(self) -> None:
        missing = [name for name in self.primitives if name not in OPS]
        if missing and (self.needs_images or self.needs_sizes):
            known = ", ".join(OPS)
            raise UserError(f"the operation {missing[0]!r} is not in operations.OPS: {known}")
        if not set(self.primitives) - {"none"}:
            raise UserError("--primitives needs an operation other than none")
        if self.start_from is not None:
            one = isinstance(self.start_from, str | Path | Cell)
            cells = [*map(cell_files.load, [self.start_from] if one else self.start_from)]
            if len(cells) > self.pop_size:
                raise UserError(f"--start_from has more cells than --pop_size {self.pop_size}")
            for cell in cells:
                self.search_space.encode(cell)
            self.start_from = list(map(str, cells))

    def stored(self) -> dict[str, Any]:
        def named(value: Any) -> Any:
            return f"{function_name(value)}()" if callable(value) else value

        objectives = list(map(named, self.objectives))
        return super().stored() | {"fitness": named(self.fitness), "objectives": objectives}

    @property
    def depth(self) -> int:
        return getattr(self, SPACES[self.space].depth_flag)

    @property
    def search_space(self) -> Space:
        space = SPACES[self.space]
        width = self.final_channels or space.final_size[0]
        depth = getattr(self, f"final_{space.depth_flag}") or space.final_size[1]
        if self.space == "darts" and (self.primitives, self.nodes) != (space.primitives, 4):
            space = spaces.darts_space(self.primitives, self.nodes)
        elif self.primitives != space.primitives:
            space = spaces.nb201_space(self.primitives)
        return replace(space, final_size=(width, depth))

    @property
    def chosen_fitness(self) -> Any:
        """Where accuracy is not among the objectives, their first function is the fitness."""
        if "accuracy" in self.objectives or callable(self.fitness):
            return self.fitness
        return next(filter(callable, self.objectives), self.fitness)

    @property
    def chooses_network(self) -> bool:
        return self.final_network == "any" and self.finalists > 0

    @property
    def needs_images(self) -> bool:
        return self.finalists > 0 or not callable(self.chosen_fitness)

    @property
    def needs_sizes(self) -> bool:
        asked = {"params", "madds", "latency"}.intersection(self.objectives)
        return bool(asked or self.max_params or self.max_madds)

    def for_training(self) -> dict[str, Any]:
        """The settings of train_final.py that follow from these, where they are not defaults."""
        names = "dataset", "data", "gpu", "groups", "no_flip", "no_crop"
        defaults, depth = RunFlags(), SPACES[self.space].depth_flag
        settings = {n: getattr(self, n) for n in names if getattr(self, n) != getattr(defaults, n)}
        final = {"init_channels": self.final_channels, depth: getattr(self, f"final_{depth}")}
        return settings | {name: size for name, size in final.items() if size}

    def without_effect(self, given: dict[str, Any]) -> list[str]:
        """A line for each given setting that the others leave without effect."""
        other_space = ["layers", "final_layers", "nodes"]
        if self.space == "darts":
            other_space = ["num_cells", "final_num_cells"]
        reasons = dict.fromkeys(other_space, f"in the {self.space} space")
        if self.chosen_fitness != "supernet":
            reasons |= dict.fromkeys(_SUPERNET_ONLY, "without a supernet")
        if self.chosen_fitness != "supernet" and not self.finalists:
            reasons["batch_size"] = "where nothing is trained"
        if callable(self.chosen_fitness):
            sizes = "init_channels", SPACES[self.space].depth_flag
            reasons |= dict.fromkeys(sizes, "on a fitness of your own")
        if not self.finalists:
            reasons |= dict.fromkeys(("finalist_steps", "finalist_madds"), "without --finalists")
        if self.chooses_network:
            reasons["finalist_madds"] = "where the finalists are trained at their real size"
        if "novelty" not in self.objectives:
            reasons["knn"] = "unless novelty is an objective"
        other_algos = {"evnas": ["stale_survivors"], "nevonas": ["tsize"]}
        other_algos["random"] = ["stale_survivors", "tsize", "mutate_rate", "no_crossover"]
        reasons |= dict.fromkeys(other_algos[self.algo], f"with --algo {self.algo}")
        return messages.no_effect(given, reasons)
