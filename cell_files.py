"""What --arch takes: a published name, a cell's text, a run's folder, or a file of any of these
kinds: our JSON, pasted text, a DARTS or pt.darts log, the EvNAS authors' genotype.pickle.

`FILE:N` is the Nth cell of a file of several, and `FOLDER:N` the Nth of a search's front.
"""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

import genotypes
import utils
from genotypes import Cell
from utils import UserError

_START = re.compile(r"\bGenotype\s*\(|\|\s*\w+~\d")
_CELL_201 = re.compile(r"\|[^|\s]*(?:\|\s*\+\s*\||\|(?=\w+~)|[^|\s]*~[^|\s]*)*\|?")


def parse(text: str, where: object) -> Cell:
    try:
        return genotypes.parse(text)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def load(arch: Any) -> Cell:
    """The cell that `arch` names. A cell itself is checked and returned."""
    text = str(arch).strip()
    names = {_plain(name): name for name in genotypes.PUBLISHED}
    if text in genotypes.PUBLISHED:
        return genotypes.PUBLISHED[text]
    path, number = os.path.expanduser(text), None
    if not os.path.exists(path) and (chosen := re.fullmatch(r"(.+):(\d{1,9})", path)):
        path, number = chosen[1], int(chosen[2])
    if os.path.exists(path):
        return _from_file(Path(path), number)
    if _START.search(text) or text.startswith("|"):
        return _choose(_find(text) or [text], None, "--arch")
    if _plain(text) in names:
        return genotypes.PUBLISHED[names[_plain(text)]]
    nearest = ", ".join(names[n] for n in difflib.get_close_matches(_plain(text), names, 3, 0))
    raise UserError(f"--arch {text} is no file, cell or published name; the nearest are {nearest}")


def _from_file(path: Path, number: int | None) -> Cell:
    if path.is_dir():
        found = [p for name in ("result.json", "genotype.pickle") if (p := path / name).is_file()]
        if not found:
            raise UserError(f"{path} has no result.json: it holds no finished search")
        path = found[0]
    with path.open("rb") as file:
        if file.peek(1)[:1] == b"\x80":  # how a pickle begins, and no text does
            allowed = {"genotypes.Genotype": genotypes.Genotype, "builtins.range": range}
            return _choose([str(utils.unpickle(file, path, allowed))], number, path)
    text = utils.read_text(path)
    if text.lstrip().startswith("{") and path.suffix.lower() != ".log":
        return _choose(_from_json(text, number, path), number, path)
    cells = _find(text)
    # A log gives the cell so far after every epoch, in lines with a time in front.
    logged = re.search(r"\d:\d\d.*genotype\s*=\s*Genotype", text, re.IGNORECASE)
    return _choose(cells, number or (len(cells) if logged else number), path)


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


def _find(text: str) -> list[str]:
    """Each cell's text. One that is cut short is kept, so that it is refused and not skipped."""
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
        cells.append(text[start.start() : end])
    return cells


def _choose(cells: list[str], number: int | None, where: object) -> Cell:
    if not cells:
        raise UserError(
            f"{where} holds no cell: expected Genotype(normal=...) or |operation~0|+..."
        )
    if number is None and len(set(cells)) == 1:
        number = 1
    if number is None or not 1 <= number <= len(cells):
        raise UserError(
            f"{where} holds {len(cells)} cells; choose one as {where}:1 to {where}:{len(cells)}"
        )
    return parse(cells[number - 1], where)
