"""train_search.py with two rivals of the breeding of a front. front.py runs it.

Both start from the same first networks as the breeding does, and differ only in what follows:

    --algo ladder            the usual network at ever more sizes, until every width has been tried
    --algo random_designs    random networks, each made as wide as a random budget allows
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import evolution
import train_search
from search_extras.algorithms import Surrogate

HALVINGS = 8  # the sizes reach down to the default's, halved so many times
NARROWEST = 4


class Rival(Surrogate):
    def _breed(self):
        default, chosen = self.space.default, []
        taken = {self.space.member(self.space.parsed(text)) for text in self.known}
        for design in self.proposals(self.space.training_madds(default)):
            if design and self.space.member(design) not in taken:
                taken.add(self.space.member(design))
                chosen.append(design)
            if len(chosen) == self.pop_size:
                break
        return self._genes(chosen + [default] * (self.pop_size - len(chosen)))


class Ladder(Rival):
    def __post_init__(self):
        super().__post_init__()
        self.is_complete = False

    def proposals(self, largest):
        if not self.is_complete:
            for offset in 0.5, 0.25, 0.75:
                for halvings in np.arange(HALVINGS) + offset:
                    yield self.space.usual_at(largest / 2**halvings)
        self.is_complete = True


class RandomDesigns(Rival):
    def proposals(self, largest):
        for _ in range(100):
            design = self.space.read(self.rng.random(self.shape))
            design = self.space.near(design, largest / 2 ** self.rng.uniform(0, HALVINGS))
            if design and design.width >= NARROWEST:
                yield design


if __name__ == "__main__":
    evolution.ALGORITHMS.update(ladder=Ladder, random_designs=RandomDesigns)
    train_search.main()
