import os
from dataclasses import replace

import pytest

from autotune.host.sandbox import Confines
from autotune.measure.server import Measurement, Server
from autotune.measure.timing import Stint, Timing, time_calls
from autotune.measure.turns import ROUNDS, take_turns
from autotune.measure.yardstick import Yardstick, slowdown
from autotune.recipe import Recipe
from autotune.tuning.study import Study
from tests.figures import goal, result


@pytest.mark.parametrize(
    ("calls", "reported"), [(129, ["p50"]), (130, ["p50", "p95"]), (662, ["p50", "p95", "p99"])]
)
def test_a_percentile_needs_enough_calls(calls, reported):
    assert list(Timing.of([1.0] * calls, 1).percentiles_ms) == reported


@pytest.mark.parametrize(
    ("stint", "calls"),
    [
        (Stint(1), 4),
        (Stint(1, 6, 10), 6),
        (Stint(1, 100, 2), 8),
        (Stint(9, max_calls=3), 3),
        (Stint(0), 1),
    ],
)
def test_a_stint_on_a_fake_clock(stint, calls):
    spent = []
    assert time_calls(spent.append, [0.25], stint, clock=lambda: sum(spent)) == [250] * calls


def test_the_yardstick_times_each_core_and_leaves_the_caller_on_its_own():
    cores = sorted(os.sched_getaffinity(0))
    for watched in (cores[:2], []):
        (yardstick := Yardstick(watched)).sample_if_due()
        assert len(yardstick.ms_by_core) == len(watched)
    assert sorted(os.sched_getaffinity(0)) == cores


@pytest.mark.parametrize(
    ("now", "threads", "factor"),
    [((2, 3), 1, 2), ((2, 3), 2, 1.5), ((1, 3), 8, 1), ((0, 6), 2, 2), ((), 2, 1)],
)
def test_each_core_is_held_to_its_own_past(now, threads, factor):
    assert slowdown(now, (1, 3), threads) == factor


def test_a_trial_on_a_slowed_host_keeps_its_rank_and_its_measured_time(tmp_path):
    def timed(recipe, ms, yardstick_ms):
        found = result(recipe, ms)
        return replace(found, measurement=replace(found.measurement, yardstick_ms=yardstick_ms))

    recipes = [Recipe(), Recipe("onnxruntime"), Recipe("openvino")]
    trials = map(timed, recipes, [9, 4, 6], [(), (1.0,), (2.0,)])
    for each in trials:  # as a search that is resumed after each
        Study(tmp_path / "s.db", "s", recipes, goal()).record(each, "")
    stored = [e.result.measurement for e in Study(tmp_path / "s.db", "s", recipes, goal()).entries]
    assert list(map(goal().cost, stored)) == [9, 4, 3]
    assert [each.figures()["latency_ms"] for each in stored] == [9, 4, 6]
    assert [each.figures().get("host_slowdown") for each in stored] == [None, 1, 2]


class Player:
    """A sandbox on a fake clock, whose calls take 10 ms."""

    now, confines = 0.0, Confines()

    def pause(self):
        pass

    def ask(self, method, argument, *_):
        if method is Server.report:
            return Measurement(Timing.of(argument, 1), 1, 1)
        seconds = argument if method is Server.warm_up else argument.seconds
        Player.now += seconds
        return [10.0] * round(seconds * 100)


@pytest.mark.parametrize(
    ("end", "least_s", "most_s"), [(99, 10.3, 10.5), (6, 5.5, 6.01), (0, 2, 3)]
)
def test_turns_shorten_to_end_in_time(end, least_s, most_s):
    Player.now = 0.0
    turns = take_turns([Player(), Player()], Stint(4), end, lambda: Player.now)
    assert least_s < Player.now < most_s
    assert [len(each.rounds_ms_per_row) for each in turns] == [ROUNDS] * 2
