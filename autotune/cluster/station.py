"""What runs on a node of the user's cluster."""

import contextlib
import math
import os
import pickle
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.backends import cache
from autotune.bench import Bench
from autotune.cluster.shelf import Shelf
from autotune.config import Resources
from autotune.host.hardware import Hardware, detect_hardware, library_versions
from autotune.host.tether import scratch_folder
from autotune.state import State

MOST_LOG_BYTES = 100_000


@dataclass(frozen=True)
class Introduction:
    hardware: Hardware
    libraries: dict[str, str]
    root: Path


class Station(Shelf):
    """A node's copies of the search's files, which go when the search does."""

    def __init__(self) -> None:
        self._lifetime = contextlib.ExitStack()
        self._state = State(self._lifetime.enter_context(scratch_folder()))
        self._state.create()
        super().__init__(self._state.folder)
        self._warmed: Bench | None = None

    def introduce(self, most: Resources, offered: dict[str, float]) -> Introduction:
        cores = int(min(offered["CPU"], most.cores or offered["CPU"]))
        has_gpu = bool(offered.get("GPU")) and most.gpus != 0
        hardware = detect_hardware("auto", cores, most.gpu_memory_mb, may_use_gpu=has_gpu)
        return Introduction(hardware, library_versions(), self._state.folder)

    def nursery(self, packed: bytes) -> Path | None:
        if self._warmed is None:
            _, bench, _ = pickle.loads(packed)
            confines = replace(bench.confines, deadline=math.inf, log=self._state.log)
            self._warmed = self._lifetime.enter_context(replace(bench, confines=confines).warmed())
        return self._warmed.nursery

    def trim(self, in_use: list[Path]) -> None:
        cache.trim(self._state.cache, [self._state.folder / entry for entry in in_use])


def attempt(function: Any, *arguments: Any) -> tuple[Any, Exception | None]:
    """An error travels as a value, which Ray neither wraps nor retries."""
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error


def work_at_home(home: Path, *call: Any) -> tuple[Any, Exception | None]:
    os.environ["HOME"] = str(home)  # a private cluster has its own; models may need the user's
    return attempt(*call)


def work_away(
    packed: bytes, seconds_left: float, nursery: Path | None
) -> tuple[Any, Exception | None, bytes]:
    """Also gives what it logged."""
    function, bench, arguments = pickle.loads(packed)
    hardware, confines = bench.builder.hardware, bench.confines
    if hardware.gpu:  # the one that Ray assigned
        gpu = replace(hardware.gpu, uuid=os.environ["CUDA_VISIBLE_DEVICES"])
        hardware = replace(hardware, gpu=gpu, trainer=gpu)
        confines = replace(confines, gpu=gpu.uuid)
    confines = replace(confines, deadline=time.monotonic() + seconds_left)
    builder = replace(bench.builder, hardware=hardware)
    bench = replace(bench, builder=builder, confines=confines, nursery=nursery)
    confines.log.write_bytes(b"")
    return *attempt(function, bench, *arguments), confines.log.read_bytes()[-MOST_LOG_BYTES:]
