"""Read what notebooks have saved in an output folder."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from flatsharp.files import write_atomically
from flatsharp.report.claims import COLUMNS
from flatsharp.report.findings import in_order, judge
from flatsharp.report.prose import Value
from flatsharp.report.text import read_csv

Sources = dict[str, dict[str, str]]  # by a data set's or a plugin's name, then by its subset


class DamagedError(ValueError):
    pass


def checksum(content: bytes) -> str:
    """The same for either line ending, which git may change."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def manifests(folder: Path) -> dict[str, dict[str, Any]]:
    """Each saved part's list of files, by the part's name. Notebooks in several parts lead."""
    found = {}
    for path in filter(Path.is_file, (folder / "results").glob("[!.]*.json")):
        try:
            part = json.loads(content := path.read_bytes())
        except ValueError:
            if re.match(rb'{\s*"notebook"', content) or path.with_suffix(".csv").exists():
                raise DamagedError(
                    f"{path} is damaged; delete it and run its notebook again"
                ) from None
            continue
        ours = isinstance(part, dict) and {"notebook", "order", "places", "files"} <= part.keys()
        if ours and part.get("name", path.stem) == path.stem:  # not a user's file, nor a copy
            found[path.stem] = part

    def position(name: str) -> tuple[bool, str, int, str]:
        notebook = found[name]["notebook"]
        parted = {part["notebook"] for key, part in found.items() if key != part["notebook"]}
        return notebook not in parted, notebook, found[name]["order"], name

    return {name: found[name] for name in sorted(found, key=position)}


def damaged(folder: Path) -> dict[str, str]:
    """The results that are not as they were saved, each with its notebook."""
    found = {}
    for path, part in _results(folder):
        content = (folder / path).read_bytes() if (folder / path).is_file() else b""
        saved = part.get("checksums", {}).get(path)  # without one, only a torn last line shows
        if not content or (saved != checksum(content) if saved else _torn(path, content)):
            found[path] = part["notebook"]
    return found


def _torn(path: str, content: bytes) -> bool:
    return path.endswith(".csv") and not content.endswith(b"\n")


def _results(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    parts = manifests(folder).values()
    return [(path, part) for part in parts for path in part["files"] if path.startswith("results/")]


def _check(folder: Path) -> None:
    """The verdicts' own cells are left out: nothing reads them, and they are about to be made."""
    last = {part["notebook"] for part in manifests(folder).values() if "read" in part}
    if found := {path: name for path, name in damaged(folder).items() if name not in last}:
        raise DamagedError(
            f"cut short, edited or deleted since it was saved in {folder}: {', '.join(found)}. "
            f"Run {' and '.join(dict.fromkeys(found.values()))} again (in JupyterLab, or by "
            "`flatsharp reproduce --only NAME` with the same profile); stored runs are reused"
        )


def _saved(folder: Path, suffix: str) -> Iterator[tuple[str, pd.DataFrame]]:
    unsound = damaged(folder)
    for name, manifest in manifests(folder).items():
        if (path := f"results/{name}{suffix}") in manifest["files"] and path not in unsound:
            yield manifest["notebook"], read_csv(folder / path)


def saved_runs(folder: Path, *notebooks: str) -> pd.DataFrame:
    """The runs that these notebooks saved, or that any did; no rows if none has run."""
    _check(folder)
    frames = [runs for name, runs in _saved(folder, ".csv") if name in notebooks or not notebooks]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def merged_runs(folder: Path) -> pd.DataFrame:
    """One row for each classifier, with the measures of every undamaged notebook that used it."""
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


def merged_findings(folder: Path, without: str = "") -> pd.DataFrame:
    """The findings of every undamaged notebook but `without`, in the order of the claims."""
    frames = [rows for name, rows in _saved(folder, ".findings.csv") if name != without]
    return in_order(pd.concat([rows for rows in frames if len(rows)] or [judge("", [])]))


def saved_values(folder: Path) -> dict[str, Value]:
    """What the notebooks gave to `paper.value`."""
    _check(folder)
    values, makers = dict[str, Value](), dict[str, str]()
    for notebook, rows in _saved(folder, ".values.csv"):
        for name, *fields in rows.astype(object).fillna("").itertuples(index=False):
            if values.setdefault(name, Value(*fields)) != Value(*fields):
                raise ValueError(
                    f"{makers[name]} and {notebook} each define the value {name!r}; rename one"
                )
            makers[name] = notebook
    return values


def retrained(runs: pd.DataFrame) -> int:
    """How many runs were saved with two training losses, and so from two sets of weights."""
    if "loss" not in runs:
        return 0
    losses = runs.groupby("run_id").loss
    return int((losses.max() > 1.001 * losses.min()).sum())


def saved_cells(folder: Path, without: str) -> pd.DataFrame:
    """The cells of the claims that notebooks other than `without` have decided."""
    _check(folder)
    frames = [cells for notebook, cells in _saved(folder, ".cells.csv") if notebook != without]
    empty = pd.DataFrame(columns=[*COLUMNS, "claim"])
    return pd.concat([cells for cells in frames if len(cells)] or [empty], ignore_index=True)


def digest_of_results(folder: Path, without: str, checked: bool = True) -> str:
    """A hash of the runs and cells of all notebooks but one."""
    if checked:
        _check(folder)
    paths = [folder / path for path, part in _results(folder) if part["notebook"] != without]
    return checksum(b"".join(path.read_bytes() for path in paths if path.is_file()))


def _newest_sources(folder: Path) -> Sources:
    try:
        return json.loads((folder / "sources.json").read_bytes())
    except (FileNotFoundError, ValueError):  # the next save starts it again
        return {}


def record_sources(folder: Path, sources: Sources) -> None:
    """Make these the newest. If one subset of a data set has changed, its others are old too."""
    newest = _newest_sources(folder)
    for name, digests in sources.items():
        known = newest.get(name, {})
        newest[name] = (known if known | digests == digests | known else {}) | digests
    if newest:
        content = json.dumps(newest, indent=1, sort_keys=True) + "\n"
        write_atomically(folder / "sources.json", content.encode())


def from_old_sources(folder: Path, plugins: Sources) -> dict[str, list[str]]:
    """The notebooks whose data is not the newest in the folder, or whose plugins are not these."""
    newest, found = _newest_sources(folder) | plugins, dict[str, list[str]]()
    for part in manifests(folder).values():
        for name, digests in part.get("sources", {}).items():
            current = digests.items() <= newest.get(name, digests).items()
            if not current and part["notebook"] not in found.setdefault(name, []):
                found[name].append(part["notebook"])
    return found
