"""train_search.py --preset own, with random networks in place of the ladder's. front.py runs it.

They follow the default network, and each is made as wide as a random size allows. Their sizes are
spread as the ladder's are.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import train_search
from whole_networks import ladder, skeletons

NETWORKS, HALVINGS, NARROWEST = 50, 8, 4


def random_designs(designs):
    rng, chosen = np.random.default_rng(designs.flags.seed), {}
    traits = {
        "skeleton": list(skeletons.SKELETONS),
        "depth": [1, 2, 3],
        "side": designs.sides,
        "stem": ["white", "plain", "standard"],
        "head": ["quarters", "mean", "max"],
    }
    while len(chosen) < NETWORKS:
        cell = designs.space.derive(rng.random(designs.space.gene_shape))
        drawn = {name: values[rng.integers(len(values))] for name, values in traits.items()}
        halvings = len(chosen) % HALVINGS + rng.random()
        madds = designs.training_madds(designs.default) / 2**halvings
        design = designs.near(designs.default._replace(cell=cell, **drawn), madds)
        if design and design.width >= NARROWEST:
            chosen[designs.member(design)] = design
    return [designs.default, *chosen.values()]


if __name__ == "__main__":
    ladder.candidates = random_designs
    train_search.main()
