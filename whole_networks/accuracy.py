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
from whole_networks import ladder, recipe
from whole_networks.designs import Design, Designs, shape_at

_FEW_NETWORKS = 3  # a tie among no more than these says nothing about the validation images
_WARM_UP_STAGES = 2  # of a short training's schedule
# The last round: the default network and the best train again, for longer and with new seeds.
DUEL = judging.Round(length=2, seeds=[1, 2], share=0)
# Without the random crop a network learns sooner, but overfits later. So its lead after a short
# training can be this many points larger than after a full one (docs/measurements.md).
_HEAD_START_WITHOUT_CROP = 5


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
    """Trains each network of the ladder once, as far as a number of networks and --minutes allow.

    An individual's only gene is its place in `candidates`.
    """

    def __init__(self, flags: Any, data: Data, device: torch.device, started: float) -> None:
        """`started` is the time at which this process took the search up."""
        super().__init__(flags, device)
        self.designs = designs = Designs(flags, data)
        self.trials = NetworkTrials(flags, data, designs)
        self.candidates = ladder.candidates(designs)
        self.space = replace(self.space, gene_shape=(1,), derive=lambda x: self._design(x).cell)
        self.default = designs.member(designs.default)
        self.most_networks = flags.max_queries or flags.finalists
        self._by_design: dict[str, Member] = {}  # in the order in which they were trained
        self._started, self._earlier_seconds = started, 0.0

    @property
    def trained(self) -> list[Member]:
        return list(self._by_design.values())

    def _design(self, genes: np.ndarray) -> Design:
        return self.candidates[int(genes[0])]

    def score(self, genes: np.ndarray) -> np.ndarray:
        new = {str(design): self.designs.member(design) for design in map(self._design, genes)}
        self._by_design |= new
        self._train_all()
        return np.array([member["fitness"] for member in new.values()])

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
        members = [self.designs.member(self._design(one)) for one in genes]
        for n, member in enumerate(members):
            member.figures |= {name: values[n].item() for name, values in figures.items()}
        return members

    # The budget.

    def waiting(self) -> list[int]:
        """Return the places of the candidates that are still to be trained."""
        members, trained = map(self.designs.member, self.candidates), self.trained
        places = [n for n, member in enumerate(members) if member not in trained]
        return places[: max(0, self.most_networks - len(trained))]

    def is_exhausted(self, history: list[dict[str, Any]]) -> bool:
        if not self.trained:  # the first generation always runs
            return False
        upcoming = len(self.waiting()[: self.flags.pop_size])
        return not (upcoming and self.has_time_for(upcoming + self.duel_trainings(), history))

    def shortfall(self) -> str | None:
        if not self.flags.max_queries or len(self.trained) >= self.most_networks:
            return None
        trained = (
            f"the search trained only {len(self.trained)} of --max_queries {self.most_networks}"
        )
        if not self.waiting():
            return f"{trained}, because its ladder has no more networks"
        limit = "--minutes" if self.flags.minutes else "--generations"
        return f"{trained}, because {limit} ended it: resume with more"

    def budget_spent(self) -> str:
        trained, waiting = len(self.trained), len(self.waiting())
        return f"{trained} of {trained + waiting} networks in {utils.duration(self._seconds())}"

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
        """Tell whether several networks are all as good as the best, within the noise."""
        accuracies = [member["fitness"] for member in self.trained]
        return len(accuracies) > _FEW_NETWORKS and self._are_tied(max(accuracies), min(accuracies))

    def is_flattered(self, member: Member) -> bool:
        """Tell whether a network drops the default's crop, and has no lead but its head start."""
        if self.default.training.get("no_crop") or not member.training.get("no_crop"):
            return False
        return self._are_tied(member["fitness"] - _HEAD_START_WITHOUT_CROP, self.default["fitness"])

    def duel_trainings(self) -> float:
        """Return what the duel costs, in short trainings. There is none if the default is tied."""
        best = max(member["fitness"] for member in self.trained if not self.is_flattered(member))
        if self._are_tied(best, self.default["fitness"]):
            return 0
        return 2 * len(DUEL.seeds) * DUEL.length

    def _are_tied(self, best: float, worst: float) -> bool:
        return judging.are_tied(best, worst, len(self.trials.val))

    # Saving and resuming.

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": {text: member.figures for text, member in self._by_design.items()},
            "trainings": self.trials.outcomes,
            "seconds": self._seconds(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trials.outcomes, self._earlier_seconds = state["trainings"], state["seconds"]
        if 0 < (self.flags.max_queries or 0) < len(state["networks"]):
            raise utils.UserError(
                f"--max_queries {self.flags.max_queries} contradicts this run, which has trained "
                f"{len(state['networks'])} networks already"
            )
        for text, figures in state["networks"].items():
            self._by_design[text] = self.designs.member(Design.parse(text))
            self._by_design[text].figures |= figures
        if self.trained:  # a run keeps the default that it began with, even if the ladder is edited
            self.default = self.trained[0]

    @contextmanager
    def running_in(self, folder: RunFolder) -> Iterator[None]:
        if not folder.is_finished():
            self._train_all()  # a resumed run may have other --finalist_steps
        yield
