"""The rule for findings: against SciPy, and by simulation."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flatsharp.report import Effect, against_controls, effects_table, in_words, judge, paired
from flatsharp.report.findings import pseudo_values


def effect(values, dataset="d", **more):
    return Effect(dataset, "m", "c", "measure", "ratio", list(values), **more)


def runs(condition="sam", **columns):
    frame = pd.DataFrame(columns)
    return frame.assign(seed=frame.index, dataset="d", model="m", condition=condition)


@given(st.integers(0, 999), st.integers(1, 5))
def test_the_interval_is_students_on_the_logs_shared_out_within_a_data_set(seed, cells):
    a, b = np.random.default_rng(seed).lognormal(size=(2, 8))
    one = paired(runs(fisher_rao=a)[::-1], runs(fisher_rao=b), "fisher_rao")
    row = judge("C", [one] * cells + [effect([0, 1], "another")]).iloc[0]
    interval = stats.ttest_rel(np.log(a), np.log(b)).confidence_interval
    assert (row.low, row.high) == pytest.approx(np.exp(interval(1 - 0.05 / cells)))
    assert (row.low_alone, row.high_alone) == pytest.approx(np.exp(interval(0.95)))
    assert row.effect == pytest.approx(stats.gmean(a / b))


@pytest.mark.parametrize(
    ("mean", "spread", "seeds", "expected", "finding"),
    [
        (1.0, 0.01, 4, 1, "descriptive"),
        (0.1, 0.01, 10, 1, "absent"),  # certain, but too small to matter
        (0.22, 0.05, 10, 1, "holds"),
        (1.0, 0.1, 5, -1, "reversed"),
        (-1.0, 0.1, 5, -1, "holds"),
        (0.1, 1.0, 10, 1, "undecided"),
    ],
)
def test_the_first_finding_that_applies(mean, spread, seeds, expected, finding):
    values = mean + spread * np.linspace(-1, 1, seeds)
    row = judge("C", [effect(values)], expected).iloc[0]
    assert row.finding == finding
    assert judge("C", [effect(values, note="no test")]).finding[0] == "descriptive"


def test_units_and_missing_seeds():
    a = runs(test_accuracy=[0.5, 0.6, np.nan], corruption_accuracy=[50, 60, 70])
    b = runs(test_accuracy=[0.4, 0.4, 0.4], corruption_accuracy=[40, 40, 40])
    found = judge("C", [paired(a, b, "test_accuracy"), paired(a, b[:0], "corruption_accuracy")])
    assert (list(found.smallest), list(found.seeds)) == ([0.02, 2], [2, 0])
    assert (in_words(found[:1]), in_words(found[1:])) == ("+15.0 points", "an unknown amount")


def test_two_runs_of_one_seed_are_not_paired():
    twice = runs(loss=[1.0, 2.0]).assign(seed=0)
    with pytest.raises(ValueError, match="one run for a seed"):
        paired(twice, runs(loss=[1.0]), "loss")


def test_no_finding_comes_from_the_seeds_where_a_ratio_happens_to_exist():
    values = [2, 2.01, 2.02, 2.03, 2.04] + [-5] * 5
    one = paired(runs(hessian_trace=values), runs(hessian_trace=[1] * 10), "hessian_trace")
    found = judge("C", [one])
    assert (found.finding[0], np.isnan(found.effect[0])) == ("descriptive", True)
    assert "not above zero" in in_words(found)


@pytest.mark.parametrize(("accuracy", "finding"), [(0.11, "descriptive"), (0.2, "holds")])
def test_no_finding_comes_from_a_baseline_at_chance(accuracy, finding):
    shared = {"train_examples": 1000, "chance": 0.1}
    treated = runs(fisher_rao=np.linspace(3, 4, 10), train_accuracy=0.9, **shared)
    control = runs("baseline", fisher_rao=[1] * 10, train_accuracy=accuracy, **shared)
    found = judge("C", [paired(treated, control, "fisher_rao")])
    assert found.finding[0] == finding
    assert ("at chance" in effects_table(found).legend) == (finding == "descriptive")


def test_the_unit_is_the_measures_and_not_the_column_names():
    treated, control = (runs(top1=[x] * 5, top1_unit="difference") for x in (0.6, 0.4))
    row = judge("C", [paired(treated, control, "top1")]).iloc[0]
    assert (row.unit, row.effect) == ("difference", pytest.approx(0.2))


def test_a_users_own_condition_is_never_planned():
    frames = [runs(name, loss=[1.0, 2.0]) for name in ("baseline", "sam", "mixup")]
    effects = against_controls(pd.concat(frames).assign(control="baseline"), "loss")
    found = judge("C", effects, planned=True)
    assert found.set_index("condition").planned.to_dict() == {"sam": True, "mixup": False}


def test_an_iteration_that_did_not_converge_marks_its_effect():
    name = "hessian_top_eigenvalue"
    control = runs("baseline", **{name: [1.0, 1.0], f"{name}_converged": [True, False]})
    found = judge("C", [paired(runs(**{name: [2.0, 2.0]}), control, name)])
    assert in_words(found).startswith("×2.00†")
    assert effects_table(found).shown[name].item() == "×2.00†"


def studies(true_ratio, count, rng):
    """Five conditions share one baseline, and seeds differ by more than the smallest effect."""
    logs = rng.normal(size=(count, 1, 10)) + 0.2 * rng.normal(size=(count, 6, 10))
    ratios = logs[:, 1:] - logs[:, :1] + np.log(true_ratio)
    found = [judge("C", map(effect, study)).finding for study in ratios]
    return pd.DataFrame(found)


def test_with_no_true_effect_about_one_study_in_twenty_finds_one():
    found = studies(1, 600, np.random.default_rng(0))
    share = found.isin(["holds", "reversed"]).any(axis=1).mean()
    assert 0.01 < share < 0.05 + 2 * np.sqrt(0.05 * 0.95 / 600)


def test_twice_the_smallest_effect_is_found():
    found = studies(1.25**2, 100, np.random.default_rng(1))
    assert (found == "holds").mean(axis=None) > 0.9
    assert not found.isin(["reversed", "absent"]).any(axis=None)


@given(st.integers(0, 999), st.integers(3, 8))
def test_pseudo_values_are_those_of_leaving_each_seed_out(seed, n):
    predictions = np.random.default_rng(seed).integers(3, size=(n, 40))

    def mean_disagreement(rows):
        return np.mean([a != b for a, b in combinations(rows, 2)])

    others = [np.delete(predictions, i, axis=0) for i in range(n)]
    own = pd.Series([np.mean(row != rest) for row, rest in zip(predictions, others, strict=True)])
    expected = [n * mean_disagreement(predictions) - (n - 1) * mean_disagreement(o) for o in others]
    assert list(pseudo_values(own)) == pytest.approx(expected)
    assert pseudo_values(own[:2]).isna().all()
