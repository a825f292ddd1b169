"""Decoded images on disk, shared by all processes. The cache saves time and changes no result."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from flatsharp.data.split import Split
from flatsharp.files import PARTIAL, write_atomically

VERSION = 2  # raise it when the same files would give other images, order, labels or notes

Entry = tuple[Split, Any]  # images, and notes on them that JSON can hold
Choice = Callable[[Tensor, Any], Tensor]  # from labels and notes to the rows wanted


def cache_folder() -> Path:
    """`$FLATSHARP_CACHE`, or flatsharp's folder in the user's cache."""
    if chosen := os.environ.get("FLATSHARP_CACHE"):
        return Path(chosen).expanduser()
    import pooch

    return Path(pooch.os_cache("flatsharp"))


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Hold the lock on `path`, and say whether it could be had: its folder may be read-only."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
            held = True
        except (OSError, NotImplementedError):
            held = False
        yield held


def cached(slot: str, stamp: str, build: Callable[[], Entry], rows: Choice | None = None) -> Entry:
    """The chosen `rows` of what `build` returns, from the cache if it is there, fresh and whole.

    A slot holds one entry, which is replaced when `stamp` differs from the one it was built under.
    """
    name = hashlib.sha256(os.fsencode(slot)).hexdigest()[:32]
    path = cache_folder() / "decoded" / f"{name}.safetensors"
    stamp = f"{VERSION} {stamp}"
    if entry := _read(path, stamp, rows):
        return entry
    with locked(path) as writable:
        if entry := _read(path, stamp, rows):  # built by the process that we waited for
            return entry
        split, notes = build()
        if writable:
            _write(path, stamp, split, notes)
    if rows is None:
        return split, notes
    chosen = rows(split.labels, notes)
    return Split(split.images[chosen], split.labels[chosen]), notes


def remembered(slot: str, stamp: str, find_out: Callable[[], Any]) -> Any:
    """Like `cached`, for notes with no images."""
    nothing = Split(torch.zeros(1, 1, dtype=torch.uint8), torch.zeros(1, dtype=torch.int64))
    return cached(slot, stamp, lambda: (nothing, find_out()))[1]


def _checksums(images: Tensor) -> Tensor:
    """One for each image, so that a subset is checked without reading the rest."""
    return torch.tensor([zlib.crc32(image) for image in images.numpy()], dtype=torch.int64)


def _seal(stamp: str, images: Tensor, labels: Tensor, notes: str) -> str:
    described = f"{stamp} {tuple(images.shape)} {images.dtype} {labels.dtype} {notes}"
    return hashlib.sha256(described.encode() + labels.numpy().tobytes()).hexdigest()


def _read(path: Path, stamp: str, rows: Choice | None) -> Entry | None:
    try:
        with safe_open(path, framework="pt") as file:  # tensors are mapped, not read
            images, labels, sums = map(file.get_tensor, ("images", "labels", "checksums"))
            header = file.metadata() or {}
        if (
            header["seal"] != _seal(stamp, images, labels, header["notes"])
            or sums.dtype != labels.dtype
        ):
            return None
    except (OSError, SafetensorError, KeyError, ValueError, RuntimeError, TypeError):
        return None
    notes = json.loads(header["notes"])
    chosen = torch.arange(len(labels)) if rows is None else rows(labels, notes)
    split = Split(images[chosen], labels[chosen])
    return (split, notes) if torch.equal(_checksums(split.images), sums[chosen]) else None


def _write(path: Path, stamp: str, split: Split, notes: Any) -> None:
    images, labels, text = split.images.contiguous(), split.labels, json.dumps(notes)
    tensors = {"images": images, "labels": labels, "checksums": _checksums(images)}
    header = {"notes": text, "seal": _seal(stamp, images, labels, text)}
    with suppress(OSError):  # a full disk costs only time
        for leftover in path.parent.glob(f".{path.name}.*{PARTIAL}"):  # of a killed writer
            leftover.unlink()
        write_atomically(path, save(tensors, header))
