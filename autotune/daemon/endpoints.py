"""/healthz and /metrics. The metrics are read from the queue, so a restart loses none."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from autotune.daemon.database import Job, JobState
from autotune.daemon.queue import Queue
from autotune.errors import as_input_error

ASPECTS = ("speed", "accuracy", "memory")


class Metrics(Collector):
    def __init__(self, queue: Queue, watch_problems: Callable[[], int]) -> None:
        self._queue, self._watch_problems = queue, watch_problems

    def collect(self) -> Iterable[Gauge]:
        yield Gauge(
            "autotune_watch_problems", "Watched configs in trouble.", self._watch_problems()
        )
        jobs, counts = (
            Gauge("autotune_jobs", "Jobs by state.", labels=["state"]),
            self._queue.counts(),
        )
        for state in get_args(JobState):
            jobs.add_metric([state], counts.get(state, 0))
        parked = Gauge("autotune_job_parked", "Its latest job is parked.", labels=["model", "kind"])
        for job in self._queue.latest_of_each():
            parked.add_metric([job.name, job.kind], job.state == "parked")
        yield from (jobs, parked, *self._champions())

    def _champions(self) -> list[Gauge]:
        speedup = Gauge("autotune_champion_speedup", "As last measured.", labels=["model"])
        kept = Gauge("autotune_champion_accuracy_kept", "As last checked.", labels=["model"])
        regressed = Gauge(
            "autotune_champion_regressed", "At its last check.", labels=["model", "aspect"]
        )
        withheld = Gauge(
            "autotune_awaiting_sign_off", "Its last search left a candidate.", labels=["model"]
        )
        measured = {}
        for job in reversed(self._queue.latest_of_each(Job.state == "done")):
            outcome = job.outcome or {}
            if job.kind == "search":
                withheld.add_metric([job.name], bool(outcome["withheld"]))
            if not outcome.get("withheld"):
                measured[job.name] = outcome
        for name, outcome in measured.items():
            for gauge, key in ((speedup, "speedup"), (kept, "accuracy_kept")):
                if outcome.get(key) is not None:
                    gauge.add_metric([name], outcome[key])
            for aspect in ASPECTS:
                regressed.add_metric([name, aspect], aspect in outcome.get("regressions", ()))
        return [speedup, kept, regressed, withheld]


@contextlib.contextmanager
def serving(
    host: str, port: int, metrics: Metrics, is_healthy: Callable[[], bool]
) -> Iterator[None]:
    registry = prometheus.CollectorRegistry()
    registry.register(metrics)
    prometheus.ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body, path = 404, b"Not found\n", self.path.partition("?")[0]
            if path == "/healthz":
                status, body = (
                    (200, b"ok\n") if is_healthy() else (503, b"The queue is out of reach\n")
                )
            elif path == "/metrics":
                status, body = 200, prometheus.generate_latest(registry)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with as_input_error(f"Could not listen on {host}:{port}"):
        server = ThreadingHTTPServer((host, port), Handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
