"""The flags of train_search.py for single paths, frozen supernets and the baselines."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import evolution
from runtime import presets
from runtime.datasets import Catalog, Data
from runtime.flags import SUPERNET, flag
from runtime.presets import Settings
from runtime.spaces import Space
from search_extras.flags import OF_SUPERNET_TRAINING
from utils import UserError
from weight_sharing import baselines, paths, scoring, trained
from weight_sharing.samplers import SAMPLERS

if TYPE_CHECKING:  # at run time, runtime/flags.py combines the class below with that one
    from search_extras.flags import ExtraSearchFlags
else:
    ExtraSearchFlags = object

_OF_PRETRAINING = ["supernet_epochs", "size_schedule"]
_OF_ALPHA = ["arch_learning_rate", "arch_weight_decay"]
_OF_SCORING = "supernet supernet_image_size val_images score size_weight".split()
_OF_EVOLUTION = """pop_size objectives start_from max_queries max_params max_madds race sampling
    size_weight decode decode_k""".split()


@dataclass
class WeightSharingFlags(ExtraSearchFlags):
    sampling: Any = flag(
        None,
        "run one cell's operations at a time, and choose whose a step trains. population takes "
        "the individuals in turn. The others train the supernet first, and then freeze it: uniform "
        "draws any cell, fair uses each operation once, and by_size draws large ones more often. "
        "(default: every step mixes all operations, as in the papers)",
        SUPERNET,
        metavar="NAME",
    )
    supernet: str | None = flag(
        None,
        "search on the frozen supernet of this earlier search, with its space, data and splits. "
        "It may also be a file with a supernet's state dict.",
        SUPERNET,
        metavar="PATH",
        path=True,
    )
    supernet_epochs: int | None = flag(
        None,
        "the number of epochs that a supernet trains before it is frozen (default: enough for "
        "14,000 steps, but at most 150)",
        SUPERNET,
        low=1,
    )
    size_schedule: float | None = flag(
        None,
        "let the learning rate fall as (1 - t)^g, where g runs from this value for the smallest "
        "cell to its inverse for the largest (default: 0, which is a cosine for all cells)",
        SUPERNET,
        low=0,
    )
    supernet_image_size: int | None = flag(
        None,
        "shrink the supernet's images until their shorter side has at most this many pixels. "
        "Later trainings get the full size.",
        SUPERNET,
        low=8,
    )
    val_images: int | None = flag(
        None, "the most validation images that a supernet uses (default: all)", SUPERNET, low=2
    )
    score: str | None = flag(
        None,
        "a supernet's fitness: the validation accuracy, or the negative of the validation loss "
        "(default: accuracy)",
        SUPERNET,
        choices=("accuracy", "loss"),
    )
    size_weight: float | None = flag(
        None,
        "add a bonus for size to a frozen supernet's fitness. The largest cell gets this many "
        "times the interquartile range of random cells' scores. (default: 0)",
        SUPERNET,
        low=0,
    )
    arch_learning_rate: float | None = flag(
        None, "Adam's learning rate for alpha, in DARTS and GDAS", SUPERNET, above=0
    )
    arch_weight_decay: float | None = flag(
        None, "the weight decay of alpha, in DARTS and GDAS", SUPERNET, low=0
    )

    @classmethod
    def inherited(cls, given: Settings) -> Settings:
        if "supernet" not in given:
            return {}
        settings = trained.settings_of(given["supernet"], given, cls)
        if presets.is_baseline(given.get("algo"), "gdas"):  # whose paths have weights of 1
            settings |= {"decode": "both", "decode_k": 1.0}
        return settings

    def __post_init__(self) -> None:
        if str(self.sampling).endswith("()"):
            raise UserError(
                f"that run used the function {self.sampling}: pass it again, from Python"
            )
        if not (callable(self.sampling) or self.sampling in (None, "population", *SAMPLERS)):
            known = ", ".join(["population", *SAMPLERS])
            raise UserError(f"--sampling must be one of {known}, not {self.sampling!r}")
        super().__post_init__()
        if self.supernet:
            self.supernet = str(Path(self.supernet).resolve())
        if self.preset == "authors" and (self.runs_paths or not self.round_robin):
            raise UserError("--preset authors trains the papers' supernet, by the papers' method")
        if self.learns_alpha and not self.uses_supernet:
            raise UserError(f"--algo {self.algo} needs --fitness supernet")
        if issubclass(self.algorithm_class, baselines.SPOS) and self.objectives[1:]:
            raise UserError(f"--algo {self.algo} has one objective; nevonas takes more")

    # What follows from the flags.

    @property
    def is_baseline(self) -> bool:
        return presets.is_baseline(self.algo, *baselines.BASELINES)

    @property
    def learns_alpha(self) -> bool:
        return presets.is_baseline(self.algo, "darts", "gdas")

    @property
    def algorithm_class(self) -> type[evolution.Algorithm]:
        if self.learns_alpha:
            return evolution.Algorithm  # nothing is bred
        return baselines.BASELINES[self.algo] if self.is_baseline else super().algorithm_class

    @classmethod
    def algorithm_names(cls) -> list[str]:
        return [*super().algorithm_names(), *baselines.BASELINES]

    @property
    def runs_paths(self) -> bool:
        return self.algo == "gdas" if self.learns_alpha else self.sampling is not None

    @property
    def pretrains(self) -> bool:
        """Whether the search trains a supernet first, and then freezes it."""
        return self.uses_supernet and self.scores_are_fixed and not self.supernet

    @property
    def scores_are_fixed(self) -> bool:
        is_frozen = bool(self.supernet) or self.sampling not in (None, "population")
        return super().scores_are_fixed or (is_frozen and not self.learns_alpha)

    @property
    def round_robin(self) -> bool:
        return not (self.scores_are_fixed or self.learns_alpha)

    @property
    def takes_minutes(self) -> bool:
        return super().takes_minutes or self.pretrains

    @property
    def search_space(self) -> Space:
        space = super().search_space
        return paths.with_single_paths(space) if self.runs_paths and self.uses_supernet else space

    def load_data(self, device: torch.device, stored: Catalog | None = None) -> Data | None:
        if self.supernet and self.uses_supernet:
            return trained.load_data(self, device, stored)
        return super().load_data(device, stored)

    def for_supernet(self, data: Data) -> Data:
        if not (self.supernet_image_size or self.val_images or self.runs_paths):
            return data
        return scoring.reduced(data, self.supernet_image_size, self.val_images)

    # What is refused.

    def unused(self) -> dict[str, str]:
        reasons: dict[str, str] = {}
        if not self.learns_alpha:
            reasons |= dict.fromkeys(_OF_ALPHA, "only --algo darts and gdas learn alpha")
        if not self.pretrains:
            reasons |= dict.fromkeys(_OF_PRETRAINING, "no supernet is trained before the search")
        elif self.minutes:
            reasons["supernet_epochs"] = "--minutes sets the length of the training"
        if self.pretrains and self.size_schedule:
            reasons["learning_rate_min"] = "with --size_schedule the learning rate falls to 0"
        if self.runs_paths:
            reasons |= dict.fromkeys(["decode", "decode_k"], "a single path mixes nothing")
        if not self.scores_are_fixed:
            reasons["size_weight"] = "the supernet is not frozen"
        elif self.uses_supernet:
            reasons["race"] = "a frozen supernet scores every cell on the same images"
        if self.score == "loss":
            reasons["race"] = "a race compares accuracies, and not losses"
        if self.supernet:
            reasons |= self._unused_when_frozen()
        if self.learns_alpha:
            reasons |= dict.fromkeys(_OF_EVOLUTION, f"--algo {self.algo} has no population")
        if not self.uses_supernet:
            reasons |= dict.fromkeys(["sampling", *_OF_SCORING], "this search has no supernet")
        return super().unused() | reasons

    def _unused_when_frozen(self) -> dict[str, str]:
        names = {*OF_SUPERNET_TRAINING, "splits_of"}
        if self.learns_alpha:  # whose steps on alpha have augmented batches
            names -= {"cutout", "cutout_length"}
        elif not self.finalists:
            names |= {"batch_size", "accumulate"}
        return dict.fromkeys(sorted(names), "--supernet is frozen, and has its own splits")
