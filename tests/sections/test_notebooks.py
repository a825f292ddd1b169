"""Notebooks outside the command: under plain papermill, and when a cell goes wrong."""

import os
import subprocess
import sys

import nbformat
import pytest

from flatsharp.locations import SHIPPED
from flatsharp.report.text import read_csv
from flatsharp.sections.catalogue import Call, read_notebook
from flatsharp.sections.execution import NotebookError, execute
from flatsharp.study.profile_files import notebooks

OWN_KERNELS = {"JUPYTER_PATH": f"{sys.prefix}/share/jupyter"}


def papermill(folder, notebook, *arguments):
    nbformat.write(read_notebook(notebooks()[notebook]), folder / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | OWN_KERNELS, capture_output=True, text=True
    )


def test_plain_papermill_trains_and_reads_bare_numbers(tmp_path):
    done = papermill(tmp_path, "decision_boundaries", "-p", "profile", "smoke", "-p", "seeds", "10")
    assert done.returncode == 0, done.stderr
    assert list(read_csv(tmp_path / "paper/smoke-seeds-10/runs.csv").seed) == [10] * 3
    assert "3/3 runs" in done.stderr
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    assert sum("so far" in str(output) for cell in cells for output in cell.get("outputs", ())) == 1


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    done = papermill(tmp_path, "rho_sweep", "-p", "profile", "smoke", "-p", "seed", "3")
    assert done.returncode != 0
    assert "unknown parameter 'seed'; did you mean 'seeds'?" in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(0)", "exited"),
        ("exit()", "exited|died"),
        ("import os; os._exit(0)", "died"),
    ],
)
def test_a_failed_notebook_is_kept_beside_the_last_good_one(tmp_path, line, cause):
    source, good = tmp_path / "broken.py", tmp_path / "broken.ipynb"
    source.write_text(f"# %%\nprint('got here')\n# %%\n{line}\n# %%\nimport time; time.sleep(1)\n")
    good.write_text("earlier")
    with pytest.raises(NotebookError, match=rf"({cause}).*broken\.failed\.ipynb"):
        execute(Call(source, "broken"), tmp_path)
    cells = nbformat.read(tmp_path / "broken.failed.ipynb", 4).cells
    assert any(output.get("text") == "got here\n" for c in cells for output in c.get("outputs", ()))
    assert good.read_text() == "earlier"


def test_the_tutorial(tmp_path):
    execute(Call(SHIPPED / "notebooks" / "tutorial.py", "tutorial"), tmp_path)
    text = (tmp_path / "tutorial.ipynb").read_text()
    assert all(word in text for word in ("image/png", "converged"))
