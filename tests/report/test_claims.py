import numpy as np
import pandas as pd
import pytest

from flatsharp.report.claims import cell, decide, paired_cells, sentence, trend_cells, verdict
from flatsharp.report.statistics import Result


def runs(factors, seeds=10):
    """Seeds differ far more than conditions do, so only a matched test can see an effect."""
    rng = np.random.default_rng(0)
    rows = [
        (condition, seed, 3.0**seed * factor * rng.lognormal(sigma=0.01))
        for condition, factor in ({"baseline": 1} | factors).items()
        for seed in range(seeds)
    ]
    return pd.DataFrame(rows, columns=["condition", "seed", "value"]).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ({"sam": 1.2, "augment": 1}, "supported"),
        ({"sam": 0.8, "augment": 1}, "contradicted"),
        ({"sam": 1.2, "augment": 0.8}, "mixed"),
        ({"sam": 1, "augment": 1}, "inconclusive"),
    ],
)
def test_the_four_verdicts(factors, expected):
    cells = decide(paired_cells(runs(factors), ["value"]))
    assert verdict(cells) == expected
    assert f"is {expected}." in sentence("C3", cells)
    assert ("Against:" in sentence("C3", cells)) == (expected in ("mixed", "contradicted"))


def test_a_claim_may_expect_a_fall():
    assert verdict(decide(paired_cells(runs({"sam": 0.8}), {"value": -1}))) == "supported"


def test_few_seeds_or_none_are_inconclusive():
    cells = decide(paired_cells(runs({"sam": 9}, seeds=3), ["value"]))
    assert verdict(cells) == verdict(decide([])) == "inconclusive"
    assert "only 3 pairs" in sentence("C3", cells)


def test_a_lost_run_is_counted_on_its_side():
    frame = runs({"sam": 2})
    frame.loc[(frame.condition == "sam") & (frame.seed == 4), "value"] = np.nan
    (found,) = paired_cells(frame, ["value"])
    assert (found["n_treated"], found["n_control"], found["n"]) == (9, 10, 9)
    assert found["effect"] == pytest.approx(np.log(2), abs=0.02)


def test_settings_are_pooled_pair_by_pair():
    small, large = runs({"sam": 2}, seeds=5), runs({"sam": 2}, seeds=5)
    frame = pd.concat([small.assign(rate=0.1), large.assign(rate=1.0, value=large.value * 1e6)])
    cells = decide(paired_cells(frame, ["value"], settings=["rate"]))
    assert (cells.n.item(), cells.outcome.item()) == (10, "for")


def test_benjamini_yekutieli_by_hand():
    cells = decide(
        cell("a", "m", +1, Result("Wilcoxon", 10, p=p, sign=1)) for p in (0.001, 0.02, 0.5, np.nan)
    )
    harmonic = 1 + 1 / 2 + 1 / 3
    assert list(cells.p_adjusted[:3]) == pytest.approx(
        [0.003 * harmonic, 0.03 * harmonic, 0.5 * harmonic]
    )
    assert list(cells.outcome) == ["for", "neither", "neither", "neither"]


@pytest.mark.parametrize(("slope", "expected"), [(1, "supported"), (-1, "contradicted")])
def test_three_seeds_decide_a_trend(slope, expected):
    rows = [(seed, rho, seed + slope * rho) for seed in range(3) for rho in (0.5, 0, 0.05, 0.25)]
    frame = pd.DataFrame(rows, columns=["seed", "rho", "value"])
    assert verdict(decide(trend_cells(frame, "rho", ["value"]))) == expected


def test_failed_runs_in_a_trend_are_named():
    rows = [(seed, rho, rho if rho < 5 else np.nan) for seed in range(3) for rho in range(6)]
    frame = pd.DataFrame(rows, columns=["seed", "rho", "value"])
    frame.loc[0, "value"] = np.nan
    text = sentence("C5", decide(trend_cells(frame, "rho", ["value"])))
    assert all(part in text for part in ("supported", "no run at 5", "2 of 3 seeds"))
