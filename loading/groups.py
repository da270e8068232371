"""Finds groups: the images of one patient, speaker or scene, which must share a split."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from loading import naming, tree
from loading.naming import Listing
from runtime.datasets import Catalog
from utils import UserError

# The names that mean groups. The widest come first: a patient may have several studies.
_KINDS = """group patient subject participant person individual speaker writer author user animal
    case lesion study session slide scene video recording sequence track""".split()
_NUMBER = "(id|uid|no|nr|num|number|name|code)?"
OR_NONE = "or use --groups none if it does not matter"


class Absent(UserError):
    """The data has no groups of the kind that --groups names."""


def usual(names: Iterable[str]) -> str | None:
    """Return the one of these names that usually means groups, such as Patient_ID, if any."""
    plain = {"".join(x for x in naming.words(n) if not naming.split_of(x)): n for n in names}
    pairs = itertools.product(_KINDS, plain)
    return next((plain[x] for kind, x in pairs if re.fullmatch(f"{kind}s?{_NUMBER}", x)), None)


def subfolder(image: str, label: str) -> str:
    """Return the folder inside its class's folder that holds an image.

    If the data set has no class folders, that is the image's own folder.
    """
    *folders, _ = tree.text(image).split(os.sep)
    if label not in folders:
        return folders[-1]
    inside = folders[len(folders) - folders[::-1].index(label) :]
    wraps = (x for x in inside if x.lower() not in naming.HOLDERS and not naming.split_of(x, True))
    return next(wraps, "")


def by_folder(names: list[str], labels: list[str], asked: bool) -> list[str]:
    """Return each image's subfolder as its group, or [] if the subfolders are not groups.

    Unless --groups `asked` for it, they are groups only if a class has several, or if they have
    names like patient3.
    """
    places = list(zip((name.split("/")[:-1] for name in names), labels, strict=True))
    groups = [subfolder(os.sep.join([".", *folders, "_"]), label) for folders, label in places]
    pairs = zip(groups, places, strict=True)
    nested = {(group, label) for group, (folders, label) in pairs if group and label in folders}
    numbered = [group for group in set(groups) if re.search(r"\d", group) and usual([group])]
    seen = len(nested) > len({label for _, label in nested}) or len(numbered) > 1
    return [group or naming.NONE for group in groups] if seen or (asked and any(groups)) else []


def settled(listing: Listing, asked: str | None) -> Listing:
    """Apply --groups if it is a regular expression, and give each group one spelling."""
    groups, notes = listing.groups, listing.notes
    if asked not in (None, "none") and not groups:
        groups = _by_pattern(listing, str(asked))
        notes = [*notes, f"groups: {asked} in the files' names"]
    plain = {}
    for split, values in groups.items():
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values]
        if any(texts) and "" in texts:  # as merged cells are saved
            raise UserError(
                f"{listing.splits[split][0][texts.index('')]} has no group, and others have: fill "
                f"in every row, with NA for an image that is in none, {OR_NONE}"
            )
        plain[split] = ["" if naming.is_missing(x) else naming.key(x.lower()) for x in texts]
    return replace(listing, groups=plain, notes=notes)


def _by_pattern(listing: Listing, pattern: str) -> dict[str, list[str]]:
    if not (isinstance(listing.origin, Path) and re.search(r"[(\[\\^]", pattern)):
        why = "the data has no such subfolders, column or array"
        raise Absent(f"--groups {pattern} cannot be used: {why}")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--groups {pattern} is not a valid regular expression: {error}") from None

    def group(name: str) -> str:
        match = compiled.search(tree.text(name).rpartition("/")[2])
        return ("/".join(filter(None, match.groups())) or match[0]) if match else ""

    of = {name: group(name) for names, _ in listing.splits.values() for name in names}
    if unmatched := [name for name in of if not of[name]]:
        fault = Absent if len(unmatched) == len(of) else UserError
        advice = f"rename it or change the pattern, {OR_NONE}"
        raise fault(f"--groups {pattern} does not match the name of {unmatched[0]}: {advice}")
    return {split: [of[name] for name in names] for split, (names, _) in listing.splits.items()}


def check_splits(catalog: Catalog) -> None:
    """Refuse a user's own splits if a group has images in two of them."""
    for (first, a), (second, b) in itertools.combinations(catalog.splits.items(), 2):
        if shared := sorted(set(np.intersect1d(a.groups, b.groups)) - {""}):
            raise UserError(
                f"{len(shared):,} of the groups, such as {shared[0]!r}, have images in both "
                f"{first} and {second}, which inflates the test accuracy: put each into one "
                f"split, {OR_NONE}"
            )
