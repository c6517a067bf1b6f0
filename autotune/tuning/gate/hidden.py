"""What one number hides. Each check gives the reason to refuse a variant, or None."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from autotune.workload import boxes
from autotune.workload.bundle import Part
from autotune.workload.metrics import (
    TINY,
    Outputs,
    Scoring,
    Truth,
    as_rows,
    confidence_changes,
    cosines,
    norms,
    row_errors,
)

CLASS_ROWS = 20  # a smaller class says too little
LARGE_PART = 0.2  # of a class's recall or mean probability
SIGNIFICANCE = 0.05
CLEAR_ERRORS = 3  # standard errors, as many classes are looked at
NEIGHBOURS, MAX_QUERIES, MAX_INDEX = 10, 1000, 5000
# Limits, in multiples of the loss that the floor allows.
FLIPS, PROBABILITY_SHIFT, NORM_CHANGE, WORST_COSINE, NEIGHBOURS_LOST, OTHER_ERROR = (
    2,
    3,
    2,
    5,
    15,
    10,
)


def hidden_harm(scoring: Scoring, outputs: Outputs, truth: Truth, floor: float) -> str | None:
    return next(_harms(scoring, outputs, truth, 1 - floor), None)


def index_harm(scoring: Scoring, rows: Part, outputs: Outputs, floor: float) -> str | None:
    """Of using these vectors with the original's. Each side may be off by what the floor allows."""
    ours, theirs = (as_rows(each[scoring.output]) for each in (outputs, rows.truth().reference))
    if ours.shape != theirs.shape:
        return "their lengths differ"
    if (cosine := cosines(ours, theirs).mean()) < 1 - 2 * (1 - floor):
        return f"their mean cosine is {cosine:.3f}"
    return next(_broken_index(ours, theirs, 2 * (1 - floor)), None)


def differences(scoring: Scoring, outputs: Outputs, truth: Truth) -> dict[str, float]:
    """How the raw outputs depart from the original's, which a score that holds does not show."""
    scores, reference = outputs[scoring.output], truth.reference[scoring.output]
    if scoring.task == "boxes":
        return {"box_agreement": 1 - scoring.drift(outputs, truth.reference)}
    found = {"output_error": _error(scores, reference)}
    if scoring.task == "classes":
        decided, original = scoring.decisions(scores), scoring.decisions(reference)
        found["top1_agreement"] = float(np.mean(decided == original))
        labels = scoring.targets(truth)
        gains = (decided == labels).astype(float) - (original == labels)
        classes, counts = np.unique(labels, return_counts=True)
        if changes := [gains[labels == each].mean() for each in classes[counts >= CLASS_ROWS]]:
            found["worst_class_recall_change"] = float(min(changes))
    return found


def _harms(scoring: Scoring, outputs: Outputs, truth: Truth, allowed: float) -> Iterator[str]:
    scores, reference = outputs[scoring.output], truth.reference[scoring.output]
    if scoring.task == "classes":
        decided, original = scoring.decisions(scores), scoring.decisions(reference)
        yield from _lost_recall(decided, original, scoring.targets(truth))
        flipped = np.mean(decided != original)
        if scoring.threshold is not None and flipped > FLIPS * allowed:
            yield f"flips {flipped:.1%} of the decisions at the threshold"
        yield from _shift(scoring.probabilities(scores), scoring.probabilities(reference), allowed)
    elif scoring.task == "labels":
        marks, one = scoring.targets(truth), scoring.of_one_label()
        for at, (ours, theirs) in enumerate(
            zip(as_rows(scores).T, as_rows(reference).T, strict=True)
        ):
            column = Truth({one.output: theirs[:, None]}, marks[:, at], truth.units)
            harms = _harms(one, {one.output: ours[:, None]}, column, allowed)
            yield from (f"for label {at}, {harm}" for harm in harms)
    elif scoring.task == "boxes":
        if (lost := scoring.drift(outputs, truth.reference)) > OTHER_ERROR * allowed:
            yield f"it moves, adds or loses {lost:.0%} of the boxes"
        changes = boxes.score_changes(scores, reference)
        if len(changes) and _clearly_beyond(changes, PROBABILITY_SHIFT * allowed):
            yield f"its boxes' scores shift by {changes.mean():+.3f} on average"
    elif scoring.task == "embeddings":
        yield from _broken_index(as_rows(scores), as_rows(reference), allowed)
    for name, expected in truth.reference.items():
        if (
            name != scoring.output
            and (error := _error(outputs[name], expected)) > OTHER_ERROR * allowed
        ):
            yield f"its output {name} is off by {error:.1%}"


def _lost_recall(decided: np.ndarray, original: np.ndarray, labels: np.ndarray) -> Iterator[str]:
    classes, counts = np.unique(labels, return_counts=True)
    for label in classes[counts >= CLASS_ROWS]:
        found, known = decided[labels == label] == label, original[labels == label] == label
        lost, gained = int((known & ~found).sum()), int((found & ~known).sum())
        by_chance = stats.binom.sf(lost - 1, lost + gained, 0.5)
        if lost - gained >= LARGE_PART * known.sum() and by_chance < SIGNIFICANCE:
            yield f"the recall of class {label} falls from {known.mean():.0%} to {found.mean():.0%}"


def _shift(probabilities: np.ndarray, original: np.ndarray, allowed: float) -> Iterator[str]:
    change = probabilities - original
    confidence = confidence_changes(probabilities, original)
    if _clearly_beyond(confidence, PROBABILITY_SHIFT * allowed):
        yield f"its confidence shifts by {confidence.mean():+.3f} on average"
    for label in np.flatnonzero(original.sum(axis=0) >= CLASS_ROWS):
        limit = min(PROBABILITY_SHIFT * allowed, LARGE_PART * original[:, label].mean())
        if _clearly_beyond(change[:, label], limit):
            yield f"the probability of class {label} shifts by {change[:, label].mean():+.3f} on average"


def _clearly_beyond(changes: np.ndarray, limit: float) -> bool:
    noise = CLEAR_ERRORS * changes.std() / np.sqrt(len(changes))
    return bool(abs(changes.mean()) > max(limit, noise))


def _broken_index(vectors: np.ndarray, original: np.ndarray, allowed: float) -> Iterator[str]:
    stretch = np.median(np.abs((norms(vectors) + TINY) / (norms(original) + TINY) - 1))
    if stretch > NORM_CHANGE * allowed:
        yield f"its norms change by {stretch:.1%}"
    if (worst := np.percentile(cosines(vectors, original), 1)) < 1 - WORST_COSINE * allowed:
        yield f"its worst 1% of rows have a cosine under {worst:.3f}"
    if len(original) > 2 * NEIGHBOURS:
        found = _neighbours_found(vectors[:MAX_QUERIES], original[:MAX_INDEX])
        if found < 1 - NEIGHBOURS_LOST * allowed:
            yield f"it finds {found:.0%} of the original's {NEIGHBOURS} nearest neighbours"


def _neighbours_found(queries: np.ndarray, index: np.ndarray) -> float:
    """The variant's queries, in an index of the original's vectors."""
    index = index / (norms(index)[:, None] + TINY)
    true, seen = index[: len(queries)] @ index.T, queries @ index.T
    for similarities in (true, seen):
        np.fill_diagonal(similarities, -np.inf)  # a row finding itself shows nothing
    returned = np.argpartition(seen, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS:]
    # By similarity and not identity, so that a duplicate counts as found.
    least = np.partition(true, -NEIGHBOURS, axis=1)[:, [-NEIGHBOURS]]
    return float(np.mean(np.take_along_axis(true, returned, axis=1) >= least - 1e-6))


def _error(values: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return float(np.mean(values != expected))
    return float(row_errors(values, expected).sum() / (norms(expected).sum() + TINY))
