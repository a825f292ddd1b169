"""The files of a folder, a zip or a tar behind one interface. Nothing is ever extracted."""

import hashlib
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

# What systems and file servers leave among people's files, in lower case.
CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin"),
    *("system volume information", "lost+found", "__pycache__", "@eadir", "#recycle", "#snapshot"),
    *("@recycle", "@recently-snapshot", "@__thumb"),
}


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


class Tree(ExitStack):
    """A data set's files by relative name, less clutter. An archive stays open until `close`."""

    TOP: tuple[str, ...] = ()  # if given, all else at the top of a folder is passed over

    def __init__(self, path: Path, name: str) -> None:
        super().__init__()
        self.path, self.name = path, name

    def read(self, name: str) -> bytes:
        if name not in self.entries:
            raise DataError(f"{self.path} has no {name}. Replace it with a whole copy.")
        with reading(self.path / name):
            return self.entries[name]()

    def stamp(self) -> str:
        """A string that changes when any of the files is moved, resized or rewritten."""
        total, loose = hashlib.sha256(), self.path.is_dir()
        for file in [f"{self.path}/{n}" for n in sorted(self.entries)] if loose else [self.path]:
            with reading(file, "Restore or remove it."):
                status = os.stat(file)  # noqa: PTH116 (a Path for each of 100,000 files is slow)
            # A copy may keep the modification time, but never the change time.
            facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            total.update(os.fsencode(f"{file}\0{facts}\0"))
        return total.hexdigest()

    @cached_property
    def entries(self) -> dict[str, Callable[[], bytes]]:
        """A way to read each file. Empty folders are listed too, and end in a slash."""
        if self.path.is_dir():
            with reading(self.path, "Check its permissions."):
                return {name: partial(self._load, name) for name in _walk(self.path, self.TOP)}
        with reading(self.path, "It may be a broken download: delete it and get it again."):
            members = self._zip() if self.path.suffix.lower() == ".zip" else self._tar()
        entries = {
            "/".join(parts) + "/" * name.endswith("/"): read
            for name, read in members
            if (parts := PurePosixPath(name).parts) and not any(map(_is_clutter, parts))
        }
        # Archives wrap their content in one folder; without it they match their unpacked form.
        tops = {name[: name.find("/") + 1] for name in entries if not name.endswith("/")}
        wrapper = tops.pop() if len(tops) == 1 else ""
        return {name.removeprefix(wrapper): entries[name] for name in entries if name != wrapper}

    def _load(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def _zip(self) -> list[tuple[str, Callable[[], bytes]]]:
        archive = self.enter_context(zipfile.ZipFile(self.path))
        return [(member.filename, partial(archive.read, member)) for member in archive.infolist()]

    def _tar(self) -> list[tuple[str, Callable[[], bytes]]]:
        archive = self.enter_context(tarfile.open(self.path))  # noqa: SIM115
        members = [member for member in archive if member.isfile() or member.isdir()]
        while archive.fileobj.read(1 << 20):  # gzip checks its CRC only at the end of the stream
            pass

        def read(member: tarfile.TarInfo) -> bytes:
            return archive.extractfile(member).read()  # type: ignore[union-attr]

        return [(member.name + "/" * member.isdir(), partial(read, member)) for member in members]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER or name.endswith("Zone.Identifier")


def _walk(folder: Path, only: tuple[str, ...] = (), above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The relative name of each file and empty folder. Links are followed, but not round a loop."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        wanted = [e for e in entries if (e.name in only if only else not _is_clutter(e.name))]
    if above and not wanted:
        yield ""
    for entry in wanted:
        if entry.is_dir():
            below = _walk(folder / entry.name, above=(*above, real))
            yield from (f"{entry.name}/{name}" for name in below)
        else:
            yield entry.name
