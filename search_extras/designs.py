"""The whole networks that `--preset own` evolves: their genes, their sizes and their recipes.

All get about the same amount of arithmetic, so a smaller network trains for more epochs.
"""

import itertools
import json
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

import genotypes
import model
import networks
from genotypes import Cell, Genotype201
from networks import CONVOLUTION, RECIPE, RESIDUAL, pooled
from runtime.datasets import Data
from runtime.flags import Settings
from runtime.searches import Member
from search_extras import algorithms, fitnesses, gaussian_process, shortlist, trials
from train_final import FEWEST_STEPS, TrainFlags
from utils import UserError

if TYPE_CHECKING:
    from train_search import SearchFlags

_MACS = 22e6  # for an image of 32x32 pixels, on a CPU, with up to _FEW training images
_FEW, _GPU = 4000, 16  # a GPU's network has so many times the MACs
_DEAREST = 2  # no network has more times those MACs, or it would see too few images
_SHOWN = 72_000  # images that a training on a CPU sees, unless that is under _EPOCHS[0]
_EPOCHS = 10, 200
_TRIAL = 3.5e11  # the most MACs in the forward passes of a search's training, on a CPU
_WIDTHS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]  # most fill a processor's vectors
_AUGMENTATIONS: dict[str, Settings] = {"shifts": {}, "none": {"no_crop": True}}
_AUGMENTATIONS["cutout"] = {"cutout": True}
_ORDERED = ("width", "depth", "side")


class Design(NamedTuple):
    """An individual. We call its genes beside the cell its traits."""

    cell: Cell
    skeleton: str
    width: int
    depth: int
    side: int  # the images' shorter one
    stem: str
    head: str
    views: bool
    augmentation: str

    def __str__(self) -> str:
        return json.dumps([str(self.cell), *self[1:]])


class Designs:
    """A space for the algorithms, like `algorithms.Cells`.

    The genes are the cell's rows, and then a row for each trait, whose first number chooses.
    """

    def __init__(self, flags: "SearchFlags", data: Data) -> None:
        self.flags, self.data, self.space = flags, data, flags.search_space
        self.cells = algorithms.Cells(self.space.gene_shape, flags.primitives)
        self.members: dict[Hashable, Member] = {}
        self._plan_the_work(data)
        self.limits = 1e6 * (flags.max_params or math.inf), 1e6 * (flags.max_madds or math.inf)
        self.choices = self._choices()
        self.cell_rows = math.prod(self.space.gene_shape[:-1])
        self.gene_shape = self.cell_rows + len(self.choices), len(flags.primitives)
        usual = {name: options[0] for name, options in self.choices.items()}
        self.usual = Design(self._usual_cell(), **usual)
        self.default = self._default()
        self.choices["width"] = [x for x in _WIDTHS if x <= max(8, 2 * self.default.width)]

    def _plan_the_work(self, data: Data) -> None:
        """A network's MACs, the images that its final training sees, and a search's share."""
        train = data.splits["train"]
        self.on_gpu, self.images = train.device.type == "cuda", len(train)
        if "val" in data.catalog.drawn:  # the final training has those images too
            self.images += len(data.splits["val"])
        speed, side = _GPU if self.on_gpu else 1, math.prod(data.spec.shape[1:]) ** 0.5
        self.macs = _MACS * speed * side / 32 * min(16, max(1, self.images / _FEW)) ** 0.5
        shown = max(_SHOWN, _EPOCHS[0] * self.images) * (3 if self.on_gpu else 1)
        self.shown = min(shown, _EPOCHS[1] * self.images)
        trial = _TRIAL * speed**2 / (3 if self.flags.space == "darts" else 1)  # which is slower
        self.share = min(1 / 5, trial / (self.shown * self.macs))

    def _choices(self) -> dict[str, list[Any]]:
        """For each trait, the usual one first."""
        flags, spec = self.flags, self.data.spec
        side = min(spec.shape[1:])
        smaller = [x for x in (side * 3 // 4, side // 2) if x >= 12]
        choices: dict[str, list[Any]] = {
            "skeleton": list(dict.fromkeys(["pool3", *pooled.SKELETONS, "papers"])),
            "width": _WIDTHS,
            "depth": [1, 2, 3],
            "side": [side] if flags.image_size or flags.no_crop else [side, *smaller],
            "stem": ["white", "plain", "standard"],
            "head": ["quarters", "mean", "max"],
            "views": [False],
            "augmentation": ["none"] if flags.no_crop else list(_AUGMENTATIONS),
        }
        if "left-right" in flags.mirrors(spec.shape, spec.mirrors):
            counted = flags.max_madds or {"madds", "latency"}.intersection(flags.objectives)
            choices["views"] = [False, True] if counted else [True]
        if flags.space == "darts":
            choices |= {"skeleton": ["papers"], "stem": ["plain"], "head": ["max"]}
            choices |= {"views": [False], "depth": [8, 5, 11] if self.on_gpu else [5, 3, 8]}
        return choices

    def _usual_cell(self) -> Cell:
        """Where --primitives or --nodes rule ours out, the last operation is on every edge."""
        for cell in RESIDUAL, CONVOLUTION, genotypes.EvNAS_A:
            with suppress(UserError):
                return self.cells.read(fitnesses.encode(self.space, cell))
        ranks = np.arange(1.0, len(self.flags.primitives) + 1)
        ranks[[name == "none" for name in self.flags.primitives]] = 0
        return self.cells.read(np.broadcast_to(ranks, self.space.gene_shape))

    def _default(self) -> Design:
        """The usual design, unless the limits leave only a smaller skeleton or fewer cells."""
        least = {"head": self.choices["head"][-1], "depth": min(self.choices["depth"])}
        smaller = (self.usual._replace(skeleton=x, **least) for x in self.choices["skeleton"])
        for design in self.usual, *smaller:
            if found := self._scaled(design, self.macs):
                return found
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
        """Genes without an effect get one value, so that one network has one text."""
        cell = design.cell
        if isinstance(cell, Genotype201) and "none" in self.flags.primitives:
            live = {edge[1:3]: edge[3] for edge in genotypes.live_connections(cell)}
            ops = tuple(live.get(edge, "none") for edge in genotypes.EDGES_201)
            design = design._replace(cell=Genotype201(ops))
        if design.skeleton == "papers":
            return design._replace(stem="plain", head="max", views=False)
        return design

    def mutated(self, design: Design, rng: Generator) -> Design:
        """With one change. A size moves to the next one up or down."""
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
        """Each view of the cell gets the traits too. A size has an item for each one up to it."""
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
        return within and (design.width == _WIDTHS[0] or self._work(design) <= _DEAREST * self.macs)

    def allowed(self, design: Design) -> Design | None:
        """It, or else the widest like it."""
        narrower = [x for x in reversed(_WIDTHS) if x <= design.width]
        return next(filter(self.allows, (design._replace(width=x) for x in narrower)), None)

    def _work(self, design: Design) -> float:
        """The MACs of a training's pass, which has one view."""
        return self.member(design._replace(views=False))["madds"]

    def _near(self, design: Design, macs: float) -> Design | None:
        """At the allowed width that comes nearest to so many MACs, if there is one."""
        best, gap = None, math.inf
        for width in self.choices["width"]:
            wider = self._tidy(design._replace(width=width))
            if not self.allows(wider) or (off := abs(math.log(self._work(wider) / macs))) > gap:
                break
            best, gap = wider, off
        return best

    def _scaled(self, design: Design, macs: float) -> Design | None:
        """Likewise. Rather than become very narrow, it gets smaller images and a plain stem."""
        ways = itertools.product(dict.fromkeys([design.stem, "plain"]), self.choices["side"])
        found = [self._near(design._replace(stem=stem, side=side), macs) for stem, side in ways]
        return max(filter(None, found), key=lambda one: min(one.width, 8), default=None)

    def first_population(self, with_costs: bool) -> list[Design]:
        """The default, with the cells of --start_from, and changed in what matters most."""
        given = []
        for cell in map(self.cells.parsed, self.flags.start_from or []):
            if not (design := self.allowed(self._tidy(self.default._replace(cell=cell)))):
                raise UserError(f"--start_from {cell} is dead, or over the size limit at width 2")
            given.append(design)
        others = filter(None, self._smaller() if with_costs else self._neighbours())
        return list({self.member(x): x for x in [self.default, *given, *others]}.values())

    def _neighbours(self) -> Iterator[Design | None]:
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
            yield self._near(self.default._replace(**change), self.macs)

    def _smaller(self) -> Iterator[Design | None]:
        """At each size one with smaller images, and one that pools at once."""
        for halvings in range(1, 6):
            macs = self._work(self.default) / 2**halvings
            yield self._scaled(self.usual, macs)
            if self._can_make(early := {"skeleton": "pool4", "stem": "plain"}):
                yield self._near(self.usual._replace(**early), macs)  # type: ignore[arg-type]

    def _can_make(self, change: Settings) -> bool:
        if "cell" in change:
            ops = {op for *_, op in genotypes.connections(change["cell"])}
            if self.flags.space != "nb201" or not ops <= {*self.flags.primitives}:
                return False
        return all(x in self.choices[name] for name, x in change.items() if name != "cell")

    # Recipes.

    def member(self, design: Design) -> Member:
        """With its sizes and its settings. Designs that compute the same share one."""
        key = shortlist.function(design.cell), *design[1:]
        if key not in self.members:
            training = self._network(design) | RECIPE | {"batch_size": self.flags.batch_size}
            training |= _AUGMENTATIONS[design.augmentation]
            member = Member(str(design.cell), {}, training)
            member.figures |= model.sizes(*self.network(member))
            training |= self._schedule(member["madds"] / (2 if design.views else 1))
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
        """Untrained, and the shape of its images."""
        shape = trials.shape_at(self.data, member.training.get("image_size"))
        blueprint = TrainFlags.resolve(member.training | {"arch": member.genotype}).blueprint()
        return blueprint.build(len(self.data.spec.classes), shape[0]), shape

    def _schedule(self, macs: float) -> Settings:
        batch_size = self.flags.batch_size
        epochs = self.shown / self.images * min(1.5, self.macs / macs)
        epochs = math.ceil(max(epochs, FEWEST_STEPS / max(1, self.images // batch_size)))
        rate = networks.learning_rate(epochs * self.images / batch_size)
        return {"epochs": epochs, "learning_rate": rate, "warmup_epochs": math.ceil(epochs / 6)}

    def steps(self, member: Member) -> int:
        """Of its training in the search: a share of its final one. --finalist_steps scales all."""
        epochs = member.training["epochs"]
        if asked := self.flags.finalist_steps:
            return math.ceil(asked * epochs / self.member(self.default).training["epochs"])
        return math.ceil(self.share * epochs * self.images / self.flags.batch_size)
