"""The run store: trained weights and their measures, shared by notebooks and processes."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from flatsharp._compute.probe import Probe
from flatsharp._compute.records import (
    DamagedError,
    read_json,
    read_tensors,
    stated_checksum,
    write_json,
    write_tensors,
)
from flatsharp._compute.shipped import Shipped
from flatsharp.files import PARTIAL, write_atomically
from flatsharp.locations import RECORDS, working_folder, writable
from flatsharp.training import RunSpec
from flatsharp.training.trainer import State

FORMAT = 1
UNFINISHED = ".unfinished.json"
LAYER = Shipped(RECORDS)  # read on first use, and once in a process


class Store:
    """A folder of runs, with `shipped` over the shipped records. Opening one writes nothing."""

    def __init__(self, root: str | Path | None = None, shipped: bool = False) -> None:
        self.shipped = LAYER if shipped else None
        root = root or os.environ.get("FLATSHARP_STORE") or working_folder() / "runs"
        self.root = writable(Path(root).expanduser().absolute())
        self._marker = self.root / "store.json"
        if self.root.is_file():
            raise ValueError(f"the store {self.root} is a file; give a folder")
        if self._marker.exists():
            self._check_format()

    def _check_format(self) -> None:
        try:
            found = int(json.loads(self._marker.read_bytes())["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self._marker} is damaged, so the store's format is unknown; if this version "
                "of flatsharp wrote the store, delete that file and every run is kept"
            ) from error
        if found > FORMAT:
            raise ValueError(
                f"the store {self.root} has format {found}, but this flatsharp reads up to "
                f"{FORMAT}; upgrade flatsharp, or give another store"
            )

    def create(self) -> None:
        if not self._marker.exists():
            write_atomically(self._marker, json.dumps({"format": FORMAT}).encode() + b"\n")

    def entry(self, run_id: str) -> "Entry":
        return Entry(self, run_id)


class Entry:
    """One run's files. Anyone may read; write only inside `claimed`."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.run_id = store, run_id
        self.folder = store.root / "runs" / run_id
        self.record_path = self.folder / "run.json"
        self.weights_path = self.folder / "weights.safetensors"
        self.checkpoint_path = self.folder / "checkpoint.safetensors"
        self.measures_path = self.folder / "measures"
        self._owner_path = self.measures_path / "weights.sha256"  # whose measures these are

    def record(self) -> dict[str, Any] | None:
        """The record of the finished training; None if it is absent or damaged."""
        with suppress(DamagedError, FileNotFoundError):
            return self._own_record()
        return None

    def _own_record(self) -> dict[str, Any]:
        """The record, if the weights and measures beside it are of the same training."""
        record = read_json(self.record_path)
        own = record.get("weights_sha256")  # an older record has none
        if self.weights_path.exists() and own not in (None, stated_checksum(self.weights_path)):
            raise DamagedError(f"{self.weights_path} is not of the training in {self.record_path}")
        if self._owner_path.exists() and self._owner_path.read_text("latin-1") != own:
            raise DamagedError(f"{self.measures_path} is not of the training in {self.record_path}")
        return record

    def has_weights(self) -> bool:
        """Whether a new measure needs no training. A run outlives its weights, for its results."""
        return self.record() is not None and self.weights_path.exists()

    def weights(self) -> State:
        return read_tensors(self.weights_path)

    def checkpoint(self) -> State | None:
        return read_tensors(self.checkpoint_path) if self.checkpoint_path.exists() else None

    def measure(self, key: str) -> dict[str, Any] | None:
        """A stored measure; None if it is absent or damaged."""
        with suppress(DamagedError):
            return read_json(self.measures_path / f"{key}.json")
        return None

    def result(self, spec: RunSpec, probe: Probe) -> dict[str, Any] | None:
        return self.measure(probe.key(spec))

    def unfinished(self, key: str) -> dict[str, Any]:
        """The `values` that a long measure has so far, and the `seconds` that they took."""
        with suppress(DamagedError):
            return read_json(self.folder / f"{key}{UNFINISHED}")
        return {"values": [], "seconds": 0}

    def saved(self) -> dict[Path, int]:
        """When each file was written. It changes whenever work on the run is kept."""
        times = {}
        for path in [*self.folder.glob("[!.]*.*"), *self.measures_path.glob("*.json")]:
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
        return times

    def save_checkpoint(self, state: State) -> None:
        write_tensors(self.checkpoint_path, state)

    def save_run(self, weights: State, record: dict[str, Any]) -> None:
        write_tensors(self.weights_path, weights)
        size, checksum = self.weights_path.stat().st_size, stated_checksum(self.weights_path)
        write_json(self.record_path, record | {"weights_bytes": size, "weights_sha256": checksum})
        write_atomically(self._owner_path, str(checksum).encode())
        self.checkpoint_path.unlink(missing_ok=True)

    def save_measure(self, key: str, record: dict[str, Any]) -> None:
        write_json(self.measures_path / f"{key}.json", record)
        (self.folder / f"{key}{UNFINISHED}").unlink(missing_ok=True)

    def save_unfinished(self, key: str, values: list[Any], seconds: float) -> None:
        write_json(self.folder / f"{key}{UNFINISHED}", {"values": values, "seconds": seconds})

    @contextmanager
    def claimed(self, notify: Callable[[str], None]) -> Iterator[None]:
        """Hold the run's lock, with damage set aside. Waits for whoever holds it now."""
        self.store.create()
        (self.store.root / "locks").mkdir(exist_ok=True)
        with FileLock(self.store.root / "locks" / f"{self.run_id}.lock"):
            self._repair(notify)
            yield

    def _repair(self, notify: Callable[[str], None]) -> None:
        @contextmanager
        def set_aside_if_damaged(path: Path) -> Iterator[None]:
            try:
                yield
            except DamagedError as error:
                aside = self.store.root / "damaged" / f"{self.run_id}-{uuid.uuid4().hex[:8]}"
                aside.mkdir(parents=True)
                path.rename(aside / path.name)
                notify(f"{error}: set aside in {aside}, and redone")

        for leftover in self.folder.rglob(f".*{PARTIAL}"):
            leftover.unlink()
        unfinished = f"*{UNFINISHED}"
        if (
            self.record_path.exists()
            or self.measures_path.exists()
            or any(self.folder.glob(unfinished))
        ):
            # The measures go with the weights: another machine would retrain to other bits.
            with set_aside_if_damaged(self.folder):
                self._own_record()
                self.weights()
                self.checkpoint_path.unlink(missing_ok=True)
        with set_aside_if_damaged(self.checkpoint_path):
            self.checkpoint()
        for path in [*self.measures_path.glob("*.json"), *self.folder.glob(unfinished)]:
            with set_aside_if_damaged(path):
                read_json(path)
