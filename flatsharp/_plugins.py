"""Running the files in which users declare their parts."""

import ast
import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from flatsharp import register
from flatsharp.register import TABLES, Part, PluginError

_loaded: dict[Path, tuple[bytes, list[Part]]] = {}
_seen: set[Path] = set()  # every file that has counted as part of a plugin


def load_plugins(paths: Iterable[str | Path], *, again: bool = True) -> None:
    """Run each file that has not run, or with `again` has changed since it did."""
    files = [Path(path).resolve() for path in paths]
    for file in files:
        if not file.is_file():
            raise PluginError(f"{file}: this plugin is missing; correct `plugins` in the profile")
        try:
            if again or file not in _loaded:
                _load(file, files)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = "".join([f", line {f.lineno}" for f in frames if f.filename == str(file)][-1:])
            cause = str(error) if type(error) is PluginError else f"{type(error).__name__}: {error}"
            raise PluginError(f"{file}{line}: {' '.join(cause.split())}") from error


def _load(file: Path, together: list[Path]) -> None:
    sources, folder = _sources(file), str(file.parent)
    content = b"".join(sources[path] for path in sorted(sources))
    if _loaded.get(file) == (content, _parts_of(file)):
        return
    _loaded.pop(file, None)
    _seen.update(sources)
    neighbours = {path.relative_to(folder).parts[0].removesuffix(".py") for path in sources}
    for name in [name for name in sys.modules if name.partition(".")[0] in neighbours]:
        if Path(getattr(sys.modules[name], "__file__", None) or file) in _seen:
            del sys.modules[name]  # an older copy, or another plugin's module of that name
    if len(sources) > 1:  # after the installed packages, and before other plugins' folders
        others = {str(path.parent) for path in _loaded} - {folder}
        sys.path[:] = sorted(dict.fromkeys([*sys.path, folder]), key=others.__contains__)
        importlib.invalidate_caches()
    for table in TABLES:
        table.parts = {name: part for name, part in table.parts.items() if part.file != file}
    module = ModuleType(f"plugin_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    register.loading.update(dict.fromkeys(sources, (file, content, together)))
    try:
        exec(compile(sources[file], file, "exec"), vars(module))
    finally:
        register.loading.clear()
    _loaded[file] = (content, _parts_of(file))


def _sources(file: Path) -> dict[Path, bytes]:
    """The file, and all that it imports from its own folder, however indirectly."""
    found, pending = {}, [file]
    while pending:
        if (path := pending.pop()) not in found:
            found[path] = path.read_bytes()
            nodes: list[Any] = [*ast.walk(ast.parse(found[path], path))]
            names = [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
            names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
            for top in {name.partition(".")[0] for name in names} - {"flatsharp"}:
                pending += [*file.parent.glob(f"{top}.py"), *(file.parent / top).rglob("*.py")]
    return found


def _parts_of(file: Path) -> list[Part]:
    return [part for table in TABLES for part in table.parts.values() if part.file == file]
