"""The manuscript says only what the results bear out."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatsharp.locations import SHIPPED
from flatsharp.report import pdf
from flatsharp.report.findings import Effect, judge
from flatsharp.report.outputs import Origin, Paper
from flatsharp.report.prose import Value, as_value, fill
from flatsharp.report.saved import saved_values
from flatsharp.report.sentences import tally, told
from flatsharp.report.tables import findings_table

needs_latex = pytest.mark.skipif(
    not (shutil.which("latexmk") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
)


def gains(seeds=10, claim="C19", **means):
    noise = 0.01 * np.linspace(-1, 1, seeds)
    return judge(
        claim,
        [
            Effect("d", "m", name, "test_accuracy", "difference", 0.02, mean + noise)
            for name, mean in means.items()
        ],
    )


def save(folder, notebook, **values):
    paper = Paper(folder, notebook, Origin("scale"))
    for name, value in values.items():
        paper.value(name, value)
    paper.save()


def printed(folder):
    text = subprocess.check_output(["pdftotext", pdf.build_pdf(folder), "-"], text=True)
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"\val{count} \val{share} \val{text}", r"1,200 0.123 a\_b"),
        (r"\say[yes]{A}\say[no]{B}\say[no=false]{C}\say[nan=none]{D}\say[nan=false]{E}", "ACD"),
        (r"\say[rows=holds]{A}\say[rows=holds|absent, yes]{B}", "B"),
        (r"\say{A \val{nan}.}\say{B\say{ \val{nan}} \emph{C\}}.}", r"B \emph{C\}}."),
        (r"\say{A \val{sam_gain}.}B", "B"),  # a shipped notebook's, which has not run
        (r"\say{\ref{fig:made}}\say{\ref{fig:other}}\say{\ref{tab:made}}", r"\ref{fig:made}"),
        ("A\n\\say[no]{B}\n\\say[no]{C}\nD", "A\nD"),  # still one paragraph
        ("% \\val{unknown}\nA", "A"),
    ],
)
def test_filling(source, expected):
    values = {"count": 1200, "share": 0.12345, "text": "a_b", "yes": True, "no": np.False_}
    values |= {"nan": np.nan, "rows": gains(sam=0.0, augment=0.1)}
    values = {name: as_value(value) for name, value in values.items()}
    assert fill(source, values, {"figures/made.tex"}) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"\say{\val{sam_gian}}", "'sam_gian', which no notebook defines; did you mean 'sam_gain'"),
        (r"\say[sam_gain=holds]{\val{xyz}}", "'xyz', which no notebook defines"),
        (r"\say[xyz]{A}", "'xyz', which no notebook defines"),
        (r"\say[sam_gain=hold]{A}", "did you mean 'holds'"),
        (r"\val{sam_gain}", "run its notebook, or put its sentence in"),
        (r"\say{A {B}", "never closed"),
    ],
)
def test_a_mistake_in_the_manuscript_is_named(source, cause):
    with pytest.raises(ValueError, match=cause):
        fill(source, {})


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]))
    | st.sampled_from(["007", "NA", "=1"])
)
def test_a_text_is_saved_as_it_was_given(tmp_path_factory, text):
    save(folder := tmp_path_factory.mktemp("values"), "mine", name=text, flag=True)
    assert saved_values(folder) == {"name": as_value(text), "flag": Value("yes", "", "true")}


def test_a_value_is_not_read_as_manuscript():
    text = r"\say{\val{x}}"
    assert "textbackslash{}say" in fill(r"\say{\val{x}}", {"x": as_value(text)})


def test_two_notebooks_may_not_disagree_on_a_name(tmp_path):
    save(tmp_path, "first", size=1)
    save(tmp_path, "second", size=2)
    with pytest.raises(ValueError, match="first and second each define the value 'size'"):
        saved_values(tmp_path)
    with pytest.raises(TypeError, match="not list"):
        save(tmp_path, "second", size=[2])


def test_findings_in_words():
    rows = gains(
        sam=0.0, augment=0.1, augment_sam=0.12, weight_decay=-0.001, weight_decay_sam=0.002
    )
    assert tally(rows) == (
        "holds for Augment and Augment + SAM, at +10.0 to +12.0 points; "
        "it is too small to matter for SAM, Weight decay and Weight decay + SAM, "
        "at −0.1 to +0.2 points"
    )
    assert tally(gains(sam=-0.05)) == "is reversed, at −5.0 points (−5.5 to −4.5)"
    assert tally(gains(3, sam=0.05)) == "comes to +5.0 points, with no test"
    assert told(gains(3, "M1", sam=0.05)) == (
        "M1. Test accuracy. The effect is not tested, with only 3 seeds: SAM, +5.0 points."
    )
    shown = findings_table(pd.concat([rows, gains(3, "C4", a=0.1, b=-0.1, c=0.3)])).shown
    assert list(shown.id) == ["C4", "C19", ""]
    assert shown.cells[0] == "2 of 3 lean as claimed"
    assert shown.cells[2] == "the other 3"


@pytest.mark.parametrize(
    ("odd", "others"), [("sam", "4 of 5 cells"), ("augment_sam", "all but Augment + SAM")]
)
def test_all_but_a_condition_is_never_said_of_others_that_contain_it(odd, others):
    names = ["sam", "augment", "augment_sam", "weight_decay", "weight_decay_sam"]
    rows = gains(**dict.fromkeys(names, 0.1) | {odd: 0.0})
    assert tally(rows).startswith(f"holds for {others}, at +10.0 points; ")


def test_prose_names_cells_that_a_table_only_counts():
    rows = gains(sam=0.0, augment=0.1, weight_decay=-0.1, weight_decay_sam=-0.1)
    assert "is reversed for Weight decay and Weight decay + SAM, at" in tally(rows)
    assert "2 of 4 cells" in list(findings_table(rows).shown.cells)


@needs_latex
def test_a_planted_reversal_changes_the_prose(tmp_path):
    said = {
        0.05: "Flattening a minimum makes it more accurate.",
        -0.05: "Flattening a minimum makes it less accurate.",
        0.003: "Flattening a minimum changes its accuracy too little to matter.",
    }
    for mean, sentence in said.items():
        save(tmp_path, "minima", push_gain=gains(flatter=mean))
        text = printed(tmp_path)
        assert [words for words in said.values() if words in text] == [sentence]
        assert f"{100 * abs(mean):.1f} points" in text
        assert "??" not in text


@needs_latex
def test_an_undefined_name_stops_the_build(tmp_path, monkeypatch):
    source = (SHIPPED / "paper" / "manuscript.tex").read_text("utf-8")
    (tmp_path / "paper").mkdir()
    edited = source.replace(r"\end{document}", r"It is \val{mine}.\end{document}")
    (tmp_path / "paper" / "manuscript.tex").write_text(edited, "utf-8")
    monkeypatch.setattr(pdf, "SHIPPED", tmp_path)
    save(tmp_path, "own", other=1)
    with pytest.raises(ValueError, match="'mine', which no notebook defines"):
        pdf.build_pdf(tmp_path)
    save(tmp_path, "own", mine=1.4e-8)
    assert "It is 1.40e−8." in printed(tmp_path)
