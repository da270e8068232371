"""Tests of whole_networks/designs.py."""

import numpy as np
import pytest

from support import CPU
from train_search import SearchFlags
from whole_networks.designs import Designs


def designs_for(**settings):
    flags = SearchFlags.resolve({"preset": "own", "dataset": "shapes", "max_images": 40} | settings)
    return Designs(flags, flags.load_data(CPU))


@pytest.mark.parametrize("space", ["nb201", "darts"])
def test_bred_designs_survive_their_genes_and_their_text(space):
    designs, rng = designs_for(space=space, objectives="accuracy madds"), np.random.default_rng(0)
    seen = {name: set() for name in designs.choices}
    for _ in range(200):
        first, second = map(designs.read, rng.random((2, *designs.gene_shape)))
        for design in first, designs.mutated(first, rng), designs.crossed(first, second, rng):
            assert designs.read(designs.genes(design)) == design == designs.parsed(str(design))
            for name, values in seen.items():
                values.add(getattr(design, name))
    assert seen == {name: set(options) for name, options in designs.choices.items()}


def test_a_tight_limit_shrinks_the_images_before_the_network_is_very_narrow():
    free, limited = designs_for().default, designs_for(max_madds=1.5).default
    assert (free.side, free.views) == (16, True) and free.width > 8
    assert (limited.side, limited.views, limited.width) == (12, False, 8)


def test_the_users_flags_are_no_genes():
    choices = designs_for(no_crop=True, no_flip=True).choices
    assert (choices["side"], choices["views"], choices["augmentation"]) == ([16], [False], ["none"])
    assert designs_for(image_size=24).choices["side"] == [24]
