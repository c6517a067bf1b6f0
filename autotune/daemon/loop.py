"""The daemon: one thread watches, and the main one works through the queue."""

import contextlib
import signal
import threading
import time
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from autotune.backends import cache
from autotune.daemon import database, endpoints, logs
from autotune.daemon.database import Job
from autotune.daemon.queue import LEASE_S, Queue
from autotune.daemon.settings import Settings
from autotune.daemon.watcher import Watcher
from autotune.daemon.worker import Worker
from autotune.errors import summarise
from autotune.host.owner import own_name
from autotune.state import State

TICK_S, WORKING_TICK_S = 1.0, 0.2
KEEP_EVERY_S, CLEAN_EVERY_S = 2, 3600
HEALTHY_S = 60  # since the queue last answered
KEEP_LOGS_S = 30 * 86_400


class Daemon:
    def __init__(self, settings: Settings, state: State) -> None:
        self._settings, self._state = settings, state
        self._queue = Queue(database.connect(state))
        self._watcher = Watcher(settings, state, self._queue)
        self._stopping = False  # a signal handler could deadlock on an Event's lock
        self._heard_at = time.monotonic()  # from the queue
        self._clean_at = 0.0

    def run(self) -> None:
        """Until SIGTERM or Ctrl-C. A job that is running goes back to the queue."""
        settings = self._settings
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: setattr(self, "_stopping", True))
        metrics = endpoints.Metrics(self._queue, lambda: len(self._watcher.problems))
        with endpoints.serving(
            settings.host, settings.port, metrics, lambda: self._silence_s < HEALTHY_S
        ):
            logs.info(
                "started", host=settings.host, port=settings.port, watching=len(settings.watch)
            )
            threading.Thread(target=self._watch, daemon=True).start()
            while not self._stopping:
                try:
                    self._step()
                except Exception as error:  # the database or the disk, which may come back
                    logs.error("queue_failed", error)
                    self._rest(min(settings.poll, HEALTHY_S))
        logs.info("stopped")

    @property
    def _silence_s(self) -> float:
        return time.monotonic() - self._heard_at

    def _rest(self, seconds: float) -> bool:
        """Returns whether it is time to stop."""
        until = time.monotonic() + seconds
        while not self._stopping and (left_s := until - time.monotonic()) > 0:
            time.sleep(min(left_s, TICK_S))
        return self._stopping

    def _watch(self) -> None:
        while self._settings.watch:
            self._watcher.look()
            if self._rest(self._settings.poll):
                return

    def _step(self) -> None:
        if time.monotonic() > self._clean_at:
            self._clean_at = time.monotonic() + CLEAN_EVERY_S
            self._clean()
        job = self._queue.claim(own_name())
        self._heard_at = time.monotonic()
        if job is None:
            self._rest(TICK_S)
            return
        logs.info("job_started", job)
        try:
            ending = self._work(job)
        except OSError as error:
            ending = summarise(error)
        while not self._settle(job, ending) and not self._rest(TICK_S):
            pass
        self._clean_at = 0.0

    def _work(self, job: Job) -> dict[str, Any] | str | None:
        """Its outcome, the cause of its failure, or None if it was stopped."""
        worker = Worker(job, self._state)
        while not (ended := worker.has_ended()) and self._holds(job):
            if self._rest(WORKING_TICK_S):
                break
        ending = worker.close()
        return None if isinstance(ending, str) and (not ended or self._stopping) else ending

    def _holds(self, job: Job) -> bool:
        """Cut off from the queue, it lets go well before another daemon may take the job."""
        if self._silence_s > KEEP_EVERY_S:
            with contextlib.suppress(SQLAlchemyError):
                if not self._queue.keep(job):
                    return False
                self._heard_at = time.monotonic()
        return self._silence_s < LEASE_S / 2

    def _settle(self, job: Job, ending: dict[str, Any] | str | None) -> bool:
        """False while the queue is out of reach."""
        try:
            if ending is None:
                self._queue.release(job)
                logs.info("job_stopped", job, state=job.state)
            elif isinstance(ending, str):
                self._fail(job, ending)
            else:
                self._queue.release(job, state="done", outcome=ending, cause=None)
                logs.info("job_done", job, outcome=ending)
                for aspect, finding in ending.get("regressions", {}).items():
                    logs.error("regression", finding, job, aspect=aspect)
        except SQLAlchemyError:
            return False
        return True

    def _fail(self, job: Job, cause: str) -> None:
        failures = job.failures + 1
        state = "parked" if failures >= self._settings.attempts else "queued"
        due_at = time.time() + min(self._settings.retry_after * 2**job.failures, 86_400)
        self._queue.release(job, state=state, failures=failures, cause=cause, due_at=due_at)
        logs.error(
            "job_parked" if state == "parked" else "job_failed", cause, job, failures=failures
        )

    def _clean(self) -> None:
        cache.clean(self._state.cache, 1000 * self._settings.cache_gb, self._settings.keep_cache)
        for log in self._state.logs.iterdir():
            if log != self._state.log and time.time() > log.stat().st_mtime + KEEP_LOGS_S:
                log.unlink()
