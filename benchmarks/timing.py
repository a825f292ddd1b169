"""Timing pieces of work side by side, and the table of results."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One comparison: what was timed, against what, the ratio aimed at and the ratio found."""

    work: str
    baseline: str
    target: str
    measured: str
    met: bool | None  # None where it could not be measured


def interleave(
    *works: Callable[[], object], rounds: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The median seconds of each work, run in turn.

    The order is reversed at each round, so that drift in the machine's speed favours none.
    """
    seconds: list[list[float]] = [[] for _ in works]
    turns = list(zip(works, seconds, strict=True))
    for _ in range(rounds):
        for work, taken in turns:
            gc.collect()
            start = clock()
            work()
            taken.append(clock() - start)
        turns.reverse()
    return [statistics.median(taken) for taken in seconds]


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print("| work | baseline | target | measured | met |\n|---|---|---|---|---|", flush=True)
    for row in rows:
        met = {True: "yes", False: "**no**", None: "–"}[row.met]
        cells = row.work, row.baseline, row.target, row.measured, met
        print(f"| {' | '.join(cells)} |", flush=True)
