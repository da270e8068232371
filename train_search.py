"""Search for a cell with EvNAS or NEvoNAS (Sinha and Chen, 2021 and 2022).

python train_search.py --algo evnas --seed 2 --gpu 0                  the EvNAS paper's search
python train_search.py --preset own --dataset my_images               a network for your images
python train_search.py --preset fast --space nb201                    no training: one minute
python train_search.py --preset demo                                  small, with no download
"""

import inspect
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evolution
import genotypes
import novelty
import utils
from operations import OPS
from runtime import datasets, run_folder, spaces, testing
from runtime.flags import LAYERS, NUM_CELLS, WIDTH, RunFlags, Settings, flag, words
from runtime.searches import OBJECTIVES, Fitness, Member, Search, Training
from runtime.spaces import SPACES
from runtime.training import Learner, Work, backend_for, cosine
from utils import Progress, UserError, say

_CALIBRATION_IMAGES = 64


def evnas(run: Search, ga: evolution.RandomSearch, fitness: Fitness) -> None:
    """EvNAS, Algorithm 1. The numbers are that paper's sections."""
    for generation in run.generations_left():
        # 3.1 and 3.4: random at first; then the elite, and the children of tournament winners.
        population = run.admit(ga.ask())
        training = fitness.train(population, generation)  # 3.2 and 3.3
        members = evaluate(run, fitness, population)  # 3.3
        chosen = ga.tell(population, run.scores(members))
        run.save([members[n] for n in chosen], training)


def nevonas(run: Search, nsga2: evolution.RandomSearch, fitness: Fitness) -> None:
    """NEvoNAS, section 2.3: the same training, and the best fronts of parents and offspring."""
    for generation in run.generations_left():
        parents, offspring = nsga2.survivors(), run.admit(nsga2.ask())
        training = fitness.train(offspring, generation)
        genes = np.concatenate([parents, offspring])
        if run.flags.stale_survivors and len(parents):  # as in the authors' program
            members = run.population() + evaluate(run, fitness, offspring)
        else:
            members = evaluate(run, fitness, genes, len(parents))
        chosen = nsga2.tell(genes, run.scores(members))
        run.save([members[n] for n in chosen], training)


def evolve(run: Search, algorithm: evolution.RandomSearch, fitness: Fitness) -> None:
    """Any algorithm whose parents compete with their offspring has NEvoNAS's loop."""
    replaces_all = type(algorithm).survivors is evolution.RandomSearch.survivors
    (evnas if replaces_all else nevonas)(run, algorithm, fitness)


def evaluate(run: Search, fitness: Fitness, genes: np.ndarray, parents: int = 0) -> list[Member]:
    cells = [run.space.derive(one) for one in genes]
    figures = {"fitness": fitness.score(genes)}
    if "novelty" in run.objectives:  # NEvoNAS, section 2.2
        architectures = [genotypes.connections(cell) for cell in cells]
        figures["novelty"] = novelty.novelty(architectures, run.archive, run.flags.knn, parents)
        run.archive.extend(architectures)
    return run.members(genes, cells, figures)


class Supernet(Fitness):
    """The papers' fitness: one set of weights, which every individual borrows."""

    def loss(self, alpha: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.backend(images, alpha), labels)  # which runs self.net

    def train(self, genes: np.ndarray, generation: int) -> Training:
        """The round robin: batch i trains the weights as individual i mod N uses them."""
        flags, images, start = self.flags, self.train_images, time.perf_counter()
        alphas = torch.from_numpy(self.decoded(genes, "train")).to(self.device)
        rate = cosine(flags.learning_rate, flags.learning_rate_min, generation, flags.generations)
        total = alphas.new_zeros(())
        for i, batch in enumerate(self.learner.batches(images, generation, self.training)):
            individual = alphas[i % len(alphas)]
            total += self.learner.fast_step(self.backend.scalar(rate), individual, *batch)
        utils.copy_from_main(self.net.state_dict().values())  # GPUs of two kinds would drift
        return Training(self.learner.finite(total / len(images)), time.perf_counter() - start)

    def score(self, genes: np.ndarray) -> np.ndarray:
        """Each individual's validation accuracy, in percent. Equal ones are scored once."""
        distinct, copy_of = np.unique(self.decoded(genes, "fitness"), axis=0, return_inverse=True)
        alphas, images = torch.from_numpy(distinct).to(self.device), len(self.valid_images)

        def count(who: np.ndarray, start: int, stop: int) -> np.ndarray:
            measure = partial(self.count_correct, start=start, stop=stop)
            return utils.measure_each(measure, [alphas[n] for n in who], self.device, self.scoring)

        with self.keeping_statistics():
            if self.flags.race:  # which is not in the papers
                from search_extras import fitnesses

                return fitnesses.race(count, len(alphas), images)[copy_of.ravel()]
            return 100 * count(np.arange(len(alphas)), 0, images)[copy_of.ravel()] / images

    def decoded(self, genes: np.ndarray, stage: str) -> np.ndarray:
        """Equation 2 gives each individual's alpha, except in the paper's ablations."""
        if self.flags.decode in ("both", stage):
            genes = np.stack([self.space.decode(one, self.flags.decode_k) for one in genes])
        return genes.astype(np.float32)

    @torch.no_grad()
    def count_correct(self, alpha: Tensor, start: int, stop: int) -> Tensor:
        """One candidate's hits among a range of the validation images. It overwrites BN's state."""
        backend, chosen = self.backend, (self.valid_images, torch.arange(start, stop))
        with backend.work.autocast():
            rows = testing.judge(backend.scorer(alpha, self.calibration), *chosen, self.size)
        # Half precision can overflow, as it does for some nearly one-hot alphas. This is the one
        # wait for the device in a candidate's scoring.
        if backend.work.dtype != torch.float32 and not rows.isfinite().all():
            scorer = backend.exact().scorer(alpha, self.calibration)
            rows = testing.judge(scorer, *chosen, self.size)
        return (rows[:, 0] == rows[:, 1]).sum()  # the label, and the prediction

    def __init__(self, flags: "SearchFlags", data: datasets.Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.train_images, self.valid_images = data.splits["train"], data.splits["val"]
        classes, shape = len(data.spec.classes), data.spec.shape
        torch.manual_seed(utils.mix_seed(flags.seed))
        self.net = self.space.supernet(flags.init_channels, classes, flags.depth, shape[0])
        dtype = utils.choose_dtype(flags.precision, device)
        work = Work(device, shape, dtype, gene_shape=self.space.gene_shape, bn=flags.bn)
        self.backend: Any = backend_for(self.net, work, flags.backend)
        self.learner = Learner(self.backend, self.loss, flags, self._try_scoring)
        fixed = torch.cat(self.learner.steps(len(self.train_images)))[:_CALIBRATION_IMAGES]
        self.calibration, _ = next(self.train_images.batches([fixed]))
        # With batch statistics the batch's size is part of the score, so it is the authors'.
        asked = flags.eval_batch_size or (1024 if flags.bn == "batch" else None)
        self.size = testing.eval_batch_size(asked, device, shape)
        self.training = Progress("training the supernet", flags.generations)
        self.scoring.told = flags.race  # a race's first round does not foretell the others
        self.state_dict = self.learner.state_dict
        self.load_state_dict = self.learner.load_state_dict

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        statistics = [buffer.clone() for buffer in self.net.buffers()]
        yield
        for buffer, saved in zip(self.net.buffers(), statistics, strict=True):
            buffer.copy_(saved)

    def _try_scoring(self) -> None:
        alpha = torch.zeros(self.space.gene_shape, device=self.device)
        with self.keeping_statistics():
            self.count_correct(alpha, 0, min(self.size, len(self.valid_images)))


@dataclass
class SearchFlags(RunFlags):
    """The defaults are the papers' own. Presets depart from them."""

    algo: str = flag("evnas", f"{', '.join(evolution.ALGORITHMS)}, regularized or surrogate")
    space: str = flag("darts", "the search space", choices=tuple(SPACES))
    preset: str = flag("paper", "the defaults", choices=("paper", "authors", "fast", "own", "demo"))
    fitness: Any = flag("supernet", "supernet, proxy, training or a column of --table")
    objectives: Any = flag(
        "accuracy", f"any of {', '.join(OBJECTIVES)}; accuracy stands for the fitness", many=True
    )
    generations: int = flag(50, "each is one epoch of the supernet", low=1, alias="epochs")
    max_queries: int | None = flag(None, "stop when so many distinct cells are scored", low=1)
    minutes: float | None = flag(None, "how long --preset own may search", above=0)
    cutout: bool = flag(True, "blank a random square of each training image")
    pop_size: int = flag(50, "individuals a generation", low=2, high=10_000)
    tsize: int | None = flag(None, "a tournament's size (default: pop_size / 5, or 2)", low=1)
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
    primitives: Any = flag(None, "the operations to choose from (default: the space's)", many=True)
    nodes: int = flag(4, "the nodes of a cell, in darts", low=2, high=6)
    start_from: Any = flag(None, "cells for the first population, as --arch takes them", many=True)
    final_channels: int | None = flag(None, "the width of the network to be trained", **WIDTH)
    final_layers: int | None = flag(None, "its cells, in darts", **LAYERS)
    final_num_cells: int | None = flag(None, "its cells in each stage, in nb201", **NUM_CELLS)
    final_network: str = flag("papers", "any evolves whole networks", choices=("papers", "any"))
    finalists: int = flag(0, "train up to so many, and let the validation images choose", low=0)
    finalist_steps: int | None = flag(None, "of the longest training (default: by the data)", low=1)
    finalist_madds: float | None = flag(
        None, "shrink finalists to this many million MACs (default: 5 on a CPU, else 600)", above=0
    )

    OVERRIDES = [  # noqa: RUF012
        ({"algo": "nevonas"}, {"pop_size": 20, "mutate_rate": 0.2, "cutout": False}),
        ({"algo": "nevonas"}, {"objectives": "accuracy novelty"}),
        ({"space": "nb201"}, {"nesterov": True}),
        ({"algo": "nevonas", "space": "nb201"}, {"batch_size": 256}),
        ({"dataset": "cifar100"}, {"train_portion": 0.8}),
        ({"dataset": "imagenet16-120"}, {"train_portion": 0.8}),
        (
            {"preset": "demo"},
            {"dataset": "shapes", "max_images": 1000, "generations": 4, "pop_size": 6}
            | {"init_channels": 8, "layers": 3, "num_cells": 1, "batch_size": 32, "cutout": False}
            | {"train_portion": 0.8, "learning_rate": 0.1, "learning_rate_min": 0.01},
        ),
    ]

    @classmethod
    def resolve(cls, given: Settings, **facts: Any) -> Self:
        if given.get("preset") in ("fast", "own"):
            utils.need("search_extras/", f"--preset {given['preset']}")
            from search_extras.settings import with_preset

            given = with_preset(given)
        if issubclass(evolution.ALGORITHMS.get(given.get("algo", ""), object), evolution.NSGA2):
            facts["algo"] = "nevonas"  # whose settings a subclass gets
        flags = super().resolve(given, **facts)
        if not flags.extra():
            return flags
        from search_extras import settings

        return super().resolve(settings.defaults(flags) | given, **facts)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.objectives = words(self.objectives or [])
        usual = SPACES[self.space].primitives
        self.primitives = words(usual if self.primitives is None else self.primitives)
        self.tsize = self.tsize or max(2, self.pop_size // (2 if self.algo == "regularized" else 5))
        if self.tsize > self.pop_size:
            raise UserError(f"--tsize {self.tsize} is larger than --pop_size {self.pop_size}")
        if self.train_portion >= 1:
            raise UserError("--train_portion must be below 1, to leave images to validate")
        kind = evolution.ALGORITHMS.get(self.algo, object)
        if issubclass(kind, evolution.GeneticAlgorithm) and len(self.objectives) > 1:
            raise UserError("EvNAS has one objective; use --algo nevonas for a front of several")
        if not set(self.primitives) - {"none"}:
            raise UserError("--primitives needs an operation other than none")
        if extra := self.extra():
            utils.need("search_extras/", f"--{extra}")
            from search_extras.settings import check, start_from

            check(self)
            self.start_from = self.start_from and start_from(self)
        if (missing := set(self.primitives) - OPS.keys()) and self.needs_images:
            known = ", ".join(OPS)
            raise UserError(f"the operation {min(missing)!r} is not in operations.OPS: {known}")

    def extra(self) -> str | None:
        """The first setting that goes beyond the papers' search."""
        if self.algo not in evolution.ALGORITHMS:
            return "algo"
        if self.preset == "authors":
            return "preset"
        if self.fitness != "supernet":
            return "fitness"
        if not self.objectives or set(self.objectives) - {"accuracy", "novelty"}:
            return "objectives"
        names = "race max_params max_madds max_queries start_from minutes finalists table".split()
        return next((name for name in names if getattr(self, name)), None)

    @property
    def needs_images(self) -> bool:
        return self.finalists > 0 or self.chosen_fitness in ("supernet", "proxy")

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
    def depth(self) -> int:
        return getattr(self, SPACES[self.space].depth_flag)

    @property
    def search_space(self) -> spaces.Space:
        space = SPACES[self.space]
        if self.space == "darts":
            space = spaces.darts_space(self.primitives, self.nodes)
        elif self.primitives != space.primitives:
            space = spaces.nb201_space(self.primitives)
        width = self.final_channels or space.final_size[0]
        depth = getattr(self, f"final_{space.depth_flag}") or space.final_size[1]
        return replace(space, final_size=(width, depth))

    def for_training(self) -> Settings:
        """The settings of train_final.py that follow from these, where they are not defaults."""
        names = "dataset", "data", "gpu", "groups", "no_flip", "no_crop", "resize", "flatten"
        defaults, depth = RunFlags(), SPACES[self.space].depth_flag
        settings = {n: getattr(self, n) for n in names if getattr(self, n) != getattr(defaults, n)}
        if self.preset == "demo":  # a training that ends in about a minute on a CPU
            settings |= {"init_channels": 8, depth: self.depth, "epochs": 4, "batch_size": 32}
        final = {"init_channels": self.final_channels, depth: getattr(self, f"final_{depth}")}
        return settings | {name: size for name, size in final.items() if size}

    def load_data(self, device: torch.device, stored: Any = None) -> datasets.Data:
        if self.preset == "authors" and not stored:
            from search_extras import authors

            stored = authors.splits(self)
        use = datasets.Use(self.space, stored, self.train_portion, full_size=self.chooses_network)
        return datasets.load(self, device, use)


def make_algorithm(flags: SearchFlags, shape: tuple[int, ...] = ()) -> evolution.RandomSearch:
    if not (kind := evolution.ALGORITHMS.get(flags.algo)):
        from search_extras.algorithms import ALGORITHMS

        kind = ALGORITHMS[flags.algo]
    shape, rng = shape or flags.search_space.gene_shape, np.random.default_rng(flags.seed)
    offered = vars(flags) | {"crossover": not flags.no_crossover, "fitness": flags.chosen_fitness}
    names = list(inspect.signature(kind).parameters)[3:]
    return kind(shape, flags.pop_size, rng, **{x: offered[x] for x in names if x in offered})


def make_fitness(flags: SearchFlags, data: Any, device: torch.device) -> Fitness:
    supernet = Supernet(flags, data, device) if flags.chosen_fitness == "supernet" else None
    if supernet and flags.preset != "authors":
        return supernet
    from search_extras import fitnesses

    return fitnesses.make(flags, data, device, supernet)


def _give_everyone_a_batch(flags: SearchFlags, images: int, may_lower: bool) -> None:
    """The round robin would leave some individuals untrained in a generation of fewer batches."""
    least, most = 2 * flags.accumulate, images // flags.pop_size
    if (images - least) // flags.batch_size + 1 >= flags.pop_size:
        return
    if not may_lower or most < least:
        advice = f"--batch_size to {most}, or " if most >= least else ""
        raise UserError(
            f"{images} training images give fewer batches than there are individuals, so some "
            f"would never train: lower {advice}--pop_size"
        )
    flags.batch_size = most
    say(f"batches of {most} images, so that each of the {flags.pop_size} individuals has one")


def _prepare(flags: SearchFlags, device: torch.device, folder: Any, may_lower: bool) -> Search:
    if flags.chooses_network:
        from search_extras import whole_networks

        return whole_networks.prepare(flags, device, folder, make_algorithm)
    data = flags.load_data(device, folder.stored_splits()) if flags.needs_images else None
    if data and flags.chosen_fitness == "supernet" and not flags.resume:
        _give_everyone_a_batch(flags, len(data.splits["train"]), may_lower)
    parts = flags, make_algorithm(flags), make_fitness(flags, data, device), data, folder
    if not flags.extra():
        return Search(*parts)
    from search_extras.search import ExtendedSearch

    return ExtendedSearch(*parts)


def search(dataset: Any = None, **settings: Any) -> dict[str, Any]:
    """Run a search; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label), and
    `fitness` and any of the `objectives` a function of a cell, which is maximised.
    """
    given = settings if dataset is None else settings | {"dataset": dataset}
    flags = run_folder.resumed_flags(SearchFlags, "train_search", given)
    asked = given.get("objectives")
    if isinstance(asked, list | tuple) and len(asked) > 1 and any(map(callable, asked)):
        given = {"algo": "nevonas"} | given
    flags = flags or SearchFlags.resolve(given | {"resume": None})
    folder = run_folder.RunFolder("train_search", flags, f"{flags.algo}-{flags.space}")
    device = utils.choose_device(flags.gpu, flags.device)
    with utils.running(device):
        run = _prepare(flags, device, folder, "batch_size" not in given)
        with run.opened():
            evolve(run, run.algorithm, run.fitness)
            result = run.conclude()  # the elite, or NEvoNAS's front
    run.report(result)
    return result | {"folder": str(folder.path)}


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        search(**SearchFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
