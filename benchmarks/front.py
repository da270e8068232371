"""Measure the fronts of `--preset own`. Run nothing else on the same cores meanwhile.

    python benchmarks/front.py eurosat.npz omniglot.npz --rows ladder random_designs plain

The ladder may take up to --minutes, and random designs get the time that it took. Of each front,
the network that validated best within each budget of multiply-adds is trained in full, and tested.
The plain CNN trains for as many epochs as the ladder's network.
Finished runs are kept in --save, and are not repeated.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import model
import own
import plain_cnn

BUDGETS = 0.25e6, 1e6, 4e6, 16e6
ROWS = "ladder", "random_designs", "plain"


def searched(folder, row, data, seed, minutes):
    """Return the test results of a search's best network within each budget."""
    flags = ["--preset", "own", "--objectives", "accuracy", "madds"]
    flags += ["--dataset", data, "--seed", seed, "--minutes"]
    result = own.ours(folder / "ladder", "train_search.py", *flags, minutes)
    if row == "random_designs":
        script = "benchmarks/random_designs.py"
        result = own.ours(folder / row, script, *flags, result["seconds"] / 60)
    runs = []
    for budget in BUDGETS:
        within = [(n, x) for n, x in enumerate(result["front"], 1) if x["madds"] <= budget]
        if not within:
            sys.exit(f"the front of {folder / row} has no network of {budget / 1e6:g} M or less")
        n, member = within[0]  # a front is in the order of its accuracy
        network = json.dumps([member["genotype"], member["training"]], sort_keys=True)
        name = hashlib.sha256(network.encode()).hexdigest()[:8]  # rows often choose the same one
        (run,) = own.trained(folder / name, f"{folder / row}:{n}", data, [seed])
        runs.append(run | {"epochs": member["training"]["epochs"]})
    return runs


def of_plain_cnns(folder, data, seed, minutes):
    """Return the results of the narrowest plain CNNs that are as large as the ladder's networks."""
    shape = plain_cnn.images(np.load(data)["x_train"][:1]).shape[1:]
    widths = {model.count_madds(plain_cnn.network(shape[0], C, 2), shape): C for C in range(1, 65)}
    runs = []
    for n, rival in enumerate(searched(folder, "ladder", data, seed, minutes)):
        madds = min(x for x in widths if x >= rival["madds"])
        command = own.plain_command(data, folder / "ladder", widths[madds])
        flags = "--epochs", rival["epochs"], "--seeds", seed
        output = own.timed(folder / f"plain{n}", *command, *flags)["output"]
        runs.append(json.loads(output) | {"madds": madds})
    return runs


def report(row, data, seed, args):
    folder = args.save / f"{data.stem}{seed}"
    if row == "plain":
        runs = of_plain_cnns(folder, data, seed, args.minutes)
    else:
        runs = searched(folder, row, data, seed, args.minutes)
    entries = [f"{x['top1']:.2f} ({x['madds'] / 1e6:.2f} M, {x['seconds']:.0f} s)" for x in runs]
    print(
        f"| {data.stem} | {seed} | {row} | {' | '.join(entries)} | {own.mean(runs, 'top1'):.2f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="+", type=Path, help=".npz files, as plain_cnn.py reads them")
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=ROWS, help="what to measure (default: all)"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0, 1], help="the searches' seeds (default: 0 1)"
    )
    parser.add_argument(
        "--minutes", type=float, default=10, help="the time of each search (default: 10)"
    )
    parser.add_argument(
        "--save",
        type=Path,
        default=Path("runs/front"),
        help="the folder for the runs (default: runs/front)",
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for seed in args.seeds:
        for data in args.data:
            for row in args.rows:
                report(row, data, seed, args)
