"""One parent run a search, and one child run a trial."""

import contextlib
import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.utils.mlflow_tags import MLFLOW_EXPERIMENT_KIND, MLFLOW_PARENT_RUN_ID

from autotune.errors import InputError
from autotune.measure.server import Measurement
from autotune.state import State
from autotune.tracking.outage import Outbox
from autotune.tracking.store import shared_uri
from autotune.trial import STOPPED, Result

STUDY_TAG, TRIAL_TAG = "autotune.study", "autotune.trial"
_OPENS_ON_RUNS = "custom_model_development"  # in the UI, and not on traces
LAST_WORDS_S = 3  # for which a search that failed or was stopped waits for the server


class SearchRun:
    """What it is told reaches MLflow in the background, and by `end` at the latest."""

    def __init__(
        self,
        client: MlflowClient,
        state: State,
        name: str,
        study: str,
        settings: dict[str, Any],
        environment: dict[str, str],
        title: str = "search",
    ) -> None:
        self._client = client
        self._experiment = _experiment(client, state, name)
        self._tags = {STUDY_TAG: study, **environment}
        self._logged = set()
        for run in self._earlier_runs(study) if study else ():
            unfinished = run.info.status == "RUNNING"  # its search was killed
            if TRIAL_TAG not in run.data.tags:
                if unfinished:
                    client.set_terminated(run.info.run_id, "KILLED")
            elif unfinished:
                client.delete_run(run.info.run_id)
            else:
                self._logged.add(int(run.data.tags[TRIAL_TAG]))
        started = f"{title} {time.strftime('%Y-%m-%d %H:%M')}"
        self.id: str = client.create_run(self._experiment, None, self._tags, started).info.run_id
        self._outbox = Outbox()
        self._outbox.put(self._log, self.id, settings, {})

    def log_trial(
        self, number: int, result: Result, reason: str, diagnosis: str | None = None
    ) -> None:
        """Does nothing for a trial that MLflow has, so that it can be refilled from the study."""
        if number in self._logged:
            return
        tags = self._tags | {
            MLFLOW_PARENT_RUN_ID: self.id,
            TRIAL_TAG: str(number),
            "reason": reason,
        }
        tags |= {"diagnosis": diagnosis} if diagnosis else {}
        tags |= {"stopped": STOPPED} if result.stopped else {}
        if result.measurement:
            tags["disturbed"] = str(result.measurement.disturbed).lower()
        if result.failure:
            tags |= {"failure": result.failure.kind, "cause": result.failure.cause}
        started_ms = int((time.time() - result.duration_s) * 1000)

        def write() -> None:
            name = f"{number}: {result.recipe}"
            run_id = self._client.create_run(self._experiment, started_ms, tags, name).info.run_id
            self._log(run_id, result.recipe.settings(), result.figures())
            self._client.set_terminated(run_id, "FAILED" if result.failure else "FINISHED")

        self._outbox.put(write)
        self._logged.add(number)

    def log_leader(self, number: int, measurement: Measurement) -> None:
        """With the trial's number as the step, so that the search's own run charts its progress."""
        best = {
            "best_ms_per_row": measurement.steady_ms,
            "best_memory_mb": measurement.memory_mb,
        }
        self._outbox.put(self._log, self.id, {}, best, number)

    def log_outcome(self, summary: dict[str, Any], metrics: dict[str, float]) -> None:
        self._outbox.put(self._log, self.id, {}, metrics)
        self._outbox.put(self._client.log_dict, self.id, summary, "summary.json")

    def log_profile(self, profile: dict[str, Any], trace: Path) -> None:
        self._outbox.put(self._client.log_dict, self.id, profile, "profile/profile.json")
        if trace.exists():
            self._outbox.put(self._client.log_artifact, self.id, str(trace), "profile")

    def log_exchange(self, number: int, exchange: dict[str, Any]) -> None:
        self._outbox.put(self._client.log_dict, self.id, exchange, f"llm/exchange-{number}.json")

    def flush(self) -> None:
        self._outbox.flush()

    def end(self, status: str = "FINISHED") -> None:
        finished = status == "FINISHED"
        with (
            contextlib.closing(self._outbox),
            contextlib.nullcontext() if finished else contextlib.suppress(Exception),
        ):
            self._outbox.put(self._remove_echoes)
            self._outbox.put(self._client.set_terminated, self.id, status)
            self._outbox.flush(None if finished else LAST_WORDS_S)

    def _remove_echoes(self) -> None:
        """A server that goes down may have made a run whose answer never came."""
        ours = f"tags.`{MLFLOW_PARENT_RUN_ID}` = '{self.id}' AND attributes.status = 'RUNNING'"
        for run in self._client.search_runs([self._experiment], ours):
            self._client.delete_run(run.info.run_id)

    def _log(
        self, run_id: str, settings: dict[str, Any], metrics: dict[str, float], step: int = 0
    ) -> None:
        now_ms = int(time.time() * 1000)
        self._client.log_batch(
            run_id,
            metrics=[Metric(name, float(value), now_ms, step) for name, value in metrics.items()],
            params=[Param(name, str(value)) for name, value in settings.items()],
        )

    def _earlier_runs(self, study: str) -> list[Run]:
        runs: list[Run] = []
        token = None
        while True:
            page = self._client.search_runs(
                [self._experiment], f"tags.`{STUDY_TAG}` = '{study}'", page_token=token
            )
            runs += page
            if not (token := page.token):
                return runs


def _experiment(client: MlflowClient, state: State, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) is None:
        location = None if shared_uri() else state.mlflow_artifacts.as_uri()
        return client.create_experiment(name, location, {MLFLOW_EXPERIMENT_KIND: _OPENS_ON_RUNS})
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {name} was deleted. Restore it, or set another `name`."
        )
    return str(experiment.experiment_id)
