"""Tables: full numbers for the CSV, and text for the reader."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from flatsharp.locations import WORDS
from flatsharp.report.findings import in_order
from flatsharp.report.names import label, value_label
from flatsharp.report.sentences import by_finding, span
from flatsharp.report.statistics import ALPHA, pseudo_values
from flatsharp.report.text import MISSING, latex, mean_and_error, number

ROWS_ON_A_PAGE = 48
CHARACTERS_IN_A_LINE = 125
HEADING_WIDTH = 13
LONG_TEXT, WRAPPED = 28, r">{\raggedright\arraybackslash}p{0.22\linewidth}"


@dataclass(frozen=True)
class Table:
    data: pd.DataFrame
    shown: pd.DataFrame
    left: int  # how many of the first columns are aligned left
    legend: str = ""

    @classmethod
    def plain(cls, frame: pd.DataFrame, digits: int = 3) -> "Table":
        """A table that shows `frame` as it is."""
        numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
        shown = frame.astype(object).map(lambda value: _text(value, digits))
        return cls(frame, shown, [*numeric, True].index(True))

    def to_html(self) -> str:
        """A table that scrolls sideways where it is wider than the notebook."""
        table = self.shown.rename(columns=label).to_html(index=False, border=0)
        table = re.sub("<(t[dh])>", r'<\1 style="padding: 0.4em; font-size: 0.85em">', table)
        return f'<div style="overflow-x: auto">{table}</div>'

    def to_latex(self, caption: str, name: str) -> str:
        """A booktabs table with its caption (already LaTeX). A wide one is set in two panels."""
        caption = rf"\captionof{{table}}{{{caption}}}\label{{tab:{name}}}"
        if len(self.shown) > ROWS_ON_A_PAGE:
            body = self._tabular(self.shown, environment="longtable")
            return f"\\begin{{longresult}}{{{caption}}}\n{body}\\end{{longresult}}\n"
        keys, rest = list(self.shown.columns[: self.left]), list(self.shown.columns[self.left :])
        half = math.ceil(len(rest) / 2)
        wide = self.shown.map(len).max().sum() > CHARACTERS_IN_A_LINE and len(rest) > 4
        wide = wide and 2 * len(self.shown) <= ROWS_ON_A_PAGE
        panels = self._panels(keys, rest[:half], rest[half:]) if wide else [self.shown]
        bodies = [self._tabular(panel).rstrip() for panel in panels]
        body = "\\par\\medskip\n".join(f"\\fitwidth{{%\n{body}}}" for body in bodies)
        return f"\\begin{{result}}\n{caption}\n{body}\n\\end{{result}}\n"

    def _panels(self, keys: list[str], upper: list[str], lower: list[str]) -> list[pd.DataFrame]:
        """A row with values in one panel only is left out of the other, if keys identify it."""
        entry = (self.shown.iloc[:, 0] != "").cumsum()  # a blank key continues the row above
        filled = (self.shown != MISSING).groupby(entry).transform("any")
        above, below = filled[upper].any(axis=1), filled[lower].any(axis=1)
        always = ~(above | below) | (not keys)
        panels = [(above | always, upper), (below | always, lower)]
        return [self.shown.loc[rows, keys + columns] for rows, columns in panels if rows.any()]

    def _tabular(self, shown: pd.DataFrame, environment: str | None = None) -> str:
        # A table that runs over pages cannot be scaled to the line, so its long texts wrap.
        wraps = (shown.map(len).max() > LONG_TEXT) & (environment == "longtable")
        columns = "".join(WRAPPED if wrap else "l" for wrap in wraps.iloc[: self.left])
        columns += "r" * (shown.shape[1] - self.left)
        styler = shown.style.hide(axis="index").format(latex).format_index(_heading, axis=1)
        return styler.to_latex(column_format=columns, hrules=True, environment=environment)


def summarise(
    runs: pd.DataFrame,
    by: str | Sequence[str],
    measures: Sequence[str],
    marks: pd.DataFrame | None = None,
) -> Table:
    """Mean (SEM) over seeds for each group. `marks` are decided cells, grouped by the row's label.

    A diverged run, or a value that could not be measured, is counted and never skipped silently.
    """
    keys = [by] if isinstance(by, str) else list(by)
    arrows = {} if marks is None else _arrows(marks)
    data, shown = [], []
    for values, group in runs.groupby(keys, sort=False, dropna=False):
        names = [f"{v:g}" if isinstance(v, float) else value_label(v) for v in values]
        sound = group[group.outcome == "finished"]
        row = dict(zip(keys, values, strict=True)) | {"runs": len(group), "finished": len(sound)}
        text = [*names, _count(len(sound), len(group))]
        for measure in measures:
            present = sound[measure].dropna()
            mean, error = float(present.mean()), standard_error(present, measure)
            row |= {measure: mean, f"{measure}_sem": error, f"{measure}_n": len(present)}
            short = f" [{len(present)} of {len(group)}]" if 0 < len(present) < len(sound) else ""
            arrow = arrows.get((", ".join(names), measure), "")
            text.append(arrow + mean_and_error(mean, error) + short)
        data.append(row)
        shown.append(text)
    legend = "Mean (SEM) over seeds."
    for column in (f"{measure}_left_out" for measure in measures if f"{measure}_left_out" in runs):
        reasons = "; ".join(runs[column].dropna().unique())
        legend += f" {label(column.removesuffix('_left_out'))} is left out: {reasons}." * bool(
            reasons
        )
    if marks is not None:
        legend += f" ↑ and ↓ mark a significant rise or fall (paired, corrected, α = {ALPHA})."
    frame = pd.DataFrame(shown, columns=[*keys, "runs", *measures])
    return Table(pd.DataFrame(data), frame, len(keys), legend)


def findings_table(rows: pd.DataFrame) -> Table:
    """Rows of `judge` in brief: a line for each claim, measure and finding."""
    lines = []
    for claim, own in in_order(rows).dropna(subset="effect").groupby("claim", sort=False):
        two_tasks = own.groupby(["dataset", "model"]).ngroups == own.dataset.nunique() == 2
        parts = own.groupby(["measure", *["dataset"] * two_tasks], sort=False)
        wording = WORDS["findings"].get(claim, "")
        head = [claim, wording[:1].upper() + wording[1:]]
        if parts.ngroups > 1:
            lines.append([*head, "", "", "", ""])
        for (measure, *dataset), part in parts:
            if parts.ngroups > 1:
                names = [label(measure).removesuffix(" (%)")] * (own.measure.nunique() > 1)
                head = ["", f"– {', '.join([*names, *map(value_label, dataset)])}"]
            for finding, cells, some in by_finding(part):
                if finding == "descriptive" and len(some) > 1:
                    claimed = (some.effect - (some.unit == "ratio")) * some.expected > 0
                    cells = f"{claimed.sum()} of {len(some)} lean as claimed"
                seeds = " to ".join(map(str, dict.fromkeys([some.seeds.min(), some.seeds.max()])))
                lines.append(
                    [*head, finding, cells, span(some), MISSING if seeds == "0" else seeds]
                )
                head = ["", ""]
    shown = pd.DataFrame(lines, columns=["id", "claim", "finding", "cells", "effect", "seeds"])
    return Table(rows, shown, left=5)


def standard_error(values: pd.Series, measure: str) -> float:
    """The SEM over seeds; by the jackknife for disagreement, whose values share seeds."""
    return float((pd.Series(pseudo_values(values)) if measure == "disagreement" else values).sem())


def _arrows(cells: pd.DataFrame) -> dict[tuple[str, str], str]:
    significant = cells[cells.outcome != "neither"]
    return {(c.group, c.measure): "↑" if c.sign > 0 else "↓" for c in significant.itertuples()}


def _count(sound: int, total: int) -> str:
    return str(total) if sound == total else f"{sound} of {total}"


def _text(value: object, digits: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        whole = math.isfinite(value) and value.is_integer() and abs(value) < 1e5
        return str(int(value)).replace("-", "−") if whole else number(value, digits)
    return MISSING if value is None or value is pd.NA else value_label(value)


def _heading(name: object) -> str:
    lines = textwrap.wrap(label(name), HEADING_WIDTH, break_long_words=False)
    return r"\heading{" + r"\\".join(map(latex, lines)) + "}"
