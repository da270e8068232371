"""Keeps the output of an experiment's many runs in their folders, and off the screen."""

import contextlib
import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from runtime import say


class Log(io.TextIOBase):
    """The user sees each note once, and a line of progress a minute."""

    encoding = "utf-8"

    def __init__(self, screen: Any) -> None:
        self.screen, self.shown = screen, {""}

    @contextmanager
    def into(self, path: Path) -> Iterator[None]:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.due = time.monotonic() + 60
        with (
            path.open("a", 1, "utf-8") as self.file,
            contextlib.redirect_stdout(cast(Any, self)),
        ):
            yield

    def write(self, text: str) -> int:
        self.file.write(text)
        notable = text.startswith(("data:", "  ", "note:", "warning:")) and " MACs" not in text
        if (notable and text not in self.shown) or (text.strip() and time.monotonic() > self.due):
            self.shown.add(text)
            self.due = time.monotonic() + 60
            with contextlib.redirect_stdout(self.screen):
                say(text)
        return len(text)
