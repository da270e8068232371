"""The fitness of --preset own: a network's validation accuracy after a short training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import utils
from runtime import devices
from runtime.batches import TensorSplit
from runtime.datasets import Data
from runtime.fitness import Fitness
from runtime.members import Member
from runtime.presets import Settings
from runtime.run_folder import RunFolder
from search_extras import judging
from search_extras.trials import Trials
from whole_networks import recipe
from whole_networks.designs import Designs, shape_at

_TIED_NETWORKS = 8  # the search ends when so many in a row cannot be told from the best
_PATIENCE = 200  # it has stalled after so many generations in a row without a new network
_WARM_UP_STAGES = 2  # of a short training's schedule
# The last round: the default network and the best train again, for longer and with new seeds.
DUEL = judging.Round(length=2, seeds=[1, 2], share=0)


class NetworkTrials(Trials):
    """Trains each network by its own recipe, on images of its own size."""

    def __init__(self, flags: Any, data: Data, designs: Designs) -> None:
        super().__init__(flags, data)
        self.designs = designs
        self._by_side: dict[int, tuple[TensorSplit, TensorSplit]] = {}

    def settings(self, member: Member) -> Settings:
        return member.training

    def madds(self, member: Member) -> float:
        return member["madds"]

    def usual_steps(self, member: Member) -> int:
        return self.designs.steps(member)

    def schedule(self, steps: int) -> Settings:
        own = {"warmup_epochs": _WARM_UP_STAGES, "learning_rate": recipe.learning_rate(steps)}
        return super().schedule(steps) | own

    def images(self, member: Member) -> tuple[TensorSplit, TensorSplit]:
        if (side := member.training.get("image_size")) is None:
            return self.train, self.val
        if side not in self._by_side:
            shape = shape_at(self.data, side)
            self._by_side[side] = _resized(self.train, shape), _resized(self.val, shape)
        return self._by_side[side]


def _resized(images: TensorSplit, shape: tuple[int, ...]) -> TensorSplit:
    if shape == images.spec.shape:
        return images
    pixels = F.interpolate(images.pixels.cpu(), shape[1:], mode="bilinear", antialias=True)
    return TensorSplit(pixels, images.labels, replace(images.spec, shape=shape), images.device)


class TrainedAccuracy(Fitness):
    """Trains each network once. Its budget is a number of networks, and perhaps --minutes."""

    def __init__(self, flags: Any, data: Data, device: torch.device, started: float) -> None:
        """`started` is the time at which this process took the search up."""
        super().__init__(flags, device)
        self.designs = designs = Designs(flags, data)
        self.trials = NetworkTrials(flags, data, designs)
        self.space = replace(
            self.space, gene_shape=designs.gene_shape, derive=lambda x: designs.read(x).cell
        )
        self.default = designs.member(designs.default)
        self.first_designs = designs.first_population(flags.trades_off_cost)
        self.most_networks = flags.max_queries or flags.finalists
        self._by_design: dict[str, Member] = {}  # in the order in which they were trained
        self._idle_generations = 0  # since the last new network
        self._started, self._earlier_seconds = started, 0.0

    @property
    def trained(self) -> list[Member]:
        return list(self._by_design.values())

    def score(self, genes: np.ndarray) -> np.ndarray:
        members, self._idle_generations = [], self._idle_generations + 1
        for design in map(self.designs.read, genes):
            members.append(member := self.designs.member(design))
            if member not in self.trained:
                self._by_design[str(design)], self._idle_generations = member, 0
        self._train_all()
        return np.array([member["fitness"] for member in members])

    def _train_all(self) -> None:
        """Train the networks that are new or, after a change of --finalist_steps, all of them."""
        self.trials.run({member: self.designs.steps(member) for member in self.trained}, seeds=[0])
        for member in self.trained:
            member.figures["fitness"] = member["val_top1"]
            if "latency" in self.flags.objectives and "latency" not in member.figures:
                from backends import latency

                milliseconds = latency.milliseconds(*self.designs.network(member), self.device)
                member.figures["latency"] = devices.gather(milliseconds)[0]

    def members(self, genes: np.ndarray, figures: dict[str, np.ndarray]) -> list[Member]:
        """A network has one member for the whole search, which collects its figures."""
        members = [self.designs.member(self.designs.read(one)) for one in genes]
        for n, member in enumerate(members):
            member.figures |= {name: values[n].item() for name, values in figures.items()}
        return members

    # The budget.

    def within_budget(self, offspring: np.ndarray) -> np.ndarray:
        """The first designs go before any offspring. Those beyond the budget become the default."""
        designs, chosen, admitted = self.designs, set(self.trained), []
        waiting = [design for design in self.first_designs if designs.member(design) not in chosen]
        for genes in offspring:
            bred = designs.read(genes)
            design = waiting.pop(0) if waiting else designs.allowed(bred) or designs.default
            if len(chosen) < self.most_networks:
                chosen.add(designs.member(design))
            elif designs.member(design) not in chosen:
                design = designs.default
            admitted.append(genes if design == bred else designs.genes(design))
        return np.stack(admitted)

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        if not self.trained:  # the first generation always runs
            return False
        has_time = self.has_time_for(self.flags.pop_size + self.duel_trainings(), history)
        is_decided = self.all_are_tied() and not self.flags.max_queries  # which is spent in full
        is_spent = len(self.trained) >= self.most_networks
        return not has_time or is_spent or is_decided or self._idle_generations >= _PATIENCE

    def shortfall(self) -> str | None:
        if not self.flags.max_queries or len(self.trained) >= self.most_networks:
            return None
        trained = (
            f"the search trained only {len(self.trained)} of --max_queries {self.most_networks}"
        )
        if self._idle_generations >= _PATIENCE:
            return f"{trained}: it has stalled. To meet more networks, widen any size limit"
        limit = "--minutes" if self.flags.minutes else "--generations"
        return f"{trained}, because {limit} ended it: resume with more"

    def budget_spent(self) -> str:
        limit = "" if self.flags.minutes else f" of at most {self.most_networks}"
        return f"{len(self.trained)}{limit} networks in {utils.duration(self._seconds())}"

    def _seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._started

    def has_time_for(self, trainings: float, history: list[dict[str, Any]]) -> bool:
        """Tell whether so many more short trainings fit into --minutes, at the pace so far."""
        if not self.flags.minutes:
            return True
        of_networks = (line for line in history if "training" in line["population"][0])
        each = sum(line["fitness_seconds"] for line in of_networks) / len(self.trained)
        return devices.gather(self._seconds() + trainings * each <= 60 * self.flags.minutes)[0]

    def all_are_tied(self) -> bool:
        """Tell whether the latest networks are all as good as the best, within the noise.

        That never ends the search for a front, since costs tell its networks apart.
        """
        too_few = len(self.trained) < max(_TIED_NETWORKS, len(self.first_designs))
        if too_few or len(self.flags.objectives) > 1:
            return False
        return self._is_tied_with_best(min(x["fitness"] for x in self.trained[-_TIED_NETWORKS:]))

    def duel_trainings(self) -> float:
        """Return what the duel costs, in short trainings. There is none if the default is tied."""
        if self._is_tied_with_best(self.default["fitness"]):
            return 0
        return 2 * len(DUEL.seeds) * DUEL.length

    def _is_tied_with_best(self, accuracy: float) -> bool:
        best = max(member["fitness"] for member in self.trained)
        return judging.are_tied(best, accuracy, len(self.trials.val))

    # Saving and resuming.

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": {text: member.figures for text, member in self._by_design.items()},
            "trainings": self.trials.outcomes,
            "seconds": self._seconds(),
            "idle_generations": self._idle_generations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trials.outcomes, self._earlier_seconds = state["trainings"], state["seconds"]
        self._idle_generations = state.get("idle_generations", 0)
        if 0 < (self.flags.max_queries or 0) < len(state["networks"]):
            raise utils.UserError(
                f"--max_queries {self.flags.max_queries} contradicts this run, which has trained "
                f"{len(state['networks'])} networks already"
            )
        for text, figures in state["networks"].items():
            self._by_design[text] = self.designs.member(self.designs.parsed(text))
            self._by_design[text].figures |= figures

    @contextmanager
    def running_in(self, folder: RunFolder) -> Iterator[None]:
        if not folder.is_finished():
            self._train_all()  # a resumed run may have other --finalist_steps
        yield
