"""An output folder: each notebook's files, what they were made from, and the merged CSV files."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from flatsharp.files import write_atomically
from flatsharp.report.text import read_csv, to_csv

Sources = dict[str, dict[str, str]]  # digests, by what they are of and then by its subset

MANIFEST = ".manifest.json"
RESULTS = "other notebooks' results"  # the source of a notebook that reads the folder


@dataclass(frozen=True)
class Folder:
    path: Path

    def manifests(self) -> dict[str, dict[str, Any]]:
        """What each notebook saved, in the order of the notebooks."""
        paths = sorted((self.path / "results").glob(f"[!.]*{MANIFEST}"))
        found = {path.name.removesuffix(MANIFEST): _read_json(path) for path in paths}
        return dict(sorted(found.items(), key=lambda item: item[1]["position"]))

    def newest(self) -> dict[str, Any]:
        """The `scale`, `caveat` and `sources` of the latest saves, and the `merged` files."""
        path = self.path / "sources.json"
        return _read_json(path) if path.exists() else {"scale": "", "caveat": "", "sources": {}}

    def outdated(self) -> dict[str, list[str]]:
        """For each source that has changed, the notebooks that were made from an older one."""
        newest, found = self.newest()["sources"] | self.results_source(), dict[str, list[str]]()
        for notebook, manifest in self.manifests().items():
            for name, digests in manifest["sources"].items():
                if not digests.items() <= newest.get(name, digests).items():
                    found.setdefault(name, []).append(notebook)
        return found

    def results_source(self) -> Sources:
        """A digest of the rows of every notebook that does not itself read the folder."""
        own = [m["files"] for m in self.manifests().values() if RESULTS not in m["sources"]]
        rows = [digest for files in own for path, digest in files.items() if "results/" in path]
        return {RESULTS: {"": checksum(" ".join(rows).encode())}}

    def check(self, *starts: str, without: str = "") -> None:
        """Refuse if a file whose path has one of these beginnings is not as it was saved."""
        for notebook, manifest in self.manifests().items():
            for path, digest in manifest["files"].items():
                if path.startswith(starts) and notebook != without and not self._is(path, digest):
                    raise ValueError(
                        f"{self.path / path} was cut short, edited or deleted since it was saved; "
                        f"run `flatsharp reproduce --only {notebook}` with the same profile again"
                    )

    def check_merged(self) -> None:
        """Refuse if a merged file is not as it was written."""
        for path, digest in self.newest().get("merged", {}).items():
            if not self._is(path, digest):
                raise ValueError(
                    f"{self.path / path} was cut short, edited or deleted since it was saved; "
                    "run `flatsharp reproduce` with the same profile again"
                )

    def rows(self, kind: str) -> pd.DataFrame:
        """Every notebook's undamaged rows of one kind, with the column `notebook`."""
        frames = [
            read_csv(self.path / path).assign(notebook=notebook)
            for notebook, manifest in self.manifests().items()
            if self._is(path := f"results/{notebook}.{kind}.csv", manifest["files"].get(path))
        ]
        frames = [frame for frame in frames if len(frame)]
        return pd.concat(frames or [pd.DataFrame(columns=["notebook"])], ignore_index=True)

    def replace(
        self, notebook: str, files: Mapping[str, bytes], manifest: dict[str, Any], **about: str
    ) -> None:
        """Write a notebook's files, and only then delete those that it no longer makes."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            before, latest = self.manifests(), self.newest()
            newest, merged = latest["sources"], latest.get("merged", {})
            for path, content in files.items():
                write_atomically(self.path / path, content)
            digests = {path: checksum(files[path]) for path in sorted(files)}
            _write_json(self.path / f"results/{notebook}{MANIFEST}", manifest | {"files": digests})
            for name, now in manifest["sources"].items():
                known = newest.get(name, {})  # if one subset has changed, the others are old too
                newest[name] = (known if known | now == now | known else {}) | now
            earlier = before.get(notebook, {"files": {}})["files"].keys()
            for path in earlier - {p for m in self.manifests().values() for p in m["files"]}:
                if (self.path / path).resolve().is_relative_to(self.path.resolve()):
                    (self.path / path).unlink(missing_ok=True)
            paths = "\n".join([*files, *earlier])
            for kind in set(re.findall(r"^results/.*\.(\w+)\.csv$", paths, re.M)):
                content = to_csv(_merged(kind, self.rows(kind)))
                write_atomically(self.path / f"{kind}.csv", content)
                merged[f"{kind}.csv"] = checksum(content)
            _write_json(self.path / "sources.json", about | {"sources": newest, "merged": merged})

    def _is(self, path: str, digest: str | None) -> bool:
        return (self.path / path).is_file() and checksum((self.path / path).read_bytes()) == digest


def checksum(content: bytes) -> str:
    """The same for either line ending, which git may change."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _merged(kind: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Findings go in the order of the claims, and a classifier that several used gets one row."""
    if kind == "findings" and len(rows):
        order = pd.to_numeric(rows.claim.str.extract(r"^C(\d+)$")[0])
        return rows.loc[order.sort_values(kind="stable").index].drop(columns="notebook")
    if kind == "runs" and "train_accuracy" in rows:
        classifiers = rows.groupby("notebook").train_accuracy.transform("count") > 0
        rows = rows.loc[classifiers, rows[classifiers].notna().any() | rows.isna().all()]
        # A run that was trained twice, as on two processors, has two losses and is two networks.
        network = rows.reindex(columns=["run_id", "condition", "loss"]).astype(str)
        groups = rows.groupby(
            [network[key].to_numpy() for key in network], sort=False, dropna=False
        )
        users = groups.notebook.agg(" ".join)
        return groups.first().drop(columns="notebook").assign(notebooks=users)
    return rows.drop(columns="notebook")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        content["sources"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged; delete it, and run the notebooks again") from None
    return content


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1, sort_keys=True).encode() + b"\n")
