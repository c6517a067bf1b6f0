"""Waiting for a tracking server that is away."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import requests
from mlflow import MlflowClient

from autotune.errors import Obstacle

RETRY_S = 1.0


def patient(client: MlflowClient, deadline: float) -> MlflowClient:
    """A client whose calls are repeated through an outage, until the monotonic `deadline`."""
    return cast(MlflowClient, _Patient(client, deadline))


class _Patient:
    def __init__(self, client: MlflowClient, deadline: float) -> None:
        self._client, self._deadline = client, deadline

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._repeat, getattr(self._client, method))

    def _repeat(self, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        while True:
            try:
                return call(*arguments, **named)
            except Exception as error:
                if not _is_outage(error):
                    raise
                if time.monotonic() > self._deadline:
                    raise Obstacle(
                        "The MLflow server does not answer. The same command resumes the search, "
                        "and sends it every trial."
                    ) from error
            time.sleep(RETRY_S)


def _is_outage(error: BaseException | None) -> bool:
    """MLflow raises its own exception while it handles the transport's."""
    away = (requests.ConnectionError, requests.Timeout, requests.exceptions.RetryError)
    return error is not None and (isinstance(error, away) or _is_outage(error.__context__))


class Outbox:
    """Writes in order on a thread of its own, so that no worker waits for the server."""

    def __init__(self) -> None:
        self._writes: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        threading.Thread(target=self._work, daemon=True).start()

    def put(self, write: Callable[..., object], *arguments: Any) -> None:
        self._writes.put(partial(write, *arguments))
        self._raise_earlier_error()

    def flush(self, timeout_s: float | None = None) -> None:
        self.put((written := threading.Event()).set)
        written.wait(timeout_s)
        self._raise_earlier_error()

    def close(self) -> None:
        self._writes.put(None)

    def _raise_earlier_error(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    def _work(self) -> None:
        while write := self._writes.get():
            try:
                write()
            except Exception as error:
                self._error = self._error or error
