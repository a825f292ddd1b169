"""The records of the shipped study, as a read-only layer under the user's store."""

import io
import lzma
import tarfile
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from flatsharp._compute.probe import Probe
from flatsharp._compute.records import DamagedError, parse_json
from flatsharp.errors import DataWarning
from flatsharp.training import RunSpec
from flatsharp.training.identity import facts, fingerprint, recorded
from flatsharp.training.tasks import DataSpec


def differs(data: DataSpec) -> bool:
    """Whether the data on disk is not what the shipped runs of that name were trained on."""
    known = recorded(data)
    return known is not None and known.digests != facts(data).digests


class ShippedRun:
    """One run's records, which are checked as they are first read."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.files: dict[str, bytes] = {}
        self._read: dict[str, dict[str, Any] | None] = {}

    def record(self) -> dict[str, Any] | None:
        return self._json("run.json")

    def result(self, spec: RunSpec, probe: Probe) -> dict[str, Any] | None:
        if probe.part.needs != "corruptions":
            return self._json(f"measures/{probe.key(spec)}.json")
        # The corruptions that this machine would make, or has on disk, do not decide.
        for name in self.files:
            if name.startswith(f"measures/{probe.measure}-") and (found := self._json(name)):
                identity = probe.identity(spec) | {"corruptions": found["corruptions"]}
                if name.endswith(f"-{fingerprint(identity)}.json"):
                    return found
        return None

    def holds(self, spec: RunSpec, probes: Iterable[Probe]) -> bool:
        record = self.record()
        if record is None or record["outcome"] == "diverged":
            return record is not None
        return all(self.result(spec, probe) for probe in probes)

    def _json(self, name: str) -> dict[str, Any] | None:
        if name in self.files and name not in self._read:
            try:
                self._read[name] = parse_json(self.files[name], f"{self.where}/{name}")
            except DamagedError as error:
                self._read[name] = None
                warnings.warn(f"{error}, and is not used", DataWarning, stacklevel=1)
        return self._read.get(name)


class Shipped:
    """A folder in a store's layout, over the archive `<folder>.tar.xz` of another."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.archive = folder, folder.with_suffix(".tar.xz")

    def entry(self, run_id: str) -> ShippedRun:
        return self.runs.get(run_id) or ShippedRun(run_id)

    @cached_property
    def runs(self) -> dict[str, ShippedRun]:
        loose = {
            path.relative_to(self.folder).as_posix(): path.read_bytes()
            for path in self.folder.glob("runs/**/*.json")
        }
        return _by_run(self._packed(), self.archive) | _by_run(loose, self.folder)

    def _packed(self) -> dict[str, bytes]:
        try:
            content = lzma.decompress(self.archive.read_bytes())
            with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
                return {m.name: content[m.offset_data : m.offset_data + m.size] for m in tar}
        except (OSError, lzma.LZMAError, tarfile.TarError) as error:
            message = f"{self.archive} is damaged ({error}), and is not used"
            warnings.warn(message, DataWarning, stacklevel=1)
            return {}


def _by_run(files: dict[str, bytes], source: Path) -> dict[str, ShippedRun]:
    runs: dict[str, ShippedRun] = {}
    for path, content in files.items():
        if path.startswith("runs/") and path.endswith(".json"):
            _, run_id, name = path.split("/", 2)
            runs.setdefault(run_id, ShippedRun(f"{source}/runs/{run_id}")).files[name] = content
    return runs
