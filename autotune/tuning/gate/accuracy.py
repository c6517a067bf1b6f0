"""A variant's outputs on the holdout -> a verdict."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from autotune.tuning.gate import bounds
from autotune.tuning.gate.hidden import differences, hidden_harm
from autotune.workload import boxes
from autotune.workload.bundle import Part
from autotune.workload.metrics import (
    Outputs,
    Scoring,
    Truth,
    all_finite,
    row_errors,
    spread,
)


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "undecided", "failed"]
    reason: str
    stops_walk: bool = False  # the bound did not hold
    score: float = 0.0
    original_score: float = 0.0
    lower_bound: float = 0.0  # on the share kept
    rows_needed: int | None = None
    error_limits: dict[str, float] = field(default_factory=dict)  # for a row of each output
    differences: dict[str, float] = field(default_factory=dict)  # see hidden.differences

    @property
    def kept(self) -> float:
        return self.score / self.original_score if self.original_score > 0 else 0.0


# On odd shapes a row may be this many times worse than the worst of the holdout.
ODD_SHAPE_ERROR, LEAST_ERROR_LIMIT = 4, 0.01


def judge_part(scoring: Scoring, holdout: Part, outputs: Outputs, floor: float) -> Verdict:
    return judge(scoring, outputs, holdout.truth(), floor, len(holdout))


def judge(scoring: Scoring, outputs: Outputs, truth: Truth, floor: float, rows: int) -> Verdict:
    if not all_finite(outputs):
        return Verdict("failed", "its outputs hold NaN or infinity")
    verdict = Verdict(
        "passed",
        "equals the original",
        score=scoring.score(outputs, truth),
        original_score=scoring.score(truth.reference, truth),
        lower_bound=1.0,
        error_limits=error_limits(outputs, truth.reference),
    )
    if scoring.equal(outputs, truth.reference):
        return verdict
    bound = _bound(scoring, outputs, truth, verdict.original_score)
    target = 1 - 2 * (1 - floor)
    verdict = replace(verdict, lower_bound=bound(1), stops_walk=not bound(1) > target)
    verdict = replace(verdict, differences=differences(scoring, outputs, truth))
    kept = f"keeps {verdict.kept:.2%} of the {scoring.metric_name}"
    if scoring.lower_is_better:
        before, after = map(scoring.shown, (verdict.original_score, verdict.score))
        kept = f"has {scoring.metric_name} {after:.4g} against {before:.4g} and so keeps {verdict.kept:.2%}"
    if not verdict.kept >= floor:
        return replace(verdict, status="failed", reason=f"{kept}, under the floor of {floor:.2%}")
    if harm := hidden_harm(scoring, outputs, truth, floor):
        return replace(verdict, status="failed", reason=f"{kept}, but {harm}")
    if not verdict.stops_walk:
        return replace(verdict, reason=f"{kept} (at least {verdict.lower_bound:.2%})")
    growth = bounds.growth_needed(bound, target)
    needed = math.ceil(rows * growth) + 1 if growth else None
    remedy = f"about {needed:,} would settle it" if needed else "no practical number would"
    reason = f"{kept}, but {rows:,} holdout rows cannot rule out {target:.2%}; {remedy}"
    return replace(verdict, status="undecided", reason=reason, rows_needed=needed)


def _bound(scoring: Scoring, outputs: Outputs, truth: Truth, original_score: float) -> bounds.Bound:
    scores, reference = outputs[scoring.output], truth.reference[scoring.output]
    targets = scoring.targets(truth)
    units = len(np.unique(truth.units))
    if scoring.metric in ("accuracy", "agreement") and units == len(targets):
        right = [scoring.decisions(each) == targets for each in (scores, reference)]
        return bounds.score_test_bound(*right)
    support = units * (1 if scoring.lower_is_better else min(original_score, 1))
    if scoring.task == "labels":
        support = len(np.unique(truth.units[targets.any(axis=1)]))
    elif scoring.task == "boxes":
        support = len(
            np.unique(truth.units[(targets[..., boxes.CLASS] != boxes.NO_BOX).any(axis=1)])
        )
    elif scoring.metric == "average_precision":
        support = len(np.unique(truth.units[targets != scoring.common_class]))
    elif scoring.metric == "f1":  # each class weighs the same, so small ones carry the score
        counts = np.unique(targets, return_counts=True)[1]
        support *= counts.min() * len(counts) / len(targets)
    scorers = [scoring.scorer(each, targets) for each in (scores, reference)]
    return bounds.jackknife_bound(scorers[0], scorers[1], truth.units, support)


def error_limits(outputs: Outputs, reference: Outputs) -> dict[str, float]:
    """In the outputs' own units."""
    return {
        name: max(
            ODD_SHAPE_ERROR * float(row_errors(outputs[name], expected).max()),
            LEAST_ERROR_LIMIT * spread(expected),
        )
        for name, expected in reference.items()
        if expected.dtype.kind == "f"
    }
