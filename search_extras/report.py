"""The closing lines of a search with finalists, or with more figures than the papers'."""

from pathlib import Path
from typing import Any

import utils
from runtime.searches import Member
from utils import say


def _network(member: Member) -> str:
    """Its validation accuracy, its size and what it is."""
    import networks

    params, madds = (utils.millions(member[name]) for name in ("params", "madds"))
    what = networks.describe(member.cell, member.training)
    return f"{member['val_top1']:.1f} %, with {params} parameters and {madds} MACs\n    {what}"


def networks_chosen(result: dict[str, Any], folder: Path) -> None:
    from search_extras import designs  # which needs networks/

    winner, *others = map(Member.read, result["finalists"])
    say("\nValidation accuracy after a short training:")
    say(f"  the winner: {_network(winner)}")
    for plain in filter(designs.is_plain_cnn, others):
        say(f"  a plain CNN: {_network(plain)}")
    longest = [m for m in others if m["seeds"] == winner["seeds"] and not designs.is_plain_cnn(m)]
    for member in longest[:2]:
        say(f"  a runner-up: {_network(member)}")
    say(f"{result['verdict']}\nAll the finalists are in {folder / 'result.json'}.")


def table(members: list[dict[str, Any]]) -> str:
    """Numbered rows, with a column for each figure."""

    def entry(name: str, value: float | None) -> str:
        if value is None:
            return ""
        if name in ("params", "madds"):
            return utils.millions(value)
        return f"{value:.3g} ms" if name == "latency" else f"{value:.4g}"

    names = list(dict.fromkeys(name for m in members for name in m if name != "genotype"))
    rows = [["", *names]]
    rows += [[str(n), *(entry(x, m.get(x)) for x in names)] for n, m in enumerate(members, 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ["cell", *(member["genotype"] for member in members)]
    lines = ([*map(str.rjust, row, widths), cell] for row, cell in zip(rows, cells, strict=True))
    return "\n".join(map("  ".join, lines))
