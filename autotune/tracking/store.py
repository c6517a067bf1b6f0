"""Which MLflow store is in use, and its UI."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import mlflow
import mlflow.artifacts

from autotune.errors import InputError, as_input_error
from autotune.state import State
from autotune.tracking import sources


def shared_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def require_existing(state: State) -> None:
    if not shared_uri() and not state.mlflow_database.exists():
        raise InputError("No search has run in this folder, and MLFLOW_TRACKING_URI is not set.")


def server_address() -> str | None:
    """Of a tracking server, which has a UI of its own. Without any password."""
    parts = urlsplit(shared_uri() or "")
    if parts.scheme not in ("http", "https"):
        return None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _point_at(state: State) -> None:
    from_user = shared_uri()
    mlflow.set_tracking_uri(_uri(state))  # artifact downloads read the global one
    if not from_user:  # MLflow copies it there, where it would pass for the user's
        os.environ.pop("MLFLOW_TRACKING_URI", None)


def connect(state: State) -> mlflow.MlflowClient:
    _point_at(state)
    with as_input_error("Could not open the MLflow store"):
        client = mlflow.MlflowClient()
        client.search_experiments(max_results=1)
    return client


@contextlib.contextmanager
def connected(state: State) -> Iterator[None]:
    """Afterwards, the calling program's own use of MLflow is as it was."""
    _point_at(state)
    try:
        yield
    finally:
        if not shared_uri():
            mlflow.set_tracking_uri(None)  # type: ignore[arg-type]


def connect_existing(state: State) -> mlflow.MlflowClient:
    require_existing(state)
    return connect(state)


def download(uri: str, state: State, folder: Path) -> tuple[Path, str]:
    """A `models:/` or `runs:/` URI's files, and the URI of their version."""
    pinned = sources.pin(connect_existing(state), uri)
    with as_input_error(f"Could not download {uri}"):
        return Path(mlflow.artifacts.download_artifacts(pinned, dst_path=str(folder))), pinned


def become_ui(state: State, port: int) -> NoReturn:
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    options = ["--backend-store-uri", _uri(state), "--host", "127.0.0.1", "--port", str(port)]
    artifacts = ["--artifacts-destination", str(state.mlflow_artifacts)]
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    os.execv(sys.executable, [*command, *options, *artifacts])


def _uri(state: State) -> str:
    return shared_uri() or f"sqlite:///{state.mlflow_database}"
