"""A Ray Serve deployment that batches requests, and swaps its model between two batches."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from autotune.errors import summarise

VERSION_HEADER = "X-Model-Version"
MAX_REQUEST_BYTES = 100_000_000
MOST_WAITING = 1024
_USAGE = 'POST {"inputs": ...} to /invocations, with a list of rows or a dict of such lists.'
_log = logging.getLogger("ray.serve")


class Model:
    def __init__(self, newer_than: Callable[[Any], Any], poll_s: float) -> None:
        """`newer_than(served)` loads the model that replaces it, if there is one."""
        self._served = newer_than(None)
        self._in_use = threading.Lock()
        threading.Thread(target=self._follow, args=(newer_than, poll_s), daemon=True).start()

    async def __call__(self, request: Request) -> Response:
        if request.url.path in ("/ping", "/health"):
            return Response(headers={VERSION_HEADER: str(self._served.number)})
        if (request.method, request.url.path) != ("POST", "/invocations"):
            return JSONResponse({"message": _USAGE}, 404)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                return JSONResponse({"message": f"The limit is {MAX_REQUEST_BYTES:,} bytes."}, 413)
        try:
            rows = json.loads(body)["inputs"]
            if not all(
                isinstance(e, list)
                for e in (rows.values() if isinstance(rows, Mapping) else [rows])
            ):
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            return JSONResponse({"message": _USAGE}, 400)
        self._answer.set_max_batch_size(self._served.batch_size)  # type: ignore[attr-defined]
        number, outputs = await self._answer(rows)
        if isinstance(outputs, Exception):
            status = 400 if isinstance(outputs, ValueError | TypeError) else 500
            return JSONResponse({"message": summarise(outputs)}, status)
        answer = json.dumps(
            {"predictions": outputs}, default=lambda each: np.asarray(each).tolist()
        )
        return Response(
            answer, media_type="application/json", headers={VERSION_HEADER: str(number)}
        )

    # Nobody waits for a batch to fill: it takes what arrived while the last one ran.
    @serve.batch(batch_wait_timeout_s=0)
    async def _answer(self, requests: list[Any]) -> list[tuple[int, Any]]:
        def run() -> list[tuple[int, Any]]:
            with self._in_use:
                return [(self._served.number, each) for each in self._served.answer(requests)]

        return await asyncio.to_thread(run)

    def _follow(self, newer_than: Callable[[Any], Any], poll_s: float) -> None:
        while True:
            time.sleep(poll_s)
            try:
                if newer := newer_than(self._served):
                    with self._in_use:
                        older, self._served = self._served, newer
                    older.close()
            except Exception as error:
                _log.warning("Version %s stays: %s", self._served.number, summarise(error))


def deploy(
    name: str,
    newer_than: Callable[[Any], Any],
    poll_s: float,
    replicas: int,
    cores: int,
    gpus: int,
    address: tuple[str, int],
) -> None:
    quiet = {"enable_access_log": False}
    serve.start(http_options={"host": address[0], "port": address[1]}, logging_config=quiet)
    deployment = serve.deployment(
        Model,
        num_replicas=replicas,
        max_ongoing_requests=MOST_WAITING,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
        logging_config=quiet,
    )
    serve.run(deployment.bind(newer_than, poll_s), name=name)


def withdraw(name: str) -> None:
    serve.delete(name)
