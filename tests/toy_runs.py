"""Seeded toy runs, whose histories a change of structure must leave as they are.

After a change that is meant to alter them: PYTHONPATH=. python tests/toy_runs.py
"""

import json
import tempfile
from pathlib import Path

import torch

import train_final
import train_search
from runtime.run_folder import read_history
from support import CELL_201, SEARCH, TRAIN

RECORD = Path(__file__).parent / "data/toy_runs.json"
FINALISTS = {"finalists": 3, "finalist_steps": 8, "final_channels": 2, "final_num_cells": 1}
SEARCH = SEARCH | {"batch_size": 6}
RUNS = {
    "evnas": SEARCH | {"space": "darts", "layers": 3, "nodes": 2},
    "nevonas": SEARCH | {"algo": "nevonas", "generations": 3, "accumulate": 2},
    "stale": SEARCH | {"algo": "nevonas", "stale_survivors": True, "bn": "running"},
    "random": SEARCH | {"algo": "random", "decode": "none", "start_from": CELL_201},
    "limited": SEARCH | {"preset": "fast", "pop_size": 6, "max_params": 0.004} | FINALISTS,
    "final": TRAIN | {"arch": CELL_201, "epochs": 3, "keep": "best", "balance_classes": True},
    "parts": TRAIN | {"arch": "ResNet", "epochs": 2, "accumulate": 2, "cutout": True},
}


def outcome(name, folder):
    """The history and the result, without the times."""
    run = train_final.train if "arch" in RUNS[name] else train_search.search
    result = run(**RUNS[name], backend="plain", save=folder)
    lines = [*read_history(Path(folder)), result]
    return [
        {
            k: x
            for k, x in line.items()
            if "seconds" not in k
            and k not in ("folder", "format", "top1_interval", "top5_interval")
        }
        for line in lines
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {name: outcome(name, f"{folder}/{name}") for name in RUNS}
    RECORD.write_text(json.dumps(outcomes) + "\n")
