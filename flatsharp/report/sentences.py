"""Rows of `findings.judge` in plain words."""

import math
from collections.abc import Iterable, Iterator

import pandas as pd

from flatsharp.locations import WORDS
from flatsharp.report.names import label, value_label
from flatsharp.report.statistics import PAIRS_FOR_AN_INTERVAL
from flatsharp.report.text import MISSING, number

FINDINGS = {
    "holds": "holds",
    "reversed": "is reversed",
    "absent": "is too small to matter",
    "undecided": "is undecided",
    "descriptive": "is not tested",
}
# Characters of a list of cells, in a table and in prose. More cells than fit are counted instead.
LONGEST_LIST, LONGEST_IN_PROSE = 28, 42


def listed(words: Iterable[str]) -> str:
    """`a, b and c`."""
    *first, last = [*words] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def points_in(measure: str) -> float | None:
    """How many percentage points one unit of a measure is, if it is told in points."""
    return next((n for name, n in WORDS["points"].items() if measure.startswith(name)), None)


def in_words(row: pd.Series) -> str:
    """A row's effect, with its interval if it has enough seeds: `×1.14 (1.02 to 1.27)`."""
    if math.isnan(row.effect):
        return MISSING
    interval = f" ({_size(row, row.low)} to {_size(row, row.high)})"
    return _effect(row) + _unit(row) + interval * bool(row.seeds >= PAIRS_FOR_AN_INTERVAL)


def span(rows: pd.DataFrame) -> str:
    """The least and the greatest effect of rows in one unit; of one row, `in_words`."""
    rows = rows.dropna(subset="effect").sort_values("effect")
    if len(rows) < 2:
        return in_words(rows.iloc[0]) if len(rows) else ""
    ends = dict.fromkeys(_effect(rows.iloc[end]) for end in (0, -1))
    return " to ".join(ends) + _unit(rows.iloc[0])


def by_finding(
    rows: pd.DataFrame, longest: int = LONGEST_LIST
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each finding among the rows that have an effect: its name, its cells in words, its rows."""
    rows = rows.dropna(subset="effect")
    names = _names(rows)
    present = [finding for finding in FINDINGS if finding in set(rows.finding)]
    for finding in present:
        mine = (rows.finding == finding).to_numpy()
        options = [listed(names[mine])]
        # "All but SAM" would seem to leave out "Augment + SAM" as well.
        if len(present) > 1 and not any(a in b for a in names[~mine] for b in names[mine]):
            options.append(f"all but {listed(names[~mine])}")
        if len(present) == 1:
            count = "both cells" if len(rows) == 2 else f"all {len(rows)} cells"
        elif finding == present[-1]:
            count = f"the other {mine.sum()}"
        else:
            count = f"{mine.sum()} of {len(rows)} cells"
        fitting = [words for words in options if len(words) <= longest or mine.sum() == 1]
        yield finding, [*fitting, count][0], rows[mine]


def tally(rows: pd.DataFrame) -> str:
    """What follows "The effect": `holds for SAM and Augment, at ×14.4 to ×115; is …`."""
    alone = len(rows.dropna(subset="effect")) == 1
    clauses = []
    for finding, cells, own in by_finding(rows, LONGEST_IN_PROSE):
        where = f" for {cells}" * (not alone)
        untested = f"comes to {span(own)}{where}, with no test"
        tested = f"{FINDINGS[finding]}{where}, at {span(own)}"
        clauses.append(untested if finding == "descriptive" else tested)
    return "; it ".join(clauses)


def each(rows: pd.DataFrame, by: str = "condition") -> str:
    """Every row's effect under its name in the column `by`, and no finding."""
    rows = rows.dropna(subset="effect")
    return "; ".join(f"{label(r[by])}, {in_words(r)}" for _, r in rows.iterrows()) or "not measured"


def told(rows: pd.DataFrame) -> str:
    """One claim's rows as a paragraph, with every effect and interval."""
    if rows.empty:
        return "No run bears on this claim."
    wording = WORDS["findings"].get(claim := rows.claim.iloc[0])
    text = f"{claim}, the claim that {wording}." if wording else f"{claim}."
    if (rows := rows.dropna(subset="effect")).empty:
        return f"{text} No pair of runs bears on it."
    tasks = rows.groupby(["dataset", "model"]).ngroups
    for (dataset, model, measure), own in rows.groupby(["dataset", "model", "measure"], sort=False):
        task = f", {value_label(model)} on {value_label(dataset)}" * (tasks > 1)
        correlation = ", as a rank correlation" * _is_correlation(own.iloc[0])
        text += f" {label(measure)}{correlation}{task}."
        for finding, _, cells in by_finding(own):
            few = (most := cells.seeds.max()) < PAIRS_FOR_AN_INTERVAL
            why = f", with only {most} seed{'s' * int(most > 1)}" * bool(few and most)
            text += f" The effect {FINDINGS[finding]}{why}: {each(cells)}."
    return text


def _names(rows: pd.DataFrame) -> pd.Series:
    """What tells the rows apart: their conditions, or else their measures."""
    alike = rows.condition.nunique() == 1 < rows.measure.nunique()
    return (rows.measure if alike else rows.condition).map(label).astype(object)


def _is_correlation(row: pd.Series) -> bool:
    return bool(row.smallest == WORDS["smallest"]["correlation"])


def _points(row: pd.Series) -> float | None:
    return None if row.unit == "ratio" or _is_correlation(row) else points_in(row.measure)


def _size(row: pd.Series, value: float) -> str:
    if points := _points(row):
        return f"{value * points:z.{2 if 0.005 < abs(value * points) < 0.05 else 1}f}".replace(
            "-", "−"
        )
    return f"{value:z.2f}".replace("-", "−") if _is_correlation(row) else number(value)


def _effect(row: pd.Series) -> str:
    return ("×" if row.unit == "ratio" else "+" * bool(row.effect > 1e-12)) + _size(row, row.effect)


def _unit(row: pd.Series) -> str:
    return " points" * bool(_points(row))
