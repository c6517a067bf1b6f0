"""The persistent Optuna study, which is the record of a search."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import TypeAdapter

from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.search.budget import MAX_SECONDS
from autotune.trial import Result

FORMAT = 1
OBJECTIVES = {
    "ms_per_row": StudyDirection.MINIMIZE,
    "memory_mb": StudyDirection.MINIMIZE,
    "accuracy_kept": StudyDirection.MAXIMIZE,
}
_SAMPLED = (
    "runtime", "quantization", "pruning", "precision", "fusion", "batch_size", "threads", "streams",
    "launch",
)  # fmt: skip
_PLANNED = {"downsampling": 1, "escalation": 1, "recovery_s": MAX_SECONDS}
_WORST = [1e9, 1e9, 0.0]
_RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class Entry:
    number: int
    result: Result
    reason: str


class Study:
    def __init__(self, database: Path, name: str, recipes: Sequence[Recipe], goal: Goal) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name = name
        self._goal = goal
        self._distributions: dict[str, BaseDistribution] = {
            field: CategoricalDistribution(sorted({vars(each)[field] for each in recipes}, key=str))
            for field in _SAMPLED
        } | {name: FloatDistribution(0, most) for name, most in _PLANNED.items()}
        self._study = optuna.create_study(
            storage=f"sqlite:///{database}",
            study_name=name,
            directions=list(OBJECTIVES.values()),
            load_if_exists=True,
        )
        self._study.set_user_attr("format", FORMAT)
        with warnings.catch_warnings(action="ignore"):  # experimental
            self._study.set_metric_names(list(OBJECTIVES))
        self.entries = [
            Entry(trial.number, _RESULT.validate_python(attributes["result"]), attributes["reason"])
            for trial in self._study.get_trials(deepcopy=False)
            if "result" in (attributes := trial.user_attrs)
        ]
        self.interrupted = list(map(Recipe.from_json, self._study.user_attrs.get("running", [])))

    def note_running(self, recipes: Sequence[Recipe]) -> None:
        """So that the next search takes them up again, however this one ends."""
        self._study.set_user_attr("running", [asdict(recipe) for recipe in recipes])

    def record(self, result: Result, reason: str) -> Entry:
        """One transaction: a kill leaves the trial whole or absent."""
        trial = self._as_trial(result, failed_state=TrialState.FAIL)
        trial.user_attrs = {"result": asdict(result), "reason": reason}
        trial.datetime_start = datetime.now() - timedelta(seconds=result.duration_s)
        self._study.add_trial(trial)
        self.entries.append(Entry(len(self.entries), result, reason))
        return self.entries[-1]

    def sample(self, candidates: Sequence[Recipe]) -> Recipe:
        """The candidate nearest to what TPE proposes, which may be impossible or tried already."""
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                seed=len(self.entries), n_startup_trials=5, multivariate=True
            )
            scratch = optuna.create_study(directions=list(OBJECTIVES.values()), sampler=sampler)
            # TPE ignores failed trials, so it is shown them as infeasible ones.
            scratch.add_trials(self._as_trial(e.result, TrialState.COMPLETE) for e in self.entries)
            proposed = scratch.ask(self._distributions).params
        return min(
            candidates,
            key=lambda recipe: sum(getattr(recipe, name) != proposed[name] for name in _SAMPLED),
        )

    def _as_trial(self, result: Result, failed_state: TrialState) -> FrozenTrial:
        state, values, constraints = TrialState.COMPLETE, None, {"failed": 1.0}
        if result.measurement and result.quality:
            measurement = result.measurement
            values = [measurement.timing.ms_per_row, measurement.memory_mb, result.quality.kept]
            constraints = {"accuracy": self._goal.shortfall(result.recipe, result.quality)}
            constraints |= self._goal.excesses(measurement)
        elif failed_state == TrialState.COMPLETE:
            values = _WORST
        else:
            state = failed_state
        return create_trial(
            state=state,
            values=values,
            params={name: getattr(result.recipe, name) for name in self._distributions},
            distributions=self._distributions,
            constraints=constraints,
        )
