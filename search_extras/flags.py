"""The flags of train_search.py that go beyond the papers, and which of them fit together."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import evolution
import utils
from genotypes import Cell
from runtime import datasets, extensions, presets
from runtime.blueprints import read_arch
from runtime.datasets import Catalog, Data
from runtime.flags import FINALISTS, LIMITS, SEARCH, flag
from runtime.members import COSTS
from runtime.presets import Settings
from runtime.run_flags import LAYERS, NUM_CELLS, WIDTH
from runtime.spaces import SPACES, Space
from search_extras import algorithms, authors
from utils import UserError

if TYPE_CHECKING:  # at run time, runtime/flags.py combines the class below with SearchFlags
    from train_search import SearchFlags
else:
    SearchFlags = object

_OBJECTIVES = ("accuracy", "novelty", *COSTS)
# The keys of result.json and of a member, which a user's objective must not take as its name.
_RESERVED = """format genotype fitness front finalists verdict shortfall folder training
    steps seeds val_loss val_top1 val_deviation""".split()
OF_SUPERNET_TRAINING = """learning_rate learning_rate_min momentum nesterov weight_decay grad_clip
    orthogonal cutout cutout_length""".split()
_OF_SUPERNET = ["decode", "decode_k", "bn", *OF_SUPERNET_TRAINING]
_ON_NETWORKS = ("supernet", "proxy", "synflow", "naswot")  # the fitnesses that run a network
OWN_FITNESSES = (*_ON_NETWORKS, "params", "training")  # any other name is a table's column
_OF_ANY_TRAINING = "batch_size accumulate precision no_amp eval_batch_size".split()
_OF_IMAGES = "max_images image_size train_portion splits_of mirror backend dry_run".split()
# The search that chooses among cells for the papers' network by training them.
_CHOOSING_CELLS = """--preset fast --algo nevonas --finalists 24 --keep_fittest --batch_size 64
    --train_portion 0.8""".split()


@dataclass
class ExtraSearchFlags(SearchFlags):
    fitness: Any = flag(
        "supernet",
        "how a cell is scored: supernet (validation accuracy with shared weights), proxy (a "
        "formula that needs no training), the usual such scores synflow, naswot and params, or "
        "the name of a column of --table. --preset own uses "
        "training (validation accuracy after a short training).",
        SEARCH,
    )
    table: str | None = flag(
        None,
        "a table of trained cells, such as NAS-Bench-201. The result is looked up in it, but the "
        "search reads only the columns that --fitness or --objectives name.",
        SEARCH,
        metavar="FILE",
        path=True,
        on_resume="free",
    )
    minimise: Any = flag(
        None,
        "the columns of --table in which lower is better (default: those whose names say that "
        "they hold errors, losses or costs)",
        SEARCH,
        metavar="COLUMN",
        many=True,
        alias="minimize",
    )
    maximise: Any = flag(
        None,
        "the columns of --table in which higher is better (default: those whose names say that "
        "they hold accuracies or scores)",
        SEARCH,
        metavar="COLUMN",
        many=True,
        alias="maximize",
    )
    start_from: Any = flag(
        None,
        "cells to put into the first population: published names, cells as text, or files",
        SEARCH,
        metavar="CELL",
        many=True,
    )
    race: bool = flag(
        False,
        "score on the supernet faster, by successive halving: after each part of the validation "
        "images, the worse half of the candidates drops out",
        SEARCH,
    )
    max_queries: int | None = flag(
        None,
        "end the search once it has scored this many distinct cells",
        SEARCH,
        low=1,
        on_resume="amend",
    )
    minutes: float | None = flag(
        None,
        "the time that --preset own or single_path may search for",
        SEARCH,
        above=0,
        on_resume="amend",
    )

    max_params: float | None = flag(
        None, "the most parameters that the trained network may have, in millions", LIMITS, above=0
    )
    max_madds: float | None = flag(
        None,
        "the most multiply-adds per image that the trained network may have, in millions",
        LIMITS,
        above=0,
    )
    final_channels: int | None = flag(
        None,
        "the --init_channels with which the result will be trained. Size limits, costs and "
        "finalists refer to that network. (default: train_final.py's)",
        LIMITS,
        **WIDTH,
    )
    final_layers: int | None = flag(
        None,
        "the --layers with which a DARTS cell will be trained (default: train_final.py's)",
        LIMITS,
        **LAYERS,
    )
    final_num_cells: int | None = flag(
        None,
        "the --num_cells with which a NAS-Bench-201 cell will be trained (default: "
        "train_final.py's)",
        LIMITS,
        **NUM_CELLS,
    )

    finalists: int = flag(
        0,
        "after the evolution, train this many cells briefly, and return the one that validates "
        "best. With --preset own, it is the most networks that the search trains.",
        FINALISTS,
        low=0,
        on_resume="amend",
    )
    finalist_steps: int | None = flag(
        None,
        "the steps of a finalist's longest training or, with --preset own, of the default "
        "network's short training (default: chosen from the number of images)",
        FINALISTS,
        low=1,
        on_resume="amend",
    )
    finalist_madds: float | None = flag(
        None,
        "train the finalists in a network that is shrunk to at most this many million "
        "multiply-adds (default: 5 on a CPU, and 600 on a GPU)",
        FINALISTS,
        above=0,
        on_resume="amend",
    )
    keep_fittest: bool = flag(
        False,
        "keep the cell with the best fitness as the result, unless another finalist beats it by "
        "more than the noise. The result then also passes its size and batch size to "
        "train_final.py.",
        FINALISTS,
    )

    @classmethod
    def amended(cls, stored: Settings, given: Settings) -> Settings:
        """A new budget brings the generations that it takes to spend it."""
        budget = given.get("max_queries")
        if isinstance(budget, int) and budget != stored["max_queries"]:
            enough = max(stored["generations"], presets.GENERATIONS_PER_QUERY * budget)
            stored = stored | {"generations": enough}
        return super().amended(stored, given)

    # What follows from the flags.

    @property
    def algorithm_class(self) -> type[evolution.Algorithm]:
        known = evolution.ALGORITHMS | algorithms.ALGORITHMS | {"ladder": algorithms.Ladder}
        if self.algo not in known:
            names = ", ".join(self.algorithm_names())
            raise UserError(f"--algo must be one of {names}, not {self.algo!r}")
        return evolution.ALGORITHMS.get(self.algo) or known[self.algo]

    @classmethod
    def algorithm_names(cls) -> list[str]:
        """Return the names of the algorithms that search for a cell."""
        return list(evolution.ALGORITHMS | algorithms.ALGORITHMS)

    @property
    def chosen_fitness(self) -> Any:
        """--fitness or, if accuracy is not among the objectives, their first function."""
        return presets.fitness_of(vars(self))

    @property
    def uses_supernet(self) -> bool:
        return self.chosen_fitness == "supernet"

    @property
    def scores_are_fixed(self) -> bool:
        return not self.uses_supernet

    @property
    def takes_minutes(self) -> bool:
        return self.preset == "own"

    @property
    def needs_images(self) -> bool:
        return self.finalists > 0 or self.chosen_fitness in _ON_NETWORKS

    @property
    def needs_sizes(self) -> bool:
        return bool(self.max_params or self.max_madds or {*COSTS}.intersection(self.objectives))

    @property
    def builds_networks(self) -> bool:
        return self.needs_images or self.needs_sizes or self.chosen_fitness == "params"

    @property
    def objective_names(self) -> list[str]:
        """A function goes by its own name, unless that is taken or it has none."""
        names = super().objective_names
        for n, objective in enumerate(self.objectives):
            if callable(objective):
                name = getattr(objective, "__name__", type(objective).__name__)
                is_free = name.isidentifier() and name not in (*_OBJECTIVES, *_RESERVED, *names)
                names[n] = name if is_free else f"objective_{n + 1}"
        return names

    @property
    def table_objectives(self) -> dict[str, str]:
        """The objectives that are columns of --table, each with its column's name."""
        names = (x for x in self.objectives if isinstance(x, str) and x not in _OBJECTIVES)
        return {name: name.removeprefix("table:").lower() for name in names}

    @property
    def fitness_column(self) -> str | None:
        """The column of --table that is the fitness, if one is."""
        fitness = self.chosen_fitness
        is_column = isinstance(fitness, str) and fitness not in OWN_FITNESSES
        return fitness.removeprefix("table:").lower() if is_column else None

    @property
    def searched_columns(self) -> list[str]:
        """The columns of --table that the search reads."""
        return [*filter(None, [self.fitness_column]), *self.table_objectives.values()]

    def minimises(self, column: str) -> bool:
        from loading import score_columns

        return score_columns.is_minimised(column.lower(), self.minimise, self.maximise)

    @property
    def minimised_objectives(self) -> list[str]:
        columns = self.table_objectives.items()
        return [*COSTS, *(name for name, column in columns if self.minimises(column))]

    @property
    def trades_off_cost(self) -> bool:
        return any(name in self.minimised_objectives for name in self.objective_names)

    @property
    def search_space(self) -> Space:
        space = super().search_space
        width, depth = space.final_size
        given = self._final_size()
        size = given.get("init_channels", width), given.get(space.depth_flag, depth)
        return replace(space, final_size=size)

    def _final_size(self) -> Settings:
        """Return the given width and depth of the network to be trained, as its flags."""
        depth_flag = SPACES[self.space].depth_flag
        size = {"init_channels": self.final_channels}
        size[depth_flag] = getattr(self, f"final_{depth_flag}")
        return {name: value for name, value in size.items() if value}

    def for_training(self) -> Settings:
        return super().for_training() | self._final_size()

    def for_result(self) -> Settings:
        """Return the flags that result.json passes on to train_final.py with a trained winner."""
        settings = self.for_training() | {"batch_size": self.batch_size}
        return {name: x for name, x in settings.items() if name not in ("dataset", "data", "gpu")}

    def load_data(self, device: torch.device, stored: Catalog | None = None) -> Data | None:
        if not self.needs_images:
            return None
        if self.preset == "authors" and not stored:
            stored = authors.splits(self)
        full_size = self.preset == "own"
        request = datasets.DataRequest(self.space, stored, self.train_portion, full_size=full_size)
        return datasets.load(self, device, request)

    # What is refused.

    def unused(self) -> dict[str, str]:
        reasons: dict[str, str] = {}
        if not self.uses_supernet:
            reasons |= dict.fromkeys(_OF_SUPERNET, "this search trains no supernet")
        if self.chosen_fitness not in _ON_NETWORKS:
            sizes = ["init_channels", "layers", "num_cells"]
            reasons |= dict.fromkeys(sizes, "this fitness runs no network")
        if not (self.uses_supernet or self.finalists):
            reasons |= dict.fromkeys(_OF_ANY_TRAINING, "this search trains no network")
            if self.named_set:  # a later training inherits the flips only of a user's images
                reasons["mirror"] = "this search trains no network"
        if not self.needs_images:
            reasons |= dict.fromkeys(_OF_IMAGES, "this search reads no images")
        if self.fitness is not self.chosen_fitness:
            reasons["fitness"] = "accuracy, which stands for it, is not among the --objectives"
        if not self.finalists:
            of_finalists = ["finalist_steps", "finalist_madds", "keep_fittest"]
            reasons |= dict.fromkeys(of_finalists, "there are no --finalists")
        for name in "minimise", "maximise":
            if unread := set(getattr(self, name) or []) - set(self.searched_columns):
                reasons[name] = f"neither --fitness nor --objectives names {min(unread)}"
        depth_flag = SPACES[self.space].depth_flag
        for name in {"final_layers", "final_num_cells"} - {f"final_{depth_flag}"}:
            reasons[name] = f"the depth in the {self.space} space is --final_{depth_flag}"
        if self.preset == "own":
            chosen = ["init_channels", "layers", "num_cells", "finalist_madds", "crop_padding"]
            reasons |= dict.fromkeys(chosen, "--preset own chooses each network's size and recipe")
            reasons["keep_fittest"] = "--preset own keeps its default network instead"
            if self.max_queries:
                reasons["finalists"] = "--max_queries sets the number of networks"
        arguments = self.algorithm_class.arguments()
        return super().unused() | {k: x for k, x in reasons.items() if k not in arguments}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_objectives()
        if self.preset == "own":
            self._check_whole_networks()
        else:
            self._check_fitness_of_cells()
        self._check_budget()
        if self.table:
            extensions.need("nasbench.py", "--table")
            extensions.need("loading/", "--table")
        self._check_columns()
        if "latency" in self.objectives:
            extensions.need("backends/", "--objectives latency")
        if self.start_from:
            self.start_from = self._cells_to_start_from()

    def _check_objectives(self) -> None:
        names = [x for x in (self.fitness, *self.objectives) if isinstance(x, str)]
        if missing := [name for name in names if name.endswith("()")]:
            raise UserError(f"that run used the function {missing[0]}: pass it again, from Python")
        for name in self.table_objectives:
            if not self.table:
                known = f"{', '.join(_OBJECTIVES)} or a column of --table"
                raise UserError(f"--objectives takes {known}, not {name!r}")
            if name in _RESERVED:
                raise UserError(f"{name} has a meaning in a run's files: write table:{name}")
        if self.algo == "regularized" and len(self.objectives) > 1:
            raise UserError("--algo regularized has one objective; nevonas and surrogate take more")
        fitness = self.chosen_fitness
        is_ablation = self.objectives == ["novelty"] and not callable(fitness)  # NEvoNAS has it
        if not ({"accuracy", fitness} & {*self.objectives} or is_ablation or self.resume):
            raise UserError(
                "no objective selects on the fitness: add accuracy, which stands for it"
            )

    def _check_columns(self) -> None:
        for name in "minimise", "maximise":
            columns = getattr(self, name) or []
            columns = [columns] if isinstance(columns, str) else columns
            setattr(self, name, [str(column).lower() for column in columns] or None)
        if both := set(self.minimise or []) & set(self.maximise or []):
            raise UserError(f"{min(both)} is in both --minimise and --maximise")

    def _check_whole_networks(self) -> None:
        extensions.need("whole_networks/", "--preset own")
        extensions.need("loading/", "--preset own")
        of_cells = ["table", "final_channels", "final_layers", "final_num_cells"]
        conflicts = [f"--{name}" for name in of_cells if getattr(self, name)]
        if self.chosen_fitness != "training":
            conflicts.append("another fitness than --fitness training")
        if not self.finalists:
            conflicts.append("--finalists 0")
        if self.race:
            conflicts.append("--race")
        if self.algo != "ladder" or "novelty" in self.objectives:
            breeding = "novelty as an objective" if self.algo == "ladder" else f"--algo {self.algo}"
            raise UserError(f"--preset own breeds no networks: leave out {breeding}")
        if conflicts:
            raise UserError(
                f"--preset own chooses whole networks, and cannot go with {conflicts[0]}. "
                "To choose a cell for the papers' network by training, use: "
                f"{utils.command('train_search', *_CHOOSING_CELLS)}"
            )

    def _check_fitness_of_cells(self) -> None:
        fitness = self.chosen_fitness
        if fitness == "training":
            raise UserError("--fitness training needs --preset own")
        if self.algo == "ladder" and "ladder" not in evolution.ALGORITHMS:
            raise UserError("--algo ladder needs --preset own")
        if not (callable(fitness) or fitness in OWN_FITNESSES or self.table):
            raise UserError(
                f"--fitness must be {', '.join(_ON_NETWORKS)}, params or a column of --table, "
                f"not {fitness!r}"
            )
        if self.preset == "authors" and (self.race or not self.uses_supernet):
            raise UserError("--preset authors scores with a supernet, and does not --race")
        if self.race and not self.uses_supernet:
            raise UserError("--race needs --fitness supernet")

    def _check_budget(self) -> None:
        if self.minutes and not self.takes_minutes:
            raise UserError("--minutes needs --preset own or single_path")
        if self.max_queries and not self.scores_are_fixed:
            raise UserError(
                "--max_queries needs a --fitness whose scores are fixed, such as a table's or a "
                "frozen --supernet's: a supernet's scores change as it trains"
            )
        cells = len(self.primitives) ** 6
        if self.space == "nb201" and (self.max_queries or 0) > cells:
            raise UserError(f"--max_queries {self.max_queries} is more than the {cells:,} cells")

    def _cells_to_start_from(self) -> list[str]:
        """Return the text of each cell of --start_from."""
        is_one = isinstance(self.start_from, str | Path | Cell)
        cells = [
            read_arch(arch).cell for arch in ([self.start_from] if is_one else self.start_from)
        ]
        if len(cells) > self.pop_size and self.preset != "own":
            raise UserError(f"--start_from has more cells than --pop_size {self.pop_size}")
        for cell in cells:
            self.search_space.encode(cell)  # which refuses a cell that is not in the space
        return list(map(str, cells))
