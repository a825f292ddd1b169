"""The rule for findings: against SciPy, and by simulation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flatsharp.report.findings import Effect, granulated_kendall, judge, paired
from flatsharp.report.sentences import in_words


def effect(values, dataset="d", unit="ratio", smallest=1.25, **more):
    return Effect(dataset, "m", "c", "measure", unit, smallest, list(values), **more)


def runs(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(seed=frame.index, dataset="d", model="m", condition="c")


@given(st.integers(0, 999), st.integers(1, 5))
def test_the_interval_is_students_on_the_logs_shared_out_within_a_data_set(seed, cells):
    a, b = np.random.default_rng(seed).lognormal(size=(2, 8))
    one = paired(runs(fisher_rao=a)[::-1], runs(fisher_rao=b), "fisher_rao")
    row = judge("C", [one] * cells + [effect([0, 1], "another")]).iloc[0]
    interval = stats.ttest_rel(np.log(a), np.log(b)).confidence_interval(1 - 0.05 / cells)
    assert (row.low, row.high) == pytest.approx(np.exp(interval))
    assert row.effect == pytest.approx(stats.gmean(a / b))


@pytest.mark.parametrize(
    ("mean", "spread", "seeds", "expected", "finding"),
    [
        (1.0, 0.01, 4, 1, "descriptive"),
        (0.1, 0.01, 10, 1, "absent"),  # certain, but too small to matter
        (0.22, 0.05, 10, 1, "holds"),
        (1.0, 0.1, 5, -1, "reversed"),
        (-1.0, 0.1, 5, -1, "holds"),
        (0.1, 1.0, 10, 1, "undecided"),
    ],
)
def test_the_first_finding_that_applies(mean, spread, seeds, expected, finding):
    values = mean + spread * np.linspace(-1, 1, seeds)
    row = judge("C", [effect(values)], expected).iloc[0]
    assert row.finding == finding
    assert ("to" in in_words(row)) == (seeds >= 5)
    assert judge("C", [effect(values, testable=False)]).finding[0] == "descriptive"


def test_units_and_missing_seeds():
    a = runs(test_accuracy=[0.5, 0.6, np.nan], corruption_accuracy=[50, 60, 70])
    b = runs(test_accuracy=[0.4, 0.4, 0.4], corruption_accuracy=[40, 40, 40])
    found = judge("C", [paired(a, b, "test_accuracy"), paired(a, b[:0], "corruption_accuracy")])
    assert (list(found.smallest), list(found.seeds)) == ([0.02, 2], [2, 0])
    assert list(map(in_words, (row for _, row in found.iterrows()))) == ["+15.0 points", "–"]


def studies(true_ratio, count, rng):
    """Five conditions share one baseline, and seeds differ by more than the smallest effect."""
    logs = rng.normal(size=(count, 1, 10)) + 0.2 * rng.normal(size=(count, 6, 10))
    ratios = logs[:, 1:] - logs[:, :1] + np.log(true_ratio)
    found = [judge("C", map(effect, study)).finding for study in ratios]
    return pd.DataFrame(found)


def test_with_no_true_effect_about_one_study_in_twenty_finds_one():
    found = studies(1, 600, np.random.default_rng(0))
    share = found.isin(["holds", "reversed"]).any(axis=1).mean()
    assert 0.01 < share < 0.05 + 2 * np.sqrt(0.05 * 0.95 / 600)


def test_twice_the_smallest_effect_is_found():
    found = studies(1.25**2, 100, np.random.default_rng(1))
    assert (found == "holds").mean(axis=None) > 0.9
    assert not found.isin(["reversed", "absent"]).any(axis=None)


@given(st.integers(0, 999))
def test_granulated_kendall_averages_tau_along_each_axis(seed):
    x, y = np.random.default_rng(seed).normal(size=(2, 3, 4))
    grid = pd.DataFrame(
        [(i, j, 0, x[i, j], y[i, j]) for i, j in np.ndindex(3, 4)], columns=[*"abcxy"]
    )
    along = [
        np.mean([stats.kendalltau(p, q).statistic for p, q in zip(*pair, strict=True)])
        for pair in ((x, y), (x.T, y.T))
    ]
    assert granulated_kendall(grid, "x", "y", [*"abc"]) == pytest.approx(np.mean(along))
