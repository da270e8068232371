"""The settings of train_search.py. The defaults are the papers' own; presets depart from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cell_files
import spaces
from flags import _LAYERS, _NUM_CELLS, _WIDTH, RunFlags, _is_function, flag
from genotypes import Cell
from operations import OPS
from spaces import SPACES, Space
from utils import UserError

OBJECTIVES = ("accuracy", "novelty", "params", "madds", "latency")
_RESULT_KEYS = """format genotype fitness front finalists verdict folder
    steps seeds val_loss val_top1 val_deviation""".split()
_SUPERNET_ONLY = """decode decode_k bn learning_rate learning_rate_min momentum nesterov
    weight_decay grad_clip cutout cutout_length""".split()


def _words(value: Any) -> list[Any]:
    """Names, in a list or in text with spaces or commas between them; and functions."""
    items = [value] if isinstance(value, str) or callable(value) else value
    lists = ([item] if callable(item) else str(item).replace(",", " ").split() for item in items)
    return list(dict.fromkeys(word for words in lists for word in words))


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass
class SearchFlags(RunFlags):
    algo: str = flag("evnas", "how to breed", choices=("evnas", "nevonas", "random"))
    space: str = flag("darts", "the cells to search among", choices=tuple(SPACES))
    primitives: Any = flag(
        None, "the operations to choose from (default: the space's)", many=True, absent=None
    )
    nodes: int = flag(4, "of a cell, in darts", low=2, high=6, absent=4)
    start_from: Any = flag(
        None, "cells for the first population, as --arch takes them", many=True, absent=None
    )
    preset: str = flag("paper", "a set of defaults", choices=("paper", "fast", "own", "demo"))
    fitness: Any = flag("supernet", "how to score a cell", choices=("supernet", "proxy"))
    objectives: Any = flag(
        "accuracy", f"any of {', '.join(OBJECTIVES)}; accuracy stands for the fitness", many=True
    )
    generations: int = flag(50, "each is one epoch of the supernet", low=1, alias="epochs")
    pop_size: int = flag(50, "individuals a generation", low=2, high=10_000)
    tsize: int | None = flag(
        None, "EvNAS's tournament (default: a fifth of pop_size, 2 or more)", low=1
    )
    mutate_rate: float = flag(0.1, "a row in EvNAS, a gene in NEvoNAS", low=0, high=1)
    no_crossover: bool = flag(False, "a child is one parent, mutated")
    knn: int = flag(5, "the neighbours that novelty is measured against", low=1)
    stale_survivors: bool = flag(False, "NEvoNAS's survivors keep their old scores")
    decode: str = flag(
        "both", "where genes are decoded", choices=("both", "train", "fitness", "none")
    )
    decode_k: float = flag(1.0, "a chosen operation's value when decoded", above=0)
    bn: str = flag("frozen", "BN's statistics when scoring", choices=("frozen", "batch", "running"))
    race: bool = flag(False, "spend the validation images on those still in contention")
    max_params: float | None = flag(None, "the final network's, in millions", above=0)
    max_madds: float | None = flag(None, "the final network's, in millions", above=0)
    final_channels: int | None = flag(
        None, "the final network's width (default: the recipe's)", absent=None, **_WIDTH
    )
    final_layers: int | None = flag(None, "its cells, in darts (likewise)", absent=None, **_LAYERS)
    final_num_cells: int | None = flag(
        None, "its cells a stage, in nb201 (likewise)", absent=None, **_NUM_CELLS
    )
    finalists: int = flag(
        0, "train this many cells afterwards, and let validation choose", low=0, absent=0
    )
    finalist_steps: int | None = flag(
        None, "of a full-length training (default: 500, or 25 epochs if fewer)", low=1, absent=None
    )
    finalist_madds: float | None = flag(
        None,
        "finalists above this many million multiply-adds are trained smaller "
        "(default: 5 on a CPU, else 600)",
        above=0,
        absent=None,
    )
    init_channels: int = flag(16, "the first cell's width, while searching", **_WIDTH)
    layers: int = flag(8, "cells, in darts; two of them reduce", **_LAYERS)
    num_cells: int = flag(5, "cells a stage, in nb201", **_NUM_CELLS)
    train_portion: float = flag(0.5, "of the training images; the rest validate", above=0)
    learning_rate_min: float = flag(0.001, "where the cosine schedule ends", low=0)
    table: str | None = flag(
        None, "look the result up in NAS-Bench-201: see nasbench.py", free=True, path=True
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
        (
            {"preset": "demo"},
            {"dataset": "shapes", "max_images": 1000, "generations": 4, "pop_size": 6}
            | {"init_channels": 8, "layers": 3, "num_cells": 1, "batch_size": 32, "cutout": False}
            | {"train_portion": 0.8, "learning_rate": 0.1, "learning_rate_min": 0.01},
        ),
    ]

    @classmethod
    def resolve(cls, given: dict[str, Any], **facts: Any) -> Self:
        objectives = _words(given.get("objectives") or [])
        if len(objectives) > 1 and any(map(callable, objectives)):
            given = {"algo": "nevonas"} | given
        return super().resolve(given, **facts)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.objectives = _words(self.objectives or [])
        self.primitives = _words(
            SPACES[self.space].primitives if self.primitives is None else self.primitives
        )
        if self.tsize is None:
            self.tsize = max(2, self.pop_size // 5)
        self._check_objectives()
        self._check_space()
        if self.tsize > self.pop_size:
            raise UserError(
                f"a tournament of --tsize {self.tsize} is larger than --pop_size {self.pop_size}"
            )
        if self.train_portion >= 1:
            raise UserError("--train_portion must be below 1, to leave images to validate")
        if self.race and self._fitness != "supernet":
            raise UserError("--race needs --fitness supernet")

    def _check_objectives(self) -> None:
        names = [x for x in (self.fitness, *self.objectives) if isinstance(x, str)]
        if missing := list(filter(_is_function, names)):
            raise UserError(f"that run used the function {missing[0]}: pass it again, from Python")
        if not self.objectives or any(
            x not in OBJECTIVES and not callable(x) for x in self.objectives
        ):
            text = " ".join(map(str, self.objectives))
            raise UserError(f"--objectives takes {', '.join(OBJECTIVES)}, not {text!r}")
        if self.algo == "evnas" and len(self.objectives) > 1:
            raise UserError("EvNAS has one objective; use --algo nevonas for a front of several")

    def _check_space(self) -> None:
        missing = [name for name in self.primitives if name not in OPS]
        if missing and (self._needs_images or self._needs_sizes):
            raise UserError(
                f"the operation {missing[0]!r} is not in operations.OPS, which has {', '.join(OPS)}"
            )
        if not set(self.primitives) - {"none"}:
            raise UserError("--primitives needs an operation other than none")
        if self.start_from is not None:
            one = isinstance(self.start_from, str | Path | Cell)
            cells = [*map(cell_files.load, [self.start_from] if one else self.start_from)]
            if len(cells) > self.pop_size:
                raise UserError(f"--start_from has more cells than --pop_size {self.pop_size}")
            for cell in cells:
                self._space.encode(cell)
            self.start_from = list(map(str, cells))

    def stored(self) -> dict[str, Any]:
        def named(value: Any) -> Any:
            return f"{_name(value)}()" if callable(value) else value

        objectives = list(map(named, self.objectives))
        return super().stored() | {"fitness": named(self.fitness), "objectives": objectives}

    @property
    def depth(self) -> int:
        return getattr(self, SPACES[self.space].depth_flag)

    @property
    def _space(self) -> Space:
        space = SPACES[self.space]
        width = self.final_channels or space.final_size[0]
        depth = getattr(self, f"final_{space.depth_flag}") or space.final_size[1]
        if self.space == "darts" and (self.primitives, self.nodes) != (space.primitives, 4):
            space = spaces._darts(self.primitives, self.nodes)
        elif self.primitives != space.primitives:
            space = spaces._nb201(self.primitives)
        return replace(space, final_size=(width, depth))

    @property
    def _fitness(self) -> Any:
        """Where accuracy is not among the objectives, their first function is the fitness."""
        if "accuracy" in self.objectives or callable(self.fitness):
            return self.fitness
        return next(filter(callable, self.objectives), self.fitness)

    @property
    def _objective_names(self) -> list[str]:
        """As a member has them. A function goes by its name, unless that is taken."""
        names: list[str] = []
        for n, objective in enumerate(self.objectives, 1):
            name = _name(objective) if callable(objective) else objective
            taken = name in (*OBJECTIVES, *_RESULT_KEYS, *names) or not name.isidentifier()
            names.append(f"objective_{n}" if callable(objective) and taken else name)
        return names

    @property
    def _needs_images(self) -> bool:
        return self.finalists > 0 or not callable(self._fitness)

    @property
    def _needs_sizes(self) -> bool:
        asked = {"params", "madds", "latency"}.intersection(self.objectives)
        return bool(asked or self.max_params or self.max_madds)

    def _for_training(self) -> dict[str, Any]:
        """The settings of train_final.py that follow from these, where they are not defaults."""
        names = "dataset", "data", "gpu", "no_flip", "no_crop"
        defaults, depth = RunFlags(), SPACES[self.space].depth_flag
        settings = {n: getattr(self, n) for n in names if getattr(self, n) != getattr(defaults, n)}
        final = {"init_channels": self.final_channels, depth: getattr(self, f"final_{depth}")}
        return settings | {name: size for name, size in final.items() if size}

    def _unused(self, given: dict[str, Any]) -> list[str]:
        """A line for each given setting that the others leave without effect."""
        other_space = ["layers", "final_layers", "nodes"]
        if self.space == "darts":
            other_space = ["num_cells", "final_num_cells"]
        reasons = dict.fromkeys(other_space, f"in the {self.space} space")
        if self._fitness != "supernet":
            reasons |= dict.fromkeys(_SUPERNET_ONLY, "without a supernet")
        if self._fitness != "supernet" and not self.finalists:
            reasons["batch_size"] = "where nothing is trained"
        if callable(self._fitness):
            sizes = "init_channels", SPACES[self.space].depth_flag
            reasons |= dict.fromkeys(sizes, "on a fitness of your own")
        if not self.finalists:
            reasons |= dict.fromkeys(("finalist_steps", "finalist_madds"), "without --finalists")
        if "novelty" not in self.objectives:
            reasons["knn"] = "unless novelty is an objective"
        other_algos = {
            "evnas": ["stale_survivors"],
            "nevonas": ["tsize"],
            "random": ["stale_survivors", "tsize", "mutate_rate", "no_crossover"],
        }
        reasons |= dict.fromkeys(other_algos[self.algo], f"with --algo {self.algo}")
        return [
            f"--{name} has no effect {reasons[name]}" for name in sorted(reasons.keys() & given)
        ]
