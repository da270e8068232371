"""What the readers of a data set are asked for, and what they find."""

from dataclasses import dataclass, field
from typing import Any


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
