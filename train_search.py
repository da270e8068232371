"""Search for a cell with EvNAS or NEvoNAS (Sinha and Chen, 2021 and 2022).

python train_search.py --algo evnas --seed 2 --gpu 0    the EvNAS paper's search
python train_search.py --preset fast --space nb201      no training: a minute on a laptop
python train_search.py --preset own --dataset my_images trains its finalists on your images
python train_search.py --preset demo                    a small one that downloads nothing
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import evolution
import genotypes
import image_data
import nasbench
import novelty
import parallel
import ranking
import utils
import visualize
from backends import latency
from fitness import FITNESS, _FunctionFitness
from genotypes import Cell
from image_data import Data
from search_flags import SearchFlags
from spaces import Sizes
from utils import UserError

Member = dict[str, Any]  # genotype, fitness, and whatever else is measured, such as novelty
_COSTS = ("params", "madds", "latency")


def _algorithm(flags: SearchFlags) -> evolution.RandomSearch:
    common = flags._space.gene_shape, flags.pop_size, np.random.default_rng(flags.seed)
    if flags.algo == "evnas":
        return evolution.GeneticAlgorithm(
            *common, flags.tsize, flags.mutate_rate, not flags.no_crossover
        )
    if flags.algo == "nevonas":
        return evolution.NSGA2(*common, flags.mutate_rate, not flags.no_crossover)
    return evolution.RandomSearch(*common)


class _Search:
    def __init__(self, flags: SearchFlags, data: Data | None, device: torch.device) -> None:
        self.flags, self.space = flags, flags._space
        if data:
            self.sizes = Sizes(self.space, len(data.spec.classes), data.final_shape)
        elif flags._needs_sizes:
            self.sizes = Sizes(self.space, *image_data._dimensions(flags))
        self.limits = np.array([flags.max_params or np.inf, flags.max_madds or np.inf]) * 1e6
        self.limited = bool(np.isfinite(self.limits).any())
        self.known_cells = [self.space.encode(_cell(text)) for text in flags.start_from or []]
        if self.limited:
            self._check_limits()

        def milliseconds(cell: Cell) -> float:
            return latency.milliseconds(self.sizes._network(cell), self.sizes.image_shape, device)

        self.objectives = flags._objective_names
        functions: dict[str, Callable[[Cell], Any]] = {
            name: milliseconds if name == "latency" else objective
            for name, objective in zip(self.objectives, flags.objectives, strict=True)
            if name == "latency" or callable(objective)
        }
        self.measures = {
            name: _FunctionFitness(flags, device, name, f) for name, f in functions.items()
        }
        self.fitness: Any
        if callable(f := flags._fitness):
            same = [measure for measure in self.measures.values() if measure.function is f]
            self.fitness = same[0] if same else _FunctionFitness(flags, device, "the fitness", f)
        elif data:
            self.fitness = FITNESS[f](flags, data, device)
        self.algorithm, self.archive = _algorithm(flags), novelty.Archive()
        self.history: list[dict[str, Any]] = []
        self.trainings: dict[str, Any] = {}  # of finalists

    def _check_limits(self) -> None:
        width, depth = self.space.final_size
        at = f"at --final_channels {width} --final_{self.space.depth_flag} {depth}"
        if ((least := self.sizes.smallest()) > self.limits).any():
            params, madds = np.ceil(least) / 1e6
            raise UserError(
                f"no cell is within the size limit {at}: the smallest has {params} M parameters "
                f"and {madds} M multiply-adds"
            )
        for genes in self.known_cells:
            if (self.sizes(genes) > self.limits).any():
                cell = self.space.derive(genes)
                raise UserError(f"--start_from {cell} is over the size limit {at}")

    def generation(self) -> None:
        """Breed, train the supernet, score, select: Algorithm 1 of both papers."""
        flags, algorithm, number = self.flags, self.algorithm, len(self.history)

        offspring = algorithm.ask()
        if number == 0 and self.known_cells:
            offspring[: len(self.known_cells)] = self.known_cells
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
            members = self._assess(genes, survivors=len(genes) - len(offspring))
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

    def _assess(self, genes: np.ndarray, survivors: int = 0) -> list[Member]:
        cells = [self.space.derive(one) for one in genes]
        columns = {"genotype": list(map(str, cells)), "fitness": self.fitness.score(genes).tolist()}
        for name, measure in self.measures.items():
            columns[name] = measure.score_cells(cells).tolist()
        if "novelty" in self.objectives:
            found = [genotypes.connections(cell) for cell in cells]
            columns["novelty"] = novelty.novelty(
                found, self.archive, self.flags.knn, survivors
            ).tolist()
            self.archive.extend(found)
        if self.limited or {"params", "madds"} & set(self.objectives):
            sizes = np.array([self.sizes(one) for one in genes], dtype=np.int64)
            columns["params"], columns["madds"] = sizes.T.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _objectives(self, member: Member) -> list[float]:
        """All are maximised, so costs count against a member."""
        values = member | {"accuracy": member["fitness"]}
        return [-values[name] if name in _COSTS else values[name] for name in self.objectives]

    def front(self) -> list[Member]:
        """The distinct cells of the last front, fittest first. Unlike the papers', none is dead."""
        for line in reversed(self.history):
            if living := ranking._living(line["population"]):
                scores = np.array([self._objectives(member) for member in living])
                return ranking._distinct(
                    [living[n] for n in evolution.non_dominated_sort(scores)[0]]
                )
        raise UserError(
            "no cell of this search has a path from its input to its output: "
            "raise --generations or, in a new run, --pop_size or the size limit"
        )

    def result(self) -> dict[str, Any]:
        """The fittest member of the front, and the front."""
        front, several = self.front(), self.flags.algo == "nevonas" or len(self.objectives) > 1
        return front[0] | ({"front": front} if several else {})

    def state_dict(self) -> dict[str, Any]:
        return self.fitness.state_dict() | {
            "algorithm": self.algorithm.state_dict(),
            "archive": [list(architecture) for architecture in self.archive],
            "history": self.history.copy(),
            "measures": {name: measure.state_dict() for name, measure in self.measures.items()},
            "trainings": self.trainings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitness.load_state_dict(state)
        self.algorithm.load_state_dict(state["algorithm"])
        self.archive.extend(state["archive"])
        self.history, self.trainings = state["history"], state.get("trainings", {})
        for name, measure in self.measures.items():
            measure.load_state_dict(state["measures"][name])


def _cell(text: str) -> Cell:
    return genotypes.parse(text, any_operation=True)


def _report(line: dict[str, Any], generations: int) -> None:
    fitness = [member["fitness"] for member in line["population"]]
    left = (generations - line["generation"]) * (line["train_seconds"] + line["fitness_seconds"])
    loss = "" if line["loss"] is None else f"loss {line['loss']:.3f}, "
    utils.say(
        f"generation {line['generation']}/{generations}: {loss}best fitness {max(fitness):.4g}, "
        f"mean {np.mean(fitness):.4g}; {utils.duration(left)} left"
    )


def _training_command(flags: SearchFlags, arch: object) -> str:
    arguments = ["--arch", arch]
    for name, value in flags._for_training().items():
        arguments += [f"--{name}"] if value is True else [f"--{name}", value]
    return utils.command("train_final", *arguments)


def _closing_lines(flags: SearchFlags, result: dict[str, Any], folder: Path) -> None:
    if "front" in result:
        utils.say(f"\nthe front:\n{ranking._table(result['front'])}")
    if "finalists" in result:
        utils.say(f"\nthe finalists:\n{ranking._table(result['finalists'])}\n{result['verdict']}")
    elif len(result.get("front", [])) > 1:
        utils.say(
            f"The front is the result. Its cell N is --arch {utils._quoted(f'{folder}:N')}; to let "
            "validation images choose among them, resume this run with --finalists K."
        )
    utils.say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")


def search(dataset: Any = None, **settings: Any) -> dict[str, Any]:
    """Run a search; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label), and
    `fitness` and any of the `objectives` a function of a cell, which is maximised.
    """
    given = settings if dataset is None else settings | {"dataset": dataset}
    if continues := SearchFlags._continues(given):
        flags = SearchFlags.resumed("train_search", given)
    else:
        flags = SearchFlags.resolve(given)
    for line in flags._unused(given):
        utils.say(f"note: {line}")
    label = f"{flags.algo}-{flags.space}"
    folder = utils.RunFolder("train_search", flags.save, flags.resume if continues else None, label)
    device = utils.choose_device(flags.gpu, flags.device)
    if flags.finalists and not flags.finalist_madds:
        flags.finalist_madds = 5 if device.type == "cpu" else 600
    if table := nasbench.Table(flags.table) if flags.table else None:
        table.check(flags.space)  # now, though only the closing report reads it

    with parallel.process_group(device):
        data = None
        if flags._needs_images:
            data = image_data.load(flags, device, flags.space, flags.train_portion)
        run = _Search(flags, data, device)
        with flags._open(folder, device, data.fingerprint if data else "") as checkpoint:
            if checkpoint:
                with folder._fitting():
                    run.load_state_dict(checkpoint)
            while len(run.history) < flags.generations:
                run.generation()
                if isinstance(flags._fitness, str):
                    folder.record(fast_paths=run.fitness.backend.in_use())
                if len(run.history) * flags.pop_size <= 1000 or flags._fitness == "supernet":
                    folder.save(run.state_dict())  # weights would change while they waited
                else:
                    folder._save_soon(run.state_dict())
                _report(run.history[-1], flags.generations)
            result = run.result()
            if data and flags.finalists:
                shortlist = ranking._shortlist(run.front(), run.history, flags.finalists)
                finals = ranking._Finals(flags, data, device, shortlist, run.trainings)
                result |= finals.decide(lambda: folder.save(run.state_dict()))
            result = folder.write("result.json", result)

    _closing_lines(flags, result, folder.path)
    if utils.is_main() and visualize.available():
        visualize.draw_run(folder.path)
    if table:
        utils.say(table.report(_cell(result["genotype"])))
    if isinstance(flags.dataset, str):
        utils.say(f"\nto train it:\n{_training_command(flags, folder.path)}")
    return result | {"folder": str(folder.path)}


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors():
        search(**SearchFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
