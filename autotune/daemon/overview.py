"""The queue, for `autotune status`."""

import time
from typing import Any

from autotune.daemon import database
from autotune.daemon.database import Job
from autotune.daemon.queue import Queue
from autotune.state import State
from autotune.tuning.budget import format_duration

HEADINGS = ("Job", "Model", "Kind", "State", "Why", "Result")
MOST_ENDED = 10
_SHOWN = ("id", "name", "kind", "state", "reason", "failures", "due_at", "cause", "outcome")


def recent_jobs(state: State, name: str | None) -> list[dict[str, Any]]:
    """All that wait, run or are parked, and the latest of the others."""
    if not database.exists(state):
        return []
    queue, named = Queue(database.connect(state)), [Job.name == name] if name else []
    ended = Job.state.in_(("done", "cancelled"))
    jobs = [*queue.jobs(~ended, *named), *queue.jobs(ended, *named, most=MOST_ENDED)]
    return [{key: getattr(job, key) for key in _SHOWN} for job in sorted(jobs, key=lambda e: e.id)]


def cells(job: dict[str, Any]) -> list[str]:
    state = job["state"]
    if state == "queued" and job["failures"]:
        state = f"retries in {format_duration(job['due_at'] - time.time())}"
    return [str(job["id"]), job["name"], job["kind"], state, job["reason"], _result(job)]


def _result(job: dict[str, Any]) -> str:
    if not (outcome := job["outcome"]):
        return job["cause"] or ""
    if regressions := outcome.get("regressions"):
        return f"Regressed: {'; '.join(regressions.values())}"
    if job["kind"] == "check":
        return f"Version {outcome['version']} holds"
    since = f", since {outcome['withheld']}" if outcome["withheld"] else ""
    return f"{outcome['model_uri']} at {outcome['speedup']:.2f}x{since}"
