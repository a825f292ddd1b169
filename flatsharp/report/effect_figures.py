"""Plots of effects: how far a measure is from its control's."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from flatsharp.report.figures import SERIES_MARKERS, legend, level_ticks, panels
from flatsharp.report.names import label, unit_of
from flatsharp.report.sentences import points_in
from flatsharp.report.statistics import PAIRS_FOR_AN_INTERVAL

# Okabe and Ito's, in an order whose neighbours also differ in grey.
COLOURS = ("#000000", "#E69F00", "#0072B2", "#CC79A7", "#009E73", "#56B4E9", "#D55E00")


def draw_effects(
    axes: Axes, series: Mapping[str, pd.DataFrame], by: str = "condition", order: Sequence[str] = ()
) -> None:
    """A forest plot of rows of `judge`, all in one unit: a line for each value of `by`, and a
    marker for each series. The band holds the effects that are too small to matter."""
    rows = pd.concat(series.values())
    places, step = list(order or rows[by].unique()), min(0.3, 0.75 / len(series))
    for index, (name, own) in enumerate(series.items()):
        place = own[by].map(places.index).astype(float) + step * (index - (len(series) - 1) / 2)
        scale, enough = _scales(own), (own.seeds >= PAIRS_FOR_AN_INTERVAL).to_numpy()
        colour, marker = COLOURS[index % 7], SERIES_MARKERS[index % 7]
        if own.effect.notna().any():
            axes.plot(own.effect * scale, place, marker, color=colour, label=name)
        axes.hlines(place[enough], (own.low * scale)[enough], (own.high * scale)[enough], colour)
    if rows.empty:
        return
    smallest, ratio = rows.smallest.iloc[0] * _scales(rows)[0], rows.unit.iloc[0] == "ratio"
    axes.axvspan(1 / smallest if ratio else -smallest, smallest, color="0.9", zorder=0)
    axes.axvline(int(ratio), color="0.4", linewidth=0.6, zorder=1)
    axes.set_yticks(range(len(places)), [label(place).removesuffix(" (%)") for place in places])
    for border in np.arange(len(places) - 1) + 0.5:
        axes.axhline(border, color="0.8", linewidth=0.4, zorder=1)
    axes.set_ylim(len(places) - 0.5, -0.5)
    if ratio:
        _ratio_axis(axes, "x")


def plot_changes(series: Mapping[str, pd.DataFrame], x: str, measures: Sequence[str]) -> Figure:
    """Each measure against the levels of a setting, as a change from the same seed's run at
    the level zero: a dot for a run, and a line through the effects."""
    figure, all_axes = panels(len(measures), columns=4)
    levels = sorted({level for runs in series.values() for level in runs[x]})
    for axes, measure in zip(all_axes, measures, strict=True):
        ratio = unit_of(measure) == "ratio"
        for index, (name, runs) in enumerate(series.items()):
            if measure not in runs or not (runs[x] == 0).any():
                continue
            values = runs.pivot(index=x, columns="seed", values=measure).rename(index=levels.index)
            values = np.log(values.where(values > 0)) if ratio else values
            change = (values - values.iloc[0]) * (points_in(measure) or 1)
            dots, line = (np.exp(each) if ratio else each for each in (change, change.mean(axis=1)))
            colour, marker = COLOURS[index % 7], SERIES_MARKERS[index % 7]
            axes.plot(dots, ".", color=colour, alpha=0.35)
            axes.plot(line, color=colour, marker=marker, markersize=3.5, label=name)
        level_ticks(axes, [f"{level:g}" for level in levels])
        axes.axhline(int(ratio), color="0.4", linewidth=0.6, zorder=0)
        axes.set(xlabel=label(x), ylabel=effect_label(measure))
        if ratio:
            _ratio_axis(axes, "y")
    legend(figure)
    return figure


def effect_label(measure: str) -> str:
    unit = "points" if points_in(measure) else unit_of(measure)
    return f"{label(measure)}, {unit}"


def _scales(rows: pd.DataFrame) -> np.ndarray:
    return np.array([points_in(measure) or 1 for measure in rows.measure])


def _ratio_axis(axes: Axes, which: str) -> None:
    """Logarithmic, with ticks that read as multiples however narrow or wide the range."""
    axes.set(**{f"{which}scale": "log"})
    axes.autoscale_view()
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    steps = (1, 1.25, 1.5, 2, 3, 5, 8) if high < 3 * low else (1, 2, 5) if high < 50 * low else (1,)
    axis.set_major_locator(LogLocator(subs=steps, numticks=7))
    axis.set_major_formatter("×{x:g}")
    axis.set_minor_formatter(NullFormatter())
