"""A data set's corrupted test images: the official ones if they are on disk, or else our own."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

from flatsharp.data._readers.cache import Entry, cached
from flatsharp.data._readers.decode import decode
from flatsharp.data._readers.lookup import find_corruptions
from flatsharp.data._readers.official import open_official
from flatsharp.data.catalogue import PUBLISHED
from flatsharp.data.corruptions import CORRUPTIONS, FOR_SMALL_IMAGES, SEVERITIES, VERSION, corrupt
from flatsharp.data.split import ImageSet, Split, check_count

SMALL_SIDE = 16

Corrupted = Iterator[tuple[str, int, Split]]


@dataclass(frozen=True)
class CorruptionSet:
    """Iterating yields `(corruption, severity, images)`, for each of `names` at severities 1 to 5.

    `source` is for captions. `key` changes whenever the images would.
    """

    source: str
    names: tuple[str, ...]
    key: str
    _images: Callable[[], Corrupted] = field(repr=False, compare=False)

    def __iter__(self) -> Corrupted:
        return self._images()

    def __len__(self) -> int:
        return len(self.names) * len(SEVERITIES)


def corruption_set(data: ImageSet, per_class: int | None = None) -> CorruptionSet:
    """The corruptions of `data`, on `per_class` images a class, or as many as `data.test` has.

    Nothing is downloaded, and no image is decoded or generated until the set is iterated.
    """
    check_count("per_class", per_class)
    if data.name in PUBLISHED and (path := find_corruptions(data.name)):
        return _official(path, data, per_class)
    clean = data.test.subset(per_class, f"the test split of {data.name}")
    names = FOR_SMALL_IMAGES if min(clean.images.shape[2:]) < SMALL_SIDE else tuple(CORRUPTIONS)
    # Neither promises the same random numbers or JPEG bytes from one release to the next.
    libraries = [version(library).split(".")[:2] for library in ("numpy", "pillow")]
    key = _key("regenerated", clean.digest, libraries)
    return CorruptionSet("regenerated", names, key, partial(_regenerate, clean, names, key))


def _key(source: str, *content: object) -> str:
    return f"{source}-v{VERSION}-{hashlib.sha256(repr(content).encode()).hexdigest()[:32]}"


def _regenerate(clean: Split, names: tuple[str, ...], key: str) -> Corrupted:
    def build(name: str, severity: int) -> Entry:
        return Split(corrupt(clean.images, name, severity), clean.labels.clone()), None

    for name, severity in product(names, SEVERITIES):
        split, _ = cached(f"{clean.digest} {name} {severity}", key, partial(build, name, severity))
        yield name, severity, split


def _official(path: Path, data: ImageSet, per_class: int | None) -> CorruptionSet:
    published = PUBLISHED[data.name]
    most = int(data.test.labels.bincount().max())
    if per_class is None and most < published.per_class["test"]:
        per_class = most
    with open_official(path, data.name) as files:
        names, content = files.survey(data.classes)
    source, side = f"{published.title}-C", data.test.images.shape[-1]
    key = _key(source, content, per_class, side)
    if len(names) < len(files.NAMES):
        source += f" ({len(names)} of {len(files.NAMES)})"
    images = partial(_read_official, path, data.name, names, key, per_class, side)
    return CorruptionSet(source, names, key, images)


def _read_official(
    path: Path, dataset: str, names: tuple[str, ...], key: str, per_class: int | None, side: int
) -> Corrupted:
    def build(name: str, severity: int) -> Entry:
        split = decode(files.examples(name, severity), side)
        return split.subset(per_class, f"{name} in {path}"), None

    with open_official(path, dataset) as files:
        for name, severity in product(names, SEVERITIES):
            slot = f"{path} {per_class} {side} {name} {severity}"
            yield name, severity, cached(slot, key, partial(build, name, severity))[0]
