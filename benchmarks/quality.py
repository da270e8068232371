"""Compare the NAS-Bench-201 cells that --preset fast finds with random and with the largest cells.

    python benchmarks/quality.py nas_bench_201.csv --dataset cifar10

Finished searches are kept in --save and are not repeated.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import nasbench
import utils
from runtime.run_files import load_tensors
from runtime.spaces import NB201
from search_extras.sizes import Sizes
from train_search import search

COLUMNS = ["cifar10_test", "cifar100_test", "imagenet16_test"]
LIMIT = 0.4


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", help="NAS-Bench-201's accuracies, as nasbench.py reads them")
    parser.add_argument(
        "--dataset", default="cifar10", help="the images to search on (default: cifar10)"
    )
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=range(200, 210),
        help="the searches' seeds (default: 200 to 209)",
    )
    parser.add_argument(
        "--save",
        type=Path,
        default=Path("runs/quality"),
        help="the folder for the searches (default: runs/quality)",
    )
    args = parser.parse_args()
    table, sizes = nasbench.Table(args.table), Sizes(NB201, 10, (3, 32, 32))
    params = {str(cell): sizes(NB201.encode(cell))[0] / 1e6 for cell in table.cells()}

    def pick(name, seed, **settings):
        folder = args.save / name / str(seed)
        if not (folder / "result.json").exists():
            settings["resume" if (folder / "config.json").exists() else "save"] = folder
            with contextlib.redirect_stdout(io.StringIO()):
                search(args.dataset, space="nb201", seed=seed, **settings)
        return utils.read_json(folder / "result.json")["genotype"]

    def row(label, cells):
        figures = [[table.value(cell, column) for cell in cells] for column in COLUMNS]
        entries = [f"{np.mean(x):.2f} ± {np.std(x, ddof=min(1, len(x) - 1)):.2f}" for x in figures]
        largest = max(params[cell] for cell in cells)
        print(f"| {label} | {' | '.join(entries)} | {largest:.2f} | {len(cells)} |", flush=True)

    print(f"| | {' | '.join(COLUMNS)} | largest (M) | cells |")
    for limit in None, LIMIT:
        fast, under = {"preset": "fast", "max_params": limit}, f"-under-{limit}" if limit else ""
        for algo in "evnas", "nevonas":
            name = f"fast-{algo}{under}"
            row(name, [pick(name, seed, algo=algo, **fast) for seed in args.seeds])
        cells = []
        for seed in args.seeds:  # random search gets the larger of the two searches' budgets
            folders = [args.save / f"fast-{a}{under}" / str(seed) for a in ("evnas", "nevonas")]
            budget = max(len(load_tensors(f / "checkpoint.pt")["known"]) for f in folders)
            random = {"algo": "random", "generations": 1, "pop_size": budget}
            cells.append(pick(f"random{under}", seed, **fast, **random))
        row(f"random{under}", cells)
        most = max(size for size in params.values() if size <= (limit or np.inf))
        row(f"all of the largest cells{under}", [c for c, size in params.items() if size == most])


if __name__ == "__main__":
    with utils.one_line_errors():
        main()
