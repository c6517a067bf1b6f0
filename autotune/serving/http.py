"""`autotune serve`: an alias over HTTP, on Ray Serve."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from autotune import cluster
from autotune.cluster import connection, deployment
from autotune.errors import InputError, as_input_error
from autotune.host.hardware import detect_hardware
from autotune.serving.follower import Follower
from autotune.state import State
from autotune.tracking import store
from autotune.tracking.registry import Registry

POLL_S = 2


@contextlib.contextmanager
def serving(
    registry: Registry, alias: str, state: State, address: tuple[str, int], replicas: int
) -> Iterator[None]:
    version, shared = registry.required(alias), cluster.is_shared()
    if shared and not store.shared_uri():
        raise InputError("On a cluster, the replicas need an MLflow server in MLFLOW_TRACKING_URI.")
    if not shared:
        with as_input_error(f"Could not listen on {address[0]}:{address[1]}"):
            socket.create_server(address).close()
    passed_on = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    passed_on |= {} if shared else {"HOME": str(Path.home())}  # a private cluster has its own
    follower = Follower(registry.name, alias, state.folder, passed_on)
    on_gpu = version.provenance.target == "cuda"
    cores = len(detect_hardware(may_use_gpu=False).cores)
    threads = version.provenance.recipe.threads if shared else 0
    with connection.connect(cores, None if on_gpu else 0):
        deployment.deploy(
            registry.name, follower.newer_than, POLL_S, replicas, threads, int(on_gpu), address
        )
        try:
            yield
        finally:
            if shared:
                deployment.withdraw(registry.name)
