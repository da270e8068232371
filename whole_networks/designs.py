"""The whole networks that --preset own evolves: their genes, their sizes and their recipes."""

import itertools
import json
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import genotypes
import model
from genotypes import Cell, Genotype201
from loading import reading
from runtime.datasets import Data
from runtime.members import Member
from runtime.presets import Settings
from search_extras import algorithms, gaussian_process, shortlist
from train_final import TrainFlags
from utils import UserError
from whole_networks import skeletons
from whole_networks.budget import Budget
from whole_networks.recipe import CONVOLUTION, RECIPE, RESIDUAL

# The widths that a network can have. Most of them fill a processor's vectors.
_WIDTHS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
_FINER_WIDTHS = [5, 10, 14, 20, 28, 40, 56]  # are added where a size is limited, or is an objective
_NARROW = 8  # rather than go below this width, a network takes smaller images and a plain stem
_NARROW_IF_SEPARABLE = 12
# The usual skeleton at a size is the first of these that has at least so many multiply-adds, for
# images of 32 pixels. docs/measurements.md compares them.
_SKELETON_BY_SIZE = {"pool3": 8e6, "mobile_deep": 1.2e6, "mobile": 0}
_SMALLEST_SIDE = 12  # to which the images are ever shrunk
_AUGMENTATIONS: dict[str, Settings] = {
    "shifts": {},
    "none": {"no_crop": True},
    "cutout": {"cutout": True},
}
_ORDERED = ("width", "depth", "side")  # the traits that mutate to a neighbouring value
_HALVINGS = 8  # with a cost, the first population has networks of 1/2, 1/4, ... the default's size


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

    def __str__(self) -> str:
        return json.dumps([str(self.cell), *self[1:]])


class Designs:
    """The search space of whole networks, with the methods of `algorithms.CellOperators`.

    An individual's genes are the cell's rows, and then one row for each trait. The first number of
    that row chooses the trait's value.
    """

    def __init__(self, flags: Any, data: Data) -> None:
        self.flags, self.data, self.space = flags, data, flags.search_space
        self.cells = algorithms.CellOperators(self.space.gene_shape, flags.primitives)
        self.members: dict[Hashable, Member] = {}
        self.budget = Budget(flags, data)
        self.limits = 1e6 * (flags.max_params or math.inf), 1e6 * (flags.max_madds or math.inf)
        self.choices = self._choices()
        self.cell_rows = math.prod(self.space.gene_shape[:-1])
        self.gene_shape = self.cell_rows + len(self.choices), len(flags.primitives)
        usual = {name: options[0] for name, options in self.choices.items()}
        self.usual = Design(self._usual_cell(), **usual)
        self.default = self._default()
        # A separable network is far wider than a dense one of its size.
        widest = max(_NARROW, (4 if self._size_matters() else 2) * self.default.width)
        self.choices["width"] = [x for x in self.choices["width"] if x <= widest]

    def _size_matters(self) -> bool:
        return bool(self.flags.max_params or self.flags.max_madds or self.flags.trades_off_cost)

    def _choices(self) -> dict[str, list[Any]]:
        """Return the values that each trait can have, with the usual one first."""
        flags, spec = self.flags, self.data.spec
        side = min(spec.shape[1:])
        smaller = [x for x in (side * 3 // 4, side // 2) if x >= _SMALLEST_SIDE]
        choices: dict[str, list[Any]] = {
            "skeleton": list(dict.fromkeys(["pool3", *skeletons.SKELETONS, "papers"])),
            "width": sorted(_WIDTHS + _FINER_WIDTHS) if self._size_matters() else _WIDTHS,
            "depth": [1, 2, 3],
            "side": [side] if flags.image_size or flags.no_crop else [side, *smaller],
            "stem": ["white", "plain", "standard"],
            "head": ["quarters", "mean", "max"],
            "views": [False],
            "augmentation": ["none"] if flags.no_crop else list(_AUGMENTATIONS),
        }
        if flags.trades_off_cost:
            # A short training does better without the random crop, even where a full one does
            # worse. A front is taken from short trainings alone, so it would be misled.
            choices["augmentation"] = choices["augmentation"][:1]
        if "left-right" in flags.mirrors(spec.shape, spec.mirrors):
            madds_matter = flags.max_madds or {"madds", "latency"}.intersection(flags.objectives)
            choices["views"] = [False, True] if madds_matter else [True]
        if flags.space == "darts":
            choices |= {"skeleton": ["papers"], "stem": ["plain"], "head": ["max"]}
            choices |= {"views": [False], "depth": [8, 5, 11] if self.budget.on_gpu else [5, 3, 8]}
        return choices

    def _usual_cell(self) -> Cell:
        """Return our usual cell or, if the space lacks it, one of the last operation alone."""
        for cell in RESIDUAL, CONVOLUTION, genotypes.EvNAS_A:
            with suppress(UserError):
                return self.cells.read(self.space.encode(cell))
        ranks = np.arange(1.0, len(self.flags.primitives) + 1)
        ranks[[name == "none" for name in self.flags.primitives]] = 0
        return self.cells.read(np.broadcast_to(ranks, self.space.gene_shape))

    def _default(self) -> Design:
        """Return the usual design or, if the limits rule it out, one with a smaller skeleton."""
        least = {"head": self.choices["head"][-1], "depth": min(self.choices["depth"])}
        smaller = (self.usual._replace(skeleton=x, **least) for x in self.choices["skeleton"])
        if usual := self.usual_at(self.budget.madds):
            return usual
        for design in smaller:
            if scaled := self._scaled(design, self.budget.madds):
                return scaled
        raise UserError("no network is within --max_params and --max_madds, even at width 2")

    # Genes, and what the algorithms do with designs.

    def read(self, genes: np.ndarray) -> Design:
        cell = self.cells.read(genes[: self.cell_rows].reshape(self.space.gene_shape))
        traits = {}
        for name, gene in zip(self.choices, genes[self.cell_rows :, 0], strict=True):
            options = self.choices[name]
            traits[name] = options[min(int(gene * len(options)), len(options) - 1)]
        return self._tidy(Design(cell, **traits))

    def genes(self, design: Design) -> np.ndarray:
        genes = np.zeros(self.gene_shape)
        genes[: self.cell_rows] = self.cells.genes(design.cell).reshape(self.cell_rows, -1)
        for row, (name, options) in enumerate(self.choices.items(), self.cell_rows):
            if (value := getattr(design, name)) in options:  # or else `_tidy` has set it
                genes[row, 0] = (options.index(value) + 0.5) / len(options)
        return genes

    def _tidy(self, design: Design) -> Design:
        """Give genes that have no effect one fixed value, so that one network has one text."""
        cell = design.cell
        if isinstance(cell, Genotype201) and "none" in self.flags.primitives:
            live = {edge[1:3]: edge[3] for edge in genotypes.live_connections(cell)}
            ops = tuple(live.get(edge, "none") for edge in genotypes.EDGES_201)
            design = design._replace(cell=Genotype201(ops))
        if design.skeleton == "papers":
            return design._replace(stem="plain", head="max", views=False)
        return design

    def mutated(self, design: Design, rng: Generator) -> Design:
        """Return the design with one change. A size moves to the next one up or down."""
        names = ["cell", *(name for name, options in self.choices.items() if len(options) > 1)]
        if (name := names[rng.integers(len(names))]) == "cell":
            return self._tidy(design._replace(cell=self.cells.mutated(design.cell, rng)))
        value, options = getattr(design, name), sorted(self.choices[name])
        if name in _ORDERED:
            options = options[max(0, options.index(value) - 1) : options.index(value) + 2]
        others = [x for x in options if x != value]
        return self._tidy(design._replace(**{name: others[rng.integers(len(others))]}))

    def crossed(self, first: Design, second: Design, rng: Generator) -> Design:
        pairs = zip(first[1:], second[1:], strict=True)
        traits: list[Any] = [pair[rng.integers(2)] for pair in pairs]
        child = Design(self.cells.crossed(first.cell, second.cell, rng), *traits)
        return self.read(self.genes(child))

    def parsed(self, text: str) -> Design:
        cell, *traits = json.loads(text)
        return Design(self.cells.parsed(cell), *traits)

    def items(self, design: Design) -> gaussian_process.Items:
        """Return the features for the surrogate: those of the cell, with the traits in each view.

        A size has one feature for every size up to it, so that near sizes share more features.
        """
        traits = []
        for name, options in self.choices.items():
            value = getattr(design, name)
            reached = [x for x in options if x <= value] if name in _ORDERED else [value]
            traits += [f"{name} {x}" for x in reached]
        return tuple(view + traits for view in self.cells.items(design.cell))

    # Sizes.

    def allows(self, design: Design) -> bool:
        if genotypes.is_dead(design.cell):
            return False
        member = self.member(design)
        within = member["params"] <= self.limits[0] and member["madds"] <= self.limits[1]
        return within and (
            design.width == _WIDTHS[0] or self.training_madds(design) <= self.budget.most_madds
        )

    def allowed(self, design: Design) -> Design | None:
        """Return the design, made narrower if the limits need that, or None if no width fits."""
        narrower = [x for x in reversed(self.choices["width"]) if x <= design.width]
        return next(filter(self.allows, (design._replace(width=x) for x in narrower)), None)

    def training_madds(self, design: Design) -> float:
        """Return the multiply-adds of a forward pass in training, which sees no second view."""
        return self.member(design._replace(views=False))["madds"]

    def near(self, design: Design, madds: float) -> Design | None:
        """Return the design at the allowed width that comes nearest to `madds`, or None."""
        best, gap = None, math.inf
        for width in self.choices["width"]:
            wider = self._tidy(design._replace(width=width))
            if (
                not self.allows(wider)
                or (off := abs(math.log(self.training_madds(wider) / madds))) > gap
            ):
                break
            best, gap = wider, off
        return best

    def _scaled(self, design: Design, madds: float) -> Design | None:
        """Do as `near`, but shrink the images and the stem before the network is very narrow."""
        ways = itertools.product(dict.fromkeys([design.stem, "plain"]), self.choices["side"])
        options = [self.near(design._replace(stem=stem, side=side), madds) for stem, side in ways]
        narrow = _NARROW_IF_SEPARABLE if design.skeleton in skeletons.SEPARABLE else _NARROW
        return max(filter(None, options), key=lambda one: min(one.width, narrow), default=None)

    def usual_at(self, madds: float) -> Design | None:
        """Return the usual design near this size, with the skeleton that suits the size."""
        if self.flags.space == "darts":
            return self._scaled(self.usual, madds)
        for skeleton, fewest in _SKELETON_BY_SIZE.items():
            design = self._scaled(self.usual._replace(skeleton=skeleton), madds)
            if design and self.training_madds(design) >= fewest * self.budget.image_scale:
                return design
        return None

    def first_population(self, with_costs: bool) -> list[Design]:
        """Return the default design, that with each cell of --start_from, and some variants."""
        given = []
        for cell in map(self.cells.parsed, self.flags.start_from or []):
            if not (design := self.allowed(self._tidy(self.default._replace(cell=cell)))):
                raise UserError(
                    f"--start_from {cell} has no path from its input to its output, or is over "
                    "the size limit even at width 2"
                )
            given.append(design)
        others = filter(None, self._ladder() if with_costs else self._neighbours())
        return list({self.member(x): x for x in [self.default, *given, *others]}.values())

    def _neighbours(self) -> Iterator[Design | None]:
        """Yield designs that differ from the default in the traits that matter most."""
        changes: list[Settings] = [
            {"stem": "standard"},
            {"cell": CONVOLUTION, "skeleton": "plain", "stem": "plain", "head": "max"},
            {"augmentation": "none"},
            {"side": self.choices["side"][:2][-1]},
            {"head": "mean"},
            {"skeleton": "pool4"},
            {"cell": genotypes.ResNet},
        ]
        for change in filter(self._can_make, changes):
            yield self.near(self.default._replace(**change), self.budget.madds)

    def _ladder(self) -> Iterator[Design]:
        """Yield the usual design at ever smaller sizes, as long as it can be made so small."""
        for halvings in range(1, _HALVINGS + 1):
            madds = self.training_madds(self.default) / 2**halvings
            if (design := self.usual_at(madds)) and self.training_madds(design) < 2 * madds:
                yield design

    def _can_make(self, change: Settings) -> bool:
        if "cell" in change:
            ops = {op for *_, op in genotypes.connections(change["cell"])}
            if self.flags.space != "nb201" or not ops <= {*self.flags.primitives}:
                return False
        return all(x in self.choices[name] for name, x in change.items() if name != "cell")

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
        if self.flags.image_size or design.side != self.choices["side"][0]:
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
        pair = member, self.member(self.default)
        epochs, of_default = (self.budget.searched_epochs(x.training["epochs"]) for x in pair)
        if asked := self.flags.finalist_steps:
            return math.ceil(asked * epochs / of_default)
        return self.budget.search_steps(epochs)


def shape_at(data: Data, side: int | None) -> tuple[int, ...]:
    """Return the images' shape in a training with this --image_size."""
    spec = data.spec
    if side in (None, min(spec.shape[1:])):
        return spec.shape
    sides = [x.shape[1:] for x in reading.examples(data.catalog.splits["train"], spec.flatten)]
    return spec.shape[0], *reading.sides_for(sides, side, 0, spec.resize)
