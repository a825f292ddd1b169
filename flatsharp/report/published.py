"""The paper's own numbers, from `paper/published.csv`."""

import numpy as np
import pandas as pd
from scipy import stats

from flatsharp.locations import SHIPPED
from flatsharp.report.findings import COLUMNS, smallest_effect
from flatsharp.report.names import RELIABILITY, SHARPNESS, unit_of
from flatsharp.report.statistics import ALPHA

SEEDS = 10


def published_numbers() -> pd.DataFrame:
    """A row for each number, with its mean and, where we know it, its SEM."""
    return pd.read_csv(SHIPPED / "paper" / "published.csv").fillna({"setting": ""})


def published_sweep(experiment: str) -> pd.DataFrame:
    """A sweep's means, as if they were the runs of one seed.

    Relative flatness is summed over batches there, so only its ratios compare with ours.
    """
    numbers = published_numbers().query("experiment == @experiment")
    setting, level = (numbers.setting.str.partition("=")[part] for part in (0, 2))
    means = numbers.assign(level=level.astype(float)).pivot_table("mean", "level", "metric")
    names = {"level": setting.iloc[0], "relative_flatness_summed": "relative_flatness"}
    return means.reset_index().rename(columns=names).assign(seed=0)


def published_effects() -> pd.DataFrame:
    """The effects of the paper's first table, in the form of `judge`'s rows.

    Its runs are unknown, so an interval is Student's for two unpaired means, by the delta method
    for a ratio. Its SEMs use the population σ, which is undone. Without them there is no interval.
    """
    numbers = published_numbers().replace("relative_flatness_summed", "relative_flatness")
    table = ["experiment", "dataset", "model"]
    numbers = numbers[(numbers[table] == numbers[table].iloc[0]).all(axis=1)]
    baseline, rows = numbers[numbers.condition == "baseline"].set_index("metric"), []
    for name, own in numbers[numbers.condition != "baseline"].groupby("condition", sort=False):
        own = own.set_index("metric")
        for measure in (m for m in (*SHARPNESS, *RELIABILITY) if m in own.index):
            means, errors = (
                np.array([t[c][measure] for t in (own, baseline)]) for c in ("mean", "sem")
            )
            if ratio := unit_of(measure) == "ratio":
                means, errors = np.log(means), errors / means
            error = np.hypot(*errors) * np.sqrt(SEEDS / (SEEDS - 1))
            ends = (
                means[0]
                - means[1]
                + stats.t.isf(ALPHA / 2, SEEDS - 1) * np.array([0, -error, error])
            )
            names = ("", own.dataset[measure], own.model[measure], name, measure)
            sizes = (*(np.exp(ends) if ratio else ends), smallest_effect(measure), SEEDS)
            rows.append(
                (
                    *names,
                    RELIABILITY.get(measure, 1),
                    unit_of(measure),
                    *sizes,
                    "descriptive",
                    False,
                )
            )
    return pd.DataFrame(rows, columns=COLUMNS)
