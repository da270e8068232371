"""The whole networks among which `--preset own` chooses, each with its size and its recipe.

All get the same amount of arithmetic, so a smaller network trains for more epochs.
"""

import itertools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import genotypes
import model
import networks
from genotypes import Cell, ResNet
from networks import CONVOLUTION, PLAIN_CNN, RECIPE
from runtime.datasets import Data
from runtime.flags import Settings
from runtime.searches import Member
from runtime.spaces import DARTS, space_of
from search_extras import shortlist
from train_final import FEWEST_STEPS, TrainFlags
from utils import UserError

if TYPE_CHECKING:
    from train_search import SearchFlags

_MACS = 15e6  # for an image of 32x32 pixels, on a CPU, with up to _FEW training images
_FEW, _GPU = 4000, 16  # a GPU's network has so many times the MACs
_SHOWN = 64_000  # images that a training on a CPU sees, unless that is under _EPOCHS[0]
_EPOCHS = 10, 200
_WIDTHS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]  # most fill a processor's vectors
_TRIAL = 3e11  # the most MACs in the forward passes of a finalist's training, on a CPU


class _Design(NamedTuple):
    cell: Cell
    skeleton: str = "plain"
    head: str = "mean"
    depth: int = 1
    size: float = 1  # a multiple of the usual MACs


def _designs(cells: list[Cell], on_gpu: bool) -> list[_Design]:
    """The most promising first. `cells` are those that the evolution has found."""
    if space_of(cells[0]) is DARTS:
        return [_Design(cell, "papers", depth=8 if on_gpu else 5) for cell in cells]
    best, *others = cells
    return [
        _Design(CONVOLUTION),
        _Design(best, "pool3"),
        _Design(CONVOLUTION, "pool3"),
        _Design(ResNet),
        _Design(CONVOLUTION, "pool4", "max"),
        _Design(best, "papers"),
        _Design(CONVOLUTION, "pool3", "max", size=2.25),
        _Design(CONVOLUTION, "pool3", depth=2),
        *map(_Design, others, itertools.cycle(("plain", "pool3"))),
    ]


def is_plain_cnn(member: Member) -> bool:
    return member.cell == CONVOLUTION and PLAIN_CNN.items() <= member.training.items()


class Designer:
    def __init__(self, flags: "SearchFlags", data: Data) -> None:
        self.flags, self.spec, train = flags, data.spec, data.splits["train"]
        self.on_gpu, self.images = train.device.type == "cuda", len(train)
        if "val" in data.catalog.drawn:  # the final training has those images too
            self.images += len(data.splits["val"])
        speed, side = _GPU if self.on_gpu else 1, math.prod(self.spec.shape[1:]) ** 0.5
        self.macs = _MACS * speed * side / 32 * min(16, max(1, self.images / _FEW)) ** 0.5
        shown = max(_SHOWN, _EPOCHS[0] * self.images) * (3 if self.on_gpu else 1)
        self.shown = min(shown, _EPOCHS[1] * self.images)
        self.trial = _TRIAL * speed**2 / (3 if flags.space == "darts" else 1)  # which is slower
        self.limits = 1e6 * (flags.max_params or math.inf), 1e6 * (flags.max_madds or math.inf)

    def finalists(self, members: list[Member], count: int) -> list[Member]:
        """Distinct networks: first the default and then, in nb201, the plain CNN."""
        designs = _designs([member.cell for member in members], self.on_gpu)
        fitted = (self._fitted(one) for one in designs if self._is_in_the_space(one.cell))
        if not (chosen := list(itertools.islice(filter(None, fitted), count))):
            raise UserError("no network is within --max_params and --max_madds, even at width 2")
        if self._is_in_the_space(CONVOLUTION):
            chosen.insert(1, self._member(CONVOLUTION, PLAIN_CNN))
        found: dict[Hashable, Member] = {}
        for one in chosen:
            found.setdefault((shortlist.function(one.cell), *one.training.values()), one)
        return list(found.values())[: max(2, count)]

    def _is_in_the_space(self, cell: Cell) -> bool:
        return {op for *_, op in genotypes.connections(cell)} <= {*self.flags.primitives}

    def fits(self, member: Member) -> bool:
        return member["params"] <= self.limits[0] and member["madds"] <= self.limits[1]

    def _fitted(self, design: _Design) -> Member | None:
        """At the width that comes nearest to its MACs within the limits, if there is one."""
        network: Settings = {"skeleton": design.skeleton, "head": design.head}
        network[space_of(design.cell).depth_flag] = design.depth
        best, gap = None, math.inf
        for width in _WIDTHS:
            member = self._member(design.cell, network | {"init_channels": width})
            off = abs(math.log(member["madds"] / (design.size * self.macs)))
            if off > gap or not self.fits(member):
                break
            best, gap = member, off
        return best

    def _member(self, cell: Cell, network: Settings) -> Member:
        flags, shape = self.flags, self.spec.shape
        training = dict(sorted(network.items())) | RECIPE | {"batch_size": flags.batch_size}
        if flags.space == "darts":
            training |= {"auxiliary": False, "drop_path_prob": 0.0}
        blueprint = TrainFlags.resolve(training | {"arch": str(cell)}).blueprint()
        sizes = model.sizes(blueprint.build(len(self.spec.classes), shape[0]), shape)
        epochs = self.shown / self.images * min(1.5, self.macs / sizes["madds"])
        least = FEWEST_STEPS / max(1, self.images // flags.batch_size)
        training["epochs"] = math.ceil(max(epochs, least))
        steps = training["epochs"] * self.images / flags.batch_size
        training["learning_rate"] = networks.learning_rate(steps)
        training["warmup_epochs"] = math.ceil(training["epochs"] / 6)
        return Member(str(cell), {**sizes}, training)

    def steps(self, member: Member) -> float:
        """Of a finalist's longest training: a quarter of its final one, or less for much data."""
        share = min(1 / 4, self.trial / (self.shown * self.macs))
        return share * member.training["epochs"] * self.images / self.flags.batch_size
