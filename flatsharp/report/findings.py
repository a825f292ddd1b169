"""Paired effects, and the one rule that turns each into a finding. See docs/results.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from flatsharp.curves.pairing import estimate, has_ratio, mean_and_margin, paired_changes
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
    """One comparison of a condition with its control, which `judge` turns into a finding.

    Attributes:
        dataset: The data set of the runs.
        model: Their model.
        condition: What the comparison is called.
        measure: The column that is compared.
        unit: "ratio", "difference" or "correlation".
        values: One for each seed. That of a ratio is its natural logarithm.
        note: Why it can give no finding, if it cannot.
        converged: Whether every iteration behind the values converged.
        foreseen: False for a condition of the user's own, which no claim pre-specified.
    """

    dataset: str
    model: str
    condition: str
    measure: str
    unit: str | None
    values: Sequence[float]
    note: str = ""
    converged: bool = True
    foreseen: bool = True


def paired(treated: pd.DataFrame, control: pd.DataFrame, measure: str, name: str = "") -> Effect:
    """The runs of one condition against its control's. A seed that either lacks is dropped.

    Args:
        treated: A row for each seed, with `dataset`, `model`, `condition`, `seed` and the measure.
        control: The same for the control.
        measure: The column to compare, in that measure's unit.
        name: What to call the comparison. By default it is the treated condition.

    Returns:
        The `Effect`, for `judge`.
    """
    treated_values = treated.set_index("seed")[measure]
    control_values = control.set_index("seed")[measure]
    if not (treated_values.index.is_unique and control_values.index.is_unique):
        raise ValueError("runs are paired by seed, so each side must have one run for a seed")
    if measure == "disagreement":
        treated_values = pseudo_values(treated_values)
        control_values = pseudo_values(control_values)

    both = pd.concat([treated, control])
    unit = unit_of(measure, treated)
    note = ""
    if unit == "ratio" and not has_ratio(treated_values, control_values):
        note = "there is no ratio, since some values are not above zero"
    elif at_chance(both[both[measure].notna()]).any():
        note = "a run stayed at chance on its training set"

    first = treated.iloc[0]
    return Effect(
        dataset=first.dataset,
        model=first.model,
        condition=name or first.condition,
        measure=measure,
        unit=unit,
        values=paired_changes(treated_values, control_values, ratio=unit == "ratio"),
        note=note,
        converged=converged(both, measure),
        foreseen=set(both.condition) <= set(CONDITIONS),
    )


def against_controls(runs: pd.DataFrame, *measures: str) -> list[Effect]:
    """Compare each condition with its own control.

    Args:
        runs: Rows of `study.results` for one data set and model, with the controls among them.
        *measures: The columns to compare. One that is not defined on this task is passed over.

    Returns:
        An `Effect` for each measure and condition, for `judge`.
    """
    groups = runs[runs.condition != runs.control].groupby(["condition", "control"], sort=False)
    return [
        paired(treated, runs[runs.condition == control], measure)
        for measure in measures
        if f"{measure}_left_out" not in runs or runs[f"{measure}_left_out"].isna().all()
        for (_, control), treated in groups
    ]


def by_level(runs: pd.DataFrame, setting: str, *measures: str) -> list[Effect]:
    """Compare each level of a swept setting with the runs where it is zero.

    Args:
        runs: Rows of `study.results` for one sweep.
        setting: The column that is swept, such as "rho".
        *measures: The columns to compare.

    Returns:
        An `Effect` for each measure and level, named like "rho=0.05", for `judge`.
    """
    control = runs[runs[setting] == 0]
    levels = runs[runs[setting] > 0].groupby(setting)
    return [
        paired(treated, control, measure, name=f"{setting}={level:g}")
        for measure in measures
        for level, treated in levels
    ]


def sam_alone(runs: pd.DataFrame, controls: pd.DataFrame, *measures: str) -> list[Effect]:
    """Compare each SAM condition with the condition that lacks only SAM.

    Args:
        runs: Rows of `study.results`. Those with a radius are compared.
        controls: The rows in which to find their partners, such as `runs` itself.
        *measures: The columns to compare.

    Returns:
        An `Effect` for each measure and SAM condition, for `judge`.
    """
    same = ["augment", "weight_decay", "optimiser", "criterion", "criterion_options", "width"]
    same += ["learning_rate", "momentum", "batch_size", "schedule", "label_noise"]
    pairs = []
    for _, treated in runs[runs.rho > 0].groupby("condition", sort=False):
        twins = controls[controls.rho == 0].merge(treated[same].drop_duplicates(), on=same)
        first_condition = twins.condition.head(1)  # two conditions may have the same settings
        pairs.append((treated, twins[twins.condition.isin(first_condition)]))
    return [paired(*pair, measure) for measure in measures for pair in pairs]


def granulated_kendall(
    runs: pd.DataFrame, settings: Sequence[str], measure: str, varied: Sequence[str] = ()
) -> Effect:
    """Each seed's granulated Kendall coefficient of a measure with the generalisation gap.

    This is the rank correlation among runs that differ in one setting alone, averaged over the
    other settings' values, and then over the settings (Jiang et al., 2020).

    Args:
        runs: A row for each seed and point of a grid. A row that lacks the measure or
            `generalisation_gap` is passed over.
        settings: The columns that span the grid.
        measure: The column to correlate with the gap.
        varied: The settings to average over; by default, all of them.

    Returns:
        The `Effect`, for `judge`. A seed without two runs to compare is dropped.
    """
    columns = [measure, "generalisation_gap"]
    coefficients = []
    for _, of_seed in runs.dropna(subset=columns).groupby("seed"):
        by_setting = []
        for free in varied or settings:
            held = ["seed", *(setting for setting in settings if setting != free)]
            groups = [alike[columns].to_numpy() for _, alike in of_seed.groupby(held)]
            taus = [_kendall_tau(points) for points in groups if len(points) > 1]
            if taus:
                by_setting.append(np.mean(taus))
        if by_setting:
            coefficients.append(float(np.mean(by_setting)))

    first = runs.iloc[0]
    names = first.dataset, first.model, "grid", measure
    return Effect(*names, "correlation", coefficients, converged=converged(runs, measure))


def _kendall_tau(points: np.ndarray) -> float:
    """The share of pairs of (x, y) points whose orders agree, less the share that disagree."""
    return float(np.mean([np.sign(a - b).prod() for a, b in combinations(points, 2)]))


def judge(
    claim: str,
    effects: Iterable[Effect],
    expected: int | Mapping[str, int] = 1,
    planned: bool = False,
) -> pd.DataFrame:
    """A row for each effect, with Student's 95% intervals and its finding.

    Args:
        claim: The claim's id, such as "C17".
        effects: The claim's comparisons, as `paired` gives them.
        expected: The claimed direction, 1 or −1, or a dict with one for each measure.
        planned: Whether the claim and its rule were pre-specified.

    Returns:
        The columns of `findings.csv`. `claim`, `dataset`, `model`, `condition`, `measure`,
        `expected` and `unit` name the comparison. `effect` is its size. `low` and `high` hold
        jointly over the effects on one data set, by Bonferroni's correction, and decide the
        `finding`. `low_alone` and `high_alone` are the plain interval. `smallest` is the smallest
        effect that matters, and `seeds` the number of pairs. `planned`, `converged` and `note`
        qualify the finding.
    """
    effects = list(effects)
    rows = []
    for each in effects:
        sign = expected[each.measure] if isinstance(expected, Mapping) else expected
        ratio = each.unit == "ratio"
        comparisons = sum(other.dataset == each.dataset for other in effects)
        effect, low, high = estimate(each.values, ratio, comparisons)
        _, low_alone, high_alone = estimate(each.values, ratio)
        smallest = WORDS["smallest"].get(each.measure, WORDS["smallest"][each.unit])
        rows.append(
            {
                "claim": claim,
                "dataset": each.dataset,
                "model": each.model,
                "condition": each.condition,
                "measure": each.measure,
                "expected": sign,
                "unit": "ratio" if ratio else "difference",
                "effect": effect,
                "low": low,
                "high": high,
                "low_alone": low_alone,
                "high_alone": high_alone,
                "smallest": smallest,
                "seeds": len(each.values),
                "finding": _finding(each, sign, smallest, comparisons),
                "planned": planned and each.foreseen,
                "converged": each.converged,
                "note": each.note,
            }
        )
    numbers = dict.fromkeys(["effect", "low", "high", "low_alone", "high_alone", "smallest"], float)
    return pd.DataFrame(rows, columns=COLUMNS).astype(numbers | {"seeds": int})


def _finding(effect: Effect, sign: int, smallest: float, comparisons: int) -> str:
    """The first of the findings that applies, by the joint interval."""
    if len(effect.values) < SEEDS_FOR_A_FINDING or effect.note:
        return "descriptive"
    mean, margin = mean_and_margin(effect.values, comparisons)
    negligible = math.log(smallest) if effect.unit == "ratio" else smallest
    if abs(mean) + margin < negligible:
        return "absent"
    if abs(mean) > margin:
        return "holds" if mean * sign > 0 else "reversed"
    return "undecided"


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
