"""Measure `--preset own` against plain_cnn.py. Run nothing else meanwhile.

    python benchmarks/own.py eurosat.npz omniglot.npz

Every search and training runs in a new process. Finished ones are kept in --save, and not repeated.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from runtime.run_files import read_history

ROOT = Path(__file__).resolve().parents[1]


def timed(folder, script, *arguments):
    """Run a script, unless it has run before. Return its seconds, peak memory and output."""
    record = Path(f"{folder}.json")
    if not record.exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        start, command = time.time(), [sys.executable, ROOT / script, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(output)
        figures = {"seconds": time.time() - start, "GB": usage.ru_maxrss / 1e6, "output": output}
        record.write_text(json.dumps(figures))
    return json.loads(record.read_text())


def ours(folder, script, *arguments):
    figures = timed(folder, script, *arguments, "--save", folder)
    return figures | json.loads((folder / "result.json").read_text())


def trained(folder, arch, data, seeds):
    flags = "train_final.py", "--arch", arch, "--dataset", data, "--seed"
    runs = [ours(folder / f"seed{seed}", *flags, seed) for seed in seeds]
    for seed, run in zip(seeds, runs, strict=True):
        epochs = read_history(folder / f"seed{seed}")
        run |= {"command": run["seconds"], "seconds": sum(line["seconds"] for line in epochs)}
    return runs


def plain_command(data, search, width):
    """Return the script and the flags of a plain CNN that flips its images if the search did."""
    mirrors = json.loads((search / "config.json").read_text())["splits"]["spec"]["mirrors"]
    return ["benchmarks/plain_cnn.py", data, "--width", width, *["--flip"] * bool(mirrors)]


def plain(folder, data, search, width, rivals, seeds):
    """Train the plain CNN for as long as `rivals`, our trainings, took.

    Its epochs are chosen to fill the time of our whole command. If it ends sooner than our epochs
    alone did, it is trained again for longer.
    """
    flags = plain_command(data, search, width)

    def run(name, epochs, seed):
        output = timed(folder / name, *flags, "--epochs", epochs, "--seeds", seed)["output"]
        return json.loads(output) | {"epochs": epochs}

    runs = [run("pace", 2, 0)]
    for attempt in itertools.count():
        for seed in seeds:  # each at the pace of the one before
            epochs = math.ceil(mean(rivals, "command") * runs[-1]["epochs"] / runs[-1]["seconds"])
            runs.append(run(f"seed{seed}{'+' * attempt}", epochs, seed))
        if mean(runs[-len(seeds) :], "seconds") >= mean(rivals, "seconds"):
            return runs[-len(seeds) :]


def mean(runs, name):
    return np.mean([run[name] for run in runs])


def entry(runs):
    spread = f" ± {np.std([run['top1'] for run in runs], ddof=1):.1f}" if len(runs) > 1 else ""
    return f"{mean(runs, 'top1'):.1f}{spread} | {mean(runs, 'seconds'):.0f} s"


def in_equal_time(folder, data, seeds):
    own, search = ("train_search.py", "--preset", "own", "--dataset", data), folder / "search"
    outcome = ours(search, *own)
    runs = unsearched = trained(folder / "winner", search, data, seeds)
    if "replaces" in outcome["verdict"]:
        ours(folder / "first", *own, "--finalists", 1, "--finalist_steps", 1)
        unsearched = trained(folder / "default", folder / "first", data, seeds)
    theirs = plain(folder / "plain", data, search, 16, runs, seeds)
    cost = f"{outcome['seconds']:.0f} s, {outcome['GB']:.1f} GB"
    default = "the same" if unsearched is runs else entry(unsearched).partition(" |")[0]
    lead = mean(runs, "top1") - mean(theirs, "top1")
    print(f"| {data.stem} | {cost} | {entry(runs)} | {default} | {entry(theirs)} | {lead:+.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="+", type=Path, help=".npz files, as plain_cnn.py reads them")
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[0, 1, 2],
        help="the trainings' seeds (default: 0 1 2)",
    )
    parser.add_argument(
        "--save",
        type=Path,
        default=Path("runs/own"),
        help="the folder for the runs (default: runs/own)",
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for path in args.data:
        in_equal_time(args.save / path.stem, path, args.seeds)
