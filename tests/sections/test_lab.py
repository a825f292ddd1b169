"""What `make lab` sets up, through the contents manager that JupyterLab saves with."""

import os
import re
import runpy
import shutil
from unittest import mock

import nbformat
import pytest

from flatsharp.locations import SHIPPED

pytest.importorskip("jupyterlab")


def test_saving_a_notebook_keeps_its_outputs_and_leaves_its_script_alone(tmp_path):
    from jupytext import TextFileContentsManager

    ignore = shutil.ignore_patterns("*.ipynb")
    folder = shutil.copytree(SHIPPED / "notebooks", tmp_path / "notebooks", ignore=ignore)
    before = {path: path.read_bytes() for path in folder.glob("*.py")}
    with mock.patch.dict(os.environ):
        runpy.run_path(str(folder / ".lab/config.py"))
    twins = {path.name for path in folder.glob("*.ipynb")}
    assert twins == set(re.findall(r"\w+\.ipynb", (folder / "00_start.md").read_text("utf-8")))

    manager = TextFileContentsManager(root_dir=str(tmp_path))
    manager.notary.db_file, manager.notary.secret = ":memory:", b"test"
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    output = nbformat.v4.new_output("stream", text="kept")
    for path in (f"notebooks/{twin}" for twin in twins):
        model = manager.get(path)
        model["content"].metadata.update(kernelspec=kernel, language_info={"name": "python"})
        cell = next(cell for cell in model["content"].cells if cell.cell_type == "code")
        cell.outputs = [output]
        cell.metadata.update(scrolled=True, editable=True, jupyter={"source_hidden": True})
        manager.save(model, path)
        assert [output] in [cell.get("outputs") for cell in manager.get(path)["content"].cells]
    assert {path: path.read_bytes() for path in before} == before
