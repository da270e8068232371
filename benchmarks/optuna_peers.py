"""Run Optuna's samplers on NAS-Bench-201's table, for comparison with `experiment.py benchmark`.

    pip install optuna scipy
    python benchmarks/optuna_peers.py nas_bench_201.csv --sampler GPSampler --seeds 20

Each edge is one categorical parameter. As in our searches, a repeated cell costs no query.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import nasbench
from experiments import benchmark, results
from genotypes import PRIMITIVES_201, Genotype201

COLUMNS = ["cifar10_valid", "cifar100_valid", "imagenet16_valid"]
MOST_TRIALS = 3  # times the queries, for a sampler that keeps to cells that it knows


def picks(sampler, table, column, queries, top):
    """Run one search, and return the best cell so far after each query."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, known, best = optuna.create_study(direction="maximize", sampler=sampler), {}, []
    while len(known) < queries and len(study.get_trials(deepcopy=False)) < MOST_TRIALS * queries:
        trial = study.ask()
        cell = Genotype201(
            tuple(trial.suggest_categorical(str(n), PRIMITIVES_201) for n in range(6))
        )
        if cell not in known:
            known[cell] = table.value(cell, column)
            best.append(max(known, key=known.get))
        study.tell(trial, known[cell])
        if known[cell] == top:  # no later trial could change the outcome
            break
    return best + best[-1:] * (queries - len(best))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", help="NAS-Bench-201's accuracies, as nasbench.py reads them")
    parser.add_argument(
        "--sampler",
        choices=["GPSampler", "TPESampler"],
        default="GPSampler",
        help="Optuna's search algorithm (default: GPSampler)",
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        default=COLUMNS,
        help="the columns to search (default: the three validation accuracies)",
    )
    parser.add_argument(
        "--seeds", type=int, default=20, help="the number of searches of each column (default: 20)"
    )
    parser.add_argument(
        "--max_queries",
        type=int,
        default=100,
        help="the number of distinct cells that a search may score (default: 100)",
    )
    args = parser.parse_args()
    import optuna  # only now, so that --help works without it

    table = nasbench.Table(args.table)
    for column in args.columns:
        top, runs = np.max([table.value(cell, column) for cell in table.cells()]), []
        for seed in range(args.seeds):
            sampler = getattr(optuna.samplers, args.sampler)(seed=seed)
            chosen = picks(sampler, table, column, args.max_queries, top)
            regrets = [top - table.value(cell, column) for cell in chosen]
            runs.append(benchmark.figures(regrets, table.row(chosen[-1]), column))
        print(results.tabulate({f"{column}: {args.sampler}": runs}), flush=True)


if __name__ == "__main__":
    main()
