"""The notebook `equal_loss`, run cell by cell at the size of `smoke`."""

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from scipy import stats

from flatsharp.report.outputs import Paper
from flatsharp.report.text import read_csv
from flatsharp.sections.execution import NotebookCall
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import notebooks

CELLS = [cell.source for cell in NotebookCall("equal_loss", notebooks()["equal_loss"], {}).cells]
NEITHER = "neither clearly sharper nor flatter"
# The control of `decayed` is SAM, whose own control is then not among the runs.
PROFILE = {
    "extends": "smoke",
    "conditions": {"decayed": {"use": ["rho", "weight_decay"], "control": "sam"}},
    "equal_loss": {"conditions": ["decayed"], "epochs": 60},
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("equal_loss") / "out"


@pytest.fixture(scope="module")
def notebook(out):
    """The notebook's variables, after its last cell."""
    variables = {}
    exec(CELLS[0], variables)
    variables |= {"profile": PROFILE, "seeds": "0-2", "out": str(out)}
    with mpl.rc_context():
        for cell in CELLS[1:]:
            exec(cell, variables)
    return variables


def test_the_effects_have_the_columns_of_the_first_release(notebook, out):
    effects = read_csv(out / "tables" / "equal_loss_effects.csv")
    assert ",".join(effects.columns) == (
        "dataset,model,condition,measure,unit,effect,low,high,low_alone,high_alone,smallest,seeds,"
        "converged,note,control,rung"
    )
    assert set(zip(effects.condition, effects.control, effects.rung, strict=True)) == {
        ("decayed", "sam", 1.5)
    }
    assert effects.measure.is_unique


@pytest.mark.parametrize(
    ("table", "at", "level"),
    [("effects", "loss", "rung"), ("confidence", "uncertainty", "uncertainty")],
)
def test_an_effect_follows_from_each_seeds_values(notebook, out, table, at, level):
    effects = read_csv(out / "tables" / f"equal_loss_{table}.csv").set_index("measure")
    effect = effects.loc["gauss_newton_trace"]
    values = read_csv(out / "tables" / "equal_loss_seeds.csv")
    values = values[(values["at"] == at) & np.isclose(values.level, effect[level])]
    assert list(values[at]) == pytest.approx([effect[level]] * 6)
    logs = np.log(values.pivot(index="seed", columns="condition", values="gauss_newton_trace"))
    interval = stats.ttest_rel(logs.decayed, logs.sam).confidence_interval()
    assert (effect.low, effect.high) == pytest.approx(np.exp(interval))


def test_the_figure_has_a_band_for_each_condition(notebook):
    figure = notebook["stages"].plot("loss", notebook["SHOWN"])
    for axes in figure.axes:
        assert sum(isinstance(each, PolyCollection) for each in axes.collections) == 2


@pytest.mark.parametrize(
    ("flatness", "trace", "readings"),
    [
        ((2, 1.8, 2.2), (0.5, 0.4, 0.6), ("sharper", "flatter")),
        ((0.5, 0.4, 0.6), (2, 1.8, 2.2), ("flatter", "sharper")),
        ((1.05, 1.02, 1.08), (0.2, 0.18, 0.22), (NEITHER, "flatter")),
        ((1.5, 0.8, 2.8), (0.2, 0.18, 0.22), (NEITHER, "flatter")),
        ((2, np.nan, np.nan), (0.5, np.nan, np.nan), ("sharper", "flatter")),  # one seed
        ((8, 7, 9), (2, 1.8, 2.2), None),  # both are sharper
        ((1.3, 1.29, 1.31), (1.2, 1.19, 1.21), None),  # close, on either side of 1.25
        ((2, 1.1, 3.6), (1, 0.8, 1.25), None),  # the intervals overlap
        ((2, 1.8, 2.2), (np.nan, np.nan, np.nan), None),
    ],
)
@pytest.mark.parametrize("frame", ["effects", "confidence"])
def test_the_answer_says_when_the_two_measures_disagree(
    notebook, monkeypatch, frame, flatness, trace, readings
):
    rows = notebook[frame].copy()
    rows.loc[rows.measure == "relative_flatness", ["effect", "low", "high"]] = flatness
    rows.loc[rows.measure == "gauss_newton_trace", ["effect", "low", "high"]] = trace
    said = []
    monkeypatch.setattr(Paper, "answer", lambda self, *sentences: said.extend(sentences))
    monkeypatch.setattr(Paper, "save", lambda self: None)
    exec(CELLS[-1], notebook | {frame: rows})

    expected = []
    if readings:
        where = "at equal loss" if frame == "effects" else "at equal confidence"
        expected.append(
            f"The two measures disagree on decayed {where}: it is {readings[0]} by relative "
            f"flatness, and {readings[1]} by the trace."
        )
    assert [sentence for sentence in said if "disagree" in sentence] == expected


def test_under_laptop_it_asks_for_nothing_that_curves_does_not():
    given = {"profile": "laptop"}
    calls = [NotebookCall(name, notebooks()[name], given) for name in ("equal_loss", "curves")]
    of_equal_loss, of_curves = (
        {(job.spec.run_id, probe.key(job.spec)) for job in jobs for probe in job.probes}
        for jobs in plan(calls).values()
    )
    assert of_equal_loss
    assert of_equal_loss <= of_curves
