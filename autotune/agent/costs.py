"""How long a trial will take."""

from autotune.backends.base import Step
from autotune.backends.builder import Builder
from autotune.backends.cuts import checked_rows
from autotune.recipe import Recipe
from autotune.trial import Result

# Until a step has been seen: seconds, and seconds for each MB of weights. Low guesses, since a
# trial that is wrongly thought too long is never tried.
_GUESSES = {
    "export": (2.0, 0.03),
    "convert": (2.0, 0.03),
    "quantize_static": (1.0, 0.06),
    "survey": (1.0, 0.05),
    "compile_package": (8.0, 0.06),
}
_USUAL_GUESS = (0.5, 0.01)
LEAST_SERVING_S = 2.0
CHECKS = 5  # before and after a round of recovery, in passes of the original
TRIALS_A_ROUND = 4  # its own, the scores that its cascades are fitted on, and two of those


class Costs:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._steps_s: dict[str, float] = {}
        self._serving_s = LEAST_SERVING_S  # of the latest cut

    def add(self, result: Result) -> None:
        for name, seconds in result.steps_s.items():
            self._steps_s[name] = min(seconds, self._steps_s.get(name, seconds))
        if result.recipe.is_cut and result.scored_rows:
            self._serving_s = LEAST_SERVING_S + result.timing_s + result.scoring_s

    def seconds(self, recipe: Recipe) -> float:
        return LEAST_SERVING_S + sum(map(self._step_s, self._builder.steps_left(recipe)))

    def around_training_s(self, recipe: Recipe) -> float:
        """All else that a round of recovery needs to count: its builds, and a cascade or two."""
        training_s = self._builder.recovery_left_s(recipe)
        return self.seconds(recipe) - training_s + TRIALS_A_ROUND * self._serving_s

    def _step_s(self, step: Step) -> float:
        facts = self._builder.bundle.facts
        if step.recovery_s:
            return step.recovery_s + CHECKS * checked_rows(facts) * facts.row_s
        fixed_s, s_per_mb = _GUESSES.get(step.function.__name__, _USUAL_GUESS)
        return self._steps_s.get(step.name, fixed_s + s_per_mb * facts.weights_mb)
