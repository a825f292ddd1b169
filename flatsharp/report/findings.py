"""Paired effects, and the one rule that turns each into a finding. See docs/results.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from flatsharp.locations import CONDITIONS, WORDS
from flatsharp.report.names import unit_of

SEEDS_FOR_A_FINDING = 5
COLUMNS = [
    *("claim", "dataset", "model", "condition", "measure", "expected", "unit", "effect"),
    *("low", "high", "low_alone", "high_alone", "smallest", "seeds", "finding", "planned"),
    *("converged", "note"),
]


@dataclass(frozen=True)
class Effect:
    """One comparison: a value for each seed, which for a ratio is its natural logarithm."""

    dataset: str
    model: str
    condition: str
    measure: str
    unit: str | None  # "ratio", "difference" or "correlation"
    values: Sequence[float]
    note: str = ""  # why it can give no finding, if it cannot
    converged: bool = True  # every iteration behind the values
    foreseen: bool = True  # false for a condition of the user's own


def paired(treated: pd.DataFrame, control: pd.DataFrame, measure: str, name: str = "") -> Effect:
    """The runs of one condition against its control's. A seed that either lacks is dropped."""
    a, b = (runs.set_index("seed")[measure] for runs in (treated, control))
    if not (a.index.is_unique and b.index.is_unique):
        raise ValueError("runs are paired by seed, so each side must have one run for a seed")
    both, unit, note = pd.concat([treated, control]), unit_of(measure, treated), ""
    if measure == "disagreement":
        a, b = pseudo_values(a), pseudo_values(b)
    if at_chance(both[both[measure].notna()]).any():
        note = "a run stayed at chance on its training set"
    if unit == "ratio" and (both[measure] <= 0).any():  # the other seeds are no fair sample
        a, b, note = a[:0], b[:0], "there is no ratio, since some values are not above zero"
    values = (np.log(a) - np.log(b) if unit == "ratio" else a - b).dropna().tolist()
    first, foreseen = treated.iloc[0], set(both.condition) <= set(CONDITIONS)
    names = (first.dataset, first.model, name or first.condition, measure)
    return Effect(*names, unit, values, note, converged(both, measure), foreseen)


def against_controls(runs: pd.DataFrame, *measures: str) -> list[Effect]:
    """Each condition's effect on each of the measures that are defined on this task."""
    groups = runs[runs.condition != runs.control].groupby(["condition", "control"], sort=False)
    return [
        paired(treated, runs[runs.condition == control], measure)
        for measure in measures
        if f"{measure}_left_out" not in runs or runs[f"{measure}_left_out"].isna().all()
        for (_, control), treated in groups
    ]


def by_level(runs: pd.DataFrame, setting: str, *measures: str) -> list[Effect]:
    """The effect of each level of a setting, against the runs where it is zero."""
    control, levels = runs[runs[setting] == 0], runs[runs[setting] > 0].groupby(setting)
    return [paired(a, control, m, f"{setting}={x:g}") for m in measures for x, a in levels]


def sam_alone(runs: pd.DataFrame, controls: pd.DataFrame, *measures: str) -> list[Effect]:
    """Each SAM condition of `runs`, against the one in `controls` that lacks only SAM."""
    same = ["augment", "weight_decay", "optimiser", "criterion", "criterion_options", "width"]
    same += ["learning_rate", "momentum", "batch_size", "schedule", "label_noise"]
    pairs = []
    for _, treated in runs[runs.rho > 0].groupby("condition", sort=False):
        twins = controls[controls.rho == 0].merge(treated[same].drop_duplicates(), on=same)
        pairs.append((treated, twins[twins.condition.isin(twins.condition[:1])]))
    return [paired(*pair, measure) for measure in measures for pair in pairs]


def judge(
    claim: str,
    effects: Iterable[Effect],
    expected: int | Mapping[str, int] = 1,
    planned: bool = False,
) -> pd.DataFrame:
    """A row for each effect, with Student's 95% intervals and its finding.

    `low` and `high` hold jointly over the effects on one data set, by Bonferroni, and decide.
    `low_alone` and `high_alone` are the plain interval. `expected` is the claimed direction, 1 or
    −1, or one for each measure. `planned` says that the rule is older than the runs.
    """
    effects, rows = list(effects), []
    for each in effects:
        sign = expected[each.measure] if isinstance(expected, Mapping) else expected
        n, ratio = len(each.values), each.unit == "ratio"
        cells = sum(other.dataset == each.dataset for other in effects)
        mean = float(np.mean(each.values)) if n else math.nan
        error = stats.sem(each.values) if n > 1 else math.nan
        joint, alone = stats.t.isf([0.025 / cells, 0.025], n - 1) * error
        smallest = WORDS["smallest"].get(each.measure, WORDS["smallest"][each.unit])
        if n < SEEDS_FOR_A_FINDING or each.note:
            finding = "descriptive"
        elif abs(mean) + joint < (math.log(smallest) if ratio else smallest):
            finding = "absent"
        elif abs(mean) > joint:
            finding = "holds" if mean * sign > 0 else "reversed"
        else:
            finding = "undecided"
        ends = mean + np.array([0, -joint, joint, -alone, alone])
        with np.errstate(over="ignore"):
            sizes = ("ratio", *np.exp(ends)) if ratio else ("difference", *ends)
        names = (claim, each.dataset, each.model, each.condition, each.measure)
        standing = (finding, planned and each.foreseen, each.converged, each.note)
        rows.append((*names, sign, *sizes, smallest, n, *standing))
    numbers = dict.fromkeys(["effect", "low", "high", "low_alone", "high_alone", "smallest"], float)
    return pd.DataFrame(rows, columns=COLUMNS).astype(numbers | {"seeds": int})


def at_chance(runs: pd.DataFrame) -> pd.Series:
    """Which runs' training accuracy is within three standard errors of always giving one class."""
    runs = runs.reindex(columns=["train_accuracy", "train_examples", "chance"]).astype(float)
    error = np.sqrt(runs.chance * (1 - runs.chance) / runs.train_examples)
    return runs.train_accuracy < np.minimum(runs.chance + 3 * error, (runs.chance + 1) / 2)


def converged(runs: pd.DataFrame, measure: str) -> bool:
    """Whether every iteration behind a column's values converged."""
    return f"{measure}_converged" not in runs or bool(runs[f"{measure}_converged"].dropna().all())


def pseudo_values(disagreement: pd.Series) -> pd.Series:
    """Jackknife pseudo-values of the mean pairwise disagreement; NaN under three seeds.

    With r_i a seed's mean disagreement with the others and m their mean, leaving seed i out gives
    (n·m − 2·r_i)/(n − 2), so its pseudo-value is m + 2·(n − 1)/(n − 2)·(r_i − m).
    """
    n, mean = disagreement.count(), disagreement.mean()
    return mean + (2 * (n - 1) / (n - 2) if n > 2 else math.nan) * (disagreement - mean)
