"""How people name their splits."""

import re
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
