"""Users' names in the PDF, in their own letters."""

import shutil
import subprocess

import pandas as pd
import pytest

from flatsharp.report import pdf, template
from flatsharp.report.folder import Folder
from flatsharp.report.outputs import Paper

LATIN = ["Łódź", "Dvořák Győr İğdır", "λ = 0.1", "a_b % c & #1", "a--b ,,c"]
CYRILLIC = ["Сглаживание меток", "Київ", "Ђорђе", "данные_1"]


def saved(path, section, profile, names):
    paper = Paper(Folder(path), section, scale=f"{profile} profile")
    paper.table("names", pd.DataFrame({"name": names, "value": 1.4e-8}), "Caption.")
    paper.save()
    return paper.folder


def test_names_keep_their_letters(tmp_path, recwarn, pdf_text):
    if subprocess.run(["kpsewhich", "t2aenc.def", "type1ec.sty"], capture_output=True).returncode:
        pytest.skip(f"needs {pdf.CYRILLIC_PACKAGES}")
    text = pdf_text(saved(tmp_path, "опыт", "Москва", [*LATIN, *CYRILLIC, "Gdan\u0301sk"]))
    expected = [*LATIN, *CYRILLIC, "Gdańsk", "Опыт", "Москва profile", "1.40e−8"]
    assert [name for name in expected if name not in text] == []
    assert not [warning for warning in recwarn if "LaTeX" in str(warning.message)]


def test_without_the_cyrillic_packages_the_pdf_says_what_it_lacks(tmp_path, monkeypatch, pdf_text):
    only_templates = shutil.ignore_patterns("laptop*", "quick*", "smoke*")
    shutil.copytree(template.SHIPPED / "paper", tmp_path / "paper", ignore=only_templates)
    preamble = tmp_path / "paper" / "preamble.tex"
    preamble.write_text(preamble.read_text("utf-8").replace("t2aenc.def", "absent.def"), "utf-8")
    monkeypatch.setattr(template, "SHIPPED", tmp_path)
    with pytest.warns(UserWarning, match="no letter for Ж数.*texlive-lang-cyrillic"):
        text = pdf_text(saved(tmp_path / "out", "controls", "Łódź", [*LATIN, "Ж", "数"]))
    assert [name for name in (*LATIN, "Łódź profile", "U+0416", "U+6570") if name not in text] == []


def test_a_name_that_looks_like_latex_is_printed(tmp_path, pdf_text):
    names = [r"a_b % c & #1 $x$ {y} \input{z} ~^ <é>", "[a]", "*b", r"\VAR{1 + 1}"]
    text = pdf_text(saved(tmp_path / "my results #1 100%", "training", names[0], names))
    assert [name for name in names if name not in text] == []
