"""The columns of a table of trained cells: what each measures, and how its numbers are written."""

import math
import re
from typing import Literal

from utils import UserError, quoted

Kind = Literal["accuracy", "score", "error", "cost", "unclear"]
LOWER_IS_BETTER = ("error", "cost")

# The words of a column's name that show its kind. An accuracy is a percentage.
_WORDS: dict[Kind, str] = {
    "accuracy": "acc accuracy accuracies top1 top5",
    "score": "score fitness reward f1 auc auroc iou miou dice psnr bleu",
    "error": "err error errors loss regret perplexity ppl mse rmse mae nll ece ce xent brier fid",
    "cost": """cost time runtime duration s sec secs seconds ms minutes hours latency flops mflops
        gflops macs madds params parameters size memory mb gb energy""",
}
# These make another quantity of a word above, as in acc_std, size_reduction or images_per_s.
_DERIVED = set("std stdev sd var variance rank gap drop diff delta reduction saved neg".split())
_RATE = re.compile(r"(per|/)[\W_]*(s|sec|second|ms|minute|hour)(?![a-z])|throughput|speed")
_VALIDATION = {"val", "valid", "validation"}
# NAS-Bench-201's names for accuracies: a data set, a split, and perhaps the number of epochs.
_DATA_SET_AND_SPLIT = re.compile(r".+[\W_](val|valid|validation|test|train)([\W_]\d+(ep|epochs)?)?")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name))


def kind(name: str) -> Kind:
    """Return what a column measures, as far as its name leaves no doubt."""
    words = _words(name)
    kinds = {kind for kind, its_words in _WORDS.items() if words.intersection(its_words.split())}
    if "error" in kinds and not words & {"acc", "accuracy"}:
        kinds.discard("accuracy")  # as in top1_error
    if "accuracy" in kinds:
        kinds.discard("score")
    if "error" in kinds:
        kinds.discard("cost")
    if words & _DERIVED or _RATE.search(name) or len(kinds) > 1:
        return "unclear"
    if kinds:
        return kinds.pop()
    return "accuracy" if _DATA_SET_AND_SPLIT.fullmatch(name) else "unclear"


def is_minimised(name: str, minimise: list[str] | None, maximise: list[str] | None) -> bool:
    """Tell whether lower is better in a column, or ask. The lists are the flags of those names."""
    if name in (minimise or []) or name in (maximise or []):
        return name in (minimise or [])
    if kind(name) == "unclear":
        raise UserError(
            f"is lower or higher better in the column {name}? Add --minimise {quoted(name)} or "
            f"--maximise {quoted(name)}"
        )
    return kind(name) in LOWER_IS_BETTER


def is_of_validation(name: str) -> bool:
    """Tell whether a column says how well a cell does on validation images."""
    return kind(name) in ("accuracy", "score", "error") and bool(_words(name) & _VALIDATION)


def test_column(name: str) -> str:
    """Return the name that a validation column's counterpart on the test images would have."""
    return re.sub(r"(?<![a-z])val(id|idation)?(?![a-z])", "test", name)


def number(text: str, comma: str = ".") -> float:
    """Read a number, or return NaN. A comma stands for `comma`."""
    try:
        return float(text.replace(",", comma).removesuffix("%"))
    except ValueError:
        return math.nan


def meaning_of_comma(name: str, entries: list[str]) -> str | None:
    """Return "." if a column has decimal commas, "" if they part thousands, or None if unclear."""
    with_comma = [text for text in entries if "," in text]
    if kind(name) == "accuracy" or not with_comma:
        return "."
    if not all(map(_IN_THOUSANDS.fullmatch, with_comma)):
        return "."
    return "" if any("." in text or text.count(",") > 1 for text in entries) else None
