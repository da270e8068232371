"""The networks that --preset own trains, in order. Edit these lists to try others.

They are fixed, and nothing is bred: even with more time, breeding had no clear lead over a ladder
of sizes. docs/measurements.md has that comparison.
"""

from collections.abc import Iterator

import genotypes
from runtime.presets import Settings
from utils import UserError
from whole_networks.designs import FAMILIES, Design, Designs
from whole_networks.recipe import CONVOLUTION

_HALVINGS = 8  # the smallest networks have the default's size, halved so many times


def candidates(designs: Designs) -> list[Design]:
    """Return the default, that with each cell of --start_from, and then the others, each once."""
    others = _smaller(designs) if designs.flags.trades_off_cost else _variants(designs)
    in_order = [designs.default, *_with_given_cells(designs), *filter(None, others)]
    return list({designs.member(design): design for design in in_order}.values())


def _with_given_cells(designs: Designs) -> Iterator[Design]:
    for text in designs.flags.start_from or []:
        cell = genotypes.parse(text, any_operation=True)
        if not (design := designs.allowed(designs.default._replace(cell=cell))):
            raise UserError(
                f"--start_from {cell} has no path from its input to its output, or is over "
                "the size limit even at width 2"
            )
        yield design


def _smaller(designs: Designs) -> Iterator[Design]:
    """Yield each family at 1/2, 1/4, ... of the default's size, and then at the sizes between."""
    whole_steps = range(1, _HALVINGS + 1)
    for halvings in *whole_steps, *(step - 0.5 for step in whole_steps):
        madds = designs.training_madds(designs.default) / 2**halvings
        for stem in FAMILIES:
            design = designs.of_family(stem, madds)
            if design and designs.training_madds(design) < 2 * madds:  # if it can be so small
                yield design


def _variants(designs: Designs) -> Iterator[Design | None]:
    """Yield designs of the default's size that differ from it in the traits that matter most."""
    changes: list[Settings] = [
        {"stem": "standard"},
        {"cell": CONVOLUTION, "skeleton": "plain", "stem": "plain", "head": "max"},
        {"augmentation": "none"},
        {"side": designs.sides[:2][-1]},
        {"head": "mean"},
        {"skeleton": "pool4"},
        {"cell": genotypes.ResNet},
    ]
    for change in changes:
        if _fits_the_space(change, designs):
            yield designs.near(designs.default._replace(**change), designs.budget.madds)


def _fits_the_space(change: Settings, designs: Designs) -> bool:
    if designs.flags.space == "darts":  # whose cells have only the papers' skeleton
        return change.keys() <= {"augmentation", "side"}
    connections = genotypes.connections(change["cell"]) if "cell" in change else []
    return {op for *_, op in connections} <= {*designs.flags.primitives}
