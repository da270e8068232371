"""What a search prints: a line for each generation, and its closing lines."""

import math
from pathlib import Path
from typing import Any

import numpy as np

import networks
import visualize
from flags import Settings
from nasbench import Table
from runtime import messages, say
from runtime.members import Member
from search_flags import SearchFlags
from selection import designs


def generation(line: dict[str, Any], generations: int) -> None:
    fitness = [member["fitness"] for member in line["population"]]
    fitness = list(filter(math.isfinite, fitness)) or fitness
    left = (generations - line["generation"]) * (line["train_seconds"] + line["fitness_seconds"])
    loss = "" if line["loss"] is None else f"loss {line['loss']:.3f}, "
    say(
        f"generation {line['generation']}/{generations}: {loss}best fitness {max(fitness):.4g}, "
        f"mean {np.mean(fitness):.4g}; {messages.duration(left)} left"
    )


def _table(members: list[dict[str, Any]]) -> str:
    """Numbered rows, with a column for each figure."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return messages.millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    names = list(dict.fromkeys(name for m in members for name in m if name != "genotype"))
    rows = [["", *names]]
    rows += [[str(n), *(entry(x, m.get(x)) for x in names)] for n, m in enumerate(members, 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ["cell", *(member["genotype"] for member in members)]
    return "\n".join(
        "  ".join([*map(str.rjust, row, widths), cell])
        for row, cell in zip(rows, cells, strict=True)
    )


def _network(member: Member) -> str:
    """Its validation accuracy, its size and what it is."""
    params, madds = (messages.millions(member[name]) for name in ("params", "madds"))
    what = networks.describe(member.cell, member.training)
    return f"{member['val_top1']:.1f} %, with {params} parameters and {madds} MACs\n    {what}"


def _classifier(result: dict[str, Any], folder: Path) -> None:
    winner, *others = map(Member.read, result["finalists"])
    say("\nValidation accuracy after a short training:")
    say(f"  the winner: {_network(winner)}")
    for plain in filter(designs.is_plain_cnn, others):
        say(f"  a plain CNN: {_network(plain)}")
    longest = [m for m in others if m["seeds"] == winner["seeds"] and not designs.is_plain_cnn(m)]
    for member in longest[:2]:
        say(f"  a runner-up: {_network(member)}")
    say(f"{result['verdict']}\nAll the finalists are in {folder / 'result.json'}.")


def _cells(flags: SearchFlags, result: dict[str, Any], folder: Path) -> None:
    if "front" in result:
        say(f"\nthe front:\n{_table(result['front'])}")
    if "finalists" in result:
        say(f"\nthe finalists:\n{_table(result['finalists'])}\n{result['verdict']}")
    elif len(result.get("front", [])) > 1:
        say(
            f"The front is the result. Its cell N is --arch {messages.quoted(f'{folder}:N')}; to "
            "let validation images choose among them, resume this run with --finalists K."
        )
    if flags.algo == "random" and flags.chosen_fitness == "supernet":
        say("\nAs in the paper's Rand, the result is the best of the last generation alone.")
    say(f"\nbest cell, with fitness {result['fitness']:.4g}:\n{result['genotype']}")


def demo_training(flags: SearchFlags) -> Settings:
    """One that ends in about a minute on a CPU."""
    depth = {"layers": 3} if flags.space == "darts" else {"num_cells": 1}
    return {"init_channels": 8, **depth, "epochs": 4, "batch_size": 32}


def closing(flags: SearchFlags, result: dict[str, Any], folder: Path, table: Table | None) -> None:
    if "training" in result:
        _classifier(result, folder)
    else:
        _cells(flags, result, folder)
    if messages.is_main() and visualize.available():
        visualize.draw_run(folder)
    if table:
        say(table.report(Member.read(result).cell))
    if isinstance(flags.dataset, str):
        arguments = ["--arch", folder]
        quick = demo_training(flags) if flags.preset == "demo" else {}
        for name, value in (quick | flags.for_training()).items():
            if name not in result.get("training", {}):
                arguments += [f"--{name}"] if value is True else [f"--{name}", value]
        say(f"\nto train it:\n{messages.command('train_final', *arguments)}")
