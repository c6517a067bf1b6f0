"""The steps that fit a classifier's rule on the search rows: its confidence, and its cascade."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from autotune.backends.base import Build
from autotune.recipe import Recipe
from autotune.runtime.cascade import Cascade, log_softmax, margins, tempered, to_logits
from autotune.runtime.manifest import FALLBACK_FOLDER, Escalation, Feed, Settings
from autotune.runtime.predictor import Predictor
from autotune.storage import copy_files, new_folder

SCALES = np.geomspace(0.25, 4, 57)
SCORES_FILE = "scores.npy"


def score(build: Build, first: Settings) -> None:
    """Runs the first stage once, for all of its rules."""
    copy_files(build.source, build.target)
    if build.scores and build.scores.exists():
        copy_files(build.scores, build.target)
        return
    model = Predictor(build.source, first)
    [scores] = build.bundle.search.collect(model.unfinished, first.batch_size).values()
    np.save(build.target / SCORES_FILE, scores)


def keep_scores(folder: Path, scores: np.ndarray) -> None:
    with new_folder(folder) as target:
        np.save(target / SCORES_FILE, scores)


def kept_scores(folder: Path | None) -> np.ndarray | None:
    return np.load(folder / SCORES_FILE) if folder and folder.exists() else None


def replayed(artifact: Path, stages: Sequence[Path | None], rows: int) -> np.ndarray | None:
    """What the artifact's rule makes of its stages' kept scores, if there are such."""
    known = [each for each in map(kept_scores, stages) if each is not None]
    if [len(each) for each in known] != [rows] * len(stages):
        return None
    first, *second = (partial(_looked_up, each) for each in known)
    rule = Escalation.load(artifact)
    engine = Cascade(first, second[0], rule) if second else tempered(first, rule)
    return engine([np.arange(rows)])[0].reshape(known[0].shape).astype(known[0].dtype)


def _looked_up(scores: np.ndarray, feed: Feed) -> list[np.ndarray]:
    return [scores[feed[0]]]


def temper(build: Build) -> None:
    """A cut model is less sure than the original, which would move users' cutoffs."""
    form, logits, wanted = _take_scores(build)

    def gap(scale: float) -> float:
        confidence = np.exp(log_softmax(scale * logits).max(axis=1))
        return float(abs(confidence.mean() - wanted.max(axis=1).mean()))

    Escalation(form, float(min(SCALES, key=gap))).save(build.target)


def fit_rule(build: Build, share: float, fallback: Recipe) -> None:
    assert build.fallback is not None
    copy_files(build.fallback, build.target / FALLBACK_FOLDER)
    form, logits, wanted = _take_scores(build)
    threshold = build.bundle.facts.scoring.threshold
    distances = margins(logits, threshold)
    answered = distances >= np.quantile(distances, share)
    # On the rows that it will answer, it should be as confident as the original is.
    scale = min(SCALES, key=lambda each: -(wanted * log_softmax(each * logits))[answered].sum())
    least_margin = float(np.quantile(margins(scale * logits, threshold), share))
    second = fallback.precision, bool(fallback.fusion)
    Escalation(form, float(scale), threshold, least_margin, *second).save(build.target)


def _take_scores(build: Build) -> tuple[str, np.ndarray, np.ndarray]:
    """Copies the first stage. Gives its scores' form, its logits and the original's probabilities."""
    private = shutil.ignore_patterns(SCORES_FILE)  # it tells of the user's rows
    shutil.copytree(build.source, build.target, ignore=private, dirs_exist_ok=True)
    scoring = build.bundle.facts.scoring
    reference = build.bundle.search.truth().reference[scoring.output]
    scores = np.load(build.source / SCORES_FILE)
    rows = min(len(scores), len(reference))  # another budget takes more or fewer of the same rows
    scores, reference = scores[:rows], reference[:rows]
    form = "probabilities" if scoring.are_probabilities else _form(reference)
    return form, to_logits(scores, form), scoring.probabilities(reference)


def _form(reference: np.ndarray) -> str:
    logits = to_logits(reference, "logits")
    normalised = reference[0].size > 1 and np.allclose(logits, log_softmax(logits), atol=1e-3)
    return "log_probabilities" if normalised else "logits"
