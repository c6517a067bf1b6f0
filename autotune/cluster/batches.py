"""A stream of pieces of work, spread over the cluster by Ray Data, with the answers in order."""

import contextlib
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from autotune.cluster import connection
from autotune.cluster.station import attempt
from autotune.errors import InputError

Pieces = Callable[[], Iterable[Any]]
Worker = Callable[[Any], Any]
STORE_BYTES = 400_000_000
BUFFERED_BYTES = 100_000_000


def spread(
    pieces: Pieces, make_worker: Callable[[], Worker], cores: int, gpus: int
) -> Iterator[Any]:
    """`pieces` runs on this machine. Each worker has `cores` and `gpus` to itself."""
    offers = connection.working_nodes().values()
    cores = min(cores, int(max((each["CPU"] for each in offers), default=1)))
    workers = sum(int(each.get("GPU", 0) if gpus else each["CPU"] // cores) for each in offers)
    if not workers:
        raise InputError(f"The model needs a {'GPU' if gpus else 'CPU'}, and Ray has none.")
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=BUFFERED_BYTES * workers
    )
    context.target_max_block_size = 1  # each piece is passed on as soon as it is ready
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    answers = ray.data.read_datasource(
        _Local(pieces), num_cpus=0, override_num_blocks=1
    ).map_batches(
        _Actor,
        fn_constructor_args=(ray.put(make_worker), None if gpus else cores),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=0 if gpus else cores,
        num_gpus=gpus,
        batch_size=None,
        batch_format="pyarrow",
    )
    for block in answers.iter_batches(batch_size=None, batch_format="pyarrow"):
        for answer, error in _unpacked(block):
            if error:
                raise error
            yield answer


class _Local(ray.data.Datasource):
    """Only this machine has the user's files."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__()
        self._pieces = pieces

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        def read() -> Iterator[pa.Table]:
            try:
                yield from (_packed(each, None) for each in self._pieces())
            except InputError as error:
                yield _packed(None, error)

        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown)]


class _Actor:
    def __init__(self, make_worker: Any, cores: int | None) -> None:
        self._claim = _claim_cores(cores) if cores else None
        self._work, self._error = attempt(ray.get(make_worker))

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for piece, error in _unpacked(block):
            error = error or self._error
            yield _packed(None, error) if error else _packed(*attempt(self._work, piece))


def _claim_cores(count: int) -> filelock.BaseFileLock | None:
    """Ray pins nothing, and OpenVINO would put every worker's threads on the first cores."""
    cores, ours = sorted(os.sched_getaffinity(0)), ray.get_runtime_context()
    for first in range(0, len(cores) - count + 1, count):
        name = f"cores-{ours.get_job_id()}-{first}.lock"
        claim = filelock.FileLock(Path(ours.get_temp_dir(), name), thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            claim.acquire(timeout=0)
            os.sched_setaffinity(0, cores[first : first + count])
            return claim
    return None


def _packed(value: Any, error: Exception | None) -> pa.Table:
    """Rows may be texts, arrays of several sizes or boxes, so Ray sees only bytes."""
    return pa.table({"piece": pa.array([pickle.dumps((value, error))], pa.large_binary())})


def _unpacked(block: pa.Table) -> Iterator[tuple[Any, Exception | None]]:
    return (pickle.loads(each.as_buffer()) for each in block["piece"])
