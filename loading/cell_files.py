"""Reads what --arch names: a published cell, a cell's text, a run's folder, or a file.

The file may be our JSON, pasted text, a log of DARTS or pt.darts, or the EvNAS authors'
genotype.pickle. `FILE:N` is the Nth cell of a file that has several, and `FILE:NAME` the one
assigned to that name. `FOLDER:N` is the Nth member of a search's front.
"""

import difflib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import genotypes
import utils
from genotypes import Cell
from loading import formats
from runtime import extensions
from runtime.blueprints import Arch, parse_cell
from utils import UserError

_LARGEST_FILE = 32 * 2**20  # bytes
_START = re.compile(r"\bGenotype\s*\(|\|\s*\w+~\d")
_CELL_201 = re.compile(r"\|[^|\s]*(?:\|\s*\+\s*\||\|(?=\w+~)|[^|\s]*~[^|\s]*)*\|?")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _cell(text: str) -> Cell:
    named: dict[str, Cell] = {"ResNet": genotypes.ResNet, **genotypes.PUBLISHED}
    names = {_plain(name): name for name in ("PlainCNN", *named)}
    path, choice = _located(text)
    if os.path.exists(path):
        return _from_file(Path(path), choice)
    if _START.search(text) or text.startswith("|"):
        return _choose([cell for _, cell in _find(text)] or [text], None, "--arch")
    if _plain(text) in names:
        return named[names[_plain(text)]]
    nearest = ", ".join(names[n] for n in difflib.get_close_matches(_plain(text), names, 3, 0))
    raise UserError(
        f"--arch {text} is not a file, a cell or a published name; the nearest are {nearest}"
    )


def read(text: str) -> Arch:
    """Return the cell, the training flags that come with it, and the run that it is from."""
    path, choice = _located(text)
    if _plain(text) == "plaincnn" and not os.path.exists(path):
        extensions.need("whole_networks/", "--arch PlainCNN")
        from whole_networks import recipe

        schedule = {"epochs": 30, "warmup_epochs": 5}
        return Arch(recipe.CONVOLUTION, recipe.PLAIN_CNN | recipe.RECIPE | schedule)
    cell, training = _cell(text), dict[str, object]()
    result = os.path.join(path, "result.json") if os.path.isdir(path) else path
    if not result.endswith(".json") or not os.path.isfile(result):
        return Arch(cell, training)
    with suppress(AttributeError, TypeError):  # it is not a result of ours
        member = utils.read_json(Path(result))
        if choice and choice.isdecimal():
            member = member.get("front", [member])[int(choice) - 1]
        training = dict(member.get("training", {}))
    if not result.endswith("result.json"):
        return Arch(cell, training)
    return Arch(cell, training, Path(result).parent)


def _located(text: str) -> tuple[str, str | None]:
    """Split `PATH:CHOICE` into its two parts. The choice is None if there is none."""
    path = os.path.expanduser(text)
    before, _, choice = path.rpartition(":")
    if before and re.fullmatch(r"\w{1,200}", choice) and not os.path.exists(path):
        return before, choice
    return path, None


def _from_file(path: Path, choice: str | None) -> Cell:
    if path.is_dir():
        files = [p for name in ("result.json", "genotype.pickle") if (p := path / name).is_file()]
        if not files:
            raise UserError(f"{path} has no result.json: it holds no finished search")
        path = files[0]
    number = int(choice) if choice and choice.isdecimal() else None
    with path.open("rb") as file:
        if (start := file.peek(4)).startswith(b"PK\x03\x04"):
            raise UserError(f"{path} is a checkpoint or an archive; pass a run's folder to --arch")
        if path.stat().st_size > _LARGEST_FILE:
            raise UserError(f"{path} is too large for a cell's file: the limit is 32 MB")
        if start.startswith(b"\x80"):  # how a pickle begins, and no text does
            allowed = {"genotypes.Genotype": genotypes.Genotype, "builtins.range": range}
            return _choose([str(formats.unpickle(file, path, allowed))], number, path)
    text = formats.read_text(path)
    if choice and number is None:
        if choice not in (cells := _assigned(text)):
            raise UserError(f"{path} has no cell {choice}; it has {', '.join(cells) or 'no names'}")
        return parse_cell(cells[choice], f"{path}:{choice}")
    if text.lstrip().startswith("{") and path.suffix.lower() != ".log":
        return _choose(_from_json(text, number, path), number, path)
    pairs = _find(text)
    # A log gives the cell so far after every epoch, in lines with a time in front.
    if any(re.search(r"\d:\d\d.*genotype\s*=\s*$", before, re.IGNORECASE) for before, _ in pairs):
        number = number or len(pairs)
    return _choose([cell for _, cell in pairs], number, path, [*_assigned(text)])


def _assigned(text: str) -> dict[str, str]:
    """Return the cells of a genotypes.py, by the names that they are assigned to."""
    names = ((re.search(r"\b([^\W\d]\w*)\s*=[\s'\"]*$", before), x) for before, x in _find(text))
    cells = {name[1]: cell for name, cell in names if name}
    aliases = re.findall(r"(?m)^(\w+) *= *(\w+) *(?:#.*)?$", text)
    return cells | {alias: cells[name] for alias, name in aliases if name in cells}


def _from_json(text: str, number: int | None, path: Path) -> list[str]:
    try:
        content = json.loads(text)
        if "normal" in content:
            return [str(genotypes.Genotype(*map(content.get, genotypes.Genotype._fields)))]
        members = content.get("front", [content]) if number else [content]
        return [str(member["genotype"]) for member in members]
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError):
        raise UserError(f"{path} has no genotype") from None


def _find(text: str) -> list[tuple[str, str]]:
    """Find the cells in a text. Returns what precedes each in its line, and the cell's text.

    A cell that is cut short is kept, so that it is refused and not skipped.
    """
    text = re.sub(r"#.*", "", text)
    cells, end = [], 0
    while start := _START.search(text, end):
        if whole := _CELL_201.match(text, start.start()):
            end = whole.end()
        else:
            depth, end = 1, start.end()
            while depth and end < len(text):
                depth += {"(": 1, ")": -1}.get(text[end], 0)
                end += 1
        before = text[max(0, start.start() - 300) : start.start()].rpartition("\n")[2]
        cells.append((before, text[start.start() : end]))
    return cells


def _choose(cells: list[str], number: int | None, where: object, names: Sequence[str] = ()) -> Cell:
    if not cells:
        raise UserError(f"{where} holds no cell: expected Genotype(...) or |operation~0|+...")
    if number is None and len(set(cells)) == 1:
        number = 1
    if number is None or not 1 <= number <= len(cells):
        by_name = f", or as {where}:NAME with one of {', '.join(names[:50])}" if names else ""
        raise UserError(
            f"{where} holds {len(cells)} cells; "
            f"choose one as {where}:1 to {where}:{len(cells)}{by_name}"
        )
    return parse_cell(cells[number - 1], where)
