"""A notebook's outputs. They replace the earlier ones only when the notebook reaches its end."""

import hashlib
import html
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from filelock import FileLock
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from flatsharp.files import write_atomically
from flatsharp.report.claims import Cell, decide, sentence
from flatsharp.report.names import label
from flatsharp.report.saved import digest_of_results, manifests, merged_runs
from flatsharp.report.tables import Table
from flatsharp.report.text import latex, to_csv


def slug(*words: str) -> str:
    """A file name that LaTeX and every system accept, and that is the words' own."""
    text = "_".join(words)
    safe = re.sub(r"[^a-z0-9_-]+", "-", text)[:60]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


@dataclass(frozen=True)
class Origin:
    """What the profile says of the results."""

    scale: str
    subsets: Mapping[str, int] = field(default_factory=dict)  # examples, by measure
    settings: str = ""  # a hash of the keys that the notebook reads


@dataclass
class _Part:
    """Outputs that are replaced together."""

    order: int = 0
    files: dict[str, bytes] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)  # what each `\results` inputs
    cells: list[pd.DataFrame] = field(default_factory=list)


class Paper:
    """Shows each result in the notebook, and keeps it for the manuscript."""

    def __init__(self, folder: Path, notebook: str, origin: Origin) -> None:
        self.folder, self._notebook, self.origin = folder, notebook, origin
        self.subsets, self.saves = dict(origin.subsets), True  # a plan saves nothing
        self._parts: dict[str, _Part] = {}
        self._name, self._order, self._place = notebook, 0, notebook

    def part(self, *words: str, order: int) -> None:
        """From here on, outputs belong to a part of the notebook that can be rerun by itself."""
        self._name, self._order = slug(self._notebook, *words), order

    def place(self, name: str) -> None:
        """From here on, outputs go to the manuscript's `\\results{name}`, not the notebook's."""
        self._place = name

    @property
    def _part(self) -> _Part:
        return self._parts.setdefault(self._name, _Part(self._order))

    def runs(self, *frames: pd.DataFrame) -> None:
        """Save the runs behind this section. Classifiers also get their rows in `runs.csv`."""
        runs = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
        runs = runs[[column for column in runs if not column.endswith("_detail")]]
        self.csv(
            f"results/{self._name}.csv", runs.groupby("run_id", sort=False).first().reset_index()
        )

    def csv(self, path: str, frame: pd.DataFrame) -> None:
        self._part.files[path] = to_csv(frame)

    def table(self, name: str, table: Table | pd.DataFrame, caption: str) -> None:
        table = Table.plain(table) if isinstance(table, pd.DataFrame) else table
        measured = [*table.data.columns, *table.data.get("measure", ())]
        caption = self._caption(f"{caption} {table.legend}", measured)
        self.csv(f"tables/{name}.csv", table.data)
        self._add(f"tables/{name}.tex", table.to_latex(latex(caption), name))
        _show(caption)
        display(HTML(table.shown.rename(columns=label).to_html(index=False, border=0)))

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        on_axes = [text for axes in figure.axes for text in (axes.get_xlabel(), axes.get_ylabel())]
        caption = self._caption(caption, on_axes)
        for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", None)):
            figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=130, metadata=metadata)
            self._part.files[f"figures/{name}.{suffix}"] = buffer.getvalue()
        plt.close(figure)
        self._add(f"figures/{name}.tex", f"\\resultfigure{{{name}}}{{{latex(caption)}}}\n")
        display(Image(self._part.files[f"figures/{name}.png"]))
        _show(caption)

    def text(self, name: str, text: str) -> None:
        """A computed paragraph."""
        self._add(f"text/{name}.tex", f"{latex(text)}\n\n")
        _show(text)

    def claim(self, claim: str, cells: Iterable[Cell], wording: str | None = None) -> pd.DataFrame:
        """Decide a claim, state its verdict, and return its cells."""
        decided = decide(cells)
        self._part.cells.append(decided.assign(claim=claim))
        text = sentence(claim, decided, wording)
        self._add(f"text/{claim}.tex", f"\\verdict{{{latex(text)}}}\n")
        _show(text)
        return decided

    def save(self, parts: Iterable[Sequence[str]] = ()) -> None:
        """Write this notebook's outputs, drop those it no longer makes, and refresh `runs.csv`.

        `parts` lists all the parts that the notebook has now; any other goes.
        """
        if not self.saves:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            before = manifests(self.folder)
            for name, part in self._parts.items():
                self._write(name, part)
            kept = {*self._parts, *(slug(self._notebook, *words) for words in parts)}
            for name, manifest in before.items():
                if manifest["notebook"] == self._notebook and name not in kept:
                    (self.folder / "results" / f"{name}.json").unlink()
            current = {path for m in manifests(self.folder).values() for path in m["files"]}
            for path in {path for m in before.values() for path in m["files"]} - current:
                if (self.folder / path).resolve().is_relative_to(self.folder.resolve()):
                    (self.folder / path).unlink(missing_ok=True)
            if len(runs := merged_runs(self.folder)):
                write_atomically(self.folder / "runs.csv", to_csv(runs))

    def _write(self, name: str, part: _Part) -> None:
        if part.cells:
            part.files[f"results/{name}.cells.csv"] = to_csv(pd.concat(part.cells))
        for path, content in part.files.items():
            write_atomically(self.folder / path, content)
        manifest: dict[str, Any] = {
            "notebook": self._notebook,
            "order": part.order,
            "settings": self.origin.settings,
            "places": part.places,
            "files": sorted(part.files),
        }
        if "claims.csv" in part.files:
            manifest["read"] = digest_of_results(self.folder, without=self._notebook)
        content = json.dumps(manifest, indent=1).encode() + b"\n"
        write_atomically(self.folder / "results" / f"{name}.json", content)

    def _add(self, path: str, content: str) -> None:
        self._part.files[path] = content.encode()
        if path not in (inputs := self._part.places.setdefault(self._place, [])):
            inputs.append(path)

    def _caption(self, caption: str, measures: Iterable[object]) -> str:
        shown = {label(re.sub(r"_\d+$", "", str(name))) for name in measures}
        subsets = [f"{label(m)} {n:,}" for m, n in self.subsets.items() if label(m) in shown]
        note = f" Taken on at most this many examples: {', '.join(subsets)}." if subsets else ""
        return f"{caption.strip()}{note} Scale: {self.origin.scale}. Notebook: {self._notebook}."


def _show(text: str) -> None:
    display({"text/plain": text, "text/html": f"<p>{html.escape(text)}</p>"}, raw=True)
