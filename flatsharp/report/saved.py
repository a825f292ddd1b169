"""Read what notebooks have saved in an output folder."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from flatsharp.report.claims import COLUMNS
from flatsharp.report.text import read_csv


def manifests(folder: Path) -> dict[str, dict[str, Any]]:
    """Each saved part's list of files, by the part's name. Notebooks in several parts lead."""
    found = {}
    for path in (folder / "results").glob("*.json"):
        try:
            found[path.stem] = json.loads(path.read_bytes())
        except ValueError:
            raise ValueError(f"{path} is damaged; delete it and run its notebook again") from None

    def position(name: str) -> tuple[bool, str, int, str]:
        notebook = found[name]["notebook"]
        parted = {part["notebook"] for key, part in found.items() if key != part["notebook"]}
        return notebook not in parted, notebook, found[name]["order"], name

    return {name: found[name] for name in sorted(found, key=position)}


def _saved(folder: Path, suffix: str) -> Iterator[tuple[str, pd.DataFrame]]:
    for name, manifest in manifests(folder).items():
        if (path := f"results/{name}{suffix}") in manifest["files"]:
            yield manifest["notebook"], read_csv(folder / path)


def saved_runs(folder: Path, *notebooks: str) -> pd.DataFrame:
    """The runs that these notebooks saved, or that any did; no rows if none has run."""
    frames = [runs for name, runs in _saved(folder, ".csv") if name in notebooks or not notebooks]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def merged_runs(folder: Path) -> pd.DataFrame:
    """One row for each classifier, with the measures of every notebook that used it."""
    frames = [
        runs.assign(notebooks=notebook)
        for notebook, runs in _saved(folder, ".csv")
        if "train_accuracy" in runs
    ]
    if not frames:
        return pd.DataFrame()
    groups = pd.concat(frames, ignore_index=True).groupby("run_id", sort=False)
    users = groups.notebooks.agg(lambda names: " ".join(names.unique()))
    return groups.first().assign(notebooks=users).reset_index()


def retrained(runs: pd.DataFrame) -> int:
    """How many runs were saved with two training losses, and so from two sets of weights."""
    if "loss" not in runs:
        return 0
    losses = runs.groupby("run_id").loss
    return int((losses.max() > 1.001 * losses.min()).sum())


def saved_cells(folder: Path, without: str) -> pd.DataFrame:
    """The cells of the claims that notebooks other than `without` have decided."""
    frames = [cells for notebook, cells in _saved(folder, ".cells.csv") if notebook != without]
    empty = pd.DataFrame(columns=[*COLUMNS, "claim"])
    return pd.concat([cells for cells in frames if len(cells)] or [empty], ignore_index=True)


def digest_of_results(folder: Path, without: str) -> str:
    """A hash of the runs and cells of all notebooks but one."""
    paths = [
        path
        for manifest in manifests(folder).values()
        for path in manifest["files"]
        if manifest["notebook"] != without and path.startswith("results/")
    ]
    text = "".join((folder / path).read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
