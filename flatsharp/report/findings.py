"""Judging a claim by the size of its effects, one condition at a time. See docs/results.md."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from flatsharp.locations import WORDS
from flatsharp.report.names import unit_of
from flatsharp.report.statistics import ALPHA, PAIRS_FOR_AN_INTERVAL, pseudo_values
from flatsharp.report.text import MISSING, number

COLUMNS = [
    *("claim", "dataset", "model", "condition", "measure", "expected", "unit"),
    *("effect", "low", "high", "smallest", "seeds", "finding", "planned"),
]


@dataclass(frozen=True)
class Effect:
    """One comparison: a value for each seed, which for a ratio is its natural logarithm."""

    dataset: str
    model: str
    condition: str
    measure: str
    unit: str | None
    smallest: float  # the least effect that matters
    values: Sequence[float]
    testable: bool = True


def paired(treated: pd.DataFrame, control: pd.DataFrame, measure: str, name: str = "") -> Effect:
    """The runs of one condition against its control's. A seed that either lacks is dropped."""
    a, b = (runs.set_index("seed")[measure] for runs in (treated, control))
    if not (a.index.is_unique and b.index.is_unique):
        raise ValueError("runs are paired by seed, so each side must have one run for a seed")
    if measure == "disagreement":
        a, b = (pd.Series(pseudo_values(side), side.index) for side in (a, b))
    if (unit := unit_of(measure)) == "ratio":
        a, b = np.log(a.where(a > 0)), np.log(b.where(b > 0))
    first, smallest = treated.iloc[0], WORDS["smallest"].get(measure, WORDS["smallest"][unit])
    values = (a - b).dropna().tolist()
    return Effect(
        first.dataset, first.model, name or first.condition, measure, unit, smallest, values
    )


def judge(
    claim: str, effects: Iterable[Effect], expected: int = 1, planned: bool = False
) -> pd.DataFrame:
    """A row for each effect. Student's intervals hold jointly on each data set, by Bonferroni."""
    effects, rows = list(effects), []
    for each in effects:
        n, ratio = len(each.values), each.unit == "ratio"
        tail = ALPHA / 2 / sum(other.dataset == each.dataset for other in effects)
        mean = float(np.mean(each.values)) if n else math.nan
        half = stats.t.isf(tail, n - 1) * stats.sem(each.values) if n > 1 else math.nan
        if n < PAIRS_FOR_AN_INTERVAL or not each.testable:
            finding = "descriptive"
        elif abs(mean) + half < (math.log(each.smallest) if ratio else each.smallest):
            finding = "absent"
        elif abs(mean) > half:
            finding = "holds" if mean * expected > 0 else "reversed"
        else:
            finding = "undecided"
        ends = np.array([mean, mean - half, mean + half])
        with np.errstate(over="ignore"):
            ends = np.exp(ends) if ratio else ends
        names = (claim, each.dataset, each.model, each.condition, each.measure)
        rows.append((*names, expected, each.unit, *ends, each.smallest, n, finding, planned))
    return pd.DataFrame(rows, columns=COLUMNS)


def in_words(row: pd.Series) -> str:
    """A row's effect, with its interval if it has enough seeds: `×1.14 (1.02 to 1.27)`."""
    if math.isnan(row.effect):
        return MISSING
    lead = "×" if row.unit == "ratio" else "+" * bool(row.effect > 0)
    interval = f" ({number(row.low)} to {number(row.high)})"
    return lead + number(row.effect) + interval * bool(row.seeds >= PAIRS_FOR_AN_INTERVAL)


def granulated_kendall(runs: pd.DataFrame, x: str, y: str, settings: Sequence[str]) -> float:
    """Jiang et al.'s (2020) coefficient: Kendall's τ of the columns x and y among runs that differ
    in one setting alone, averaged over the other settings' values, and then over the settings."""
    runs, by_setting = runs.dropna(subset=[x, y]), []
    for varied in settings:
        others = [setting for setting in settings if setting != varied]
        groups = (g[[x, y]].to_numpy() for _, g in runs.groupby(others or (lambda _: 0)))
        pairs = ([np.sign(p - q).prod() for p, q in combinations(group, 2)] for group in groups)
        if taus := [np.mean(signs) for signs in pairs if signs]:
            by_setting.append(np.mean(taus))
    return float(np.mean(by_setting)) if by_setting else math.nan
