"""Seeded toy runs, whose histories a change of structure must leave as they are.

After a change that is meant to alter them: PYTHONPATH=. python tests/toy_runs.py
It refuses a run whose history depends on rounding, as that would differ on another processor.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

import train_final
import train_search
from runtime.run_files import read_history
from support import CELL_201, SEARCH, TRAIN_201, dilated, nearly, noise

RECORD = Path(__file__).parent / "data/toy_runs.json"
IMAGES = {"dataset": "shapes", "max_images": 40, "image_size": 8, "device": "cpu"}
SUPERNET = SEARCH | {"batch_size": 6}
DARTS = IMAGES | {"init_channels": 2, "layers": 3, "nodes": 2, "batch_size": 6}
FINALISTS = {"finalists": 3, "finalist_steps": 8, "final_channels": 2, "final_num_cells": 1}
OWN = IMAGES | {"preset": "own", "pop_size": 2, "finalist_steps": 2, "max_params": 0.01}
FUNCTION = {"space": "nb201", "fitness": noise, "device": "cpu"}
RUNS = {
    "evnas": DARTS | {"pop_size": 3, "generations": 2},
    "nevonas": SUPERNET | {"algo": "nevonas", "generations": 3, "accumulate": 2},
    "nevonas of 0.5": SUPERNET
    | {"algo": "nevonas", "generations": 3, "accumulate": 2, "count_parents_twice": True},
    "stale": SUPERNET | {"algo": "nevonas", "stale_survivors": True, "bn": "running"},
    "random": SUPERNET | {"algo": "random", "decode": "none", "start_from": CELL_201},
    "authors": SUPERNET | {"preset": "authors", "algo": "nevonas"},
    "limited": SUPERNET | {"preset": "fast", "pop_size": 6, "max_params": 0.004} | FINALISTS,
    "regularized": FUNCTION | {"algo": "regularized", "pop_size": 4, "max_queries": 9},
    "surrogate": FUNCTION
    | {"algo": "surrogate", "max_queries": 11, "objectives": "accuracy params"},
    "functions": {"objectives": [noise, dilated], "pop_size": 4, "generations": 3, "device": "cpu"},
    "own": OWN | {"finalists": 4},
    "own front": OWN | {"finalists": 10, "objectives": "accuracy params"},
    "final": TRAIN_201 | {"arch": CELL_201, "epochs": 3, "keep": "best", "balance_classes": True},
    "parts": TRAIN_201 | {"arch": "ResNet", "epochs": 2, "accumulate": 2, "cutout": True},
    "plain cnn": TRAIN_201
    | {"arch": "PlainCNN", "epochs": 2, "stem": "white", "views": True, "seed": 2},
}


def outcome(name, folder):
    """The history and the result, without the times."""
    run = train_final.train if "arch" in RUNS[name] else train_search.search
    backend = {"backend": "plain"} if "dataset" in RUNS[name] else {}
    result = run(**RUNS[name], **backend, save=folder)
    unrecorded = ("folder", "format", "top1_interval", "top5_interval")
    return [
        {key: x for key, x in line.items() if "seconds" not in key and key not in unrecorded}
        for line in [*read_history(Path(folder)), result]
    ]


def outcome_with_other_rounding(name, folder, seed):
    generator = torch.Generator().manual_seed(seed)

    def disturbed(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and output.device.type == "cpu":
            return output * (1 + 1e-7 * torch.randn(output.shape[1], 1, 1, generator=generator))
        return output

    with torch.nn.modules.module.register_module_forward_hook(disturbed):
        return outcome(name, f"{folder}{seed}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {name: outcome(name, f"{folder}/{name}") for name in RUNS}
        for name, expected in outcomes.items():
            others = (outcome_with_other_rounding(name, f"{folder}/{name}", n) for n in range(8))
            if any(other != nearly(expected) for other in others):
                sys.exit(f"rounding changes the history of {name!r}: give it another seed")
    RECORD.write_text(json.dumps(outcomes) + "\n")
