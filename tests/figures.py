"""Made-up measurements, for testing what is decided from them."""

from autotune.config import Limits
from autotune.goal import Goal
from autotune.measure.quality import Quality
from autotune.measure.server import Measurement
from autotune.measure.timing import Timing
from autotune.measure.turns import Turns
from autotune.recipe import Recipe
from autotune.trial import Result, Scored


def goal(objective="latency", **limits):
    return Goal(objective, 0.99, Limits(**limits), search_floor=0.98)


def measurement(ms, memory_mb=100.0):
    return Measurement(Timing.of([ms] * 700, 1), memory_mb, cold_start_ms=100)


def quality(kept=1.0, drift=0.0):
    return Quality(kept, kept, drift, exact=drift == 0)


def scored(ms, drift=0.0, kept=1.0, memory_mb=100.0):
    return Scored(Recipe(), measurement(ms, memory_mb), quality(kept, drift))


def result(recipe, ms=1.0, kept=1.0):
    return Result(recipe, measurement(ms), quality(kept, drift=1.1 - kept))


def turns(rounds, memory_mb=100.0):
    """From the calls of each round."""
    timing = Timing.of([ms for calls in rounds for ms in calls], 1)
    return Turns(Measurement(timing, memory_mb, 100), [sum(calls) / len(calls) for calls in rounds])
