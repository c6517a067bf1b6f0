"""Seeded simulations of the gate's error rates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from autotune.tuning.gate import bounds, speed
from autotune.tuning.gate.accuracy import Verdict, judge
from autotune.tuning.gate.walk import walk
from autotune.workload.metrics import Scoring, Truth
from tests.figures import goal, turns

ACCURACY = Scoring("classes", "accuracy", "out")
COSINE = Scoring("embeddings", "cosine", "out")


def verdict(scoring, variant, original, labels=None, units=None):
    units = np.arange(len(original)) if units is None else units
    truth = Truth({"out": original}, labels, units)
    return judge(scoring, {"out": variant}, truth, 0.99, len(original))


def logits(decisions, generator, classes=2):
    """With a little noise, as any lossy variant has."""
    return 3 * np.eye(classes)[decisions] + generator.normal(0, 0.05, (len(decisions), classes))


def simulate(generator, rows, accuracy, loss, churn, unit_rows=1):
    """A variant that truly loses `loss` of the accuracy, and swaps `churn` of the rows each way."""
    lost = accuracy * loss + churn
    shares = [accuracy - lost, lost, churn, 1 - accuracy - churn]
    kinds = generator.choice(4, rows // unit_rows, p=shares).repeat(unit_rows)
    labels = generator.integers(0, 2, rows)
    original, variant = (np.where(np.isin(kinds, k), labels, 1 - labels) for k in ((0, 1), (0, 2)))
    units = np.arange(rows) // unit_rows
    return verdict(ACCURACY, logits(variant, generator), logits(original, generator), labels, units)


@pytest.mark.parametrize("rows", [100, 500, 5000])
@pytest.mark.parametrize(("accuracy", "churn"), [(1.0, 0), (0.92, 0), (0.92, 0.01), (0.7, 0.05)])
def test_twice_the_allowed_loss_passes_at_most_5_percent_of_the_time(rows, accuracy, churn):
    generator = np.random.default_rng(rows)
    passes = [
        simulate(generator, rows, accuracy, 0.02, churn).status == "passed" for _ in range(1500)
    ]
    assert np.mean(passes) <= 0.05


@pytest.mark.parametrize("rows", [100, 150, 250, 500, 1000, 5000])
def test_the_exact_error_rate_of_the_bound_without_labels(rows):
    right = np.ones(rows, bool)
    passing = [
        wrong
        for wrong in range(rows // 40)
        if bounds.score_test_bound(np.arange(rows) >= wrong, right)(1) > 0.98
    ]
    assert stats.binom.pmf(passing, rows, 0.02).sum() <= 0.05
    assert bool(passing) == (rows > 200)


def test_groups_of_like_rows_do_not_count_as_more_evidence():
    generator = np.random.default_rng(0)
    passes = [simulate(generator, 1000, 0.9, 0.02, 0, 20).status == "passed" for _ in range(200)]
    assert np.mean(passes) <= 0.05


def test_a_good_variant_usually_passes():
    generator = np.random.default_rng(0)
    passes = [simulate(generator, 1500, 0.92, 0, 0.008).status == "passed" for _ in range(200)]
    assert np.mean(passes) > 0.9


@pytest.mark.parametrize("rows", [100, 500, 5000])
@pytest.mark.parametrize("metric", ["accuracy", "average_precision"])
def test_missing_half_of_2_percent_positives_is_refused(rows, metric):
    generator = np.random.default_rng(rows)
    labels = (np.arange(rows) < rows // 50).astype(int)
    for _ in range(5):
        missing_half = labels * (np.arange(rows) % 2)
        outputs = logits(missing_half, generator), logits(labels, generator)
        assert verdict(Scoring("classes", metric, "out"), *outputs, labels).status != "passed"


def test_a_lost_class_is_named_though_the_accuracy_holds():
    generator = np.random.default_rng(0)
    labels = (np.arange(5000) < 40).astype(int)
    found = verdict(
        ACCURACY,
        logits(labels * (np.arange(5000) % 2), generator),
        logits(labels, generator),
        labels,
    )
    assert (found.status, found.stops_walk) == ("failed", False)
    assert "recall of class 1 falls from 100% to 50%" in found.reason


def test_an_equal_variant_passes_on_three_rows():
    original = np.random.default_rng(0).normal(size=(3, 2))
    assert (
        verdict(ACCURACY, original * (1 + 1e-6), original, np.array([0, 1, 0])).status == "passed"
    )
    assert verdict(ACCURACY, original * np.nan, original, np.array([0, 1, 0])).status == "failed"


def test_thin_data_says_how_many_rows_would_settle_it():
    generator = np.random.default_rng(0)
    thin = simulate(generator, 60, 1.0, 0, 0)
    assert thin.status == "undecided"
    assert simulate(generator, thin.rows_needed, 1.0, 0, 0).status == "passed"
    assert simulate(generator, thin.rows_needed - 10, 1.0, 0, 0).status == "undecided"


def test_shifted_probabilities_and_flips_at_a_threshold():
    generator = np.random.default_rng(0)
    original = generator.normal(0, 2, (4000, 1))
    labels = (original[:, 0] + generator.logistic(size=4000) > 0).astype(int)
    assert "confidence shifts" in verdict(ACCURACY, original / 2, original, labels).reason
    noisy = original + generator.normal(0, 0.25, original.shape)
    at_cutoff = Scoring("classes", "accuracy", "out", threshold=0.5)
    assert "flips" in verdict(at_cutoff, noisy, original, labels).reason


def test_embeddings_must_work_against_the_originals_index():
    generator = np.random.default_rng(0)
    original, noise = generator.normal(size=(2, 1000, 32))
    assert verdict(COSINE, original + 0.02 * noise, original).status == "passed"
    assert "norms" in verdict(COSINE, original * 1.1, original).reason
    some_bad = original + noise * 0.5 * (np.arange(1000) < 20)[:, None]
    assert "worst 1%" in verdict(COSINE, some_bad, original).reason
    crowded = 10 + original
    assert "neighbours" in verdict(COSINE, crowded + 0.8 * noise, crowded).reason


def test_an_output_that_is_not_scored_is_still_checked():
    labels = np.arange(1000) % 2
    reference = {"out": logits(labels, np.random.default_rng(0)), "box": np.ones((1000, 4))}
    broken = reference | {"box": np.zeros((1000, 4))}
    found = judge(ACCURACY, broken, Truth(reference, labels, np.arange(1000)), 0.99, 1000)
    assert (found.status, "output box" in found.reason) == ("failed", True)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=300))
def test_the_bound_lies_under_the_estimate_and_rises_with_rows(pairs):
    variant, original = np.array(pairs).T
    bound = bounds.score_test_bound(variant, original)
    assert 0 <= bound(1) <= bound(10) <= variant.sum() / max(original.sum(), 1)


VERDICTS = {
    "pass": Verdict("passed", ""),
    "skip": Verdict("failed", ""),
    "fail": Verdict("failed", "", stops_walk=True),
    "thin": Verdict("undecided", "", stops_walk=True),
}


@given(st.lists(st.sampled_from(list(VERDICTS)), max_size=6))
def test_only_a_failed_bound_stops_the_walk(names):
    stop = next((at for at, name in enumerate(names) if name in ("fail", "thin")), len(names))
    walked = walk(range(len(names)), lambda at: VERDICTS[names[at]])
    assert walked.passed == [at for at in range(stop) if names[at] == "pass"]
    assert all(at >= stop for at in walked.undecided)


def noisy_turns(generator, ms, moods):
    """A process has its own luck, each round has a mood, and calls have a long tail."""
    luck = generator.lognormal(0, 0.015)
    return turns(
        [
            ms * luck * mood * generator.lognormal(0, 0.1) * generator.lognormal(0, 0.3, 20)
            for mood in moods
        ]
    )


@pytest.mark.parametrize(("true_speedup", "least", "most"), [(1.0, 0, 0), (1.5, 0.95, 1)])
def test_speed_is_judged_beyond_the_noise(true_speedup, least, most):
    generator = np.random.default_rng(0)
    called = []
    for _ in range(300):
        moods = generator.lognormal(0, 0.2, 12)
        pair = noisy_turns(generator, 1 / true_speedup, moods), noisy_turns(generator, 1, moods)
        called.append(speed.refusal(*pair, goal()) is None)
    assert least <= np.mean(called) <= most


def test_tails_and_limits():
    original, fast = turns([[10] * 60] * 12), turns([[1] * 60] * 12, memory_mb=50)
    assert speed.refusal(fast, original, goal(p99_ms=2, memory_mb=60)) is None
    assert "p99 is worse" in speed.refusal(turns([[1] * 58 + [40] * 2] * 12), original, goal())
    assert "over the limit" in speed.refusal(fast, original, goal(p99_ms=0.5))
    assert "662 calls" in speed.refusal(turns([[1] * 20] * 12), original, goal(p99_ms=2))
    assert speed.refusal(fast, original, goal("memory")) is None
    assert "memory is not better" in speed.refusal(turns([[1] * 60] * 12), original, goal("memory"))
