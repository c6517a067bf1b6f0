"""The step that joins two built variants into a cascade, and fits its rule on the search rows."""

import numpy as np

from autotune.backends.base import Build
from autotune.recipe import Recipe
from autotune.runtime.cascade import log_softmax, margins, to_logits
from autotune.runtime.manifest import FALLBACK_FOLDER, Escalation, Settings
from autotune.runtime.predictor import Predictor
from autotune.storage import copy_files

SCALES = np.geomspace(0.25, 4, 57)
SCORES_FILE = "scores.npy"


def pair(build: Build, first: Settings, fallback: Recipe) -> None:
    """Runs the first stage once, for the rules of every escalation share."""
    assert build.fallback is not None
    copy_files(build.source, build.target)
    copy_files(build.fallback, build.target / FALLBACK_FOLDER)
    model = Predictor(build.source, first)
    [scores] = build.bundle.search.collect(model.predict, first.batch_size).values()
    np.save(build.target / SCORES_FILE, scores)


def fit_rule(build: Build, share: float, fallback: Recipe) -> None:
    copy_files(build.source, build.target)
    (build.target / SCORES_FILE).unlink()  # it tells of the user's rows, so no package gets it
    scoring = build.bundle.facts.scoring
    reference = build.bundle.search.truth().reference[scoring.output]
    form = "probabilities" if scoring.are_probabilities else _form(reference)
    logits = to_logits(np.load(build.source / SCORES_FILE), form)
    distances = margins(logits, scoring.threshold)
    answered = distances >= np.quantile(distances, share)
    # On the rows that it will answer, it should be as confident as the original is.
    wanted = scoring.probabilities(reference)[answered]
    scale = min(SCALES, key=lambda each: -(wanted * log_softmax(each * logits[answered])).sum())
    least_margin = np.quantile(margins(scale * logits, scoring.threshold), share)
    rule = Escalation(
        form,
        float(scale),
        scoring.threshold,
        float(least_margin),
        fallback.precision,
        bool(fallback.fusion),
    )
    rule.save(build.target)


def _form(reference: np.ndarray) -> str:
    logits = to_logits(reference, "logits")
    normalised = reference[0].size > 1 and np.allclose(logits, log_softmax(logits), atol=1e-3)
    return "log_probabilities" if normalised else "logits"
