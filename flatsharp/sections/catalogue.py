"""Reading a notebook and its parameters."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatsharp.errors import unknown


@dataclass(frozen=True)
class Call:
    """A notebook with its parameters, and the name of its executed copy."""

    path: Path
    stem: str
    parameters: dict[str, Any] = field(default_factory=dict)


def read_notebook(path: Path) -> Any:
    import jupytext

    return jupytext.read(path)


def parameters(path: Path) -> list[str]:
    cells = [c for c in read_notebook(path).cells if "parameters" in c.metadata.get("tags", ())]
    return [name for cell in cells for name in assigned_names(cell.source)]


def assigned_names(source: str) -> list[str]:
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def check_parameters(notebook: str, given: Iterable[str], valid: Sequence[str]) -> None:
    for name in given:
        if name not in valid:
            raise ValueError(f"{notebook}: {unknown('parameter', name, valid)}")
