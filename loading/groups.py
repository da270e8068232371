"""Finds groups: the images of one patient, speaker or scene, which must share a split.

Taking kinds of defect, say, for groups would keep a whole kind out of training. So without --groups
they count only if their names and their number make that plain. In doubt, the run asks.
"""

import collections
import itertools
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from loading import naming, tree
from loading.naming import Listing
from runtime.datasets import Catalog
from utils import UserError, quoted

# The names that mean groups. The widest come first: a patient may have several studies.
_KINDS = """group patient subject participant person individual speaker writer author user animal
    case lesion study session slide scene video recording sequence track""".split()
_ALSO_OF_KINDS = "group", "user", "animal", "case", "lesion", "scene", "track"  # as in scene=beach
_NUMBER = "(id|uid|no|nr|num|number|name|code)?"
# The names of numbered kinds and of periods, such as type3, 2024-01 or 03_mar.
_OF_KINDS = re.compile(
    r"(?<![a-z])(type|kind|class|category|grade|level|stage|size|defect|batch|year|month|week|jan|"
    r"feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)|(?<!\d)(19|20)\d\d([-_.]?[01]\d)?$"
)
_FEWEST = 5  # with fewer groups, holding one out withholds too much to do that unasked
_SEVERAL, _MANY = 8, 20  # groups in a class
_SMALL = 20  # images in a group
OR_NONE = "or use --groups none if it does not matter"
_Reading = Literal["groups", "kinds", "unclear"]


class Absent(UserError):
    """The data has no groups of the kind that --groups names."""


class Caution(NamedTuple):
    """How much a wrong guess about groups could harm this run."""

    withholds: bool  # whether it may draw a split, and so keep some groups from training
    has_precedent: bool  # whether its network, or the user's own splits, have had groups already


def usual(names: Iterable[str]) -> str | None:
    """Return the one of these names that usually means groups, such as Patient_ID, if any."""
    plain = {"".join(x for x in naming.words(n) if not naming.split_of(x)): n for n in names}
    pairs = itertools.product(_KINDS, plain)
    return next((plain[x] for kind, x in pairs if re.fullmatch(f"{kind}s?{_NUMBER}", x)), None)


def _question(what: str, examples: Iterable[str], flag: str) -> UserError:
    return UserError(
        f"{what} ({', '.join(sorted(examples)[:3])}) may be groups like patients, whose images "
        "must share a split. Or they may be kinds, all of which must be trained on. Add "
        f"--groups {quoted(flag)} for the first, or --groups none for the second"
    )


# Subfolders.


def _subfolders(folders: Sequence[str], label: str) -> list[str]:
    """Return the folders on an image's path that lie inside its class's, or all without that."""
    if label in folders:
        folders = folders[len(folders) - folders[::-1].index(label) :]
    return [x for x in folders if x.lower() not in naming.HOLDERS and not naming.split_of(x, True)]


def subfolder(image: str, label: str) -> str:
    """Return the folder inside its class's that holds an image, or without that its own folder."""
    *folders, _ = tree.text(image).split(os.sep)
    return next(iter(_subfolders(folders, label)), "") if label in folders else folders[-1]


def by_folder(names: list[str], labels: list[str], asked: str | None, caution: Caution) -> Any:
    """Return each image's group, or [], and a note for the user. `asked` is --groups."""
    places = [(name.rpartition("/")[0], label) for name, label in zip(names, labels, strict=True)]
    sizes = collections.Counter(places)  # the images in each folder
    paths = {place: tree.text(place[0]).split("/") for place in sizes}
    inside = {place: _subfolders(path, place[1]) for place, path in paths.items()}
    levels = [
        {place: "".join(folders[depth : depth + 1]) for place, folders in inside.items()}
        for depth in range(max(map(len, inside.values())))
    ]

    def each_images(level: dict[Any, str]) -> tuple[list[str], str]:
        return [level[place] or naming.NONE for place in places], "groups: the subfolders"

    named = {place: next(filter(_is_named, folders), "") for place, folders in inside.items()}
    if asked:
        depth = int(asked.partition(":")[2] or 0)
        if depth or not levels:
            return each_images(levels[depth - 1]) if 0 < depth <= len(levels) else ([], "")
        first = {x: subfolder(os.sep.join([".", *path, "_"]), x[1]) for x, path in paths.items()}
        return each_images(first)
    found = set(named.values()) - {""}
    if found and (len(found) >= _FEWEST or caution.has_precedent or not caution.withholds):
        return each_images(named)
    if len(found) > 1:
        depth = next(x.index(named[place]) for place, x in inside.items() if named[place])
        raise _question("the folders", found, f"subfolder:{depth + 1}")
    if not all(label in paths[folder, label] for folder, label in sizes):  # a table has the classes
        return [], ""
    readings = [_reading(level, sizes) for level in levels]
    if "groups" in readings:
        return each_images(levels[readings.index("groups")])
    if "unclear" in readings and caution.withholds:
        depth = readings.index("unclear")
        flag = f"subfolder:{depth + 1}" if depth else "subfolder"
        raise _question("the folders", set(levels[depth].values()) - {""}, flag)
    if levels and len(kinds := sorted(set(levels[0].values()) - {""})) > 1:
        listed = ", ".join(kinds[:5])
        return [], f"subfolders such as {listed} are no groups (--groups subfolder makes them so)"
    return [], ""


def _is_named(folder: str) -> bool:
    """Tell whether a folder is named as one group, such as patient3 or subject_b."""
    first, *others = naming.words(folder) or [""]
    if re.search(r"\d", folder):
        return bool(usual([folder]))
    return (
        first in _KINDS and first not in _ALSO_OF_KINDS and len(others) == 1 and not usual([folder])
    )


def _reading(level: dict[tuple[str, str], str], sizes: collections.Counter[Any]) -> _Reading:
    """Judge the folders at one depth. `level` has each folder's name there, or ""."""
    images: collections.Counter[tuple[str, str]] = collections.Counter()
    for (folder, label), name in level.items():
        if name:
            images[name, label] += sizes[folder, label]
    most = max(collections.Counter(label for _, label in images).values())  # in any class
    names = {name.lower() for name, _ in images}
    are_numbered = all(re.search(r"\d", name) for name in names)
    if most == 1:
        return "kinds"
    if any(map(_OF_KINDS.search, names)) and len(names) <= 24:
        return "kinds"
    if not are_numbered:
        return "unclear" if most >= _SEVERAL else "kinds"
    if most >= _MANY or (most >= _SEVERAL and statistics.median(images.values()) <= _SMALL):
        return "groups"
    return "unclear" if most >= _FEWEST or len(names) >= _MANY else "kinds"


# Columns, arrays and the files' names.


def settled(listing: Listing, asked: str | None, caution: Caution) -> Listing:
    """Apply --groups if it is a regular expression, and give each group one spelling."""
    groups, notes = listing.groups, listing.notes
    if asked not in (None, "none") and not groups:
        groups = _by_pattern(listing, str(asked))
        notes = [*notes, f"groups: {asked} in the files' names"]
    texts = {
        split: [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values]
        for split, values in groups.items()
    }
    keys = {x: _key(x) for x in set(itertools.chain(*texts.values()))}
    name = listing.groups_by
    if len(listing.splits) > 1:  # the user has held out groups already, however few there are
        caution = caution._replace(has_precedent=True)
    if name and not asked and not _are_plain(name, set(keys.values()) - {""}, caution):
        note = f"the values of {name} are no groups (--groups {quoted(name)} makes them so)"
        notes = [re.sub(r"(; )?groups: the \w+ .*?(?= of |$)", "", x) for x in notes]
        return replace(listing, groups={}, notes=[*filter(None, notes), note])
    for split, values in texts.items():
        if any(values) and "" in values:  # as merged cells are saved
            raise UserError(
                f"{listing.splits[split][0][values.index('')]} has no group, and others have: fill "
                f"in every row, with NA for an image that is in none, {OR_NONE}"
            )
    plain = {split: [keys[x] for x in values] for split, values in texts.items()}
    return replace(listing, groups=plain, notes=notes)


def _key(group: str) -> str:
    return "" if naming.is_missing(group) else naming.key(group.lower())


def _are_plain(column: str, values: set[str], caution: Caution) -> bool:
    """Tell whether a column with a usual name holds groups or kinds, or else ask."""
    may_hold_kinds = naming.words(column)[-1].removesuffix("s") in _ALSO_OF_KINDS
    are_words = may_hold_kinds and not all(re.search(r"\d", value) for value in values)
    if are_words and (len(values) < _SEVERAL or not caution.withholds):
        return False
    if caution.withholds and (are_words or (len(values) < _FEWEST and not caution.has_precedent)):
        raise _question(f"the values of {column}", values, column)
    return True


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
