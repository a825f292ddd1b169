"""Rows of `findings.judge` in plain words."""

import math

import pandas as pd

from flatsharp.locations import WORDS
from flatsharp.report.names import label
from flatsharp.report.text import MISSING, number

SEEDS_FOR_AN_INTERVAL = 3  # two give one that is thirteen standard errors wide
NOT_CONVERGED = "†"


def in_words(rows: pd.DataFrame, by: str | None = None) -> str:
    """Each effect with its plain 95% interval, named by `by` or, if several, by condition.

    For example: `×1.19 (1.06 to 1.34) for SAM and ×115 (93.7 to 140) for Augment`.
    """
    known, by = rows.dropna(subset="effect"), by or ("condition" if len(rows) > 1 else None)
    words = [
        with_interval(row) + (f" for {label(row[by])}" if by else "") for _, row in known.iterrows()
    ]
    *first, last = words or ["an unknown amount"]
    text = f"{', '.join(first)} and {last}" if first else last
    return f"{text} [{notes}]" if (notes := notes_on(rows)) else text


def notes_on(rows: pd.DataFrame) -> str:
    """Why some rows give no finding, and what their mark means."""
    notes = [f"no finding: {note}" for note in rows.note.dropna().unique() if note]
    if not rows.converged.all():
        notes.append(f"{NOT_CONVERGED} marks an iteration that did not converge")
    return "; ".join(notes)


def with_interval(row: pd.Series, interval: bool = True) -> str:
    """One row's effect: `×1.14 (1.02 to 1.27)`, or `+2.5 points (1.3 to 3.8)`."""
    if math.isnan(row.effect):
        return MISSING
    text = "×" if row.unit == "ratio" else "+" if row.effect > 1e-12 else ""
    text += _size(row, row.effect) + (" points" if points_in(row.measure) else "")
    if interval and row.seeds >= SEEDS_FOR_AN_INTERVAL and not math.isnan(row.low_alone):
        text += f" ({_size(row, row.low_alone)} to {_size(row, row.high_alone)})"
    return text if row.converged else text + NOT_CONVERGED


def _size(row: pd.Series, value: float) -> str:
    """An effect or an end of its interval, in the unit that the row is told in."""
    if points := points_in(row.measure):
        decimals = 2 if 0.005 < abs(value * points) < 0.05 else 1
        return f"{value * points:z.{decimals}f}".replace("-", "−")
    return number(value)


def points_in(measure: str) -> float | None:
    """How many percentage points one unit of a measure is, if it is told in points."""
    found = (n for name, n in WORDS["points"].items() if f"{measure}_".startswith(f"{name}_"))
    return next(found, None)
