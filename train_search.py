"""Search for a cell with EvNAS or NEvoNAS (Sinha and Chen, 2021 and 2022).

python train_search.py --algo evnas --seed 2 --gpu 0       the EvNAS paper's search on CIFAR-10
python train_search.py --algo nevonas --space nb201        NEvoNAS in NAS-Bench-201's space
python train_search.py --preset demo                       a tiny search, with nothing to download
python train_search.py --preset own --dataset my_images    a whole network for your own images
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evolution
import genotypes
import novelty
import utils
from operations import OPS
from runtime import datasets, devices, evaluation, extensions, presets, resuming, spaces
from runtime.backend import BackendOptions, backend_for
from runtime.datasets import Catalog, Data
from runtime.fitness import Fitness, Training
from runtime.flags import DETAILS, IMAGES, NETWORK, SEARCH, TRAINING, flag
from runtime.members import Member
from runtime.presets import Settings, words
from runtime.run_flags import LAYERS, NUM_CELLS, WIDTH, DataFlags, RunFlags
from runtime.run_folder import Log, RunFolder
from runtime.search_state import Search
from runtime.spaces import SPACES
from runtime.training import Learner, cosine
from utils import Progress, UserError, say

_CALIBRATION_IMAGES = 64  # on which a candidate's batch norm statistics are measured


def evnas(run: Search, ga: evolution.Algorithm, fitness: Fitness) -> None:
    """Run Algorithm 1 of the EvNAS paper. The numbers are that paper's sections."""
    for generation in run.generations_left():
        # 3.1 and 3.4: random at first; then the elite, and the children of tournament winners.
        population = run.admit(ga.ask())
        training = fitness.train(population, generation)  # 3.2 and 3.3
        members = evaluate(run, fitness, population)  # 3.3
        kept = ga.tell(population, run.scores(members))
        run.end_generation(members, kept, training)


def nevonas(run: Search, nsga2: evolution.Algorithm, fitness: Fitness) -> None:
    """Run section 2.3 of the NEvoNAS paper: the best fronts of parents and offspring survive."""
    for generation in run.generations_left():
        parents, offspring = nsga2.survivors(), run.admit(nsga2.ask())
        training = fitness.train(offspring, generation)
        genes = np.concatenate([parents, offspring])
        if run.flags.stale_survivors and len(parents):  # as in the authors' program
            members = run.population() + evaluate(run, fitness, offspring)
        else:
            members = evaluate(run, fitness, genes, len(parents))
        kept = nsga2.tell(genes, run.scores(members))
        run.end_generation(members, kept, training)


def evaluate(run: Search, fitness: Fitness, genes: np.ndarray, parents: int = 0) -> list[Member]:
    """Measure each individual's objectives. The first `parents` are from the last generation."""
    figures = {"fitness": fitness.score(genes)}
    if "novelty" in run.objectives:  # NEvoNAS, section 2.2
        architectures = [genotypes.connections(run.space.derive(one)) for one in genes]
        k, count_twice = run.flags.knn, run.flags.count_parents_twice
        figures["novelty"] = novelty.novelty(architectures, run.archive, k, parents, count_twice)
        run.archive.extend(architectures)
    return run.members(genes, figures)


def evolve(run: Search) -> None:
    """Run all generations. Any other algorithm takes one of the papers' two loops."""
    run.fitness.prepare(run)  # the papers' supernet needs nothing here
    loop = nevonas if run.algorithm.parents_compete else evnas
    loop(run, run.algorithm, run.fitness)


class Supernet(Fitness):
    """The papers' fitness: validation accuracy with weights that all individuals share."""

    def __init__(self, flags: "SearchFlags", data: Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.train_images, self.valid_images = data.splits["train"], data.splits["val"]
        classes, shape = len(data.spec.classes), data.spec.shape
        torch.manual_seed(utils.mix_seed(flags.seed))
        self.net = self.space.supernet(flags.init_channels, classes, flags.depth, shape[0])

        # `backend(images, alpha)` computes `net(images, alpha)`, faster where it can.
        dtype, gene_shape = devices.choose_dtype(flags.precision, device), self.space.gene_shape
        options = BackendOptions(device, shape, dtype, gene_shape=gene_shape, bn=flags.bn)
        self.backend: Any = backend_for(self.net, options, flags.backend)
        self.learner = Learner(self.backend, self.loss, flags, self._score_one_batch)
        self.training = Progress("training the supernet", flags.generations)

        self.learner.steps(len(self.train_images))  # which refuses too small a batch
        self.calibration = self.calibration_images(flags.seed)
        # With batch statistics the score depends on the batch size, so that is the authors' 1,024.
        asked = flags.eval_batch_size or (1024 if flags.bn == "batch" else None)
        self.eval_batch_size = evaluation.eval_batch_size(asked, device, shape)

    def calibration_images(self, seed: int) -> Tensor:
        """Return the first images of the first epoch."""
        order = np.random.default_rng([seed, 0]).permutation(len(self.train_images))
        return next(self.train_images.batches([torch.from_numpy(order[:_CALIBRATION_IMAGES])]))[0]

    def loss(self, alpha: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.backend(images, alpha), labels)

    def train(self, genes: np.ndarray, generation: int) -> Training:
        """Train for one epoch in a round robin: batch i uses the alpha of individual i mod N."""
        flags, images, start = self.flags, self.train_images, time.perf_counter()
        alphas = self.alphas(genes, "train")
        rate = cosine(flags.learning_rate, flags.learning_rate_min, generation, flags.generations)
        rate, total = self.backend.scalar(rate), alphas.new_zeros(())
        for i, batch in enumerate(self.learner.batches(images, generation, self.training)):
            total += self.learner.fast_step(rate, alphas[i % len(alphas)], batch)  # a step of SGD
        # Under torchrun every process trains the same supernet, but unlike GPUs would drift apart.
        devices.copy_from_main(self.net.state_dict().values())
        return Training(self.learner.finite(total / len(images)), time.perf_counter() - start)

    def score(self, genes: np.ndarray) -> np.ndarray:
        """Return each individual's validation accuracy, in percent. Equal ones are scored once."""
        distinct, copy_of = np.unique(self.decoded(genes, "fitness"), axis=0, return_inverse=True)
        return self.accuracies(distinct)[copy_of.ravel()]

    def accuracies(self, alphas: np.ndarray) -> np.ndarray:
        images = len(self.valid_images)
        return 100 * self.count_each(alphas, 0, images) / images

    def decoded(self, genes: np.ndarray, stage: str) -> np.ndarray:
        """Apply equation 2 to each individual, unless an ablation skips that at this stage."""
        if self.flags.decode in ("both", stage):
            genes = np.stack([self.space.decode(one, self.flags.decode_k) for one in genes])
        return genes.astype(np.float32)

    def alphas(self, genes: np.ndarray, stage: str) -> Tensor:
        return torch.from_numpy(self.decoded(genes, stage)).to(self.device)

    def count_each(self, alphas: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Count each candidate's correct answers. torchrun's processes divide the candidates."""

        def count(alpha: Tensor) -> Tensor:
            return self.count_correct(alpha, start, stop)

        candidates = list(torch.from_numpy(alphas).to(self.device))
        with self.keeping_statistics():
            return devices.measure_each(count, candidates, self.device, self.scoring)

    def count_correct(self, alpha: Tensor, start: int, stop: int) -> Tensor:
        """Count one candidate's correct answers on the validation images from `start` to `stop`."""
        labels, predictions, *_ = self.predict(alpha, start, stop).T
        return (labels == predictions).sum()

    @torch.no_grad()
    def predict(self, alpha: Tensor, start: int, stop: int) -> Tensor:
        """Return a row of `evaluation.Outcomes` for each of those images."""

        def predict(backend: Any) -> Tensor:
            logits_of, indices = backend.scorer(alpha, self.calibration), torch.arange(start, stop)
            return evaluation.predict(logits_of, self.valid_images, indices, self.eval_batch_size)

        with self.backend.options.autocast():
            rows = predict(self.backend)
        # Half precision can overflow, as it does for some nearly one-hot alphas. This test is the
        # only time in a candidate's scoring that the CPU waits for the GPU.
        if self.backend.options.dtype != torch.float32 and not rows.isfinite().all():
            rows = predict(self.backend.exact())
        return rows

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Restore batch norm's running statistics after this block, as scoring overwrites them."""
        statistics = [buffer.clone() for buffer in self.net.buffers()]
        yield
        for buffer, saved in zip(self.net.buffers(), statistics, strict=True):
            buffer.copy_(saved)

    def _score_one_batch(self) -> None:
        """Find out early whether scoring fits into memory."""
        alpha = torch.zeros(self.space.gene_shape, device=self.device)
        with self.keeping_statistics():
            self.count_correct(alpha, 0, min(self.eval_batch_size, len(self.valid_images)))

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)


@dataclass
class SearchFlags(RunFlags):
    """The papers' flags, with EvNAS's defaults. runtime/presets.py has the other defaults."""

    SCRIPT = "train_search"
    PRESETS = presets.SEARCH

    algo: str = flag(
        "evnas",
        "the search algorithm: evnas (a genetic algorithm), nevonas (NSGA-II), random, regularized "
        "(regularised evolution), surrogate (for a fitness that is expensive), one of the "
        "baselines darts, gdas, rsps, spos and fairnas, or ladder, which --preset own uses",
    )
    space: str = flag("darts", "the search space: DARTS's or NAS-Bench-201's", choices=SPACES)
    preset: str = flag(
        "paper",
        "the kind of search. paper follows the papers, and authors follows their programs. fast "
        "scores cells without training. single_path trains a supernet one cell at a time, and "
        "then evolves on it. own chooses a whole network for your images. demo is tiny.",
        choices=("paper", "authors", "fast", "single_path", "own", "demo"),
    )

    generations: int = flag(
        50,
        "the number of generations; in each, a supernet trains for one epoch, unless it is frozen",
        SEARCH,
        low=1,
        alias="epochs",
        on_resume="amend",
    )
    pop_size: int = flag(50, "the size of the population", SEARCH, low=2, high=10_000)
    objectives: Any = flag(
        "accuracy",
        "what to optimise: accuracy (which stands for the fitness), novelty, the costs params, "
        "madds and latency, or a table's column. Several objectives give a Pareto front.",
        SEARCH,
        metavar="NAME",
        many=True,
    )
    primitives: Any = flag(
        None,
        "the operations that an edge can have, from operations.OPS (default: those of the space)",
        SEARCH,
        metavar="NAME",
        many=True,
    )
    nodes: int = flag(4, "the number of nodes in a DARTS cell", SEARCH, low=2, high=6)

    init_channels: int = flag(
        16, "the number of channels of the supernet's first cell", NETWORK, **WIDTH
    )
    layers: int = flag(8, "the number of cells in the DARTS supernet", NETWORK, **LAYERS)
    num_cells: int = flag(
        5, "the number of cells per stage of the NAS-Bench-201 supernet", NETWORK, **NUM_CELLS
    )
    train_portion: float = flag(
        0.5,
        "the share of the training images that the search trains on; it validates on the rest",
        IMAGES,
        above=0,
    )
    learning_rate_min: float = flag(
        0.001, "the learning rate at the end of the cosine schedule", TRAINING, low=0
    )

    tsize: int | None = flag(
        None, "the size of a tournament (default: a fifth of --pop_size, or 2)", DETAILS, low=1
    )
    mutate_rate: float = flag(
        0.1,
        "the probability of mutating an edge's row of genes in EvNAS, or one gene in NEvoNAS",
        DETAILS,
        low=0,
        high=1,
    )
    no_crossover: bool = flag(False, "breed by mutation alone", DETAILS)
    knn: int = flag(5, "the number of nearest neighbours that define novelty", DETAILS, low=1)
    stale_survivors: bool = flag(
        False, "let surviving parents keep their old scores, as NEvoNAS's program does", DETAILS
    )
    count_parents_twice: bool = flag(
        False,
        "let a parent count as two of a cell's neighbours, in the population and in the archive. "
        "Runs that evnas 0.5 or earlier began continue with this.",
        DETAILS,
    )
    decode: str = flag(
        "both",
        "when an individual's genes are decoded into its discrete cell (EvNAS's equation 2): to "
        "train the supernet, to measure the fitness, for both or for none",
        DETAILS,
        choices=("both", "train", "fitness", "none"),
    )
    decode_k: float = flag(
        1.0,
        "the value k that decoding gives a chosen operation; the others get 0",
        DETAILS,
        above=0,
    )
    bn: str = flag(
        "frozen",
        "the batch norm statistics for scoring a candidate: frozen measures them on 64 training "
        "images, batch uses each validation batch's, and running uses those from training",
        DETAILS,
        choices=("frozen", "batch", "running"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.objectives = words(self.objectives)
        usual = SPACES[self.space].primitives
        self.primitives = words(usual if self.primitives is None else self.primitives)
        self.tsize = self.tsize or max(2, self.pop_size // 5)
        if self.tsize > self.pop_size:
            raise UserError(f"--tsize {self.tsize} is larger than --pop_size {self.pop_size}")
        if self.train_portion >= 1:
            raise UserError("--train_portion must be below 1, to leave images to validate on")
        if not self.objectives:
            raise UserError("--objectives needs at least one objective")
        if issubclass(self.algorithm_class, evolution.GeneticAlgorithm) and self.objectives[1:]:
            raise UserError("EvNAS has one objective; use --algo nevonas for a front of several")
        if not set(self.primitives) - {"none"}:
            raise UserError("--primitives needs an operation other than none")
        spaces.with_settings(SPACES[self.space], self.primitives, self.nodes)  # which may refuse
        if (missing := set(self.primitives) - OPS.keys()) and self.builds_networks:
            known = ", ".join(OPS)
            raise UserError(f"the operation {min(missing)!r} is not in operations.OPS: {known}")

    def unused(self) -> dict[str, str]:
        reasons, depth_flag = super().unused(), SPACES[self.space].depth_flag
        for name in {"layers", "num_cells"} - {depth_flag}:
            reasons[name] = f"the depth in the {self.space} space is --{depth_flag}"
        if SPACES[self.space] is not spaces.DARTS:
            reasons["nodes"] = f"a cell of the {self.space} space has a fixed number of nodes"
        for name in "tsize", "mutate_rate", "no_crossover":
            reasons[name] = f"--algo {self.algo} has no such setting"
        if not self.algorithm_class.parents_compete:
            reasons["stale_survivors"] = f"no parents survive in --algo {self.algo}"
        if "novelty" not in self.objectives:
            reasons["knn"] = reasons["count_parents_twice"] = "novelty is not an objective"
        if self.stale_survivors or not self.algorithm_class.parents_compete:
            reasons["count_parents_twice"] = "no parents are scored again"
        if self.decode == "none":
            reasons["decode_k"] = "--decode none decodes nothing"
        used = self.algorithm_class.arguments()
        if "crossover" in used:
            used.add("no_crossover")
        return {name: reason for name, reason in reasons.items() if name not in used}

    # What follows from the flags. search_extras/flags.py overrides some of it for other searches.

    @property
    def algorithm_class(self) -> type[evolution.Algorithm]:
        return evolution.ALGORITHMS[self.algo]

    @property
    def uses_supernet(self) -> bool:
        return True

    @property
    def round_robin(self) -> bool:
        """Whether the individuals take turns to train a supernet."""
        return self.uses_supernet

    @property
    def builds_networks(self) -> bool:
        return True

    @property
    def objective_names(self) -> list[str]:
        """The names under which a member has the objectives."""
        return ["fitness" if name == "accuracy" else name for name in self.objectives]

    @property
    def minimised_objectives(self) -> Sequence[str]:
        return ()

    @property
    def depth(self) -> int:
        return getattr(self, SPACES[self.space].depth_flag)

    @property
    def search_space(self) -> spaces.Space:
        return spaces.with_settings(SPACES[self.space], self.primitives, self.nodes)

    def for_training(self) -> Settings:
        """Return the flags that train_final.py needs to train the result on the same images."""
        settings = self.changed(["dataset", "data", "gpu", *self.describing("images")])
        if self.data == DataFlags().data:
            del settings["data"]
        if self.preset == "demo":  # a training that ends in about a minute on a CPU
            depth = {SPACES[self.space].depth_flag: self.depth}
            settings |= {"init_channels": 8, **depth, "epochs": 4, "batch_size": 32}
        return settings

    def load_data(self, device: torch.device, stored: Catalog | None = None) -> Any:
        request = datasets.DataRequest(self.space, stored, self.train_portion, full_size=False)
        return datasets.load(self, device, request)

    def for_supernet(self, data: Data) -> Data:
        return data


def batch_size_for_everyone(flags: SearchFlags, images: int, may_lower: bool) -> int:
    """Return a batch size at which the round robin reaches every individual in each generation."""
    smallest, largest = 2 * flags.accumulate, images // flags.pop_size
    batches = (images - smallest) // flags.batch_size + 1
    if batches >= flags.pop_size:
        return flags.batch_size
    if not may_lower or largest < smallest:
        advice = f"--batch_size to {largest}, or " if largest >= smallest else ""
        raise UserError(
            f"{images} training images give fewer batches than there are individuals, so some "
            f"would never train: lower {advice}--pop_size"
        )
    say(f"batches of {largest} images, so that each of the {flags.pop_size} individuals has one")
    return largest


def new_search(flags: SearchFlags, data: Data, device: torch.device, folder: Any) -> Search:
    its_supernet: Any = None
    if flags.uses_supernet:
        its_supernet = Supernet(flags, flags.for_supernet(data), device)
    extended = extensions.extended_search(flags, its_supernet, data, device, folder)
    return extended or Search(flags, its_supernet, data, folder)


def search(dataset: Any = None, *, log: Log | None = None, **settings: Any) -> dict[str, Any]:
    """Run a search, and return the content of its result.json, with the run's `folder` added.

    The settings have the flags' names. `dataset` may also be a torch Dataset of (image, label).
    `log` is called with each line of the history.
    """
    given = settings if dataset is None else settings | {"dataset": dataset}
    flags = resuming.resumed_flags(SearchFlags, given)
    if not flags:
        flags = SearchFlags.resolve(given | {"resume": None})
        flags.refuse_unused(given)
    folder = RunFolder(flags, f"{flags.algo}-{flags.space}", log)
    device = devices.choose_device(flags.gpu, flags.device)
    with devices.running(device):
        data = flags.load_data(device, folder.stored_splits())
        if only_read := extensions.dry_run(flags, data, folder.path):
            return only_read
        if flags.round_robin and not flags.resume:
            images, may_lower = len(data.splits["train"]), "batch_size" not in given
            flags.batch_size = batch_size_for_everyone(flags, images, may_lower)
        run = new_search(flags, data, device, folder)
        with run.opened():
            evolve(run)
            result = run.conclude()  # the elite, or NEvoNAS's front
    run.report(result)
    return result | {"folder": str(folder.path)}


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        search(**SearchFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
