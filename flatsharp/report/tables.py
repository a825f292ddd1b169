"""Tables: full numbers for the CSV, and text for the reader."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from flatsharp.locations import RECORDS, SHIPPED
from flatsharp.report.findings import converged, pseudo_values
from flatsharp.report.names import label, value_label
from flatsharp.report.text import MISSING, latex, mean_and_error, number, read_csv
from flatsharp.report.words import NOT_CONVERGED, notes_on, with_interval

# In characters: a line of the PDF, a line of a heading, and a column whose text wraps.
LINE, HEADING, WRAPPED = 118, 12, 36


@dataclass(frozen=True)
class Table:
    data: pd.DataFrame
    shown: pd.DataFrame
    left: int  # how many of the first columns name the row
    legend: str = ""

    @classmethod
    def plain(cls, frame: pd.DataFrame, digits: int = 3) -> "Table":
        """A table that shows `frame` as it is."""
        numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
        shown = frame.astype(object).map(lambda value: _text(value, digits))
        return cls(frame, shown, [*numeric, True].index(True))

    def to_html(self) -> str:
        """A table that scrolls where it is too wide or too long for the notebook."""
        table = self.shown.rename(columns=label).to_html(index=False, border=0)
        table = re.sub("<(t[dh])>", r'<\1 style="padding: 0.4em; font-size: 0.85em">', table)
        return f'<div style="overflow: auto; max-height: 48em">{table}</div>'

    def to_latex(self) -> str:
        """Booktabs tables: as many panels as its columns need to fit the line."""
        widths = {
            name: min(WRAPPED, max(map(len, [*cells, *_heading(name)]))) + 2
            for name, cells in self.shown.items()
        }
        keys, rest = list(widths)[: self.left], list(widths)[self.left :]
        for count in range(1, len(rest) + 2):
            step = math.ceil(len(rest) / count) or 1
            panels = [keys + rest[start : start + step] for start in range(0, len(rest) or 1, step)]
            if all(sum(widths[name] for name in panel) <= LINE for panel in panels):
                break
        return "".join(self._panel(self.shown[columns]) for columns in panels)

    def _panel(self, shown: pd.DataFrame) -> str:
        columns = "".join(
            "W" if max(map(len, [*cells, ""])) > WRAPPED else "l" if index < self.left else "r"
            for index, (_, cells) in enumerate(shown.items())
        )
        styler = shown.style.hide(axis="index").format(latex)
        styler.format_index(
            lambda name: r"\heading{" + r"\\".join(map(latex, _heading(name))) + "}", axis=1
        )
        return styler.to_latex(column_format=columns, hrules=True, environment="longtable")


def summarise(runs: pd.DataFrame, by: str | Sequence[str], measures: Sequence[str]) -> Table:
    """Mean (SEM) over seeds for each group.

    A diverged run, or a value that could not be measured, is counted and never skipped silently.
    """
    keys, legend = [by] if isinstance(by, str) else list(by), "Mean (SEM) over seeds."
    left_out = runs.reindex(columns=[f"{measure}_left_out" for measure in measures])
    for measure, (_, reasons) in zip(measures, left_out.items(), strict=True):
        if reasons.notna().any():
            legend += f" {label(measure)} is left out: {'; '.join(reasons.dropna().unique())}."
    if not all(converged(runs, measure) for measure in measures):
        legend += f" {NOT_CONVERGED} marks an iteration that did not converge."
    data, shown = [], []
    for values, group in runs.groupby(keys, sort=False, dropna=False):
        sound = group[group.outcome == "finished"]
        row = dict(zip(keys, values, strict=True)) | {"runs": len(group), "finished": len(sound)}
        text = [f"{v:g}" if isinstance(v, float) else value_label(v) for v in values]
        text.append(
            str(len(group)) if len(sound) == len(group) else f"{len(sound)} of {len(group)}"
        )
        for measure in measures:
            present = sound[measure].dropna()
            # The values of disagreement share seeds, so its error is the jackknife's.
            error = (pseudo_values(present) if measure == "disagreement" else present).sem()
            row |= {measure: present.mean(), f"{measure}_sem": error, f"{measure}_n": len(present)}
            marks = f" [{len(present)} of {len(group)}]" if 0 < len(present) < len(sound) else ""
            if not converged(sound, measure):
                row[f"{measure}_converged"], marks = False, marks + NOT_CONVERGED
            text.append(mean_and_error(present.mean(), error) + marks)
        data.append(row)
        shown.append(text)
    frame = pd.DataFrame(shown, columns=[*keys, "runs", *measures])
    empty = [m for m in measures if left_out[f"{m}_left_out"].notna().all()]
    return Table(pd.DataFrame(data), frame.drop(columns=empty), len(keys), legend)


def effects_table(
    rows: pd.DataFrame, by: str | Sequence[str] = "condition", across: str = "measure"
) -> Table:
    """Rows of `judge`: a line for each value of `by`, and a column for each value of `across`."""
    keys = [by] if isinstance(by, str) else list(by)
    words = rows.assign(words=[with_interval(row) for _, row in rows.iterrows()])
    wide = words.pivot_table("words", keys, across, "first", sort=False).reset_index()
    legend = "Each effect with its plain 95% interval, from three seeds up; × marks a ratio."
    legend += f" Notes: {notes}." if (notes := notes_on(rows)) else ""
    data = rows.drop(columns=["claim", "expected", "finding", "planned"])  # findings.csv has these
    return Table(data, Table.plain(wide.rename_axis(columns=None)).shown, len(keys), legend)


def long_form(
    runs: pd.DataFrame, measures: Sequence[str], column: str, names: Mapping[str, str]
) -> pd.DataFrame:
    """Stack `runs` once for each suffix in `names`, with `<measure>_<suffix>` as `<measure>`.

    The empty suffix is the plain measure. `column` holds each suffix's name.
    """
    frames = []
    for suffix, name in names.items():
        source = {m: f"{m}_{suffix}" if suffix else m for m in measures}
        marks = {f"{m}_converged": runs.get(f"{source[m]}_converged") for m in measures}
        frames.append(
            runs.assign(**{m: runs[source[m]] for m in measures} | marks | {column: name})
        )
    return pd.concat(frames, ignore_index=True)


def published(experiment: str) -> pd.DataFrame:
    """The paper's means for one experiment, a row for each setting, as if they were one seed's.

    `<measure>_sem` holds the standard errors that we know.
    """
    numbers = pd.read_csv(SHIPPED / "paper" / "published.csv").fillna({"setting": ""})
    keys = ["dataset", "model", "condition", "setting"]
    wide = numbers[numbers.experiment == experiment].pivot(index=keys, columns="metric")
    runs = wide["mean"].join(wide["sem"].add_suffix("_sem")).dropna(axis=1, how="all").reset_index()
    name, level = (runs.setting.str.partition("=")[part] for part in (0, 2))
    if experiment in ("rho_sweep", "random_labels"):
        runs[name[0]] = level.astype(float)
    return runs.rename_axis(columns=None).assign(seed=0)


def shipped_findings() -> pd.DataFrame:
    """The findings of the study that comes with the project, from a copy that no run rewrites."""
    return read_csv(RECORDS / "findings.csv")


def _text(value: object, digits: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        whole = math.isfinite(value) and value.is_integer() and abs(value) < 1e5
        return str(int(value)).replace("-", "−") if whole else number(value, digits)
    return MISSING if value is None or value is pd.NA else value_label(value)


def _heading(name: object) -> list[str]:
    return textwrap.wrap(label(name), HEADING, break_long_words=False)
