"""Whether one model, timed in turns with another, is better beyond the noise."""

import math

import numpy as np
from scipy import stats

from autotune.goal import Goal
from autotune.measure.timing import CALLS_FOR_P99
from autotune.measure.turns import Turns

CONFIDENCE = 0.99
# Two processes that serve one model can differ by a few percent for as long as they live.
LEAST_GAIN = 1.05
TAIL_NOISE = 1.1


def speedup(challenger: Turns, incumbent: Turns) -> float:
    return incumbent.measurement.timing.ms_per_row / challenger.measurement.timing.ms_per_row


def is_better(challenger: Turns, incumbent: Turns, goal: Goal) -> bool:
    if goal.cost(incumbent.measurement) / goal.cost(challenger.measurement) <= LEAST_GAIN:
        return False
    if goal.objective == "memory":
        return True
    return speedup_bounds(challenger, incumbent)[0] > LEAST_GAIN


def speedup_bounds(challenger: Turns, incumbent: Turns) -> tuple[float, float]:
    """Each one-sided, on the typical round's speed-up."""
    gains = np.log(incumbent.rounds_ms_per_row) - np.log(challenger.rounds_ms_per_row)
    margin = stats.t.ppf(CONFIDENCE, len(gains) - 1) * stats.sem(gains)
    return math.exp(gains.mean() - margin), math.exp(gains.mean() + margin)


def broken_limit(turns: Turns, goal: Goal) -> str | None:
    for name, excess in goal.excesses(turns.measurement).items():
        if excess > 0:
            limit = getattr(goal.limits, name)
            return f"its {name} of {limit + excess:.4g} is over the limit of {limit:g}"
    return None


def refusal(challenger: Turns, original: Turns, goal: Goal) -> str | None:
    if not is_better(challenger, original, goal):
        return f"its {goal.objective} is not better than the original's beyond the noise"
    ours, theirs = challenger.measurement.timing, original.measurement.timing
    if goal.limits.p99_ms and ours.p99_ms is None:
        return f"the budget did not allow the {CALLS_FOR_P99} calls that show its p99"
    highest = [name for name in ours.percentiles_ms if name in theirs.percentiles_ms][-1]
    our_tail, their_tail = (t.percentiles_ms[highest] / t.rows_per_call for t in (ours, theirs))
    if our_tail > TAIL_NOISE * their_tail:
        return f"its {highest} is worse than the original's"
    return broken_limit(challenger, goal)
