"""A fixed piece of arithmetic, timed on each core between a model's calls.

On a shared host, each core's speed changes by half from one second to the next, with no sign in the
kernel's counts. That is more than most trials differ by.
"""

import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

ROWS, WIDTH, PRODUCTS = 32, 256, 8  # under a millisecond, and within a core's own cache
EVERY_S, MOST_CORES = 0.05, 4
SETTLING_PRODUCTS = 32  # a core is slower for 3 ms after some kernels, which would flatter them


def slowdown(now_ms: Sequence[float], before_ms: Sequence[float], threads: int) -> float:
    """Of the cores that so many threads run on. Each is held to its own past, as cores may differ."""
    pairs = list(zip(now_ms[:threads], before_ms, strict=False))
    ratios = [now / before for now, before in pairs if now and before]  # a clock may be too coarse
    return float(np.mean(ratios or [1]))


class Yardstick:
    def __init__(self, cores: Sequence[int]) -> None:
        self._weights = np.ones((WIDTH, WIDTH), np.float32)
        self._cores = cores[:MOST_CORES]
        self._threads = ThreadPoolExecutor(MOST_CORES)
        self._times_s: list[list[float]] = []
        self._last = -math.inf

    def sample_if_due(self) -> None:
        if time.monotonic() - self._last >= EVERY_S:
            self._times_s.append(list(self._threads.map(self._time_on, self._cores)))
            self._last = time.monotonic()

    @property
    def ms_by_core(self) -> tuple[float, ...]:
        return tuple((1000 * np.mean(self._times_s, axis=0)).tolist())

    def _time_on(self, core: int) -> float:
        os.sched_setaffinity(0, [core])  # of this thread
        self._multiply(SETTLING_PRODUCTS)
        started = time.thread_time()  # since the runtime's idle threads may spin on this core
        self._multiply(PRODUCTS)
        return time.thread_time() - started

    def _multiply(self, times: int) -> None:
        for _ in range(times):
            np.matmul(self._weights[:ROWS], self._weights)
