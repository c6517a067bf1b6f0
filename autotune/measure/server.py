"""Serves one model inside a sandbox, and measures it there."""

import importlib
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from autotune.measure.timing import Stint, Timing, time_calls
from autotune.measure.yardstick import Yardstick
from autotune.workload.bundle import Part
from autotune.workload.metrics import Outputs

MAX_REQUEST_ROWS = 2048
MAX_HELD_BYTES = 4_000_000  # of requests; more would count as the model's memory
WARMED_LENGTHS = 96
DISTURBED_SHARE = 0.15  # of the timed cores, used by anything else
ATTEMPTS = 3
AROUND_S = 0.03


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    memory_mb: float  # peak resident size, plus the GPU's
    cold_start_ms: float
    gpu_memory_mb: float = 0.0
    disturbed: bool = False
    escalation_rate: float | None = None  # of a cascade, on the timed rows
    yardstick_ms: tuple[float, ...] = ()  # by core, between the calls of a trial on the CPU
    slowdown: float = 1.0  # of the host, by that yardstick, since its study's first trial

    @property
    def steady_ms(self) -> float:
        """A row's, had the host kept its pace. For comparing trials, which run at other times."""
        return self.timing.ms_per_row / self.slowdown

    def figures(self) -> dict[str, float]:
        timing, rate = self.timing, self.escalation_rate
        return {
            **({} if rate is None else {"escalation_rate": rate}),
            **({"host_slowdown": self.slowdown} if self.yardstick_ms else {}),
            "latency_ms": timing.mean_ms,
            **{f"latency_{name}_ms": value for name, value in timing.percentiles_ms.items()},
            "throughput_rows_per_s": timing.rows_per_s,
            "rows_per_call": timing.rows_per_call,
            "timed_calls": timing.calls,
            "memory_mb": self.memory_mb,
            "cold_start_ms": self.cold_start_ms,
        }


class Server:
    def __init__(
        self,
        load: Callable[[], Any],
        rows: Part,
        rows_per_call: int,
        watched_gpu: str | None = None,
    ) -> None:
        """`load` gives anything with a `predict`. Its requests are made from `rows`."""
        self._watched_gpu, self._gpu_growth_mb = watched_gpu, 0.0
        self._rows_per_call = rows_per_call
        self._requests, self._fetch = _requests(rows, rows_per_call)
        with self._watching_gpu():
            started = time.perf_counter()
            model = load()
            self._predict = model.predict
            self._predict(self._fetch(self._requests[0]))
            # Loading pauses for others' timings; CPU time is the cap that a pause cannot inflate.
            self._cold_start_ms = min(time.perf_counter() - started, time.process_time()) * 1000
        self._model = model.get_raw_model() if hasattr(model, "get_raw_model") else model

    def reload(self, load: Callable[[], Any], cores: list[int]) -> None:
        """For `outputs` alone: its memory and cold start are no longer those of one model."""
        del self._model, self._predict
        os.sched_setaffinity(0, cores)
        self._model = load()
        self._predict = self._model.predict

    def outputs(
        self, part: Part, rows_per_call: int | None = None, span: Sequence[int] | None = None
    ) -> Outputs:
        predict = getattr(self._model, "scored_instead", None) or self._predict
        return part.collect(predict, rows_per_call or self._rows_per_call, span)

    def time(
        self, stint: Stint, position: float = 0.0, yardstick: Yardstick | None = None
    ) -> list[float]:
        """Start `position` of the way through the requests."""

        def fetch(request: Any) -> Any:
            if yardstick:
                yardstick.sample_if_due()
            return self._fetch(request)

        first = int(position * len(self._requests))
        requests = self._requests[first:] + self._requests[:first]
        return time_calls(self._predict, requests, stint, fetch=fetch)

    def warm_up(self, seconds: float) -> None:
        """On texts of all lengths, since a runtime may prepare a kernel for each."""
        requests, wanted = self._requests, 1
        if isinstance(requests[0], list) and not isinstance(requests[0][0], np.ndarray):
            by_length = sorted(requests, key=lambda texts: len(str(texts)))
            requests = by_length[:: -(-len(requests) // WARMED_LENGTHS)]
            wanted = len(requests)
            random.Random(0).shuffle(requests)
        stint = Stint(seconds, wanted, max_seconds=3 * seconds, max_calls=1000)
        with self._watching_gpu():
            time_calls(self._predict, requests, stint, fetch=self._fetch)
        if cascade := getattr(self._model, "cascade", None):
            cascade.rows = cascade.escalated = 0

    def measure(self, warm_up_s: float, stint: Stint, yardstick_cores: list[int]) -> Measurement:
        """A timing that something else disturbed is repeated, and the calmest is kept."""
        self.warm_up(warm_up_s)
        attempts = []
        for _ in range(ATTEMPTS):
            started, before = time.perf_counter(), _foreign_cpu_s()
            calls_ms = self.time(stint, yardstick=(yardstick := Yardstick(yardstick_cores)))
            # The kernel counts in ticks, which are too coarse for a very short stint.
            core_s = max(time.perf_counter() - started, 0.3) * len(os.sched_getaffinity(0))
            attempts.append(((_foreign_cpu_s() - before) / core_s, calls_ms, yardstick.ms_by_core))
            if attempts[-1][0] < DISTURBED_SHARE:
                break
        share, calls_ms, yardstick_ms = min(attempts)
        found = self.report(calls_ms, disturbed=share >= DISTURBED_SHARE)
        return replace(found, yardstick_ms=yardstick_ms)

    def around_ms(self) -> tuple[float, float]:
        """A call's time before and after the engine."""
        model, stint = self._model, Stint(AROUND_S)
        feed = partial(model.feeder.batches, size=model.batch_size)
        before_ms = time_calls(feed, self._requests, stint, fetch=self._fetch)
        if not (finish := model.finish):
            return float(np.mean(before_ms)), 0.0

        def answered(request: Any) -> tuple[Any, Any]:
            return model.unfinished(rows := self._fetch(request)), rows

        after_ms = time_calls(lambda each: finish(*each), self._requests, stint, fetch=answered)
        return float(np.mean(before_ms)), float(np.mean(after_ms))

    def report(self, calls_ms: list[float], disturbed: bool = False) -> Measurement:
        timing = Timing.of(calls_ms, self._rows_per_call)
        gpu_mb = _peak_gpu_mb() + self._gpu_growth_mb
        cascade = getattr(self._model, "cascade", None)
        rate = cascade.escalated / cascade.rows if cascade else None
        memory_mb = _peak_resident_mb() + gpu_mb
        return Measurement(timing, memory_mb, self._cold_start_ms, gpu_mb, disturbed, rate)

    @contextmanager
    def _watching_gpu(self) -> Iterator[None]:
        before_mb = _used_mb(self._watched_gpu)
        yield
        self._gpu_growth_mb += max(_used_mb(self._watched_gpu) - before_mb, 0)


def _used_mb(gpu: str | None) -> float:
    query = [
        "nvidia-smi",
        f"--id={gpu}",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
    ]
    return float(subprocess.check_output(query)) * 2**20 / 1e6 if gpu else 0.0


def _requests(rows: Part, rows_per_call: int) -> tuple[list[Any], Callable[[Any], Any]]:
    """The requests, and what makes one into the argument of `predict`."""
    row = rows.inputs([0])
    arrays = row.values() if isinstance(row, dict) else [row]
    row_bytes = sum(getattr(array[0], "nbytes", 1) for array in arrays)
    count = min(len(rows), MAX_REQUEST_ROWS)
    spans = [range(at, at + rows_per_call) for at in range(0, count, rows_per_call)]
    if count * row_bytes > MAX_HELD_BYTES:  # a new Part each time, whose mapping ends with it
        return spans, lambda span: Part(rows.folder).inputs(span)
    return list(map(rows.inputs, spans)), lambda request: request


def _foreign_cpu_s() -> float:
    """CPU time that our cores gave to others, a hypervisor's other guests included."""
    cores = psutil.cpu_times(percpu=True)
    ours = [cores[core] for core in os.sched_getaffinity(0) if core < len(cores)]
    return sum(t.user + t.nice + t.system + t.steal for t in ours) - time.process_time()


def _peak_resident_mb() -> float:
    # Not ru_maxrss, which starts at the parent's size.
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return (int(found[1]) * 1024 if found else psutil.Process().memory_info().rss) / 1e6


def _peak_gpu_mb() -> float:
    torch = sys.modules.get("torch")
    return torch.cuda.max_memory_reserved() / 1e6 if torch and torch.cuda.is_initialized() else 0.0


def load_packaged(package: Path) -> Any:
    """A registered model through its own copy of the runtime, without MLflow's memory."""
    [runtime] = (package / "code").glob("autotune_runtime_*")
    [data] = (package / "data").iterdir()
    if loaded := sys.modules.get(runtime.name):  # from a folder that may be gone
        loaded.__path__ = [str(runtime)]
    sys.path.insert(0, str(runtime.parent))
    try:
        return importlib.import_module(f"{runtime.name}.predictor")._load_pyfunc(str(data))
    finally:
        sys.path.remove(str(runtime.parent))
