"""Checked downloads: the official archives, and files that a plugin names."""

import hashlib
import os
from pathlib import Path

from flatsharp.data._readers.cache import locked
from flatsharp.data._readers.lookup import data_folder, roots
from flatsharp.data._readers.tree import DataError, reading
from flatsharp.data.catalogue import DOWNLOADS, FETCHABLE, Download, dataset_name
from flatsharp.errors import unknown
from flatsharp.files import PARTIAL

HEADERS = {"User-Agent": "flatsharp"}  # Zenodo refuses the default one of requests


def fetch(name: str) -> Path:
    """Download one of `FETCHABLE`, unless a copy with the right checksum is there, and return it.

    It goes to `$FLATSHARP_DATA` if that is set and writable, or else to the cache folder. The
    archive is read in place, never unpacked.
    """
    if (download := DOWNLOADS.get(dataset_name(name))) is None:
        raise ValueError(unknown("download", name, FETCHABLE))
    return _get(download, download.filename)


def data_file(relative_path: str | Path, url: str, checksum: str) -> Path:
    """The file at `relative_path` under `$FLATSHARP_DATA`, or else among the cache's downloads.

    A missing one is downloaded from `url`, unless FLATSHARP_DATA is set. `checksum` is
    "algorithm:hex", as in "sha256:9f86..."; a file that fails it is refused, and left as it is.
    """
    relative = Path(relative_path)
    if relative.anchor or ".." in relative.parts or not relative.name:
        raise ValueError(f"{relative} must lie within the data folder, as 'names/Czech.txt' does")
    download = Download(url, str(checksum).lower())
    algorithm, _, expected = download.checksum.partition(":")
    if algorithm not in hashlib.algorithms_guaranteed or not expected:
        raise ValueError(f"the checksum of {relative} is {checksum!r}. Write it as 'sha256:<hex>'.")
    for root in roots():
        if _is_whole(path := root / relative, download):
            return path
        if path.exists():
            raise DataError(f"{path} fails its checksum. Download {url} in its place.")
    if chosen := data_folder():
        raise DataError(
            f"{relative} is not in {chosen} (FLATSHARP_DATA). Download {url} to "
            f"{chosen / relative}, or unset FLATSHARP_DATA to have it downloaded."
        )
    return _get(download, relative)


def _get(download: Download, relative: str | Path) -> Path:
    """A whole copy, downloaded if need be to the first of the data folders that can be written."""
    for root in roots():
        with locked(path := root / relative) as writable:
            if _is_whole(path, download):
                return path
            if writable and os.access(path.parent, os.W_OK):
                _download(download, path)
                return path
        if path.exists():  # lookups would go on finding it before a new copy
            raise DataError(
                f"{path} fails its checksum, and its folder is read-only. "
                "Have it removed, or point FLATSHARP_DATA elsewhere."
            )
    raise DataError(
        f"cannot write to {' or '.join(map(str, roots()))}. "
        "Point FLATSHARP_DATA or FLATSHARP_CACHE at a writable folder."
    )


def _is_whole(path: Path, download: Download) -> bool:
    import pooch

    algorithm, _, expected = download.checksum.partition(":")
    with reading(path, "Check its permissions."):
        return path.is_file() and pooch.file_hash(str(path), algorithm) == expected


def _download(download: Download, path: Path) -> None:
    import pooch

    # The lock is held, so one name will do, and what a killed download left is overwritten.
    partial = path.with_name(f".{path.name}{PARTIAL}")
    by_hand = f"Try again, or download it yourself to {path}."
    get = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, headers=HEADERS)
    try:
        get(download.url, str(partial), None)
        if not _is_whole(partial, download):
            raise DataError(
                f"what {download.url} sent fails its checksum, and was discarded. {by_hand}"
            )
        partial.replace(path)
    except OSError as error:  # the errors of requests are among these
        cause = error.strerror or str(error).partition("\n")[0][:160]
        raise DataError(f"cannot download {download.url}: {cause}. {by_hand}") from error
    finally:
        partial.unlink(missing_ok=True)
