"""One JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from typing import IO, Any

from autotune.daemon.database import Job
from autotune.errors import InputError, summarise

_log = logging.getLogger("autotune.daemon")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        said = {"time": at, "level": record.levelname.lower(), "event": record.getMessage()}
        return json.dumps(said | vars(record)["fields"])


def write_to(stream: IO[str]) -> None:
    (handler := logging.StreamHandler(stream)).setFormatter(_Json())
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)


def info(event: str, job: Job | None = None, level: int = logging.INFO, **fields: Any) -> None:
    about = {"job": job.id, "kind": job.kind, "model": job.name} if job else {}
    _log.log(level, event, extra={"fields": about | fields})


def error(event: str, cause: str | Exception, job: Job | None = None, **fields: Any) -> None:
    said = str(cause) if isinstance(cause, str | InputError) else summarise(cause)
    info(event, job, logging.ERROR, cause=said, **fields)
