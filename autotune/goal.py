"""What the user asked for, as questions about a trial."""

from dataclasses import dataclass

from autotune.config import Config, Limits, Objective
from autotune.measure.quality import Quality
from autotune.measure.server import Measurement
from autotune.recipe import Recipe
from autotune.trial import Scored
from autotune.workload.bundle import Facts

# Agreement counts every changed answer as a loss, though labels show many to be harmless.
AGREEMENT_LENIENCE = 10
MAX_REGRET = 2  # of a cut model, in multiples of the allowed loss
UNLUCKY_ROWS = 3  # that a small sample of search rows may cost a good variant


@dataclass(frozen=True)
class Goal:
    objective: Objective
    floor: float
    limits: Limits
    search_floor: float  # below this on the search rows, a variant has no hope at the gate

    def cost(self, measurement: Measurement) -> float:
        return measurement.memory_mb if self.objective == "memory" else measurement.steady_ms

    def excesses(self, measurement: Measurement) -> dict[str, float]:
        """By how much each limit is passed. A lower percentile stands in for an unsupported p99."""
        found = {"p99_ms": measurement.timing.tail_ms, "memory_mb": measurement.memory_mb}
        limits = {name: getattr(self.limits, name) for name in found}
        return {name: found[name] - limit for name, limit in limits.items() if limit is not None}

    @property
    def allowed_loss(self) -> float:
        return 1 - self.floor

    def shortfall(self, recipe: Recipe, quality: Quality) -> float:
        if quality.exact:
            return 0.0
        regret = quality.regret() if recipe.is_cut else 0.0
        return max(self.search_floor - quality.kept, regret - MAX_REGRET * self.allowed_loss)

    def has_hope(self, result: Scored) -> bool:
        excesses = self.excesses(result.measurement).values()
        return max([self.shortfall(result.recipe, result.quality), *excesses]) <= 0


def goal_for(config: Config, facts: Facts) -> Goal:
    floor = config.accuracy_floor
    return Goal(config.objective, floor, config.limits, search_floor(floor, facts))


def search_floor(floor: float, facts: Facts) -> float:
    allowed_loss = 1 - floor
    if facts.labelled and not facts.search_labelled:
        return 1 - AGREEMENT_LENIENCE * allowed_loss
    if facts.labelled or facts.scoring.task == "classes":
        return floor - allowed_loss - UNLUCKY_ROWS / facts.rows["search"]
    return floor - allowed_loss / 10
