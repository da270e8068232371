"""A search's state: set up from the flags, saved after each generation, and made into a result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import evolution
import genotypes
import image_data
import novelty
from evolution import RandomSearch
from fitness import FITNESS
from flags import Settings
from loops.scoring import CellFitness, Fitness
from runtime import UserError, say, storage
from runtime.members import Member
from runtime.run_folder import RunFolder
from search_flags import SearchFlags
from selection import finalists, report, shortlist
from selection.designs import Designer
from selection.objectives import Objectives
from selection.trials import Trials


def load_data(flags: SearchFlags, device: torch.device) -> image_data.Data:
    portion, whole = flags.train_portion, flags.chooses_network
    return image_data.load(flags, device, flags.space, portion, to_search=True, full_size=whole)


class Search:
    def __init__(
        self, flags: SearchFlags, algorithm: RandomSearch, folder: RunFolder, device: torch.device
    ) -> None:
        self.flags, self.algorithm, self.folder, self.device = flags, algorithm, folder, device
        self.space, self.archive = flags.search_space, novelty.Archive()
        self.data = load_data(flags, device) if flags.needs_images else None
        self.objectives = Objectives(flags, self.data, device)
        self.known = [self.space.encode(Member(text, {}).cell) for text in flags.start_from or []]
        if self.objectives.limited:
            self.objectives.check_limits(self.known)
        if self.data and flags.chooses_network:  # now, since the limits may leave no network
            least = Member(str(self.space.derive(np.zeros(self.space.gene_shape))), {})
            Designer(flags, self.data).finalists([least], 1)
        if callable(f := flags.chosen_fitness):
            if "accuracy" not in flags.objectives and f not in flags.objectives:
                say(
                    "warning: your fitness is not among the objectives, so the search does not "
                    "select on it; add 'accuracy' to them, which stands for it"
                )
            same = (one for one in self.objectives.measures.values() if one.function is f)
            self.fitness: Fitness = next(same, CellFitness(flags, device, "the fitness", f))
        else:
            self.fitness = FITNESS[f](flags, self.data, device)
        self.history: list[dict[str, Any]] = []
        self.passed_over: dict[str, Any] = {}  # offspring that never joined a population
        self.trainings: dict[str, list[float]] = {}  # of finalists

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Within this the folder is ours, and a stopped run has been taken up."""
        fingerprint = self.data.fingerprint if self.data else ""
        with self.folder.open_for(self.flags, self.device, fingerprint) as state:
            if state:
                with self.folder.fitting():
                    self.fitness.load_state_dict(state)
                    self.algorithm.load_state_dict(state["algorithm"])
                    self.archive.extend(state["archive"])
                    self.history, self.trainings = state["history"], state.get("trainings", {})
                    self.passed_over = state.get("passed_over", {})
                    for name, measure in self.objectives.measures.items():
                        measure.load_state_dict(state["measures"][name])
            with self._keeping_scores():
                yield

    @contextmanager
    def _keeping_scores(self) -> Iterator[None]:
        """A user's function may be dear, so its scores outlive a generation that fails."""
        path = self.folder.path / "scores.json"
        scorers = {"fitness": self.fitness, **self.objectives.measures}
        own = {name: x for name, x in scorers.items() if type(x) is CellFitness}
        for name, state in (storage.read_json(path) if path.exists() else {}).items():
            if name in own:
                own[name].load_state_dict(state)
        try:
            yield
        except BaseException:
            if own:
                storage.write_json(path, {name: x.state_dict() for name, x in own.items()})
            raise
        path.unlink(missing_ok=True)

    def _state(self) -> dict[str, Any]:
        return self.fitness.state_dict() | {
            "algorithm": self.algorithm.state_dict(),
            "archive": [list(architecture) for architecture in self.archive],
            "history": self.history.copy(),
            "measures": {name: x.state_dict() for name, x in self.objectives.measures.items()},
            "trainings": self.trainings,
            "passed_over": self.passed_over.copy(),
        }

    def admit(self, offspring: np.ndarray) -> np.ndarray:
        """A generation begins: with the cells of --start_from, and within the size limits."""
        if self.known and not self.history:
            offspring[: len(self.known)] = self.known
        if self.objectives.limited:
            shrink, limits = self.objectives.sizes.shrink, self.objectives.limits
            offspring = np.stack([shrink(x, limits, self.algorithm.rng) for x in offspring])
        return offspring

    def train(self, genes: np.ndarray, generation: int) -> None:
        """The fitness's own training, timed."""
        start = time.perf_counter()
        self._loss = self.fitness.train(genes, generation)
        self._trained = time.perf_counter()
        self._train_seconds = self._trained - start

    def population(self, generation: int = -1) -> list[Member]:
        return list(map(Member.read, self.history[generation]["population"]))

    def record(self, candidates: list[Member], chosen: np.ndarray) -> None:
        """A generation ends: save it, and say how it went."""
        population = [candidates[n] for n in chosen]
        if self.flags.chosen_fitness != "supernet":
            self.passed_over |= {m.genotype: m.stored() for m in candidates if m not in population}
        line = {"generation": len(self.history) + 1, "population": [m.stored() for m in population]}
        line |= {"loss": self._loss, "train_seconds": self._train_seconds}
        self.history.append(line | {"fitness_seconds": time.perf_counter() - self._trained})
        if backend := getattr(self.fitness, "backend", None):
            self.folder.record(fast_paths=backend.in_use())
        # A supernet's weights would change while they waited.
        long = len(self.history) * self.flags.pop_size > 1000
        now = not long or self.flags.chosen_fitness == "supernet"
        (self.folder.save if now else self.folder.save_soon)(self._state())
        report.generation(self.history[-1], self.flags.generations)

    def _met(self) -> list[Member]:
        """Every cell of the search, with its latest figures."""
        met = {x["genotype"]: x for line in self.history for x in line["population"]}
        return list(map(Member.read, (met | self.passed_over | met).values()))

    def _best(self, members: list[Member]) -> list[Member]:
        return [members[n] for n in evolution.non_dominated_sort(self.objectives.of(members))[0]]

    def _front(self) -> list[Member]:
        """The distinct cells that no other beats, fittest first. Unlike the papers', none is dead.

        A supernet's scores change as it trains, so there only those of one generation compare.
        """
        generations = map(self.population, reversed(range(len(self.history))))
        front = next(filter(None, map(shortlist.living, generations)), [])
        if self.flags.chosen_fitness != "supernet" and (met := shortlist.living(self._met())):
            # One for each row of scores, so that ties do not swell the front.
            rows = dict(zip(map(tuple, self.objectives.of(met)), met, strict=True))
            rivals = [
                member
                for member in rows.values()
                if member.genotype not in {m.genotype for m in front}
            ]
            for start in range(0, len(rivals), 500):  # the sort's memory is quadratic
                front = self._best(front + rivals[start : start + 500])
        if front:
            return shortlist.distinct(self._best(front))
        raise UserError(
            "no cell of this search has a path from its input to its output, and is not ruled out: "
            "raise --generations or, in a new run, --pop_size or the size limit"
        )

    def _score(self, members: list[Member]) -> None:
        """Whole networks may have cells that the evolution has not met."""
        cells = [member.cell for member in members]
        scores = {"fitness": self.fitness, **self.objectives.measures}
        figures = {name: x.score_cells(cells) for name, x in scores.items() if name != "latency"}
        if "novelty" in self.objectives.names:
            items = list(map(genotypes.connections, cells))
            figures["novelty"] = novelty.novelty(items, self.archive, self.flags.knn)
        for n, member in enumerate(members):
            member.figures |= {name: x[n].item() for name, x in figures.items()}

    def _carried(self) -> Settings:
        """What a training of the winner takes over from the search."""
        settings = self.flags.for_training() | {"batch_size": self.flags.batch_size}
        if self.flags.chooses_network and self.flags.image_size:
            settings["image_size"] = self.flags.image_size
        return {name: x for name, x in settings.items() if name not in ("dataset", "data", "gpu")}

    def conclude(self) -> dict[str, Any]:
        """Write result.json: the fittest of the front or the best finalist, and the front."""
        if (finished := self.folder.path / "result.json").exists():  # and nothing has been amended
            return storage.read_json(finished)
        flags, front = self.flags, self._front()
        result = front[0].stored()
        if flags.algo == "nevonas" or len(self.objectives.names) > 1:
            result["front"] = [member.stored() for member in front]
        if self.data and flags.finalists:
            chosen = shortlist.choose(front, self._met(), flags.finalists)
            trials = Trials(flags, self.data, chosen, self.trainings)
            if flags.chooses_network:
                self._score(trials.finalists)
                result = {"front": result["front"]} if "front" in result else {}
            result |= finalists.decide(trials, lambda: self.folder.save(self._state()))
            if flags.preset == "own" or flags.chooses_network:
                result["training"] = self._carried() | result.get("training", {})
        return self.folder.write("result.json", result)
