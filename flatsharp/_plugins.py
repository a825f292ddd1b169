"""Running the files in which users declare their parts."""

import hashlib
import sys
import traceback
from collections.abc import Iterable
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from flatsharp.register import TABLES, Part, PluginError

_loaded: dict[Path, tuple[bytes, list[Part]]] = {}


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
    finder = ModuleFinder([str(file.parent)], excludes=["flatsharp"])
    finder.run_script(str(file))  # the modules that it imports from its folder count as its content
    sources = {n: Path(p) for n, m in sorted(finder.modules.items()) if (p := vars(m)["__file__"])}
    content = b"".join(path.read_bytes() for path in sources.values())
    if _loaded.get(file) == (content, _parts_of(file)):
        return
    _loaded.pop(file, None)
    for name, path in sources.items():
        if getattr(sys.modules.get(name), "__file__", None) == str(path) and name != "__main__":
            del sys.modules[name]
    for table in TABLES:
        table.parts = {name: part for name, part in table.parts.items() if part.file != file}
    module = ModuleType(f"plugin_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    vars(module).update(__file__=str(file), __content__=content, __together__=together)
    sys.modules[module.__name__] = module
    sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        sys.path.remove(str(file.parent))
    _loaded[file] = (content, _parts_of(file))


def _parts_of(file: Path) -> list[Part]:
    return [part for table in TABLES for part in table.parts.values() if part.file == file]
