"""Opening a run's folder again: which settings hold, and what its checkpoint must match."""

import csv
import dataclasses
import re
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import utils
from runtime.datasets import Catalog, Data, Source
from runtime.flags import DataFlags, RunFlags, Settings
from runtime.run_folder import AMENDABLE, FORMAT, RunFolder
from utils import DeadEnd, UserError

_Flags = TypeVar("_Flags", bound=RunFlags)


def load_tensors(path: Path) -> Any:
    """A torch file's content, on the CPU. It may hold only tensors and plain data."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(path):  # torch.load verifies no checksums. Some files have none.
                with zipfile.ZipFile(path) as archive:
                    if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                        raise zipfile.BadZipFile
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise anything
            asked = str(error).partition("GLOBAL ")[2].split(" ")[0]
            why = f"it asks for {asked}, which is not allowed" if asked else "it is damaged"
            raise UserError(f"cannot load {path} as a PyTorch file: {why}") from None


def _is_as_written(row: list[str]) -> bool:
    """A spreadsheet may save other delimiters, or a digest as a rounded number."""
    if len(row) != 6:
        return False
    split, _, label, _, _, digest = row
    hexadecimal = re.fullmatch("([0-9a-f]{16})?", digest)
    return split in ("train", "val", "test") and label.isdecimal() and bool(hexadecimal)


def _read_splits(path: Path, facts: dict[str, Any]) -> Catalog:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = [[x.removeprefix("'") for x in row] for row in csv.reader(file) if row][1:]
    if not all(map(_is_as_written, rows)) or {"train", "test"} - {row[0] for row in rows}:
        raise UserError(
            f"{path} is not as the run wrote it: restore it or, if the data is as it was, delete it"
        )
    sides, names, numbers, _, groups, digests = np.array(rows, object).T
    labels, known = numbers.astype(int), dict(zip(names, digests, strict=True))
    images = Source(names, labels, groups, digests={k: x for k, x in known.items() if x})
    splits = {split: images.subset(sides == split) for split in dict.fromkeys(sides)}
    return Catalog(facts["spec"]["classes"], splits, **facts)


class Run:
    """What a run has written. The path is its folder, or a checkpoint that may lie anywhere."""

    def __init__(self, path: Path) -> None:
        self.file = path / "checkpoint.pt" if path.is_dir() else path
        self.folder = self.file.parent

    @cached_property
    def config(self) -> Settings:
        """Empty where there is none of ours."""
        path = self.folder / "config.json"
        there = path.is_file() and self.file.name == "checkpoint.pt"
        content = utils.read_json(path) if there else None
        return content if isinstance(content, dict) and "script" in content else {}

    @cached_property
    def checkpoint(self) -> Any:
        return _of_known_format(load_tensors(self.file), self.file)

    def splits(self, flags: DataFlags) -> Catalog | None:
        """Without their images, which are where these flags say."""
        path, facts = self.folder / "splits.csv", self.config.get("splits")
        return _read_splits(path, facts) if facts and path.exists() else None


def _of_known_format(content: Any, path: Path) -> Any:
    if isinstance(content, dict) and content.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UserError(f"{path} was written by a newer evnas (format {content['format']})")
    return content


def open_run(path: Path) -> Run:
    """The one way to a run's settings, checkpoint and splits, whichever release wrote them."""
    run = Run(path)
    content = _of_known_format(run.config, run.folder / "config.json")
    if not content and run.file.is_file():
        content = run.checkpoint
    if not isinstance(content, dict) or content.get("format", FORMAT) == FORMAT:
        return run
    utils.need("loading/", f"{path}, which an earlier release wrote,")
    from loading import migration

    return migration.ReleasedRun(run)


def flags_of(kind: type[_Flags], script: str, given: Settings) -> _Flags | None:
    """Those of the run in given['resume'], with which the other given settings must agree.

    None for a new run. With one folder as --save and --resume, a job starts or finds its run.
    """
    folder = Path(given["resume"]).expanduser()
    if given.get("save") and Path(given["save"]).expanduser().resolve() != folder.resolve():
        raise UserError(f"--save contradicts --resume: the run continues in {folder}")
    if given.get("save") and not (folder / "config.json").exists():
        return None
    if not folder.is_dir() or not (config := open_run(folder).config):
        raise UserError(f"--resume {folder} holds no run: it has no config.json of evnas")
    if config["script"] != script:
        other = utils.command(str(config["script"]), "--resume", folder)
        raise UserError(f"{folder} holds another script's run; use: {other}")
    before = {one.name: config.get(one.name, one.default) for one in dataclasses.fields(kind)}
    # A run goes on with the kind of device it had. Under torchrun each process picks its own.
    if utils.world_size() > 1:
        before["device"] = (before["device"] or "").partition(":")[0] or None
    before |= {"gpu": None, "device": None if "gpu" in given else before["device"]}
    if "precision" in given:
        before["no_amp"] = False
    flags = kind.resolve(before | given)
    for name, now in flags.stored().items():
        if name in given.keys() - kind.free() - AMENDABLE and before[name] != now:
            raise UserError(f"--{name} {now} contradicts {folder}, which has {before[name]}")
    return flags


def take_up(folder: RunFolder, data: Data | None, owner: Any) -> None:
    """Give `owner` its state, and bring the folder up to date."""
    earlier: Any = folder.earlier
    folder.config, outdated = earlier.config, earlier.config.get("format") != FORMAT
    if data and folder.config.get("data_fingerprint") not in (data.fingerprint, None):
        raise UserError(f"the data has changed since the run in {folder.path} began")
    state = earlier.checkpoint if earlier.file.exists() else None
    if state is not None:
        _restore(folder, state, owner)
    utils.gather(None)  # all have read the files as they were
    amended = {name: folder.settings[name] for name in AMENDABLE & folder.settings.keys()}
    changed = {k for k, x in amended.items() if (x or None) != (folder.config.get(k) or None)}
    if utils.is_main():
        if changed - {"dataset"}:  # it is unfinished again
            (folder.path / "result.json").unlink(missing_ok=True)
        if data and (outdated or not (folder.path / "splits.csv").exists()):
            folder.write_splits(data.catalog)
        if state is not None:
            (folder.save if outdated else folder.write_history)(state)
    folder.record(**amended, format=FORMAT)
    utils.gather(None)  # so that none of them finds the old result


def _restore(folder: RunFolder, state: Any, owner: Any) -> None:
    try:
        for name, was in state["identity"].items():
            if was != folder.identity.get(name, was):
                raise ValueError(f"its {name} is {was}, not {folder.identity[name]}")
        name = "generations" if "generations" in folder.settings else "epochs"
        if folder.settings[name] < (done := len(state["history"])):
            asked = f"--{name} {folder.settings[name]}"
            raise UserError(f"{asked} contradicts {folder.path}, which has {done} already")
        owner.load_state_dict(state)
    except UserError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DeadEnd(
            f"{folder.path / 'checkpoint.pt'} does not fit config.json, which has been edited "
            f"or is another run's ({utils.first_line(error)})"
        ) from None
