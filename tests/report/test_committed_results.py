"""What the notebooks computed for `laptop`, computed again from its runs in other ways."""

import json
import math
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

LAPTOP = Path(__file__).parents[2] / "paper" / "laptop"


def read(name):
    return pd.read_csv(LAPTOP / f"{name}.csv")


def test_replications_are_set_beside_the_committed_findings():
    pd.testing.assert_frame_equal(read("records/findings"), read("findings"))


def test_the_effects_at_equal_loss():
    minima = read("minima").query("arm == 'conditions' and rung == 0.01 and train_accuracy >= 0.99")
    rows = read("findings").query("claim == 'C17'")
    assert len(rows) == 10
    for row in rows.itertuples():
        own = minima[minima.dataset == row.dataset]
        logs = np.log(own.pivot(index="seed", columns="condition", values="relative_flatness"))
        test = stats.ttest_rel(logs[row.condition], logs.baseline, nan_policy="omit")
        assert (row.low, row.high) == pytest.approx(np.exp(test.confidence_interval(0.99)))


def test_the_granulated_kendall_coefficient():
    grid = read("minima").query("arm == 'grid' and minimum")
    settings = {"learning_rate", "batch_size", "width"}

    def along(runs, varied):
        groups = [own for _, own in runs.groupby(sorted(settings - {varied})) if len(own) > 1]
        taus = [stats.somersd(own.fisher_rao, own.generalisation_gap).statistic for own in groups]
        return np.mean(np.nan_to_num(taus))  # Somers' D is Kendall's τa where x has no ties

    by_seed = [np.mean([along(runs, s) for s in settings]) for _, runs in grid.groupby("seed")]
    (effect,) = read("findings").query("claim == 'C20' and measure == 'fisher_rao'").effect
    assert effect == pytest.approx(np.mean(by_seed))


def test_the_slopes_pooled_and_within_conditions():
    runs = read("results/training.runs").query("dataset == 'cifar10' and model == 'resnet18'")
    x, y = np.log10(runs.relative_flatness), runs.generalisation_gap
    row = read("tables/stratified").set_index("measure").loc["relative_flatness"]
    for way, groups in {"pooled": runs.dataset, "within": runs.condition}.items():
        design = np.column_stack([x, pd.get_dummies(groups)]).astype(float)
        fit, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
        free = len(x) - design.shape[1]
        error = np.sqrt(squares / free * np.linalg.inv(design.T @ design)[0, 0])
        interval = stats.t.interval(0.95, free, fit[0], error)
        assert (row[f"{way}_low"], row[f"{way}_high"]) == pytest.approx(interval)


def test_the_published_effects_and_their_intervals():
    rows = read("tables/published_effects").query("source == 'Published' and condition == 'sam'")
    gain, sharper = (
        rows.set_index("measure").loc[m] for m in ("test_accuracy", "relative_flatness")
    )
    assert (gain.effect, sharper.effect) == pytest.approx((0.794 - 0.720, 75.093 / 34.607))

    def runs(mean, sem):  # the population σ of ten runs gave that SEM
        return np.random.default_rng(round(mean)).normal(mean, sem * np.sqrt(10 / 9), 10**5)

    half = stats.t.ppf(0.975, 9) * np.log(runs(75.093, 1.693) / runs(34.607, 0.757)).std()
    assert np.log(sharper.high_alone / sharper.effect) == pytest.approx(half, rel=0.02)


@cache
def records():
    """The values on clean images, straight from the loose records: a row for each finished run."""
    rows = []
    for folder in (LAPTOP / "records" / "runs").iterdir():
        run = json.loads((folder / "run.json").read_text())
        if run["outcome"] != "finished":
            continue
        row = run["spec"] | {"trained_for": run["epochs"]}
        for path in folder.glob("measures/*.json"):
            record = json.loads(path.read_text())
            if "augmentation" not in record["view"] and not record["options"].get("centred"):
                name = record["measure"]
                if name == "accuracy":
                    name = f"{record['view'].get('split', 'train')}_accuracy"
                row[name] = record.get("value")  # predictions have none
        rows.append(row)
    return pd.DataFrame(rows).dropna(subset="uncertainty").sort_values("trained_for")


def full_scale(condition, seed):
    """One training's stages, in their order."""
    return records().query("compile and name == @condition and seed == @seed")


def small_scale(seed, name="baseline", noise=0, rate=0.003, batch=64, width=16):
    runs = records().query("not compile and seed == @seed and name == @name")
    runs = runs.query("label_noise == @noise and learning_rate == @rate")
    return runs.query("batch_size == @batch and width == @width")


def interpolated(run, column, level, measure):
    """A measure where a column first gets to a level; an accuracy is not taken in logs."""
    first_under = np.flatnonzero(run[column] <= level)[0]
    ends = run.iloc[[first_under, run[column].iloc[:first_under].argmin()]]
    if measure.endswith("accuracy"):
        return np.interp(np.log(level), np.log(ends[column]), ends[measure])
    return np.exp(np.interp(np.log(level), np.log(ends[column]), np.log(ends[measure])))


SEEDS_AT_FULL_SCALE = {"baseline": [0, 1], "augment": [0, 1], "augment_sam": [0, 1]}
SEEDS_AT_FULL_SCALE |= {"sam": [0], "weight_decay": [0], "weight_decay_sam": [0]}
REGULARISED = list(SEEDS_AT_FULL_SCALE)[1:]


def at_full_scale(condition, *where):
    """A condition's values at a level, and those of the baselines of its seeds."""
    seeds = SEEDS_AT_FULL_SCALE[condition]
    names = (condition, "baseline")
    return np.array([[interpolated(full_scale(name, s), *where) for s in seeds] for name in names])


def test_the_expectations_at_full_scale():
    found = read("tables/full_scale_expectations").set_index("id").value
    baseline, _ = at_full_scale("baseline", "loss", 0.01, "test_accuracy")
    assert found["F1"] == pytest.approx(baseline.mean() - 0.72)
    sam, baseline = at_full_scale("sam", "loss", 0.01, "test_accuracy")
    assert found["F2"] == pytest.approx((sam - baseline).mean())
    there, _ = at_full_scale("baseline", "fisher_rao", 5.571, "relative_flatness")
    assert found["F4"] == pytest.approx(math.ceil(50_000 / 256) * there.mean() / 4971, rel=1e-3)
    for name, where in {
        "F3": ("sam", "loss", 0.01, "relative_flatness"),
        "F7a": ("augment", "uncertainty", 0.1, "relative_flatness"),
        "F8": ("sam", "uncertainty", 0.1, "gauss_newton_trace"),
    }.items():
        assert found[name] == pytest.approx(stats.gmean(np.divide(*at_full_scale(*where))))


@pytest.mark.parametrize("condition", REGULARISED)
def test_the_split_and_what_is_left_at_full_scale_are_those_of_the_records(condition):
    seeds, columns = SEEDS_AT_FULL_SCALE[condition], ["relative_flatness", "uncertainty"]
    ends = np.array([full_scale(condition, seed)[columns].iloc[-1] for seed in seeds])
    controls = np.array([full_scale("baseline", seed)[columns].iloc[-1] for seed in seeds])
    chosen = f"condition == '{condition}' and measure == 'relative_flatness'"
    (split,) = read("tables/full_scale_split").query(chosen).itertuples()
    assert (split.ratio, split.confidence) == pytest.approx(stats.gmean(ends / controls))
    assert split.confidence * split.rest == pytest.approx(split.ratio)

    left = [
        flatness / interpolated(full_scale("baseline", seed), "uncertainty", level, columns[0])
        for seed, (flatness, level) in zip(seeds, ends, strict=True)
    ]
    (saved,) = read("tables/full_scale_final").query(chosen).effect
    assert saved == pytest.approx(stats.gmean(left))
    by_seed = read("tables/full_scale_seeds").query("condition == @condition")
    assert by_seed.at_final_uncertainty.tolist() == pytest.approx(left)


@pytest.mark.parametrize("claim", ["C23", "C24", "C25"])
def test_the_ratios_along_the_small_curves_are_those_of_the_records(claim):
    rows = read("findings").query("claim == @claim")
    assert len(rows) == (1 if claim == "C25" else 5)
    for row in rows.itertuples():
        treated = {"noise": 1} if claim == "C25" else {"name": row.condition}
        where = ("loss", 0.01) if claim == "C25" else ("uncertainty", 0.05)
        pairs = [(small_scale(seed, **treated), small_scale(seed)) for seed in range(10, 15)]
        logs = np.log([[interpolated(run, *where, row.measure) for run in pair] for pair in pairs])
        interval = stats.ttest_rel(*logs.T).confidence_interval(1 - 0.05 / len(rows))
        assert (row.low, row.high) == pytest.approx(np.exp(interval))


def test_the_traces_kendall_coefficients_are_those_of_the_records():
    settings = [range(10, 15), [0.003, 0.01, 0.03], [32, 64, 128], [8, 16]]
    measures = ["gauss_newton_trace", "train_accuracy", "test_accuracy"]
    values = []
    for seed, rate, batch, width in product(*settings):
        run = small_scale(seed, rate=rate, batch=batch, width=width)
        values.append([interpolated(run, "loss", 0.01, measure) for measure in measures])
    trace, train, test = np.transpose(values).reshape(3, *map(len, settings))

    by_setting = {}
    for axis, name in enumerate(["learning_rate", "batch_size", "width"], start=1):
        lines = [np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (trace, train - test)]
        by_setting[name] = np.mean(
            [stats.somersd(*xy).statistic for xy in zip(*lines, strict=True)]
        )
    saved = read("tables/curves_grid_settings").query("measure == 'gauss_newton_trace'")
    assert dict(zip(saved.varied, saved.effect, strict=True)) == pytest.approx(by_setting)
    (effect,) = read("findings").query("claim == 'C26'").effect
    assert effect == pytest.approx(np.mean(list(by_setting.values())))


def test_the_rank_correlations_with_accuracy():
    minima = read("minima").query("dataset == 'cifar10' and minimum")
    for table, arm, by, measure in [
        ("minima_ranks", "conditions", ["condition"], "hessian_trace"),
        (
            "minima_grid_ranks",
            "grid",
            ["learning_rate", "batch_size", "width"],
            "relative_flatness",
        ),
    ]:
        means = minima[minima.arm == arm].groupby(by)[[measure, "test_accuracy"]].mean()
        ranks = read(f"tables/{table}")
        saved = ranks.rank_correlation[ranks.measure == measure].iloc[0]  # CIFAR-10 is first
        assert saved == pytest.approx(stats.spearmanr(means).statistic)
