import numpy as np
import pytest
from scipy import stats

from flatsharp.report.published import published_effects, published_sweep


def test_the_published_effects_and_their_intervals():
    rows = published_effects().set_index(["condition", "measure"])
    gain, sharper = rows.loc["sam", "test_accuracy"], rows.loc["sam", "relative_flatness"]
    assert (gain.effect, sharper.effect) == pytest.approx((0.794 - 0.720, 75.093 / 34.607))

    def runs(mean, sem, size):  # the population σ of ten runs gave that SEM
        return np.random.default_rng(round(mean)).normal(mean, sem * np.sqrt(10 / 9), size)

    spread = np.log(runs(75.093, 1.693, 10**5) / runs(34.607, 0.757, 10**5)).std()
    half = stats.t.ppf(0.975, 9) * spread
    assert np.log(sharper.high / sharper.effect) == pytest.approx(half, rel=0.02)
    assert np.isnan(rows.low["augment_sam", "test_accuracy"])  # no SEM is known


def test_a_sweep_starts_at_zero():
    sweep = published_sweep("rho_sweep")
    assert list(sweep.rho) == [0, 0.0025, 0.005, 0.025, 0.05, 0.25, 0.5]
    assert sweep.relative_flatness[0] == 34.607
