"""Users' names in the PDF, in their own letters."""

import shutil
import subprocess

import pandas as pd
import pytest

from flatsharp.report import pdf
from flatsharp.report.outputs import Origin, Paper

pytestmark = pytest.mark.skipif(
    not (shutil.which("latexmk") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
)
LATIN = ["Łódź", "Dvořák Győr İğdır", "λ = 0.1", "a_b % c & #1", "a--b ,,c"]
CYRILLIC = ["Сглаживание меток", "Київ", "Ђорђе", "данные_1"]


def shown(folder, section, profile, names):
    paper = Paper(folder, section, Origin(f"{profile} profile"))
    paper.table("names", pd.DataFrame({"name": names, "value": 1.4e-8}), "Caption.")
    paper.save()
    return subprocess.check_output(["pdftotext", pdf.build_pdf(folder), "-"], encoding="utf-8")


def test_names_keep_their_letters(tmp_path, recwarn):
    if subprocess.run(["kpsewhich", "t2aenc.def", "type1ec.sty"], capture_output=True).returncode:
        pytest.skip(f"needs {pdf.CYRILLIC_PACKAGES}")
    text = shown(tmp_path, "опыт", "Москва", [*LATIN, *CYRILLIC, "Gdan\u0301sk"])
    expected = [*LATIN, *CYRILLIC, "Gdańsk", "Опыт", "Москва profile", "1.40e−8"]
    assert [name for name in expected if name not in text] == []
    assert not [warning for warning in recwarn if "LaTeX" in str(warning.message)]


def test_without_the_cyrillic_packages_the_pdf_builds_and_says_what_it_lacks(tmp_path, monkeypatch):
    manuscript = (pdf.SHIPPED / "paper" / "manuscript.tex").read_text("utf-8")
    (tmp_path / "paper").mkdir()
    without = manuscript.replace("t2aenc.def", "absent.def").replace("type1ec", "absent")
    (tmp_path / "paper" / "manuscript.tex").write_text(without, "utf-8")
    monkeypatch.setattr(pdf, "SHIPPED", tmp_path)
    with pytest.warns(UserWarning, match="no letter for Ж数.*texlive-lang-cyrillic"):
        text = shown(tmp_path / "out", "controls", "Łódź", [*LATIN, "Ж", "数"])
    assert [name for name in (*LATIN, "Łódź profile", "U+0416", "U+6570") if name not in text] == []
