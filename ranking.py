"""Ranking cells by training them: a search's finalists, and how well a fitness foretells that."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import genotypes
import image_data
import learner
import model
import novelty
import parallel
import utils
from backends import Backend
from fitness import FITNESS
from genotypes import Cell
from image_data import Data, Images
from search_flags import SearchFlags
from spaces import Sizes
from trainer import Trainer, TrainFlags

_Member = dict[str, Any]
# Each round's share of the steps, its seeds, and the share of all finalists that goes on from it.
_ROUNDS = [(1 / 4, [0], 1 / 2), (1 / 2, [1], 1 / 4), (1, [2], 1 / 8), (1, [2, 3, 4], 0)]
# Where seeds differ by more than the validation images can tell, the finals go on to these.
_NOISY_ROUNDS = [*_ROUNDS[:2], (1, [2, 3, 4], 1 / 8), (1, [*range(2, 8)], 0)]
_SMALL = (
    10e6  # multiply-adds up to which a second thread adds little, so each core takes a finalist
)
_STAGES = 8  # of a finalist's schedule, each at one learning rate
_VALIDATION_IMAGES = 4000
# The standard errors by which a finalist must beat the fast pick. A shrunk network flatters light
# cells, whose early lead the full one's longer training takes back, so there they need more.
_MARGIN, _MARGIN_IF_FLATTERED = 1, 3


def _cell(member: _Member) -> Cell:
    return genotypes.parse(member["genotype"], any_operation=True)


def _items(member: _Member) -> frozenset[Any]:
    return frozenset(genotypes.connections(_cell(member)))


def _living(members: list[_Member]) -> list[_Member]:
    return [member for member in members if not genotypes.is_dead(_cell(member))]


def _distinct(members: list[_Member]) -> list[_Member]:
    """One member for each cell, fittest first."""
    found: dict[frozenset[Any], _Member] = {}
    for member in sorted(members, key=lambda member: -member["fitness"]):
        found.setdefault(_items(member), member)
    return list(found.values())


def _shortlist(front: list[_Member], history: list[dict[str, Any]], count: int) -> list[_Member]:
    """The fittest of the front, the rest of it, and then others that the search has met.

    Each place goes to the cell most unlike those chosen. The first places are open only to the
    fittest, and the last to all.
    """
    latest = {member["genotype"]: member for line in history for member in line["population"]}
    chosen = {_items(front[0]): front[0]}
    for members in front, _distinct(_living([*latest.values()])):
        pool = {items: member for member in members if (items := _items(member)) not in chosen}
        places = min(count - len(chosen), len(pool))
        for place in range(1, places + 1):
            eligible = list(pool)[: math.ceil(len(pool) * place / places)]
            items = max(eligible, key=lambda a: min(novelty.dissimilarity(a, b) for b in chosen))
            chosen[items] = pool.pop(items)
    return list(chosen.values())


def _halved(images: Images) -> Images:
    parts = images.pixels.split(1024)
    pixels = torch.cat([F.avg_pool2d(part.float(), 2).to(part.dtype) for part in parts])
    spec = replace(images.spec, shape=tuple(pixels.shape[1:]))
    return Images(pixels, images.labels, spec, images.device)


class _Finals:
    """Successive halving: finalists are trained alone, and the validation images choose.

    `trainings` holds the (loss, top-1) of each training that is done, and is filled in here.
    """

    def __init__(
        self,
        flags: SearchFlags,
        data: Data,
        device: torch.device,
        shortlist: list[_Member],
        trainings: dict[str, Any],
    ) -> None:
        self.flags, self.space, self.device = flags, flags._space, device
        self.trainings = trainings
        self.backend: Backend | None = None  # checked in the first training
        self.train, self.val = data.splits["train"], data.splits["val"]
        self.classes = len(data.spec.classes)
        self.steps = flags.finalist_steps or min(500, 25 * -(-len(self.train) // flags.batch_size))
        final = Sizes(self.space, self.classes, data.final_shape)
        self.finalists: list[_Member] = [
            member | model.sizes(final._network(_cell(member)), data.final_shape)
            for member in shortlist
        ]
        self.width, self.depth = self.space.final_size
        madds = self._shrink(_cell(max(self.finalists, key=lambda member: member["madds"])))
        self.fork = madds <= _SMALL and parallel._can_fork()
        trained_at = np.array([self.width, self.depth, *self.train.spec.shape])
        self.shrunk = (trained_at < [*self.space.final_size, *data.final_shape]).any()
        self.val = image_data._Subset(self.val, torch.arange(len(self.val))[:_VALIDATION_IMAGES])
        # In --preset own, the fast pick stays to the end.
        self.kept = self.finalists[:1] if flags.preset == "own" else []
        self.rounds = _ROUNDS
        self.losses: dict[str, dict[str, float]] = {}  # each finalist's, by training
        self.seconds, self.steps_done, self.steps_left = 0.0, 0, 0

    def _shrink(self, largest: Cell) -> int:
        """The width, the images, the depth, until its multiply-adds are within the budget."""
        least_depth = 3 if self.space.depth_flag == "layers" else 1
        while True:
            shape = self.train.spec.shape
            net = self.space.network(self.width, self.classes, self.depth, False, largest, shape[0])
            madds = model.count_madds(net, shape)
            if madds <= 1e6 * (self.flags.finalist_madds or math.inf):
                return madds
            if self.width > 8:
                self.width = max(8, self.width // 16 * 8)
            elif min(shape[1:]) >= 28:
                self.train, self.val = _halved(self.train), _halved(self.val)
            elif self.depth > least_depth:
                self.depth -= 1
            else:
                return madds

    def decide(self, save: Callable[[], None]) -> dict[str, Any]:
        """The winner's entries of result.json. `save` is called after every training."""
        _, height, width = self.train.spec.shape
        utils.say(
            f"\ntraining {len(self.finalists)} finalists with {self.width} channels and "
            f"--{self.space.depth_flag} {self.depth}, on {height}x{width} pixels, "
            f"for up to {self.steps} steps"
        )
        if self.fork:  # one step, to compile and check the back end here and not in every fork
            self._train(self.finalists[0], 0, 1)
        running = self._hold(save)
        if self._seed_error(running) > self._sampling_error(max(m["val_top1"] for m in running)):
            utils.say("the seeds disagree, so the last two rounds get more of them")
            self.rounds = _NOISY_ROUNDS
            running = self._hold(save)
        winner, verdict = self._winner(running)
        ranked = sorted(
            self.finalists,
            key=lambda m: (m is not winner, -m["steps"], -m["seeds"], -m["val_top1"]),
        )
        return winner | {"finalists": ranked, "verdict": verdict}

    def _hold(self, save: Callable[[], None]) -> list[_Member]:
        """The rounds, of which no training is done twice. Returns those in the last."""
        running = self.finalists
        self.losses = {member["genotype"]: {} for member in running}
        for number, (share, seeds, _) in enumerate(self.rounds):
            last = number == len(self.rounds) - 1
            if not last and len(running) <= self._places(number):
                continue
            self.steps_left = self._planned(number, len(running))
            self._round(running, math.ceil(share * self.steps), seeds, save)
            running = running if last else self._cut(running, self._places(number))
        return running

    def _places(self, number: int) -> int:
        return max(2, math.ceil(len(self.finalists) * self.rounds[number][2]))

    def _planned(self, first: int, running: int) -> int:
        """The steps of this round and the later ones. A seed that returns is not trained again."""
        counts = [running, *map(self._places, range(first, len(self.rounds) - 1))]
        trainings: dict[tuple[int, int], int] = {}
        for count, (share, seeds, _) in zip(counts, self.rounds[first:], strict=True):
            for seed in seeds:
                trainings.setdefault((math.ceil(share * self.steps), seed), count)
        return sum(steps * count for (steps, _), count in trainings.items())

    def _round(
        self, running: list[_Member], steps: int, seeds: list[int], save: Callable[[], None]
    ) -> None:
        size = f"{self.width}x{self.depth}@{self.train.spec.shape[1]}"
        jobs = {
            f"{member['genotype']} {size} {steps} {seed}": (member, seed)
            for member, seed in itertools.product(running, seeds)
        }
        waiting = [key for key in jobs if key not in self.trainings]
        self.steps_left -= steps * (len(jobs) - len(waiting))
        start = time.perf_counter()
        for now in parallel._share_out(lambda k: self._train(*jobs[k], steps), waiting, self.fork):
            self.trainings.update(now)
            save()
            self.seconds += time.perf_counter() - start
            start = time.perf_counter()
            self.steps_done += steps * len(now)
            self.steps_left -= steps * len(now)
            left = utils.duration(self.seconds / self.steps_done * self.steps_left)
            for key in now:
                number, top1 = self.finalists.index(jobs[key][0]) + 1, self.trainings[key][1]
                utils.say(f"finalist {number}, {steps} steps: val top-1 {top1:.1f} %; {left} left")
        for member in running:
            keys = [key for key in jobs if jobs[key][0] is member]
            loss, top1 = np.array([self.trainings[key] for key in keys]).T
            member |= {"steps": steps, "seeds": len(seeds), "val_loss": float(loss.mean())}
            member["val_top1"] = float(top1.mean())
            self.losses[member["genotype"]].update(zip(keys, loss, strict=True))
            if len(seeds) > 1:
                member["val_deviation"] = float(top1.std(ddof=1))

    def _train(self, member: _Member, seed: int, steps: int) -> list[float]:
        """By train_final.py's recipe, on a schedule of this many steps."""
        flags, stages = self.flags, min(_STAGES, steps)
        shared = "batch_size", "accumulate", "precision", "no_flip", "no_crop"
        settings = {name: getattr(flags, name) for name in shared}
        settings |= {"init_channels": self.width, self.space.depth_flag: self.depth}
        settings |= {"arch": member["genotype"], "epochs": stages, "backend": flags.backend}
        settings["seed"] = utils.mix_seed(flags.seed, seed)
        recipe = TrainFlags.resolve(settings, space=self.space.name)
        data = Data(self.train.spec, {"train": self.train}, "")
        trainer = Trainer(recipe, data, self.device, self.backend)
        trainer.images_an_epoch, trainer.progress.told = steps // stages * flags.batch_size, True
        self.backend = trainer.backend.like(nn.Identity())  # which keeps no memory
        for stage in range(stages):
            trainer.train_epoch(stage)
        outcomes = learner._outcomes(trainer.backend, self.val, flags.eval_batch_size or 128)
        worst = 10 * math.log(self.classes)  # stands for a training that has diverged
        return [float(np.fmin(outcomes.loss.mean(), worst)), outcomes.top(self.classes)["top1"]]

    def _seed_error(self, running: list[_Member]) -> float:
        """Of a finalist's mean, from all their deviations."""
        return math.sqrt(np.mean([m["val_deviation"] ** 2 / m["seeds"] for m in running]))

    def _sampling_error(self, top1: float) -> float:
        return math.sqrt(top1 * (100 - top1) / len(self.val))

    def _cut(self, running: list[_Member], places: int) -> list[_Member]:
        """By the summed validation loss so far, which tells cells apart before accuracy does."""
        chance = 100 * int(self.val.labels.bincount().max()) / len(self.val)
        learning = max(m["val_top1"] for m in running) >= chance + 3 * self._sampling_error(chance)
        if not learning and running[0]["steps"] < self.steps / 2:
            return running
        loss = {cell: sum(losses.values()) for cell, losses in self.losses.items()}
        return sorted(running, key=lambda m: (m not in self.kept, loss[m["genotype"]]))[:places]

    def _winner(self, running: list[_Member]) -> tuple[_Member, str]:
        best = max(running, key=lambda member: member["val_top1"])
        if not self.kept:
            return best, "The first did best on the validation images."
        if best is (fast := self.kept[0]):
            return fast, "The fast pick stays: it did best on the validation images."
        of_seeds = math.sqrt(2) * self._seed_error(running)  # of a difference
        flattered = self.shrunk and best["params"] < 0.9 * fast["params"]
        errors = _MARGIN_IF_FLATTERED if flattered else _MARGIN
        margin = errors * math.hypot(of_seeds, self._sampling_error(best["val_top1"]))
        lead = best["val_top1"] - fast["val_top1"]
        figures = f"it is {lead:.1f} points behind the best, and the margin is {margin:.1f}"
        if lead > margin:
            return best, f"The fast pick is replaced: {figures}."
        return fast, f"The fast pick stays: {figures}."


def _table(members: list[_Member]) -> str:
    """Numbered rows, with a column for each figure."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return utils._millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    names = list(dict.fromkeys(name for m in members for name in m if name != "genotype"))
    rows = [["", *names]]
    rows += [[str(n), *(entry(x, m.get(x)) for x in names)] for n, m in enumerate(members, 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ["cell", *(member["genotype"] for member in members)]
    return "\n".join(
        "  ".join([*map(str.rjust, row, widths), cell])
        for row, cell in zip(rows, cells, strict=True)
    )


def kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Tau-b, which allows for ties. It is 0 where one side is constant."""
    pairs = [np.sign(x[:, None] - x) for x in (a, b)]
    untied = np.count_nonzero(pairs[0]) * np.count_nonzero(pairs[1])
    return float((pairs[0] * pairs[1]).sum() / np.sqrt(untied)) if untied else 0.0


def compare(fitness: np.ndarray, params: np.ndarray, truth: np.ndarray) -> dict[str, list[float]]:
    """[tau, low, high]. The 95 % intervals resample the cells, the same ones for both scores."""

    def taus(cells: np.ndarray) -> list[float]:
        first, second = (kendall_tau(x[cells], truth[cells]) for x in (fitness, params))
        return [first, second, first - second]

    resamples = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    low, high = np.percentile([taus(cells) for cells in resamples], [2.5, 97.5], axis=0)
    rows = np.stack([taus(np.arange(len(truth))), low, high], 1).tolist()
    return dict(zip(("fitness", "parameter count", "difference"), rows, strict=True))


def measure(flags: SearchFlags, state: Any, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """The cells' fitness, as a search would give it from this checkpoint, and parameter counts."""
    device, space = utils.choose_device(flags.gpu, flags.device), flags._space
    data = image_data.load(flags, device, flags.space, flags.train_portion)
    fitness = FITNESS[flags.fitness](flags, data, device)
    fitness.scoring = utils.Progress("scoring the sample")
    if state:
        fitness.load_state_dict(state)
    nets = (space.final_network(cell, len(data.spec.classes), data.spec.shape[0]) for cell in cells)
    return fitness.score_cells(cells), np.array([model.count_params(net) for net in nets])
