"""The flags that say how a user's images are read and split."""

from dataclasses import dataclass
from typing import Any

from runtime.flags import IMAGES, NETWORK, flag
from runtime.presets import Settings
from runtime.run_flags import DataFlags
from utils import UserError


@dataclass
class ImageFlags:
    image_size: int | None = flag(
        None,
        "resize the images so that their shorter side has this many pixels (default: their own "
        "size, up to 64, or up to 32 in a search for a cell)",
        IMAGES,
        low=8,
        high=4096,
        describes="network",
    )
    resize: str | None = flag(
        None,
        "how images of different aspect ratios are brought to one shape: by stretching them, or "
        "by cropping their centre (default: stretch, except for ImageNet)",
        IMAGES,
        choices=("stretch", "crop"),
        describes="images",
    )
    groups: str | None = flag(
        None,
        "keep all images of one patient, speaker or scene in the same split. Name the column or "
        "array that holds the groups, or give a regular expression for the file names, subfolder "
        "for the folders inside each class, subfolder:2 for those inside them, or none. (default: "
        "any groups that are plain to see, or else runs of related neighbours)",
        IMAGES,
        describes="images",
    )
    flatten: bool = flag(
        False,
        "accept files that are otherwise refused, such as those with several pages, by reading "
        "only their first page, in 8-bit colour and on a white background",
        IMAGES,
        describes="images",
    )
    as_is: bool = flag(
        False,
        "guess nothing: use every image with its label as it is spelt, look for no masks, "
        "duplicates, groups or related neighbours, and measure no flips",
        IMAGES,
        describes="reading",
    )
    label_column: str | None = flag(
        None,
        "the column of the data set's table that holds the classes",
        IMAGES,
        metavar="COLUMN",
        describes="reading",
    )
    is_class: Any = flag(
        None,
        "labels or folders that are classes of their own, whatever their names suggest",
        IMAGES,
        metavar="NAME",
        many=True,
        describes="reading",
    )
    leave_out: Any = flag(
        None,
        "labels whose images are not to be used, or files and folders by their paths inside the "
        "data set, in which * stands for any text",
        IMAGES,
        metavar="NAME",
        many=True,
        describes="reading",
    )
    merge_spellings: bool = flag(
        False,
        "take labels that differ only in case, spaces or underscores for one class",
        IMAGES,
        describes="reading",
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        for name in "is_class", "leave_out":  # a name may have spaces, so text is one name
            if (value := getattr(self, name)) is not None:
                setattr(self, name, [value] if isinstance(value, str) else list(map(str, value)))
        if self.as_is and self.merge_spellings:
            raise UserError("--as_is keeps every spelling, and cannot go with --merge_spellings")

    def refuse_for_named_sets(self) -> None:
        given = [name for name in LoadingFlags.describing("reading") if getattr(self, name)]
        if given := given + ["groups"] * (self.groups not in (None, "none")):
            raise UserError(f"--{given[0]} cannot be used: a named data set is read as published")


@dataclass
class SplitFlags:
    dry_run: bool = flag(
        False,
        "only read the data: print what was found, write files.csv, and train nothing",
        IMAGES,
    )
    splits_of: str | None = flag(
        None,
        "keep each image in the split that it had in this earlier run",
        IMAGES,
        metavar="FOLDER",
        path=True,
        on_resume="free",
    )


@dataclass
class TrainingImageFlags:
    train_on_all: bool = flag(
        False,
        "train on the validation and test images too, for the network that you ship. No images "
        "are left to test it, so the run reports no accuracy.",
        IMAGES,
    )
    in_channels: int | None = flag(
        None,
        "convert the images to 1 channel (grey) or 3 (colour) (default: as they are)",
        NETWORK,
        low=1,
        describes="network",
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        if self.train_on_all and vars(self)["keep"] == "best":
            raise UserError("--train_on_all leaves no images for --keep best to validate on")


@dataclass
class LoadingFlags(ImageFlags, DataFlags):
    """All that it takes to find a data set and to read its images."""

    @classmethod
    def of(cls, settings: Settings) -> "LoadingFlags":
        """Take these flags out of the settings of any run."""
        names = LoadingFlags.fields().keys() & settings.keys()
        return LoadingFlags(
            **{name: settings[name] for name in names if settings[name] is not None}
        )


def channels_asked(flags: object) -> int | None:
    """Return --in_channels. Only the training scripts have that flag."""
    return getattr(flags, "in_channels", None)
