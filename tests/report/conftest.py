import shutil
import subprocess

import pytest

from flatsharp.report.pdf import build_pdf


@pytest.fixture
def pdf_text():
    """Build a folder's PDF, and give its text."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs LaTeX and pdftotext")
    return lambda folder: subprocess.check_output(
        ["pdftotext", build_pdf(folder), "-"], encoding="utf-8"
    )
