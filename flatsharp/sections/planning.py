"""Ask notebooks which runs they need, by executing their first cells in a real kernel."""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from flatsharp._compute.jobs import Job
from flatsharp.sections.catalogue import Call, read_notebook
from flatsharp.sections.execution import NotebookError, OwnKernel, one_line, quieten_libraries
from flatsharp.sections.opening import Planned


def plan(calls: Sequence[Call]) -> dict[str, list[Job]]:
    """Each call's jobs. One kernel serves all, since starting one takes longer than planning."""
    quieten_libraries()
    notebook = nbformat.v4.new_notebook()
    client = NotebookClient(notebook, kernel_manager_class=OwnKernel, shutdown_kernel="immediate")
    # Login nodes cap the address space. torch maps 3 GB of it, and glibc 64 MB for each thread.
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX, for this process
    kernel = client.setup_kernel(cleanup_kc=True, env={"MALLOC_ARENA_MAX": "1", **os.environ})
    with tempfile.TemporaryDirectory() as scratch, kernel:
        paths = {call.stem: Path(scratch) / f"{index}.jsonl" for index, call in enumerate(calls)}
        for call in calls:
            paths[call.stem].touch()
            try:
                for source in _sources(call, paths[call.stem]):
                    notebook.cells = [nbformat.v4.new_code_cell(source)]
                    client.execute_cell(notebook.cells[0], 0)
            except (CellExecutionError, DeadKernelError) as error:
                if isinstance(error, DeadKernelError):
                    raise NotebookError(f"{call.stem}: its kernel died in planning") from error
                if error.ename != Planned.__name__:
                    cause = one_line(error.ename, error.evalue)
                    raise NotebookError(f"{call.stem}: {cause}") from error
        lines = {stem: path.read_text().splitlines() for stem, path in paths.items()}
    return {stem: [Job.from_json(json.loads(line)) for line in lines[stem]] for stem in lines}


def _sources(call: Call, path: Path) -> list[str]:
    """The notebook through its last `plan` cell, or all of it, with the call's parameters."""
    cells = [cell for cell in read_notebook(call.path).cells if cell.cell_type == "code"]
    tagged = [n for n, cell in enumerate(cells, 1) if "plan" in cell.metadata.get("tags", ())]
    sources = [
        f"from flatsharp.sections.opening import plan_only; plan_only({str(path)!r}, {not tagged})",
        "%reset -f",
    ]
    for cell in cells[: max(tagged, default=None)]:
        sources.append(cell.source)
        if "parameters" in cell.metadata.get("tags", ()):
            sources.append(
                "\n".join(f"{key} = {value!r}" for key, value in call.parameters.items())
            )
    return sources
