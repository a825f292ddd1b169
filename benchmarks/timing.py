"""Timing pieces of work side by side, and the table of results."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Row:
    """One comparison: what was timed, against what, the ratio aimed at and the ratio found."""

    work: str
    baseline: str
    target: str
    measured: str
    met: bool | None  # None where it could not be measured

    def noting(self, note: str) -> "Row":
        return replace(self, measured=f"{self.measured}; {note}")

    def on(self, network: str) -> "Row":
        return replace(self, work=f"{network}: {self.work}")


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


def timed(*works: Callable[[], object], rounds: int = 1) -> list[float]:
    """The same in the processor's time, so that other work on the machine matters less."""
    return interleave(*works, rounds=rounds, clock=time.process_time)


def at_most(work: str, baseline: str, limit: float, ours: float, theirs: float) -> Row:
    measured = f"{ours / theirs:.2f}× ({ours:.3g} s against {theirs:.3g} s)"
    return Row(work, baseline, f"≤ {limit}× its time", measured, ours <= limit * theirs)


def at_least(
    work: str, baseline: str, factor: float, ours: float, theirs: float, agree: bool = True
) -> Row:
    ratio = theirs / ours
    measured = f"{ratio:.{0 if ratio > 100 else 2}f}× ({ours:.3g} s against {theirs:.3g} s)"
    measured += "" if agree else ", but the values differ"
    return Row(work, baseline, f"≥ {factor}× as fast", measured, agree and ratio >= factor)


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print("| work | baseline | target | measured | met |\n|---|---|---|---|---|", flush=True)
    for row in rows:
        met = {True: "yes", False: "**no**", None: "–"}[row.met]
        cells = row.work, row.baseline, row.target, row.measured, met
        print(f"| {' | '.join(cells)} |", flush=True)
