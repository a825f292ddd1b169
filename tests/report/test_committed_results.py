"""What the notebooks computed for `laptop`, computed again from its runs in other ways."""

import json
import math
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


def test_the_expectations_at_full_scale():
    ladder = read("tables/full_scale").query("condition == 'baseline'").set_index("rung")
    assert ladder.loss.to_numpy() == pytest.approx([0.3, 0.1, 0.03, 0.01], rel=1e-4)
    assert (set(ladder.width), set(ladder.train_examples)) == ({64}, {50_000})
    found = read("tables/full_scale_expectations").set_index("id").value
    assert found["F1"] == pytest.approx(100 * ladder.test_accuracy[0.01] - 72.0)
    sam = read("tables/full_scale").query("condition == 'sam' and rung == 0.01").iloc[0]
    assert found["F2"] == pytest.approx(100 * (sam.test_accuracy - ladder.test_accuracy[0.01]))
    assert found["F3"] == pytest.approx(sam.relative_flatness / ladder.relative_flatness[0.01])

    above = ladder[ladder.fisher_rao > 5.571].iloc[-1]
    below = ladder[ladder.fisher_rao < 5.571].iloc[0]
    power = math.log(
        above.relative_flatness / below.relative_flatness, above.fisher_rao / below.fisher_rao
    )
    there = below.relative_flatness * (5.571 / below.fisher_rao) ** power
    assert found["F4"] == pytest.approx(math.ceil(50_000 / 256) * there / 4971, rel=1e-3)


def test_the_effects_at_full_scale_are_those_of_the_records():
    found = {}
    for folder in (LAPTOP / "records" / "runs").iterdir():
        spec = json.loads((folder / "run.json").read_text())["spec"]
        stage = f"loss {spec['stop_at_loss']}" if spec["stop_at_loss"] else "epoch 100"
        for path in folder.glob("measures/*.json"):
            record = json.loads(path.read_text())
            if "augmentation" not in record["view"] and not record["options"].get("centred"):
                split = record["view"].get("split", "train")
                found[spec["name"], stage, record["measure"], split] = record["value"]

    effects = read("tables/full_scale_effects")
    assert len(effects) >= 10
    for row in effects.itertuples():
        (loss, flatness, accuracy), control = (
            [
                found[name, row.compared_at, *asked]
                for asked in [
                    ("loss", "train"),
                    ("relative_flatness", "train"),
                    ("accuracy", "test"),
                ]
            ]
            for name in (row.condition, "baseline")
        )
        assert row.loss_ratio == pytest.approx(loss / control[0])
        assert row.flatness_ratio == pytest.approx(flatness / control[1])
        assert row.points_gained == pytest.approx(100 * (accuracy - control[2]))
