"""The closing lines of a search that has chosen among whole networks."""

from pathlib import Path
from typing import Any

import networks
import utils
from runtime.searches import Member
from search_extras import designs
from utils import say


def _network(member: Member) -> str:
    """Its validation accuracy, its size and what it is."""
    params, madds = (utils.millions(member[name]) for name in ("params", "madds"))
    what = networks.describe(member.cell, member.training)
    return f"{member['val_top1']:.1f} %, with {params} parameters and {madds} MACs\n    {what}"


def networks_chosen(result: dict[str, Any], folder: Path) -> None:
    winner, *others = map(Member.read, result["finalists"])
    say("\nValidation accuracy after a short training:")
    say(f"  the winner: {_network(winner)}")
    for plain in filter(designs.is_plain_cnn, others):
        say(f"  a plain CNN: {_network(plain)}")
    longest = [m for m in others if m["seeds"] == winner["seeds"] and not designs.is_plain_cnn(m)]
    for member in longest[:2]:
        say(f"  a runner-up: {_network(member)}")
    say(f"{result['verdict']}\nAll the finalists are in {folder / 'result.json'}.")
