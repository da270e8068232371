"""A folder and everything under it, listed once."""

import collections
import os
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from loading.naming import ReaderState

EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm".split()
)
_HIDDEN = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def text(name: str) -> str:
    """Return a file's name with each accent in one form, whichever system saved it."""
    readable = name.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", readable)


def is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


class Folder:
    """A folder's entries, in the order of their names. Links to a folder above are not followed."""

    def __init__(
        self, path: Path, reader: ReaderState | None = None, above: tuple[Path, ...] = ()
    ) -> None:
        self.reader = reader or ReaderState()
        self.path, self.name = path, text(path.name)
        self.entries: list[Folder | str] = []
        self.tables: list[Path] = []  # those of its files that have given labels
        above = (*above, path.resolve())
        for entry in sorted(os.scandir(path), key=lambda entry: text(entry.name)):
            if entry.name.startswith(_HIDDEN) or entry.path in self.reader.set_aside:
                continue
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                self.entries.append(entry.path.removeprefix(f".{os.sep}"))
            elif not any(folder.is_relative_to(os.path.realpath(entry)) for folder in above):
                self.entries.append(Folder(Path(entry), self.reader, above))
        self.folders = [entry for entry in self.entries if isinstance(entry, Folder)]
        self.files = [entry for entry in self.entries if isinstance(entry, str)]

    @cached_property
    def all_files(self) -> list[str]:
        lists = (e.all_files if isinstance(e, Folder) else [e] for e in self.entries)
        return [file for files in lists for file in files]

    @cached_property
    def images(self) -> list[str]:
        """All image files in this folder and below it."""
        return list(filter(is_image, self.all_files))

    @cached_property
    def filled(self) -> list["Folder"]:
        """The subfolders that have images."""
        return [folder for folder in self.folders if folder.images]

    def ending(self, *suffixes: str) -> list[Path]:
        """Return the files directly in this folder that have one of these endings."""
        return [Path(file) for file in self.files if file.lower().endswith(suffixes)]

    def names(self, files: list[str]) -> list[str]:
        """Return these files' paths from this folder, with forward slashes on every system."""
        start = os.path.join(self.path, "")
        return [file.removeprefix(start).replace(os.sep, "/") for file in files]

    def consulted(self) -> list[str]:
        """Return the tables in and below this folder that have been used."""
        own = [file for file in self.files if Path(file) in self.tables] if self.tables else []
        return own + [file for folder in self.folders for file in folder.consulted()]

    def left_out(self, used: Iterable[str]) -> list[str]:
        """Count the files that are not `used`: images by their place, and others by their type."""
        counts: collections.Counter[str] = collections.Counter()
        for file in sorted(set(self.all_files).difference(used)):
            top, *below = Path(file).relative_to(self.path).parts
            place = f"in {text(top)}/" if below else "outside any class folder"
            kind = os.path.splitext(text(file))[1] or "other"
            counts[f"image{{}} {place}" if is_image(file) else f"{kind} file{{}}"] += 1
        return [
            f"{count:,} {what.replace('{}', 's' if count > 1 else '', 1)}"
            for what, count in counts.most_common()
        ]
