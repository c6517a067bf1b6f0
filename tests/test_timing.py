import pytest

from autotune.measure.timing import Stint, Timing, time_calls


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
