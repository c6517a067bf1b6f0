"""Decides what the outputs mean, how they are scored, and whether the labels fit them."""

from dataclasses import replace
from typing import Any

import numpy as np

from autotune.config import Config
from autotune.errors import InputError, as_input_error
from autotune.workload import labels as label_codes
from autotune.workload.corpus import Corpus
from autotune.workload.metrics import (
    AGREEMENT,
    IMBALANCED_SHARE,
    METRIC_TASKS,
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
    task = METRIC_TASKS.get(config.metric) or source.task or _infer_task(output, scores, raw)
    metric = config.metric
    if task == "classes" and np.squeeze(scores[0]).ndim > 1:
        raise InputError(
            f"The model's output has shape {scores.shape[1:]} a row, which is not one score a "
            "class. Remove the labels, or score them with `metric: file.py:function`."
        )
    if config.threshold is not None and task != "classes":
        raise InputError("`threshold` needs class scores. If these are, set `metric: agreement`.")
    own_metric = ".py:" in metric
    encoded: Any = []
    if not raw or metric in AGREEMENT.values() or (task == "embeddings" and not own_metric):
        metric = AGREEMENT[task] if metric == "auto" else metric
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
    elif width > 1 and metric == "auto" and np.isin(encoded, (0, 1)).all():
        metric, encoded = AGREEMENT[task], []  # several labels a row: logits are not their values
    counts = np.bincount(np.hstack(encoded)) if task == "classes" and len(encoded) else np.ones(1)
    if metric == "auto":
        lopsided = IMBALANCED_SHARE <= counts.max() / counts.sum() < 1 and not source.per_token
        metric = "r2" if task == "values" else "average_precision" if lopsided else "accuracy"
    scoring = Scoring(task, metric, output, False, config.threshold, int(counts.argmax()))
    return scoring, dict(zip(given, encoded, strict=False))


def _infer_task(output: str, scores: np.ndarray, labels: list[Any]) -> Task:
    rows = as_rows(scores)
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
    bounded = _sum_to_one(rows) if rows.shape[1] > 1 else bool(((rows >= 0) & (rows <= 1)).all())
    scoring = replace(scoring, are_probabilities=bounded)
    targets = scoring.targets(truth)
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
    if not score > 0 or (np.ptp(chance) > 1e-9 and score <= np.mean(chance) + margin):
        raise InputError(
            f"The original scores {score:.3f} on {scoring.metric}, and shuffled labels score "
            f"{np.mean(chance):.3f}. The labels do not fit the model, the preprocessing is wrong, "
            "or the metric is not a positive score where higher is better."
        )
    return scoring
