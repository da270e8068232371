"""Tests of whole_networks/designs.py and ladder.py."""

import numpy as np
import pytest

from support import CPU
from train_search import SearchFlags
from whole_networks import ladder
from whole_networks.designs import Design, Designs


def designs_for(**settings):
    flags = SearchFlags.resolve(
        {"preset": "own", "dataset": "shapes", "max_images": 1000} | settings
    )
    return Designs(flags, flags.load_data(CPU))


@pytest.mark.parametrize("space", ["nb201", "darts"])
@pytest.mark.parametrize("limit", [{}, {"max_madds": 1}, {"max_params": 0.02}])
def test_the_ladder_has_distinct_networks_within_the_limits(space, limit):
    designs = designs_for(space=space, objectives="accuracy madds", no_flip=True, **limit)
    candidates = ladder.candidates(designs)
    members = list(map(designs.member, candidates))
    assert candidates[0] == designs.default and len(set(members)) == len(members) > 1
    assert all(Design.parse(str(design)) == design for design in candidates)
    assert all(x["madds"] <= 1e6 * limit.get("max_madds", 99) for x in members)
    assert all(x["params"] <= 1e6 * limit.get("max_params", 99) for x in members)


def test_the_ladder_leaves_no_wide_gap_and_tiny_networks_train_longer_only_in_the_end():
    designs = designs_for(objectives="accuracy madds", no_flip=True)
    members = sorted(map(designs.member, ladder.candidates(designs)), key=lambda x: x["madds"])
    sizes = np.array([member["madds"] for member in members])
    assert sizes[-1] / sizes[0] > 128 and (sizes[1:] / sizes[:-1]).max() < 2
    assert {x.training["skeleton"] for x in members} == {"pool3", "pool4", "mobile", "mobile_deep"}
    smallest, default = members[0], designs.member(designs.default)
    assert smallest.training["epochs"] > 2 * default.training["epochs"]
    assert designs.steps(smallest) < 1.7 * designs.steps(default)


def test_a_tight_limit_brings_separable_convolutions_and_then_smaller_images():
    free, small, tiny = (
        designs_for(max_madds=x, mirror="left-right").default for x in (None, 0.3, 0.04)
    )
    assert (free.skeleton, free.side, free.views) == ("pool3", 16, True) and free.width > 8
    assert (small.skeleton, small.side, small.views) == ("mobile", 16, False)
    assert (tiny.skeleton, tiny.side) == ("mobile", 12) and tiny.width >= 8


def test_no_candidate_overrides_the_users_flags():
    candidates = ladder.candidates(designs_for(no_crop=True, no_flip=True))
    assert {(x.side, x.views, x.augmentation) for x in candidates} == {(16, False, "none")}
    resized = designs_for(image_size=24, objectives="accuracy madds", no_flip=True)
    assert {design.side for design in ladder.candidates(resized)} == {24}
