"""Turns what has changed, in the registry or on this machine, into jobs."""

import math
import time
from pathlib import Path

from autotune import cluster
from autotune.config import Config
from autotune.daemon import logs
from autotune.daemon.database import Job
from autotune.daemon.queue import Queue
from autotune.daemon.settings import Settings, watched
from autotune.host.hardware import detect_hardware, installed_gpus, library_versions
from autotune.host.sandbox import Confines, Sandbox
from autotune.state import State
from autotune.storage import digest
from autotune.tracking import sources, store
from autotune.tracking.registry import Registry

HARDWARE_EVERY_S = 900  # asking a cluster takes seconds
CHECK_BUDGET_S = 600


class Watcher:
    def __init__(self, settings: Settings, state: State, queue: Queue) -> None:
        self.problems: dict[Path, str] = {}  # of the configs that could not be looked at
        self._settings, self._state, self._queue = settings, state, queue
        self._hardware: object = None
        self._hardware_at = -math.inf

    def look(self) -> None:
        """Trouble with one model stops no other, and is logged when it begins."""
        libraries = library_versions()
        for path in self._settings.watch:
            try:
                self._look_at(watched(path), libraries)
                self.problems.pop(path, None)
            except Exception as error:
                if path not in self.problems:
                    logs.error("watch_failed", error, config=str(path))
                self.problems[path] = str(error)

    def _look_at(self, config: Config, libraries: dict[str, str]) -> None:
        queue, client = self._queue, store.connect_existing(self._state)
        origin, ours = sources.pin(client, config.model), Job.name == config.name
        for stale in queue.unfinished(ours, Job.origin != origin):
            queue.cancel(stale, f"{config.model} moved to {origin}.")
        # A source that comes back after another is a new occasion.
        other, last = (
            queue.latest(ours, Job.origin != origin),
            queue.latest(ours, Job.origin == origin),
        )
        era = other.id if other else 0
        occasion = digest(origin, era, self._hardware_now(), libraries, config.as_written())
        if not queue.latest(ours, Job.occasion == occasion):
            changed = "the hardware, a library or the config changed"
            reason = changed if last and last.id > era else f"{config.model} is {origin}"
            for outdated in queue.unfinished(ours, Job.origin == origin, Job.state == "queued"):
                queue.cancel(outdated, f"Replaced, since {changed}.")
            budget_s = self._settings.budget
            self._submit(
                Job(config.name, "search", config.as_written(), budget_s, reason, origin, occasion)
            )
        elif not queue.unfinished(ours):
            self._check_if_due(config, Registry(client, config.name))

    def _check_if_due(self, config: Config, registry: Registry) -> None:
        last = self._queue.latest(Job.name == config.name)
        is_due = last and time.time() > last.changed_at + self._settings.check_every
        if last and is_due and registry.aliased("champion"):
            job = Job(config.name, "check", config.as_written(), CHECK_BUDGET_S, "it is due")
            job.occasion = f"after job {last.id}"
            self._submit(job)

    def _submit(self, job: Job) -> None:
        if self._queue.submit(job):
            logs.info("job_submitted", job, reason=job.reason)

    def _hardware_now(self) -> object:
        if time.monotonic() > self._hardware_at + HARDWARE_EVERY_S:
            if cluster.is_shared():
                with Sandbox(Confines(timeout_s=120, log=self._state.log)) as sandbox:
                    self._hardware = sandbox.call(_cluster_kinds)
            else:  # not by the idle GPUs, since a job may be using one
                self._hardware = detect_hardware(may_use_gpu=False).describe(), installed_gpus()
            self._hardware_at = time.monotonic()
        return self._hardware


def _cluster_kinds() -> object:
    from autotune.cluster.survey import installed_kinds

    return installed_kinds()
