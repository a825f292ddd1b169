"""Judging a claim by the size of its effects, one condition at a time. See docs/results.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from flatsharp.locations import WORDS
from flatsharp.report.claims import with_controls
from flatsharp.report.names import unit_of
from flatsharp.report.statistics import ALPHA, PAIRS_FOR_AN_INTERVAL, pseudo_values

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


def smallest_effect(measure: str) -> float:
    return WORDS["smallest"].get(measure, WORDS["smallest"][unit_of(measure)])


def paired(treated: pd.DataFrame, control: pd.DataFrame, measure: str, name: str = "") -> Effect:
    """The runs of one condition against its control's. A seed that either lacks is dropped."""
    a, b = (runs.set_index("seed")[measure] for runs in (treated, control))
    if not (a.index.is_unique and b.index.is_unique):
        raise ValueError("runs are paired by seed, so each side must have one run for a seed")
    if measure == "disagreement":
        a, b = (pd.Series(pseudo_values(side), side.index) for side in (a, b))
    if (unit := unit_of(measure)) == "ratio":
        a, b = np.log(a.where(a > 0)), np.log(b.where(b > 0))
    first, smallest = treated.iloc[0], smallest_effect(measure)
    values = (a - b).dropna().tolist()
    return Effect(
        first.dataset, first.model, name or first.condition, measure, unit, smallest, values
    )


def against_controls(runs: pd.DataFrame, measure: str) -> list[Effect]:
    """Each condition's effect on a measure; none if the measure is not defined on this task."""
    defined = f"{measure}_left_out" not in runs or runs[f"{measure}_left_out"].isna().all()
    return [paired(a, b, measure) for _, a, b in with_controls(runs) if defined]


def by_level(runs: pd.DataFrame, setting: str, measure: str) -> list[Effect]:
    """The effect of each level of a setting, against the runs where it is zero."""
    control, levels = runs[runs[setting] == 0], runs[runs[setting] > 0].groupby(setting)
    return [paired(a, control, measure, f"{setting}={level:g}") for level, a in levels]


def judge(
    claim: str,
    effects: Iterable[Effect],
    expected: int | Mapping[str, int] = 1,
    planned: bool = False,
) -> pd.DataFrame:
    """A row for each effect. Student's intervals hold jointly on each data set, by Bonferroni.

    `expected` is the claimed direction, 1 or −1, or one for each measure.
    """
    effects, rows = list(effects), []
    for each in effects:
        sign = expected[each.measure] if isinstance(expected, Mapping) else expected
        n, ratio = len(each.values), each.unit == "ratio"
        tail = ALPHA / 2 / sum(other.dataset == each.dataset for other in effects)
        mean = float(np.mean(each.values)) if n else math.nan
        half = stats.t.isf(tail, n - 1) * stats.sem(each.values) if n > 1 else math.nan
        if n < PAIRS_FOR_AN_INTERVAL or not each.testable:
            finding = "descriptive"
        elif abs(mean) + half < (math.log(each.smallest) if ratio else each.smallest):
            finding = "absent"
        elif abs(mean) > half:
            finding = "holds" if mean * sign > 0 else "reversed"
        else:
            finding = "undecided"
        ends = np.array([mean, mean - half, mean + half])
        with np.errstate(over="ignore"):
            ends = np.exp(ends) if ratio else ends
        names = (claim, each.dataset, each.model, each.condition, each.measure)
        rows.append((*names, sign, each.unit, *ends, each.smallest, n, finding, planned))
    numbers = dict.fromkeys(["effect", "low", "high", "smallest"], float)
    types = numbers | {"expected": int, "seeds": int, "planned": bool}  # also with no rows
    return pd.DataFrame(rows, columns=COLUMNS).astype(types)


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of `judge` in the order of the shipped claims; any others come last."""
    order = {claim: index for index, claim in enumerate(WORDS["findings"])}
    return rows.sort_values("claim", key=lambda claims: claims.map(order), kind="stable")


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
