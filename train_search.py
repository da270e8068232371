"""Search for a cell with EvNAS or NEvoNAS (Sinha and Chen, 2021 and 2022).

python train_search.py --algo evnas --seed 2 --gpu 0    the EvNAS paper's search
python train_search.py --preset fast --space nb201      no training: a minute on a laptop
python train_search.py --preset demo                    a small one that downloads nothing
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import evolution
import genotypes
import image_data
import nasbench
import novelty
import parallel
import utils
import visualize
from fitness import FITNESS
from image_data import Data
from search_flags import SearchFlags
from spaces import SPACES, Sizes
from utils import UserError

Member = dict[str, Any]  # genotype, fitness and, where used, novelty, params and madds


def _algorithm(flags: SearchFlags) -> evolution.RandomSearch:
    common = SPACES[flags.space].gene_shape, flags.pop_size, np.random.default_rng(flags.seed)
    if flags.algo == "evnas":
        return evolution.GeneticAlgorithm(
            *common, flags.tsize, flags.mutate_rate, not flags.no_crossover
        )
    if flags.algo == "nevonas":
        return evolution.NSGA2(*common, flags.mutate_rate, not flags.no_crossover)
    return evolution.RandomSearch(*common)


class _Search:
    def __init__(self, flags: SearchFlags, data: Data, device: torch.device) -> None:
        self.flags, self.space = flags, SPACES[flags.space]
        self.sizes = Sizes(self.space, len(data.spec.classes), data.final_shape)
        self.limits = np.array([flags.max_params or np.inf, flags.max_madds or np.inf]) * 1e6
        self.limited = bool(np.isfinite(self.limits).any())
        if self.limited and ((least := self.sizes.smallest()) > self.limits).any():
            params, madds = np.ceil(least) / 1e6
            raise UserError(
                f"no cell is within the size limit: the smallest has {params} M parameters "
                f"and {madds} M multiply-adds"
            )
        self.fitness = FITNESS[flags.fitness](flags, data, device)
        self.algorithm, self.archive = _algorithm(flags), novelty.Archive()
        self.history: list[dict[str, Any]] = []

    def generation(self) -> None:
        """Breed, train the supernet, score, select: Algorithm 1 of both papers."""
        flags, algorithm, number = self.flags, self.algorithm, len(self.history)

        offspring = algorithm.ask()
        if self.limited:
            offspring = np.stack(
                [self.sizes.shrink(x, self.limits, algorithm.rng) for x in offspring]
            )

        start = time.perf_counter()
        loss = self.fitness.train(offspring, number)
        trained = time.perf_counter()

        genes = np.concatenate([algorithm.survivors(), offspring])  # only NSGA-II has survivors
        if flags.stale_survivors and len(algorithm.survivors()):
            members = self.history[-1]["population"] + self._assess(offspring)
        else:
            members = self._assess(genes)
        scored = time.perf_counter()

        chosen = algorithm.tell(genes, np.array([self._objectives(m) for m in members]))
        self.history.append(
            {
                "generation": number + 1,
                "population": [members[n] for n in chosen],
                "loss": loss,
                "train_seconds": trained - start,
                "fitness_seconds": scored - trained,
            }
        )

    def _assess(self, genes: np.ndarray) -> list[Member]:
        cells = [self.space.derive(one) for one in genes]
        columns = {"genotype": list(map(str, cells)), "fitness": self.fitness.score(genes).tolist()}
        if "novelty" in self.flags.objectives:
            architectures = [genotypes.connections(cell) for cell in cells]
            columns["novelty"] = novelty.novelty(
                architectures, self.archive, self.flags.knn
            ).tolist()
            self.archive.extend(architectures)
        if self.limited or {"params", "madds"} & set(self.flags.objectives):
            sizes = np.array([self.sizes(one) for one in genes], dtype=np.int64)
            columns["params"], columns["madds"] = sizes.T.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _objectives(self, member: Member) -> list[float]:
        """All are maximised, so sizes count against a member."""
        values = member | {"accuracy": member["fitness"]}
        signs = {"params": -1, "madds": -1}
        return [values[name] * signs.get(name, 1) for name in self.flags.objectives]

    def result(self) -> dict[str, Any]:
        """The fittest member of the last front, and the front's distinct cells."""
        members = [self.history[-1]["population"][n] for n in self.algorithm.front()]
        front: dict[frozenset[Any], Member] = {}
        for member in sorted(members, key=lambda member: -member["fitness"]):
            front.setdefault(
                frozenset(genotypes.connections(genotypes.parse(member["genotype"]))), member
            )
        several = self.flags.algo == "nevonas" or len(self.flags.objectives) > 1
        return next(iter(front.values())) | ({"front": list(front.values())} if several else {})

    def state_dict(self) -> dict[str, Any]:
        return self.fitness.state_dict() | {
            "algorithm": self.algorithm.state_dict(),
            "archive": [list(architecture) for architecture in self.archive],
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitness.load_state_dict(state)
        self.algorithm.load_state_dict(state["algorithm"])
        self.archive.extend(state["archive"])
        self.history = state["history"]


def _report(line: dict[str, Any], generations: int) -> None:
    fitness = [member["fitness"] for member in line["population"]]
    left = (generations - line["generation"]) * (line["train_seconds"] + line["fitness_seconds"])
    loss = "" if line["loss"] is None else f"loss {line['loss']:.3f}, "
    utils.say(
        f"generation {line['generation']}/{generations}: {loss}best fitness {max(fitness):.4g}, "
        f"mean {np.mean(fitness):.4g}; {utils.duration(left)} left"
    )


def _training_command(flags: SearchFlags, folder: object) -> str:
    stored, defaults = flags.stored(), SearchFlags().stored()
    names = [name for name in ("dataset", "data") if stored[name] != defaults[name]]
    names += ["gpu"] * (flags.gpu is not None)
    arguments = [word for name in names for word in (f"--{name}", stored[name])]
    return utils.command(
        "train_final", "--arch", folder, *arguments, *["--no_flip"] * flags.no_flip
    )


def search(dataset: Any = None, **settings: Any) -> dict[str, Any]:
    """Run a search; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label).
    """
    given = settings if dataset is None else settings | {"dataset": dataset}
    flags = (
        SearchFlags.resumed("train_search", given)
        if given.get("resume")
        else SearchFlags.resolve(given)
    )
    utils.note_unused(
        given, {"layers", "num_cells"} - {SPACES[flags.space].depth_flag}, flags.space
    )
    folder = utils.RunFolder(
        "train_search", flags.save, flags.resume, f"{flags.algo}-{flags.space}"
    )
    device = utils.choose_device(flags.gpu, flags.device)
    if table := nasbench.Table(flags.table) if flags.table else None:
        table.check(flags.space)  # now, though only the closing report reads it

    with parallel.process_group(device):
        data = image_data.load(flags, device, flags.space, flags.train_portion)
        run = _Search(flags, data, device)
        with folder.open(flags.stored(), device, data.fingerprint) as checkpoint:
            if checkpoint:
                run.load_state_dict(checkpoint)
            while len(run.history) < flags.generations:
                run.generation()
                folder.save(run.state_dict())
                _report(run.history[-1], flags.generations)
            result = folder.write("result.json", run.result())

    utils.say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")
    if utils.is_main() and visualize.available():
        visualize.draw_run(folder.path)
    if table:
        utils.say(table.report(genotypes.parse(result["genotype"])))
    if isinstance(flags.dataset, str):
        utils.say(f"\nto train it:\n{_training_command(flags, folder.path)}")
    return result | {"folder": str(folder.path)}


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        search(**SearchFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
