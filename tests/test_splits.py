import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from autotune.errors import InputError
from autotune.workload.splits import DATA, HOLDOUT, UNLABELLED, split_rows

# An input, its file, its group and its class.
tables = st.lists(
    st.tuples(
        st.integers(0, 60).map(str),
        st.sampled_from([DATA, DATA, UNLABELLED]),
        st.none() | st.integers(0, 40).map(str),
        st.integers(0, 2),
    ),
    min_size=8,
    max_size=80,
)


def split(table):
    keys, files, groups, strata = zip(*table, strict=True)
    return split_rows(keys, np.array(files), groups, np.array(strata), labelled=True)


def split_if_possible(table):
    try:
        return split(table)
    except InputError:
        assume(False)


@given(tables)
def test_no_holdout_input_or_group_reaches_the_search(table):
    parts = split_if_possible(table)
    seen = [*parts.calibration, *parts.search]
    for field in (0, 2):
        assert {table[row][field] for row in seen} & {
            table[row][field] for row in parts.holdout
        } <= {None}
    assert all(table[row][1] == DATA for row in parts.holdout)


@given(tables, st.randoms())
def test_the_order_of_the_file_does_not_matter(table, random):
    shuffled = random.sample(table, len(table))
    first, second = split_if_possible(table), split_if_possible(shuffled)
    assert [table[row][0] for row in first.holdout] == [shuffled[row][0] for row in second.holdout]


def rows(count, file, start=0, classes=lambda row: 0):
    return [(str(row), file, None, classes(row)) for row in range(start, start + count)]


def test_the_search_takes_a_third_of_each_class():
    table = rows(900, DATA, classes=lambda row: int(row < 30))
    parts = split(table)
    assert len(parts.holdout) == 600
    assert sum(table[row][3] for row in parts.holdout) == 20
    assert not set(parts.calibration) & set(parts.search)


def test_with_enough_unlabelled_rows_the_gate_gets_every_label():
    assert len(split(rows(300, DATA) + rows(500, UNLABELLED, start=300)).holdout) == 300
    # Repeats of labelled rows do not count.
    assert len(split(rows(300, DATA) + rows(500, UNLABELLED)).holdout) == 200


def test_a_holdout_file_is_the_holdout():
    parts = split(rows(100, DATA) + rows(50, HOLDOUT, start=90))
    assert sorted(parts.holdout) == list(range(100, 150))
    assert max([*parts.search, *parts.calibration]) < 90


def test_one_distinct_row_is_too_few():
    with pytest.raises(InputError, match="too few"):
        split(rows(1, DATA) * 20)
