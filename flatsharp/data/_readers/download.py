"""Checked downloads: the official archives, and files that a plugin names."""

import hashlib
import os
from pathlib import Path

from flatsharp.data._readers.lookup import archive_name, data_folder, roots
from flatsharp.data._readers.tree import DataError, reading
from flatsharp.data.catalogue import DOWNLOADS, dataset_name
from flatsharp.errors import one_of


def fetch(name: str) -> Path:
    """Download an official archive, unless a copy with the right checksum is there, and return it.

    It goes to `$FLATSHARP_DATA` if that is set and not read-only, or else to the cache folder.
    """
    name = one_of("download", dataset_name(name), DOWNLOADS)
    first, last = roots()[0], roots()[-1]
    folder = last if first.exists() and not os.access(first, os.W_OK) else first
    return _download(*DOWNLOADS[name], folder / archive_name(name))


def data_file(relative_path: str | Path, url: str, checksum: str) -> Path:
    """The file at `relative_path` under `$FLATSHARP_DATA`, or else among the cache's downloads.

    A missing one is downloaded from `url`, unless FLATSHARP_DATA is set. `checksum` is
    "algorithm:hex", as in "sha256:9f86..."; a file that fails it is refused, and left as it is.
    """
    relative = Path(relative_path)
    if relative.anchor or ".." in relative.parts or not relative.name:
        raise ValueError(f"{relative} must lie within the data folder, as 'names/Czech.txt' does")
    algorithm, _, expected = str(checksum).lower().partition(":")
    if algorithm not in hashlib.algorithms_guaranteed or not expected:
        raise ValueError(f"the checksum of {relative} is {checksum!r}. Write it as 'sha256:<hex>'.")
    for path in filter(Path.exists, (root / relative for root in roots())):
        with path.open("rb") as file:
            if hashlib.file_digest(file, algorithm).hexdigest() != expected:
                raise DataError(f"{path} fails its checksum. Download {url} in its place.")
        return path
    if chosen := data_folder():
        raise DataError(
            f"{relative} is not in {chosen} (FLATSHARP_DATA). Download {url} to "
            f"{chosen / relative}, or unset FLATSHARP_DATA to have it downloaded."
        )
    return _download(url, checksum, roots()[0] / relative)


def _download(url: str, checksum: str, path: Path) -> Path:
    import pooch

    # Zenodo refuses the User-Agent of requests.
    get = pooch.HTTPDownloader(progressbar=True, headers={"User-Agent": "flatsharp"})
    with reading(url, f"Try again, or download it yourself to {path}."):
        return Path(pooch.retrieve(url, checksum, path.name, path.parent, downloader=get))
