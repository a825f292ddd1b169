import shutil
import subprocess

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from flatsharp.report import names, plot_changes, plot_conditions, plot_curves
from flatsharp.report.folder import Folder
from flatsharp.report.outputs import Paper


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_labels_are_drawn_as_they_were_typed(tmp_path, monkeypatch):
    typed = {"a": "cost $5 to $10", "b": r"$\badmacro$", "c": "_mine"}
    monkeypatch.setattr(names, "LABELS", names.LABELS | typed)
    runs = pd.DataFrame({"condition": [*typed], "loss": [1.0, 2.0, 3.0]})
    paper = Paper(Folder(tmp_path), "mine")
    paper.figure("labels", plot_conditions(runs, ["loss"]), "")
    paper.save()
    text = subprocess.check_output(["pdftotext", tmp_path / "figures/labels.pdf", "-"], text=True)
    assert [label for label in typed.values() if label not in text] == []


def test_changes_are_from_each_seeds_own_run_at_zero():
    runs = pd.DataFrame({"rho": [0, 0, 1, 1], "seed": [0, 1, 1, 0], "loss": [1.0, 10.0, 80.0, 2.0]})
    (axes,) = plot_changes({"here": runs}, "rho", ["loss"]).axes
    (line,) = (line for line in axes.lines if line.get_label() == "here")
    assert list(line.get_ydata()) == pytest.approx([1, 4])


def test_a_curve_for_each_run_that_has_one():
    curves = [[[1, 2.0, 0.1], [2, None, None]], None, [[1, 3.0, 0.2], [2, 0.5, 0.9]], [], np.nan]
    runs = pd.DataFrame({"condition": ["sam", *["baseline"] * 4], "curve_detail": curves})
    loss, accuracy = plot_curves(runs).axes
    np.testing.assert_equal([line.get_ydata() for line in loss.lines], [[2, np.nan], [3, 0.5]])
    assert list(accuracy.lines[1].get_xydata()[1]) == [2, 0.9]
    colours = [names.CONDITION_STYLES[name][0] for name in ("sam", "baseline")]
    assert [line.get_color() for line in loss.lines] == colours
    assert len(plot_curves(runs[:1].assign(curve_detail=[[[1, 2.0, None]]])).axes) == 1
    assert plot_curves(runs[1:2]) is plot_curves(runs[["condition"]]) is None
