"""Starts a private Ray cluster on loopback, or joins the one in RAY_ADDRESS."""

import contextlib
import logging
import os
import signal
import site
import threading
from collections.abc import Iterator
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, utils

from autotune.cluster import is_shared
from autotune.errors import as_input_error
from autotune.host.tether import scratch_folder

_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback on Linux too
    "RAY_memory_monitor_refresh_ms": "0",  # sandboxes watch memory, and can name the cause
    "RAY_worker_niceness": "0",  # a niced timing would lose to any other process
}
OBJECT_STORE_BYTES = 80 * 2**20  # the least that Ray takes; only small results pass through


@contextlib.contextmanager
def connect(
    cpus: int = 0, gpus: int | None = 0, store_bytes: int = OBJECT_STORE_BYTES
) -> Iterator[None]:
    """The arguments size a private cluster. With `gpus` None, it takes all."""
    if ray.is_initialized():  # by the calling program, which also ends it
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with (
        # Else `uv run` uploads the working folder. Ray read its variables when it was imported.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        _joined(os.environ["RAY_ADDRESS"]) if is_shared() else _local(cpus, gpus, store_bytes),
    ):
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own in place
        yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    with as_input_error(f"Could not join the Ray cluster at {address}"):
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _local(cpus: int, gpus: int | None, store_bytes: int) -> Iterator[None]:
    ours = set(psutil.Process().children(recursive=True))
    with (
        scratch_folder("/tmp") as home,  # a socket's path may have only 107 bytes
        patch.dict(os.environ, _LOCAL_SETTINGS),  # for Ray's own processes
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # and for this one
        # With its dashboard's libraries installed, Ray would keep polling beside the timings.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        # Without this file in HOME, Ray's head asks cloud metadata addresses who it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=store_bytes,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(home),
                )
            yield
        finally:
            # Ray's own shutdown takes seconds to ask politely, and can leave workers behind.
            started = _started_since(ours)
            ray.shutdown()
            for process in started:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def working_nodes() -> dict[str, dict[str, float]]:
    """The resources of each living node that offers CPUs."""
    living = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: node["Resources"] for node in living if node["Resources"].get("CPU")}


def _started_since(earlier: set[psutil.Process]) -> list[psutil.Process]:
    """Ray's processes and the sandboxes under them, but no tether: those end what is left."""
    started = []
    for process in set(psutil.Process().children(recursive=True)) - earlier:
        with contextlib.suppress(psutil.Error):
            if process.name() != "sh":
                started.append(process)
    return started
