"""The first call of every notebook: its parameters in, the study and the paper out."""

import json
import sys
import warnings
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from textwrap import shorten
from typing import Any

import matplotlib as mpl

from flatsharp._compute.jobs import Job
from flatsharp.errors import show_data_warnings_once
from flatsharp.locations import working_folder
from flatsharp.report.figures import SERIES_COLOURS, STYLE
from flatsharp.report.names import CONDITION_STYLES, LABELS
from flatsharp.report.outputs import Origin, Paper
from flatsharp.sections.catalogue import assigned_names, check_parameters
from flatsharp.sections.kernel import LivePaper, history_of
from flatsharp.study.profile import Profile
from flatsharp.study.profile_files import load_profile
from flatsharp.study.seeds import parse_seeds, seeds_label
from flatsharp.study.study import Study

_recorder: Callable[[list[Job]], None] | None = None


class Planned(BaseException):
    """Stops a notebook that has no `plan` cell at its first request."""


def plan_only(path: str, stop: bool) -> None:
    """From now on, notebooks here write their jobs to `path`, and train and save nothing."""
    global _recorder

    def _recorder(jobs: list[Job]) -> None:
        with Path(path).open("a") as file:
            file.writelines(json.dumps(job.to_json(sealed=False)) + "\n" for job in jobs)
        if stop:
            raise Planned


def open_section(
    notebook: str, profile: object, seeds: object, out: object, *own_parameters: str
) -> tuple[Study, Paper]:
    """`own_parameters` names the notebook's parameters besides the three that all have."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    check_parameters(notebook, _injected(shell), ["profile", "seeds", "out", *own_parameters])
    loaded = load_profile(str(profile))
    chosen = None if seeds is None or seeds == "" else parse_seeds(seeds)
    scale = f"{loaded.name} profile" + (f" ({loaded.description})" if loaded.description else "")
    scale += f", seeds {shorten(', '.join(map(str, chosen)), 40)}" if chosen else ""
    subsets = {name: m.examples for name, m in loaded.measures.items() if m.examples and not m.skip}
    study, folder = Study(loaded, chosen, planning=_recorder), output_folder(loaded, chosen, out)
    origin = Origin(scale, subsets, loaded.settings_of(notebook, chosen), study.sources)
    spare = cycle(SERIES_COLOURS)
    for name, condition in loaded.conditions.items():
        LABELS.update({name: condition.label} if condition.label else {})
        CONDITION_STYLES[name] = (condition.colour or next(spare), condition.marker)
    mpl.rcParams.update(STYLE)
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's widgets, which we never show
    show_data_warnings_once()
    if hasattr(shell, "kernel") and _recorder is None:
        history = history_of(shell)
        study.on_results = lambda runs: history.note(hash(runs.to_csv()))
        return study, LivePaper(folder, notebook, origin, history)
    paper = Paper(folder, notebook, origin)
    paper.saves = _recorder is None
    return study, paper


def output_folder(profile: Profile, seeds: tuple[int, ...] | None, out: object) -> Path:
    if out is None or out == "":
        suffix = f"-seeds-{seeds_label(seeds)}" if seeds else ""
        return working_folder() / "paper" / f"{profile.name}{suffix}"
    folder = Path(str(out)).expanduser()
    if folder.is_file():
        raise ValueError(f"the output folder {folder} is a file; give a folder")
    return folder


def _injected(shell: Any) -> list[str]:
    """The names that papermill's cell has set. papermill itself only warns of a misspelt one."""
    history = shell.user_ns["In"] if shell else []
    cells = [cell for cell in history if cell.startswith("# Parameters\n")]
    return [name for name in assigned_names(cells[-1]) if "PAPERMILL" not in name] if cells else []
