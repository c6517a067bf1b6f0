"""One parent run a search, and one child run a trial."""

import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from autotune.errors import InputError
from autotune.measure.server import Measurement
from autotune.state import State
from autotune.tracking.store import shared_uri
from autotune.trial import STOPPED, Result

STUDY_TAG, TRIAL_TAG = "autotune.study", "autotune.trial"


def figures(measurement: Measurement) -> dict[str, float]:
    timing = measurement.timing
    rate = measurement.escalation_rate
    return {
        **({} if rate is None else {"escalation_rate": rate}),
        "latency_ms": timing.mean_ms,
        **{f"latency_{name}_ms": value for name, value in timing.percentiles_ms.items()},
        "throughput_rows_per_s": timing.rows_per_s,
        "rows_per_call": timing.rows_per_call,
        "timed_calls": timing.calls,
        "memory_mb": measurement.memory_mb,
        "cold_start_ms": measurement.cold_start_ms,
    }


class SearchRun:
    def __init__(
        self,
        client: MlflowClient,
        state: State,
        name: str,
        study: str,
        settings: dict[str, Any],
        environment: dict[str, str],
        kind: str = "search",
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
        started = time.strftime(f"{kind} %Y-%m-%d %H:%M")
        self.id: str = client.create_run(self._experiment, None, self._tags, started).info.run_id
        self._log(self.id, settings, {})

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
        metrics = {"duration_s": result.duration_s}
        if result.measurement:
            metrics |= figures(result.measurement)
            metrics |= {"artifact_mb": result.artifact_mb, "build_cpu_s": result.build_s}
            metrics |= {"compressed_mb": result.compressed_mb} if result.compressed_mb else {}
            tags["disturbed"] = str(result.measurement.disturbed).lower()
        if quality := result.quality:
            metrics |= {
                "accuracy": quality.score,
                "accuracy_kept": quality.kept,
                "drift": quality.drift,
            }
            metrics |= {"scored_rows": result.scored_rows} if result.scored_rows else {}
        if result.failure:
            tags |= {"failure": result.failure.kind, "cause": result.failure.cause}
        started_ms = int((time.time() - result.duration_s) * 1000)
        run = self._client.create_run(
            self._experiment, started_ms, tags, f"{number}: {result.recipe}"
        )
        self._log(run.info.run_id, result.recipe.settings(), metrics)
        self._client.set_terminated(run.info.run_id, "FAILED" if result.failure else "FINISHED")
        self._logged.add(number)

    def log_outcome(self, summary: dict[str, Any], metrics: dict[str, float]) -> None:
        self._log(self.id, {}, metrics)
        self._client.log_dict(self.id, summary, "summary.json")

    def log_profile(self, profile: dict[str, Any], trace: Path) -> None:
        self._client.log_dict(self.id, profile, "profile/profile.json")
        if trace.exists():
            self._client.log_artifact(self.id, str(trace), "profile")

    def log_exchange(self, number: int, exchange: dict[str, Any]) -> None:
        self._client.log_dict(self.id, exchange, f"llm/exchange-{number}.json")

    def end(self, status: str) -> None:
        self._client.set_terminated(self.id, status)

    def _log(self, run_id: str, settings: dict[str, Any], metrics: dict[str, float]) -> None:
        now_ms = int(time.time() * 1000)
        self._client.log_batch(
            run_id,
            metrics=[Metric(name, float(value), now_ms, 0) for name, value in metrics.items()],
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
        return client.create_experiment(name, artifact_location=location)
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {name} was deleted. Restore it, or set another `name`."
        )
    return str(experiment.experiment_id)
