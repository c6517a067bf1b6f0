"""The Pareto front, and the few of its variants that the gate will see."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from autotune.agent.standings import lags
from autotune.goal import Goal
from autotune.trial import Scored

Point = TypeVar("Point")
WORTHWHILE_GAIN = 1.03  # over the next safer finalist; less is not worth a step of the walk
MAX_FINALISTS = 8
SURPRISE = 0.15  # the chance that a finalist fails for what the search rows did not show
NEAR_TIE = 1.5  # what noise can do to one short timing


def pareto_front(points: Sequence[Point], costs: Callable[[Point], Sequence[float]]) -> list[Point]:
    """The points that no other beats on one cost without losing on another, cheapest first."""
    ordered = sorted(points, key=lambda point: tuple(costs(point)))
    table = np.array([costs(point) for point in ordered])
    return [
        point
        for point, row in zip(ordered, table, strict=True)
        if not ((table <= row).all(axis=1) & (table < row).any(axis=1)).any()
    ]


def study_front(results: Sequence[Scored], goal: Goal) -> list[Scored]:
    """Over time, memory and accuracy, among the variants that could pass."""
    return pareto_front(
        list(filter(goal.has_hope, results)),
        lambda each: (
            goal.cost(each.measurement),
            each.measurement.steady_ms,
            each.measurement.memory_mb,
            -each.quality.kept,
        ),
    )


def finalists(
    results: Sequence[Scored],
    cost: Callable[[Scored], float],
    ceiling: float,
    allowed_loss: float,
    most: int = MAX_FINALISTS,
) -> list[Scored]:
    """Safest first, each cheaper than the one before, and all cheaper than the `ceiling`.

    An exact variant is not counted among the `most`, since it is only a last resort.
    """
    chain = pareto_front(results, lambda each: (each.quality.risk, cost(each)))
    chain = [each for each in chain if cost(each) < ceiling]
    while chain:
        gains = [a / b for a, b in itertools.pairwise([ceiling, *map(cost, chain)])]
        lossy = [at for at, each in enumerate(chain) if not each.quality.exact]
        if min(gains) < WORTHWHILE_GAIN:
            del chain[gains.index(min(gains))]
        elif len(lossy) > most:
            # A finalist's gain counts only if it passes and the next one does not.
            passing = [*(chance_to_pass(each, allowed_loss) for each in chain), 0.0]
            worth = {
                at: (passing[at] - passing[at + 1] + SURPRISE) * math.log(gains[at]) for at in lossy
            }
            del chain[min(worth, key=worth.__getitem__)]
        else:
            break
    return chain


def chance_to_pass(result: Scored, allowed_loss: float) -> float:
    """A rough guess, which only shares out the gate's time."""
    return math.exp(-result.quality.risk / max(allowed_loss, 1e-6))


def near_ties(results: Sequence[Scored], cost: Callable[[Scored], float]) -> list[Scored]:
    """Those that could be finalists had their timing been luckier, cheapest first."""
    ordered = sorted(results, key=cost)
    return [e for e, lag in zip(ordered, lags(ordered, cost), strict=True) if lag <= NEAR_TIE]
