"""The files of a folder, a zip or a tar behind one interface. Nothing is ever extracted."""

import hashlib
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath


class DataError(ValueError):
    """A data file is missing, damaged or not what it should be."""


@contextmanager
def reading(where: object, remedy: str = "Replace it with a whole copy.") -> Iterator[None]:
    """Name the file in any failure to parse it. Parsers raise all sorts on damaged input."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise DataError(f"cannot read {where}: {cause}. {remedy}") from error


def stamp(files: Iterable[str | Path]) -> str:
    """A string that changes when any of `files` is moved, resized or rewritten."""
    total = hashlib.sha256()
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116 (a Path for each of 100,000 files is slow)
        except OSError as error:
            raise DataError(
                f"cannot read {file}: {error.strerror}. Restore or remove it."
            ) from None
        total.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return total.hexdigest()


class Tree(ExitStack):
    """Files by relative name, less hidden ones. An archive opens on first use; close it after."""

    TOP: tuple[str, ...] = ()  # if given, all else at the top of a folder is passed over

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._files)

    def read(self, name: str) -> bytes:
        if name not in self._files:
            raise DataError(f"{self.path} has no {name}. Replace it with a whole copy.")
        with reading(self.path / name):
            return self._files[name]()

    def stamp(self) -> str:
        if self.path.is_dir():
            return stamp(f"{self.path}/{name}" for name in self.names)
        return stamp([self.path])

    @cached_property
    def _files(self) -> dict[str, Callable[[], bytes]]:
        if self.path.is_dir():
            with reading(self.path, "Check its permissions."):
                return {name: partial(self._load, name) for name in _walk(self.path, self.TOP)}
        with reading(self.path, "It may be a broken download: delete it and get it again."):
            members = self._zip() if self.path.suffix.lower() == ".zip" else self._tar()
            split = [(PurePosixPath(name).parts, read) for name, read in members]
        split = [(parts, read) for parts, read in split if not any(map(_hidden, parts))]
        # Archives wrap their content in one folder; without it they match their unpacked form.
        wrapped = len({parts[0] for parts, _ in split}) == 1 and all(len(p) > 1 for p, _ in split)
        return {"/".join(parts[wrapped:]): read for parts, read in split}

    def _load(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def _zip(self) -> list[tuple[str, Callable[[], bytes]]]:
        archive = self.enter_context(zipfile.ZipFile(self.path))
        files = [member for member in archive.infolist() if not member.is_dir()]
        return [(member.filename, partial(archive.read, member)) for member in files]

    def _tar(self) -> list[tuple[str, Callable[[], bytes]]]:
        archive = self.enter_context(tarfile.open(self.path))  # noqa: SIM115
        files = [member for member in archive if member.isfile()]
        while archive.fileobj.read(1 << 20):  # gzip checks its CRC only at the end of the stream
            pass

        def read(member: tarfile.TarInfo) -> bytes:
            file = archive.extractfile(member)
            assert file is not None
            return file.read()

        return [(member.name, partial(read, member)) for member in files]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(folder: Path, only: tuple[str, ...] = (), above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The relative name of each visible file. Links are followed, but not round a loop."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        wanted = [e for e in entries if (e.name in only if only else not _hidden(e.name))]
    for entry in wanted:
        if entry.is_dir():
            below = _walk(folder / entry.name, above=(*above, real))
            yield from (f"{entry.name}/{name}" for name in below)
        else:
            yield entry.name
