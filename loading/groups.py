"""Images of one patient, speaker or scene: finding such groups, and what makes them unusable."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from loading import naming, tree
from loading.naming import Found
from runtime.datasets import Catalog
from utils import UserError

# The widest first: a patient has several studies.
_KINDS = """group patient subject participant person individual speaker writer author user animal
    case lesion study session slide scene video recording sequence track""".split()
_NUMBER = "(id|uid|no|nr|num|number|name|code)?"
OR_NONE = "or use --groups none if it does not matter"


class Absent(UserError):
    """The data has no groups of the kind that --groups names."""


def usual(names: Iterable[str]) -> str | None:
    """The name of a column, array or folder that speaks of groups, such as Patient_ID."""
    plain = {"".join(x for x in naming.words(n) if not naming.split_of(x)): n for n in names}
    pairs = itertools.product(_KINDS, plain)
    return next((plain[x] for kind, x in pairs if re.fullmatch(f"{kind}s?{_NUMBER}", x)), None)


def subfolder(image: str, label: str) -> str:
    """The folder inside its class's that an image lies in or, without class folders, its own."""
    *folders, _ = tree.text(image).split(os.sep)
    if label not in folders:
        return folders[-1]
    inside = folders[len(folders) - folders[::-1].index(label) :]
    wraps = (x for x in inside if x.lower() not in naming.HOLDERS and not naming.split_of(x, True))
    return next(wraps, "")


def by_folder(names: list[str], labels: list[str], asked: bool) -> list[str]:
    """Unasked, folders are groups where a class has several in its own, or they are so named."""
    places = list(zip((name.split("/")[:-1] for name in names), labels, strict=True))
    groups = [subfolder(os.sep.join([".", *folders, "_"]), label) for folders, label in places]
    pairs = zip(groups, places, strict=True)
    nested = {(group, label) for group, (folders, label) in pairs if group and label in folders}
    numbered = [group for group in set(groups) if re.search(r"\d", group) and usual([group])]
    seen = len(nested) > len({label for _, label in nested}) or len(numbered) > 1
    return [group or naming.NONE for group in groups] if seen or (asked and any(groups)) else []


def settled(found: Found, asked: str | None) -> Found:
    """With the groups of a pattern, if that is what was asked for; and each in one spelling."""
    groups, notes = found.groups, found.notes
    if asked not in (None, "none") and not groups:
        groups = _by_pattern(found, str(asked))
        notes = [*notes, f"groups: {asked} in the files' names"]
    plain = {}
    for split, values in groups.items():
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values]
        if any(texts) and "" in texts:  # as merged cells are saved
            raise UserError(
                f"{found.splits[split][0][texts.index('')]} has no group, and others have: fill "
                f"in every row, with NA for an image that is in none, {OR_NONE}"
            )
        plain[split] = ["" if naming.is_missing(x) else naming.key(x.lower()) for x in texts]
    return replace(found, groups=plain, notes=notes)


def _by_pattern(found: Found, pattern: str) -> dict[str, list[str]]:
    if not (isinstance(found.origin, Path) and re.search(r"[(\[\\^]", pattern)):
        why = "the data has no such subfolders, column or array"
        raise Absent(f"--groups {pattern} cannot be used: {why}")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--groups {pattern} is no regular expression: {error}") from None

    def group(name: str) -> str:
        match = compiled.search(tree.text(name).rpartition("/")[2])
        return ("/".join(filter(None, match.groups())) or match[0]) if match else ""

    of = {name: group(name) for names, _ in found.splits.values() for name in names}
    if unmatched := [name for name in of if not of[name]]:
        fault = Absent if len(unmatched) == len(of) else UserError
        advice = f"rename it or change the pattern, {OR_NONE}"
        raise fault(f"--groups {pattern} does not match the name of {unmatched[0]}: {advice}")
    return {split: [of[name] for name in names] for split, (names, _) in found.splits.items()}


def check_sides(found: Catalog) -> None:
    """Of the user's own splits."""
    for (first, a), (second, b) in itertools.combinations(found.splits.items(), 2):
        if shared := sorted(set(np.intersect1d(a.groups, b.groups)) - {""}):
            raise UserError(
                f"{len(shared):,} of the groups, such as {shared[0]!r}, have images in both "
                f"{first} and {second}, which flatters the test: give each to one split, {OR_NONE}"
            )


def student(freedom: int) -> float:
    """Student's t for a 95 % interval, to within 3 % from two degrees of freedom on."""
    return 1.96 + 2.4 / freedom + 4.6 / freedom**2


def worth(hits: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> float:
    """How many unrelated images would measure this accuracy as well (Korn and Graubard 1998)."""
    names = [f"+{group}" if group else str(n) for n, group in enumerate(groups)]
    unit, share = np.unique(names, return_inverse=True)[1], weights @ hits
    count, if_alike = unit.max() + 1, 1 / np.square(np.bincount(unit, weights)).sum()
    if count < 3 or hits.all() or not hits.any():  # nothing shows how much the groups differ
        return if_alike
    variance = np.square(np.bincount(unit, weights * (hits - share))).sum() * count / (count - 1)
    measured = share * (1 - share) / (variance + 1e-12) * (1.96 / student(count - 1)) ** 2
    return np.clip(measured, if_alike, 1 / np.square(weights).sum())
