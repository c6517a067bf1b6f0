"""Timing call by call, and what the calls support saying."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# MLPerf's fewest calls for each percentile.
CALLS_FOR_P95, CALLS_FOR_P99 = 130, 662


@dataclass(frozen=True)
class Stint:
    """Run for `seconds`, or on to `wanted_calls` if `max_seconds` allows."""

    seconds: float
    wanted_calls: int = 1
    max_seconds: float = 0.0
    max_calls: int = 3000


@dataclass(frozen=True)
class Timing:
    calls: int
    rows_per_call: int
    mean_ms: float
    p50_ms: float
    p95_ms: float | None
    p99_ms: float | None

    @classmethod
    def of(cls, calls_ms: Sequence[float], rows_per_call: int) -> "Timing":
        p50, p95, p99 = map(float, np.percentile(calls_ms, [50, 95, 99]))
        calls = len(calls_ms)
        return cls(
            calls,
            rows_per_call,
            mean_ms=float(np.mean(calls_ms)),
            p50_ms=p50,
            p95_ms=p95 if calls >= CALLS_FOR_P95 else None,
            p99_ms=p99 if calls >= CALLS_FOR_P99 else None,
        )

    @property
    def ms_per_row(self) -> float:
        return self.mean_ms / self.rows_per_call

    @property
    def rows_per_s(self) -> float:
        return 1000 / self.ms_per_row

    @property
    def percentiles_ms(self) -> dict[str, float]:
        """Those that the calls support, lowest first."""
        found = {"p50": self.p50_ms, "p95": self.p95_ms, "p99": self.p99_ms}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def tail_ms(self) -> float:
        return list(self.percentiles_ms.values())[-1]


def time_calls(
    call: Callable[[Any], Any],
    requests: Sequence[Any],
    stint: Stint,
    clock: Callable[[], float] = time.perf_counter,
    fetch: Callable[[Any], Any] = lambda request: request,
) -> list[float]:
    """`fetch` turns a request into the call's argument, off the clock."""
    calls_ms: list[float] = []
    began = clock()
    for number in range(stint.max_calls):
        request = fetch(requests[number % len(requests)])
        before = clock()
        call(request)
        after = clock()
        calls_ms.append((after - before) * 1000)
        short_of_calls = len(calls_ms) < stint.wanted_calls and after - began < stint.max_seconds
        if after - began >= stint.seconds and not short_of_calls:
            break
    return calls_ms
