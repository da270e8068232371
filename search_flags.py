"""The settings of train_search.py. The defaults are the papers' own; presets depart from them."""

from dataclasses import dataclass
from typing import Any

from flags import RunFlags, flag
from spaces import SPACES
from utils import UserError

OBJECTIVES = ("accuracy", "novelty", "params", "madds")


@dataclass
class SearchFlags(RunFlags):
    algo: str = flag("evnas", "how to breed", choices=("evnas", "nevonas", "random"))
    space: str = flag("darts", "the cells to search among", choices=tuple(SPACES))
    preset: str = flag("paper", "a set of defaults", choices=("paper", "fast", "demo"))
    fitness: str = flag("supernet", "how to score a cell", choices=("supernet", "proxy"))
    objectives: Any = flag(
        "accuracy", f"any of {', '.join(OBJECTIVES)}; accuracy stands for the fitness", many=True
    )
    generations: int = flag(50, "each is one epoch of the supernet", low=1, alias="epochs")
    pop_size: int = flag(50, "individuals a generation", low=2)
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
    init_channels: int = flag(16, "the first cell's width", low=2)
    layers: int = flag(8, "cells, in darts; two of them reduce", low=3)
    num_cells: int = flag(5, "cells a stage, in nb201", low=1)
    train_portion: float = flag(0.5, "of the training images; the rest validate", above=0)
    learning_rate_min: float = flag(0.001, "where the cosine schedule ends", low=0)
    table: str | None = flag(
        None, "look the result up in NAS-Bench-201: see nasbench.py", free=True
    )

    OVERRIDES = [  # noqa: RUF012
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
            {"preset": "demo"},
            {"dataset": "shapes", "max_images": 1000, "generations": 4, "pop_size": 6}
            | {"init_channels": 8, "layers": 3, "num_cells": 1, "batch_size": 32, "cutout": False}
            | {"train_portion": 0.8, "learning_rate": 0.1, "learning_rate_min": 0.01},
        ),
    ]

    def __post_init__(self) -> None:
        super().__post_init__()
        text = self.objectives if isinstance(self.objectives, str) else " ".join(self.objectives)
        self.objectives = list(dict.fromkeys(text.replace(",", " ").split()))
        if self.tsize is None:
            self.tsize = max(2, self.pop_size // 5)
        for broken, message in (
            (
                not self.objectives or set(self.objectives) - set(OBJECTIVES),
                f"--objectives takes {', '.join(OBJECTIVES)}, not {text!r}",
            ),
            (
                self.algo == "evnas" and len(self.objectives) > 1,
                "EvNAS has one objective; use --algo nevonas for a front of several",
            ),
            (
                self.tsize > self.pop_size,
                f"a tournament of --tsize {self.tsize} is larger than --pop_size {self.pop_size}",
            ),
            (
                self.train_portion >= 1,
                "--train_portion must be below 1, to leave images to validate",
            ),
            (self.race and self.fitness != "supernet", "--race needs --fitness supernet"),
        ):
            if broken:
                raise UserError(message)

    @property
    def depth(self) -> int:
        return getattr(self, SPACES[self.space].depth_flag)
