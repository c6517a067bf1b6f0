"""Detections as one array of (images, boxes, 6), and how they are scored.

A box is left, top, right, bottom, weight and class. A detection's weight is its score.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

MOST_BOXES = 100  # of an image, as COCO scores them
WEIGHT, CLASS = 4, 5
NO_BOX, CROWD = -1, 0.0  # a class; a weight
OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
_TOLERANCE = 1e-4  # of a score

Scorer = Callable[[np.ndarray], float]


def are_boxes(outputs: Any) -> bool:
    return isinstance(outputs, list) and all(
        {"boxes", "scores"} <= each.keys()
        if isinstance(each, Mapping)
        else getattr(each, "shape", ())[1:] in ((5,), (6,))
        for each in outputs
    )


def detections(outputs: Sequence[Any]) -> np.ndarray:
    """Best first."""
    tables = []
    for each in outputs:
        if isinstance(each, Mapping):
            columns = [each["scores"], each.get("labels", np.zeros(len(each["scores"])))]
            each = np.column_stack([np.reshape(each["boxes"], (-1, 4)), *columns])
        table = np.pad(np.asarray(each, np.float32), ((0, 0), (0, 6 - np.shape(each)[1])))
        tables.append(table[np.argsort(-table[:, WEIGHT], kind="stable")][:MOST_BOXES])
    return padded(tables, MOST_BOXES)


def padded(tables: Sequence[np.ndarray], length: int) -> np.ndarray:
    array = np.zeros((len(tables), length, 6), np.float32)
    array[..., CLASS] = NO_BOX
    for row, table in zip(array, tables, strict=True):
        row[: len(table)] = table
    return array


def agreement(found: np.ndarray, original: np.ndarray) -> Scorer:
    """The share of both models' boxes, by score, that the other has, over COCO's overlaps."""
    shared, total = np.zeros((2, len(found)))
    for image, (ours, theirs) in enumerate(
        zip(map(_real, found), map(_real, original), strict=True)
    ):
        overlaps, weights = _pairs(ours, theirs)
        shared[image] = (overlaps[:, None] >= OVERLAPS).mean(axis=1) @ np.abs(weights).sum(axis=1)
        total[image] = np.abs(ours[:, WEIGHT]).sum() + np.abs(theirs[:, WEIGHT]).sum()
    return lambda rows: float(shared[rows].sum() / total[rows].sum()) if total[rows].any() else 1.0


def are_equal(found: np.ndarray, original: np.ndarray) -> bool:
    """Within float tolerance, in whatever order."""
    for ours, theirs in zip(map(_real, found), map(_real, original), strict=True):
        overlaps, weights = _pairs(ours, theirs)
        same = (overlaps > 1 - 10 * _TOLERANCE) & (np.abs(np.subtract(*weights.T)) < _TOLERANCE)
        if not same.sum() == len(ours) == len(theirs):
            return False
    return True


def score_changes(found: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Of the boxes that both models have."""
    pairs = map(_pairs, map(_real, found), map(_real, original))
    return np.concatenate([weights[:, 0] - weights[:, 1] for _, weights in pairs])


def mean_average_precision(found: np.ndarray, objects: np.ndarray) -> Scorer:
    """COCO's: over classes, overlaps from 0.5 to 0.95 and 101 recalls. Crowds count for nothing."""
    hits = np.concatenate(list(map(_hits, map(_real, found), map(_real, objects))))
    images, places = np.nonzero(found[..., CLASS] != NO_BOX)
    order = np.argsort(-found[images, places, WEIGHT], kind="stable")
    hits, classes, images = hits[order], found[images, places, CLASS][order], images[order]

    def score(rows: np.ndarray) -> float:
        wanted = objects[rows][objects[rows][..., WEIGHT] != CROWD]
        chosen = np.isin(images, rows)
        precisions = [
            _average_precision(hits[chosen & (classes == kind)], count)
            for kind, count in zip(*np.unique(wanted[:, CLASS], return_counts=True), strict=True)
        ]
        return float(np.mean(precisions)) if precisions else 1.0

    return score


def _real(table: np.ndarray) -> np.ndarray:
    return np.asarray(table[table[:, CLASS] != NO_BOX], np.float64)


def _overlaps(first: np.ndarray, second: np.ndarray, crowds: Any = False) -> np.ndarray:
    """Intersection over union within a class; with a crowd, over the first box alone."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    area_a, area_b = ((each[..., 2:4] - each[..., :2]).prod(axis=2) for each in (a, b))
    whole = np.where(crowds, area_a, area_a + area_b - shared)
    same = np.isclose(a[..., :4], b[..., :4]).all(axis=2)  # a box may have no area
    return np.where(same, 1, shared / whole.clip(min=1e-30)) * (a[..., CLASS] == b[..., CLASS])


def _pairs(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The overlap and both scores of each pair of boxes."""
    from scipy.optimize import linear_sum_assignment

    overlaps = _overlaps(ours, theirs)
    first, second = linear_sum_assignment(overlaps, maximize=True)
    near = overlaps[first, second] >= OVERLAPS[0]
    first, second = first[near], second[near]
    return overlaps[first, second], np.column_stack([ours[first, WEIGHT], theirs[second, WEIGHT]])


def _hits(found: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For each detection and overlap: 1 for an object, 0 for none, NaN for part of a crowd."""
    crowds = objects[:, WEIGHT] == CROWD
    hits = np.zeros((len(found), len(OVERLAPS)))
    free = np.tile(~crowds, (len(OVERLAPS), 1))
    for hit, overlaps in zip(hits, _overlaps(found, objects, crowds), strict=True):
        enough = overlaps >= OVERLAPS[:, None]
        hit[(enough & crowds).any(axis=1)] = np.nan
        if (matched := (enough & free).any(axis=1)).any():
            hit[matched] = 1
            free[matched, (overlaps * free)[matched].argmax(axis=1)] = False
    return hits


def _average_precision(hits: np.ndarray, objects: int) -> float:
    right, wrong = (hits == 1).cumsum(axis=0), (hits == 0).cumsum(axis=0)
    precisions = np.vstack([right / np.maximum(right + wrong, 1), np.zeros(len(OVERLAPS))])
    best_later = np.maximum.accumulate(precisions[::-1])[::-1]
    places = np.array([np.searchsorted(each / objects, RECALLS) for each in right.T]).T
    return float(np.take_along_axis(best_later, places, axis=0).mean())
