"""Recipes and results in Optuna's terms, and its TPE sampler over them."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Result
from autotune.tuning.budget import MAX_SECONDS

OBJECTIVES = {
    "ms_per_row": StudyDirection.MINIMIZE,
    "memory_mb": StudyDirection.MINIMIZE,
    "accuracy_kept": StudyDirection.MAXIMIZE,
}
SAMPLED = (
    "runtime", "quantization", "pruning", "precision", "fusion", "batch_size", "threads", "streams",
    "launch", "sparsity",
)  # fmt: skip
_PLANNED = {"downsampling": 1, "escalation": 1, "recovery_s": MAX_SECONDS}
_WORST = [1e9, 1e9, 0.0]


class Sampler:
    def __init__(self, recipes: Sequence[Recipe], goal: Goal, seed: int = 0) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._recipes = recipes
        self._goal = goal
        self._random = np.random.default_rng(seed)
        self.choices = {n: sorted({vars(each)[n] for each in recipes}, key=str) for n in SAMPLED}
        self._positions = np.array(
            [[self.choices[name].index(vars(each)[name]) for name in SAMPLED] for each in recipes]
        )
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in self.choices.items()
        } | {name: FloatDistribution(0, most) for name, most in _PLANNED.items()}

    def ranked(self, results: Sequence[Result]) -> Iterator[Recipe]:
        """The space, nearest first to what TPE proposes, which may be impossible or tried."""
        with warnings.catch_warnings(action="ignore"):
            seed = int(self._random.integers(2**31))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5, multivariate=True)
            scratch = optuna.create_study(directions=list(OBJECTIVES.values()), sampler=sampler)
            # TPE ignores failed and pruned trials, so it is shown them as infeasible ones.
            scratch.add_trials(self.as_trial(each, all_complete=True) for each in results)
            proposed = scratch.ask(self._distributions).params
        return self.nearest(proposed)

    def nearest(self, settings: dict[str, object]) -> Iterator[Recipe]:
        position = [self.choices[name].index(settings[name]) for name in SAMPLED]
        distances = (self._positions != position).sum(axis=1)
        return (self._recipes[at] for at in np.argsort(distances, kind="stable"))

    def as_trial(self, result: Result, all_complete: bool = False) -> FrozenTrial:
        state, values, constraints = TrialState.COMPLETE, None, {"failed": 1.0}
        if result.measurement and result.quality:
            measurement = result.measurement
            values = [measurement.timing.ms_per_row, measurement.memory_mb, result.quality.kept]
            constraints = {"accuracy": self._goal.shortfall(result.recipe, result.quality)}
            constraints |= self._goal.excesses(measurement)
        elif all_complete:
            values = _WORST
        else:
            state = TrialState.PRUNED if result.stopped else TrialState.FAIL
        return create_trial(
            state=state,
            values=values,
            params={name: getattr(result.recipe, name) for name in self._distributions},
            distributions=self._distributions,
            constraints=constraints,
        )
