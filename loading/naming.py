"""What the readers of data sets share: what they find, and how people name their splits."""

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


@dataclass
class Found:
    """A data set as it lies on disk."""

    origin: Any  # its folder, or its arrays by name
    splits: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # images' names, and labels
    left_out: list[str] = field(default_factory=list)  # for the opening summary
    scale: str | None = None  # of arrays: see arrays.on_scale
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
    meanings -= set() if alone else {None}
    return meanings.pop() if len(meanings) == 1 else None


def settled(splits: dict[str, Any]) -> dict[str, Any]:
    """Train, val and test, in that order and where there are any."""
    if "eval" in splits:
        splits = {"test" if "val" in splits else "val": splits["eval"]} | splits
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}
