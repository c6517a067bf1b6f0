"""Scoring the rows that the original is unsure of first."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from autotune.measure.doubt import BLOCK_ROWS, unsure_first
from autotune.workload.metrics import Scoring

ROWS, FIRST = 500, 20


def scored(scoring, reference, variant):
    asked = []
    scores, count = unsure_first(
        scoring, reference, variant[:FIRST], lambda rows: variant[asked.extend(rows) or rows]
    )
    assert count == FIRST + len(asked) == len({*range(FIRST), *asked})
    np.testing.assert_array_equal(scores[asked], variant[asked])
    return scores, count


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([None, 0.2]), st.floats(0, 3))
def test_no_changed_answer_is_missed(seed, classes, threshold, error):
    generator = np.random.default_rng(seed)
    scoring = Scoring("classes", "accuracy", "output", threshold=threshold if classes < 3 else None)
    reference = generator.normal(0, 8, (ROWS, classes))
    variant = reference + generator.uniform(-error, error, reference.shape)
    scores, _ = scored(scoring, reference, variant)
    np.testing.assert_array_equal(scoring.decisions(scores), scoring.decisions(variant))


def test_a_close_variant_runs_few_rows_and_a_far_one_all():
    generator, scoring = np.random.default_rng(0), Scoring("classes", "accuracy", "output")
    reference, noise = generator.normal(0, 8, (2, ROWS, 2))
    assert scored(scoring, reference, reference + noise / 200)[1] <= FIRST + 2 * BLOCK_ROWS
    assert scored(scoring, reference, reference + noise)[1] == ROWS
