"""Times several models in turns, so that the machine's moods fall on all alike."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.host import lock
from autotune.host.sandbox import Sandbox
from autotune.measure.server import Measurement, Server
from autotune.measure.timing import Stint

ROUNDS = 12
WARM_UP_SHARE = 0.3
LEAST_SHARE = 0.25  # of a stint, however late it is
GOLDEN_STEP = 0.618  # spreads the rounds over the requests


@dataclass(frozen=True)
class Turns:
    measurement: Measurement
    rounds_ms_per_row: list[float]
    around_ms: tuple[float, float] = (0.0, 0.0)  # of a call: preprocessing and post-processing


def expected_seconds(each: Stint, call_s: float) -> float:
    """Of one model's turns, if a call takes `call_s`."""
    timed_s = max(each.seconds, min(each.max_seconds, each.wanted_calls * call_s))
    return timed_s + 1.5 * each.seconds * WARM_UP_SHARE + (ROUNDS + 1) * call_s


def take_turns(
    servers: Sequence[Sandbox],
    each: Stint,
    end: float = math.inf,
    clock: Callable[[], float] = time.monotonic,
) -> list[Turns]:
    """Every model's stint is spread over the rounds, after a warm-up. They shorten to meet the `end`."""

    def affordable(full_s: float) -> float:
        return min(max((end - clock()) / full_s, LEAST_SHARE), 1)

    rounds: list[list[list[float]]] = [[] for _ in servers]
    with lock.exclusive(min(server.confines.deadline for server in servers)):
        for server in servers:
            server.pause()
        share = affordable(len(servers) * expected_seconds(each, 0))
        for server in servers:
            server.ask(Server.warm_up, share * each.seconds * WARM_UP_SHARE)
            server.pause()
        for number in range(ROUNDS):
            started, part = clock(), share / ROUNDS
            calls = math.ceil(each.wanted_calls / ROUNDS)
            turn = Stint(part * each.seconds, calls, part * each.max_seconds)
            for index in np.roll(np.arange(len(servers)), number).tolist():
                position = number * GOLDEN_STEP % 1
                rounds[index].append(servers[index].ask(Server.time, turn, position))
                servers[index].pause()  # idle thread pools spin, which would slow the next in turn
            share = affordable((clock() - started) / share * max(ROUNDS - number - 1, 1))
    results = []
    for server, turns in zip(servers, rounds, strict=True):
        measurement = server.ask(Server.report, [ms for calls_ms in turns for ms in calls_ms])
        rows = measurement.timing.rows_per_call
        results.append(Turns(measurement, [float(np.mean(calls_ms)) / rows for calls_ms in turns]))
    return results
