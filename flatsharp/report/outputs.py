"""A notebook's outputs. They replace the earlier ones only when the notebook reaches its end."""

import hashlib
import html
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
from filelock import FileLock
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from flatsharp.files import write_atomically
from flatsharp.locations import working_folder
from flatsharp.report import saved
from flatsharp.report.claims import Cell, decide, sentence
from flatsharp.report.names import label
from flatsharp.report.prose import Value, as_value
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
    sources: saved.Sources = field(default_factory=dict)  # the study fills this as it reads


@dataclass
class _Part:
    """Outputs that are replaced together."""

    order: int = 0
    files: dict[str, bytes] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)  # what each `\results` inputs
    cells: dict[str, pd.DataFrame] = field(default_factory=dict)  # by claim
    values: dict[str, Value] = field(default_factory=dict)


class Paper:
    """Shows each result in the notebook, and keeps it for the manuscript."""

    def __init__(self, folder: Path, notebook: str, origin: Origin) -> None:
        self.folder, self._notebook, self.origin = folder, notebook, origin
        self.subsets, self.saves = dict(origin.subsets), True  # a plan saves nothing
        self._parts: dict[str, _Part] = {}
        self._name, self._order, self._place = notebook, 0, notebook
        self._links: str | None = None  # the way to `folder` from the notebook, if not from here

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
        self._put(path, to_csv(frame))

    def table(self, name: str, table: Table | pd.DataFrame, caption: str) -> None:
        table = Table.plain(table) if isinstance(table, pd.DataFrame) else table
        measured = [*table.data.columns, *table.data.get("measure", ())]
        caption = self._caption(f"{caption} {table.legend}", measured)
        self.csv(f"tables/{name}.csv", table.data)
        self._add(f"tables/{name}.tex", table.to_latex(latex(caption), name))
        _show(caption)
        display(HTML(table.to_html()))

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        on_axes = [text for axes in figure.axes for text in (axes.get_xlabel(), axes.get_ylabel())]
        caption = self._caption(caption, on_axes)
        for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", None)):
            self._put(f"figures/{name}.{suffix}", _rendered(figure, suffix, metadata))
        self._add(f"figures/{name}.tex", f"\\resultfigure{{{name}}}{{{latex(caption)}}}\n")
        display(Image(self._part.files[f"figures/{name}.png"]))
        _show(caption)

    def show(self, figure: Figure, caption: str) -> None:
        """A figure for the notebook alone: it is not saved, and the PDF does without it."""
        display(Image(_rendered(figure, "png")))
        _show(caption)

    def text(self, name: str, text: str) -> None:
        """A computed paragraph."""
        self._add(f"text/{name}.tex", f"{latex(text)}\n\n")
        _show(text)

    def claim(self, claim: str, cells: Iterable[Cell], wording: str | None = None) -> pd.DataFrame:
        """Decide a claim, state its verdict, and return its cells."""
        decided = decide(cells)
        text = f"By significance alone, {sentence(claim, decided, wording)}"
        self._add(f"text/{claim}.tex", f"\\verdict{{{latex(text)}}}\n")
        self._part.cells[claim] = decided.assign(claim=claim)
        self.csv(f"results/{self._name}.cells.csv", pd.concat(self._part.cells.values()))
        _show(text)
        return decided

    def findings(self, rows: pd.DataFrame) -> None:
        """Keep all this notebook's rows from `findings.judge`, for the folder's `findings.csv`."""
        self.csv(f"results/{self._name}.findings.csv", rows)

    def value(self, name: str, number: object) -> None:
        r"""Give the manuscript `\val{name}`: a number, a text, a truth value or rows of `judge`.

        With None or NaN, the sentences that use it are dropped.
        """
        values = self._part.values | {name: as_value(number)}
        rows = [(key, *value) for key, value in sorted(values.items())]
        frame = pd.DataFrame(rows, columns=["name", *Value._fields])
        self.csv(f"results/{self._name}.values.csv", frame)
        self._part.values = values

    def save(self, parts: Iterable[Sequence[str]] = ()) -> None:
        """Write this notebook's outputs, drop those it no longer makes, and refresh `runs.csv`.

        `parts` lists all the parts that the notebook has now; any other goes.
        """
        if not self.saves:
            return
        self._check({})  # a refusal should not even make the folder
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            before = saved.manifests(self.folder)
            others = {slug(self._notebook, *words) for words in parts} - {*self._parts}
            replaced = {
                name: part
                for name, part in before.items()
                if part["notebook"] == self._notebook and name not in others
            }
            kept = {path for name in before.keys() - replaced for path in before[name]["files"]}
            kept |= {path for part in self._parts.values() for path in part.files}
            lost = {
                path: part.get("settings") == self.origin.settings
                for part in replaced.values()
                for path in part["files"]
                if path not in kept and (self.folder / path).is_file()
            }
            self._check(lost)
            with ThreadPoolExecutor(1) as thread:  # which an interrupt does not stop halfway
                thread.submit(self._replace, replaced.keys() - self._parts, lost).result()
        self._show_files()

    def _check(self, lost: dict[str, bool]) -> None:
        """The last chance to refuse. `lost` says of each file to go if it is of these settings."""

    def _replace(self, dropped: Iterable[str], lost: Iterable[str]) -> None:
        for name, part in self._parts.items():
            self._write(name, part)
        for path in [*(f"results/{name}.json" for name in dropped), *lost]:
            if (self.folder / path).resolve().is_relative_to(self.folder.resolve()):
                (self.folder / path).unlink(missing_ok=True)
        saved.record_sources(self.folder, self.origin.sources)
        for name, merge in {
            "runs.csv": saved.merged_runs,
            "findings.csv": saved.merged_findings,
        }.items():
            if len(rows := merge(self.folder)):
                write_atomically(self.folder / name, to_csv(rows))

    def _write(self, name: str, part: _Part) -> None:
        files = sorted(part.files)
        manifest: dict[str, Any] = {
            "notebook": self._notebook,
            "name": name,
            "order": part.order,
            "settings": self.origin.settings,
            "sources": {k: dict(sorted(v.items())) for k, v in sorted(self.origin.sources.items())},
            "places": part.places,
            "files": files,
            "checksums": {p: saved.checksum(part.files[p]) for p in files if "results/" in p},
        }
        if "claims.csv" in part.files:
            manifest["read"] = saved.digest_of_results(self.folder, without=self._notebook)
        for path, content in part.files.items():
            write_atomically(self.folder / path, content)
        content = json.dumps(manifest, indent=1).encode() + b"\n"
        write_atomically(self.folder / "results" / f"{name}.json", content)

    def _show_files(self) -> None:
        base = self._links or Path(os.path.relpath(self.folder)).as_posix()
        paths = [path for part in self._parts.values() for path in part.files] + [
            "runs.csv",
            "findings.csv",
        ]
        links = [
            f'<a href="{quote(f"{base}/{path}")}">{html.escape(path)}</a>'
            for path in sorted(paths)
            if path.endswith((".csv", ".png")) and (self.folder / path).exists()
        ]
        text = f"Saved in {os.path.relpath(self.folder, working_folder())}"
        page = f"<p>{html.escape(text)}:<br>{' · '.join(links)}</p>"
        display({"text/plain": text, "text/html": page}, raw=True)
        for path, notebook in saved.damaged(self.folder).items():
            _show(f"{path} is not as it was saved, and is not used; run {notebook} again.")

    def _put(self, path: str, content: bytes) -> None:
        self._part.files[path] = content

    def _add(self, path: str, content: str) -> None:
        self._put(path, content.encode())
        if not any(path in inputs for inputs in self._part.places.values()):
            self._part.places.setdefault(self._place, []).append(path)

    def _caption(self, caption: str, measures: Iterable[object]) -> str:
        shown = {label(re.sub(r"_\d+$", "", str(name))) for name in measures}
        subsets = [f"{label(m)} {n:,}" for m, n in self.subsets.items() if label(m) in shown]
        note = f" Taken on at most this many examples: {', '.join(subsets)}." if subsets else ""
        return f"{caption.strip()}{note} Scale: {self.origin.scale}. Notebook: {self._notebook}."


def _rendered(figure: Figure, suffix: str, metadata: dict[str, None] | None = None) -> bytes:
    plt.close(figure)  # or the notebook shows it by itself as well
    figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=130, metadata=metadata)
    return buffer.getvalue()


def _show(text: str) -> None:
    display({"text/plain": text, "text/html": f"<p>{html.escape(text)}</p>"}, raw=True)
