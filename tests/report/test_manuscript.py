"""The strict template, and the manuscript that it makes of the committed results."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from flatsharp.report import template
from flatsharp.report.folder import Folder
from flatsharp.report.pdf import build_pdf
from flatsharp.report.text import read_csv, to_csv

PAPER = Path(__file__).parents[2] / "paper"


@pytest.fixture
def fill(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "SHIPPED", tmp_path)
    (tmp_path / "paper").mkdir()
    (tmp_path / "t.csv").write_text("name,kind,value\na_b,x,-1234.56\nc,x,\n")

    def filled(source):
        (tmp_path / "paper" / "source.tex").write_text(source)
        return template.fill("source.tex", Folder(tmp_path))

    return filled


@pytest.fixture
def laptop(tmp_path):
    return Folder(shutil.copytree(PAPER / "laptop", tmp_path / "laptop"))


def test_values_are_printed_as_text(fill):
    source = r"\BLOCK{set r = row('t', name='a_b')}\VAR{r['name']} \VAR{r.value | fixed(1)}"
    assert fill(source) == r"a\_b $-$1,234.6"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"\VAR{absent}", "absent"),
        (r"\VAR{row('t', name='d').value}", "there is none"),
        (r"\VAR{row('t', kind='x').value}", "one row"),
        (r"\VAR{indexed('t', 'kind')}", "for each kind"),
        (r"\VAR{shared('t', 'name')}", "one name"),
        (r"\VAR{row('t', name='c').value}", "lacks"),
        (r"\VAR{row('t', name='c').value | number}", "lacks"),
        (r"\VAR{row('t', name='a_b').vaule}", "vaule"),
        (r"\BLOCK{call check(row('t', name='c').value > 0)}It grows.\BLOCK{endcall}", "It grows"),
    ],
)
def test_a_missing_value_stops_the_build(fill, source, cause):
    with pytest.raises(ValueError, match=cause):
        fill(source)


def test_no_sentence_of_the_manuscript_is_conditional():
    prose = (PAPER / "manuscript.tex").read_text("utf-8").split("\\appendix")[0]
    assert not re.search(r"\\BLOCK\{-?\s*if\b", prose)


def test_the_manuscript_prints_only_what_it_reads():
    source = (PAPER / "manuscript.tex").read_text("utf-8")
    printed = " ".join(re.findall(r"\\VAR\{(.*?)\}", source, re.DOTALL))
    assert not re.findall(r" [-+*/]+ |\.(?:min|max|mean|sum|prod|count)\(", printed)


def test_the_committed_pdf_is_the_manuscript_of_the_committed_results(laptop, pdf_text):
    text = pdf_text(laptop)
    committed = ["pdftotext", PAPER / "laptop" / "paper.pdf", "-"]
    numbers = re.compile(r"\d+\.\d+").findall  # line breaks may differ between versions of LaTeX
    assert sorted(numbers(text)) == sorted(numbers(subprocess.check_output(committed, text=True)))
    assert text[: text.index("\fAppendix")].count("\f") < 7
    assert "??" not in text


def test_the_abstract_is_short():
    source = template.fill("manuscript.tex", Folder(PAPER / "laptop"))
    (abstract,) = re.findall(r"begin\{abstract\}\\noindent(.*)\\end\{abstract\}", source, re.DOTALL)
    assert 100 < len(abstract.split()) <= 180
    assert len(re.findall(r"\d+(?:\.\d+)?", abstract)) <= 6


def test_an_edited_number_that_leaves_every_sentence_true_stops_the_build_too(laptop):
    rows = read_csv(path := laptop.path / "findings.csv")
    rows.loc[rows.claim == "C1", "effect"] += 0.1
    path.write_bytes(to_csv(rows))
    with pytest.raises(ValueError, match=r"findings\.csv was cut short, edited"):
        build_pdf(laptop)


def test_a_number_that_makes_a_sentence_false_stops_the_build_and_names_it(laptop):
    rows = read_csv(path := laptop.path / "findings.csv")
    chosen = (rows.claim == "C24") & (rows.condition == "sam")
    rows.loc[chosen, ["effect", "low", "high", "low_alone", "high_alone"]] *= 4
    rows.loc[chosen, "finding"] = "holds"
    path.write_bytes(to_csv(rows))
    with pytest.raises(ValueError, match=r"no longer bear out: “.*flattens the whole network"):
        build_pdf(laptop)
