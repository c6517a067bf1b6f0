"""How outputs are scored, against labels or against the original's outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from autotune.runtime.cascade import log_softmax, margins, to_logits
from autotune.workload import boxes

Task = Literal["classes", "labels", "embeddings", "values", "language", "boxes"]
Outputs = dict[str, np.ndarray]

# The metrics that need no labels.
AGREEMENT: dict[Task, str] = {
    "classes": "agreement",
    "labels": "label_agreement",
    "embeddings": "cosine",
    "values": "relative_error",
    "language": "perplexity",
    "boxes": "box_agreement",
}
# The first, unless the model or the labels show another of them.
METRIC_TASKS: dict[str, tuple[Task, ...]] = {
    "accuracy": ("classes",),
    "average_precision": ("classes", "labels"),
    "f1": ("classes", "labels"),
    "r2": ("values",),
    "mae": ("values",),
    "rmse": ("values",),
    "map": ("boxes",),
    **{metric: (task,) for task, metric in AGREEMENT.items()},
}
LOWER_IS_BETTER = ("mae", "rmse", "perplexity")
IMBALANCED_SHARE = 0.9  # of the commonest class, past which accuracy says little
TINY = 1e-30


@dataclass(frozen=True)
class Truth:
    """What some rows should give. A token classifier has one entry a token."""

    reference: Outputs  # the original's
    labels: np.ndarray | None
    units: np.ndarray  # entries of one unit (duplicates, a group, a sentence) are not independent

    def first(self, entries: int) -> "Truth":
        reference = {name: each[:entries] for name, each in self.reference.items()}
        labels = None if self.labels is None else self.labels[:entries]
        return Truth(reference, labels, self.units[:entries])


@dataclass(frozen=True)
class Scoring:
    task: Task
    metric: str
    output: str  # the one that is scored
    are_probabilities: bool = False
    threshold: float | None = None
    common_class: int = 0  # which average precision leaves out
    lower_is_better: bool = False  # and so the score is the metric's reciprocal

    def shown(self, score: float) -> float:
        """In the metric's own units."""
        return 1 / max(score, TINY) if self.lower_is_better else score

    @property
    def metric_name(self) -> str:
        names = {"relative_error": "closeness to the original", "map": "mAP"}
        return names.get(self.metric, self.metric.rpartition(":")[2].replace("_", " "))

    def for_rows(self, truth: Truth) -> "Scoring":
        if truth.labels is not None:
            return self
        metric = AGREEMENT[self.task]
        return replace(self, metric=metric, lower_is_better=metric in LOWER_IS_BETTER)

    def of_one_label(self) -> "Scoring":
        return replace(self, task="classes", metric="accuracy")

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return to_logits(scores, "probabilities" if self.are_probabilities else "logits")

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(log_softmax(self.logits(scores))))

    def regrets(self, scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """The score that each row is expected to cost, the least sure row first.

        Without a label, a changed decision costs what the original's own confidence says.
        """
        decided, original = self.decisions(scores), self.decisions(reference)
        costs = (decided != original).astype(float)
        if self.metric != "agreement" and self.threshold is None:
            chances, rows = self.probabilities(reference), np.arange(len(decided))
            costs = chances[rows, original] - chances[rows, decided]
        if self.metric in ("average_precision", "f1"):  # the rare classes carry these
            costs /= max(np.mean(original != self.common_class), 1 / len(costs))
        return costs[margins(self.logits(scores), self.threshold).argsort()]

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """The class of each row; with a threshold and many classes, -1 where none reaches it."""
        if self.task == "labels":
            return self.of_one_label().decisions(scores.reshape(-1, 1)).reshape(len(scores), -1)
        probabilities = self.probabilities(scores)
        if self.threshold is None:
            return probabilities.argmax(axis=1)
        if probabilities.shape[1] == 2:
            return (probabilities[:, 1] >= self.threshold).astype(np.int64)
        return np.where(
            probabilities.max(axis=1) >= self.threshold, probabilities.argmax(axis=1), -1
        )

    def targets(self, truth: Truth) -> np.ndarray:
        if truth.labels is not None and self.metric not in AGREEMENT.values():
            return truth.labels
        reference = truth.reference[self.output]
        return self.decisions(reference) if self.task in ("classes", "labels") else reference

    def scorer(self, scores: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], float]:
        """The score of any subset of the rows, with the row-by-row work done once."""
        metric = self._metric(scores, targets)
        return (lambda rows: 1 / max(metric(rows), TINY)) if self.lower_is_better else metric

    def _metric(self, scores: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], float]:
        if self.metric == "perplexity":
            return lambda rows: float(np.exp(min(-scores[rows].mean(dtype=np.float64), 700)))
        if self.metric in ("box_agreement", "map"):
            boxed = boxes.mean_average_precision if self.metric == "map" else boxes.agreement
            return boxed(scores, targets)
        if self.metric in ("mae", "rmse"):
            power = 1 if self.metric == "mae" else 2
            errors = np.abs(as_rows(scores) - as_rows(targets)) ** power
            return lambda rows: float(errors[rows].mean() ** (1 / power))
        if self.metric in ("accuracy", "agreement"):
            right = self.decisions(scores) == targets
            return lambda rows: float(right[rows].mean())
        if self.metric == "cosine":
            similarity = cosines(scores, targets)
            return lambda rows: float(similarity[rows].mean())
        if self.metric == "relative_error":
            error, size = row_errors(scores, targets), norms(targets)
            return lambda rows: float(1 - error[rows].sum() / (size[rows].sum() + TINY))
        if self.metric not in METRIC_TASKS:
            from autotune.workload.usercode import load_function

            function = load_function(self.metric)
            return lambda rows: float(function(scores[rows], targets[rows]))

        from sklearn import metrics

        if self.metric == "r2":
            return lambda rows: metrics.r2_score(as_rows(targets)[rows], as_rows(scores)[rows])
        if self.task == "labels":
            return self._label_metric(scores, targets)
        if self.metric == "f1":
            decided = self.decisions(scores)
            return lambda rows: metrics.f1_score(
                targets[rows], decided[rows], labels=np.unique(targets), average="macro"
            )
        probabilities = self.probabilities(scores)

        def average_precision(rows: np.ndarray) -> float:
            precisions = [
                metrics.average_precision_score(targets[rows] == rare, probabilities[rows, rare])
                for rare in np.setdiff1d(targets[rows], [self.common_class])
            ]
            return float(np.mean(precisions)) if precisions else 1.0

        return average_precision

    def _label_metric(self, scores: np.ndarray, marks: np.ndarray) -> Callable[[np.ndarray], float]:
        from sklearn import metrics

        ranks = self.metric == "average_precision"
        answers = as_rows(scores) if ranks else self.decisions(scores)

        def score(rows: np.ndarray) -> float:
            found, wanted = answers[rows], marks[rows]
            if self.metric == "label_agreement":  # F1 over all labels at once
                return float(
                    (2 * (found * wanted).sum() + TINY) / (found.sum() + wanted.sum() + TINY)
                )
            each = metrics.average_precision_score if ranks else metrics.f1_score
            used = np.flatnonzero(wanted.any(axis=0))
            return float(np.mean([each(wanted[:, at], found[:, at]) for at in used] or [1.0]))

        return score

    def equal(self, outputs: Outputs, reference: Outputs) -> bool:
        if self.task == "boxes":
            return boxes.are_equal(outputs[self.output], reference[self.output])
        return equal_within_tolerance(outputs, reference)

    def drift(self, outputs: Outputs, reference: Outputs) -> float:
        if self.task != "boxes":
            return drift(outputs, reference)
        found = outputs[self.output]  # in an order that the least change can upset
        return 1 - boxes.agreement(found, reference[self.output])(np.arange(len(found)))

    def score(self, outputs: Outputs, truth: Truth) -> float:
        targets = self.targets(truth)
        return float(self.scorer(outputs[self.output], targets)(np.arange(len(targets))))


def as_rows(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.float64).reshape(len(array), -1)


def norms(array: np.ndarray) -> np.ndarray:
    return np.linalg.norm(as_rows(array), axis=1)


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    products = (as_rows(first) * as_rows(second)).sum(axis=1)
    return (products + TINY) / (norms(first) * norms(second) + TINY)


def confidence_changes(probabilities: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Of each row, in the probability of the class that the original chose."""
    return np.asarray((probabilities - original)[np.arange(len(original)), original.argmax(axis=1)])


def spread(reference: np.ndarray) -> float:
    """How far the original's rows lie from their mean: the scale of any error."""
    rows = as_rows(reference)
    return float(np.sqrt(rows.var(axis=0).sum()) or norms(rows).mean() or 1.0)


def row_errors(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return norms(as_rows(scores) - as_rows(reference))


def drift(outputs: Outputs, reference: Outputs) -> float:
    """The typical error of the worst output. Far less noisy than a count of changed decisions."""
    return max(
        float(np.sqrt(np.mean(row_errors(outputs[name], expected) ** 2))) / spread(expected)
        for name, expected in reference.items()
    )


def equal_within_tolerance(outputs: Outputs, reference: Outputs) -> bool:
    """Whether each value differs by no more than float32 arithmetic in another order would."""
    for name, expected in reference.items():
        expected = as_rows(expected)
        tolerance = 1e-3 * expected.std(axis=0) + 1e-5 * np.abs(expected) + 1e-7
        if not (np.abs(as_rows(outputs[name]) - expected) <= tolerance).all():
            return False
    return True


def all_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values())
