"""Progress and time left, in the terminal and in a notebook."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

import torch
from tqdm import tqdm

from flatsharp._compute.estimate import Estimate, estimate
from flatsharp._compute.jobs import Job
from flatsharp._compute.store import Store

SECONDS_BETWEEN_LOG_LINES = 30


class Progress:
    """One line for many jobs, each weighted by its estimated time."""

    def __init__(self, jobs: Sequence[Job], store: Store, device: str) -> None:
        cpu = torch.device("cpu")  # only the ratios matter, and the GPUs are the workers'
        self._costs: dict[object, Estimate] = {job.spec: estimate(job, store, cpu) for job in jobs}
        self._done: dict[object, float] = dict.fromkeys(self._costs, 0.0)
        self._finished = 0
        self._start = self._logged = time.monotonic()
        self._terminal = _terminal()
        self._cell, self._device = None, device
        if jobs:
            self.say(device)
        if jobs and "ipykernel" in sys.modules:
            from IPython.display import display

            # One output, updated in place, keeps the executed notebook small.
            self._cell = display(self._output(), raw=True, display_id=True)

    def advanced(self, job: Job, trained: float, measured: float) -> None:
        cost = self._costs[job.spec]
        self._done[job.spec] = trained * cost.training + measured * cost.measuring

    def finished(self, job: Job) -> None:
        self._done[job.spec] = self._costs[job.spec].seconds
        self._finished += 1

    def say(self, text: str) -> None:
        self._write(f"\r\x1b[K{text}\n" if self._terminal.isatty() else f"{text}\n")

    def show(self, last: bool = False) -> None:
        if self._cell:
            self._cell.update(self._output(), raw=True)
        if self._terminal.isatty():
            self._write(f"\r\x1b[K{self._line()}" + "\n" * last)
        elif last or time.monotonic() - self._logged > SECONDS_BETWEEN_LOG_LINES:
            self._write(f"{self._line()}\n")
            self._logged = time.monotonic()

    def close(self) -> None:
        if self._costs:
            self.show(last=True)

    def _output(self) -> dict[str, str]:
        return {"text/plain": f"{self._device}\n{self._line()}"}

    def _line(self) -> str:
        return tqdm.format_meter(
            sum(self._done.values()),
            sum(cost.seconds for cost in self._costs.values()),
            time.monotonic() - self._start,
            prefix=f"{self._finished}/{len(self._costs)} runs",
            bar_format="{desc} {percentage:3.0f}%|{bar:24}| {elapsed} so far, {remaining} left",
            ascii=True,
        )

    def _write(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full log must not stop the work
            self._terminal.write(text)
            self._terminal.flush()


def _terminal() -> TextIO:
    """Standard error; in a kernel, that of the program that started it."""
    if "ipykernel" in sys.modules:
        with suppress(OSError):
            return os.fdopen(sys.stderr.fileno(), "w", closefd=False)
        return sys.__stderr__ or sys.stderr  # this kernel leaves the descriptor alone
    return sys.stderr
