"""What this machine can do, and how to get what it lacks."""

import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from autotune import cluster
from autotune.backends.cache import CAP_MB
from autotune.errors import InputError
from autotune.host import hardware
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.phrases import counted
from autotune.state import State

ANSWER_S = 90
_RUNTIMES = ("torch", "onnxruntime", "openvino")
_EXTRAS = {
    "hf": ("transformers", "hf: models"),
    "timm": ("timm", "timm: models"),
    "torchao": ("torchao", "Inductor's int8, int4 and fp8"),
    "serve": ("opencensus", "autotune serve"),
    "postgres": ("psycopg", "a queue in PostgreSQL"),
    "llm": ("pydantic-ai-slim", "an LLM as agent"),
    "mcp": ("mcp", "autotune mcp"),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    state: Literal["ok", "missing", "broken"]  # a search can do without what is missing
    detail: str
    fix: str = ""


def examine(state: State) -> Iterator[Finding]:
    yield from _machine(state)
    reinstall = "In your autotune checkout, run: pip install --force-reinstall ."
    for runtime in _RUNTIMES:
        yield _tried(runtime, reinstall, _version_of, runtime)
    if hardware.has_compiler():
        yield Finding("C++ compiler", "ok", "for AOTInductor and torch.compile")
    else:
        yield Finding("C++ compiler", "missing", "for AOTInductor and torch.compile", "Install g++")
    for extra, (distribution, use) in _EXTRAS.items():
        if hardware.is_installed(distribution):
            yield Finding(f"extra {extra}", "ok", f"for {use}")
        else:
            yield Finding(f"extra {extra}", "missing", f"for {use}", f'pip install ".[{extra}]"')
    yield _tried(
        "MLflow",
        "Start the server, or correct MLFLOW_TRACKING_URI and its password",
        _mlflow,
        state,
    )
    yield _tried("Ray", "Start the cluster, or correct RAY_ADDRESS", _ray)
    yield _tried("Queue", "Start the database, or correct AUTOTUNE_DATABASE_URL", _queue, state)


def _machine(state: State) -> Iterator[Finding]:
    found = hardware.detect_hardware("auto")
    cores, flags = counted(len(found.cores), "core"), " ".join(found.flags)
    yield Finding(
        "CPU", "ok", f"{cores} of {found.cpu} ({flags}), {found.memory_mb / 1000:.0f} GB free"
    )
    if found.gpu:
        yield Finding("GPU", "ok", found.gpu.name)
        if not hardware.is_installed("onnxruntime-gpu"):
            fix = "pip uninstall onnxruntime && pip install onnxruntime-gpu"
            yield Finding("onnxruntime-gpu", "missing", "for its CUDA and TensorRT providers", fix)
    elif gpus := hardware.installed_gpus():
        fix = "Free it, check CUDA_VISIBLE_DEVICES, or install a CUDA build of PyTorch that suits the driver"
        yield Finding("GPU", "missing", f"{', '.join(gpus)} is busy, or PyTorch cannot use it", fix)
    else:
        yield Finding(
            "GPU", "missing", "searches are for the CPU", "If there is one, install NVIDIA's driver"
        )
    free_mb = shutil.disk_usage(state.folder.parent).free / 1e6
    fix = f"The cache may grow to {CAP_MB / 1000:.0f} GB; free some space" * (free_mb < CAP_MB)
    yield Finding("Disk", "missing" if fix else "ok", f"{free_mb / 1000:.0f} GB free", fix)


def _tried(subject: str, fix: str, probe: Callable[..., str], *arguments: object) -> Finding:
    """In a sandbox, since what is broken may crash or hang."""
    try:
        with Sandbox(Confines(timeout_s=ANSWER_S)) as sandbox:
            return Finding(subject, "ok", sandbox.call(probe, *arguments))
    except (SandboxError, InputError) as error:
        return Finding(subject, "broken", str(error), fix)


def _version_of(runtime: str) -> str:
    return str(importlib.import_module(runtime).__version__)


def _mlflow(state: State) -> str:
    from autotune.tracking import store

    if store.shared_uri() or state.mlflow_database.exists():
        store.connect(state)
    return store.server_address() or (
        "in MLFLOW_TRACKING_URI" if store.shared_uri() else "in this folder"
    )


def _ray() -> str:
    if not cluster.is_shared():
        from autotune.cluster import connection

        with connection.connect(1):
            return "a private cluster starts"
    from autotune.cluster.survey import installed_kinds

    return f"{os.environ['RAY_ADDRESS']}, with {'; '.join(installed_kinds()) or 'no workers'}"


def _queue(state: State) -> str:
    from autotune.daemon import database

    return f"in {database.connect(state).name}" if database.exists(state) else "none yet"
