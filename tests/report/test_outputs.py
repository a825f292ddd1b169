import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatsharp.report.outputs import Origin, Paper, slug
from flatsharp.report.pdf import NoLatexError, build_pdf
from flatsharp.report.saved import retrained
from flatsharp.report.tables import Table, summarise
from flatsharp.report.text import number, read_csv, to_csv

NAME = r"a_b % c & #1 $x$ {y} \input{z} ~^ <é>"


def runs(values, **columns):
    outcomes = ["diverged" if np.isnan(value) else "finished" for value in values]
    return pd.DataFrame({"condition": "sam", "outcome": outcomes, "value": values} | columns)


def test_mean_and_sample_sem():
    table = summarise(runs([1.0, 2.0, 6.0]), "condition", ["value"])
    assert table.data.value_sem.item() == pytest.approx(np.sqrt(7 / 3))
    assert list(table.shown.iloc[0]) == ["SAM", "3", "3.00 (1.53)"]


def test_a_diverged_run_is_counted():
    table = summarise(runs([*range(9), np.nan]), "condition", ["value"])
    assert "9 of 10" in table.to_latex("", "name")
    unmeasured = runs([1.0, 2.0, np.nan], outcome="finished")
    assert summarise(unmeasured, "condition", ["value"]).shown.value.item().endswith("[2 of 3]")


def test_a_wide_table_is_set_in_two_panels_that_hold_every_column():
    measures = {f"measure_{index}": [1.5e-5, 2.5e-5] for index in range(10)}
    text = summarise(runs([1, 2], **measures), "condition", list(measures)).to_latex("", "name")
    assert (text.count("toprule"), text.count("SAM"), text.count("2.00e$-$5")) == (2, 2, 10)


def test_a_panel_leaves_out_the_rows_that_only_the_other_fills():
    value, dashes = ["1234567890" * 3] * 3, ["–"] * 3
    rows = [
        ["whole", *value, *value],
        ["lower", *dashes, *value],
        ["", *dashes, *value],
        ["continued", *dashes, *value],
        ["", *value, *dashes],
        ["empty", *dashes, *dashes],
    ]
    shown = pd.DataFrame(rows, columns=list("abcdefg"))
    panels = Table(shown, shown, left=1).to_latex("", "name").split("midrule")[1:]
    names = [
        [
            row.split("&")[0].strip()
            for row in p.splitlines()
            if " & " in row and "heading" not in row
        ]
        for p in panels
    ]
    assert names == [
        ["whole", "continued", "", "empty"],
        ["whole", "lower", "", "continued", "", "empty"],
    ]


def test_one_seed_shows_no_nan():
    table = summarise(runs([1.4e-8], disagreement=np.nan), "condition", ["value", "disagreement"])
    assert list(table.shown.iloc[0]) == ["SAM", "1", "1.40e−8", "–"]


@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_a_number_keeps_its_digits(value):
    assert float(number(value).replace("−", "-")) == pytest.approx(value, rel=5.1e-3, abs=0)


@pytest.mark.parametrize(
    "text", ["=1+1", "+a", "-a", "@SUM(A1)", "'=quoted", "\t=1", "NA", "007", 'a,"b"\nc']
)
def test_text_stays_text_in_csv(tmp_path, text):
    frame = pd.DataFrame({"dataset": [text], "value": [-0.1 - 0.2]})
    (path := tmp_path / "table.csv").write_bytes(to_csv(frame))
    assert pd.read_csv(path, dtype=str, keep_default_na=False).dataset.item()[0] not in "=+-@\t"
    assert read_csv(path).to_dict() == frame.to_dict()


@given(st.text(min_size=1))
def test_any_name_makes_a_file_name(name):
    assert slug("table", name).replace("_", "").replace("-", "").isalnum()
    assert slug("table", name) != slug("table", f"{name}?")


def save(folder, notebook, tables, rows=None, part=None, parts=(("one",), ("two",))):
    paper = Paper(folder, notebook, Origin(NAME))
    if part:
        paper.part(part, order=0)
    for name in tables:
        paper.table(name, summarise(runs([1.4e-8], dataset=NAME), "dataset", ["value"]), "Caption.")
    if rows:
        paper.runs(pd.DataFrame(rows).assign(train_accuracy=1.0))
    paper.save(parts)


def test_a_notebook_replaces_its_own_outputs_and_keeps_the_others(tmp_path):
    save(tmp_path, "training", ["old"], {"run_id": ["1", "2"], "ece": 0.1}, part="one")
    save(tmp_path, "training", ["kept"], {"run_id": ["3"], "ece": 0.3}, part="two")
    save(tmp_path, "curvature", ["other"], {"run_id": ["1"], "hessian_trace": 5.0})
    save(tmp_path, "training", ["new"], {"run_id": ["1"], "ece": 0.2}, part="one")
    assert {path.stem for path in (tmp_path / "tables").iterdir()} == {"new", "kept", "other"}
    merged = read_csv(tmp_path / "runs.csv").set_index("run_id")
    assert merged.ece.to_dict() == {"1": 0.2, "3": 0.3}
    assert (merged.hessian_trace["1"], merged.notebooks["1"]) == (5.0, "training curvature")

    save(tmp_path, "training", ["new"], {"run_id": ["1"]}, part="one", parts=[("one",)])
    assert {path.stem for path in (tmp_path / "tables").iterdir()} == {"new", "other"}
    assert list(read_csv(tmp_path / "runs.csv").run_id) == ["1"]


def test_verdicts_older_than_the_results_are_refused(tmp_path):
    save(tmp_path, "rho_sweep", [], {"run_id": ["1"]})
    findings = Paper(tmp_path, "findings", Origin("scale"))
    findings.csv("claims.csv", pd.DataFrame({"id": ["C5"]}))
    findings.save()
    save(tmp_path, "rho_sweep", [], {"run_id": ["2"]})
    with pytest.raises(ValueError, match="--only findings"):
        build_pdf(tmp_path)


def test_a_caption_names_the_subsets_of_its_own_measures(tmp_path):
    paper = Paper(
        tmp_path, "controls", Origin("scale", {"sam_sharpness": 7, "adversarial_accuracy": 9})
    )
    paper.table("t", pd.DataFrame({"sam_sharpness_linear": [1], "adversarial_accuracy_8": [1]}), "")
    paper.save()
    assert "examples: Adversarial accuracy 9." in (tmp_path / "tables" / "t.tex").read_text()


@pytest.mark.skipif(
    not (shutil.which("latexmk") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
)
def test_the_pdf_shows_a_users_name(tmp_path):
    folder = tmp_path / "my results #1 100%"
    save(folder, "training", ["names"])
    paper = Paper(folder, "controls", Origin("scale"))
    paper.table("odd", pd.DataFrame({"name": ["[a]", "*b", "数"]}), "Caption.")
    paper.save()
    text = subprocess.check_output(["pdftotext", build_pdf(folder), "-"], text=True)
    assert NAME in text
    assert all(expected in text for expected in ("1.40e−8", "[a]", "*b", "U+6570"))


def test_without_latex_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    save(tmp_path, "training", ["table"])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(NoLatexError, match="apt-get install latexmk"):
        build_pdf(tmp_path)


def test_the_report_imports_no_torch():
    code = "import sys, flatsharp.cli, flatsharp.report.outputs, flatsharp.report.pdf"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_run_that_two_sections_saved_differently_is_counted():
    runs = pd.DataFrame(
        {
            "run_id": ["same", "same", "redone", "redone", "diverged", "diverged"],
            "loss": [1e-4, 1.0000001e-4, 1e-4, 1.1e-4, None, None],
        }
    )
    assert retrained(runs) == 1
    assert retrained(pd.DataFrame()) == 0
