"""A notebook's `paper`: it shows each result, and a run from top to bottom writes them all."""

import html
import io
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure
from matplotlib.text import Text

from flatsharp.report.folder import RESULTS, Folder, Sources, checksum
from flatsharp.report.names import declared_labels, label
from flatsharp.report.tables import Table
from flatsharp.report.text import latex, to_csv
from flatsharp.report.words import with_interval


@dataclass
class Paper:
    folder: Folder
    notebook: str
    position: int = 0  # among the notebooks
    scale: str = ""
    caveat: str = ""
    subsets: dict[str, int] = field(default_factory=dict)  # examples, by measure
    sources: Sources = field(default_factory=dict)  # the study adds to this as it reads
    reads_only_shipped: Callable[[], bool] = lambda: False  # at their own settings and seeds
    command: str | None = None  # what writes the results, where this is not a whole run
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def runs(self, *frames: pd.DataFrame) -> None:
        """Keep the runs behind this section. Classifiers get their rows in `runs.csv`."""
        runs = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
        merged = runs.groupby(["run_id", "condition"], sort=False, as_index=False).first()
        self.rows("runs", merged[runs.columns])

    def findings(self, rows: pd.DataFrame) -> None:
        """Show all this notebook's rows from `judge`, and keep them for `findings.csv`."""
        self.rows("findings", rows)
        shown = rows[["claim", "dataset", "condition", "measure", "seeds", "finding"]].copy()
        shown.insert(4, "effect", [with_interval(row) for _, row in rows.iterrows()])
        display(HTML(Table.plain(shown).to_html()))

    def rows(self, kind: str, frame: pd.DataFrame) -> None:
        """Keep this notebook's share of `<kind>.csv`, which other notebooks add to."""
        columns = [column for column in frame if not column.endswith("_detail")]
        self.csv(f"results/{self.notebook}.{kind}.csv", frame[columns])

    def saved(self, kind: str) -> pd.DataFrame:
        """The other notebooks' rows of `<kind>.csv`, each with its `notebook`."""
        self.folder.check("results/", without=self.notebook)
        self.sources.update(self.folder.results_source())
        rows = self.folder.rows(kind)
        return rows[rows.notebook != self.notebook]

    def is_shipped_study(self) -> bool:
        """Whether all that this notebook has read, from the store or the folder, is as shipped."""
        others = self.folder.manifests().values() if RESULTS in self.sources else ()
        sections = [each for each in others if RESULTS not in each["sources"]]
        return self.reads_only_shipped() and all(each["shipped_study"] for each in sections)

    def csv(self, path: str, frame: pd.DataFrame) -> None:
        self._files[path] = to_csv(frame)

    def table(self, name: str, table: Table | pd.DataFrame, caption: str, digits: int = 3) -> None:
        table = Table.plain(table, digits) if isinstance(table, pd.DataFrame) else table
        measures = [*table.data.columns, *table.data.get("measure", ())]
        name, caption = slug(name), self._caption(f"{caption} {table.legend}", measures)
        self.csv(f"tables/{name}.csv", table.data)
        tex = f"\\begin{{resulttable}}{{{name}}}{{{latex(caption)}}}\n{table.to_latex()}"
        self._files[f"tables/{name}.tex"] = f"{tex}\\end{{resulttable}}\n".encode()
        _paragraph(caption, "small")
        display(HTML(table.to_html()))

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        on_axes = [text for axes in figure.axes for text in (axes.get_xlabel(), axes.get_ylabel())]
        name, caption = slug(name), self._caption(caption, on_axes)
        png = self._files[f"figures/{name}.png"] = _rendered(figure, "png")
        self._files[f"figures/{name}.pdf"] = _rendered(figure, "pdf", {"CreationDate": None})
        self._files[f"figures/{name}.tex"] = (
            f"\\resultfigure{{{name}}}{{{latex(caption)}}}\n".encode()
        )
        display(Image(png))
        _paragraph(caption, "small")

    def show(self, figure: Figure, caption: str) -> None:
        """A figure for the notebook alone: it is not saved, and the PDF does without it."""
        display(Image(_rendered(figure, "png")))
        _paragraph(caption, "small")

    def text(self, name: str, text: str) -> None:
        """A computed paragraph, for the notebook and the PDF."""
        self._files[f"text/{slug(name)}.tex"] = f"{latex(text)}\n\n".encode()
        _paragraph(text)

    def answer(self, *sentences: str) -> None:
        """Show what the notebook found."""
        _paragraph(" ".join(sentences))

    def save(self) -> None:
        """Replace this notebook's earlier outputs. In JupyterLab, print the command that would."""
        if self.command:
            _paragraph(f"Nothing was written. To write these results, run: {self.command}", "small")
        elif not self._files:
            _paragraph("Nothing was written, since no result was kept.", "small")
        else:
            manifest: dict[str, Any] = {
                "position": self.position,
                "shown": [path for path in self._files if path.endswith(".tex")],
                "sources": self.sources,
                "shipped_study": self.is_shipped_study(),
            }
            about = {"scale": self.scale, "caveat": self.caveat}
            self.folder.replace(self.notebook, self._files, manifest, **about)
            _paragraph(f"Saved in {os.path.relpath(self.folder.path)}", "small")

    def _caption(self, caption: str, measures: Iterable[object]) -> str:
        shown = {label(re.sub(r"_\d+$", "", str(name))) for name in measures}
        subsets = [f"{label(m)} {n:,}" for m, n in self.subsets.items() if label(m) in shown]
        note = f" Taken on at most this many examples: {', '.join(subsets)}." if subsets else ""
        return f"{caption.strip()}{note} Scale: {self.scale}."


def slug(text: str) -> str:
    """A file name that LaTeX and every system accept, and that is the text's own."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:60]
    return safe if safe == text else f"{safe}-{checksum(text.encode())[:6]}"


def _rendered(figure: Figure, suffix: str, metadata: dict[str, None] | None = None) -> bytes:
    plt.close(figure)  # or the notebook shows it by itself as well
    typed = [text for text in declared_labels().values() if "$" in text]
    for text in figure.findobj(Text):  # a user's dollar signs are not mathematics
        if any(each in text.get_text() for each in typed):
            text.set_parse_math(False)
    figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=130, metadata=metadata)
    return buffer.getvalue()


def _paragraph(text: str, tag: str = "span") -> None:
    page = f'<p class="tex2jax_ignore mathjax_ignore"><{tag}>{html.escape(text)}</{tag}></p>'
    display({"text/plain": text, "text/html": page}, raw=True)
