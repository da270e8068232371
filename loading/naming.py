"""What the readers of data sets share: their result, and how people name splits and classes."""

import collections
import re
from dataclasses import dataclass, field
from typing import Any

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# How people spell their splits. "eval" is val or, where that is taken, test.
_SPELLINGS = {
    "train": "train|training",
    "val": "val|valid|validate|validation|dev|development",
    "test": "test|testing|holdout",
    "eval": "eval|evaluation",
}
_FILLER = "sets?|data|dataset|images?|imgs?|files|split|seg"  # as in trainset and seg_train
HOLDERS = {"image", "images", "img", "imgs"}  # a folder with such a name is not a class
NONE = "NA"
_MISSING = (NONE, "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_UNLABELLED = ("no label", "nolabel", "unlabeled", "unlabelled", "not labeled", "not labelled")


@dataclass
class Listing:
    """What a reader has found in a data set, before it is checked and made into a Catalog."""

    origin: Any  # its folder, or its arrays by name
    splits: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # images' names, and labels
    left_out: list[str] = field(default_factory=list)  # for the opening summary
    scale: str | None = None  # of arrays: see scales.py
    notes: list[str] = field(default_factory=list)  # where the labels came from
    groups: dict[str, Any] = field(default_factory=dict)  # by split, each image's; "" is none
    classes: Any = None  # the names of the labels 0, 1, ..., if they have any
    has_class_folders: bool = False  # whether the labels are folders' names, and not a table's
    groups_by: str | None = None  # the column or the array that the groups come from
    reasons: dict[str, str] = field(default_factory=dict)  # why a file is not used, by its name
    applied: set[str] = field(default_factory=set)  # the names in the flags that were found


@dataclass
class ReaderState:
    """What the functions that read one folder share."""

    groups: str | None = None  # as --groups
    tables: Any = None  # a labels.Tables
    label_column: str | None = None  # as --label_column
    notes: list[str] = field(default_factory=list)
    applied: set[str] = field(default_factory=set)  # as in a Listing
    groups_by: str | None = None  # as in a Listing
    group_of: dict[str, str] = field(default_factory=dict)  # by an image's path
    set_aside: set[str] = field(default_factory=set)  # files and folders that are passed over
    unmatched: str = ""  # an error message about a table that labels no image


def words(name: str) -> list[str]:
    """Split a name such as `Train_images2017` or `xtest` into lower-case words, without digits."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    glued = rf"([xy]?)({'|'.join(_SPELLINGS.values())})([xy]|labels|{_FILLER})?"
    result: list[str] = []
    for word in re.findall(r"[^\W\d_]+", text):
        parts = re.fullmatch(glued, word)
        result += filter(None, parts.groups()) if parts else [word]
    return result


def split_of(name: str, alone: bool = False) -> str | None:
    """Return the split that a name mentions. If `alone`, it must mention nothing else."""
    meanings = {
        next((split for split, forms in _SPELLINGS.items() if re.fullmatch(forms, word)), None)
        for word in words(name)
        if not re.fullmatch(_FILLER, word)
    }
    if not alone:
        meanings.discard(None)
    return meanings.pop() if len(meanings) == 1 else None


def settled(splits: dict[str, Any]) -> dict[str, Any]:
    """Return the splits in the order train, val, test. "eval" becomes val, or else test."""
    if "eval" in splits:
        splits = {"test" if "val" in splits else "val": splits["eval"]} | splits
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def key(name: str) -> str:
    """Return what all spellings of a class have in common. A single letter keeps its case."""
    name = name.strip()
    if re.fullmatch(r"-?\d+\.0*", name):
        return name.partition(".")[0]
    return re.sub(r"[\s_]+", " ", name.casefold()) if len(name) > 1 else name


def places(names: list[str], among: list[str]) -> list[int]:
    """Return each class's index in `among`, or -1. A lone other spelling counts too."""
    exact = {name: n for n, name in enumerate(among)}
    ours, theirs = (collections.Counter(map(key, x)) for x in (names, among))
    loose = {key(x): n for n, x in enumerate(among) if ours[key(x)] == theirs[key(x)] == 1}
    return [exact.get(name, loose.get(key(name), -1)) for name in names]


def is_missing(name: str) -> bool:
    return name.strip() in ("", *_MISSING) or key(name) in _UNLABELLED
