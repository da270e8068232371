"""Tests of the seeded toy runs of toy_runs.py."""

import json

import pytest

import toy_runs
from support import nearly

pytestmark = pytest.mark.usefixtures("_unchecked")


@pytest.mark.parametrize("name", toy_runs.RUNS)
def test_a_seeded_toy_run_has_its_recorded_history(name):
    assert toy_runs.outcome(name, "run") == nearly(json.loads(toy_runs.RECORD.read_text())[name])
