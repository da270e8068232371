"""Decides which labels are classes. None is dropped or merged unless that is certain or asked."""

import collections
import re
from dataclasses import replace
from typing import Any

import numpy as np

from loading import naming
from loading.flags import LoadingFlags
from loading.naming import Listing
from utils import UserError, quoted

# A table's marks for a missing value that nobody would call a class.
_SURELY_MISSING = ("", "#N/A", "<NA>", "NaN", "nan")
_SAYS_UNLABELLED = ("unlabeled", "unlabelled", "not labeled", "not labelled")


def plain_labels(labels: Any, where: str) -> list[Any]:
    """Return one Python number or text for each image."""
    y = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.ndim == 0 or y.size != len(y):
        raise UserError(f"{where} needs one label per image; its labels have shape {y.shape}")
    if y.dtype.kind == "f":
        if not np.isfinite(y).all():
            raise UserError(f"{where}: label {np.isfinite(y).argmin()} is NaN or infinite")
        y = y.astype(int) if (y == y.round()).all() else y
    return (np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y).ravel().tolist()


def settled(listing: Listing, flags: LoadingFlags, known: list[str], where: str) -> Listing:
    """Give each class one name, and leave out the images that have no class.

    `known` are the classes of the network that will get these images, if it is trained already.
    """
    labels = {k: plain_labels(y, f"{where} ({k})") for k, (_, y) in listing.splits.items()}
    if any(len(listing.splits[split][0]) != len(y) for split, y in labels.items()) or not labels:
        return listing  # which the catalog refuses
    if listing.classes is not None:
        labels = {k: [listing.classes[n] for n in numbers] for k, numbers in labels.items()}
    counts = collections.Counter(label for y in labels.values() for label in y)
    _refuse_measurements(counts, where)
    first = set(labels.get("train") or counts)
    name_of = _names(counts, first, flags, known, listing.has_class_folders)
    listing.applied |= {str(x) for x in counts} & {
        *(flags.leave_out or []),
        *(flags.is_class or []),
    }
    if all(label == name for label, name in name_of.items()):
        return listing
    return _renamed(listing, labels, name_of)


def _is_number(label: Any) -> bool:
    return bool(re.fullmatch(r"-?\d+([.,]\d*)?(e-?\d+)?", str(label).strip()))


def _refuse_measurements(counts: collections.Counter[Any], where: str) -> None:
    fractions = [x for x in counts if _is_number(x) and re.search(r"[.,]\d*[1-9]", str(x))]
    if 2 * len(fractions) > counts.total():
        raise UserError(
            f"{where} has continuous targets, such as {fractions[0]}, and evnas only classifies: "
            "sort them into a few classes first"
        )


def _names(
    counts: collections.Counter[Any],
    of_train: set[Any],
    flags: LoadingFlags,
    known: list[str],
    are_folders: bool,
) -> dict[Any, Any]:
    """Return each label's class, or None if it stands for no class."""
    name_of = {x: None if str(x) in (flags.leave_out or []) else x for x in counts}
    texts = [x for x in counts if type(x) is str and name_of[x] is not None]
    if flags.as_is:
        return name_of
    confirmed = {*(flags.is_class or []), *known}
    doubtful = [x for x in texts if x not in confirmed and _may_mean_no_label(x, texts)]
    among_numbers = all(map(_is_number, set(texts) - set(doubtful)))
    for label in doubtful:
        is_plain = label.strip() in _SURELY_MISSING or naming.key(label) in _SAYS_UNLABELLED
        if are_folders or not (is_plain or (among_numbers and label != "-")):
            raise UserError(
                f"{counts[label]:,} images are labelled {label!r}. If that is a class, add "
                f"--is_class {quoted(label)}; if it means no label, add --leave_out {quoted(label)}"
            )
        name_of[label] = None

    def precedence(label: str) -> Any:
        return label not in confirmed, label not in of_train, -counts[label], len(label), label

    spellings = collections.defaultdict(list)
    for label in sorted({*texts} - {*doubtful}, key=precedence):
        spellings[naming.key(label)].append(label)
    for of_one_key in spellings.values():
        for label in (x for x in of_one_key[1:] if x not in confirmed):
            name_of[label] = _merged(label, of_one_key, of_train, flags)
    return name_of


def _may_mean_no_label(label: str, labels: list[str]) -> bool:
    if label in ("?", "-"):  # beside a +, they are classes
        return not any(len(x) == 1 and not x.isalnum() and x not in "?-" for x in labels)
    return naming.is_missing(label)


def _merged(label: str, spellings: list[str], of_train: set[Any], flags: LoadingFlags) -> str:
    """Return the class of a label that has several spellings. The first is the usual one."""
    usual = spellings[0]
    # 1.0 is 1, and a test split's Cat can only be the training split's cat.
    is_certain = _is_number(label) or label.strip() == usual.strip()
    if is_certain or flags.merge_spellings or len(of_train.intersection(spellings)) < 2:
        return usual
    raise UserError(
        f"{usual!r} and {label!r} differ only in their spelling. If they are two classes, add "
        f"--is_class {' '.join(map(quoted, spellings))}; if they are one, add --merge_spellings"
    )


def _renamed(listing: Listing, labels: dict[str, list[Any]], name_of: dict[Any, Any]) -> Listing:
    splits, groups, unlabelled = {}, {}, dict[str, Any]()
    for split, y in labels.items():
        names = listing.splits[split][0]
        kept = [n for n, label in enumerate(y) if name_of[label] is not None]
        unlabelled |= {names[n]: x for n, x in enumerate(y) if name_of[x] is None}
        if kept:
            splits[split] = [names[n] for n in kept], [name_of[y[n]] for n in kept]
        if kept and split in listing.groups:
            groups[split] = [listing.groups[split][n] for n in kept]
    merged = {label: name for label, name in name_of.items() if name not in (label, None)}
    notes = [f"{label!r} counts as {name!r}" for label, name in merged.items()]
    marks = " or ".join(map(repr, dict.fromkeys(unlabelled.values())))
    reasons = {name: f"left out: it is labelled {label!r}" for name, label in unlabelled.items()}
    return replace(
        listing,
        splits=splits,
        groups=groups,
        classes=None,
        notes=listing.notes + notes[:10],
        left_out=listing.left_out
        + ([f"{len(unlabelled):,} images labelled {marks}"] if marks else []),
        reasons=listing.reasons | reasons,
    )
