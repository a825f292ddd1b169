"""In a live kernel, cells run in any order. This keeps what is out of date from being saved.

Each variable remembers the cell runs that it was computed from. A cell run is out of date if it
failed, or if that cell has since opened the section anew or got other results from the study.
"""

import dis
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from flatsharp.errors import in_one_line
from flatsharp.report.outputs import Origin, Paper
from flatsharp.report.saved import digest_of_results

AGAIN = "Run the cells again from the one with `open_section`; finished runs are not trained twice."


@dataclass(eq=False)
class _Run:
    cell: str
    code: str
    reads: dict[str, set["_Run"]]
    writes: set[str]
    got: list[object] = field(default_factory=list)  # from `open_section` and the study
    failed: bool = False

    @property
    def basis(self) -> set["_Run"]:
        return {self}.union(*self.reads.values())


class History:
    """The cells that a kernel has run since a section was first opened in it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._bases: dict[str, set[_Run]] = {}  # by variable
        self.latest: dict[str, _Run] = {}  # by cell
        self.makers: dict[str, _Run] = {}  # by output file
        self._begin()
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    def _begin(self, info: object = None) -> None:
        request = self._shell.get_parent()
        code, variables = request["content"].get("code", ""), self._shell.user_ns
        reads, writes = _names(self._shell.transform_cell(code))
        for function in [variables.get(name) for name in reads]:
            if isinstance(function, FunctionType) and function.__globals__ is variables:
                reads |= _names(function.__code__)[0] - writes
        bases = {name: self._bases[name] for name in sorted(reads) if name in self._bases}
        cell = request["metadata"].get("cellId") or code  # only editors name their cells
        self.now = self.latest[cell] = _Run(cell, code, bases, writes)
        self.attended = request["content"].get("allow_stdin", True)  # papermill skips no cell

    def _end(self, result: Any) -> None:
        self.now.failed = not (result and result.success)
        self._bases |= dict.fromkeys(self.now.writes, self.now.basis)

    def note(self, *got: object) -> None:
        self.now.got += got

    def outdated(self, basis: set[_Run]) -> bool:
        return any(run.failed or run.got != self.latest[run.cell].got for run in basis)


history_of = cache(History)


def _names(code: Any) -> tuple[set[str], set[str]]:
    """The variables that source or a code object takes from other cells, and those it sets."""
    steps = []
    with suppress(SyntaxError):
        steps = list(dis.get_instructions(code))
    reads, writes = set(), set()
    for step in steps:
        if step.opname == "STORE_NAME":
            writes.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in writes:
            reads.add(step.argval)
    used = {step.argval for step in steps if step.opname == "LOAD_NAME"}
    for inner in (step.argval for step in steps if isinstance(step.argval, CodeType)):
        if inner.co_name.startswith("<") or inner.co_name in used:  # and not merely defined here
            reads |= _names(inner)[0] - writes
    return reads, writes


class LivePaper(Paper):
    """Refuses outputs of out-of-date variables, and a save that would lose a skipped cell's."""

    def __init__(self, folder: Path, notebook: str, origin: Origin, history: History) -> None:
        super().__init__(folder, notebook, origin)
        self._history, self._opening = history, history.now
        self._valued: dict[str, _Run] = {}  # values share one file, and may not share a cell
        self._others = digest_of_results(folder, without=notebook, checked=False)
        if not history.attended and (folder / "notebooks").is_dir():
            self._links = ".."  # where the command keeps the executed notebook
        history.note(self)
        for run in history.latest.values():  # reloading an unpaired script renames its cells
            run.failed |= run.code == history.now.code and run is not history.now

    def _put(self, path: str, content: bytes) -> None:
        reads = self._history.now.reads
        if old := [f"`{name}`" for name in reads if self._history.outdated(reads[name])]:
            _refuse(
                f"these results are not of these parameters: {', '.join(old)} came from a cell "
                f"that was cut short, or from before the parameters or the runs changed. {AGAIN}"
            )
        super()._put(path, content)
        self._history.makers[path] = self._history.now

    def value(self, name: str, number: object) -> None:
        super().value(name, number)
        self._valued[f"the value {name}"] = self._history.now

    def _check(self, lost: dict[str, bool]) -> None:
        history = self._history
        made = [path for part in self._parts.values() for path in part.files]
        users = [run for run in history.latest.values() if self._opening in run.basis]
        if history.outdated(history.now.basis) or any(
            run.failed and "paper" in run.reads for run in users
        ):
            _refuse(f"nothing was saved, since a cell failed or was cut short. {AGAIN}")
        makers = {path: history.makers[path] for path in made} | self._valued
        if old := [name for name, run in makers.items() if history.outdated(run.basis)]:
            _refuse(f"nothing was saved, since the runs changed after {old[0]} was made. {AGAIN}")
        if not made and lost:
            _refuse(f"nothing was saved, and nothing is lost: no cell has made a result. {AGAIN}")
        if "claims.csv" in made and history.attended:
            now = digest_of_results(self.folder, without=self._notebook)
            if now != self._others:
                _refuse(f"nothing was saved, since another notebook has saved meanwhile. {AGAIN}")

        def skipped(path: str) -> bool:
            run = history.makers.get(path)
            return history.latest[run.cell] is run if run else history.attended and lost[path]

        if paths := sorted(filter(skipped, lost)):
            _refuse(
                f"nothing was saved, since these would be lost: {', '.join(paths)}. {AGAIN} "
                f"If the notebook no longer makes them, delete them from {self.folder} first."
            )


def _refuse(reason: str) -> None:
    raise in_one_line(ValueError(reason), f"Refused: {reason}")
