"""One-sided 95% lower bounds on the share of the original's score that a variant keeps.

A bound is a function of `growth`: what it would be with that many times the rows.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, stats

CONFIDENCE = 0.95
JACKKNIFE_BLOCKS = 40
# A fault that hits 3 rows in n goes unseen in 5% of samples of n: the rule of three.
UNSEEN_ROWS = 3
MAX_GROWTH = 1000

Bound = Callable[[float], float]
_Z = float(stats.norm.ppf(CONFIDENCE))


def score_test_bound(variant_right: np.ndarray, original_right: np.ndarray) -> Bound:
    """Inverts the Nam-Blackwelder test of a ratio of paired proportions."""
    variant, original = variant_right.mean(), original_right.mean()
    gained = (variant_right & ~original_right).mean()
    lost = (original_right & ~variant_right).mean()
    either = (variant_right | original_right).mean()

    def surplus(ratio: float, rows: float) -> float:
        """Positive where a true ratio this low is ruled out."""
        root = math.sqrt((variant - ratio**2 * original) ** 2 + 4 * ratio**2 * gained * lost)
        null_gained = (ratio**2 * (original + 2 * gained) - variant + root) / (
            2 * ratio * (ratio + 1)
        )
        null_lost = ratio * null_gained + (1 - ratio) * either
        deviation = math.sqrt(max(ratio * (null_gained + null_lost) * rows, 0))
        return float(rows * (variant - ratio * original) - 0.5 - _Z * deviation)

    def bound(growth: float) -> float:
        rows, lowest = len(variant_right) * growth, 1e-3
        if not original or surplus(lowest, rows) <= 0:
            return 0.0
        return float(optimize.brentq(surplus, lowest, variant / original, args=(rows,)))

    return bound


def jackknife_bound(
    variant: Callable[[np.ndarray], float],
    original: Callable[[np.ndarray], float],
    units: np.ndarray,
    support: float,
) -> Bound:
    """For any metric, and for rows that are not independent.

    No resampling shows a fault that the sample missed, so the bound also allows for a few of the
    `support` units that carry the score being ruined.
    """
    blocks = np.unique(units, return_inverse=True)[1] % JACKKNIFE_BLOCKS
    count = int(blocks.max()) + 1
    if count < 2:
        return lambda growth: 0.0

    def kept(rows: np.ndarray) -> float:
        return variant(rows) / max(original(rows), 1e-12)

    estimate = kept(np.arange(len(units)))
    left_out = [kept(np.flatnonzero(blocks != block)) for block in range(count)]
    margin = stats.t.ppf(CONFIDENCE, count - 1) * math.sqrt((count - 1) * np.var(left_out))
    return lambda growth: float(
        estimate - margin / math.sqrt(growth) - UNSEEN_ROWS / (max(support, 1) * growth)
    )


def growth_needed(bound: Bound, target: float) -> float | None:
    """How many times the rows would lift the bound to the target, were they like these."""
    if bound(MAX_GROWTH) <= target:
        return None
    return float(optimize.brentq(lambda growth: bound(growth) - target, 1, MAX_GROWTH))
