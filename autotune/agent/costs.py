"""How long a trial will take."""

from autotune.backends.base import Step
from autotune.backends.builder import Builder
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


class Costs:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._steps_s: dict[str, float] = {}

    def add(self, result: Result) -> None:
        for name, seconds in result.steps_s.items():
            self._steps_s[name] = min(seconds, self._steps_s.get(name, seconds))

    def seconds(self, recipe: Recipe) -> float:
        return LEAST_SERVING_S + sum(map(self._step_s, self._builder.steps_left(recipe)))

    def _step_s(self, step: Step) -> float:
        fixed_s, s_per_mb = _GUESSES.get(step.function.__name__, _USUAL_GUESS)
        guess_s = fixed_s + s_per_mb * self._builder.bundle.facts.weights_mb
        return step.recovery_s or self._steps_s.get(step.name, guess_s)
