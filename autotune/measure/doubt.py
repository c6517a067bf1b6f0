"""A variant that stays close to the original can only change the answers that it was unsure of."""

from collections.abc import Callable, Sequence

import numpy as np

from autotune.runtime.cascade import margins
from autotune.workload.metrics import Scoring

BLOCK_ROWS = 64
SAFE_SHARE = 0.25  # of a row's distance from another answer
BY_DECISIONS = ("accuracy", "agreement", "f1")


def unsure_first(
    scoring: Scoring,
    reference: np.ndarray,
    first: np.ndarray,
    run: Callable[[Sequence[int]], np.ndarray],
) -> tuple[np.ndarray, int]:
    """The scores of all rows, from those of the `first`, and how many rows were run for them.

    It ends at a block in which no row comes near another answer. Surer rows keep the `reference`.
    """
    scores, logits, count = reference.copy(), scoring.logits(reference), len(first)
    scores[:count] = first
    distances = margins(logits, scoring.threshold)
    order = count + distances[count:].argsort(kind="stable")
    for start in range(0, len(order), BLOCK_ROWS):
        rows = order[start : start + BLOCK_ROWS]
        scores[rows] = run(rows.tolist())
        count += len(rows)
        moves = np.ptp(scoring.logits(scores[rows]) - logits[rows], axis=1)
        if (moves < SAFE_SHARE * distances[rows]).all():
            break
    return scores, count
