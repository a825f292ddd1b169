"""Digests of what a profile gives its notebooks, by which saved results are seen to be old."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flatsharp import register
from flatsharp.files import checksum
from flatsharp.report.folder import OWN_NOTEBOOK, SETTING, Sources
from flatsharp.study.profile import Profile
from flatsharp.study.profile_files import notebooks

SHARED_SETTINGS = "settings"


def profile_sources(profile: Profile, seeds: tuple[int, ...] | None) -> Sources:
    """A digest of the shared settings, and of each section's setting, part and own notebook.

    `profile` must be as its files have it, without any notebook's parameters. Then all the
    notebooks of one command agree on it.
    """
    digests = {SHARED_SETTINGS: checksum(f"{profile.digest()} {seeds}".encode())}
    for section, settings in profile.sections.items():
        for key in vars(settings):
            digests[f"{SETTING}{section}.{key}"] = profile.digest(section, key)
    for table in register.TABLES:
        for part in table.values():
            if part.file:
                digests[f"{part.kind} {part.name}"] = str(part.version)
    for name, path in notebooks(profile.notebooks).items():
        if str(path) in profile.notebooks:
            digests[f"{OWN_NOTEBOOK}{name}"] = _digest_of_code(path)
    return {name: {"": digest} for name, digest in digests.items()}


def note_what_is_read(notebook: str, profile: Profile, available: Sources, read: Sources) -> None:
    """From now on, copy to `read` each of the `available` sources that the notebook uses.

    A notebook always uses the shared settings and its own code. It uses a section's setting when
    it reads that from `profile`.
    """

    def note(name: str) -> None:
        if name in available:
            read[name] = available[name]

    def watched(section: str) -> SimpleNamespace:
        class Settings(SimpleNamespace):
            def __getattribute__(self, key: str) -> Any:
                note(f"{SETTING}{section}.{key}")
                return super().__getattribute__(key)

        return Settings(**vars(profile.sections[section]))

    note(SHARED_SETTINGS)
    note(f"{OWN_NOTEBOOK}{notebook}")
    for section in profile.sections:
        profile.sections[section] = watched(section)


def _digest_of_code(notebook: Path) -> str:
    """Of the code alone, so that neither prose nor outputs make a notebook's results old."""
    import jupytext  # which takes over a second, and few profiles have notebooks of their own

    cells = [cell.source for cell in jupytext.read(notebook).cells if cell.cell_type == "code"]
    return checksum("\n".join(cells).encode())
