"""Search for a cell with EvNAS or NEvoNAS (Sinha and Chen, 2021 and 2022).

python train_search.py --algo evnas --seed 2 --gpu 0                  the EvNAS paper's search
python train_search.py --preset own --space nb201 --dataset my_images a network for your images
python train_search.py --preset fast --space nb201                    no training: one minute
python train_search.py --preset demo                                  small, with no download
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import evolution
import genotypes
import nasbench
import novelty
import parallel
from runtime import machine, members, messages, run_folder, say
from search_flags import SearchFlags
from selection import report
from selection.search import Search

Member = dict[str, Any]  # as a result holds one: genotype, fitness, and perhaps novelty or sizes


def _evolve(run: Search) -> None:
    """EvNAS's Algorithm 1, and NEvoNAS's section 2.3. Other numbers are EvNAS's sections."""
    algorithm = run.algorithm
    for generation in range(len(run.history), run.flags.generations):
        # 3.1 and 3.4. The first population is random. A later one is the elite, and the children
        # of tournament winners by crossover and mutation. NEvoNAS breeds by NSGA-II.
        offspring = run.admit(algorithm.ask())

        # 3.2 and 3.3. One epoch of the supernet, with the decoded individuals taking turns.
        run.train(offspring, generation)

        # 3.3. Each one's fitness, with the shared weights. In NEvoNAS the parents compete too.
        parents = algorithm.survivors()
        genes = np.concatenate([parents, offspring])
        if run.flags.stale_survivors and len(parents):  # as in the authors' program
            candidates = run.population() + _evaluate(run, offspring)
        else:
            candidates = _evaluate(run, genes, len(parents))

        # 3.4. The next parents: in EvNAS all, and in NEvoNAS those of the best fronts.
        chosen = algorithm.tell(genes, run.objectives.of(candidates))
        run.record(candidates, chosen)


def _evaluate(run: Search, genes: np.ndarray, parents: int = 0) -> list[members.Member]:
    cells = [run.space.derive(one) for one in genes]
    figures = {"fitness": run.fitness.score(genes)}
    if "novelty" in run.objectives.names:  # NEvoNAS's section 2.2
        architectures = [genotypes.connections(cell) for cell in cells]
        figures["novelty"] = novelty.novelty(architectures, run.archive, run.flags.knn, parents)
        run.archive.extend(architectures)
    return run.objectives.members(genes, cells, figures)


def make_algorithm(flags: SearchFlags) -> evolution.RandomSearch:
    common = flags.search_space.gene_shape, flags.pop_size, np.random.default_rng(flags.seed)
    breeding = flags.mutate_rate, not flags.no_crossover
    if flags.algo == "evnas":
        return evolution.GeneticAlgorithm(*common, flags.tsize, *breeding)
    if flags.algo == "nevonas":
        return evolution.NSGA2(*common, *breeding)
    return evolution.RandomSearch(*common)


def search(dataset: Any = None, **settings: Any) -> dict[str, Any]:
    """Run a search; returns result.json's content, and the run's `folder`.

    The settings are the flags' names. `dataset` may also be a torch Dataset of (image, label), and
    `fitness` and any of the `objectives` a function of a cell, which is maximised.
    """
    given = settings if dataset is None else settings | {"dataset": dataset}
    resume = given["resume"] if run_folder.continues(given) else None
    flags = SearchFlags.resumed("train_search", given) if resume else SearchFlags.resolve(given)
    for line in flags.without_effect(given):
        say(f"note: {line}")
    label = f"{flags.algo}-{flags.space}"
    folder = run_folder.RunFolder("train_search", flags.save, resume and flags.resume, label)
    device = machine.choose_device(flags.gpu, flags.device)
    if flags.finalists and not flags.finalist_madds:
        flags.finalist_madds = 5 if device.type == "cpu" else 600
    if table := nasbench.Table(flags.table) if flags.table else None:
        table.check(flags.space)  # now, though only the closing lines read it

    with parallel.process_group(device), machine.own_generators(device):
        run = Search(flags, make_algorithm(flags), folder, device)
        with run.opened():
            _evolve(run)
            result = run.conclude()  # the elite, or NEvoNAS's front
    report.closing(flags, result, folder.path, table)
    return result | {"folder": str(folder.path)}


def main(argv: Sequence[str] | None = None) -> None:
    with messages.one_line_errors():
        search(**SearchFlags.parse(__doc__, argv))


if __name__ == "__main__":
    main()
