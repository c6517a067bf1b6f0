"""A small classifier answers, and passes the rows that it is unsure of to a larger one."""

from collections.abc import Callable

import numpy as np

from .manifest import Escalation, Feed

Engine = Callable[[Feed], list[np.ndarray]]
_TINY = 1e-30


def to_logits(scores: np.ndarray, form: str) -> np.ndarray:
    """One column a class, also where the model gives a single score for the second of two."""
    scores = np.asarray(scores, np.float64).reshape(len(scores), -1)
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores if form == "probabilities" else 0 * scores, scores])
    return np.log(np.maximum(scores, _TINY)) if form == "probabilities" else scores


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def margins(logits: np.ndarray, threshold: float | None) -> np.ndarray:
    """How far each row lies from another decision, in log odds."""
    if logits.shape[1] == 2:
        cutoff = 0.0 if threshold is None else np.log(threshold / (1 - threshold))
        return np.asarray(np.abs(logits[:, 1] - logits[:, 0] - cutoff))
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    if threshold is None:
        return np.asarray(first - second)
    top = log_softmax(logits).max(axis=1)
    odds = top - np.log(np.maximum(-np.expm1(top), _TINY))
    return np.asarray(
        np.minimum(first - second, np.abs(odds - np.log(threshold / (1 - threshold))))
    )


def rescaled(scores: np.ndarray, rule: Escalation) -> np.ndarray:
    """At the original's confidence, in the form that they came in."""
    if rule.form == "logits":  # about their mean, which is the original's and decides nothing
        middle = scores.mean(axis=1, keepdims=True) if scores.shape[1] > 1 else 0
        return np.asarray(middle + (scores - middle) * rule.scale)
    logs = log_softmax(to_logits(scores, rule.form) * rule.scale)[:, -scores.shape[1] :]
    return np.exp(logs) if rule.form == "probabilities" else logs


def tempered(engine: Engine, rule: Escalation) -> Engine:
    return lambda feed: [rescaled(engine(feed)[0].reshape(len(feed[0]), -1), rule)]


class Cascade:
    def __init__(self, first: Engine, second: Engine, rule: Escalation) -> None:
        self._first, self._second, self._rule = first, second, rule
        self.rows = self.escalated = 0

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        rule, rows = self._rule, len(feed[0])
        scores = self._first(feed)[0].reshape(rows, -1)
        logits = to_logits(scores, rule.form) * rule.scale
        scores = rescaled(scores, rule)
        # Written so that NaN counts as unsure.
        unsure = np.flatnonzero(~(margins(logits, rule.threshold) >= rule.least_margin))
        if len(unsure):
            [answers] = self._second([array[unsure] for array in feed])
            scores[unsure] = answers.reshape(len(unsure), -1)
        self.rows += rows
        self.escalated += len(unsure)
        return [scores]
