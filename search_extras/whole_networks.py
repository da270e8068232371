"""The search of `--preset own`: whole networks evolve, and each is trained to get its fitness."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import utils
from runtime.datasets import Data
from runtime.run_folder import RunFolder
from runtime.searches import Fitness, Member
from search_extras import algorithms, verdicts
from search_extras.designs import Designs
from search_extras.search import COSTS, ExtendedSearch, table
from search_extras.trials import Trials
from utils import UserError, say

if TYPE_CHECKING:
    from train_search import SearchFlags

_TIED = 8  # the search ends when so many networks in a row cannot be told from the best
_DUEL_SEEDS, _DUEL_LENGTH = [1, 2], 2  # new seeds, and a multiple of the search's steps


def prepare(
    flags: "SearchFlags", device: torch.device, folder: RunFolder, make_algorithm: Any
) -> "NetworkSearch":
    began = time.perf_counter()
    data = flags.load_data(device, folder.stored_splits())
    fitness = Accuracy(flags, data, device)
    algorithm = make_algorithm(flags, fitness.designs.gene_shape)
    run = NetworkSearch(flags, algorithm, fitness, data, folder)
    run.began = began
    return run


class Accuracy(Fitness):
    """A network's validation accuracy after a short training. Each is trained once."""

    def __init__(self, flags: "SearchFlags", data: Data, device: torch.device) -> None:
        super().__init__(flags, device)
        self.designs, self.trials = Designs(flags, data), Trials(flags, data)
        self.space = replace(self.space, derive=lambda genes: self.designs.read(genes).cell)
        self.trained: dict[str, Member] = {}  # by design, in the order of their trainings

    def member(self, genes: np.ndarray) -> Member:
        return self.designs.member(self.designs.read(genes))

    def score(self, genes: np.ndarray) -> np.ndarray:
        for design in map(self.designs.read, genes):
            if (member := self.designs.member(design)) not in self.trained.values():
                self.trained[str(design)] = member
        self.train_all()
        return np.array([self.member(one)["fitness"] for one in genes])

    def train_all(self) -> None:
        """Those that are new, or all if a resumed run has other --finalist_steps."""
        steps = {member: self.designs.steps(member) for member in self.trained.values()}
        self.trials.run(steps, seeds=[0])
        for member in self.trained.values():
            member.figures["fitness"] = member["val_top1"]
            if "latency" in self.flags.objectives and "latency" not in member.figures:
                from backends import latency

                times = latency.milliseconds(*self.designs.network(member), self.device)
                member.figures["latency"] = utils.gather(times)[0]

    def state_dict(self) -> dict[str, Any]:
        return {"networks": {text: member.figures for text, member in self.trained.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for text, figures in state["networks"].items():
            self.trained[text] = self.designs.member(self.designs.parsed(text))
            self.trained[text].figures |= figures


class NetworkSearch(ExtendedSearch):
    fitness: Accuracy
    began: float  # when this process took the search up

    def __init__(self, flags: "SearchFlags", algorithm: Any, fitness: Accuracy, *rest: Any) -> None:
        super().__init__(flags, algorithm, fitness, *rest)
        self.designs, self.trials, self.space = fitness.designs, fitness.trials, fitness.space
        self.fixed_scores = False  # so each generation is saved, and no cell is `passed_over`
        self.measures.pop("latency", None)  # which is the network's here, and not its cell's
        self.default = self.designs.member(self.designs.default)
        self.first = self.designs.first_population(any(x in COSTS for x in self.objectives))
        self.most = flags.max_queries or flags.finalists
        self.spent, self.earlier = 0.0, dict[str, Any]()  # by earlier processes: seconds, state
        if isinstance(algorithm, algorithms.Breeder):
            algorithm.space = self.designs
        if isinstance(algorithm, algorithms.Surrogate):
            algorithm.fits = lambda genes: self.designs.allows(self.designs.read(genes))

    @property
    def trained(self) -> list[Member]:
        return list(self.fitness.trained.values())

    def state_dict(self) -> dict[str, Any]:
        own = {"trainings": self.trials.done, "seconds": self._seconds()}
        return self.earlier | super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trials.done, self.spent = state.get("trainings", {}), state.get("seconds", 0.0)
        self.earlier = state
        if "networks" in state:
            return super().load_state_dict(state)
        # So far the run has evolved cells. That stays on record, and the networks follow it.
        self.history = state["history"]
        self.flags.generations += len(self.history)

    def _seconds(self) -> float:
        return self.spent + time.perf_counter() - self.began

    def _has_time_for(self, trainings: int) -> bool:
        """Within --minutes, at the pace so far."""
        if not self.flags.minutes:
            return True
        lines = (line for line in self.history if "training" in line["population"][0])
        each = sum(line["fitness_seconds"] for line in lines) / len(self.trained)
        return utils.gather(self._seconds() + trainings * each <= 60 * self.flags.minutes)[0]

    def _is_tied(self) -> bool:
        """A front goes on, since costs tell its networks apart."""
        if len(self.objectives) > 1 or len(self.trained) < max(_TIED, len(self.first)):
            return False
        best, worst = self._best()["fitness"], min(x["fitness"] for x in self.trained[-_TIED:])
        return verdicts.are_tied(best, worst, len(self.trials.val))

    def _best(self) -> Member:
        return max(self.trained, key=lambda member: member["fitness"])

    def _duel_trainings(self) -> int:
        """What a duel with the default costs. There is none if they are tied."""
        best, default = self._best()["fitness"], self.default["fitness"]
        tied = verdicts.are_tied(best, default, len(self.trials.val))
        return 0 if tied else 2 * len(_DUEL_SEEDS) * _DUEL_LENGTH

    def _is_over(self) -> bool:
        has_time = self._has_time_for(self.flags.pop_size + self._duel_trainings())
        return not has_time or len(self.trained) >= self.most or self._is_tied()

    def generations_left(self) -> Iterator[int]:
        if (self.folder.path / "result.json").exists():
            return
        self.folder.record(generations=self.flags.generations)
        self.fitness.train_all()
        for generation in super().generations_left():
            if self.trained and self._is_over():
                return
            yield generation

    def admit(self, offspring: np.ndarray) -> np.ndarray:
        """The first population comes first. Those beyond --finalists become the default."""
        met, admitted = set(self.trained), []
        waiting = [design for design in self.first if self.designs.member(design) not in met]
        for genes in offspring:
            asked = self.designs.read(genes)
            if waiting:
                design = waiting.pop(0)
            else:
                design = self.designs.allowed(asked) or self.designs.default
            if len(met) < self.most:
                met.add(self.designs.member(design))
            elif self.designs.member(design) not in met:
                design = self.designs.default
            admitted.append(genes if design == asked else self.designs.genes(design))
        return np.stack(admitted)

    def members(self, genes: np.ndarray, cells: list[Any], figures: dict[str, Any]) -> list[Member]:
        members = list(map(self.fitness.member, genes))
        figures = figures | {name: x.score_cells(cells) for name, x in self.measures.items()}
        for n, member in enumerate(members):
            member.figures |= {name: x[n].item() for name, x in figures.items()}
        return members

    def announce(self, done: int, figures: str, seconds: float) -> None:
        best, spent = self._best()["fitness"], utils.duration(self._seconds())
        of = "" if self.flags.minutes else f" of at most {self.most}"
        say(f"generation {done}: best {best:.1f} %; {len(self.trained)}{of} networks in {spent}")

    def _winner(self) -> tuple[Member, str]:
        """The best may have been lucky among so many, so it and the default train again."""
        images, allowed = len(self.trials.val), [x for x in self.trained if not x.ruled_out]
        if not allowed:
            raise UserError("every network of this search is ruled out: raise --finalists")
        best = max(allowed, key=lambda member: member["fitness"])
        if self.default.ruled_out:
            return best, "The winner had the highest validation accuracy of those not ruled out."
        if failure := verdicts.nothing_learned(best["fitness"], self.trials.val.labels):
            return self.default, failure
        pair = [self.default, best]
        duel = [replace(member, figures=member.figures.copy()) for member in pair]
        if (trainings := self._duel_trainings()) and self._has_time_for(trainings):
            say("\ntraining the default and the best again, for longer and with new seeds")
            steps = {member: _DUEL_LENGTH * self.designs.steps(member) for member in duel}
            self.trials.run(steps, _DUEL_SEEDS, self.checkpoint)
        winner, verdict = verdicts.against_the_default(duel[0], duel[1], images)
        if self._is_tied():
            verdict = f"The {images:,} validation images cannot tell the networks apart. {verdict}"
        return pair[duel.index(winner)], verdict

    def result(self) -> dict[str, Any]:
        winner, verdict = self._winner()
        ranked = sorted(self.trained, key=lambda member: -member["fitness"])

        def stored(member: Member) -> dict[str, Any]:
            return member.stored() | {"training": self.carried() | member.training}

        result = stored(winner)
        if len(self.objectives) > 1:
            best, *others = self.unbeaten([member for member in ranked if not member.ruled_out])
            labels = self.trials.val.labels  # a network that only guesses is no bargain
            others = [x for x in others if not verdicts.nothing_learned(x["fitness"], labels)]
            result["front"] = list(map(stored, [best, *others]))
        finalists = [winner, *(member for member in ranked if member is not winner)]
        return result | {"finalists": list(map(stored, finalists)), "verdict": verdict}

    def describe(self, result: dict[str, Any]) -> None:
        front = list(map(Member.read, result.get("front", [])))
        super().describe(result)
        if front and front[0].training:
            names = dict.fromkeys(["val_top1", "params", "madds", *self.objectives])
            say(f"\nThe front:\n{table(front, [name for name in names if name != 'fitness'])}")
            say(f"Its network N is --arch {utils.quoted(f'{self.folder.path}:N')}.")
