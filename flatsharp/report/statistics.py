"""The study's tests. Each gives an effect and a two-sided p, or NaN where seeds are too few."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats

ALPHA = 0.05
PAIRS_FOR_AN_INTERVAL = 5
RESAMPLES = 9999
PAIRED, TREND = ("Wilcoxon, difference", "Wilcoxon, log ratio"), "Page, mean rank correlation"

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Result:
    test: str
    n: int
    effect: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    sign: int = 0  # the direction that the test statistic points in


def paired_test(treated: ArrayLike, control: ArrayLike, log: bool = False) -> Result:
    """Wilcoxon's signed-rank test. The effect is the mean difference, of natural logs if `log`."""
    a, b = np.asarray(treated, float), np.asarray(control, float)
    log = log and bool((a > 0).all() and (b > 0).all())
    differences = np.log(a / b) if log else a - b
    # Differences that are equal but for rounding, as accuracies' often are, must rank as ties.
    differences = np.array([float(f"{value:.12g}") for value in differences])
    name, n = PAIRED[log], len(differences)
    if n == 0:
        return Result(name, 0)
    low = high = effect = float(differences.mean())
    if n < PAIRS_FOR_AN_INTERVAL:
        low = high = math.nan
    elif np.ptp(differences) > 0:
        resampled = stats.bootstrap(
            (differences,), np.mean, n_resamples=RESAMPLES, method="percentile", rng=0
        )
        low, high = map(float, resampled.confidence_interval)
    moved = differences[differences != 0]
    p = float(stats.wilcoxon(moved).pvalue) if len(moved) > 1 else 1.0
    sign = int(np.sign(np.sign(moved) @ stats.rankdata(np.abs(moved))))
    noise = 1e-11 * np.abs(differences).max()  # what that rounding leaves of an exact zero
    effect, low, high = (0.0 if abs(value) < noise else value for value in (effect, low, high))
    return Result(name, n, effect, low, high, p, sign)


def pseudo_values(disagreement: ArrayLike) -> Array:
    """Jackknife pseudo-values of the mean pairwise disagreement; NaN under three seeds.

    With r_i a seed's mean disagreement with the others and m their mean, leaving seed i out gives
    (n·m − 2·r_i)/(n − 2), so its pseudo-value is m + 2·(n − 1)/(n − 2)·(r_i − m).
    """
    values = np.asarray(disagreement, float)
    n = int(np.isfinite(values).sum())
    if n < 3:
        return np.full_like(values, math.nan)
    mean = np.nanmean(values)
    return mean + 2 * (n - 1) / (n - 2) * (values - mean)


def jackknife_test(treated: ArrayLike, control: ArrayLike) -> Result:
    """Student's t on the differences of matched pseudo-values."""
    differences = np.asarray(treated, float) - np.asarray(control, float)
    name, n = "jackknife, difference", len(differences)
    if n < 3:
        return Result(name, n)
    effect = float(differences.mean())
    if np.ptp(differences) < 1e-12:  # no spread to judge the effect by
        return Result(name, n, effect)
    test = stats.ttest_1samp(differences, 0)
    low, high = test.confidence_interval() if n >= PAIRS_FOR_AN_INTERVAL else (math.nan, math.nan)
    return Result(name, n, effect, low, high, float(test.pvalue), int(np.sign(effect)))


def trend_test(blocks: ArrayLike) -> Result:
    """Page's test on seeds × ordered levels, both ways at α/2, which doubles the smaller p.

    The effect is the mean over seeds of Spearman's correlation with the order.
    """
    table = np.asarray(blocks, float)
    (n, levels), name = table.shape, TREND
    if n == 0 or levels < 3:
        return Result(name, n)
    order = np.arange(levels) - (levels - 1) / 2
    effect = float((stats.rankdata(table, axis=1) @ order).mean() / (order @ order))
    if n < 2:
        return Result(name, n, effect)
    p = stats.page_trend_test(table if effect > 0 else table[:, ::-1]).pvalue
    return Result(name, n, effect, p=min(1.0, 2 * float(p)), sign=int(np.sign(effect)))


def variance_explained(runs: pd.DataFrame, x: str, y: str) -> float:
    """R² of a straight line through the logarithms of two columns; NaN under three runs."""
    logs = np.log(runs[[x, y]].where(runs[[x, y]] > 0).dropna())
    return float(logs.corr().iloc[0, 1] ** 2) if len(logs) > 2 else math.nan


def slope_test(x: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Result:
    """The least-squares slope of y on x, with Student's interval. Each of `groups` has its own
    intercept, so the slope is then the one within them."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    names, index = np.unique(np.zeros(len(x)) if groups is None else groups, return_inverse=True)
    dx, dy = (v - (np.bincount(index, v) / np.bincount(index))[index] for v in (x, y))
    name, n, free = "least squares, slope", len(x), len(x) - len(names) - 1
    if free < 1 or dx @ dx <= 1e-24 * (x @ x):
        return Result(name, n)
    slope = float(dx @ dy / (dx @ dx))
    half = stats.t.isf(ALPHA / 2, free) * math.sqrt(
        np.sum((dy - slope * dx) ** 2) / free / (dx @ dx)
    )
    return Result(name, n, slope, slope - half, slope + half, sign=int(np.sign(slope)))


def is_reversal(pooled: Result, within: Result) -> bool:
    """Simpson's paradox: both intervals exclude zero, on opposite sides."""
    return bool(pooled.high < 0 < within.low or within.high < 0 < pooled.low)


def partial_correlation_test(
    x: ArrayLike, y: ArrayLike, given: ArrayLike, blocks: ArrayLike
) -> Result:
    """Spearman's correlation of x and y given a third variable, taken and permuted within blocks.

    The blocks' means are regressed out with that variable. Otherwise a slope fitted across blocks
    would leave x and y with a common term inside them, which passes for a link.
    """
    names, blocks = np.unique(np.asarray(blocks), return_inverse=True)
    name, n = "partial Spearman", len(names)
    if len(blocks) < n + 3:
        return Result(name, n)
    ranks = np.column_stack([stats.rankdata(x), stats.rankdata(y)])
    design = np.column_stack([np.eye(n)[blocks], stats.rankdata(given)])
    a, b = (ranks - design @ np.linalg.lstsq(design, ranks, rcond=None)[0]).T
    if min(a @ a, b @ b) < 1e-9:  # nothing is left to explain
        return Result(name, n)
    shuffled, rng = np.tile(a, (RESAMPLES, 1)), np.random.default_rng(0)
    for block in range(n):
        shuffled[:, blocks == block] = rng.permuted(shuffled[:, blocks == block], axis=1)
    p = (np.sum(np.abs(shuffled @ b) >= abs(a @ b) - 1e-9) + 1) / (RESAMPLES + 1)
    effect = float(np.corrcoef(a, b)[0, 1])
    return Result(name, n, effect, p=float(p), sign=int(np.sign(a @ b)))
