"""`autotune predict`: a file of rows through a registered model, on every core or GPU."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autotune.cluster import batches, connection
from autotune.errors import InputError
from autotune.host.hardware import detect_hardware
from autotune.serving import pieces, tables
from autotune.storage import folder_mb
from autotune.tracking.package import variant_of
from autotune.tracking.registry import Registry, Version


@dataclass(frozen=True)
class Predicted:
    rows: int
    seconds: float


def predict(
    registry: Registry,
    version: Version,
    data: Path,
    out: Path,
    inputs: list[str] | None,
    on_rows: Callable[[int], None],
) -> Predicted:
    started, rows = time.monotonic(), 0
    if not data.exists():
        raise InputError(f"{data} does not exist.")
    if out.exists() and out.samefile(data):
        raise InputError(f"{out} is the input. Give another file for the output.")
    with tables.writer(out) as write, tempfile.TemporaryDirectory() as scratch:
        (package := Path(scratch, "package")).mkdir()
        registry.download(version, package)
        rows_per_s = float(version.tags["throughput_rows_per_s"])
        read = partial(pieces.read, data, variant_of(package), inputs, rows_per_s)
        on_gpu = version.provenance.target == "cuda"
        store_bytes = batches.STORE_BYTES + int(folder_mb(package) * 1e6)
        cores = len(detect_hardware(may_use_gpu=False).cores)
        with connection.connect(cores, None if on_gpu else 0, store_bytes):
            worker = partial(pieces.Worker, pieces.packed(package))
            for table in batches.spread(
                read, worker, version.provenance.recipe.threads, int(on_gpu)
            ):
                write(table)
                on_rows(rows := rows + len(table))
        if not rows:
            raise InputError(f"{data} has no rows.")
    return Predicted(rows, time.monotonic() - started)
