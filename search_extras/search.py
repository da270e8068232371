"""A search with size limits, costs or functions as objectives, known cells, or finalists."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

import genotypes
import novelty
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

if TYPE_CHECKING:
    pass

_COSTS = ("params", "madds", "latency")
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
        # A whole network's width is fitted to the limits, whatever its cell.
        self.limited = np.isfinite(self.limits).any() and not flags.chooses_network
        if self.limited:
            self._check_limits()
        if self.data and flags.chooses_network:  # now, since the limits may leave no network
            from search_extras.designs import Designer

            least = Member(str(self.space.derive(np.zeros(self.space.gene_shape))), {})
            Designer(flags, self.data).finalists([least], 1)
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

    def _latency_of_network(self, member: Member) -> float:
        from backends import latency
        from train_final import TrainFlags

        classes, shape = self._dimensions()
        blueprint = TrainFlags.resolve(member.training | {"arch": member.genotype}).blueprint()
        return latency.milliseconds(blueprint.build(classes, shape[0]), shape, self.fitness.device)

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
        scores = super().scores(members) * [-1 if x in _COSTS else 1 for x in self.objectives]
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
        from search_extras import finalists, trials

        chosen = shortlist.choose(self.front(), self._met(), flags.finalists)
        verdict = self.fitness.backend and self.fitness.backend.work.verdict
        contest = trials.Trials(flags, self.data, chosen, self.trainings, verdict)
        if flags.chooses_network:
            self._score(contest.finalists)
            result = {"front": result["front"]} if "front" in result else {}
        result |= finalists.decide(contest, lambda: self.folder.save(self.state_dict()))
        if flags.preset == "own" or flags.chooses_network:
            result["training"] = self._carried() | result.get("training", {})
        return result

    def _score(self, members: list[Member]) -> None:
        """Whole networks may have cells that the evolution has not met."""
        cells = [member.cell for member in members]
        scorers = {"fitness": self.fitness, **self.measures}
        figures = {k: fitnesses.score_cells(x, cells) for k, x in scorers.items() if k != "latency"}
        if "latency" in self.objectives:
            figures["latency"] = np.array(list(map(self._latency_of_network, members)))
        if "novelty" in self.objectives:
            items = list(map(genotypes.connections, cells))
            figures["novelty"] = novelty.novelty(items, self.archive, self.flags.knn)
        for n, member in enumerate(members):
            member.figures |= {name: x[n].item() for name, x in figures.items()}

    def _carried(self) -> Settings:
        """What a training of the winner takes over from the search."""
        carried = self.flags.for_training() | {"batch_size": self.flags.batch_size}
        if self.flags.chooses_network and self.flags.image_size:
            carried["image_size"] = self.flags.image_size
        return {name: x for name, x in carried.items() if name not in ("dataset", "data", "gpu")}

    def listing(self, front: list[dict[str, Any]]) -> str:
        return _table(front)

    def describe(self, result: dict[str, Any]) -> None:
        if "training" in result:
            from search_extras import finalists

            finalists.report(result, self.folder.path)
        else:
            super().describe(result)
            if "finalists" in result:
                say(f"\nthe finalists:\n{_table(result['finalists'])}\n{result['verdict']}")
        if self.table:
            say(self.table.report(Member.read(result).cell))


def _table(members: list[dict[str, Any]]) -> str:
    """Numbered rows, with a column for each figure."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return utils.millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    names = list(dict.fromkeys(name for m in members for name in m if name != "genotype"))
    rows = [["", *names]]
    rows += [[str(n), *(entry(x, m.get(x)) for x in names)] for n, m in enumerate(members, 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ["cell", *(member["genotype"] for member in members)]
    lines = ([*map(str.rjust, row, widths), cell] for row, cell in zip(rows, cells, strict=True))
    return "\n".join(map("  ".join, lines))
