"""Whom the gate will see, and how long it will take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.goal import Goal
from autotune.measure.timing import CALLS_FOR_P95, CALLS_FOR_P99, Stint
from autotune.measure.turns import expected_seconds
from autotune.trial import Scored
from autotune.tuning import pareto
from autotune.tuning.budget import Budget
from autotune.tuning.gate.bounds import JACKKNIFE_BLOCKS
from autotune.workload.bundle import Facts

MAX_GATE_SHARE = 0.5  # of the budget; past it, fewer finalists are walked
WALK_SHARE, FEWEST_FINALISTS = 0.15, 3  # more finalists than that must fit in this share
P99_SHARE = 0.05  # of the budget, for each model whose p99 must be shown
RUN_OFF_PLACES, FINAL_PLACES = range(4, 11), 3
RUN_OFF_SHARE, RUN_OFF_TURN_S = 0.04, 3.0
PROCESS_START_S, JUDGING_S, MLFLOW_S, CLUSTER_STOP_S = 0.5, 1.0, 3.5, 1.5
COPIED_MB_PER_S = 200
TEMPERING_COST = 1.15  # at most, in all but the smallest models
MARGIN = 1.15
CASCADE_MARGIN = 1.25  # it passes on more of the holdout's rows, if those are harder
# A gate that ends late leaves only the original, and a shared host can slow down at any time.
SLACK_SHARE, MOST_SLACK_S = 0.02, 60


@dataclass(frozen=True)
class Schedule:
    goal: Goal
    facts: Facts
    budget: Budget

    @property
    def final_stint(self) -> Stint:
        seconds = self.budget.turn_s
        if self.goal.limits.p99_ms:
            return Stint(seconds, CALLS_FOR_P99, max(2 * seconds, P99_SHARE * self.budget.seconds))
        return Stint(seconds, CALLS_FOR_P95, 2 * seconds)

    def final_timing_s(self, winner: Scored, pace: float) -> float:
        """What is left for it, on a host that takes `pace` times as long. A p99 needs all its calls."""
        spare_s = self.budget.left_s - pace * self.publish_s(winner)
        return math.inf if self.goal.limits.p99_ms else spare_s

    @property
    def run_off_stint(self) -> Stint:
        return Stint(min(self.budget.turn_s * 0.75, RUN_OFF_TURN_S))

    def cost(self, result: Scored) -> float:
        return self.goal.cost(result.measurement)

    def hopefuls(self, results: Sequence[Scored], original: Scored) -> list[Scored]:
        found = [each for each in results if each != original and self.goal.has_hope(each)]
        # Or noise could put a cut that is too unsure ahead of its tempered twin.
        twins = {
            replace(e.recipe, tempered=False): self.cost(e) for e in found if e.recipe.tempered
        }
        return [e for e in found if twins.get(e.recipe, math.inf) > TEMPERING_COST * self.cost(e)]

    def run_off(self, hopefuls: Sequence[Scored]) -> list[Scored]:
        """The fastest few, where their order could be luck."""
        tied = pareto.near_ties(hopefuls, self.cost)[: RUN_OFF_PLACES[-1]]
        while len(tied) > RUN_OFF_PLACES[0] and (
            self.run_off_s(tied) > RUN_OFF_SHARE * self.budget.seconds
        ):
            tied.pop()
        tied = [
            each
            for each in tied
            if any(
                other is not each
                and 1 / pareto.NEAR_TIE < self.cost(each) / self.cost(other) < pareto.NEAR_TIE
                for other in tied
            )
        ]
        return [] if self.goal.objective == "memory" else tied

    def finalists(
        self, hopefuls: Sequence[Scored], original: Scored, seconds: float
    ) -> list[Scored]:
        """As many as can be walked and raced in `seconds`, and always one if there is one."""
        for most in range(pareto.MAX_FINALISTS, 0, -1):
            ceiling, allowed_loss = self.cost(original), self.goal.allowed_loss
            chosen = pareto.finalists(hopefuls, self.cost, ceiling, allowed_loss, most)
            short = (
                most <= FEWEST_FINALISTS or self.walk_s(chosen) <= WALK_SHARE * self.budget.seconds
            )
            if short and self.walk_s(chosen) + self.finish_s(chosen, original) <= seconds:
                break
        return chosen

    def reserve_s(self, results: Sequence[Scored], original: Scored) -> float:
        """What the trials must leave of the budget."""
        hopefuls = self.hopefuls(results, original)
        most_s = MAX_GATE_SHARE * self.budget.seconds
        chosen = self.finalists(hopefuls, original, most_s)
        needed_s = CLUSTER_STOP_S + self.walk_s(chosen) + self.finish_s(chosen, original)
        return max(needed_s, min(most_s, needed_s + self.run_off_s(self.run_off(hopefuls))))

    def run_off_s(self, entrants: Sequence[Scored]) -> float:
        return self._turns_s(entrants, self.run_off_stint)

    def walk_s(self, finalists: Sequence[Scored]) -> float:
        """An exact variant gets the time that is left, as a few rows can show it."""
        return sum(self.judging_s(each) for each in finalists if not each.quality.exact)

    def judging_s(self, finalist: Scored) -> float:
        bound_s = JUDGING_S + 2 * JACKKNIFE_BLOCKS * self.facts.scoring_s
        outputs_s = self.facts.rows["holdout"] / finalist.measurement.timing.rows_per_s
        outputs_s *= CASCADE_MARGIN if finalist.recipe.fallback else 1
        return _load_s(finalist) + bound_s + MARGIN * outputs_s

    def finish_s(self, finalists: Sequence[Scored], original: Scored, share: float = 1) -> float:
        """That `share` of the final timing, then the package, its check and the registry."""
        raced = [original, *finalists[-FINAL_PLACES:]] if finalists else []
        turns_s = self._turns_s(raced, self.final_stint, 1 if self.goal.limits.p99_ms else share)
        return turns_s + self.publish_s([original, *finalists][-1])

    def promise(self, finalist: Scored, to_beat: Scored) -> float:
        gain = math.log(self.cost(to_beat) / self.cost(finalist))
        return gain * pareto.chance_to_pass(finalist, self.goal.allowed_loss)

    def publish_s(self, winner: Scored) -> float:
        probes_s = 6 * self.facts.rows["probes"] / winner.measurement.timing.rows_per_s
        copying_s = 2 * self.facts.weights_mb / COPIED_MB_PER_S
        slack_s = min(SLACK_SHARE * self.budget.seconds, MOST_SLACK_S)
        return MLFLOW_S + 2 * _load_s(winner) + probes_s + copying_s + slack_s

    def _turns_s(self, entrants: Sequence[Scored], stint: Stint, share: float = 1) -> float:
        return sum(
            _load_s(each)
            + share * MARGIN * expected_seconds(stint, each.measurement.timing.mean_ms / 1000)
            for each in entrants
        )


def _load_s(result: Scored) -> float:
    return PROCESS_START_S + result.measurement.cold_start_ms / 1000
