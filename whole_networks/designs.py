"""The whole networks that --preset own chooses among: their traits, sizes and recipes."""

import itertools
import json
import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import genotypes
import model
from genotypes import Cell
from loading import reading
from runtime.datasets import Data
from runtime.members import Member
from runtime.presets import Settings
from search_extras import shortlist
from train_final import TrainFlags
from utils import UserError
from whole_networks import skeletons
from whole_networks.budget import Budget
from whole_networks.recipe import CONVOLUTION, RECIPE, RESIDUAL

# The widths that a network can have. Most of them fill a processor's vectors.
_WIDTHS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
_FINER_WIDTHS = [5, 10, 14, 20, 28, 40, 56]  # are added where a size is limited, or is an objective
# Rather than go below these widths, a network takes smaller images and a plain stem.
_NARROW, _NARROW_IF_SEPARABLE = 8, 12
_SMALLEST_SIDE = 12  # to which the images are ever shrunk
_AUGMENTATIONS: dict[str, Settings] = {
    "shifts": {},
    "none": {"no_crop": True},
    "cutout": {"cutout": True},  # not in the ladder, but a resumed search may have such networks
}
# The two families of networks, by their stem. At any size, a family takes the first of its
# skeletons that has at least so many multiply-adds, for images of 32 pixels. Which family is better
# depends on the data, so the ladder has both.
FAMILIES = {
    "white": {"pool3": 8e6, "mobile_deep": 1.2e6, "mobile": 0},
    "plain": {"pool4": 0.5e6, "mobile": 0},
}


class Design(NamedTuple):
    """One whole network: a cell, and the other choices about it, which we call its traits."""

    cell: Cell
    skeleton: str
    width: int
    depth: int
    side: int  # the images' shorter side, in pixels
    stem: str
    head: str
    views: bool
    augmentation: str

    @classmethod
    def parse(cls, text: str) -> "Design":
        cell, *traits = json.loads(text)
        return cls(genotypes.parse(cell, any_operation=True), *traits)

    def __str__(self) -> str:
        return json.dumps([str(self.cell), *self[1:]])


class Designs:
    """Fits designs to this data and to the size limits, and gives each its recipe."""

    def __init__(self, flags: Any, data: Data) -> None:
        self.flags, self.data, self.space = flags, data, flags.search_space
        self.members: dict[Hashable, Member] = {}
        self.budget = Budget(flags, data)
        self.limits = 1e6 * (flags.max_params or math.inf), 1e6 * (flags.max_madds or math.inf)
        size_matters = flags.max_params or flags.max_madds or flags.trades_off_cost
        self.widths = sorted(_WIDTHS + _FINER_WIDTHS) if size_matters else _WIDTHS
        side = min(data.spec.shape[1:])
        smaller = [x for x in (side * 3 // 4, side // 2) if x >= _SMALLEST_SIDE]
        self.sides = [side] if flags.image_size or flags.no_crop else [side, *smaller]
        self.usual = self._usual()
        self.default = self._default()

    def _usual(self) -> Design:
        """Return the design that all others start from. It has no size yet."""
        flags, spec = self.flags, self.data.spec
        can_flip = "left-right" in flags.mirrors(spec.shape, spec.mirrors)
        madds_matter = flags.max_madds or {"madds", "latency"}.intersection(flags.objectives)
        usual = Design(
            cell=self._usual_cell(),
            skeleton="pool3",
            width=self.widths[0],
            depth=1,
            side=self.sides[0],
            stem="white",
            head="quarters",
            views=can_flip and not madds_matter,
            augmentation="none" if flags.no_crop else "shifts",
        )
        if flags.space != "darts":
            return usual
        depth = 8 if self.budget.on_gpu else 5
        return usual._replace(skeleton="papers", depth=depth, stem="plain", head="max", views=False)

    def _usual_cell(self) -> Cell:
        """Return our usual cell or, if the space lacks it, one of the last operation alone."""
        for cell in RESIDUAL, CONVOLUTION, genotypes.EvNAS_A:
            with suppress(UserError):
                return genotypes.in_order(self.space.derive(self.space.encode(cell)))
        ranks = np.arange(1.0, len(self.flags.primitives) + 1)
        ranks[[name == "none" for name in self.flags.primitives]] = 0
        return genotypes.in_order(self.space.derive(np.broadcast_to(ranks, self.space.gene_shape)))

    def _default(self) -> Design:
        """Return the usual design at the budget's size, or as near to that as the limits allow."""
        least: Settings = {"skeleton": "mobile", "head": "max"}
        if self.flags.space == "darts":
            least = {"depth": 3}
        madds = self.budget.madds
        default = self.of_family("white", madds) or self.scaled(self.usual._replace(**least), madds)
        if not default:
            raise UserError("no network is within --max_params and --max_madds, even at width 2")
        return default

    # Sizes.

    def of_family(self, stem: str, madds: float) -> Design | None:
        """Return a family's design near this size. In the DARTS space there is only one family."""
        if self.flags.space == "darts":
            return self.scaled(self.usual, madds)
        for skeleton, fewest in FAMILIES[stem].items():
            design = self.scaled(self.usual._replace(skeleton=skeleton, stem=stem), madds)
            if design and self.training_madds(design) >= fewest * self.budget.image_scale:
                return design
        return None

    def scaled(self, design: Design, madds: float) -> Design | None:
        """Do as `near`, but shrink the images and the stem before the network is very narrow."""
        narrow = _NARROW_IF_SEPARABLE if design.skeleton in skeletons.SEPARABLE else _NARROW
        widest = None
        for stem, side in itertools.product(dict.fromkeys([design.stem, "plain"]), self.sides):
            option = self.near(design._replace(stem=stem, side=side), madds)
            if option and option.width >= narrow:
                return option
            if option and (not widest or option.width > widest.width):
                widest = option
        return widest

    def near(self, design: Design, madds: float) -> Design | None:
        """Return the design at the allowed width that comes nearest to `madds`, or None."""
        best, gap = None, math.inf
        for wider in (design._replace(width=width) for width in self.widths):
            off = abs(math.log(self.training_madds(wider) / madds))
            if not self.allows(wider) or off > gap:
                break
            best, gap = wider, off
        return best

    def allowed(self, design: Design) -> Design | None:
        """Return the design, made narrower if the limits need that, or None if no width fits."""
        narrower = [x for x in reversed(self.widths) if x <= design.width]
        return next(filter(self.allows, (design._replace(width=x) for x in narrower)), None)

    def allows(self, design: Design) -> bool:
        if genotypes.is_dead(design.cell):
            return False
        member = self.member(design)
        within = member["params"] <= self.limits[0] and member["madds"] <= self.limits[1]
        is_affordable = self.training_madds(design) <= self.budget.most_madds
        return within and (is_affordable or design.width == self.widths[0])

    def training_madds(self, design: Design) -> float:
        """Return the multiply-adds of a forward pass in training, which sees no second view."""
        return self.member(design._replace(views=False))["madds"]

    # Recipes.

    def member(self, design: Design) -> Member:
        """Return a design's member, with its sizes and flags. Equivalent designs share one."""
        key = shortlist.function_key(design.cell), *design[1:]
        if key not in self.members:
            training = self._network(design) | RECIPE | {"batch_size": self.flags.batch_size}
            training |= _AUGMENTATIONS[design.augmentation]
            member = Member(str(design.cell), {}, training)
            member.figures |= model.sizes(*self.network(member))
            madds = member["madds"] / (2 if design.views else 1)
            training |= self.budget.schedule(madds, design.skeleton in skeletons.SEPARABLE)
            self.members[key] = member
        return self.members[key]

    def _network(self, design: Design) -> Settings:
        settings: Settings = {"init_channels": design.width, self.space.depth_flag: design.depth}
        settings |= {name: getattr(design, name) for name in ("skeleton", "stem", "head", "views")}
        if self.flags.image_size or design.side != self.sides[0]:
            settings["image_size"] = design.side
        if self.flags.space == "darts":
            settings |= {"auxiliary": False, "drop_path_prob": 0.0}
        return settings

    def network(self, member: Member) -> tuple[Any, tuple[int, ...]]:
        """Return a member's untrained network, and the shape of its images."""
        shape = shape_at(self.data, member.training.get("image_size"))
        blueprint = TrainFlags.resolve(member.training | {"arch": member.genotype}).blueprint()
        return blueprint.build(len(self.data.spec.classes), shape[0]), shape

    def steps(self, member: Member) -> int:
        """Return the steps of a member's short training. --finalist_steps scales all of them."""
        steps = self.budget.search_steps(member.training["epochs"])
        if asked := self.flags.finalist_steps:
            of_default = self.budget.search_steps(self.member(self.default).training["epochs"])
            steps = round(asked * steps / of_default, 6)  # so that a rounding error adds no step
        return math.ceil(steps)


def shape_at(data: Data, side: int | None) -> tuple[int, ...]:
    """Return the images' shape in a training with this --image_size."""
    spec = data.spec
    if side in (None, min(spec.shape[1:])):
        return spec.shape
    sides = [x.shape[1:] for x in reading.examples(data.catalog.splits["train"], spec.flatten)]
    return spec.shape[0], *reading.sides_for(sides, side, 0, spec.resize)
