"""What the readers of data sets share: what they find, and how people name splits and classes."""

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
HOLDERS = {"image", "images", "img", "imgs"}  # words in the name of a folder that is no class
NONE = "NA"
_MISSING = (NONE, "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_UNLABELLED = ("no label", "nolabel", "unlabeled", "unlabelled", "not labeled", "not labelled")


@dataclass
class Found:
    """A data set as it lies on disk."""

    origin: Any  # its folder, or its arrays by name
    splits: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # images' names, and labels
    left_out: list[str] = field(default_factory=list)  # for the opening summary
    scale: str | None = None  # of arrays: see scales.py
    notes: list[str] = field(default_factory=list)  # where the labels came from
    groups: dict[str, Any] = field(default_factory=dict)  # by split, each image's; "" is none
    classes: Any = None  # the names of the labels 0, 1, ..., if they have any


@dataclass
class Reading:
    """What the readers of one folder share."""

    groups: str | None = None  # as the flag
    tables: Any = None  # a labels.Tables
    notes: list[str] = field(default_factory=list)
    group_of: dict[str, str] = field(default_factory=dict)  # by an image's path
    set_aside: set[str] = field(default_factory=set)  # files and folders that are passed over
    unmatched: str = ""  # about a table that labels no image


def words(name: str) -> list[str]:
    """Those of `Train_images2017`, `trainLabels` or `xtest`, in lower case and without digits."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    glued = rf"([xy]?)({'|'.join(_SPELLINGS.values())})([xy]|labels|{_FILLER})?"
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+", text):
        parts = re.fullmatch(glued, word)
        found += filter(None, parts.groups()) if parts else [word]
    return found


def split_of(name: str, alone: bool = False) -> str | None:
    """The split that a name speaks of. If `alone`, it must speak of nothing else."""
    meanings = {
        next((split for split, forms in _SPELLINGS.items() if re.fullmatch(forms, word)), None)
        for word in words(name)
        if not re.fullmatch(_FILLER, word)
    }
    if not alone:
        meanings.discard(None)
    return meanings.pop() if len(meanings) == 1 else None


def settled(splits: dict[str, Any]) -> dict[str, Any]:
    """Train, val and test, in that order and where there are any."""
    if "eval" in splits:
        splits = {"test" if "val" in splits else "val": splits["eval"]} | splits
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def key(name: str) -> str:
    """What the spellings of one class share. A lone letter keeps its case, as in an alphabet."""
    name = name.strip()
    if re.fullmatch(r"-?\d+\.0*", name):
        return name.partition(".")[0]
    return re.sub(r"[\s_]+", " ", name.casefold()) if len(name) > 1 else name


def places(names: list[str], among: list[str]) -> list[int]:
    """Of each class, in any spelling; -1 for one that is not there."""
    exact = {name: n for n, name in enumerate(among)}
    loose = {key(name): n for n, name in enumerate(among)}
    return [exact.get(name, loose.get(key(name), -1)) for name in names]


def is_missing(name: str) -> bool:
    return name.strip() in ("", *_MISSING) or key(name) in _UNLABELLED


def spellings(labels: list[str]) -> dict[str, str | None]:
    """Each label's class, in its commonest spelling; or None where it means that there is none."""
    counts, classes = collections.Counter(labels), dict[str, str]()
    for label in sorted(counts, key=lambda label: (-counts[label], len(label), label)):
        classes.setdefault(key(label), label)
    signs = {label for label in counts if len(label) == 1 and not label.isalnum()}
    blanks = signs if signs <= {"?", "-"} else set()  # beside a +, they are classes
    return {x: None if is_missing(x) or x in blanks else classes[key(x)] for x in counts}
