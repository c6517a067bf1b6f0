from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from autotune.tuning import pareto
from tests.figures import goal, scored


def dominates(first, second):
    return first != second and all(a <= b for a, b in zip(first, second, strict=True))


def cost(result):
    return result.measurement.timing.mean_ms


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), max_size=25))
def test_the_front_is_exactly_the_undominated_points(points):
    expected = [point for point in points if not any(dominates(other, point) for other in points)]
    assert pareto.pareto_front(points, lambda point: point) == sorted(expected)


@given(st.lists(st.builds(scored, st.floats(0.1, 20), st.floats(0, 1)), max_size=25))
def test_finalists_get_riskier_and_faster(results):
    chosen = pareto.finalists(results, cost, ceiling=10, allowed_loss=0.01, most=3)
    assert sum(not each.quality.exact for each in chosen) <= 3
    assert all(cost(each) < 10 for each in chosen)
    assert bool(chosen) or all(cost(each) > 7 for each in results)
    for safer, riskier in pairwise(chosen):
        assert safer.quality.risk < riskier.quality.risk
        assert cost(safer) > cost(riskier)


def test_the_front_leaves_out_what_breaks_a_limit_or_has_no_hope():
    good = scored(2, 0.1)
    results = [good, scored(1, 0.5, kept=0.9), scored(1, memory_mb=900), scored(3, 0.2)]
    assert pareto.study_front(results, goal(memory_mb=500)) == [good]
