"""The persistent Optuna study, which is the record of a search."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from pydantic import TypeAdapter

from autotune.goal import Goal
from autotune.measure.yardstick import slowdown
from autotune.recipe import Recipe
from autotune.trial import Result
from autotune.tuning.sampler import OBJECTIVES, Sampler

FORMAT = 1
_RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class Entry:
    number: int
    result: Result
    reason: str
    finished_at: float  # on the time.time clock


class Study:
    def __init__(self, database: Path, name: str, recipes: Sequence[Recipe], goal: Goal) -> None:
        self.name = name
        self.sampler = Sampler(recipes, goal)
        self._study = optuna.create_study(
            storage=f"sqlite:///{database}",
            study_name=name,
            directions=list(OBJECTIVES.values()),
            load_if_exists=True,
        )
        self._study.set_user_attr("format", FORMAT)
        with warnings.catch_warnings(action="ignore"):  # experimental
            self._study.set_metric_names(list(OBJECTIVES))
        self.entries, self.interrupted = _contents(self._study)

    def note_running(self, recipes: Sequence[Recipe]) -> None:
        """So that the next search takes them up again, however this one ends."""
        self._study.set_user_attr("running", [asdict(recipe) for recipe in recipes])

    def record(self, result: Result, reason: str) -> Entry:
        """One transaction: a kill leaves the trial whole or absent."""
        trial = self.sampler.as_trial(result := self._with_slowdown(result))
        trial.user_attrs = {"result": asdict(result), "reason": reason}
        trial.datetime_start = datetime.now() - timedelta(seconds=result.duration_s)
        self._study.add_trial(trial)
        self.entries.append(Entry(len(self.entries), result, reason, time.time()))
        return self.entries[-1]

    def _with_slowdown(self, result: Result) -> Result:
        if not (found := result.measurement) or not found.yardstick_ms:
            return result
        earlier = (each.result.measurement for each in self.entries)
        first_ms = next((e.yardstick_ms for e in earlier if e and e.yardstick_ms), ())
        factor = slowdown(found.yardstick_ms, first_ms, result.recipe.threads)
        return replace(result, measurement=replace(found, slowdown=factor))


def read(database: Path, name: str) -> tuple[list[Entry], list[Recipe]]:
    """The finished trials and the unfinished ones, of a study that may be running."""
    return _contents(optuna.load_study(study_name=name, storage=f"sqlite:///{database}"))


def _contents(study: optuna.Study) -> tuple[list[Entry], list[Recipe]]:
    entries = [
        Entry(
            trial.number,
            _RESULT.validate_python(trial.user_attrs["result"]),
            trial.user_attrs["reason"],
            trial.datetime_complete.timestamp(),
        )
        for trial in study.get_trials(deepcopy=False)
        if "result" in trial.user_attrs and trial.datetime_complete
    ]
    finished = {entry.result.recipe for entry in entries}
    running = map(Recipe.from_json, study.user_attrs.get("running", []))
    return entries, [recipe for recipe in running if recipe not in finished]
