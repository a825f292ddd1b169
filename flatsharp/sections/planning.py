"""Ask a notebook which runs it needs, by executing it up to its call of the study."""

import contextlib
import io
from typing import Any

import matplotlib as mpl

from flatsharp._compute.jobs import Job
from flatsharp.sections.catalogue import Call, read_notebook
from flatsharp.sections.opening import planning
from flatsharp.study.study import Planned


def plan(call: Call) -> list[Job]:
    cells = [cell for cell in read_notebook(call.path).cells if cell.cell_type == "code"]
    if not any("study.results(" in c.source or "study.gather(" in c.source for c in cells):
        return []
    mpl.use("agg")
    namespace: dict[str, Any] = {"__name__": "__main__"}
    token = planning.set(True)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for cell in cells:
                exec(compile(cell.source, call.path.name, "exec"), namespace)
                if "parameters" in cell.metadata.get("tags", ()):
                    namespace |= call.parameters
    except Planned as planned:
        return planned.jobs
    finally:
        planning.reset(token)
    return []
