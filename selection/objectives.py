"""What a search measures besides the fitness and novelty, and the limits on a network's size."""

import numpy as np
import torch

import search_flags
from backends import latency
from genotypes import Cell
from image_data import Data
from loading import reading
from loops.scoring import CellFitness
from runtime import UserError
from runtime.members import Member
from search_flags import OBJECTIVES, SearchFlags
from spaces import Sizes

_Figures = dict[str, np.ndarray]
_COSTS = ("params", "madds", "latency")
_RESULT_KEYS = """format genotype fitness front finalists verdict folder training
    steps seeds val_loss val_top1 val_deviation""".split()


class Objectives:
    def __init__(self, flags: SearchFlags, data: Data | None, device: torch.device) -> None:
        self.space = space = flags.search_space
        if data:
            self.sizes = Sizes(space, len(data.spec.classes), data.final_shape)
        elif flags.needs_sizes:
            self.sizes = Sizes(space, *reading.dimensions(flags))
        self.limits = np.array([flags.max_params or np.inf, flags.max_madds or np.inf]) * 1e6
        self.limited = bool(np.isfinite(self.limits).any())
        if flags.chooses_network:  # its width is then fitted to the limits, whatever the cell
            self.limited = False

        def milliseconds(cell: Cell) -> float:
            return latency.milliseconds(self.sizes.network(cell), self.sizes.image_shape, device)

        self.names: list[str] = []  # as a member has them
        self.measures: dict[str, CellFitness] = {}
        for n, objective in enumerate(flags.objectives, 1):
            name = search_flags.function_name(objective) if callable(objective) else objective
            taken = name in (*OBJECTIVES, *_RESULT_KEYS, *self.names) or not name.isidentifier()
            self.names.append(name := f"objective_{n}" if callable(objective) and taken else name)
            if callable(function := milliseconds if name == "latency" else objective):
                self.measures[name] = CellFitness(flags, device, name, function)

    def check_limits(self, known: list[np.ndarray]) -> None:
        """Some cell must be within them, and so must those that the search starts from."""
        width, depth = self.space.final_size
        at = f"at --final_channels {width} --final_{self.space.depth_flag} {depth}"
        if ((least := self.sizes.smallest()) > self.limits).any():
            params, madds = np.ceil(least) / 1e6
            raise UserError(
                f"no cell is within the size limit {at}: the smallest has {params} M parameters "
                f"and {madds} M multiply-adds"
            )
        for genes in (genes for genes in known if (self.sizes(genes) > self.limits).any()):
            raise UserError(f"--start_from {self.space.derive(genes)} is over the size limit {at}")

    def members(self, genes: np.ndarray, cells: list[Cell], figures: _Figures) -> list[Member]:
        """With these figures, and the others that the objectives and limits need."""
        figures |= {name: measure.score_cells(cells) for name, measure in self.measures.items()}
        if self.limited or {"params", "madds"} & set(self.names):
            figures["params"], figures["madds"] = np.array([*map(self.sizes, genes)], np.int64).T
        rows = [{name: x[n].item() for name, x in figures.items()} for n in range(len(cells))]
        return list(map(Member, map(str, cells), rows))

    def of(self, members: list[Member]) -> np.ndarray:
        """(members, objectives). All are maximised, so costs are negative.

        A member that is ruled out is last in each.
        """
        names = ["fitness" if name == "accuracy" else name for name in self.names]
        scores = np.array([[-m[x] if x in _COSTS else m[x] for x in names] for m in members], float)
        allowed = np.array([not member.ruled_out for member in members])
        worst = scores[allowed].min(0, initial=0)
        return np.where(allowed[:, None], scores, worst - abs(worst) - 1)
