"""Statistics, claims, tables, figures and the PDF. Nothing here imports torch."""

from flatsharp.report.claims import compare, paired_cells, trend_cells
from flatsharp.report.figures import plot_against, plot_conditions, plot_curves, plot_scatter
from flatsharp.report.names import RELIABILITY, SHARPNESS, describe, label
from flatsharp.report.tables import summarise

__all__ = [
    "RELIABILITY",
    "SHARPNESS",
    "compare",
    "describe",
    "label",
    "paired_cells",
    "plot_against",
    "plot_conditions",
    "plot_curves",
    "plot_scatter",
    "summarise",
    "trend_cells",
]
