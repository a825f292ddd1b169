"""Checked downloads of the official archives."""

import os
from pathlib import Path

from flatsharp.data._readers.cache import locked
from flatsharp.data._readers.lookup import roots
from flatsharp.data._readers.tree import DataError
from flatsharp.data.catalogue import DOWNLOADS, FETCHABLE, Download, dataset_name
from flatsharp.errors import unknown
from flatsharp.files import PARTIAL


def fetch(name: str) -> Path:
    """Download one of `FETCHABLE`, unless a copy with the right checksum is there, and return it.

    It goes to `$FLATSHARP_DATA` if that is set and writable, or else to the cache folder. The
    archive is read in place, never unpacked.
    """
    if (download := DOWNLOADS.get(dataset_name(name))) is None:
        raise ValueError(unknown("download", name, FETCHABLE))
    folders = roots()
    for folder in folders:
        path = folder / download.filename
        with locked(path) as writable:
            if _is_whole(path, download):
                return path
            if writable and os.access(folder, os.W_OK):
                _download(download, path)
                return path
        if path.exists():  # lookups would go on finding it before a new copy
            raise DataError(
                f"{path} fails its checksum, and its folder is read-only. "
                "Have it removed, or point FLATSHARP_DATA elsewhere."
            )
    raise DataError(
        f"cannot write to {' or '.join(map(str, folders))}. "
        "Point FLATSHARP_DATA or FLATSHARP_CACHE at a writable folder."
    )


def _is_whole(path: Path, download: Download) -> bool:
    import pooch

    algorithm, _, expected = download.checksum.partition(":")
    return path.is_file() and pooch.file_hash(str(path), algorithm) == expected


def _download(download: Download, path: Path) -> None:
    import pooch

    # The lock is held, so one name will do, and what a killed download left is overwritten.
    partial = path.with_name(f".{path.name}{PARTIAL}")
    by_hand = f"Try again, or download it yourself to {path}."
    try:
        pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16)(download.url, str(partial), None)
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
