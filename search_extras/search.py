"""A search with size limits, costs or functions as objectives, known cells, or finalists."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import utils
from genotypes import Cell
from runtime import run_folder, searches
from runtime.flags import Settings
from runtime.searches import OBJECTIVES, Member, Search, Training
from search_extras import fitnesses, shortlist
from search_extras.algorithms import Surrogate
from search_extras.fitnesses import CellFitness
from search_extras.settings import needs_sizes
from search_extras.sizes import Sizes
from utils import UserError, say

COSTS = ("params", "madds", "latency")
_RESULT_KEYS = """format genotype fitness front finalists verdict folder training
    steps seeds val_loss val_top1 val_deviation""".split()


class ExtendedSearch(Search):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        flags = self.flags
        self.fixed_scores = flags.chosen_fitness != "supernet"  # a supernet's change as it trains
        self.passed_over: dict[str, Any] = {}  # offspring that never joined a population
        self.queried: set[str] = set()  # the cells of all generations that are done
        self.trainings: dict[str, list[float]] = {}  # of finalists
        self.unsaved: dict[str, Any] | None = None
        self.next_save = 0.0
        self.measures = self._name_the_objectives()
        self.known = [
            fitnesses.encode(self.space, Member(text, {}).cell) for text in flags.start_from or []
        ]
        if needs_sizes(flags):
            self.sizes = Sizes(self.space, *self._dimensions())
        self.limits = np.array([flags.max_params or np.inf, flags.max_madds or np.inf]) * 1e6
        self.limited = np.isfinite(self.limits).any() and not flags.chooses_network
        if self.limited:
            self._check_limits()
        self.table = getattr(self.fitness, "table", None)
        if flags.table and not self.table:  # now, though only the closing lines read it
            self.table = fitnesses.open_table(flags)
        if isinstance(self.algorithm, Surrogate) and self.limited:
            self.algorithm.fits = lambda genes: (self.sizes(genes) <= self.limits).all()

    def _name_the_objectives(self) -> dict[str, CellFitness]:
        """As a member has them. Returns what measures each of those that are functions."""
        measures, function = dict[str, CellFitness](), self.flags.chosen_fitness
        for n, objective in enumerate(self.flags.objectives):
            if callable(objective):
                name = getattr(objective, "__name__", type(objective).__name__)
                taken = name in (*OBJECTIVES, *_RESULT_KEYS, *measures) or not name.isidentifier()
                self.objectives[n] = name = f"objective_{n + 1}" if taken else name
                measures[name] = CellFitness(self.flags, self.fitness.device, name, objective)
                if objective is function and isinstance(self.fitness, CellFitness):
                    measures[name], self.fitness.name = self.fitness, name
            elif objective == "latency":
                device = self.fitness.device
                measures[objective] = CellFitness(self.flags, device, objective, self._latency)
        return measures

    def _latency(self, cell: Cell) -> float:
        from backends import latency

        net, shape = self.sizes.network(cell), self.sizes.image_shape
        return latency.milliseconds(net, shape, self.fitness.device)

    def _dimensions(self) -> tuple[int, tuple[int, ...]]:
        if self.data:
            return len(self.data.spec.classes), self.data.final_shape
        utils.need("loading/", "a network's size without its images")
        from loading import reading

        return reading.dimensions(self.flags)

    def _check_limits(self) -> None:
        """Some cell must be within them, and so must those that the search starts from."""
        width, depth = self.space.final_size
        at = f"at --final_channels {width} --final_{self.space.depth_flag} {depth}"
        if ((least := self.sizes.smallest()) > self.limits).any():
            params, madds = np.ceil(least) / 1e6
            raise UserError(
                f"no cell is within the size limit {at}: the smallest has {params} M parameters "
                f"and {madds} M multiply-adds"
            )
        for genes in self.known:
            if (self.sizes(genes) > self.limits).any():
                cell = self.space.derive(genes)
                raise UserError(f"--start_from {cell} is over the size limit {at}")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A user's function may be dear, so its scores outlive a generation that fails."""
        scorers = {"fitness": self.fitness, **self.measures}
        own = {name: x for name, x in scorers.items() if type(x) is CellFitness}
        with super().opened():
            path = self.folder.path / "scores.json"
            for name, state in (utils.read_json(path) if path.exists() else {}).items():
                if name in own:
                    own[name].load_state_dict(state)
            try:
                yield
            except BaseException:
                if own:
                    run_folder.write_json(path, {name: x.state_dict() for name, x in own.items()})
                raise
            finally:
                self._flush()
            path.unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "measures": {name: x.state_dict() for name, x in self.measures.items()},
            "trainings": self.trainings,
            "passed_over": self.passed_over.copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, measure in self.measures.items():
            measure.load_state_dict(state["measures"][name])
        # A search without extras saves neither, and may be resumed with --finalists.
        self.trainings, self.passed_over = state.get("trainings", {}), state.get("passed_over", {})
        if self.fixed_scores:
            self.queried = {member.genotype for member in self._met()}

    def admit(self, offspring: np.ndarray) -> np.ndarray:
        if self.known and not self.history:
            offspring = np.concatenate([self.known, offspring[len(self.known) :]])
        if self.limited:
            rng = self.algorithm.rng
            offspring = np.stack([self.sizes.shrink(x, self.limits, rng) for x in offspring])
        return self._affordable(offspring) if self.flags.max_queries else offspring

    def _affordable(self, offspring: np.ndarray) -> np.ndarray:
        """New cells beyond --max_queries become copies of the first, which cost nothing."""
        cells, offspring = self.queried.copy(), offspring.copy()
        for n, cell in enumerate(str(self.space.derive(genes)) for genes in offspring):
            if len(cells) < self.flags.max_queries:
                cells.add(cell)
            elif cell not in cells:
                offspring[n] = offspring[0]
        return offspring

    def generations_left(self) -> Iterator[int]:
        for generation in super().generations_left():
            if len(self.queried) >= (self.flags.max_queries or np.inf):
                return
            yield generation

    def announce(self, done: int, figures: str, seconds: float) -> None:
        if not self.flags.max_queries:
            return super().announce(done, figures, seconds)
        say(f"generation {done}: {figures}; {len(self.queried)} of {self.flags.max_queries} cells")

    def members(self, genes: np.ndarray, cells: list[Any], figures: dict[str, Any]) -> list[Member]:
        """With the other figures that the objectives and limits need."""
        figures = figures | {name: x.score_cells(cells) for name, x in self.measures.items()}
        if self.limited or {"params", "madds"} & set(self.objectives):
            figures["params"], figures["madds"] = np.array([*map(self.sizes, genes)], np.int64).T
        self.candidates = super().members(genes, cells, figures)
        return self.candidates

    def scores(self, members: list[Member]) -> np.ndarray:
        """Costs are negative. A member that is ruled out is last in each objective."""
        scores = super().scores(members) * [-1 if x in COSTS else 1 for x in self.objectives]
        allowed = np.array([not member.ruled_out for member in members])
        worst = scores[allowed].min(0, initial=0)
        return np.where(allowed[:, None], scores, worst - abs(worst) - 1)

    def save(self, population: list[Member], training: Training) -> None:
        if self.fixed_scores:
            self.queried |= {member.genotype for member in self.candidates}
            others = (member for member in self.candidates if member not in population)
            self.passed_over |= {member.genotype: member.stored() for member in others}
        super().save(population, training)

    def checkpoint(self) -> None:
        """Its files grow with the run. Saved like this, they take at most a tenth of its time."""
        self.unsaved = self.state_dict()
        short = len(self.history) * self.flags.pop_size <= 1000
        # A supernet's weights would change while they waited.
        if short or not self.fixed_scores or time.monotonic() > self.next_save:
            self._flush()

    def _flush(self) -> None:
        state, self.unsaved, start = self.unsaved, None, time.monotonic()
        if state is not None:
            self.folder.save(state)
            self.next_save = start + 10 * (time.monotonic() - start)

    def _met(self) -> list[Member]:
        """Every cell of the search, with its figures from the last population that had it."""
        latest = {x["genotype"]: x for line in self.history for x in line["population"]}
        for text, member in self.passed_over.items():
            latest.setdefault(text, member)
        return list(map(Member.read, latest.values()))

    def contenders(self) -> list[Member]:
        """Where scores are fixed, those of all generations compare."""
        if self.flags.preset == "authors" and len(self.objectives) == 1:
            return self.population()  # their result may be a dead cell
        front = super().contenders()
        if self.fixed_scores and (met := searches.living(self._met())):
            # One for each row of scores, so that ties do not swell the front.
            rows = dict(zip(map(tuple, self.scores(met)), met, strict=True))
            known = {member.genotype for member in front}
            rivals = [member for member in rows.values() if member.genotype not in known]
            for start in range(0, len(rivals), 500):  # the sort's memory is quadratic
                front = self.unbeaten(front + rivals[start : start + 500])
        return front

    def result(self) -> dict[str, Any]:
        """With finalists, the best of them is the result."""
        self._flush()
        flags, result = self.flags, super().result()
        if not (self.data and flags.finalists):
            return result
        from search_extras.finalists import Contest

        chosen = shortlist.choose(self.front(), self._met(), flags.finalists)
        verdict = self.fitness.backend and self.fitness.backend.work.verdict
        contest = Contest(flags, self.data, chosen, verdict)
        contest.done = self.trainings
        result |= contest.decide(lambda: self.folder.save(self.state_dict()))
        return result | {"training": self.carried()} if flags.preset == "own" else result

    def carried(self) -> Settings:
        """What a training of the winner takes over from the search."""
        carried = self.flags.for_training() | {"batch_size": self.flags.batch_size}
        return {name: x for name, x in carried.items() if name not in ("dataset", "data", "gpu")}

    def listing(self, front: list[dict[str, Any]]) -> str:
        return table(list(map(Member.read, front)))

    def describe(self, result: dict[str, Any]) -> None:
        if "training" in result:
            self._describe_finalists(result)
        else:
            super().describe(result)
            if "finalists" in result:
                say(f"\nthe finalists:\n{self.listing(result['finalists'])}\n{result['verdict']}")
        if self.table:
            say(self.table.report(Member.read(result).cell))

    def _describe_finalists(self, result: dict[str, Any]) -> None:
        winner, *others = map(Member.read, result["finalists"])
        say(f"\nValidation accuracy after a short training:\n  the winner: {_summary(winner)}")
        for member in [x for x in others if x["seeds"] == winner["seeds"]][:2]:
            say(f"  another: {_summary(member)}")
        say(f"{result['verdict']}\nAll the finalists are in {self.folder.path / 'result.json'}.")


def _in_words(member: Member) -> str:
    import networks

    return networks.describe(member.cell, member.training)


def _summary(member: Member) -> str:
    params, madds = (utils.millions(member[name]) for name in ("params", "madds"))
    size = f"{params} parameters and {madds} MACs"
    return f"{member['val_top1']:.1f} %, with {size}\n    {_in_words(member)}"


def table(members: list[Member], names: list[str] | None = None) -> str:
    """Numbered rows, with a column for each of these figures, or for all."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return utils.millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    names = names or list(dict.fromkeys(name for m in members for name in m.figures))
    rows = [["", *names]]
    for n, member in enumerate(members, 1):
        rows.append([str(n), *(entry(name, member.figures.get(name)) for name in names)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ends = ["cell", *(member.genotype for member in members)]
    if members[0].training:
        ends = ["network", *map(_in_words, members)]
    lines = ([*map(str.rjust, row, widths), end] for row, end in zip(rows, ends, strict=True))
    return "\n".join(map("  ".join, lines))
