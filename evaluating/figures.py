"""The figures of a test: accuracies with their intervals, precisions, and the mistakes."""

from pathlib import Path
from typing import Any

import numpy as np

import utils
import visualize
from loading import image_files
from runtime import intervals
from runtime.batches import InputSpec, as_float
from runtime.datasets import ImageList
from runtime.evaluation import Outcomes
from utils import say

_MOST_ON_A_SHEET = 300


def of(outcomes: Outcomes, classes: list[str], test: ImageList) -> dict[str, Any]:
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (outcomes.labels, outcomes.predicted), 1)
    per_class = {classes[n]: value for n, value in outcomes.per_class().items()}
    figures = outcomes.top(len(classes), test)
    figures |= {"balanced": outcomes.balanced(), "per_class": per_class}
    figures |= _intervals_by_class(outcomes, classes, test)
    figures |= {"precision": _precisions(confusion, classes)}
    figures |= {"classes": classes, "confusion": confusion.tolist()}
    return figures | {"mistakes": _mistakes(outcomes, classes, test)}


def _intervals_by_class(outcomes: Outcomes, classes: list[str], test: ImageList) -> dict[str, Any]:
    groups, hits = test.units(), outcomes.labels == outcomes.predicted
    weights = 1 / np.bincount(outcomes.labels)[outcomes.labels]  # so that all classes weigh alike
    by_class = {}
    for n in np.unique(outcomes.labels):
        of_class = outcomes.labels == n
        by_class[classes[n]] = intervals.wilson(hits[of_class], groups[of_class], weights[of_class])
    balanced = intervals.wilson(hits, groups, weights)
    return {"balanced_interval": balanced, "per_class_interval": by_class}


def _precisions(confusion: np.ndarray, classes: list[str]) -> dict[str, float]:
    """Return, for each class that was ever predicted, the percentage of that which was right."""
    predicted = confusion.sum(0)
    return {
        classes[n]: float(100 * confusion[n, n] / predicted[n]) for n in np.flatnonzero(predicted)
    }


def _mistakes(outcomes: Outcomes, classes: list[str], test: ImageList) -> list[dict[str, Any]]:
    """List the misclassified images, the most confident first: those often have wrong labels."""
    wrong = np.flatnonzero(outcomes.labels != outcomes.predicted)
    return [
        {
            "image": test.names[n],
            "class": classes[outcomes.labels[n]],
            "prediction": classes[outcomes.predicted[n]],
            "confidence": round(float(outcomes.confidence[n]), 4),
        }
        for n in wrong[np.argsort(-outcomes.confidence[wrong], kind="stable")]
    ]


def write_mistakes(
    mistakes: list[dict[str, Any]], test: ImageList, spec: InputSpec, path: Path
) -> None:
    """Write the mistakes as a table and, beside it, draw them as the network saw them."""
    header = ["number", "image", "class", "prediction", "confidence"]
    rows = [[number, *mistake.values()] for number, mistake in enumerate(mistakes, 1)]
    utils.write_csv(path, [header, *rows], "utf-8-sig")
    if not visualize.available():
        say(f"the mistakes are in {path}; with matplotlib, they would be drawn too")
        return
    place_of = {name: n for n, name in enumerate(test.names)}
    places = [place_of[mistake["image"]] for mistake in mistakes[:_MOST_ON_A_SHEET]]
    images = [as_float(image_files.read_prepared(test, n, spec)).numpy() for n in places]
    visualize.draw_mistakes(mistakes, images, sheet := path.with_suffix(".png"))
    say(f"the mistakes are in {path} and {sheet}")
