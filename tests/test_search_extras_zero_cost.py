"""Synflow, NASWOT and the parameter count."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import genotypes
import model
import utils
from runtime.spaces import NB201
from search_extras import zero_cost
from support import DARTS_SEARCH, SEARCH, final_network, populations, usable, write_table_of_cells
from train_search import search


class Layers(nn.Sequential):
    def forward(self, x):
        return super().forward(x), None


def test_synflow_by_hand():
    net = Layers(nn.Conv2d(1, 2, 1, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(2, 1))
    net[0].weight.data = torch.tensor([2.0, -3.0]).view(2, 1, 1, 1)
    net[3].weight.data = torch.tensor([[-5.0, 7.0]])
    # The two routes carry 2 * 5 + 3 * 7 = 31, which each of the two layers counts once.
    assert zero_cost.synflow(net, (1, 1, 1)) == pytest.approx(math.log(1 + 62))


def test_naswot_by_hand():
    images = torch.tensor([[1.0, 1, -1], [1, -1, -1]]).view(2, 3, 1, 1)
    # They agree on two of three units. With the identity, K is [[4, 2], [2, 4]].
    assert zero_cost.naswot(Layers(nn.ReLU()), images) == pytest.approx(math.log(12))


@pytest.mark.parametrize("fitness", ["synflow", "naswot"])
@pytest.mark.parametrize("toy", [SEARCH, DARTS_SEARCH], ids=["nb201", "darts"])
def test_they_search_in_both_spaces(fitness, toy):
    found = search(**usable(toy | {"fitness": fitness}), save="run")
    scores = {member["fitness"] for line in populations("run") for member in line}
    assert len(scores) > 1 and found["fitness"] in scores


def test_params_is_the_final_networks_unless_a_column_is_named(capsys):
    valid, _ = write_table_of_cells("t.csv")
    Path("t.csv").write_text(Path("t.csv").read_text().replace("cifar10_valid", "params"))
    toy = {"space": "nb201", "table": "t.csv", "pop_size": 3, "generations": 1}
    found = search(fitness="params", **toy)
    net = final_network(NB201, genotypes.parse(found["genotype"]), 10, 3)
    assert found["fitness"] == model.count_params(net) / 1e6
    assert "--fitness table:params" in capsys.readouterr().out
    found = search(fitness="table:params", maximise="params", **toy)
    assert found["fitness"] == valid[found["genotype"]]


def test_an_earlier_releases_search_on_a_column_of_such_a_name_keeps_to_the_column():
    valid, _ = write_table_of_cells("t.csv")
    Path("t.csv").write_text(Path("t.csv").read_text().replace("cifar10_valid", "synflow"))
    toy = {"space": "nb201", "table": "t.csv", "pop_size": 3, "generations": 1}
    search(fitness="table:synflow", maximise="synflow", **toy, save="run")
    as_then = {"format": 3, "fitness": "synflow"}
    config, state = utils.read_json(Path("run/config.json")), torch.load("run/checkpoint.pt")
    del config["maximise"], state["identity"]["maximise"]
    Path("run/config.json").write_text(json.dumps(config | as_then))
    state["identity"]["fitness"] = "synflow"
    torch.save(state | {"format": 3}, "run/checkpoint.pt")
    found = search(resume="run", generations=2)
    assert found["fitness"] == valid[found["genotype"]]
