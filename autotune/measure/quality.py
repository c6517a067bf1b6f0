"""How much of the original's score a variant keeps on the search rows."""

from dataclasses import dataclass

import numpy as np

from autotune.workload.bundle import Part
from autotune.workload.metrics import TINY, Outputs, Scoring, confidence_changes

DRIFT_WEIGHT = 0.005  # orders the variants whose decisions all agree with the original's
SHIFT_WEIGHT = 0.03  # of a change in confidence, which the gate refuses if it is large
BLOCKS, STANDARD_ERRORS = 8, 4  # wide, since a variant that is written off gets no second look


@dataclass(frozen=True)
class Quality:
    score: float  # in the metric's own units
    kept: float  # the share of the original's score
    drift: float  # see metrics.drift
    exact: bool  # equal to the original within float tolerance
    # For class scores: the expected loss that is left once the least sure 0%, 1%, 2%... of the
    # rows get the original's answer.
    regrets: tuple[float, ...] = ()
    confidence_shift: float = 0.0  # the mean change in the probability of the original's class

    def regret(self, escalation: float = 0.0) -> float:
        return self.regrets[min(round(100 * escalation), 99)] if self.regrets else 0.0

    @property
    def risk(self) -> float:
        """Orders variants by how likely the gate is to refuse them."""
        drift = DRIFT_WEIGHT * self.drift / (1 + self.drift)
        shift = SHIFT_WEIGHT * abs(self.confidence_shift)
        return 0.0 if self.exact else self.regret() + drift + shift


def assess(scoring: Scoring, rows: Part, outputs: Outputs) -> Quality:
    """The outputs may be those of the first rows only."""
    truth, regrets, shift = rows.truth().first(len(outputs[scoring.output])), [], 0.0
    if scoring.task == "classes":
        pair = outputs[scoring.output], truth.reference[scoring.output]
        shift = float(confidence_changes(*map(scoring.probabilities, pair)).mean())
        costs = scoring.regrets(*pair)
        regrets = [float(costs[len(costs) * at // 100 :].sum() / len(costs)) for at in range(100)]
    scoring = scoring.for_rows(truth)
    score, original = scoring.score(outputs, truth), scoring.score(truth.reference, truth)
    return Quality(
        scoring.shown(score),
        kept=score / original if original > 0 else float(score >= original),
        drift=scoring.drift(outputs, truth.reference),
        exact=scoring.equal(outputs, truth.reference),
        regrets=tuple(regrets),
        confidence_shift=shift,
    )


def most_kept(scoring: Scoring, rows: Part, outputs: Outputs) -> float:
    """The most that all rows could show after these first ones, by a jackknife."""
    truth = rows.truth().first(len(outputs[scoring.output]))
    scoring = scoring.for_rows(truth)
    targets = scoring.targets(truth)
    ours, theirs = (scoring.scorer(e[scoring.output], targets) for e in (outputs, truth.reference))
    blocks = np.arange(len(targets)) * BLOCKS // len(targets)
    rests = [np.flatnonzero(blocks != block) for block in range(BLOCKS)]
    kept = np.array([ours(rest) / max(theirs(rest), TINY) for rest in rests])
    return float(kept.mean() + STANDARD_ERRORS * np.sqrt((BLOCKS - 1) * kept.var()))
