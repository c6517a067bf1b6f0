"""Decides what the outputs mean, how they are scored, and whether the labels fit them."""

from dataclasses import replace
from typing import Any

import numpy as np

from autotune.config import Config
from autotune.errors import InputError, as_input_error
from autotune.workload import boxes
from autotune.workload import labels as label_codes
from autotune.workload.corpus import Corpus
from autotune.workload.metrics import (
    AGREEMENT,
    IMBALANCED_SHARE,
    LOWER_IS_BETTER,
    METRIC_TASKS,
    TINY,
    Outputs,
    Scoring,
    Task,
    Truth,
    as_rows,
    norms,
)
from autotune.workload.models.source import Source

CHANCE_SHUFFLES = 20
ROWS_TO_TELL_CHANCE = 100
_USUAL_METRICS = {"values": "r2", "labels": "average_precision", "boxes": "map"}
_ONLY_OF_THEIR_KIND = ("boxes", "language")


def check_metric_name(metric: str) -> None:
    if metric != "auto" and metric not in METRIC_TASKS and ".py:" not in metric:
        raise InputError(
            f"`metric` must be auto, {', '.join(METRIC_TASKS)} or file.py:function, not {metric}."
        )


def choose_scoring(
    config: Config, source: Source, corpus: Corpus, sample: Outputs
) -> tuple[Scoring, dict[int, Any]]:
    """Also gives the labels in the outputs' terms, by row."""
    floats = [name for name, array in sample.items() if array.dtype.kind == "f"]
    output = "logits" if "logits" in sample else (floats or list(sample))[0]
    scores = sample[output][0] if source.per_token else sample[output]
    width = as_rows(scores).shape[1]
    given = {row: label for row, label in enumerate(corpus.labels) if label is not None}
    raw = list(given.values())
    metric = config.metric
    task = _choose_task(metric, source.task, output, scores, raw)
    if task == "classes" and np.squeeze(scores[0]).ndim > 1:
        raise InputError(
            f"The model's output has shape {scores.shape[1:]} a row, which is not one score a "
            "class. Remove the labels, or score them with `metric: file.py:function`."
        )
    if config.threshold is not None and task not in ("classes", "labels") and not source.detector:
        raise InputError("`threshold` needs class scores. If these are, set `metric: agreement`.")
    own_metric = ".py:" in metric
    encoded: Any = []
    unlabelled = task == "language" or (task == "embeddings" and not own_metric)
    if not raw or metric in AGREEMENT.values() or unlabelled:
        metric = AGREEMENT[task] if metric == "auto" else metric
    elif task == "boxes":
        encoded = label_codes.object_tables(raw, source.class_names)
    elif task == "labels":
        encoded = label_codes.label_marks(raw, source.class_names, width)
    elif source.per_token:
        texts: Any = corpus.take(list(given))
        encoded = label_codes.word_classes(texts, raw, source.class_names, width)
    elif task == "classes":
        encoded = label_codes.class_indices(raw, source.class_names, max(width, 2))
    elif own_metric:
        encoded = np.asarray(raw)
    elif (encoded := label_codes.as_values(raw)).shape[1] != width:
        raise InputError(
            f"The labels do not fit the model: it gives {width} values a row, "
            f"and they have {encoded.shape[1]}."
        )
    counts = np.bincount(np.hstack(encoded)) if task == "classes" and len(encoded) else np.ones(1)
    if metric == "auto":
        lopsided = IMBALANCED_SHARE <= counts.max() / counts.sum() < 1 and not source.per_token
        metric = _USUAL_METRICS.get(task, "average_precision" if lopsided else "accuracy")
    lower = metric in LOWER_IS_BETTER or (own_metric and config.direction == "lower")
    if config.direction == "lower" and not lower:
        raise InputError(f"`direction: lower` is for your own metric; higher {metric} is better.")
    if lower and not len(encoded) and metric != "perplexity":
        raise InputError(
            f"The metric {metric} needs labels: the original has no error without them."
        )
    scoring = Scoring(task, metric, output, False, config.threshold, int(counts.argmax()), lower)
    return scoring, dict(zip(given, encoded, strict=False))


def _choose_task(
    metric: str, declared: Task | None, output: str, scores: np.ndarray, labels: list[Any]
) -> Task:
    possible = METRIC_TASKS.get(metric, ())
    if declared in _ONLY_OF_THEIR_KIND or set(possible) & set(_ONLY_OF_THEIR_KIND):
        if declared is None or (declared not in possible and metric != "auto" and not (
            declared == "boxes" and not possible
        )):  # fmt: skip
            raise InputError(f"The metric {metric} does not suit this model's outputs.")
        return declared
    task = possible[0] if len(possible) == 1 else declared or _infer_task(output, scores, labels)
    return task if task in possible or not possible else possible[0]


def _infer_task(output: str, scores: np.ndarray, labels: list[Any]) -> Task:
    rows = as_rows(scores)
    if labels and label_codes.are_label_sets(labels, rows.shape[1]):
        return "labels"
    if labels:
        return "classes" if label_codes.are_classes(labels, rows.shape[1]) else "values"
    if scores.ndim == 2 and rows.shape[1] > 1:
        if output == "logits" or _sum_to_one(rows) or _sum_to_one(np.exp(np.minimum(rows, 1))):
            return "classes"
        if "embed" in output or np.allclose(norms(rows), 1, atol=1e-3):
            return "embeddings"
    return "values"  # the strictest reading


def _sum_to_one(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


def settle_scoring(scoring: Scoring, truth: Truth) -> Scoring:
    """Finish the scoring from all of the original's outputs, and check that it tells anything."""
    scores = truth.reference[scoring.output]
    rows = as_rows(scores)
    exclusive = rows.shape[1] > 1 and scoring.task != "labels"
    bounded = _sum_to_one(rows) if exclusive else bool(((rows >= 0) & (rows <= 1)).all())
    scoring = replace(scoring, are_probabilities=bounded)
    targets = scoring.targets(truth)
    if scoring.task == "boxes" and (scores[..., boxes.CLASS] == boxes.NO_BOX).all():
        raise InputError("The original finds no object in the data, so no variant can be checked.")
    if scoring.metric == "label_agreement" and not targets.any():
        raise InputError("The original gives no row a label, so no variant can be checked.")
    everything = np.arange(len(targets))
    shuffle = np.random.default_rng(0).permutation
    with as_input_error(f"The metric {scoring.metric} fails on the model's outputs"):
        score = scoring.score(truth.reference, truth)
        if scoring.metric in AGREEMENT.values():
            return scoring
        chance = [
            scoring.scorer(scores, shuffle(targets))(everything) for _ in range(CHANCE_SHUFFLES)
        ]
    margin = 2 * np.std(chance) if len(targets) >= ROWS_TO_TELL_CHANCE else -2 * np.std(chance)
    varies = np.ptp(chance) > 1e-9 * abs(score)
    if not 0 < score < 1 / TINY or (varies and score <= np.mean(chance) + margin):
        raise InputError(
            f"The original scores {scoring.shown(score):.3f} on {scoring.metric}, and shuffled labels "
            f"score {scoring.shown(float(np.mean(chance))):.3f}. The labels do not fit the model, the "
            "preprocessing is wrong, or the metric is not a positive score where "
            f"{'lower' if scoring.lower_is_better else 'higher'} is better, as `direction` says."
        )
    return scoring
