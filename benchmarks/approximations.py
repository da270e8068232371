"""Measure how --race and lower precision change the ranking of cells on a trained supernet.

    python benchmarks/approximations.py RUN_FOLDER

A pool of random cells is scored once on every validation image. Each race is then replayed from
those answers, on a new draw of 50 of the cells and a new order of the images.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import train_search
import utils
from experiments.correlations import kendall_tau
from runtime import devices, resuming
from search_extras import racing
from train_search import SearchFlags


def answers(scorer, genes, images):
    """Return whether each individual classifies each of the first validation images correctly."""
    rows, batches = [], list(torch.arange(images).split(scorer.eval_batch_size))
    for one in utils.Progress("scoring")(genes, len(genes)):
        alpha = torch.from_numpy(scorer.space.decode(one, 1)).float().to(scorer.device)
        with scorer.backend.options.autocast(), torch.no_grad():
            logits_of = scorer.backend.scorer(alpha, scorer.calibration)
            batch = scorer.valid_images.batches(batches)
            rows.append(torch.cat([logits_of(x).argmax(1) == y for x, y in batch]))
    return torch.stack(rows).cpu().numpy()


def replay(right):
    """Simulate one race from the stored answers.

    Return how many points its winner lies below the best cell, and Kendall's tau between its
    ranking and the full one: over all cells, and over the worse half.
    """
    raced = racing.race(lambda who, start, stop: right[who, start:stop].sum(1), *right.shape)
    true = 100 * right.mean(1)
    lower = np.argsort(true)[: len(true) // 2]
    taus = kendall_tau(raced, true), kendall_tau(raced[lower], true[lower])
    return true.max() - true[raced.argmax()], *taus


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", help="the folder of a search that has trained a supernet")
    parser.add_argument("--cells", type=int, default=80, help="the size of the pool (default: 80)")
    parser.add_argument("--races", type=int, default=200, help="the number of races (default: 200)")
    args = parser.parse_args()
    given, run = {"resume": args.run, "precision": "float32"}, resuming.open_run(Path(args.run))
    flags = resuming.resumed_flags(SearchFlags, given)
    device, rng = devices.choose_device(flags.gpu, flags.device), np.random.default_rng(0)
    data = flags.load_data(device, run.splits(flags))
    scorer = train_search.Supernet(flags, data, device)
    scorer.load_state_dict(run.checkpoint)
    genes = rng.random((args.cells, *scorer.space.gene_shape))

    right = answers(scorer, genes, len(scorer.valid_images))
    accuracy = 100 * right.mean(1)
    print(f"{args.cells} cells score {accuracy.min():.2f} to {accuracy.max():.2f} %")
    draws = (rng.permutation(right)[:50] for _ in range(args.races))
    lost, tau, lower = np.array([replay(rng.permutation(draw, axis=1)) for draw in draws]).T
    print(
        f"{args.races} races: the winner is {lost.mean():.3f} points below the best on average, "
        f"{lost.max():.2f} at worst, and is the best in {100 * (lost == 0).mean():.0f} %; "
        f"tau {tau.mean():.2f} over all, {lower.mean():.2f} in the lower half"
    )

    # On a GPU that has Triton, this scores in float16.
    rounding = train_search.Supernet(replace(flags, precision="bfloat16"), data, device)
    rounding.load_state_dict(scorer.state_dict())
    images = min(2048, right.shape[1])
    exact, rounded = (
        100 * x.mean(1) for x in (right[:24, :images], answers(rounding, genes[:24], images))
    )
    print(
        f"bfloat16, {len(exact)} cells on {images} images: scores move on average by "
        f"{abs(exact - rounded).mean():.2f} points; tau {kendall_tau(exact, rounded):.2f}"
    )


if __name__ == "__main__":
    with utils.one_line_errors():
        main()
