"""Which rows calibrate, which rank variants and which the gate alone sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from autotune.errors import InputError
from autotune.storage import digest

SEED = "split-1"
ENOUGH_UNLABELLED = 500
SEARCH_TAKES_ONE_IN = 3
CALIBRATION_ROWS = 128
DATA, UNLABELLED, HOLDOUT = range(3)  # the file that a row came from


@dataclass(frozen=True)
class Split:
    """Row indices, in an order of which any prefix is a random sample."""

    calibration: np.ndarray
    search: np.ndarray
    holdout: np.ndarray
    units: np.ndarray  # of every row; duplicates and groups share one

    def training(self, search_rows: int) -> np.ndarray:
        """The calibration rows, then all that are apart from the first `search_rows`."""
        used, spare = self.search[:search_rows], self.search[search_rows:]
        apart = spare[~np.isin(self.units[spare], self.units[used])]
        return np.concatenate([self.calibration, apart[~np.isin(apart, self.calibration)]])


def split_rows(
    keys: Sequence[str],
    files: np.ndarray,
    groups: Sequence[str | None],
    strata: np.ndarray,
    labelled: bool,
) -> Split:
    units = _units(keys, groups)
    # Ranks depend on the rows' content alone, not on their order in the file.
    ranks = pd.factorize(np.array([digest(SEED, key) for key in keys]), sort=True)[0]
    unit_ranks = pd.Series(ranks).groupby(units).transform("min").to_numpy()
    if (files == HOLDOUT).any():
        held = files == HOLDOUT
    else:
        held = files == DATA
        if np.sum(~np.isin(units, units[held])) < ENOUGH_UNLABELLED:
            held &= ~np.isin(units, _search_units(units[held], unit_ranks[held], strata[held]))
    order = np.lexsort((strata, ranks, _shuffled(unit_ranks)))
    free = order[~np.isin(units[order], units[held])]
    holdout = order[held[order]]
    if not len(free) or not len(holdout):
        raise InputError(
            "The data has too few distinct rows or groups to keep some apart for the final check."
        )
    spare = free[files[free] == UNLABELLED]
    search = free[files[free] == DATA] if labelled and len(spare) < ENOUGH_UNLABELLED else free
    return Split(*_take_calibration(free, search if len(search) else free, units), holdout, units)


def _units(keys: Sequence[str], groups: Sequence[str | None]) -> np.ndarray:
    by_key = pd.factorize(np.array(keys))[0]
    by_group = pd.factorize(np.array(groups, dtype=object))[0]
    grouped = by_group >= 0
    links = coo_array(
        (np.ones(grouped.sum()), (by_key[grouped], len(keys) + by_group[grouped])),
        shape=(2 * len(keys), 2 * len(keys)),
    )
    return np.asarray(connected_components(links, directed=False)[1][by_key])


def _shuffled(unit_ranks: np.ndarray) -> np.ndarray:
    """A large unit has a low smallest rank; this keeps it from always coming first."""
    distinct, positions = np.unique(unit_ranks, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[positions]


def _search_units(units: np.ndarray, ranks: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Every third unit along the classes, which also stratifies classes of one row."""
    table = pd.DataFrame({"stratum": strata, "rank": ranks}).groupby(units).min()
    return np.asarray(table.sort_values(["stratum", "rank"]).index[::SEARCH_TAKES_ONE_IN])


def _take_calibration(
    free: np.ndarray, search: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows that cannot rank go first; a third of those that can make up the rest."""
    unranked = free[~np.isin(units[free], units[search])]
    calibration = np.concatenate([unranked, search[: max(1, len(search) // 3)]])
    calibration = calibration[: max(CALIBRATION_ROWS, len(unranked))]
    apart = search[~np.isin(units[search], units[calibration])]
    return calibration, apart if len(apart) else search
