"""Where on disk a data set is."""

import os
from collections.abc import Iterator
from pathlib import Path

from flatsharp.data._readers.cache import cache_folder
from flatsharp.data._readers.layouts import Batches, Folders, Layout, Parquet
from flatsharp.data.catalogue import DOWNLOADS, dataset_name

# Folders that lead to data sets without naming one; most are Hugging Face's.
_ON_THE_WAY = {"cifar", "data", "datasets", "hub", "plain_text", "snapshots", "uoft-cs", "zh-plus"}
_DEPTH = 5  # hub/datasets--uoft-cs--cifar10/snapshots/<commit>/plain_text


def data_folder() -> Path | None:
    """`$FLATSHARP_DATA`, if it is set."""
    chosen = os.environ.get("FLATSHARP_DATA")
    return Path(chosen).expanduser().absolute() if chosen else None


def roots() -> list[Path]:
    """Where data is looked for, and downloaded to, in order of preference."""
    return [root for root in (data_folder(), cache_folder().absolute() / "downloads") if root]


def find_dataset(name: str, folder: Path | None = None) -> Layout | None:
    """A published set in `folder`, or else in the usual places.

    The official archive comes first wherever it is, so that a fetched set replaces a sample.
    """
    official = Folders if name == "tiny_imagenet" else Batches
    if folder and folder.is_file():
        return official(folder, name)
    places = [place for root in ([folder] if folder else roots()) for place in _places(root, name)]
    for place in places:
        if (archive := place / DOWNLOADS[name].filename).is_file():
            return official(archive, name)
    for place in places:
        named = place == folder or _names(place) == name
        if official is Batches and (batches := Batches(place, name)).is_unpacked_here():
            return batches
        if (parquet := Parquet(place, name)).shards("train") and (named or parquet.has_columns()):
            return parquet
        if (place / "train").is_dir() and (named or _has_wnids(place, name)):
            return Folders(place, name)
        if name == "tiny_imagenet" and (zips := sorted(place.glob("tiny-imagenet-200*.zip"))):
            return Folders(zips[0], name)
    return None


def find_corruptions(name: str) -> Path | None:
    """The official corruption set of the data set `name`: its tar, or the unpacked folder."""
    wanted = f"{name}_c"
    places = [place for root in roots() for place in _places(root, name, wanted)]
    for place in places:
        if (archive := place / DOWNLOADS[wanted].filename).is_file():
            return archive
    # Unpacking into a folder of the archive's name nests two of them: take the inner one.
    named = [place for place in places if _names(place) == wanted]
    return next((place for place in named if not any(place == p.parent for p in named)), None)


def _has_wnids(place: Path, name: str) -> bool:
    return name == "tiny_imagenet" and (place / "wnids.txt").is_file()


def _names(folder: Path) -> str:
    return dataset_name(folder.name.rpartition("--")[2])


def _places(folder: Path, *names: str, depth: int = _DEPTH) -> Iterator[Path]:
    """`folder`, then those below it whose names lead towards one of `names`."""
    try:
        children = sorted(folder.iterdir())
    except OSError:  # absent, a file, or someone else's
        return
    yield folder
    for child in children if depth else ():
        if (
            _names(child) in names
            or child.name.lower() in _ON_THE_WAY
            or folder.name == "snapshots"
        ):
            yield from _places(child, *names, depth=depth - 1)
