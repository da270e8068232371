"""The flags that say how a user's images are read and split."""

from dataclasses import dataclass

from runtime.flags import IMAGES, NETWORK, flag
from runtime.run_flags import DataFlags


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
        "for the folders inside each class, or none. (default: any groups that are plain to see)",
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


@dataclass
class SplitFlags:
    splits_of: str | None = flag(
        None,
        "keep each image in the split that it had in this earlier run",
        IMAGES,
        metavar="FOLDER",
        path=True,
        on_resume="free",
    )


@dataclass
class ChannelFlags:
    in_channels: int | None = flag(
        None,
        "convert the images to 1 channel (grey) or 3 (colour) (default: as they are)",
        NETWORK,
        low=1,
        describes="network",
    )


@dataclass
class LoadingFlags(ImageFlags, DataFlags):
    """All that it takes to find a data set and to read its images."""


def channels_asked(flags: object) -> int | None:
    """Return --in_channels. Only the training scripts have that flag."""
    return getattr(flags, "in_channels", None)
