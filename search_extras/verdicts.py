"""What the validation images can tell, and what may be luck."""

import math

from torch import Tensor

from runtime.searches import Member


def error(top1: float, images: int) -> float:
    """The standard error of an accuracy. Two more hits and misses keep it above 0 at the ends."""
    share = (top1 / 100 * images + 2) / (images + 4)
    return 100 * math.sqrt(share * (1 - share) / images)


def are_tied(best: float, worst: float, images: int) -> bool:
    return best - worst <= 2 * error(worst, images)


def nothing_learned(best: float, labels: Tensor) -> str | None:
    """The verdict, if that accuracy is not a tenth of the way from guessing to 100 %."""
    chance = 100 * int(labels.bincount().max()) / len(labels)
    enough = chance + max(3 * error(chance, len(labels)), (100 - chance) / 10)
    if best >= min(enough, (chance + 100) / 2):  # where one class has nearly all of the images
        return None
    return (
        f"No finalist has learned much: the best has {best:.1f} %, and guessing gives "
        f"{chance:.1f} %. So this choice means little. Check the labels, or resume with a higher "
        "--finalist_steps."
    )


def against_the_default(
    default: Member, rival: Member, images: int, errors: float = 1
) -> tuple[Member, str]:
    """The rival must lead by so many standard errors, of the images and the seeds together."""
    name = "the default network" if default.training else "the cell with the best fitness"
    if (lead := rival["val_top1"] - default["val_top1"]) <= 0:
        return default, f"The winner is {name}, which no other beat in their last trainings."
    sampling = error(rival["val_top1"], images)
    pair = rival, default
    of_seeds = [x.figures.get("val_deviation", sampling) / x["seeds"] ** 0.5 for x in pair]
    if lead > (margin := errors * math.hypot(sampling, *of_seeds)):
        return rival, f"The winner replaces {name}, which it beat by {lead:.1f} points."
    return default, (
        f"The winner is {name}. Another was {lead:.1f} points ahead of it, "
        f"but a lead of under {margin:.1f} points may be luck."
    )
