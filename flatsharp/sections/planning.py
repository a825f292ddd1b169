"""Ask notebooks which runs they need, by executing their first cells in a real kernel."""

import ctypes
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from flatsharp._compute.jobs import Job
from flatsharp.errors import LeftOut
from flatsharp.sections import opening
from flatsharp.sections.execution import Call, NotebookError, OwnKernel, one_line, quieten_libraries

REQUEST = re.compile(r"\b(study|ladder)\.(results|gather)\(")


def plan(calls: Sequence[Call]) -> dict[Call, list[Job]]:
    """Each call's jobs. One kernel serves all, since starting one takes longer than planning."""
    quieten_libraries()
    notebook = nbformat.v4.new_notebook()
    client = NotebookClient(notebook, kernel_manager_class=OwnKernel, shutdown_kernel="immediate")
    # Login nodes cap the address space. torch maps 3 GB of it, and glibc 64 MB for each thread.
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX, for this process
    kernel = client.setup_kernel(cleanup_kc=True, env={"MALLOC_ARENA_MAX": "1", **os.environ})
    plans = {}
    with tempfile.TemporaryDirectory() as scratch, kernel:
        for call in calls:
            (path := Path(scratch) / "jobs.jsonl").write_text("")
            try:
                for source in _sources(call, path):
                    notebook.cells = [nbformat.v4.new_code_cell(source)]
                    client.execute_cell(notebook.cells[0], 0)
            except DeadKernelError as error:
                raise NotebookError(f"{call.name}: its kernel died in planning") from error
            except CellExecutionError as error:
                if error.ename != LeftOut.__name__:
                    cause = one_line(error.ename, error.evalue)
                    raise NotebookError(f"{call.name}: {cause}") from error
            plans[call] = [Job.from_json(json.loads(job)) for job in path.read_text().splitlines()]
    return plans


def record_in(path: str) -> None:
    """From now on, the notebooks in this kernel write their jobs to `path`."""

    def record(jobs: list[Job]) -> None:
        with Path(path).open("a") as file:
            file.writelines(json.dumps(job.to_json(sealed=False)) + "\n" for job in jobs)

    opening.planning = record


def _sources(call: Call, path: Path) -> Iterator[str]:
    """The notebook through its last request for runs, with the call's parameters."""
    if not (asking := [n for n, cell in enumerate(call.cells) if REQUEST.search(cell.source)]):
        return
    yield f"from flatsharp.sections.planning import record_in; record_in({str(path)!r})"
    yield "%reset -f"
    for index, cell in enumerate(call.cells):
        if index > asking[-1] and path.stat().st_size:  # a request in a function is made later
            return
        yield cell.source
        if "parameters" in cell.metadata.get("tags", ()):
            yield "\n".join(f"{key} = {value!r}" for key, value in call.parameters.items())
