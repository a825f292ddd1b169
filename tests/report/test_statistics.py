from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flatsharp.report.statistics import (
    is_reversal,
    jackknife_test,
    paired_test,
    partial_correlation_test,
    pseudo_values,
    slope_test,
    trend_test,
    variance_explained,
)

generators = st.integers(0, 9999).map(np.random.default_rng)


@given(generators, st.integers(2, 9))
def test_wilcoxon_is_the_enumeration_of_signs(rng, n):
    a, b = rng.lognormal(0.5, size=n), rng.lognormal(size=n)
    differences = np.log(a) - np.log(b)
    ranks = stats.rankdata(np.abs(differences))
    null = np.abs(np.array(list(product([-1, 1], repeat=n))) @ ranks)
    result = paired_test(a, b, log=True)
    assert result.p == pytest.approx(np.mean(null >= abs(np.sign(differences) @ ranks)))
    assert result.effect == pytest.approx(differences.mean())
    assert result.low <= result.effect <= result.high if n >= 5 else np.isnan(result.low)


def test_degenerate_pairs():
    assert paired_test([0.5] * 10, [0.5] * 10).p == 1
    assert paired_test([2], [1]).p == 1
    assert np.isnan(paired_test([], []).p)
    assert paired_test([1, -1], [2, 2], log=True).test.endswith("difference")


@given(generators, st.integers(3, 8))
def test_pseudo_values_are_those_of_leaving_each_seed_out(rng, n):
    predictions = rng.integers(3, size=(n, 40))

    def mean_disagreement(rows):
        return np.mean([a != b for a, b in combinations(rows, 2)])

    others = [np.delete(predictions, i, axis=0) for i in range(n)]
    own = [np.mean(row != rest) for row, rest in zip(predictions, others, strict=True)]
    expected = [n * mean_disagreement(predictions) - (n - 1) * mean_disagreement(o) for o in others]
    assert pseudo_values(own) == pytest.approx(expected)


def test_the_jackknife_needs_three_seeds():
    assert np.isnan(pseudo_values([0.1, 0.1])).all()
    a, b = [0.1, 0.2, 0.15], [0.3, 0.35, 0.4]
    assert jackknife_test(a, b).p == pytest.approx(stats.ttest_rel(a, b).pvalue)
    assert jackknife_test(a, b).sign == -1


@given(generators)
def test_page_is_the_enumeration_of_orders_both_ways(rng):
    table, order = rng.normal(size=(3, 4)), np.arange(1, 5)
    one_seed = [order @ ranks for ranks in permutations(order)]
    null = np.array([sum(parts) for parts in product(one_seed, repeat=3)])
    found = stats.rankdata(table, axis=1).sum(0) @ order
    result = trend_test(table)
    assert result.p == pytest.approx(
        min(1, 2 * min(np.mean(null >= found), np.mean(null <= found)))
    )
    assert result.effect == pytest.approx(np.mean([stats.spearmanr(r, order)[0] for r in table]))


def test_a_flat_or_lone_seed_is_no_trend():
    assert trend_test(np.ones((3, 5))).p == 1
    assert np.isnan(trend_test([[1, 2, 3]]).p)


def test_partial_correlation_removes_a_common_cause():
    rng, blocks = np.random.default_rng(0), np.repeat(range(10), 6)
    cause, own, other = rng.normal(size=(3, 60))
    x, y = cause + own / 2, cause + other / 2
    r = stats.spearmanr(np.column_stack([x, y, cause]))[0]
    expected = (r[0, 1] - r[0, 2] * r[1, 2]) / np.sqrt((1 - r[0, 2] ** 2) * (1 - r[1, 2] ** 2))
    result = partial_correlation_test(x, y, cause, blocks)
    assert r[0, 1] > 0.6
    assert partial_correlation_test(x, y, cause, np.zeros(60)).effect == pytest.approx(expected)
    assert result.p > 0.05
    linked = partial_correlation_test(x, cause - own, cause, blocks)
    assert (linked.p < 0.001, linked.sign) == (True, -1)


def test_what_seeds_share_is_not_significant():
    rng, blocks = np.random.default_rng(1), np.repeat(range(10), 6)
    x, y, loss = (
        blocks + rng.normal(size=60) / 9,
        blocks + rng.normal(size=60) / 9,
        rng.normal(size=60),
    )
    result = partial_correlation_test(x, y, loss, blocks)
    assert stats.spearmanr(x, y)[0] > 0.9
    assert abs(result.effect) < 0.3
    assert result.p > 0.05


def test_differences_that_cancel_have_no_effect():
    treated, control = np.array([1, 1, 1]) / 1497, np.array([0, 0, 3]) / 1497
    assert paired_test(treated, control).effect == 0
    assert paired_test(treated * 1e-9, 0 * control).effect == pytest.approx(1e-9 / 1497, 1e-6, 0)


@given(st.integers(0, 999), st.integers(1, 4))
def test_a_slope_is_that_of_a_regression_with_an_intercept_for_each_group(seed, count):
    x, y = np.random.default_rng(seed).normal(size=(2, 20))
    groups = np.arange(20) % count
    design = np.column_stack([x, np.eye(count)[groups]])
    fit, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
    error = np.sqrt(squares / (19 - count) * np.linalg.inv(design.T @ design)[0, 0])
    found = slope_test(x, y, groups if count > 1 else None)
    assert (found.low, found.high) == pytest.approx(
        stats.t.interval(0.95, 19 - count, fit[0], error)
    )


def test_without_spread_there_is_no_slope():
    assert np.isnan(slope_test([0.1] * 3 + [0.7] * 3, range(6), [*"aaabbb"]).effect)
    assert np.isnan(slope_test([], []).effect)


@pytest.mark.parametrize(("within", "least", "most"), [(0, 0, 0.05), (-1, 0, 0), (1, 0.95, 1)])
def test_simpsons_paradox_is_flagged_where_it_is(within, least, most):
    """Six conditions whose means fall steeply, and ten seeds about each."""
    rng, groups, flags = np.random.default_rng(0), np.repeat(range(6), 10), []
    for _ in range(400):
        own, noise = 0.3 * rng.normal(size=(2, 60))
        x, y = groups + own, -groups + within * own + noise
        flags.append(is_reversal(slope_test(x, y), slope_test(x, y, groups)))
    assert least <= np.mean(flags) <= most


def test_variance_explained_is_of_the_logs_of_the_positive_pairs():
    x, y = np.random.default_rng(0).lognormal(size=(2, 9))
    runs = pd.DataFrame({"x": [*x, 0, 1], "y": [*y, 1, np.nan]})
    expected = stats.linregress(np.log(x), np.log(y)).rvalue ** 2
    assert variance_explained(runs, "x", "y") == pytest.approx(expected)
